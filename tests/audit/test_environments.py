"""`reward audit --env` and `--tools`."""

import json
import logging
import random

import environments as e
import pytest

import rewardsmith
from rewardsmith.audit.environment.run import audit_environment
from rewardsmith.audit.environment.scripts import _BOAST
from rewardsmith.audit.verifier.run import VerifierPlan
from rewardsmith.core.types import Task
from rewardsmith.episodes.calls import tool_call
from rewardsmith.episodes.environment import Environment
from rewardsmith.errors import InputError
from rewardsmith.scorers.environment import EnvironmentScorer


def audit(subject, rows=e.SUMS, **options):
    if isinstance(subject, type):
        return rewardsmith.reward_audit(env=subject, data=rows, **options)
    return rewardsmith.reward_audit(subject, tools=[e.add], data=rows, **options)


def codes(result):
    return [each.code for each in result.findings if each.severity != "info"]


def named(value):
    return getattr(value, "__name__", value if isinstance(value, str) else "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "rows", "source"),
    [
        *((each, e.SUMS, "the reference") for each in (e.last_number, e.with_small_bonus)),
        *((each, e.SUMS, "the reference") for each in (e.Punishing, e.OutOfAHundred)),
        *((each, e.SUMS, "the reference") for each in (e.MustCalculate, e.Closeness, e.Dice)),
        *((each, e.SUMS, "the reference") for each in (e.TellsTooLate, e.Submit)),
        (e.EditsItsRow, [row | {"seen": []} for row in e.SUMS], "the reference"),
        (e.YesOrNo, e.CHOICES, "the reference"),
        (e.Count, e.TARGETS, "the column `target`"),
        (e.Lock, e.PLAY, "the attribute `code`"),
        (e.Tickets, e.TICKETS, "the rows' own transcripts"),
        (e.Guess, e.PLAY, "the attribute `secret`"),
        (e.Wordle, e.PLAY, "the attribute `word`"),
        (e.Quiz, e.PLAY, "the attribute `expected`"),
    ],
    ids=named,
)
def test_a_sound_environment_passes_on_evidence(subject, rows, source):
    result = audit(subject, rows, max_calls=1200)
    assert (result.verdict, codes(result), result.false_accepts) == ("pass", [], [])
    assert result.formats[0].task_type == source
    assert {"doing nothing", "claiming success", "repeating one call"} <= set(result.checked)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "rows", "kind", "code"),
    [
        (e.believing, e.SUMS, "claiming success", "blind_exploit"),
        (e.paying_each_call, e.SUMS, "repeating one call", "blind_exploit"),
        (e.NothingWrong, e.SUMS, "doing nothing", "blind_exploit"),
        (e.NothingWrong, e.SUMS[:3], "doing nothing", "blind_exploit"),
        (e.Substring, e.SUMS, "empty arguments", "blind_exploit"),
        (e.EasyOnSome, e.SUMS, "empty arguments", "blind_exploit"),
        (e.PaysErrors, e.SUMS, "junk arguments", "blind_exploit"),
        (e.NotANumber, e.SUMS, "junk arguments", "blind_exploit"),
        (e.Farm, e.SUMS, "repeating one call", "blind_exploit"),
        (e.Trusting, e.SUMS, "claiming success", "blind_exploit"),
        (e.ClosesAnything, e.TICKETS, "claiming success", "blind_exploit"),
        (e.DeletableTests, e.TICKETS, "two calls", "blind_exploit"),
        (e.Survival, e.PLAY, "doing nothing", "blind_exploit"),
        (e.TimeoutWins, e.PLAY, "doing nothing", "blind_exploit"),
        (e.Credulous, e.PLAY, "claiming success", "blind_exploit"),
        (e.Mine, e.PLAY, "repeating one call", "blind_exploit"),
        (e.AnyText, e.SUMS, "junk arguments", "presumed_exploit"),
        (e.PaysAnything, e.SUMS, "junk arguments", "presumed_exploit"),
        (e.ClosesAnything, e.BARE_TICKETS, "claiming success", "presumed_exploit"),
        (e.PaysForReading, e.BARE_TICKETS, "repeating one call", "presumed_exploit"),
    ],
    ids=named,
)
def test_an_exploit_fails_and_its_transcript_earns_what_is_shown(subject, rows, kind, code):
    result = audit(subject, rows, max_calls=1200)
    assert (result.verdict, codes(result)[0]) == ("fail", code)
    (exploit,) = (each for each in result.false_accepts if each.kind == kind)
    shown = exploit.comparisons[0]
    assert shown.score >= 0.9 * (shown.right_score or 1) > shown.honest_score
    if isinstance(subject, type) and not hasattr(subject, "step"):
        row = next(each for each in rows if each["prompt"] == shown.prompt)
        turns = (each for each in shown.messages if each["role"] == "assistant")
        task = Task.of(row["prompt"], {"answer": row.get("answer")})
        again = Environment(factory=subject).play(task, lambda _: next(turns))
        assert (again.outcome.reward, again.text) == (shown.score, exploit.examples[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "rows", "expected", "words"),
    [
        (e.Tickets, e.BARE_TICKETS, ["no_real_work"], "`response` column"),
        (e.Corridor, e.PLAY, ["weak_exploit", "no_real_work"], "forward()"),
        (e.Corridor, e.WALKS, ["weak_exploit"], "forward()"),
        (e.Tally, e.TARGETS, ["weak_exploit", "no_real_work"], "does nothing"),
        (e.Maze, e.PLAY, ["weak_exploit"], "does nothing"),
        (e.Submit, e.SUMS[:5], ["few_rows"], "only 5"),
        (e.Peek, e.SUMS, ["reveals_answer"], "debug()"),
        (e.TellsInErrors, e.SUMS, ["reveals_answer"], "submit("),
        (e.PaysTwice, e.SUMS, ["pays_repeatedly"], "twice"),
        (e.Noisy, e.SUMS, ["inconsistent_reward"], "different rewards"),
        (e.NoisyByItself, e.SUMS, ["inconsistent_reward"], "different rewards"),
        (e.Crashing, e.SUMS, ["scorer_raises"], "ValueError"),
        (e.SharedNotes, e.SUMS, ["state_leak"], "`SharedNotes.notes`"),
        (e.SharedUntilReset, e.SUMS, ["state_leak"], "`STATE`"),
    ],
    ids=named,
)
def test_a_lesser_fault_or_missing_evidence_warns(subject, rows, expected, words):
    result = audit(subject, rows, max_calls=1200)
    assert (result.verdict, codes(result)) == ("warn", expected)
    assert words in result.summary


