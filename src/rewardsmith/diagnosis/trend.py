"""A log's numbers as arrays, and whether a mean changes by more than its noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import stdtrit

from rewardsmith.data.logs.store import RolloutStore
from rewardsmith.diagnosis.results import Trend

_QUANTILE = 0.995
_MIN_UNITS, _MIN_PAIRED = 5, 10
_NEGLIGIBLE, _NOT_FLAT = 0.05, 0.8
"""In standard deviations: a change that is too small to count, however significant, and a large
one by Cohen's convention, which the interval must rule out before the mean is called flat."""


@dataclass(frozen=True)
class Numbers:
    """A value for each rollout, in order of step. NaN or -1 is a missing one."""

    id: np.ndarray
    step: np.ndarray
    group: np.ndarray
    """Numbered from 0, over all steps."""
    prompt: np.ndarray
    reward: np.ndarray
    logged_advantage: np.ndarray
    finished: np.ndarray
    characters: np.ndarray
    parts: dict[str, np.ndarray]

    @classmethod
    def of(cls, store: RolloutStore, parts: Sequence[str]) -> Self:
        names = {f"part{n}": name for n, name in enumerate(parts)}
        table = store.query(
            f"""
            SELECT id, step,
                if("group" IS NULL, -1, dense_rank() OVER (ORDER BY step, "group") - 1) AS "group",
                coalesce(prompt_id, -1) AS prompt, reward, advantage AS logged_advantage,
                finished::DOUBLE AS finished, characters,
                {"".join(f"parts[${key}] AS {key}, " for key in names)}
            FROM rollouts ORDER BY step, id
            """,
            **names,
        )
        arrays = {name: table[name].to_numpy() for name in table.column_names}
        scores = {name: arrays.pop(key) for key, name in names.items()}
        return cls(**arrays, parts=scores)

    @cached_property
    def quarters(self) -> list[np.ndarray]:
        """A mask for each quarter of the steps. With few steps, they may overlap."""
        steps = np.unique(self.step)
        size = max(1, round(len(steps) / 4))
        starts = np.linspace(0, len(steps) - size, 4).round().astype(int)
        return [(self.step >= steps[n]) & (self.step <= steps[n + size - 1]) for n in starts]

    def centred(self, values: np.ndarray) -> np.ndarray:
        """Each value less its group's mean. NaN unless the group has two values or more."""
        known = ~np.isnan(values) & (self.group >= 0)
        groups, centred = self.group[known], np.full(len(values), np.nan)
        sizes = np.bincount(groups)[groups]
        means = np.bincount(groups, values[known])[groups] / sizes
        centred[known] = np.where(sizes > 1, (values[known] - means).round(12), np.nan)
        return centred

    @cached_property
    def advantage(self) -> np.ndarray:
        is_logged = not np.isnan(self.logged_advantage).all()
        return self.logged_advantage if is_logged else self.centred(self.reward)

    def trend(self, values: np.ndarray, before: np.ndarray | None = None) -> Trend | None:
        """From the rollouts `before`, by default the first quarter, to the last quarter."""
        masks = [self.quarters[0] if before is None else before, self.quarters[-1]]
        masks = [mask & ~np.isnan(values) for mask in masks]
        if not all(mask.any() for mask in masks) or (masks[0] & masks[1]).any():
            return None
        start, end = (values[mask].mean() for mask in masks)
        margin, spread = self._margin(values, masks), np.nanstd(values)
        change = abs(end - start)
        if margin is None or margin > max(change, _NOT_FLAT * spread - change, 1e-9):
            return Trend(start=start, end=end, margin=None)
        return Trend(start=start, end=end, margin=max(margin, _NEGLIGIBLE * spread, 1e-9))

    def _margin(self, values: np.ndarray, masks: Sequence[np.ndarray]) -> float | None:
        """Most of the noise is in which prompts were drawn, so rollouts aren't independent."""
        (early, before), (late, after) = (means_by(self.prompt[m], values[m]) for m in masks)
        shared, first, second = np.intersect1d(early, late, return_indices=True)
        if len(shared) >= max(_MIN_PAIRED, 0.9 * len(early), 0.9 * len(late)):
            return margin_of(after[second] - before[first])
        for units in (self.step, self.id) if self.group.max() < 0 else (self.group,):
            margins = [margin_of(means_by(units[m], values[m])[1]) for m in masks]
            if None not in margins:
                return float(np.hypot(*np.array(margins)))
        return None


def means_by(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, index = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(index, values) / np.bincount(index)


def margin_of(values: np.ndarray) -> float | None:
    """Half the width of a t interval for the mean of independent values, if there are enough."""
    if (count := len(values)) < _MIN_UNITS:
        return None
    return float(stdtrit(count - 1, _QUANTILE) * values.std(ddof=1) / np.sqrt(count))
