"""One rank's part of a `ModelWorker`. Every rank gets the same calls, each with its own data."""

import gc
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import add
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rewardsmith.backend.distributed.out_of_memory import FOR_TRAINING, needing_memory
from rewardsmith.backend.distributed.shards import (
    copy_full_tensor,
    copy_on_cpu,
    full_tensor,
    is_sharded,
)
from rewardsmith.backend.models.backbone import Backbone
from rewardsmith.backend.models.sharding import PartitionedModel, RootModule
from rewardsmith.backend.models.trunk import Trunk
from rewardsmith.backend.workers.batch import Batch, Ragged
from rewardsmith.backend.workers.micro_batches import MicroBatch, micro_batches, scoring_passes
from rewardsmith.backend.workers.optimizer import Optimizer, OptimizerConfig, Skipped
from rewardsmith.backend.workers.outputs import Loss, Outputs
from rewardsmith.backend.workers.zero import ZeroOptimizer

T = TypeVar("T")
SNAPSHOTS = ("best", "spare")
"""The names that a snapshot may have."""


class ModelRunner:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.group = self.backbone.compute.group
        self.extra_parameters: dict[str, nn.Parameter] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self._zero: ZeroOptimizer | None = None
        self._snapshots: dict[str, dict[str, Tensor]] = {}

    @property
    def backbone(self) -> Backbone:
        return self.model.backbone

    @cached_property
    def trunk(self) -> Trunk | None:
        return Trunk.of(self.backbone)

    def has_cacheable_trunk(self) -> bool:
        return self.trunk is not None

    def model_without_weights(self) -> Any:
        """Rank 0's, for a driver in another process."""
        if self.group.is_main:
            return replace(self.model, backbone=self.backbone.without_weights())
        return None

    def micro_batches(self, batch: Batch) -> list[MicroBatch]:
        return micro_batches(self.backbone, self.trunk if batch.trunk_states else None, batch)

    def logprobs(self, micro_batches: list[MicroBatch], temperature: float) -> Ragged:
        return self._per_token(micro_batches, lambda outputs: outputs.logprobs(temperature)[0])

    def values(self, micro_batches: list[MicroBatch]) -> Ragged:
        return self._per_token(micro_batches, Outputs.values)

    @torch.no_grad()
    def _per_token(
        self, micro_batches: list[MicroBatch], function: Callable[[Outputs], Tensor]
    ) -> Ragged:
        def work() -> Ragged:
            rows: dict[int, Tensor] = {}
            for micro_batch in micro_batches:
                outputs = Outputs(self.model, micro_batch, self.extra_parameters)
                flat = self.backbone.call(partial(function, outputs)).cpu()
                lengths = micro_batch.labels.lengths
                rows.update(zip(micro_batch.sequences, flat.split(lengths), strict=True))
            return Ragged.in_order(rows)

        return self._within_memory(work, micro_batches)

    @torch.no_grad()
    def per_sequence(self, batch: Batch, method: Any, *others: "ModelRunner") -> Ragged:
        """A classifier's method, for this model and others: [models, outputs] for each sequence."""
        runners, trunk = (self, *others), self.trunk if batch.trunk_states else None

        def work() -> Ragged:
            rows: dict[int, Tensor] = {}
            for packed in scoring_passes(self.backbone, trunk, batch):
                outputs = [r.backbone.call(partial(method, r.model, packed)) for r in runners]
                rows.update(zip(packed.batch_indices, torch.stack(outputs, 1).cpu(), strict=True))
            return Ragged.in_order(rows)

        undo = None if self.backbone.shards else lambda: None
        return self.backbone.compute.budgets.shrink_until_it_fits("scoring_tokens", work, undo)

    def trunk_states(self, batch: Batch) -> Ragged:
        assert self.trunk
        rows: dict[int, Tensor] = {}
        for packed in scoring_passes(self.backbone, None, batch):
            rows.update(zip(packed.batch_indices, self.trunk.states(packed), strict=True))
        return Ragged.in_order(rows)

    def forward_backward(self, micro_batches: list[MicroBatch], loss: Loss, freeze: bool) -> Any:
        work = partial(self._forward_backward, micro_batches, loss, freeze)
        return self._within_memory(work, micro_batches)

    def _forward_backward(self, micro_batches: list[MicroBatch], loss: Loss, freeze: bool) -> Any:
        metrics = []

        def compute_loss(micro_batch: MicroBatch) -> Tensor:
            outputs = Outputs(self.model, micro_batch, self.extra_parameters, freeze)
            value, own_metrics = loss.select(micro_batch.groups)(outputs)
            metrics.append(own_metrics)
            # Each back end averages over ranks, and we want the sum.
            return value * self.group.size

        engine = self._zero.engine if self._zero and not freeze else None
        with torch.set_grad_enabled(not freeze or bool(self.extra_parameters)):
            for micro_batch in micro_batches:
                forward = partial(engine or self.backbone.call, partial(compute_loss, micro_batch))
                ddp, is_last = self._ddp, micro_batch is micro_batches[-1]
                with ddp.no_sync() if ddp and not is_last else nullcontext():
                    value = ddp(forward) if ddp else forward()
                    if engine:
                        engine.backward(value, scale_wrt_gas=False)
                    elif value.requires_grad:
                        value.backward()
        if self._zero and freeze:  # ZeRO-3 frees what a backward pass gathered only in its step.
            self._zero.engine.empty_partition_cache()
        return reduce(add, metrics)

    def add_parameters(self, values: Mapping[str, Tensor]) -> None:
        device = self.backbone.compute.device
        self.extra_parameters |= {k: nn.Parameter(v.to(device)) for k, v in values.items()}

    def add_optimizer(self, name: str, config: OptimizerConfig) -> None:
        """DeepSpeed takes the optimizer that has the model's own weights."""
        compute = self.backbone.compute
        if not compute.zero or config.learning_rates.keys() <= self.extra_parameters.keys():
            self.optimizers[name] = Optimizer(self._trainable(), config, self.group)
            return
        if shards := self.backbone.shards:  # Until a model trains, FSDP shards it.
            shards = shards.resharded(PartitionedModel)
            self.model = replace(self.model, backbone=self.backbone.with_shards(shards))
            gc.collect()  # FSDP's copy has reference cycles.
        root = shards.root if shards else None
        self._zero = ZeroOptimizer(self._trainable(), config, compute, root)
        self.optimizers[name] = self._zero

    def optimizer_step(self, name: str, lr_factor: float) -> tuple[float, Skipped]:
        with needing_memory("in the optimiser's step", FOR_TRAINING):
            return self.optimizers[name].step(lr_factor), self.optimizers[name].skipped

    def weights(self, names: Collection[str]) -> dict[str, Tensor]:
        """Only rank 0 returns them."""
        parameters = dict(self.backbone.model.named_parameters()) | self.extra_parameters
        gathered = ((name, full_tensor(parameters[name])) for name in names)
        return {name: w.to("cpu", copy=True) for name, w in gathered if self.group.is_main}

    def set_weight(self, name: str, values: Tensor) -> None:
        copy_full_tensor(self.backbone.model.get_parameter(name), values)

    def freeze(self, name: str) -> None:
        self.backbone.model.get_parameter(name).requires_grad_(False)

    def snapshot(self, key: str) -> None:
        weights = self.backbone.trainable()
        self._snapshots.pop(key, None)  # Its memory is freed first.
        self._snapshots[key] = {name: copy_on_cpu(each) for name, each in weights.items()}

    def restore_snapshot(self, key: str) -> None:
        for name, saved in self._snapshots.get(key, {}).items():
            self.set_weight(name, full_tensor(saved))

    def save_checkpoint(self, folder: Path) -> None:
        # Imported late, because it would cost every command that only scores a second.
        from rewardsmith.backend.workers.tensor_files import save_tensors

        for name, optimizer in self.optimizers.items():
            save_tensors(optimizer.state_dict(), folder / name, self.group)
        for key in sorted(self._snapshots):
            save_tensors(self._snapshots[key], folder / key, self.group)

    def load_checkpoint(self, folder: Path, has_snapshot: bool) -> dict[str, Skipped]:
        from rewardsmith.backend.workers.tensor_files import load_tensors

        for name, optimizer in self.optimizers.items():
            load_tensors(optimizer.allocate_state, folder / name, self.group)
            optimizer.finish_loading()
        for key in SNAPSHOTS:
            if has_snapshot and (folder / key).is_dir():
                load_tensors(partial(self._new_snapshot, key), folder / key, self.group)
        return {name: optimizer.skipped for name, optimizer in self.optimizers.items()}

    def _new_snapshot(self, key: str, _: object) -> dict[str, Tensor]:
        self.snapshot(key)
        return self._snapshots[key]

    def save(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.model.save(folder, **settings)

    def _within_memory(self, work: Callable[[], T], micro_batches: list[MicroBatch]) -> T:
        def cut_again() -> None:
            micro_batches[:] = self.micro_batches(micro_batches[0].batch)
            for weight in self._trainable().values():
                weight.grad = None

        compute = self.backbone.compute
        undo = None if compute.reduces_gradients else cut_again
        return compute.budgets.shrink_until_it_fits("train_tokens", work, undo)

    def _trainable(self) -> dict[str, nn.Parameter]:
        return self.backbone.trainable() | self.extra_parameters

    @cached_property
    def _ddp(self) -> DistributedDataParallel | None:
        """Reduces what FSDP and ZeRO don't. Some weights may be unused, as a vision tower's are."""
        in_zero = self._zero.parameters if self._zero else {}
        replicated = [
            w for k, w in self._trainable().items() if not (is_sharded(w) or k in in_zero)
        ]
        if self.group.size == 1 or not replicated:
            return None
        return DistributedDataParallel(
            RootModule(nn.ParameterList(replicated)),
            process_group=self.group.handle,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
