"""The change-point scan: whether a feature's mean shifts during a run, and from which step.

Responses to one prompt are alike, so the unit is a group's mean. A split of the steps is scored by
the binomial log-likelihood ratio of two means to one, divided by the groups' dispersion.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import entr, expit

from rewardsmith.monitor.history import Response
from rewardsmith.monitor.thresholds import FEW_STEPS, STAGES

MIN_GROUPS = 20
"""With fewer, not even a change from no response to every response can be told from chance."""
_FALSE_ALARMS = 0.01
_PRIOR = 0.25
"""The variance of one coin toss. It keeps a few similar groups from looking exact."""
_SPLITS = 48
MAX_DENSE = 1000
"""The most n-grams in one dense table, which bounds the memory."""


def threshold(features: int) -> float:
    """Bonferroni's, so that the chance of any false change doesn't grow with their number."""
    return math.log(max(1, features) / _FALSE_ALARMS)


def ranks(values: np.ndarray) -> np.ndarray:
    """Scaled to run from 0 to 1, so that no outlier counts for much. NaN stays NaN."""
    known = np.sort(values[~np.isnan(values)])
    middle = (np.searchsorted(known, values) + np.searchsorted(known, values, "right")) / 2
    if not len(known) or known[0] == known[-1]:
        return values * 0
    middle[np.isnan(values)] = np.nan
    return (middle - np.nanmin(middle)) / (np.nanmax(middle) - np.nanmin(middle))


class Splits(NamedTuple):
    """The best split for each of several features."""

    strength: np.ndarray
    """Negative for a fall."""
    step: np.ndarray
    """The first step after the split."""
    before: np.ndarray
    after: np.ndarray


@dataclass(frozen=True, eq=False)
class Shift:
    """A change in one feature. Its windows select responses."""

    strength: float
    onset: int
    before: np.ndarray
    after: np.ndarray
    """The recent steps or, if the change hasn't lasted, all those since the split."""
    lasts: bool


