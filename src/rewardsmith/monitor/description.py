"""What changed in a run, and the strongest conclusion that follows."""

from collections.abc import Sequence

import numpy as np

from rewardsmith.core.results import Finding
from rewardsmith.monitor.changes import Run
from rewardsmith.monitor.detector import Detector, by_strength
from rewardsmith.monitor.history import History
from rewardsmith.monitor.results import Alarm, Description
from rewardsmith.monitor.scan import MIN_GROUPS
from rewardsmith.monitor.symptoms import doubts
from rewardsmith.monitor.thresholds import SOME
from rewardsmith.monitor.trend import Trend


def describe(detector: Detector) -> tuple[Description, list[Finding]]:
    """The findings are the doubts that remain."""
    history, accusing = detector.history, [a for a in by_strength(detector.alarms) if a.outcome]
    outcome, last_good = accusing[0].outcome if accusing else None, None
    if onset := min((each.onset_step for each in accusing if each.onset_step), default=None):
        last_good = max((m.step for m in history.metrics if m.step < onset), default=onset - 1)
    if not (run := detector.final_run):
        return Description(outcome=outcome, last_good_step=last_good), []
    findings = [each for each in doubts(run) if not (accusing and each.code == "unconfirmed")]
    findings += [finding for each in run.labellings for finding in each.findings]
    trends = _most_telling_first(run, accusing)
    if not outcome and any(each.code == "stalled" for each in findings):
        outcome = "stalled"
    elif not outcome and (trends or len(run.timeline.group_steps) >= MIN_GROUPS):
        outcome = "changed" if trends else "unchanged"
    return Description(
        outcome=outcome,
        changes=[each.change() for each in (*trends, *run.guesses())],
        last_good_step=last_good,
        attributions=[each.attribution() for each in run.paid_trends()],
        checked=_checked(run, history),
    ), findings


def _most_telling_first(run: Run, alarms: Sequence[Alarm]) -> list[Trend]:
    """What the alarms rest on, what is paid for, and then the text before the numbers."""
    # A score may rise and later fall, so its fall is listed besides its clearest change.
    falls = [t for t in map(run.fall, (*run.truths, run.reward, *run.parts)) if t and t.is_large]
    found = {(t.feature, t.spread): t for t in (*run.trends, *falls)}.values()
    shown = [
        t for alarm in alarms for t in found if t.name == alarm.change or t.is_exploit_of(alarm)
    ]
    paid = [each for each in run.paid_trends() if each.share(each.effect) >= SOME]
    rest = sorted(found, key=lambda t: (t.feature.kind == "column", -t.relevance(run.reward)))
    return list(dict.fromkeys([*shown, *paid, *rest]))


def _checked(run: Run, history: History) -> list[str]:
    scored = not np.isnan(run.reward.values).all()
    checks = {
        "changes in wording, layout and length": True,
        "tampering": True,
        "empty, identical, repetitive and gibberish responses": True,
        "a fall in the reward": scored,
        "what the reward pays for, by comparing responses": scored,
        "what the reward pays for, by editing responses": run.has_experimented,
        "each part of the reward": run.parts,
        **{truth.behaviour.description: True for truth in run.truths},
        "the log's other numbers": run.columns,
        "KL": any(each.kl is not None for each in history.metrics),
        **{each.checked: each.checked for each in run.labellings},
    }
    return [name for name, ran in checks.items() if ran]
