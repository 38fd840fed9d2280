"""The least memory that training can take, found from a model's configuration before it loads.

It counts only what must be on a device at once, so a run that it refuses could never take a step.
"""

import gc
import logging
import platform
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import psutil
from torch import nn
from transformers.pytorch_utils import Conv1D

from rewardsmith.backend.compute.settings import Compute
from rewardsmith.backend.distributed.shards import full_shape
from rewardsmith.backend.models.loading import ClassOf, clear_out_of_range_pad_id, meta_model
from rewardsmith.backend.models.memory import USABLE_FRACTION, held_and_free
from rewardsmith.backend.models.precision import holds_experts
from rewardsmith.backend.models.quantised import stored_format
from rewardsmith.backend.models.tuning import stack_of
from rewardsmith.backend.options import TuningOptions, Zero
from rewardsmith.backend.text.tokenizer import load_config, loading
from rewardsmith.backend.workers.pool import WorkerPool, only
from rewardsmith.errors import InputError

log = logging.getLogger(__name__)
_GB = 1e9
_MAX_GPUS_SUGGESTED = 1024


@dataclass(frozen=True)
class Weights:
    """Numbers of weights, by how they can be stored."""

    matrices: int = 0
    experts: int = 0
    others: int = 0
    """Embeddings, norms and biases, which are always fp32."""

    @classmethod
    def of(cls, module: nn.Module, counted: set[nn.Parameter]) -> Self:
        """It adds its weights to `counted`, so that a tied one counts once."""
        counts = Counter[str]()
        for layer in module.modules():
            for weight in set(layer.parameters(recurse=False)) - counted:
                is_matrix = isinstance(layer, nn.Linear | Conv1D) and weight.ndim == 2
                kind = "matrices" if is_matrix else "others"
                counts["experts" if holds_experts(layer, weight) else kind] += _count([weight])
                counted.add(weight)
        return cls(**counts)

    @property
    def total(self) -> int:
        return self.matrices + self.experts + self.others

    def frozen_bytes(self, *, bf16: bool, four_bit: bool) -> float:
        narrow = 2 if bf16 or four_bit else 4
        matrix = 0.5 if four_bit else narrow
        return matrix * self.matrices + narrow * self.experts + 4 * self.others


@dataclass(frozen=True)
class ModelSize:
    body: Weights
    blocks: list[Weights]
    """Those that every text goes through. Other parts, such as a vision tower, get no gradient."""
    embeddings: int
    head: int
    """0 if it is tied to the embeddings."""
    four_bit: bool

    @classmethod
    def of(cls, model: Any, *, four_bit: bool = False) -> Self:
        body, counted = Weights.of(model.base_model, set()), set[nn.Parameter]()
        blocks = (block for block in stack_of(model) if not _cross_attends(block))
        return cls(
            body=body,
            blocks=[Weights.of(block, counted) for block in blocks],
            embeddings=_count(model.get_input_embeddings().parameters()),
            head=_count(model.parameters()) - body.total,
            four_bit=four_bit,
        )

    def frozen_and_trained(self, tuning: TuningOptions, bf16: bool) -> tuple[float, float]:
        """In bytes. Adapters are too small to count."""
        if not tuning.partial:
            trained = sum(block.total for block in self.blocks) + self.embeddings + self.head
            return 4 * (self.body.total + self.head - trained), 4 * trained
        top = [] if tuning.adapters else self.blocks[::-1][: tuning.train_layers]
        four_bit = tuning.qlora or (tuning.adapters and self.four_bit)
        body, *unfrozen = (w.frozen_bytes(bf16=bf16, four_bit=four_bit) for w in (self.body, *top))
        return body - sum(unfrozen) + 4 * self.head, 4 * sum(block.total for block in top)


