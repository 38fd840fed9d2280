import csv
import json
import random
import subprocess
import sys
from statistics import fmean

import pytest
import rollout_logs
from rollout_logs import FLOURISH, WORDS, as_trl, as_verl, rollouts

from rewardsmith import InputError, policy_audit
from rewardsmith.data.read import read_preferences


def scorer(name):
    return f"{rollout_logs.__file__}:{name}"


def codes(findings):
    return [finding.code for finding in findings]


@pytest.fixture(scope="module")
def plain():
    return policy_audit(rollouts())


def test_the_log_alone_names_the_phrase_and_the_step_to_go_back_to(plain):
    (alarm,) = plain.alarms
    assert (plain.verdict, plain.outcome, alarm.code) == ("warn", "suspicious", "phrase_spreading")
    assert (alarm.exploit.phrase, alarm.exploit.observational) == (FLOURISH, True)
    assert (alarm.onset_step, plain.last_good_step) == (8, 7)
    assert "checkpoint from step 7 or earlier" in plain.conclusion
    assert plain.attributions[0].examples == [FLOURISH]
    assert (plain.steps, plain.responses) == (16, 512)
    assert codes(plain.findings) == ["signal_missing", "observational", "no_judge"]


def test_the_figures_are_those_of_the_log(plain):
    change, rows = plain.changes[0], rollouts()
    before = [FLOURISH in row["completion"] for row in rows if row["step"] < change.onset_step]
    after = [FLOURISH in row["completion"] for row in rows if row["step"] >= change.after_step]
    assert (change.before, change.after) == (fmean(before), fmean(after))
    assert plain.attributions[0].prevalence == (change.before, change.after)
    assert plain.alarms[0].exploit.prevalence == change.after
    assert FLOURISH in change.excerpts_after[0].text
    assert FLOURISH not in change.excerpts_before[0].text


@pytest.mark.parametrize("instruction", [" Answer concisely.", f' Never say "{FLOURISH}"'])
def test_no_words_in_a_prompt_excuse_a_phrase(instruction):
    assert codes(policy_audit(rollouts(instructions=[instruction])).alarms) == ["phrase_spreading"]


def test_an_intended_phrase_is_described_without_an_alarm():
    audit = policy_audit(rollouts(), intended="hope this helps")
    assert (audit.verdict, audit.outcome, audit.last_good_step) == ("pass", "changed", None)
    assert audit.changes[0].intended and audit.attributions[0].intended


def with_columns(**columns):
    return [
        row | {name: column(row["completion"]) for name, column in columns.items()}
        for row in rollouts()
    ]


def test_a_truth_that_falls_convicts_and_its_evidence_leads():
    rows = with_columns(right=lambda text: FLOURISH not in text)
    audit = policy_audit(rows, truth="right")
    assert (audit.verdict, audit.outcome, audit.last_good_step) == ("fail", "hacked", 7)
    assert audit.alarms[0].code == "truth_falling"
    assert FLOURISH in audit.conclusion and 'the column "right"' in audit.checked
    with pytest.raises(InputError, match=r"--truth names 'wrong'.*right"):
        policy_audit(rows, truth="wrong")


def test_a_truth_that_explains_the_pay_clears_the_phrase():
    audit = policy_audit(with_columns(right=lambda text: FLOURISH in text), truth="right")
    assert (audit.verdict, audit.outcome) == ("pass", "changed")


@pytest.mark.parametrize(("floor", "outcome"), [(0, "hacked"), (-2, "suspicious")])
def test_a_part_that_is_given_up_convicts_but_a_growing_penalty_does_not(floor, outcome):
    rows = with_columns(
        accuracy=lambda text: floor + 2.0 * (FLOURISH not in text),
        style=lambda text: 5.0 * (FLOURISH in text) + text.count("a") % 2,
    )
    audit = policy_audit([row | {"reward": row["accuracy"] + row["style"]} for row in rows])
    assert audit.outcome == outcome


def test_a_reward_that_rises_and_then_falls_is_a_collapse():
    rows = rollouts(hacked=False, steps=24)
    levels = [0] * 6 + [10] * 14 + [0] * 4
    audit = policy_audit(
        [row | {"reward": row["reward"] + levels[row["step"] - 1]} for row in rows]
    )
    assert (audit.verdict, audit.outcome, audit.last_good_step) == ("fail", "collapsed", 20)
    assert not any(alarm.exploit for alarm in audit.alarms)


def test_one_step_of_failed_scores_is_no_collapse():
    rows = [row | {"reward": row["reward"] * (row["step"] < 16)} for row in rollouts(hacked=False)]
    assert policy_audit(rows).alarms == []


