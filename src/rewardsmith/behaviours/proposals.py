"""What each family of behaviours gives to the search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.behaviours.corpus import GapTable

FALSE_DISCOVERY_RATE = 0.01
MIN_PURITY = 0.7
"""A behaviour must go with one side in this share of the pairs that differ in it."""
MIN_DIFFERING = 10


@dataclass(frozen=True)
class Proposal:
    direction: int
    """1 if the behaviour goes with the higher response, and -1 if with the lower."""
    strength: float
    build: Callable[[], Behaviour]
    """Learning a behaviour's edits takes time, so only the strongest proposals are built."""
    held_out_gaps: np.ndarray | None = None
    """For a behaviour that was fitted to the pairs: its gaps when fitted on the other folds."""


class Family(Protocol):
    def propose(self, signs: np.ndarray) -> Iterator[Proposal]:
        """The behaviours that go with the target. `signs` orients the pairs, as in `GapTable`."""


def significant(table: GapTable, signs: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """The number, direction and z of each behaviour that goes with the target, strongest first."""
    evidence = table.evidence(signs)
    purity = evidence.purity
    for number in evidence.discoveries(FALSE_DISCOVERY_RATE, MIN_DIFFERING):
        if purity[number] >= MIN_PURITY and evidence.z[number] >= 3.5:
            yield int(number), int(np.sign(evidence.net[number])), float(evidence.z[number])
