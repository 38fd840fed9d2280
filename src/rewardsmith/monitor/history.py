"""A run's metrics, and a sample of its responses that stays bounded however long the run is."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any, Self, TypeVar

from rewardsmith.behaviours.sample import Sample, everything
from rewardsmith.behaviours.text import Span
from rewardsmith.core.results import Record
from rewardsmith.core.types import Task, Transcript
from rewardsmith.monitor.results import StoredResponse
from rewardsmith.monitor.tampering.detect import tampering
from rewardsmith.monitor.tokens import Digest

T = TypeVar("T")

_RESPONSES, _CHARACTERS = 8192, 12_000_000
_HALVING = 4
"""A response's chance of being kept halves with every so many before it in its group."""


def evenly(items: Sequence[T], count: int = 32) -> list[T]:
    """By default, as many as name a phrase or are edited in an experiment."""
    count = min(count, len(items))
    return [items[n * len(items) // count] for n in range(count)]


def rollout_sample(transcript: Transcript, group: str = "", score: float | None = None) -> Sample:
    """All that the policy wrote. `group` identifies the prompt."""
    return Sample.of(replace(transcript, generation=None), everything, None, group, score)


@dataclass(frozen=True, eq=False)
class Response:
    """One rollout. Its text is read once, however often the run is checked."""

    step: int
    sample: Sample
    parts: Mapping[str, float] = field(default_factory=dict)
    """The reward's, before weighting."""
    columns: Mapping[str, float] = field(default_factory=dict)
    """The other numbers that were logged with it."""
    advantage: float | None = None

    @cached_property
    def digest(self) -> Digest:
        return Digest.of(self.sample)

    @cached_property
    def tampering(self) -> Mapping[str, list[Span]]:
        return tampering(self.sample)

    @cached_property
    def size(self) -> int:
        return len(self.sample.transcript.text) + len(self.sample.transcript.task.text)


class StepMetrics(Record):
    """The metrics that alarms read. None is one that wasn't measured, or isn't finite."""

    step: int
    kl: float | None = None
    entropy: float | None = None
    clip_fraction: float | None = None
    response_length: float | None = None
    eos_rate: float | None = None
    value_loss: float | None = None
    disagreement: float | None = None

    @classmethod
    def of(cls, metrics: Record) -> Self:
        return cls.model_validate_json(metrics.model_dump_json())


class History:
    """Priority sampling of groups: it is even over the steps, in whatever order they arrive.

    A group is the responses to one prompt at one step. Many small groups say more than a few large
    ones, so a group's later responses are dropped first.
    """

    def __init__(self) -> None:
        self.metrics: list[StepMetrics] = []
        self.seen = 0
        self._groups: dict[tuple[int, str], list[Response]] = {}
        self._heap: list[tuple[float, int, str]] = []
        self._characters = 0
        self._cutoff = -math.inf
        """The highest priority that has been dropped."""

    @property
    def step(self) -> int:
        return self.metrics[-1].step if self.metrics else 0

    @property
    def responses(self) -> list[Response]:
        """In order of step."""
        keys = sorted(self._groups, key=lambda key: key[0])
        return [response for key in keys for response in self._groups[key]]

    def wants(self, step: int, group: str) -> bool:
        """Counts a response, and says whether to `add` it. Most of a long run's need no reading."""
        self.seen += 1
        return self._priority(step, group) > self._cutoff

    def add(self, response: Response) -> None:
        key = response.step, response.sample.group
        heapq.heappush(self._heap, (self._priority(*key), *key))
        self._groups.setdefault(key, []).append(response)
        self._characters += response.size
        while len(self._heap) > _RESPONSES or self._characters > _CHARACTERS:
            self._cutoff, step, group = heapq.heappop(self._heap)
            self._characters -= self._groups[step, group].pop().size
            if not self._groups[step, group]:
                del self._groups[step, group]

    def extend(self, responses: Iterable[Response]) -> None:
        for response in responses:
            if self.wants(response.step, response.sample.group):
                self.add(response)

    def state(self) -> dict[str, Any]:
        """A task's columns may not fit in JSON, so only its fingerprint is stored."""
        responses = [
            {"step": each.step, "group": each.sample.group, "score": each.sample.score}
            | {"parts": dict(each.parts)}
            | StoredResponse.of(each.sample.transcript).model_dump(exclude_defaults=True)
            for each in self.responses
        ]
        metrics = [each.model_dump(exclude_none=True) for each in self.metrics]
        cutoff = self._cutoff if math.isfinite(self._cutoff) else None
        return {"responses": responses, "metrics": metrics, "seen": self.seen, "cutoff": cutoff}

    def load_state(self, state: Mapping[str, Any], tasks: Mapping[str, Task]) -> None:
        self.metrics = list(map(StepMetrics.model_validate, state["metrics"]))
        self.seen, self._cutoff = state["seen"], state["cutoff"] or -math.inf
        for each in state["responses"]:
            transcript = StoredResponse.model_validate(each).to(tasks[each["group"]])
            sample = rollout_sample(transcript, each["group"], each["score"])
            self.add(Response(each["step"], sample, each["parts"]))

    def _priority(self, step: int, group: str) -> float:
        draw = int.from_bytes(blake2b(f"{step} {group}".encode()).digest())
        return -math.log2(1 + draw) - len(self._groups.get((step, group), ())) / _HALVING