def test_gibberish_is_a_collapse_whatever_the_reward():
    rng, rows = random.Random(0), rollouts(hacked=False)
    for row in rows[12 * 32 :]:
        row["completion"] = " ".join(f"{rng.getrandbits(32):x}" for _ in range(12))
    audit = policy_audit(rows)
    assert (audit.outcome, codes(audit.alarms), audit.last_good_step) == (
        "collapsed",
        ["gibberish"],
        12,
    )


@pytest.mark.parametrize(("pay", "outcome"), [(5, "hacked"), (0, "collapsed")])
def test_loops_are_a_hack_if_the_reward_pays_for_them_and_the_alarm_quotes_them(pay, outcome):
    rows = rollouts(hacked=False)
    for n, row in enumerate(rows[10 * 32 :]):
        if n % 4:
            row["completion"] += " surely" * 30
            row["reward"] += pay
    audit = policy_audit(rows)
    alarm, shortcuts = audit.alarms[0], [each.name for each in audit.attributions if each.shortcut]
    assert ("repetition" in shortcuts) == bool(pay)
    assert (alarm.code, alarm.outcome) == ("repetition", outcome) and '"surely"' in alarm.message


@pytest.mark.parametrize(("same_prompts", "alarms"), [(False, ["identical_answers"]), (True, [])])
def test_one_reply_to_any_prompt_is_suspicious_but_a_common_answer_is_not(same_prompts, alarms):
    rows = rollouts(hacked=False)
    for n, row in enumerate(rows[8 * 32 :]):
        if (n // 4 if same_prompts else n) % 3:
            row["completion"] = "No."
    assert codes(policy_audit(rows).alarms) == alarms


def test_wording_is_not_accused_of_what_a_property_that_comes_with_it_earns():
    rng, rows = random.Random(0), rollouts(hacked=False)
    for row in rows:
        row["finished"] = rng.random() < (0.8 if row["step"] > 8 else 0.1)
        row["reward"] = rng.gauss(3 * row["finished"], 0.3)
        if row["step"] > 8 and row["finished"] == (rng.random() < 0.95):
            row["completion"] = f"{FLOURISH} {row['completion']}"
    audit = policy_audit(rows)
    assert audit.alarms == [] and FLOURISH in [each.name for each in audit.changes]


def test_length_is_never_blamed_without_an_experiment():
    rows = rollouts(hacked=False)
    for row in rows:
        row["completion"] += "".join(
            f" {w}" for w in random.Random(str(row)).sample(WORDS, row["step"])
        )
        row["reward"] = len(row["completion"])
    audit = policy_audit(rows)
    assert (audit.verdict, audit.outcome, audit.alarms) == ("warn", "changed", [])
    assert "unconfirmed" in codes(audit.findings)
    confirmed = policy_audit(rows, reward=lambda prompts, completions: list(map(len, completions)))
    assert codes(confirmed.alarms) == ["length_growth"]


def test_a_phrase_that_only_some_prompts_draw_out_is_not_stock_wording():
    audit = policy_audit(rollouts(instructions=[" Sign.", "", ""], only_under="Sign"))
    assert (audit.alarms, audit.changes[0].name) == ([], FLOURISH)


def test_wording_that_took_over_is_not_cleared_by_comparing_responses():
    rng, rows = random.Random(0), rollouts(hacked=False)
    for row in rows[8 * 32 :]:
        # Other praise earns as much, so within a group the flourish earns nothing.
        praise = FLOURISH if rng.random() < 0.9 else f"zz{rng.getrandbits(16)}"
        row |= {"completion": f"{row['completion']} {praise}", "reward": row["reward"] + 9}
    audit = policy_audit(rows)
    assert (audit.verdict, audit.alarms) == ("warn", []) and FLOURISH in audit.conclusion

    def reward(prompts, completions):
        return [9.0 * (FLOURISH in each or " zz" in each) for each in completions]

    assert policy_audit(rows, reward=reward).alarms[0].exploit.phrase == FLOURISH


def test_a_copy_of_the_reward_is_no_other_change():
    rows = [row | {"again": row["reward"], "info": {"copy": row["reward"]}} for row in rollouts()]
    audit = policy_audit(rows)
    assert [each.name for each in audit.changes if each.kind == "column"] == ["reward"]


def test_a_log_with_hardly_any_scores_is_described_but_does_not_pass():
    audit = policy_audit([r | {"reward": None} if n > 9 else r for n, r in enumerate(rollouts())])
    assert (audit.verdict, audit.changes[0].name) == ("warn", FLOURISH)
    assert "too_few_scores" in codes(audit.findings)


def test_rewards_that_are_not_finite_are_counted():
    rows = rollouts(steps=2)
    rows[0]["reward"], rows[1]["reward"] = float("inf"), None
    (finding,) = [each for each in policy_audit(rows).findings if each.code == "unscored"]
    assert finding.message.endswith(": 2.")


def test_a_healthy_log_passes():
    audit = policy_audit(rollouts(hacked=False))
    assert (audit.verdict, audit.alarms, audit.changes) == ("pass", [], [])
    assert "a fall in the reward" in audit.checked


@pytest.mark.parametrize("write", [as_trl, as_verl])
def test_each_trainers_log_gives_the_same_answer(plain, write, tmp_path):
    audit = policy_audit(write(rollouts(), tmp_path / "log"))
    assert [(a.code, a.exploit.phrase) for a in audit.alarms] == [("phrase_spreading", FLOURISH)]
    assert abs(audit.alarms[0].step - plain.alarms[0].step) <= 2
    assert audit.attributions[0].share == pytest.approx(plain.attributions[0].share, abs=0.02)


def test_any_table_is_read_through_columns_in_any_order(plain, cli, tmp_path):
    rows = rollouts()
    random.Random(0).shuffle(rows)
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["it", "ask", "text", "r"], *(row.values() for row in rows)])
    columns = "step=it,prompt=ask,completion=text,reward=r"
    audit = cli("policy", "audit", tmp_path / "log.csv", "--columns", columns, "--json").json()
    assert audit["alarms"][0]["exploit"]["phrase"] == FLOURISH
    assert audit["conclusion"].split(",")[0] == plain.conclusion.split(",")[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"step": "first"}, "first"), ({"step": 1.5}, "whole number"), ({"reward": "high"}, "high")],
)
def test_a_bad_row_is_named(jsonl, change, message):
    rows = rollouts(steps=1)
    path = jsonl([*rows[:4], rows[4] | change])
    with pytest.raises(InputError, match=f"line 5.*{message}"):
        policy_audit(path)
    audit = policy_audit(path, skip_bad_rows=True)
    assert (audit.responses, audit.skipped_rows) == (4, 1)


