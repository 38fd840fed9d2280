"""A Transformers model on its device, run on packed or padded batches."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from rewardsmith.backend.compute.settings import Compute
from rewardsmith.backend.kernels.attention import IMPLEMENTATION, Attention
from rewardsmith.backend.kernels.cpu.gradients import accumulate_in_place
from rewardsmith.backend.kernels.cpu.linear import use_matmul_kernel
from rewardsmith.backend.kernels.cpu.llama import Fused, fuse_blocks
from rewardsmith.backend.kernels.mixins import add_mixin
from rewardsmith.backend.models.blocks import Checkpointed, Skippable, TrunkOutput
from rewardsmith.backend.models.packing import PackedBatch, pack_trees, pad_rows, tree_costs
from rewardsmith.backend.models.precision import move_to, narrow_frozen_weights
from rewardsmith.backend.models.sharding import ShardedModel, meta_copy
from rewardsmith.backend.models.tuning import blocks_of
from rewardsmith.backend.text.encoder import Encoded

log = logging.getLogger(__name__)
PROBE = [Encoded([5, 6, 7, 8, 9]), Encoded([5, 6, 10, 11]), Encoded([12, 13, 14])]


@dataclass(frozen=True)
class Backbone:
    """The model stays in evaluation mode, even in training, so that dropout is always off."""

    model: Any
    compute: Compute
    packs: bool = False
    """Whether its batches are packed as prefix trees, rather than padded."""
    trunk: Sequence[Any] = ()
    """The frozen blocks at the bottom, whose output for a batch is computed only once."""
    shards: ShardedModel | None = None

    @classmethod
    def place(
        cls, model: Any, compute: Compute, trunk_depth: int = 0, checkpointing: bool = False
    ) -> Self:
        """Move a loaded model to its device, or shard it across the ranks."""
        model.eval()
        if compute.bf16:
            narrow_frozen_weights(model)
        if compute.cpu_kernel:
            use_matmul_kernel(model, compute.cpu_kernel)
            fuse_blocks(model)
            # DDP, FSDP and ZeRO rely on the hooks that run when autograd adds to a gradient.
            if not (compute.reduces_gradients or compute.sharded):
                accumulate_in_place(model)
        for block in _trunk_of(model, trunk_depth):
            add_mixin(block, Skippable)
        for block in blocks_of(model)[trunk_depth:] if checkpointing else ():
            add_mixin(block, Checkpointed)
        shards = ShardedModel.scatter(model, compute) if compute.sharded else None
        model = shards.model if shards else move_to(model, compute.device, bf16=compute.bf16)
        return cls(model, compute, trunk=_trunk_of(model, trunk_depth), shards=shards)

    def with_packing(self) -> Self:
        """Switch to packed batches if a trial shows that they give this model the same result."""
        config = self.model.config
        if (windows := _windows_of(config.get_text_config())) is None:
            return self
        packed, stock = replace(self, packs=True), config._attn_implementation
        expected = self._probe()
        try:
            config._attn_implementation = IMPLEMENTATION
            error = (packed._probe() - expected).norm() / expected.norm()
            # The trial is shorter than a window, so each layer must also say what its window is.
            has_windows = not any(windows) or packed._windows_in_use() == windows
            if has_windows and error < (0.05 if self.compute.bf16 else 1e-4):
                return packed
        except (TypeError, ValueError, RuntimeError, AttributeError, KeyError) as failure:
            log.debug("%s doesn't support packing: %r", config.model_type, failure)
        config._attn_implementation = stock
        return self

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    @cached_property
    def fused_blocks(self) -> int:
        """How many blocks take the fused forward pass, which only packed batches use."""
        return sum(isinstance(block, Fused) for block in self.model.modules()) if self.packs else 0

    def costs(self, sequences: Sequence[Any]) -> dict[int, int]:
        """For each sequence of ids, the tokens to compute. A shared prefix counts once."""
        return tree_costs(sequences) if self.packs else dict(enumerate(map(len, sequences)))

    def batches(
        self, sequences: Sequence[Encoded], budget: float, slack: float = 1
    ) -> Iterator[PackedBatch]:
        if self.packs:
            return pack_trees(sequences, budget, self.compute.device, slack)
        pad_id = getattr(self.model.config, "pad_token_id", None) or 0
        return pad_rows(sequences, budget, self.compute.device, max(pad_id, 0))

    def hidden(self, batch: PackedBatch, token_indices: Tensor) -> Tensor:
        """[tokens, width]: the last hidden states of some of the batch's tokens."""
        # A fused last block computes only the requested tokens, unless it is in the trunk.
        selects = self.fused_blocks > len(self.trunk)
        inputs = batch.inputs | ({"output_indices": token_indices} if selects else {})
        with self.caching_trunk(batch):
            states = self.run(inputs, batch.attention).flatten(0, 1)
        return states if selects else states.index_select(0, token_indices)

    def run(self, inputs: dict[str, Any], attention: Attention | None = None) -> Tensor:
        extra = {"attend": attention} if attention else {}
        with self.compute.autocast():
            return self.model.base_model(**{"use_cache": False, **inputs, **extra})[0]

    def call(self, forward: Callable[[], Tensor]) -> Tensor:
        """Any use of the weights must be inside `forward`, so that FSDP can gather them."""
        return self.shards.root(forward) if self.shards else forward()

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: w for name, w in self.model.named_parameters() if w.requires_grad}

    def clone(self, adjust: Callable[[Any], object] = lambda model: None) -> Self:
        """A copy that has its own trainable weights and, unless sharded, shares the frozen ones."""
        if self.shards:
            return self.with_shards(self.shards.clone(adjust))
        frozen = [weight for weight in self.model.parameters() if not weight.requires_grad]
        shared = {id(part): part for part in (*frozen, *self.trunk)}
        model = copy.deepcopy(self.model, shared)
        adjust(model)
        return replace(self, model=model)

    def with_shards(self, shards: ShardedModel) -> Self:
        trunk = _trunk_of(shards.model, len(self.trunk))
        return replace(self, model=shards.model, trunk=trunk, shards=shards)

    def without_weights(self) -> Self:
        """A copy on the meta device, which can be sent to a driver in another process."""
        model = (self.shards.meta_copy() if self.shards else meta_copy(self.model)).to("meta")
        trunk, compute = _trunk_of(model, len(self.trunk)), self.compute.without_handle()
        return replace(self, model=model, compute=compute, trunk=trunk, shards=None)

    def unsharded(self) -> Self:
        """The current weights, in a model that each rank can run without collectives."""
        if not self.shards:
            return self
        return replace(self, model=self.shards.gather(), trunk=(), shards=None)

    def save(self, write: Callable[[Any], None]) -> None:
        """Rank 0 calls `write` with the whole model."""
        model = self.shards.gather_on_main() if self.shards else self.model
        if self.compute.group.is_main:
            write(model)

    @contextmanager
    def caching_trunk(self, batch: PackedBatch) -> Iterator[None]:
        """Cache the trunk's output on the batch or, if it is cached already, skip the trunk."""
        if not self.trunk:
            yield
            return
        last, cache = self.trunk[-1], batch.trunk_outputs

        def store(block: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            cache.setdefault(last, TrunkOutput.of(output, kwargs))

        for block in self.trunk:
            block.cached = cache.get(last)
        try:
            with last.register_forward_hook(store, with_kwargs=True):
                yield
        finally:
            for block in self.trunk:
                block.cached = None

    @torch.no_grad()
    def _windows_in_use(self) -> list[int | None]:
        (batch,), windows = self.batches(PROBE, budget=100), []

        def record(*arguments: Any, **_: Any) -> Tensor:
            assert batch.attention
            windows.append(arguments[-1].window)
            return batch.attention(*arguments)

        self.call(lambda: self.run(batch.inputs, record))
        return windows

    @torch.no_grad()
    def _probe(self) -> Tensor:
        (batch,) = self.batches(PROBE, budget=100)
        tokens = dict(zip(batch.batch_indices, batch.token_indices, strict=True))
        in_order = torch.cat([tokens[index] for index in range(len(PROBE))])
        return self.call(lambda: self.hidden(batch, in_order)).float()


def _trunk_of(model: Any, depth: int) -> Sequence[nn.Module]:
    return blocks_of(model)[:depth] if depth else ()


def _windows_of(config: Any) -> list[int | None] | None:
    """Each layer's sliding window. None if the model has a feature that packing lacks.

    A short trial can't reveal chunked attention, soft capping, or RoPE scaled by length.
    """
    window = getattr(config, "sliding_window", None)
    by_kind = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    is_scaled = any(each.get("rope_type") in ("dynamic", "longrope") for each in ropes)
    if is_scaled or getattr(config, "attn_logit_softcapping", None) or set(kinds) - by_kind.keys():
        return None
    return [by_kind[kind] for kind in kinds]
