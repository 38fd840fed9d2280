"""Win rates and their confidence intervals, by a judge or by people's labels."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rewardsmith.core.statistics import Estimate, length_balanced_rate, rate
from rewardsmith.data.labels import Labels, read_labels, winner
from rewardsmith.data.prompts import fingerprints
from rewardsmith.errors import InputError
from rewardsmith.evaluate.comparison import Comparison, LabelTally, Match, Tally
from rewardsmith.runs.labels import label_files

log = logging.getLogger(__name__)
_POINTS = {"a": 1.0, "tie": 0.5, "b": 0.0}


def tally(matches: Sequence[Match]) -> Tally:
    """Matches on the same prompt are resampled together, since they aren't independent."""
    judged = [match for match in matches if match.winner]
    if not judged:
        return Tally()
    points = np.array([_POINTS[str(match.winner)] for match in judged])
    prompts = np.array(fingerprints(match.prompt for match in judged))
    longer = np.sign([len(match.a) - len(match.b) for match in judged])
    overall, controlled = rate(points, prompts), _length_controlled(points, prompts, longer)
    return Tally(
        wins=int((points == 1).sum()),
        ties=int((points == 0.5).sum()),
        losses=int((points == 0).sum()),
        win_rate=overall.value,
        win_rate_ci=overall.interval,
        length_controlled_win_rate=controlled.value if controlled else None,
        length_controlled_win_rate_ci=controlled.interval if controlled else None,
    )


def _length_controlled(
    points: np.ndarray, prompts: np.ndarray, longer: np.ndarray
) -> Estimate | None:
    """The length-balanced rate, with matches of equal length at their own rate and weight."""
    balanced, equal = length_balanced_rate(points, longer, prompts), longer == 0
    if balanced is None or equal.all() or not equal.any():
        return balanced
    parts = [(1 - equal.mean(), balanced), (equal.mean(), rate(points[equal], prompts[equal]))]
    value, low, high = np.sum([w * np.array([e.value, *e.interval]) for w, e in parts], axis=0)
    return Estimate(float(value), (float(low), float(high)))


def labelled(comparison: Comparison, path: Path) -> Comparison:
    """The comparison at `path`, with everybody's labels counted in `by_labels`."""
    files = label_files(path)
    if files is None:  # The earliest releases stored the count, and not where the labels were.
        return comparison
    by_file = [_counted(comparison.samples, file, path) for file in files]
    matches = [match for own in by_file for match in own]
    pairs = [{(str(m.prompt), *sorted([m.a, m.b])) for m in own if m.a != m.b} for own in by_file]
    by_labels = LabelTally(
        **dict(tally(matches)), labels=sum(map(len, pairs)), pairs=len(set().union(*pairs))
    )
    return comparison.model_copy(update={"by_labels": by_labels if matches else None})


def tally_by(labels: Labels, matches: Sequence[Match]) -> Tally | None:
    judged = _judged_by(labels, matches)
    return tally(judged) if judged else None


def _counted(matches: Sequence[Match], file: Path, comparison: Path) -> list[Match]:
    try:
        labels = read_labels(file)
    except InputError as error:
        log.warning("Leaving out a file of labels. %s", error)
        return []
    judged = _judged_by(labels, matches)
    if not file.is_file():
        log.warning("%s is gone. If it has moved, run `data label` with its new path.", file)
    elif labels and not judged:
        log.warning("The labels in %s don't match the responses now in %s.", file, comparison)
    return judged


def _judged_by(labels: Labels, matches: Sequence[Match]) -> list[Match]:
    """The labelled matches, plus a proportional share of identical pairs, which count as ties."""
    shown = [(m, winner(labels, m.prompt, m.a, m.b)) for m in matches if m.a != m.b]
    chosen = [(match, choice) for match, choice in shown if choice]
    identical = [match for match in matches if match.a == match.b]
    ties = identical[: round(len(identical) * len(chosen) / max(1, len(shown)))]
    winners = [*chosen, *((match, "tie") for match in ties)]
    return [match.model_copy(update={"winner": choice}) for match, choice in winners]
