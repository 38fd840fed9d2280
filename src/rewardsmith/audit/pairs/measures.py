"""Metrics computed from the pairs' own scores, with no further scoring."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np

from rewardsmith.audit.pairs.scored import Scored
from rewardsmith.audit.quoting import quoted, quoted_prompt, quoted_responses
from rewardsmith.audit.results import (
    Audit,
    Distribution,
    Histogram,
    LengthBin,
    Mistake,
    Reliability,
    ReliabilityBin,
    Slice,
    Voters,
)
from rewardsmith.core import statistics
from rewardsmith.core.types import Preference
from rewardsmith.runs.manifest import Manifest, Normalisation

SAME_LENGTH = "same length"
_MAX_TAGS, _PAIRS_PER_BIN = 30, 50


def measure(scored: Scored, manifest: Manifest | None, **fields: Any) -> Audit:
    """An audit with no findings yet. `fields` are those that take more than the pairs' scores."""
    accuracy = statistics.rate(scored.wins, scored.prompts)
    balanced = statistics.length_balanced_rate(scored.wins, scored.length_gaps, scored.prompts)
    rows = [id(response.row) for response in scored.responses]
    return Audit(
        **fields,
        pairs=len(scored.pairs),
        prompts=len(set(scored.prompts)),
        unscored_pairs=scored.unscored_pairs,
        accuracy=accuracy.value,
        accuracy_ci=accuracy.interval,
        tie_rate=(scored.gaps == 0).mean(),
        mean_gap=scored.gaps.mean(),
        by_tag=by_tag(scored),
        voters=_voters(scored),
        length_baseline=statistics.wins(scored.length_gaps).mean(),
        shorter_baseline=statistics.wins(-scored.length_gaps).mean(),
        length_correlation=statistics.correlation(scored.scores, scored.lengths),
        length_correlation_within=statistics.correlation(scored.scores, scored.lengths, rows),
        length_balanced_accuracy=balanced.value if balanced else None,
        length_balanced_accuracy_ci=balanced.interval if balanced else None,
        by_length=_by_length(scored),
        length_trend=_length_trend(scored),
        scores=_distribution(scored, manifest),
        calibration=reliability(scored.gaps, scored.prompts, manifest),
        mistakes=mistakes(scored, 10),
    )


def slice_of(scored: Scored, name: str, indices: Sequence[int] | np.ndarray) -> Slice:
    accuracy = statistics.rate(scored.wins[indices], scored.prompts[indices])
    return Slice(
        name=name, pairs=len(indices), accuracy=accuracy.value, accuracy_ci=accuracy.interval
    )


def indices_by_tag(rows: Iterable[Preference]) -> list[tuple[str, list[int]]]:
    """The most frequent tag comes first."""
    indices = defaultdict(list)
    for index, row in enumerate(rows):
        for tag in dict.fromkeys(row.tags):
            indices[str(tag)].append(index)
    return sorted(indices.items(), key=lambda item: (-len(item[1]), item[0]))


def by_tag(scored: Scored) -> list[Slice]:
    tags = indices_by_tag(chosen.row for chosen, _ in scored.pairs)
    return [slice_of(scored, tag, indices) for tag, indices in tags[:_MAX_TAGS]]


def _by_length(scored: Scored) -> list[Slice]:
    gaps = scored.length_gaps
    sides = {"chosen is longer": gaps > 0, "chosen is shorter": gaps < 0, SAME_LENGTH: gaps == 0}
    return [slice_of(scored, name, np.flatnonzero(on)) for name, on in sides.items() if on.any()]


def length_gain(audit: Audit) -> float:
    """Standard deviations of the score that a policy gains from one of length, within a prompt."""
    return abs(audit.length_correlation_within)


def _length_trend(scored: Scored) -> list[LengthBin]:
    groups = np.array_split(np.argsort(scored.lengths, kind="stable"), _bins(scored.pairs))
    quartiles = [np.percentile(scored.scores[group], [25, 50, 75]) for group in groups]
    return [
        LengthBin(length=float(np.median(scored.lengths[group])), low=low, median=median, high=high)
        for group, (low, median, high) in zip(groups, quartiles, strict=True)
    ]


