"""`rollouts/*.jsonl`: a run's training responses, kept within a size limit."""

import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from rewardsmith.core.results import Stored, StoredMessages, StoredPrompt, write_lines
from rewardsmith.core.storage import files_matching
from rewardsmith.core.types import Task, Transcript
from rewardsmith.runs import migrations
from rewardsmith.runs.names import ROLLOUT_FILES, rollout_file

log = logging.getLogger(__name__)


class RolloutLine(Stored):
    """One training response."""

    step: int
    prompt: StoredPrompt
    completion: str
    reward: float | None
    """The scorer's, before normalising, clipping and penalties."""
    rewards: dict[str, float | None] = {}
    """Each weighted reward's score, or each ensemble member's."""
    advantage: float | None = None
    """The mean over the response's tokens. None if it was left out of the update."""
    finished: bool | None = None
    group: int | None = None
    """Its group's index in the step. A prompt that is drawn twice makes two groups."""
    messages: StoredMessages | None = None
    """The prompt's messages and all that followed, for an episode or a response with reasoning."""

    upgrade = staticmethod(migrations.rollout_line)

    @classmethod
    def of(
        cls,
        step: int,
        transcript: Transcript,
        reward: float | None,
        rewards: Mapping[str, float | None] | None = None,
        advantage: float | None = None,
        group: int | None = None,
    ) -> Self:
        is_text = transcript.is_plain and not transcript.outcome
        return cls(
            step=step,
            prompt=transcript.task.prompt,
            completion=transcript.text,
            reward=reward,
            rewards=dict(rewards or {}),
            advantage=advantage,
            finished=transcript.finished,
            group=group,
            messages=None if is_text else [*transcript.task.messages, *transcript.messages],
        )

    @property
    def transcript(self) -> Transcript:
        task = Task.of(self.prompt)
        response = self.messages[len(task.messages) :] if self.messages else self.completion
        return Transcript.of(task, response, finished=self.finished is not False)


class RolloutFiles:
    """A file for each step. A run too long to fit keeps evenly spaced steps, and its latest."""

    def __init__(self, run: Path, megabytes: float, resumed_after: int) -> None:
        self._run, self._limit = run, megabytes * 1e6
        self._sizes: dict[int, int] = {}
        self._warned = False
        for path in sorted(files_matching(run, [ROLLOUT_FILES])):
            if (step := int(path.stem.removeprefix("step-"))) > resumed_after:
                path.unlink()
            else:
                self._sizes[step] = path.stat().st_size

    def add(self, step: int, lines: Iterable[RolloutLine]) -> None:
        if not self._limit:
            return
        path = self._run / rollout_file(step)
        write_lines(path, lines)
        self._sizes[step] = path.stat().st_size
        while sum(self._sizes.values()) > self._limit:
            self._drop(_most_crowded(list(self._sizes)))

    def _drop(self, step: int) -> None:
        if not self._warned:
            log.warning("rollouts/ has reached --rollouts-limit, so only some steps are kept.")
            self._warned = True
        (self._run / rollout_file(step)).unlink(missing_ok=True)
        del self._sizes[step]


def _most_crowded(steps: list[int]) -> int:
    gaps = [math.inf, *(after - before for before, after in zip(steps, steps[2:], strict=False))]
    return steps[gaps.index(min(gaps))]
