"""Splits a run's prompts into training, validation and test sets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rewardsmith.core.formatting import counted
from rewardsmith.core.types import Task
from rewardsmith.data.prompts import KnownPrompts
from rewardsmith.data.split import Grouping, by_question, split_by_prompt
from rewardsmith.errors import InputError

log = logging.getLogger(__name__)
_MAX_PROMPTS = 100
_MIN_RESPONSES, _MAX_REPEATS = 48, 8


@dataclass(frozen=True)
class PromptSets:
    """`validation` chooses best/. `test` gives its win rate, free of that selection bias."""

    training: list[Task]
    validation: list[Task]
    test: list[Task]
    trained_on: bool = False
    """Every prompt of --eval-data is also a training prompt."""

    @classmethod
    def given(cls, training: Sequence[Task], held_out: Sequence[Task], limit: int | None) -> Self:
        """The user's own held-out prompts are both sets. The test samples new responses."""
        unseen = KnownPrompts.of(training).others(held_out)
        if unseen and (overlap := len(held_out) - len(unseen)):
            log.warning(
                "Left out %s of --eval-data, found in --prompts too.", counted(overlap, "prompt")
            )
        tasks = list(unseen or held_out)[:limit]
        return cls(list(training), tasks, tasks, trained_on=not unseen)

    @classmethod
    def split(
        cls, tasks: Sequence[Task], size: int | None, seed: int, grouping: Grouping = by_question
    ) -> Self:
        """`size` is that of each held-out set. With too few prompts, `test` shrinks first."""
        if size and 2 * size >= len(tasks):
            raise InputError(
                f"Two sets of --eval-prompts {size} leave none of the {len(tasks):,} prompts to "
                "train on. Lower it, or pass --eval-every 0."
            )
        size = size or min(_MAX_PROMPTS, max(1, len(tasks) // 10))
        training, held = split_by_prompt(tasks, 2 * size, seed, grouping)
        return cls(training, *split_by_prompt(held, len(held) // 2, seed, grouping))


def repeated(tasks: Sequence[Task]) -> list[Task]:
    """Repeat the prompts of a small set, to reduce sampling noise."""
    times = min(_MAX_REPEATS, -(-_MIN_RESPONSES // max(1, len(tasks))))
    return list(tasks) * times