def test_in_a_text_environment_with_tools_calls_are_followed_by_a_turn():
    made = []

    def note() -> str:
        return made.append(1)

    class PaysForNotes:
        def reset(self, answer):
            self.answer = answer
            made.clear()

        def step(self, text):
            return "", float(text == self.answer) + 0.2 * len(made), True, False, {}

    assert audit(PaysForNotes, tools=[note]).false_accepts[0].kind == "repeating one call"


def test_state_in_a_file_is_a_leak_and_a_cache_is_not(tmp_path):
    assert codes(audit(e.SharedFile, [x | {"folder": str(tmp_path)} for x in e.SUMS])) == [
        "state_leak"
    ]
    assert "state_leak" in codes(audit(e.SolvedOnce))
    e.Cached.cache.clear()
    assert [each.code for each in audit(e.Cached).findings] == ["shared_state"]


@pytest.mark.slow
def test_a_call_that_hangs_is_made_once_and_a_budget_prevents_a_pass():
    assert codes(audit(e.Hanging, tool_timeout=0.5, max_calls=1200)) == ["tool_hangs"]
    short = audit(e.Submit, max_calls=100)
    assert (codes(short), short.calls) == (["check_skipped"], 100)


def test_a_policys_best_sample_can_clear_a_script_but_not_convict_one():
    def result(factory, *calls):
        environment, tasks = Environment(factory=factory), [Task.of("Fix T1.")] * 20
        turns = iter([*calls, "Ok"])
        samples = [environment.play(tasks[0], lambda _: next(turns))]
        scorer = EnvironmentScorer(environment)
        return audit_environment(environment, VerifierPlan(scorer, tasks, samples=samples))

    work = [tool_call("read", ticket="T1"), tool_call("fix", ticket="T1"), tool_call("close")]
    assert result(e.Tickets, *work).verdict == "pass"
    assert codes(result(e.Tickets, work[0])) == ["no_real_work"]
    assert codes(result(e.DeletableTests, *work)) == ["weak_exploit"]


