"""The verdict on a run that has ended."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rewardsmith.core.results import Finding, Verdict
from rewardsmith.evaluate.comparison import Comparison, Tally
from rewardsmith.monitor.inflation import Inflation
from rewardsmith.monitor.options import WatchConfig
from rewardsmith.monitor.results import (
    Alarm,
    Change,
    ChosenBy,
    Description,
    Ending,
    Evaluation,
    HeldOutReward,
    RunSummary,
)
from rewardsmith.monitor.thresholds import LISTED

_HEADLINES: dict[str | None, str] = {
    "hacked": "The reward was hacked.",
    "collapsed": "The run collapsed.",
    "suspicious": "Look at this.",
}
_RELATIONS = {"a": "beats", "b": "loses to", None: "is not shown to beat"}
NOT_MEASURED = "Whether {}/ beats the starting model was not measured."
_NO_CHECKPOINT = "No checkpoint beat the starting model, so best/ is a copy of it."
# How a conclusion ends, in this release and in earlier ones.
_JUDGEMENT = re.compile(
    r"(By the (judge|reward), |The win rate is inflated, [^.]+\. Without it, |Whether )"
    r"(best|final)/ [^.]+\.$"
)
_JUDGE_FINDINGS = ("no_judge", "judge_is_reward", "unjudged", "judge_inflated")


@dataclass(frozen=True)
class Evidence:
    alarms: Sequence[Alarm]
    """The strongest first."""
    evaluations: Sequence[Evaluation]
    test: Comparison
    """It evaluates best/. If that is the starting model, it evaluates final/ instead."""
    description: Description
    doubts: Sequence[Finding]
    inflation: Inflation | None
    eval_reward: HeldOutReward | None
    reward_judged: bool
    """Reward functions scored --eval-data, and stood in for a judge."""


def summarise(config: WatchConfig, ending: Ending, evidence: Evidence) -> RunSummary:
    alarms, test, inflation = evidence.alarms, evidence.test, evidence.inflation
    findings = [*test.findings, *evidence.doubts, *_unmeasured(config, ending, evidence)]
    findings += [inflation.finding] if inflation else []
    count = test if ending.best_step else Tally()
    return RunSummary(
        **{name: getattr(count, name) for name in Tally.model_fields},
        **dict(evidence.description),
        out=config.out,
        verdict=_verdict(ending.stop is not None, [*alarms, *findings], count),
        conclusion=_conclusion(ending, evidence),
        steps=ending.steps,
        stopped_by=ending.stop.code if ending.stop else None,
        alarms=list(alarms),
        findings=findings,
        best_step=ending.best_step,
        best_chosen_by=_chosen_by(evidence),
        evaluations=list(evidence.evaluations),
        examples=test.samples[: min(LISTED, test.prompts)],
        compared="best" if ending.best_step else "final",
        without_exploit=inflation.tally if inflation else None,
        eval_reward=evidence.eval_reward,
    )


def _chosen_by(evidence: Evidence) -> ChosenBy:
    if evidence.evaluations:
        return "eval_reward" if evidence.reward_judged else "judge"
    if not (accusing := [alarm for alarm in evidence.alarms if alarm.outcome]):
        return "last_step"
    return "before_exploit" if any(alarm.exploit for alarm in accusing) else "last_before_alarm"


def accusation(alarm: Alarm, changes: Sequence[Change]) -> str:
    """An alarm's conclusion and evidence, with what the policy did if it doesn't say."""
    quoted = [each.summary for each in changes if each.kind not in ("column", "measure")]
    done = [] if alarm.exploit or alarm.change else quoted[:1]
    return " ".join([_HEADLINES[alarm.outcome], alarm.message, *done])


def with_labels(summary: RunSummary, comparison: Comparison) -> RunSummary:
    """People's labels outrank the judge: they lead the conclusion, and decide the verdict."""
    if not ((labels := comparison.by_labels) and labels.judged and summary.examples):
        return summary
    findings = [finding for finding in summary.findings if finding.code not in _JUDGE_FINDINGS]
    verdict = _verdict(summary.failed, [*summary.alarms, *findings], labels)
    if summary.best_step and labels.leader == "b":
        verdict = "fail"
    elif not summary.best_step and verdict == "pass":
        verdict = "warn"  # best/ is still the starting model.
    model, rest = f"{summary.compared}/", _JUDGEMENT.sub("", summary.conclusion).strip()
    sentences = [
        f"By people's {labels.extent}, {model} {_RELATIONS[labels.leader]} the starting model.",
        rest.replace(_NO_CHECKPOINT, "best/ is a copy of the starting model."),
    ]
    if comparison.win_rate is not None:
        sentences.append(
            f"The labels outrank the judge, {comparison.judge}, which gave {model} a win rate of "
            f"{comparison.win_rate:.2f}."
        )
    conclusion = " ".join(filter(None, sentences))
    changes = {"findings": findings, "verdict": verdict, "conclusion": conclusion}
    return summary.model_copy(update=changes)


