"""How one rank runs models: its device, precision, kernels and token budgets."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import torch

from rewardsmith.backend.compute.devices import choose_device, uses_bf16
from rewardsmith.backend.distributed.deepspeed import import_deepspeed
from rewardsmith.backend.distributed.group import ProcessGroup
from rewardsmith.backend.kernels.cpu.allocator import limit_kernel_caches, reuse_freed_memory
from rewardsmith.backend.kernels.cpu.matmul import Kernel, fastest_kernel
from rewardsmith.backend.options import Zero
from rewardsmith.core.options import ComputeOptions, flag
from rewardsmith.errors import InputError

log = logging.getLogger(__name__)
T = TypeVar("T")
NAMES = ("train_tokens", "scoring_tokens", "logit_chunk_size", "kv_cache_tokens")
_MIN_TOKENS = 64
_LOGITS_PER_TOKEN = 2**16
_CACHED_PER_TOKEN = 16  # A cached token takes far less memory than one that is trained on.


@dataclass
class TokenBudgets:
    """Memory limits that a rank's models share. Each is an option, and none changes a result."""

    train_tokens: int
    scoring_tokens: int
    logit_chunk_size: int
    kv_cache_tokens: int
    automatic: frozenset[str] = field(default=frozenset(), compare=False)
    """Those that no option set, which follow the free memory."""

    @staticmethod
    def given_in(options: ComputeOptions) -> dict[str, int]:
        """A command has options only for the budgets that it uses."""
        return {name: value for name in NAMES if (value := getattr(options, name, None))}

    @classmethod
    def starting(cls, micro_tokens: int | None, on_cpu: bool, given: dict[str, int]) -> Self:
        tokens = micro_tokens or (1024 if on_cpu else 8192)
        scaled = tokens, tokens, tokens * _LOGITS_PER_TOKEN, tokens * _CACHED_PER_TOKEN
        automatic = frozenset(() if micro_tokens else set(NAMES) - given.keys())
        return cls(**dict(zip(NAMES, scaled, strict=True)) | given, automatic=automatic)

    def halve(self, name: str) -> None:
        setattr(self, name, getattr(self, name) // 2)
        self.automatic -= {name}
        if name == "train_tokens":
            self.logit_chunk_size = max(1, self.logit_chunk_size // 2)

    def shrink_until_it_fits(
        self, name: str, work: Callable[[], T], undo: Callable[[], None] | None
    ) -> T:
        """If the GPU runs out of memory, halve a budget, call `undo` and do the work again.

        `undo` is None for work that can't be repeated, since other ranks take part in it.
        """
        while True:
            with suppress(torch.OutOfMemoryError):
                return work()
            # Out here, the error no longer holds the tensors of the failed attempt.
            if undo is None or getattr(self, name) <= _MIN_TOKENS:
                for_training = ", --activation-checkpointing, --lora or --backend fsdp"
                raise InputError(
                    f"The GPU ran out of memory at {flag(name)} {getattr(self, name)}. "
                    f"{'Try' if undo else 'Lower it, or try'} shorter texts"
                    f"{for_training * (name == 'train_tokens')}."
                )
            self.halve(name)
            log.warning("Out of memory, so going on with %s %d.", flag(name), getattr(self, name))
            undo()


@dataclass(frozen=True)
class Compute:
    device: torch.device
    bf16: bool
    budgets: TokenBudgets
    cpu_kernel: Kernel | None
    """The matrix product that the CPU kernels use. None if they are off, or don't apply."""
    trust_remote_code: bool
    group: ProcessGroup
    sharded: bool
    """Whether each rank holds only its shard of a model's weights."""
    zero: Zero | None = None

    @classmethod
    def choose(
        cls,
        options: ComputeOptions | None = None,
        budgets: dict[str, int] | None = None,
        distributed: bool = False,
        shard: bool = False,
        kernel: Kernel | None = None,
        zero: Zero | None = None,
    ) -> Self:
        options, sharded = options or ComputeOptions(), shard and bool(distributed or zero)
        device = _device_of_rank(options.device) if distributed else choose_device(options.device)
        if device == torch.device("cuda"):
            device = torch.device("cuda", torch.cuda.current_device())
        on_cpu, bf16 = device.type == "cpu", uses_bf16(options.precision, device)
        backend = "gloo" if on_cpu else "nccl"
        group = ProcessGroup.of_all_ranks(backend) if distributed or zero else ProcessGroup()
        if zero:
            import_deepspeed(device, group)  # If it is missing, say so before any model loads.
        if on_cpu and options.cpu_kernels:
            reuse_freed_memory(sharded=sharded)
            limit_kernel_caches()
        uses_kernels = on_cpu and options.cpu_kernels and not bf16
        if device.type == "cuda":
            # cuDNN builds a plan for each shape, and decoding has a new one at every token.
            torch.backends.cuda.enable_cudnn_sdp(False)
        return cls(
            device=device,
            bf16=bf16,
            budgets=TokenBudgets.starting(options.micro_tokens, on_cpu, budgets or {}),
            cpu_kernel=(kernel or group.run_on_main(fastest_kernel)) if uses_kernels else None,
            trust_remote_code=options.trust_remote_code,
            group=group,
            sharded=sharded,
            zero=zero,
        )

    @property
    def reduces_gradients(self) -> bool:
        return self.group.size > 1 or self.zero is not None

    def make_current(self) -> None:
        """For the optimiser, vLLM and CUDA graphs, which use the current GPU.

        Scoring doesn't call this, since it may run inside another trainer that has its own GPU.
        """
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def autocast(self) -> torch.autocast:
        # Its cache would keep a whole bf16 copy of a sharded model until the pass ends.
        cache = not self.sharded
        return torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=cache)

    def without_handle(self) -> Self:
        """A copy that can be sent to a driver in another process."""
        return replace(self, group=ProcessGroup(size=self.group.size))


def _device_of_rank(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name not in ("auto", "cuda"):
        raise InputError(
            f"Several processes can't share --device {name}. Give cpu or cuda, and choose among "
            "GPUs with CUDA_VISIBLE_DEVICES."
        )
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise InputError(
            f"Each process needs a GPU of its own, and this machine has {count}. "
            "Start fewer, or pass --device cpu."
        )
    torch.cuda.set_device(device := torch.device("cuda", index))  # Before any use of NCCL.
    return device
