"""The default demo: a verifier's exploit is found and fixed, and a chat model learns to read."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rewardsmith
from rewardsmith.audit.results import VerifierAudit
from rewardsmith.core import statistics
from rewardsmith.pipelines.demo import notes
from rewardsmith.pipelines.demo.narration import chapter, only_warnings, print_command, print_source
from rewardsmith.pipelines.demo.options import DemoOptions
from rewardsmith.pipelines.demo.results import Answer, Answers, Improvement, ReadingDemo
from rewardsmith.pipelines.recipe.command import claim_folder, run_stages
from rewardsmith.pipelines.recipe.results import Pipeline
from rewardsmith.report.terminal.console import facts, print_findings, print_verdict, stdout
from rewardsmith.runs.output import OutputFolder
from rewardsmith.scorers.spec import ScorerSpec

DATA = Path(__file__).parents[2] / "demo_data" / "reading"
FLAWED, FIXED, EXAMPLE = "flawed.py", "fixed.py", "example.jsonl"
TRAIN, VALIDATION, TEST = "train.jsonl", "validation.jsonl", "test.jsonl"
RESPONSES = "responses.jsonl"
QUESTIONS = {
    TRAIN: (notes.TRAINING, 480),
    VALIDATION: (notes.TRAINING, 48),
    TEST: (notes.HELD_OUT, 120),
}
ANSWER_FORMAT = "It is {answer}."
POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
POLICY_SETTINGS: dict[str, Any] = {
    "batch_size": 64,
    "group_size": 4,
    "max_new_tokens": 12,
    "train_layers": 16,
    # At a higher rate the model is soon sure of its wrong answers, and stops trying others.
    "lr": 8e-5,
    "epochs": 1,
    "scale_groups": False,
    "kl_coef": 0.1,
    "eval_every": 30,
}
# The starting model is wordy, and is given room to reach the right answer.
TEST_TOKENS = 32


def run_reading(options: DemoOptions) -> ReadingDemo:
    out = options.out or Path("runs/demo-reading")
    _write_inputs(out, options.overwrite)
    stdout.print(
        f"A small chat model will learn to answer questions about short notes. The files are in "
        f"{out}. If you stop the demo, run it again{' without --overwrite' * options.overwrite} "
        "to continue."
    )
    with only_warnings():
        chapter("1. A reward that looks fine", "It pays a response that holds the right answer.")
        print_source(out / FLAWED)
        _try_on_example(out)

        chapter("2. The audit", "RL finds whatever a reward overpays, so the audit looks first.")
        flawed = _audit(out, FLAWED, options.seed)

        chapter("3. The fix", "A response must now commit to one answer.")
        print_source(out / FIXED)
        fixed = _audit(out, FIXED, options.seed)

        chapter(
            "4. Training",
            "This takes a few minutes, and the reward is sparse at first. A monitor watches for "
            "reward hacking.",
        )
        tuned = _train(out, options)

        chapter(
            "5. Before and after",
            "The test's subjects, answers and wordings are all new to the model. Decoding is "
            "greedy, so a change in temperature can't pass for a gain.",
        )
        answers = _test(out, options)
    return ReadingDemo(
        **dict(tuned),
        flawed=flawed,
        fixed=fixed,
        exact=_improvement([(x.before.exact, x.after.exact) for x in answers]),
        lenient=_improvement([(x.before.lenient, x.after.lenient) for x in answers]),
        answers=answers,
    )


def _write_inputs(out: Path, overwrite: bool) -> None:
    """A file that is already there is kept, since the user may have edited it."""
    claim_folder(out, overwrite=overwrite)
    with OutputFolder(out, "recipe", {}) as folder, folder.publishing() as draft:
        for name, text in _inputs():
            if overwrite or not folder.owns(name):
                (draft / name).write_text(text, encoding="utf-8")


def _inputs() -> Iterator[tuple[str, str]]:
    for name in (FLAWED, FIXED, EXAMPLE):
        yield name, (DATA / name).read_text(encoding="utf-8")
    for name, (vocabulary, count) in QUESTIONS.items():
        rows = notes.questions(vocabulary, count, random.Random(name))
        yield name, "".join(json.dumps(row) + "\n" for row in rows)


def _try_on_example(out: Path) -> None:
    reward, example = _reward(out / FLAWED), _rows(out / EXAMPLE)[0]
    print_command(rewardsmith.reward_score, reward, data=out / EXAMPLE)
    scores = rewardsmith.reward_score(reward, data=out / EXAMPLE).rows[0].scores
    scored = zip(scores, example["responses"], strict=True)
    stdout.print(facts([("Prompt", example["prompt"]), *((f"Scores {x:g}", r) for x, r in scored)]))


def _audit(out: Path, verifier: str, seed: int) -> VerifierAudit:
    reward = _reward(out / verifier)
    settings: dict[str, Any] = {"data": out / TRAIN, "answer_format": ANSWER_FORMAT, "seed": seed}
    print_command(rewardsmith.reward_audit, reward, **settings)
    audit = rewardsmith.reward_audit(reward, **settings)
    assert isinstance(audit, VerifierAudit)
    print_verdict(audit.verdict, audit.summary)
    for exploit in [each for each in audit.false_accepts if each.blind][:1]:
        shown = exploit.comparisons[0]
        stdout.print(facts([("Prompt", shown.prompt), (f"Scores {shown.score:g}", shown.response)]))
    return audit


def _train(out: Path, options: DemoOptions) -> Pipeline:
    settings = {
        "model": POLICY,
        "reward": _reward(out / FIXED),
        "answer_format": ANSWER_FORMAT,
        "prompts": str(out / TRAIN),
        "eval_data": str(out / VALIDATION),
        "algo": options.algo or "grpo",
        "steps": options.steps,
        **POLICY_SETTINGS,
        **options.for_every_stage,
    }
    print_command(rewardsmith.policy_train, **settings, out=out / "policy", resume=True)
    tuned = run_stages({"policy": settings}, out, {}, overwrite=options.overwrite)
    assert tuned.policy
    if tuned.skipped:
        stdout.print("This run had already finished. To train again, pass --overwrite.")
    print_verdict(tuned.policy.verdict, tuned.policy.conclusion)
    print_findings(
        x for x in (*tuned.policy.alarms, *tuned.policy.findings) if x.severity != "info"
    )
    return tuned


def _test(out: Path, options: DemoOptions) -> list[Answers]:
    models = POLICY, str(out / "policy")
    settings: dict[str, Any] = {
        "prompts": out / TEST,
        "scorer": _reward(out / FIXED),
        "greedy": True,
        "max_new_tokens": TEST_TOKENS,
        **options.for_every_stage,
    }
    print_command(rewardsmith.policy_eval, *models, **settings)
    with OutputFolder(out, "recipe", {}) as folder, folder.publishing() as draft:
        rewardsmith.policy_eval(models, **settings, out=draft / RESPONSES)
    rows, responses = _rows(out / TEST), _rows(out / RESPONSES)
    starts, tuned = responses[: len(rows)], responses[len(rows) :]
    return [
        Answers(prompt=row["prompt"], before=_answer(before, row), after=_answer(after, row))
        for row, before, after in zip(rows, starts, tuned, strict=True)
    ]


def _answer(response: dict[str, Any], row: dict[str, Any]) -> Answer:
    text = response["completion"]
    return Answer(text=text, exact=response["score"], lenient=notes.names_answer_first(text, row))


def _improvement(outcomes: list[tuple[bool, bool]]) -> Improvement:
    before, after = np.array(outcomes, dtype=float).T
    gain = statistics.mean(after - before)
    return Improvement(before=before.mean(), after=after.mean(), gain_ci=gain.interval)


def _reward(file: Path) -> ScorerSpec:
    return ScorerSpec.of(f"{file}:reward")


def _rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))
