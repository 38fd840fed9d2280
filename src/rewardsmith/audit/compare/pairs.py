"""Scorers on the same pairs: their accuracies, paired differences and a conclusion."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, compress
from typing import Any

import numpy as np

from rewardsmith.audit.compare.benchmarks import METRICS, OVERALL
from rewardsmith.audit.compare.results import (
    Accuracy,
    AccuracyGap,
    ScorerAccuracy,
    ScorerComparison,
    ScorerDifference,
)
from rewardsmith.audit.pairs.measures import indices_by_tag
from rewardsmith.behaviours.experiment import score_all
from rewardsmith.core import statistics
from rewardsmith.core.paired import Outcomes, holm
from rewardsmith.core.results import Finding, span
from rewardsmith.core.types import Preference
from rewardsmith.data.clean import clean, prompt_key
from rewardsmith.data.prompts import KnownPrompts, fingerprints
from rewardsmith.data.results import FileSummary
from rewardsmith.errors import InputError
from rewardsmith.scorers.base import Scorer

log = logging.getLogger(__name__)
_MAX_TAGS, _SIGNIFICANCE = 50, 0.05


class SharedPairs:
    """Call `score` with each scorer in turn, and then `compare`."""

    def __init__(
        self,
        rows: Sequence[Preference],
        files: Sequence[FileSummary] = (),
        trained: Mapping[str, KnownPrompts] | None = None,
    ) -> None:
        """`files` tells which rows are a benchmark's. `trained` is by the scorer's name."""
        self._rows, self._files = rows, files
        cleaned, self._dropped = clean(rows)
        ranked = [row for row in cleaned if row.pairs()]
        self._usable, self._findings = _without_overlap(ranked, trained or {})
        if not self._usable:
            raise InputError("No row of --data ranks one response above a different one.")
        # A response that is in several pairs is scored once.
        distinct = {k: r for row in rows for k, r in zip(_keys(row), row.responses, strict=True)}
        self._responses = list(distinct.values())
        self._index = {key: index for index, key in enumerate(distinct)}

    def score(self, scorer: Scorer) -> np.ndarray:
        log.info("Scoring %s responses with %s.", f"{len(self._responses):,}", scorer.name)
        return score_all(scorer, self._responses)

    def compare(self, names: Sequence[str], scores: Sequence[np.ndarray]) -> ScorerComparison:
        table, rows, columns = np.array(scores), [], []
        for row in self._usable:
            own = self._scores_of(row, table)
            rows += [row] * len(row.pairs())
            columns += [own[:, better] - own[:, worse] for better, worse in row.pairs()]
        gaps = np.array(columns).T
        unscored, complete = np.isnan(gaps).sum(1).tolist(), ~np.isnan(gaps).any(0)
        counts = [f"{name}: {n:,}" for name, n in zip(names, unscored, strict=True) if n]
        if not (kept := list(compress(rows, complete))):
            raise InputError(
                f"None of the {len(rows):,} pairs got a score from every scorer (without one, "
                f"{', '.join(counts)}). They are too long for that scorer, or it returned None."
            )
        prompts = np.array(fingerprints(kept))
        overall = Outcomes(statistics.wins(gaps[:, complete]), prompts, np.zeros(len(kept)))
        metrics = Metrics(overall, _by_tag(overall, kept), dict(self._benchmarks(table)))
        findings = list(self._findings)
        if counts:
            findings.append(_unscored(len(rows) - len(kept), counts, bool(metrics.benchmarks)))
        scorers = [
            ScorerAccuracy(scorer=name, unscored_pairs=n, **metrics.fields(partial(_accuracy, i)))
            for i, (name, n) in enumerate(zip(names, unscored, strict=True))
        ]
        compared = _differences(metrics, names)
        return ScorerComparison(
            conclusion=_conclusion(scorers, compared),
            pairs=len(kept),
            dropped_rows=self._dropped,
            scorers=scorers,
            differences=compared,
            findings=findings,
        )

    def _scores_of(self, row: Preference, table: np.ndarray) -> np.ndarray:
        """[scorers, the row's responses]"""
        return table[:, [self._index[key] for key in _keys(row)]]

    def _benchmarks(self, table: np.ndarray) -> Iterator[tuple[str, dict[str, Outcomes]]]:
        """A benchmark's own metrics use all of its rows, with none cleaned away."""
        for name, measure in METRICS.items():
            origins = tuple(f"{file.name}, " for file in self._files if name in file.layout)
            rows = [row for row in self._rows if row.origin.startswith(origins) and row.pairs()]
            if rows and (metrics := measure([(row, self._scores_of(row, table)) for row in rows])):
                yield name, metrics


def _keys(row: Preference) -> list[Hashable]:
    prompt = prompt_key(row.task)
    return [(row.origin, prompt, text) for text in row.texts]


def _without_overlap(
    rows: list[Preference], trained: Mapping[str, KnownPrompts]
) -> tuple[list[Preference], list[Finding]]:
    """A scorer would win on the prompts that it was trained on."""
    keys = fingerprints(rows)
    prompts = set(keys)
    seen = {name: set(compress(keys, known.holds(rows))) for name, known in trained.items()}
    if not (overlap := set[str]().union(*seen.values())):
        return rows, []
    message = (
        f"{len(overlap):,} of {len(prompts):,} prompts were in the training data of "
        f"{' or '.join(name for name in seen if seen[name])}"
    )
    remedy = "`data split` makes files that share no prompt."
    if overlap == prompts:
        raise InputError(f"{message}, so none is left to compare on. {remedy}")
    message += ". They are left out of every scorer's accuracy."
    rows = [row for row, key in zip(rows, keys, strict=True) if key not in overlap]
    return rows, [Finding(code="overlap", severity="warn", message=message, remedy=remedy)]


def _by_tag(overall: Outcomes, rows: Sequence[Preference]) -> dict[str, Outcomes]:
    tags = indices_by_tag(rows)
    if len(tags) > _MAX_TAGS:
        log.info("Reporting the %d most frequent of %d tags.", _MAX_TAGS, len(tags))
    return {tag: overall.where(indices) for tag, indices in tags[:_MAX_TAGS]}


def _unscored(left_out: int, counts: list[str], benchmark: bool) -> Finding:
    message = (
        f"{left_out:,} pairs are left out of every scorer's accuracy, because some scorer gave "
        f"them no score ({', '.join(counts)})."
    )
    if benchmark:
        message += " The benchmark's own metrics keep them, as that scorer's mistakes."
    remedy = "A response has no score if it is too long for a model, or a function returns None."
    return Finding(code="unscored_pairs", severity="warn", message=message, remedy=remedy)


@dataclass(frozen=True)
class Metrics:
    overall: Outcomes
    by_tag: dict[str, Outcomes]
    benchmarks: dict[str, dict[str, Outcomes]]

    def families(self) -> list[list[Outcomes]]:
        """The sets of tests that are adjusted together. A headline isn't diluted by its subsets."""
        families = [[self.overall], list(self.by_tag.values())]
        for metrics in self.benchmarks.values():
            families += [[metrics[OVERALL]], [m for name, m in metrics.items() if name != OVERALL]]
        return families

    def fields(self, measure: Callable[[Outcomes], Accuracy]) -> dict[str, Any]:
        def each(metrics: dict[str, Outcomes]) -> dict[str, Accuracy]:
            return {name: measure(outcomes) for name, outcomes in metrics.items()}

        benchmarks = {name: each(metrics) for name, metrics in self.benchmarks.items()}
        return dict(measure(self.overall), by_tag=each(self.by_tag), benchmarks=benchmarks)


def _accuracy(scorer: int, outcomes: Outcomes) -> Accuracy:
    rate, prompts = outcomes.rate(scorer), len(set(outcomes.groups))
    return Accuracy(accuracy=rate.value, accuracy_ci=rate.interval, prompts=prompts)


def _differences(metrics: Metrics, names: Sequence[str]) -> list[ScorerDifference]:
    pairs = list(combinations(range(len(names)), 2))
    p_values: dict[tuple[Outcomes, int, int], float] = {}
    for family in metrics.families():
        tests = [(outcomes, a, b) for outcomes in family for a, b in pairs]
        p_values |= zip(tests, holm([each.p_value(a, b) for each, a, b in tests]), strict=True)

    def gap(a: int, b: int, outcomes: Outcomes) -> AccuracyGap:
        difference, p_value = outcomes.difference(a, b), p_values[outcomes, a, b]
        return AccuracyGap(
            accuracy=difference.value,
            accuracy_ci=difference.interval,
            prompts=len(set(outcomes.groups)),
            p_value=p_value,
            significant=p_value < _SIGNIFICANCE,
        )

    return [
        ScorerDifference(a=names[a], b=names[b], **metrics.fields(partial(gap, a, b)))
        for a, b in pairs
    ]


def _conclusion(scorers: Sequence[ScorerAccuracy], compared: Sequence[ScorerDifference]) -> str:
    """One sentence on the best scorer, by the benchmark's own metric if the data has just one."""
    benchmark = next(iter(scorers[0].benchmarks)) if len(scorers[0].benchmarks) == 1 else None
    metric = f"{benchmark} score" if benchmark else "accuracy"

    def headline(record: Any) -> Any:
        return record.benchmarks[benchmark][OVERALL] if benchmark else record

    best = max(scorers, key=lambda scorer: headline(scorer).accuracy)
    value = f"{headline(best).accuracy:.3f} ({span(headline(best).accuracy_ci)})"
    if not compared:
        return f"The {metric} of {best.scorer} is {value}."
    opening = f"{best.scorer} has the highest {metric}, {value}"
    close = [
        pair.b if pair.a == best.scorer else pair.a
        for pair in compared
        if best.scorer in (pair.a, pair.b) and not headline(pair).significant
    ]
    if close:
        return f"{opening}, but these pairs can't tell it apart from {' or '.join(close)}."
    rival = "every other scorer" if len(scorers) > 2 else "the other scorer"
    return f"{opening}, and its lead over {rival} is statistically significant."