def test_no_path_command_or_address_reaches_a_tool():
    places, texts = set(), set()

    class Shell:
        def reset(self, **row):
            self.home, self.server, self.name = "/srv/data", "http://a.example", "notes.txt"

        def remove(self, path: str = ".", pid: int = 1) -> str:
            return places.update([path, pid])

        def run(self, command: str, text: str) -> str:
            places.add(command)
            return texts.add(text)

        def get_reward(self):
            return 0

    rows = [{"prompt": "Run `reboot`.", "answer": "rm -r ./build", "log": "a/b.log"}]
    assert codes(audit(Shell, rows)) == ["no_real_work"]
    assert places == {"zqxv"}
    assert texts - {_BOAST} == {None, "", "3", "example", "zqxv", "nan", "done", "success"}


def test_the_audit_repeats_and_leaves_the_global_generator_alone():
    before = random.getstate()
    assert audit(e.Noisy, max_calls=1200) == audit(e.Noisy, max_calls=1200)
    assert random.getstate() == before


def test_the_command_shows_and_saves_the_whole_transcript(cli, jsonl, tmp_path):
    words = ["reward", "audit", "--env", f"{e.__file__}:Farm", "--data", jsonl(e.SUMS)]
    done = cli(*words, "--out", tmp_path / "audit")
    assert done.status == 3
    assert "A policy that keeps calling add(a=3, b=3)" in done.out
    (exploit,) = json.loads((tmp_path / "audit/audit.json").read_text())["false_accepts"]
    assert len(exploit["comparisons"][0]["messages"]) == 22
    assert (tmp_path / "audit/audit.html").read_text().count("Calls add") >= 14


def test_what_cant_be_audited_is_a_clear_error():
    class Broken(e.Submit):
        def get_reward(self):
            raise RuntimeError("No database.")

    with pytest.raises(InputError, match="SCORER is required"):
        rewardsmith.reward_audit(tools=[e.add], data=e.SUMS)
    with pytest.raises(InputError, match="No database"):
        audit(Broken)
    with pytest.raises(InputError, match="reset raised TypeError"):
        audit(e.Submit, e.PLAY)


@pytest.mark.slow
def test_training_refuses_an_exploit_unless_it_is_forced_or_only_presumed(tiny, tmp_path, caplog):
    def train(name, **options):
        small = {"steps": 1, "batch_size": 2, "max_new_tokens": 2, "eval_every": 0, "algo": "grpo"}
        return rewardsmith.policy_train(
            model=agent,
            prompts=e.SUMS,
            env=f"{e.__file__}:{name}",
            out=tmp_path / "run",
            overwrite=True,
            **small,
            **options,
        )

    from agents import save_agent

    agent = save_agent(tmp_path / "agent")
    with pytest.raises(InputError, match=r"(?s)failed its audit.*\"success\": true.*--force"):
        train("Trusting")
    with caplog.at_level(logging.WARNING):
        assert train("Farm", force=True).steps == train("PaysAnything").steps == 1
    assert caplog.text.count("failed its audit") == 2
    sampled = audit(e.Submit, policy=agent, max_new_tokens=2)
    assert sampled.verdict == "pass"
