"""Says whether a run is learning and, if it isn't, why."""

from collections.abc import Iterator
from pathlib import Path

import duckdb

from rewardsmith.core.results import Finding, verdict_of
from rewardsmith.core.storage import files_matching
from rewardsmith.data.logs.layouts import TABLE
from rewardsmith.data.logs.read import RolloutLog, open_log
from rewardsmith.data.logs.store import RolloutStore
from rewardsmith.data.options import LogOptions
from rewardsmith.diagnosis.causes import causes
from rewardsmith.diagnosis.figures import measure
from rewardsmith.diagnosis.results import Cause, Figures, Inspection
from rewardsmith.errors import InputError
from rewardsmith.runs.names import ROLLOUT_FILES

_NOT_CAUSES = ("unchecked", "no_trend")


def diagnose(store: RolloutStore, log: RolloutLog, find: str | None = None) -> Inspection:
    if not store.query("SELECT id FROM rollouts LIMIT 1"):
        raise InputError("The log has no rollouts in those --steps.")
    figures = measure(store, log.weights, find)
    learning, conclusion, trend = _conclusion(figures, log)
    found = [*causes(figures, bool(learning)), trend, *_unchecked(figures, log)]
    found += [Cause(**each.model_dump()) for each in log.findings()]
    return Inspection(
        **dict(figures),
        verdict=verdict_of(found),
        conclusion=conclusion,
        learning=learning,
        findings=sorted(found, key=lambda each: each.severity == "info"),
        layout=log.layout,
        skipped_rows=log.skipped_rows,
        skipped_files=log.skipped_files,
    )


def why_not_learning(run: Path) -> list[Finding]:
    """For the summary of one of our runs. Empty if it learned, or kept no rollouts."""
    if not files_matching(run, [ROLLOUT_FILES]):
        return []
    try:
        with RolloutStore(open_log(run, LogOptions(skip_bad_rows=True))) as store:
            inspection = diagnose(store, store.log)
    except (InputError, OSError, duckdb.Error) as error:  # A full disk mustn't cost the summary.
        message = f"The rollouts couldn't be diagnosed: {error}"
        return [Finding(code="unchecked", severity="info", message=message)]
    warnings = (each for each in inspection.findings if each.severity == "warn")
    reasons = [each for each in warnings if each.code not in _NOT_CAUSES]
    return [] if inspection.learning else [Finding(**each.model_dump()) for each in reasons]


def _conclusion(figures: Figures, log: RolloutLog) -> tuple[bool | None, str, Cause]:
    """Whether the run is learning, that as a sentence, and the finding about the reward's trend."""
    reward, peak = figures.reward, figures.since_peak
    if not reward or reward.margin is None:
        return None, "The log can't show whether the run is learning.", _no_trend(figures, log)
    if peak and peak.direction < 0 and peak.start - peak.end > (peak.start - reward.start) / 2:
        reward = max(reward, peak, key=lambda trend: trend.start)
    change = f"{reward.show()}, and noise explains a change of up to {reward.margin:.2g}."
    if reward.direction < 0:
        remedy = (
            "Lower the learning rate or raise the KL penalty. `policy audit` shows what changed."
        )
        cause = Cause(
            code="falling_reward",
            severity="warn",
            message=f"Reward fell from {change}",
            remedy=remedy,
        )
        return False, f"The run is getting worse: its reward fell from {reward.show()}.", cause
    if reward.direction == 0:
        remedy = "If nothing above explains it, raise the learning rate or lower the KL penalty."
        cause = Cause(
            code="flat_reward", severity="warn", message=f"Reward went from {change}", remedy=remedy
        )
        return False, "The run isn't learning: its reward is flat within its noise.", cause
    rising = [part.name for part in figures.part_figures if part.trend and part.trend.direction > 0]
    message = f"Reward rose from {change}"
    if len(figures.part_figures) > 1 and rising:
        message += f" The parts that rose: {', '.join(rising)}."
    remedy = "A rising reward can also be exploited, which `policy audit` checks."
    cause = Cause(code="learning", severity="info", message=message, remedy=remedy)
    if stalled := [part for part in figures.part_figures if part.stalled_share]:
        conclusion = (
            f"The run isn't learning '{stalled[0].name}'. Its reward rises through other parts."
        )
        return False, conclusion, Cause(code="other_parts_rising", severity="info", message=message)
    return True, f"The run is learning: its reward rose from {reward.show()}.", cause


def _no_trend(figures: Figures, log: RolloutLog) -> Cause:
    message, remedy = "There are too few groups to tell a trend from noise.", "Log more steps."
    if not log.has_rewards:
        message, remedy = "The log has no rewards.", _name(log, "reward")
    elif not log.has_steps:
        message, remedy = "The log has no steps, as an evaluation has none.", _name(log, "step")
    elif len(figures.steps) == 1:
        message = "The log has only one step."
    elif figures.reward:
        message = f"Reward went from {figures.reward.show()}. {message}"
    return Cause(code="no_trend", severity="warn", message=message, remedy=remedy)


def _name(log: RolloutLog, field: str) -> str:
    others = f" The other columns are {', '.join(log.columns[:30])}." * bool(log.columns)
    return f"If a column has them, give --columns {field}=COLUMN.{others}"


def _unchecked(figures: Figures, log: RolloutLog) -> Iterator[Cause]:
    if figures.flat_groups is None and log.has_rewards:
        why = (
            "no prompt has two scored responses in a step"
            if log.has_groups
            else "it has no prompts"
        )
        yield Cause(
            code="unchecked",
            severity="info" if log.has_groups else "warn",  # PPO has no groups to check.
            message=f"The log shows no groups, since {why}. So groups weren't checked.",
            remedy="If a column identifies them, give --columns prompt=COLUMN or group=COLUMN.",
        )
    if log.layout == TABLE.name and log.has_rewards and log.columns and not log.weights:
        yield Cause(
            code="unchecked",
            severity="info",
            message="No weighted sum of columns gives the reward, so its parts weren't checked.",
            remedy="If some columns are its parts, give --columns parts=A+B.",
        )
    if not figures.cut_off:
        yield Cause(
            code="unchecked",
            severity="info",
            message="The log doesn't say which responses were cut off, so that wasn't checked.",
            remedy="If a column does, give --columns finished=COLUMN.",
        )
