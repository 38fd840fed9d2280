"""A model as the driver sees it, whether it is on one device, replicated or sharded."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from rewardsmith.backend.distributed.controller import PerRank, Remote
from rewardsmith.backend.distributed.out_of_memory import FOR_TRAINING, needing_memory
from rewardsmith.backend.kernels.cpu.allocator import release_freed_memory
from rewardsmith.backend.models.backbone import Backbone
from rewardsmith.backend.models.classifier import Classifier
from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.workers import memory
from rewardsmith.backend.workers.batch import Batch, Ragged, balance, contiguous_shards
from rewardsmith.backend.workers.optimizer import MAX_SKIPPED_IN_A_ROW, OptimizerConfig, Skipped
from rewardsmith.backend.workers.outputs import Loss
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.backend.workers.runner import SNAPSHOTS, ModelRunner
from rewardsmith.errors import InputError

Model = TypeVar("Model", Classifier, LanguageModel)
T = TypeVar("T")


class _Scattered(NamedTuple):
    groups: list[list[int]]
    sequences: list[list[int]]
    """Like `groups`, the indices that each rank got."""
    micro_batches: Remote[Any]


class ModelWorker(Generic[Model]):
    def __init__(self, pool: WorkerPool, load: Callable[..., Model], *arguments: Any) -> None:
        """Every rank calls `load(*arguments)`."""
        self.pool = pool
        # Only --placement ever loads a model again, on another pool.
        self._loading: tuple[Any, ...] = (
            (pool.random_state(), load, arguments) if pool.controller.roles else ()
        )
        self.runner = pool.controller.create(_load_runner, load, *arguments)
        self.skipped: dict[str, Skipped] = {}
        self.revision = 0
        """It rises whenever the weights change."""
        self._description: Model | None = None

    @property
    def model(self) -> Model:
        """Rank 0's part, for its encoder and configuration. The driver never runs it."""
        if self.runner.local:
            return self.runner.local.model
        self._description = self._description or self.call(ModelRunner.model_without_weights)[0]
        return self._description

    @property
    def backbone(self) -> Backbone:
        return self.model.backbone

    @property
    def diverged(self) -> bool:
        return any(each.in_a_row >= MAX_SKIPPED_IN_A_ROW for each in self.skipped.values())

    @property
    def has_cacheable_trunk(self) -> bool:
        return self.call(ModelRunner.has_cacheable_trunk)[0]

    def call(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Each rank's result of `function(its ModelRunner, *arguments)`."""
        return self.pool.controller.call(function, self.runner, *arguments)

    def create(self, function: Callable[..., T], *arguments: Any) -> Remote[T]:
        """Like `call`, but each result stays on its rank."""
        return self.pool.controller.create(function, self.runner, *arguments)

    def for_role(self, role: str) -> "ModelWorker[Model]":
        """Itself or, if the role has devices of its own, the model as it was loaded, there."""
        if (pool := self.pool.for_role(role)) is self.pool:
            return self
        assert self._loading
        random_state, load, arguments = self._loading
        pool.set_random_state(random_state)
        moved = (pool.compute if each is self.pool.compute else each for each in arguments)
        return ModelWorker(pool, load, *moved)

    def derive(self, function: Callable[..., Model], *arguments: Any) -> "ModelWorker[Model]":
        """A worker for `function(model, *arguments)`, such as a copy of the model."""
        return ModelWorker(self.pool, _apply_to_model, self.runner, function, *arguments)

    def count_tokens(self, ids: Sequence[Any]) -> int:
        """The tokens that the model computes for these sequences. A shared prefix counts once."""
        return sum(self.backbone.costs(ids).values())

    def partition(self, ids: Ragged, extra_tokens: int = 0) -> list[list[int]]:
        """Each rank's sequences, if each costs `extra_tokens` more than it has."""
        if self.pool.size == 1:
            return [list(range(len(ids)))]
        costs = {index: n + extra_tokens for index, n in self.backbone.costs(ids.rows).items()}
        return contiguous_shards(costs, self.pool.size)

    def logprobs(self, batch: Batch, temperature: float) -> Ragged:
        """One for each token of the loss mask."""
        _, shards, micro_batches = self._scatter(batch)
        return Ragged.merge(self.call(ModelRunner.logprobs, micro_batches, temperature), shards)

    def values(self, batch: Batch) -> Ragged:
        """One for each token of the loss mask."""
        _, shards, micro_batches = self._scatter(batch)
        return Ragged.merge(self.call(ModelRunner.values, micro_batches), shards)

    def scores(self, batch: Batch, others: Sequence["ModelWorker[Classifier]"] = ()) -> Tensor:
        """[sequences, models, labels]: the logits of this model, then those of `others`."""
        runners = (other.runner for other in others)
        rows = self._map(ModelRunner.per_sequence, batch, Classifier.logits, *runners).rows
        labels = self.backbone.model.config.num_labels
        return torch.stack(rows) if rows else torch.empty(0, 1 + len(others), labels)

    def pooled_features(self, batch: Batch) -> Tensor:
        """[sequences, width]: the input of a classifier's output layer."""
        return self._map(ModelRunner.per_sequence, batch, Classifier.pooled_features).flat()

    def trunk_states(self, batch: Batch) -> Ragged:
        """The frozen lower blocks' hidden states, for every token."""
        return self._map(ModelRunner.trunk_states, batch)

    def forward_backward(self, batch: Batch, loss: Loss[T], *, freeze: bool = False) -> list[T]:
        """Compute the gradient of the loss, summed over the batch. Returns each rank's metrics.

        With `freeze`, only the parameters from `add_parameters` get gradients.
        """
        shards, _, micro_batches = self._scatter(batch)
        losses = PerRank([loss.select(shard) for shard in shards])
        return self.call(ModelRunner.forward_backward, micro_batches, losses, freeze)

    def add_parameters(self, values: Mapping[str, Tensor]) -> None:
        """Trainable parameters that aren't part of the saved model, such as a value head."""
        self.call(ModelRunner.add_parameters, values)

    def add_optimizer(self, name: str, config: OptimizerConfig) -> None:
        self.call(ModelRunner.add_optimizer, name, config)
        self.skipped[name] = Skipped()

    def fit_train_tokens(self, *others: "ModelWorker") -> None:
        """Call it once the optimizers are added. `others` are the run's other trained models."""
        beside = (other.runner for other in others if other.pool is self.pool and other is not self)
        self.call(memory.fit_train_tokens, *beside)

    def optimizer_step(self, name: str, lr_factor: float = 1.0) -> float:
        """Apply and clear the gradients. Returns their norm before clipping."""
        norm, self.skipped[name] = self._change(ModelRunner.optimizer_step, name, lr_factor)[0]
        return norm

    def require_finite_gradients(self, step: int, lr: float) -> None:
        if self.diverged:
            raise InputError(
                f"The gradients were not finite {MAX_SKIPPED_IN_A_ROW} times in a row, up to step "
                f"{step}. Lower --lr from {lr:g}"
                f"{', or try --precision fp32' * self.backbone.compute.bf16}."
            )

    def weights(self, names: Collection[str]) -> dict[str, Tensor]:
        """Unsharded copies, on the CPU."""
        return self.call(ModelRunner.weights, list(names))[0]

    def set_weight(self, name: str, values: Tensor) -> None:
        self._change(ModelRunner.set_weight, name, values)

    def freeze(self, name: str) -> None:
        self.call(ModelRunner.freeze, name)
        self._description = None

    def equals(self, other: "ModelWorker[Model]") -> bool:
        """Whether the other model has the same values for this one's trainable weights."""
        return all(
            torch.equal(self.weights([name])[name], other.weights([name])[name])
            for name in self.backbone.trainable()
        )

    def snapshot(self, key: str = SNAPSHOTS[0]) -> None:
        """Keep a copy of the trainable weights in main memory. Checkpoints include it."""
        self.call(ModelRunner.snapshot, key)

    def restore_snapshot(self, key: str = SNAPSHOTS[0]) -> None:
        """Does nothing if there is no snapshot."""
        self._change(ModelRunner.restore_snapshot, key)

    def save_checkpoint(self, folder: Path) -> None:
        self.call(ModelRunner.save_checkpoint, folder)

    def load_checkpoint(self, folder: Path, *, has_snapshot: bool = False) -> None:
        self.skipped = self._change(ModelRunner.load_checkpoint, folder, has_snapshot)[0]

    def save(self, folder: Path, **settings: Any) -> None:
        """Write a stock Transformers folder."""
        self.call(ModelRunner.save, folder, settings)

    def _change(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        self.revision += 1
        return self.call(function, *arguments)

    def _map(self, function: Callable[..., Ragged], batch: Batch, *arguments: Any) -> Ragged:
        shards = self.partition(batch.ids)
        parts = PerRank([batch.select(shard) for shard in shards])
        return Ragged.merge(self.call(function, parts, *arguments), shards)

    def _scatter(self, batch: Batch) -> _Scattered:
        by_layout = self.pool.scattered.setdefault(batch, {})
        if self.backbone.packs not in by_layout:
            groups = batch.groups
            if batch.group_sizes:
                costs = [self.count_tokens(batch.ids.select(group).rows) for group in groups]
                shards = balance(costs, self.pool.size)
            else:
                shards = self.partition(batch.ids)
            sequences = [[index for n in shard for index in groups[n]] for shard in shards]
            sizes = [batch.group_sizes and [len(groups[n]) for n in shard] for shard in shards]
            parts = [
                replace(batch.select(own), group_sizes=own_sizes)
                for own, own_sizes in zip(sequences, sizes, strict=True)
            ]
            micro_batches = self.create(ModelRunner.micro_batches, PerRank(parts))
            by_layout[self.backbone.packs] = _Scattered(shards, sequences, micro_batches)
        return by_layout[self.backbone.packs]


def _load_runner(load: Callable[..., Any], *arguments: Any) -> ModelRunner:
    release_freed_memory()
    with needing_memory("while loading a model", f"a smaller one or, to train, {FOR_TRAINING}"):
        return ModelRunner(load(*arguments))


def _apply_to_model(runner: ModelRunner, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(runner.model, *arguments)