class Timeline:
    def __init__(self, responses: Sequence[Response]) -> None:
        self.steps = np.array([each.step for each in responses], int)
        prompts = np.unique([each.sample.group for each in responses], return_inverse=True)[1]
        self.has_prompts = bool(prompts.any())
        if not self.has_prompts:
            # A step is then the group. If steps are few, each is cut into runs of adjacent rows.
            steps, first, index, sizes = np.unique(self.steps, True, True, True)
            blocks = max(1, 2 * MIN_GROUPS // len(steps))
            prompts = (np.arange(len(index)) - first[index]) * blocks // sizes[index]
        keys, self.groups = np.unique(np.c_[self.steps, prompts], return_inverse=True, axis=0)
        self.group_steps = keys[:, 0]
        self._stage_starts = self.group_steps[np.arange(STAGES) * len(keys) // STAGES]
        self.early = self.steps <= self._stage_starts[1]
        self.recent = self.steps >= self._stage_starts[-2]

    def scan(self, present: sparse.csr_array) -> Splits:
        """`present` has a row for each response, and a column for each feature."""
        rows = np.arange(len(self.groups))
        mean = sparse.csr_array((1 / np.bincount(self.groups)[self.groups], (self.groups, rows)))
        means = (mean @ present).tocsc()
        chunks = (means[:, n : n + MAX_DENSE] for n in range(0, means.shape[1], MAX_DENSE))
        found = [_best_splits(each, self.group_steps) for each in chunks]
        return Splits(*map(np.concatenate, zip(*found, strict=True)))

    def shifts(self, values: np.ndarray, needed: float) -> list[Shift]:
        """The clearest change in values from 0 to 1, and any that it reversed. NaN is no value."""
        known = ~np.isnan(values)
        if not (main := self._shift(values, known, needed)):
            return []
        if first := self._shift(values, main.before, needed, -np.sign(main.strength)):
            return [first, replace(main, before=first.after)]
        return [main]

    def fall(self, values: np.ndarray, needed: float) -> Shift | None:
        """A lasting fall from the start, or from any level that was later held for a few steps."""
        ranked, known = ranks(values), ~np.isnan(values)
        starts = np.unique(self._stage_starts)
        needed, lasting = needed + math.log(len(starts)), []
        few = min(FEW_STEPS, len(set(self.steps[self.recent])))
        for start in starts:
            if fall := self._shift(ranked, known & (self.steps >= start), needed, -1):
                held, fallen = (len(set(self.steps[each])) for each in (fall.before, fall.after))
                if fall.lasts and fallen >= few and (held >= few or start == starts[0]):
                    lasting.append(fall)
        return min(lasting, key=lambda each: each.strength, default=None)

    def difference(self, values: np.ndarray, shift: Shift) -> tuple[float, float]:
        """How much other values rose over the same steps, and its standard error."""
        sides = [window & ~np.isnan(values) for window in (shift.before, shift.after)]
        if not all(side.any() for side in sides):
            return math.nan, math.nan
        means = [values[side].mean() for side in sides]
        errors = (
            np.linalg.norm(np.bincount(self.groups[side], values[side] - mean)) / side.sum()
            for side, mean in zip(sides, means, strict=True)
        )
        return means[1] - means[0], math.hypot(*errors)

    def _shift(
        self, values: np.ndarray, known: np.ndarray, needed: float, sign: int = 0
    ) -> Shift | None:
        best = self._split(values, known, sign)
        if best is None or abs(best.strength[0]) < needed:
            return None
        sign, split = int(np.sign(best.strength[0])), int(best.step[0])
        # The best split of a gradual change is its middle, so the steps before it are split again.
        onset = split
        while earlier := self._split(values, known & (self.steps < onset), sign):
            if abs(earlier.strength[0]) < threshold(1):
                break
            onset = int(earlier.step[0])
        # Its very first steps are too few for that, but each is beyond every step before it.
        steps, index = np.unique(self.steps[known], return_inverse=True)
        means = sign * np.bincount(index, values[known]) / np.bincount(index)
        while (n := np.searchsorted(steps, onset) - 1) >= FEW_STEPS and means[n] > means[:n].max():
            onset = int(steps[n])
        before, after = known & (self.steps < onset), known & (self.steps >= split)
        recent = after & self.recent if (after & self.recent).any() else after
        late, whole = (sign * (values[w].mean() - values[before].mean()) for w in (recent, after))
        lasts = late >= whole / 2
        return Shift(float(best.strength[0]), onset, before, recent if lasts else after, lasts)

    def _split(self, values: np.ndarray, known: np.ndarray, sign: int) -> Splits | None:
        groups, index = np.unique(self.groups[known], return_inverse=True)
        steps = self.group_steps[groups]
        if not len(steps) or steps[0] == steps[-1]:
            return None
        means = np.bincount(index, values[known]) / np.bincount(index)
        return _best_splits(means[:, None], steps, sign)


def _best_splits(means: np.ndarray | sparse.csc_array, steps: np.ndarray, sign: int = 0) -> Splits:
    """`means` has a row for each group, in order of step."""
    count, cuts = len(steps), np.flatnonzero(np.diff(steps)) + 1
    if isinstance(means, np.ndarray):
        totals = means.cumsum(0)[np.r_[cuts, count] - 1]
    else:
        # Many features get fewer splits, which lie closest together at the ends of the run.
        wanted = count * expit(np.linspace(-1, 1, _SPLITS) * math.log(count))
        cuts = np.unique(cuts[np.searchsorted(cuts, wanted).clip(max=len(cuts) - 1)])
        rows = np.arange(count)
        between = sparse.csr_array((np.ones(count), (np.searchsorted(cuts, rows, "right"), rows)))
        totals = (between @ means).toarray().cumsum(0)
    total, left, right = totals[-1], cuts[:, None], count - cuts[:, None]
    before, after = totals[:-1] / left, (total - totals[:-1]) / right
    ratio = count * _entropy(total / count) - left * _entropy(before) - right * _entropy(after)
    explained = left * before**2 + right * after**2
    dispersion = ((means * means).sum(0) - explained + _PRIOR) / (total - explained + _PRIOR)
    strength = np.sign(after - before) * ratio / dispersion
    if sign:
        strength[strength * sign < 0] = 0
    best = np.abs(strength).argmax(0), np.arange(len(total))
    return Splits(strength[best], steps[cuts[best[0]]], before[best], after[best])


def _entropy(share: np.ndarray) -> np.ndarray:
    share = share.clip(0, 1)
    return entr(share) + entr(1 - share)
