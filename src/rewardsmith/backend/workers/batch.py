"""The ragged tensors that pass between a driver and its workers, and their division among ranks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rewardsmith.backend.text.encoder import Encoded
from rewardsmith.core.types import TrainingSample, Transcript


class Ragged:
    """Rows of different lengths. Selecting rows copies nothing, and it is sent as one tensor."""

    def __init__(self, rows: Iterable[Tensor], like: Tensor | None = None) -> None:
        """`like` gives the dtype if there are no rows."""
        self.rows = list(rows)
        template = self.rows[0] if self.rows else torch.empty(0) if like is None else like
        self._empty = template.new_empty(0, *template.shape[1:])

    @classmethod
    def of(cls, rows: Iterable[Sequence[Any]], dtype: Any) -> Self:
        return cls(torch.from_numpy(np.asarray(row, dtype)) for row in rows)

    @classmethod
    def split(cls, flat: Tensor, lengths: list[int]) -> Self:
        return cls(flat.split(lengths), like=flat)

    @classmethod
    def merge(cls, parts: Sequence["Ragged"], indices: Sequence[Sequence[int]]) -> Self:
        """The inverse of `select`: each part's rows go back to its indices."""
        rows: dict[int, Tensor] = {}
        for part, own in zip(parts, indices, strict=True):
            rows.update(zip(own, part.rows, strict=True))
        return cls.in_order(rows)

    @classmethod
    def in_order(cls, rows: Mapping[int, Tensor]) -> Self:
        """From rows by their index."""
        return cls(rows[index] for index in range(len(rows)))

    def __len__(self) -> int:
        return len(self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.split, (self.flat(), self.lengths)

    @property
    def lengths(self) -> list[int]:
        return [len(row) for row in self.rows]

    def select(self, indices: Iterable[int]) -> Self:
        return type(self)((self.rows[index] for index in indices), like=self._empty)

    def flat(self, device: torch.device | None = None) -> Tensor:
        return torch.cat([self._empty, *self.rows]).to(device)

    def padded(self) -> Tensor:
        """[rows, longest], with zeros on the right."""
        return pad_sequence(self.rows, batch_first=True)

    def unpad(self, padded: Tensor) -> Self:
        """The rows of `padded`, cut to this one's lengths."""
        return type(self)(row[:length] for row, length in zip(padded, self.lengths, strict=True))


class RaggedFields:
    """A base for dataclasses whose `Ragged` fields all have the same rows."""

    def select(self: Any, indices: Sequence[int]) -> Any:
        ragged = {k: v for k, v in vars(self).items() if isinstance(v, Ragged | RaggedFields)}
        return replace(self, **{name: value.select(indices) for name, value in ragged.items()})

    def flat(self, device: torch.device) -> list[Tensor]:
        """Each `Ragged` field as one tensor, in the order of the fields."""
        return [value.flat(device) for value in vars(self).values() if isinstance(value, Ragged)]


@dataclass(frozen=True, eq=False)
class Batch(RaggedFields):
    """A row for each sequence."""

    ids: Ragged
    loss_mask: Ragged | None = None
    segments: Ragged | None = None
    trunk_states: Ragged | None = None
    """What `ModelWorker.trunk_states` gave for these sequences, so that the trunk is skipped."""
    group_sizes: Sequence[int] | None = None
    """Consecutive sequences that a loss must see together, such as a prompt's responses."""

    @classmethod
    def of(cls, sequences: Sequence[Encoded]) -> Self:
        """A classifier's inputs."""
        ids = Ragged.of((each.ids for each in sequences), np.int32)
        segments = [each.segments for each in sequences if each.segments]
        return cls(ids, segments=Ragged.of(segments, np.int32) if segments else None)

    @classmethod
    def of_samples(cls, samples: Sequence[TrainingSample]) -> Self:
        """A language model's. It gives one output for each token of a loss mask, gaps or not."""
        ids = Ragged.of((each.ids for each in samples), np.int32)
        return cls(ids, Ragged.of((each.loss_mask for each in samples), bool))

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def groups(self) -> list[range]:
        """Without `group_sizes`, each sequence is a group of its own."""
        sizes = self.group_sizes or [1] * len(self)
        return [range(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]

    def model_inputs(self) -> list[Encoded]:
        """With a loss mask, the last token is left out, since nothing is predicted from it."""
        end = None if self.loss_mask is None else -1
        return [
            Encoded(ids[:end].tolist(), self.segments.rows[n].tolist() if self.segments else None)
            for n, ids in enumerate(self.ids.rows)
        ]


@dataclass(frozen=True)
class Trajectories:
    """What a rollout gives."""

    transcripts: list[Transcript]
    """One for each episode, grouped by task."""
    samples: list[TrainingSample]
    """A sample's `episode` is the index of its transcript, and its `group` that of its task."""
    entropy: list[float]
    """For each sample, summed over its loss mask."""
    policy_version: int
    """The number of training steps that the sampled weights had taken."""
    trunk_states: Ragged | None = None

    @cached_property
    def batch(self) -> Batch:
        return replace(Batch.of_samples(self.samples), trunk_states=self.trunk_states)

    @cached_property
    def logprobs(self) -> Ragged:
        """The sampler's, for each token of the loss mask."""
        return Ragged.of((each.logprobs or () for each in self.samples), np.float32)


def balance(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Each rank's indices. The costliest remaining item goes to the least-loaded rank."""
    shards: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        rank = loads.index(min(loads))
        shards[rank].append(index)
        loads[rank] += costs[index]
    return shards


def contiguous_shards(costs: Mapping[int, float], ranks: int) -> list[list[int]]:
    """Each rank's keys. Neighbours in `costs` stay together, since they may share a prefix."""
    shards: list[list[int]] = [[] for _ in range(ranks)]
    share, total = sum(costs.values()) / ranks or 1, 0.0
    for index, cost in costs.items():
        shards[min(int((total + cost / 2) / share), ranks - 1)].append(index)
        total += cost
    return [sorted(shard) for shard in shards]


def chunks_within(budget: int, costs: Sequence[int]) -> list[list[int]]:
    """Consecutive indices, in chunks that cost at most `budget` or have a single item."""
    chunks: list[list[int]] = []
    total = 0
    for index, cost in enumerate(costs):
        if not chunks or total + cost > budget:
            chunks.append([])
            total = 0
        chunks[-1].append(index)
        total += cost
    return chunks
