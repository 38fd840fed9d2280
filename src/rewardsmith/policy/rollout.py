"""A step's samples as tensors, and the batches in which models read them.

Shapes: B responses of up to L tokens, on the left of each row. `mask` is true at real tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rewardsmith.models.backbone import Backbone
from rewardsmith.models.packing import PackedBatch
from rewardsmith.models.sampling import Sample
from rewardsmith.runtime.team import Team
from rewardsmith.text.encoder import Encoded


@dataclass(frozen=True)
class MicroBatch:
    packed: PackedBatch
    states: Tensor
    """For each response token here, the index of the hidden state that predicts it."""
    cells: tuple[Tensor, Tensor]
    """For each, its row and column in a [B, L] table."""


@dataclass(frozen=True)
class Minibatch:
    """The responses of one update."""

    rows: slice
    micro_batches: list[MicroBatch]
    """This process's share of them."""


@dataclass(frozen=True)
class Rollout:
    ids: Tensor
    mask: Tensor
    logprobs: Tensor
    """As recorded when sampling."""
    minibatches: list[Minibatch]
    """Packed once, for every model and every epoch, so that a frozen trunk is run once."""
    team: Team

    @classmethod
    def of(cls, samples: Sequence[Sample], backbone: Backbone, minibatches: int) -> Self:
        def table(rows: Sequence[Sequence[float]]) -> Tensor:
            padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
            return padded.to(backbone.compute.device)

        count = min(minibatches, len(samples))
        bounds = [len(samples) * index // count for index in range(count + 1)]
        return cls(
            ids=table([sample.ids for sample in samples]),
            mask=table([[True] * len(sample.ids) for sample in samples]),
            logprobs=table([sample.logprobs for sample in samples]),
            minibatches=[_minibatch(samples, slice(*ends), backbone) for ends in pairwise(bounds)],
            team=backbone.compute.team,
        )

    @torch.no_grad()
    def tabulate(self, measure: Callable[[MicroBatch], Tensor]) -> Tensor:
        """[B, L]: a value for every token, from a function that gives a micro-batch's."""
        table = torch.zeros_like(self.logprobs)
        for minibatch in self.minibatches:
            for micro_batch in minibatch.micro_batches:
                table[micro_batch.cells] = measure(micro_batch)
        return self.team.sum(table)


@dataclass(frozen=True)
class Experience:
    """A rollout, with all that an update needs to know of it."""

    rollout: Rollout
    learned: Tensor
    """[B, L]: the real tokens of the responses that have a reward."""
    reference_logprobs: Tensor
    advantages: Tensor
    values: Tensor | None = None
    returns: Tensor | None = None


def states_of(backbone: Backbone, micro_batch: MicroBatch) -> Tensor:
    """[tokens, width]: the hidden state from which each response token was chosen."""
    return backbone.hidden(micro_batch.packed, micro_batch.states)


def _minibatch(samples: Sequence[Sample], rows: slice, backbone: Backbone) -> Minibatch:
    own = samples[rows]
    # Nothing is predicted from a response's last token, so the model needn't read it.
    sequences = [Encoded(sample.prompt_ids + sample.ids[:-1]) for sample in own]
    micro_batches = []
    for packed in backbone.own_batches(sequences):
        tokens = [
            (state, rows.start + member, column)
            for member, places in zip(packed.members, packed.places, strict=True)
            for column, state in enumerate(places[-len(own[member].ids) :].tolist())
        ]
        table = torch.tensor(tokens, dtype=torch.int64, device=backbone.compute.device)
        states, cell_rows, cell_columns = table.view(-1, 3).T
        micro_batches.append(MicroBatch(packed, states, (cell_rows, cell_columns)))
    return Minibatch(rows, micro_batches)
