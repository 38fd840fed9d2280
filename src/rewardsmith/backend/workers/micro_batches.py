"""Cutting one rank's share of a batch into micro-batches and forward passes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor

from rewardsmith.backend.models.backbone import PROBE, Backbone
from rewardsmith.backend.models.packing import PackedBatch
from rewardsmith.backend.models.trunk import Trunk
from rewardsmith.backend.workers.batch import Batch, Ragged, chunks_within

# Without activations to keep, a token takes a small fraction of the memory.
_SCORING_SLACK = 4


@dataclass(frozen=True)
class MicroBatch:
    """What one backward pass covers: whole groups, in one or more forward passes."""

    batch: Batch
    groups: list[int]
    sequences: list[int]
    """The indices of the groups' sequences, in order."""
    passes: list[PackedBatch]

    @property
    def tokens(self) -> int:
        return sum(packed.inputs["input_ids"].numel() for packed in self.passes)

    @cached_property
    def labels(self) -> Ragged:
        """The tokens of the loss mask."""
        return Ragged(self.batch.ids.rows[n][1:][self._predicts(n)] for n in self.sequences)

    def label_positions(self, packed: PackedBatch) -> list[Tensor]:
        """For each of a pass's sequences, the hidden states that predict its labels."""
        pairs = zip(packed.batch_indices, packed.token_indices, strict=True)
        return [tokens[self._predicts(n).to(tokens.device)] for n, tokens in pairs]

    def in_order(self, outputs: Tensor, lengths: Sequence[int]) -> Tensor:
        """Reorder the passes' concatenated outputs, of these lengths, to match `sequences`."""
        computed = [index for packed in self.passes for index in packed.batch_indices]
        if computed == self.sequences:
            return outputs
        rows = dict(zip(computed, torch.arange(len(outputs)).split(list(lengths)), strict=True))
        return outputs[torch.cat([rows[index] for index in self.sequences]).to(outputs.device)]

    def _predicts(self, index: int) -> Tensor:
        assert self.batch.loss_mask
        return self.batch.loss_mask.rows[index][1:]


def micro_batches(backbone: Backbone, trunk: Trunk | None, batch: Batch) -> list[MicroBatch]:
    """The largest goes first, so that the others' tensors fit in the memory that it frees."""
    cut = sorted(_cut(backbone, trunk, batch), key=lambda micro_batch: -micro_batch.tokens)
    return _pad_with_dummy_batches(cut, backbone, batch)


def scoring_passes(backbone: Backbone, trunk: Trunk | None, batch: Batch) -> Iterable[PackedBatch]:
    budget = backbone.compute.budgets.scoring_tokens
    passes = backbone.batches(batch.model_inputs(), budget, _SCORING_SLACK)
    if not backbone.shards:
        return _with_trunk_states(passes, trunk, batch)
    own = list(passes)
    return _pad_passes(own, max(backbone.compute.group.all_gather(len(own))), backbone)


def _cut(backbone: Backbone, trunk: Trunk | None, batch: Batch) -> Iterator[MicroBatch]:
    budget, inputs = backbone.compute.budgets.train_tokens, batch.model_inputs()
    if batch.group_sizes is None:
        for packed in _with_trunk_states(backbone.batches(inputs, budget), trunk, batch):
            yield MicroBatch(batch, packed.batch_indices, packed.batch_indices, [packed])
        return
    groups = batch.groups
    costs = [sum(backbone.costs([inputs[n].ids for n in group]).values()) for group in groups]
    for chunk in chunks_within(budget, costs):
        own = [index for group in chunk for index in groups[group]]
        renumbered = (
            replace(packed, batch_indices=[own[n] for n in packed.batch_indices])
            for packed in backbone.batches([inputs[n] for n in own], math.inf)
        )
        yield MicroBatch(batch, chunk, own, [*_with_trunk_states(renumbered, trunk, batch)])


def _with_trunk_states(
    passes: Iterable[PackedBatch], trunk: Trunk | None, batch: Batch
) -> Iterator[PackedBatch]:
    for packed in passes:
        if trunk and batch.trunk_states:
            trunk.supply(packed, batch.trunk_states.select(packed.batch_indices).rows)
        yield packed


def _pad_with_dummy_batches(
    own: list[MicroBatch], backbone: Backbone, batch: Batch
) -> list[MicroBatch]:
    """DDP needs a backward pass on every rank, and FSDP and ZeRO need the same passes."""
    counts = [len(micro_batch.passes) for micro_batch in own] or [1]
    if backbone.shards or backbone.compute.zero:
        by_rank = backbone.compute.group.all_gather(counts)
        counts = [max(column) for column in zip_longest(*by_rank, fillvalue=1)]
    own = own + [MicroBatch(batch, [], [], [])] * (len(counts) - len(own))
    return [
        replace(micro_batch, passes=_pad_passes(micro_batch.passes, count, backbone))
        for micro_batch, count in zip(own, counts, strict=True)
    ]


def _pad_passes(passes: list[PackedBatch], count: int, backbone: Backbone) -> list[PackedBatch]:
    dummies = (next(backbone.batches(PROBE[:1], budget=100)) for _ in range(count - len(passes)))
    return passes + [replace(dummy, batch_indices=[], token_indices=[]) for dummy in dummies]