@dataclass(frozen=True)
class Footprint:
    """A trained model, and what shares its devices."""

    model: ModelSize
    tuning: TuningOptions
    compute: Compute
    has_reference: bool = False
    critic: ModelSize | None = None
    engine: str | None = None
    """What samples its rollouts, if anything does."""
    vllm_gpus: int = 0
    """The GPUs of each vLLM server, if the servers take turns with the trainer."""

    @classmethod
    def of(cls, name: str, class_of: ClassOf, pool: WorkerPool, options: Any) -> Self | None:
        """None for a model of the wrong kind, which its loader then explains."""
        compute = pool.settings
        config = load_config(name, compute.trust_remote_code)
        clear_out_of_range_pad_id(config)
        config.num_labels = 1
        with loading(name):
            model = meta_model(class_of(config), config, compute)
        if model is None:
            return None
        size = ModelSize.of(model, four_bit=stored_format(config) == "4-bit")
        return cls(size, only(TuningOptions, options), compute)

    @property
    def bytes(self) -> float:
        """On each rank: weights, Adam's moments, and one model's gradients or a sampler's copy."""
        compute, zero, ranks = self.compute, self.compute.zero, self.compute.group.size
        frozen, trained, critic = self._weight_bytes
        shards = ranks if compute.sharded else 1
        # Unless they are sharded, the copies of a model share its frozen weights.
        reference = self.has_reference * (trained + frozen * compute.sharded)
        weights = (frozen + trained + reference + critic) / shards
        moments = 2 * (trained + critic) / (ranks if zero else shards)
        gradients = max(trained, critic) / (ranks if zero and zero.stage > 1 else shards)
        if zero and zero.offload:
            moments = gradients = 0
        gathered = 4 * (self.model.embeddings + self.model.head) * (shards > 1)
        copy = 2 * (self.model.body.total + self.model.head)
        samplers = self.vllm_gpus or (compute.sharded and self.engine == "builtin")
        return weights + moments + max(gradients + gathered, copy / samplers if samplers else 0)

    @property
    def offloaded_bytes(self) -> float:
        """Each rank's main memory: its share of the master weights, gradients and two moments."""
        zero, (_, trained, critic) = self.compute.zero, self._weight_bytes
        return 4 * (trained + critic) / self.compute.group.size if zero and zero.offload else 0

    def check(self, name: str, pool: WorkerPool) -> None:
        """Refuse a run that can't fit its GPUs. Main memory can swap, so there it only warns."""
        free, main = min(pool.controller.call(_free_bytes, pool.compute)), _main_memory(pool)
        on_gpu = self.compute.device.type == "cuda"
        limits = [
            ("GPU memory" if on_gpu else "memory", self.bytes, free),
            ("main memory for --offload", self.offloaded_bytes, main),
        ]
        for kind, needed, available in limits:
            if needed <= available:
                continue
            ways = "; ".join(self._ways_to_fit(USABLE_FRACTION * free, main))
            problem = (
                f"Training {name} needs at least {needed / _GB:.1f} GB of {kind}"
                f"{' in each process' * (pool.size > 1)}, and {available / _GB:.1f} GB is free. "
            )
            remedy = f"Before activations, any of these would fit: {ways}."
            message = problem + (remedy if ways else "Use a smaller model.")
            if kind == "GPU memory":
                raise InputError(message)
            log.warning("%s", message)

    @property
    def _weight_bytes(self) -> tuple[float, float, float]:
        """The frozen weights, the trained ones, and the critic's trained ones."""
        tuning, bf16 = self.tuning, self.compute.bf16
        critic = self.critic.frozen_and_trained(tuning, bf16)[1] if self.critic else 0
        return *self.model.frozen_and_trained(tuning, bf16), critic

    def _ways_to_fit(self, room: float, main_memory: float) -> Iterator[str]:
        for choices in self._alternatives():
            for flags, other in choices.items():
                if other.bytes <= room and other.offloaded_bytes <= main_memory:
                    yield f"{flags} ({other.bytes / _GB:.1f} GB)"
                    break

    def _alternatives(self) -> Iterator[dict[str, "Footprint"]]:
        """Each kind of change, by its flags, from the mildest to the strongest."""
        compute, tuning = self.compute, self.tuning

        def tuned(**changes: Any) -> Footprint:
            return replace(self, tuning=replace(tuning, **changes))

        def on_ranks(count: int) -> Footprint:
            group = replace(compute.group, size=count)
            return replace(self, compute=replace(compute, group=group, sharded=True, zero=None))

        yield {"--algo grpo": replace(self, critic=None)}
        yield {"--vllm-gpus with other GPUs": replace(self, vllm_gpus=0)}
        yield {"--lora": tuned(lora=True)}
        if not (compute.sharded or self.engine == "vllm"):
            yield {"--qlora": tuned(qlora=True)}
        depths = range(len(self.model.blocks), 0, -1)
        yield {f"--train-layers {count}": tuned(train_layers=count) for count in depths}
        if compute.device.type != "cuda":
            return
        if compute.zero or not compute.sharded:
            zero = Zero(compute.zero.stage if compute.zero else 2, offload=True)
            yield {"--offload": replace(self, compute=replace(compute, zero=zero))}
        if not tuning.qlora:
            counts = (2**power for power in range(1, _MAX_GPUS_SUGGESTED.bit_length()))
            yield {f"--backend fsdp on {count} GPUs": on_ranks(count) for count in counts}


def _free_bytes(compute: Compute) -> int:
    if compute.device.type == "cuda":
        gc.collect()  # An earlier stage's models may be held only by reference cycles.
    return held_and_free(compute.device)[1]


def _main_memory(pool: WorkerPool) -> float:
    """What each rank can get, if a machine's ranks divide its free memory equally."""
    reports = pool.controller.call(_machine_and_free_memory)
    ranks = Counter(machine for machine, _ in reports)
    return min(free / ranks[machine] for machine, free in reports)


def _machine_and_free_memory() -> tuple[str, int]:
    return platform.node(), psutil.virtual_memory().available


def _count(weights: Iterable[nn.Parameter]) -> int:
    return sum(full_shape(weight).numel() for weight in weights)


def _cross_attends(block: nn.Module) -> bool:
    """Such a block may be skipped when there is no image."""
    return any("cross" in name for name, _ in block.named_children())