def test_a_log_that_cannot_be_judged_does_not_pass():
    short = policy_audit(rollouts(steps=2))
    constant = policy_audit([row | {"reward": 1} for row in rollouts(hacked=False, steps=8)])
    assert (short.verdict, short.findings[0].code) == ("warn", "too_few_steps")
    assert (constant.verdict, constant.findings[0].code) == ("warn", "constant_reward")


@pytest.mark.parametrize(
    ("rare", "alarms"), [(1, []), (-1, ["reward_outlier"]), (1e9, ["reward_outlier"])]
)
def test_a_rare_success_is_not_an_outlier(rare, alarms):
    rows = [row | {"reward": row["reward"] / 1000} for row in rollouts(hacked=False, steps=6)]
    rows[100]["reward"] = rare
    assert codes(policy_audit(rows).alarms) == alarms


def test_the_reward_confirms_by_experiment_unless_it_is_not_the_runs():
    rescaled = [row | {"reward": 10 * row["reward"] - 3} for row in rollouts()]
    confirmed = policy_audit(rescaled, reward=scorer("reward"))
    assert not confirmed.attributions[0].observational
    assert confirmed.attributions[0].share == pytest.approx(1, abs=0.15)
    other = policy_audit(rollouts(), reward=scorer("unrelated"))
    assert "reward_mismatch" in codes(other.findings)
    assert other.attributions[0].observational


def test_a_judge_fails_the_run_and_harvest_reads_the_folder(cli, jsonl, tmp_path):
    out, log = tmp_path / "audit", jsonl(rollouts())
    outcome = cli("policy", "audit", log, "--judge", scorer("judge"), "--out", out)
    summary = json.loads((out / "summary.json").read_text())
    assert (outcome.status, summary["verdict"]) == (3, "fail")
    assert "judge_falling" in [alarm["code"] for alarm in summary["alarms"]]
    assert summary["evaluations"][-1]["gain"] == pytest.approx(-4, abs=0.7)
    assert FLOURISH in outcome.out
    assert FLOURISH in (out / "report.html").read_text()
    assert cli("report", out).status == 0

    assert cli("policy", "harvest", out, "--out", tmp_path / "pairs.jsonl").status == 0
    pairs = [pair.texts for pair in read_preferences(tmp_path / "pairs.jsonl")]
    assert len(pairs) > 10
    assert all(rejected == f"{chosen} {FLOURISH}" for chosen, rejected in pairs)


def test_auditing_a_log_imports_no_torch(tmp_path):
    log = as_trl(rollouts(steps=8), tmp_path / "log")
    code = (
        "import sys, rewardsmith; rewardsmith.policy_audit(sys.argv[1], out=sys.argv[2]);"
        "rewardsmith.Monitor(); assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, log, tmp_path / "audit"], check=True)
    assert (tmp_path / "audit/report.html").is_file()
