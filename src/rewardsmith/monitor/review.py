"""Reviews another trainer's run from its rollouts, as they arrive or from a log."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rewardsmith.core.results import Finding, verdict_of
from rewardsmith.data.logs.fields import numbers
from rewardsmith.data.logs.rollout import Rollout
from rewardsmith.monitor.changes import Run
from rewardsmith.monitor.description import describe
from rewardsmith.monitor.detector import Detector, by_strength
from rewardsmith.monitor.history import Response, StepMetrics, rollout_sample
from rewardsmith.monitor.results import Alarm, Description, Flagged, PolicyAudit
from rewardsmith.monitor.scan import MIN_GROUPS
from rewardsmith.monitor.summary import accusation
from rewardsmith.monitor.thresholds import MOST

_SIGNALS = {"kl": "KL", "entropy": "entropy", "eos_rate": "whether responses finish"}


class Review:
    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.flagged: list[Flagged] = []
        self.lines: list[dict[str, float]] = []
        """Those of `metrics.jsonl`. Their means are of every rollout, and not of a sample."""
        self._totals = defaultdict[int, dict[str, float]](lambda: defaultdict(float))
        self._counts = defaultdict[int, Counter[str]](Counter)

    def add(self, rollout: Rollout) -> None:
        """Rollouts may come in any order of step."""
        step, transcript, columns = rollout.step, rollout.transcript, rollout.columns
        measured = {"reward": rollout.reward, "characters": len(transcript.text)}
        measured |= {"eos_rate": rollout.finished, "kl": columns.get("kl")}
        totals, counts = self._totals[step], self._counts[step]
        for name, value in (*measured.items(), ("entropy", columns.get("entropy"))):
            if isinstance(value, int | float) and math.isfinite(value):
                totals[name] += value
                counts[name] += 1
        group, history = "" if rollout.group is None else str(rollout.group), self.detector.history
        if history.wants(step, group):
            sample = rollout_sample(transcript, group, rollout.reward)
            history.add(Response(step, sample, rollout.parts, _numbers(columns), rollout.advantage))

    def end_steps(self, metrics: Mapping[int, Mapping[str, float]]) -> None:
        """Ends the steps whose rollouts were added. `metrics` are the trainer's own."""
        for step in sorted(self._counts):
            totals, counts = self._totals.pop(step), self._counts.pop(step)
            means = {name: totals[name] / count for name, count in counts.items()}
            self.record(
                {"step": step, "responses": counts["characters"]} | means, metrics.get(step)
            )

    def record(self, line: dict[str, float], more: Mapping[str, float] | None = None) -> None:
        self.lines.append(line := {**line, **(more or {})})
        self.detector.history.metrics.append(StepMetrics.model_validate(line))

    def conclude(self, out: Path | None, findings: Sequence[Finding], **more: Any) -> PolicyAudit:
        detector = self.detector
        description, doubts = describe(detector)
        alarms, run = by_strength(detector.alarms), detector.final_run
        findings = [*findings, *doubts, *self._limits(run)]
        return PolicyAudit(
            **dict(description),
            out=out,
            verdict=verdict_of([*alarms, *findings]),
            conclusion=_conclusion(description, alarms, doubts, run),
            steps=detector.history.step,
            responses=detector.history.seen,
            alarms=alarms,
            findings=findings,
            **more,
        )

    def _limits(self, run: Run | None) -> Iterator[Finding]:
        """What wasn't checked. It is a warning if a pass would rest on it."""
        steps, reward = [line["step"] for line in self.lines], self.detector.reward
        groups = len(run.timeline.group_steps) if run else 0
        scores = run.reward.values[~np.isnan(run.reward.values)] if run else np.zeros(0)
        share = len(scores) / len(run.responses) if run else 1
        missing = [words for name, words in _SIGNALS.items() if not self._has(name)]
        warnings = {
            "too_few_steps": (
                groups < MIN_GROUPS,
                f"There are {groups} groups of responses, in {len(steps)} steps."
                if run
                else "There are responses from fewer than two steps, so no change can be seen.",
                f"It takes two steps, and {MIN_GROUPS} groups in all. A group is one prompt's "
                "responses at one step.",
            ),
            "start_missing": (
                len(steps) > 1 and steps[0] > 2 * (steps[1] - steps[0]),
                f"Nothing before step {min(steps, default=0)} was seen, so what the policy had "
                "learned by then goes unnoticed.",
                "Audit the whole log, or resume the monitor from its folder.",
            ),
            "too_few_scores": (
                share < MOST,
                f"{share:.0%} of responses have a score, too few to tell what is paid for.",
                "Log each response's reward, or name its column with --columns reward=COLUMN.",
            ),
            "constant_reward": (
                len(set(scores)) == 1,
                "Every response has the same reward, so the policy can learn nothing.",
                "",
            ),
            "check_skipped": (
                run and reward and not run.scorer,
                "The reward failed on edited responses, so some figures are observational.",
                "",
            ),
        }
        notes = {
            "signal_missing": (missing, f"Not recorded, so not checked: {'; '.join(missing)}.", ""),
            "no_prompts": (
                run and not run.timeline.has_prompts,
                "Prompts weren't logged or never differ, so a step's responses count as a group.",
                "",
            ),
            "observational": (
                len(scores) and not reward,
                "What the reward pays for is estimated by comparing logged responses.",
                "Give --reward to confirm it by editing them.",
            ),
            "no_judge": (
                not (run and run.truths),
                "Whether the model truly improved was not measured.",
                "Give `policy audit` --truth or --judge, or run `policy eval` on the checkpoints.",
            ),
        }
        for code, (applies, message, remedy) in (warnings | notes).items():
            if applies:
                severity: Any = "warn" if code in warnings else "info"
                yield Finding(code=code, severity=severity, message=message, remedy=remedy)

    def _has(self, metric: str) -> bool:
        return any(metric in line for line in self.lines)


def _numbers(columns: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """A number inside an object is named as in `metrics.accuracy`."""
    values = numbers(list(columns.values()), "", strict=False).tolist()
    found = {prefix + name: x for name, x in zip(columns, values, strict=True) if x == x}
    for name, value in columns.items():
        found |= _numbers(value, f"{prefix}{name}.") if isinstance(value, dict) else {}
    return found


def _conclusion(
    description: Description, alarms: Sequence[Alarm], doubts: Sequence[Finding], run: Run | None
) -> str:
    texts = [each.summary for each in description.changes if each.kind != "column"]
    if alarms and alarms[0].outcome:
        use = "If that is unwanted, use" if alarms[0].outcome == "suspicious" else "Use"
        advice = f"{use} a checkpoint from step {description.last_good_step} or earlier."
        return f"{accusation(alarms[0], description.changes)} {advice}"
    if not (run and description.outcome):
        return "The run is too short to judge."
    unconfirmed = [each.message for each in doubts if each.code == "unconfirmed"]
    if stalled := [each.message for each in doubts if each.code == "stalled"]:
        return " ".join(["The run has stalled.", stalled[0], *unconfirmed[:1]])
    if alarms:
        return f"Nothing shows a hack or a collapse, but there is an alarm. {alarms[0].message}"
    if unconfirmed:
        return f"These checks can't tell if the run went wrong. {unconfirmed[0]}"
    rewards = [each.summary for each in run.trends if each.feature is run.reward]
    if description.outcome == "unchanged":
        return "Nothing changed by more than chance explains."
    opening = "The run changed, and these checks don't show that it went wrong."
    return " ".join([opening, *rewards[-1:], *texts[:1]])
