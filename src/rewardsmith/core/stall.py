"""The rule for a stalled score, which the monitor and the diagnosis share."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

Name = TypeVar("Name")

_STALLED_SHARE = 0.8


def stalled(
    scores: Mapping[Name, np.ndarray], recent: np.ndarray, has_risen: Callable[[Name], bool]
) -> dict[Name, float]:
    """Those that nearly all `recent` responses get the lowest value of, each with that share.

    `scores` are weighted, and NaN is no score. One with under half of the widest range is taken for
    a bonus, and left out. So is a constant above 0, which may be the best score.
    """
    ranges = {
        name: (np.nanmin(values), np.nanmax(values))
        for name, values in scores.items()
        if not np.isnan(values[recent]).all()
    }
    widest = max((high - low for low, high in ranges.values()), default=0)
    shares = {
        name: float(np.mean(scores[name][recent & ~np.isnan(scores[name])] == low))
        for name, (low, high) in ranges.items()
        if high - low >= widest / 2 and not 0 < low == high
    }
    return {n: share for n, share in shares.items() if share >= _STALLED_SHARE and not has_risen(n)}