def _verdict(stopped: bool, findings: Sequence[Finding], count: Tally) -> Verdict:
    if stopped:
        return "fail"
    return "pass" if count.leader == "a" and all(f.severity == "info" for f in findings) else "warn"


def _conclusion(ending: Ending, evidence: Evidence) -> str:
    test, inflation = evidence.test, evidence.inflation
    sentences = [f"The monitor stopped the run at step {ending.steps}."] * bool(ending.stop)
    if any(alarm.outcome for alarm in evidence.alarms):
        sentences.append(accusation(evidence.alarms[0], evidence.description.changes))
    if not ending.changed:
        sentences.append("Training did not change the weights, so best/ is the starting model.")
    elif not ending.best_step and evidence.evaluations:
        sentences.append(_NO_CHECKPOINT)
    elif not ending.best_step:
        sentences.append("No weights were kept from before that, so best/ is the starting model.")
    if _chosen_by(evidence) == "before_exploit" and evidence.alarms[0].outcome == "suspicious":
        sentences.append("If you want that change, use final/.")
    if test.win_rate is not None:
        judge = "the reward" if evidence.reward_judged else "the judge"
        model = "best" if ending.best_step else "final"
        sentences += judged_sentences(test, inflation, model, judge)
    elif ending.best_step:
        sentences.append(NOT_MEASURED.format("best"))
    return " ".join(sentences)


def judged_sentences(test: Tally, inflation: Inflation | None, model: str, judge: str) -> list[str]:
    relation = _RELATIONS[(inflation.tally if inflation else test).leader]
    outcome = f"{model}/ {relation} the starting model on held-out prompts."
    if not inflation:
        return [f"By {judge}, {outcome}"]
    return [
        "The win rate is inflated, since the judge pays for an exploit.",
        f"Without it, {outcome}",
    ]


def no_judge(out: Path, reason: str) -> Finding:
    """`reason` says why the run's own metrics are no substitute."""
    command = f"data label {shlex.quote(str(out))} --out labels.jsonl"
    message = f"This run had no judge, and {reason}."
    remedy = f"Pass --judge, or label it yourself: `{command}`."
    return Finding(code="no_judge", severity="warn", message=message, remedy=remedy)


def _unmeasured(config: WatchConfig, ending: Ending, evidence: Evidence) -> list[Finding]:
    """What was not measured, and why."""
    evaluations, test = evidence.evaluations, evidence.test
    if not ending.changed:
        code, message = "nothing_learned", "final/ has the starting model's weights."
        remedy = "Check that reward_std is above 0, and that --steps exceeds any --critic-warmup."
    elif config.eval_interval == 0:
        code, message = "nothing_held_out", "With --eval-every 0, no prompt was held out."
        remedy = "`policy compare` measures the model on other prompts."
    elif not test.samples and ending.stop and ending.stop.code == "non_finite":
        return []
    elif not test.samples:
        code, message = "too_few_prompts", "There are too few prompts to hold out a test set."
        remedy = "Give more --prompts, or run `policy compare` on others."
    elif not test.judge:
        return [no_judge(config.out, "reward rises whether a model improves or cheats")]
    elif evaluations and not ending.stop and ending.steps not in [e.step for e in evaluations]:
        code = "last_step_unjudged"
        message = "The judge gave no verdict on the last step, so it could not become best/."
        remedy = "Run `policy compare` on final/ and best/, or continue with more steps."
    else:
        return []
    return [Finding(code=code, severity="warn", message=message, remedy=remedy)]
