"""Where models run, and how."""

from dataclasses import dataclass
from typing import Self

import torch

from rewardsmith.errors import InputError
from rewardsmith.options.base import ComputeOptions
from rewardsmith.runtime.allocator import forget_old_shapes, keep_freed_memory
from rewardsmith.runtime.kernels import Kernel, fastest_kernel
from rewardsmith.runtime.team import ALONE, Team


@dataclass(frozen=True)
class Compute:
    device: torch.device
    bf16: bool
    micro_tokens: int
    kernel: Kernel
    trust_remote_code: bool
    team: Team = ALONE
    sharded: bool = False
    """Each process of the team holds only its part of a model's weights."""

    @classmethod
    def choose(
        cls, options: ComputeOptions | None = None, team: Team = ALONE, *, shard: bool = False
    ) -> Self:
        options = options or ComputeOptions()
        device = _device(team.device if team.size > 1 else options.device)
        on_cpu, sharded = device.type == "cpu", shard and team.size > 1
        if on_cpu:
            keep_freed_memory(sharded=sharded)
            forget_old_shapes()
        # Not on a CPU, even a fast one: there a score would depend on its batch, for little gain.
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        bf16 = fast if options.precision == "auto" else options.precision == "bf16"
        return cls(
            device=device,
            bf16=bf16,
            micro_tokens=options.micro_tokens or (1024 if on_cpu else 8192),
            kernel=team.lead(fastest_kernel) if on_cpu and not bf16 else "torch",
            trust_remote_code=options.trust_remote_code,
            team=team,
            sharded=sharded,
        )

    @property
    def plain_cpu(self) -> bool:
        """In fp32 on a CPU, which is what our own kernels are written for."""
        return self.device.type == "cpu" and not self.bf16

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16)


def _device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda"] * bool(gpus) + ["mps"] * torch.backends.mps.is_available() + ["cpu", *gpus]
    if name != "auto" and name not in present:
        raise InputError(f"--device is {name}, but this machine has only: {', '.join(present)}.")
    return torch.device(present[0] if name == "auto" else name)