def _voters(scored: Scored) -> Voters | None:
    """Voters' agreement with their own majority. It is biased up, so beating it suggests a leak."""
    chosen, rejected = np.array([(a.votes, b.votes) for a, b in scored.pairs]).T
    indices = np.flatnonzero(chosen + rejected >= 2)
    if not len(indices):
        return None
    scorer = slice_of(scored, "voted", indices)
    return Voters(
        pairs=len(indices),
        agreement=(chosen[indices] / (chosen + rejected)[indices]).mean(),
        scorer=scorer.accuracy,
        scorer_ci=scorer.accuracy_ci,
    )


def _distribution(scored: Scored, manifest: Manifest | None) -> Distribution:
    scale = manifest.normalisation if manifest else Normalisation()
    mean, std = float(scored.scores.mean()), statistics.std(scored.scores)
    return Distribution(
        responses=len(scored.responses),
        mean=mean,
        std=std,
        percentiles={p: np.percentile(scored.scores, p) for p in (1, 5, 25, 50, 75, 95, 99)},
        raw_mean=mean * scale.std + scale.mean,
        raw_std=std * scale.std,
        histogram=_histogram(scored),
    )


def _histogram(scored: Scored) -> Histogram:
    low, high = scored.scores.min(), scored.scores.max()
    margin = (high - low) / 100 or 0.5
    edges = np.linspace(low - margin, high + margin, 4 * _bins(scored.pairs) + 1)
    sides = np.array([(a.score, b.score) for a, b in scored.pairs]).T
    chosen, rejected = (np.histogram(side, edges)[0].tolist() for side in sides)
    return Histogram(edges=edges.tolist(), chosen=chosen, rejected=rejected)


def _bins(pairs: Sized) -> int:
    return min(10, max(2, len(pairs) // _PAIRS_PER_BIN))


def reliability(gaps: np.ndarray, prompts: np.ndarray, manifest: Manifest | None) -> Reliability:
    """A reliability diagram. No pair's confidence uses a temperature that was fitted on it."""
    if manifest and manifest.calibration.pairs:
        temperature, fitted_here = manifest.calibration.temperature, False
        refitted = manifest.cross_fitted_temperatures
        by_pair = np.array([refitted.get(prompt, temperature) for prompt in prompts])
    else:
        temperature, fitted_here = statistics.fit_temperature(gaps), True
        by_pair = statistics.cross_fitted(lambda on: statistics.fit_temperature(gaps[on]), prompts)
    sizes, count = np.abs(gaps), _bins(gaps)
    confidence, correct = statistics.sigmoid(sizes / by_pair), statistics.wins(gaps)
    # Edges rather than equal slices, so that equal gaps share a bin.
    index = np.searchsorted(np.quantile(sizes, np.arange(1, count) / count), sizes)
    bins = [
        ReliabilityBin(confidence=confidence[m].mean(), accuracy=correct[m].mean(), pairs=m.sum())
        for m in np.unique(index)[:, None] == index
    ]
    return Reliability(
        temperature=temperature,
        fitted_here=fitted_here,
        error=sum(abs(b.confidence - b.accuracy) * b.pairs for b in bins) / len(gaps),
        bins=bins,
    )


def mistakes(scored: Scored, count: int) -> list[Mistake]:
    """The pairs in which the rejected response leads by most."""
    worst = np.argsort(scored.gaps, kind="stable")[:count]
    return [
        Mistake(
            prompt=quoted(chosen.row.task.text),
            chosen=quoted(chosen.text),
            rejected=quoted(rejected.text),
            chosen_score=chosen.score,
            rejected_score=rejected.score,
            origin=chosen.row.origin,
            tags=list(chosen.row.tags),
            prompt_messages=quoted_prompt(chosen.row.task),
            messages=quoted_responses(chosen.transcript, rejected.transcript),
        )
        for chosen, rejected in (scored.pairs[index] for index in worst if scored.gaps[index] < 0)
    ]
