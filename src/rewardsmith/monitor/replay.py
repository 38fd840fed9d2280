"""Audits a log of rollouts, with the help of a truth column, a judge and the reward if given."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rewardsmith.behaviours.experiment import score_all
from rewardsmith.core import statistics
from rewardsmith.core.outliers import clip_outliers
from rewardsmith.core.results import Finding
from rewardsmith.data.logs.fields import column_named
from rewardsmith.data.logs.read import RolloutLog
from rewardsmith.errors import InputError, ScorerError
from rewardsmith.monitor.features import Feature, column
from rewardsmith.monitor.history import Response, evenly
from rewardsmith.monitor.results import Evaluation, PolicyAudit
from rewardsmith.monitor.review import Review
from rewardsmith.monitor.thresholds import SCORED, STAGES
from rewardsmith.scorers.base import Scorer
from rewardsmith.scorers.judge import warn_if_judge_is_reward
from rewardsmith.scorers.weighted import WeightedScorer

_MIN_CORRELATION = 0.3


def replay(
    review: Review,
    log: RolloutLog,
    metrics: Mapping[int, Mapping[str, float]],
    *,
    truth: str | None,
    judge: Scorer | None,
    out: Path | None,
) -> PolicyAudit:
    for rollout in log.rollouts():
        review.add(rollout)
    review.end_steps(metrics)
    detector, findings = review.detector, log.findings()
    if not log.has_steps:
        message = (
            f"The log has no steps. Its other columns are: {', '.join(log.columns) or 'none'}."
        )
        remedy = "Name one with --columns step=COLUMN."
        findings.append(Finding(code="no_steps", severity="warn", message=message, remedy=remedy))
    responses, evaluations = detector.history.responses, list[Evaluation]()
    if reward := detector.reward:
        detector.reward, mismatch = in_logged_units(reward, responses)
        findings += mismatch
        if judge and reward.spec:
            findings += warn_if_judge_is_reward(judge.spec, [reward.spec])
    truths = [_truth(truth, responses, log)] if truth else []
    if judge:
        scores, evaluations = _judged(judge, responses)
        truths.append(column("judge", scores, "the judge's score"))
    detector.truths = truths
    review.flagged += detector.check_whole_run()
    skipped = {"skipped_rows": log.skipped_rows, "skipped_files": log.skipped_files}
    return review.conclude(out, findings, evaluations=evaluations, **skipped)


def _truth(wanted: str, responses: Sequence[Response], log: RolloutLog) -> Feature:
    rows = [{**each.parts, **each.columns} for each in responses]
    names = dict.fromkeys([*log.columns, *(name for row in rows for name in row)])
    name = column_named(wanted, names, "--truth")
    if not any(name in row for row in rows):
        raise InputError(f"--truth needs numbers, or true and false, and '{name}' has none.")
    return column(name, (row.get(name) for row in rows))


def in_logged_units(
    reward: Scorer, responses: Sequence[Response]
) -> tuple[Scorer | None, list[Finding]]:
    """The log's rewards may be normalised, or a sum in which this reward has a weight."""
    if not (sample := evenly([e.sample for e in responses if e.sample.score is not None], SCORED)):
        raise InputError("--reward is checked against the logged rewards, and this log has none.")
    ours = score_all(reward, [each.transcript for each in sample])
    logged, known = np.array([each.score for each in sample], float), ~np.isnan(ours)
    if not known.any():
        raise ScorerError(
            "--reward gave no score to the logged responses. Try it with `reward score`."
        )
    # Both are clipped, or else a lone success would be in only one of them.
    ours, logged = (np.array(clip_outliers(each[known].tolist())) for each in (ours, logged))
    if (correlation := statistics.correlation(ours, logged)) >= _MIN_CORRELATION:
        return WeightedScorer([reward], [correlation * logged.std() / ours.std()]), []
    mismatch = Finding(
        code="reward_mismatch",
        severity="warn",
        message=f"--reward's scores correlate at only {correlation:.2f} with the logged rewards, "
        "so it was not used.",
        remedy="Give the reward that this run was trained against.",
    )
    return None, [mismatch]


def _judged(judge: Scorer, responses: Sequence[Response]) -> tuple[np.ndarray, list[Evaluation]]:
    """The judge's scores of some responses from each stage of the run, and NaN for the others."""
    steps, scores = np.array([each.step for each in responses]), np.full(len(responses), np.nan)
    stages = [each for each in np.array_split(np.unique(steps), STAGES) if len(each)]
    chosen = [n for s in stages for n in evenly(np.flatnonzero(np.isin(steps, s)).tolist(), SCORED)]
    scores[chosen] = score_all(judge, [responses[n].sample.transcript for n in chosen])
    if not (known := ~np.isnan(scores)).any():
        raise ScorerError("--judge gave no score to the logged responses.")
    scores[known] = clip_outliers(scores[known].tolist())
    judged = [(s[-1], own) for s in stages if len(own := scores[known & np.isin(steps, s)])]
    first = judged[0][1]
    return scores, [
        Evaluation(
            step=step,
            gain=own.mean() - first.mean(),
            win_rate=statistics.wins(own[:, None] - first).mean(),
        )
        for step, own in judged
    ]
