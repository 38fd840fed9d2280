"""The ranks on which a driver's models live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from rewardsmith.backend.compute.settings import Compute, TokenBudgets
from rewardsmith.backend.distributed.controller import Controller, PerRank, Remote
from rewardsmith.backend.kernels.cpu.matmul import Kernel
from rewardsmith.backend.options import ScalingOptions
from rewardsmith.backend.workers.batch import Batch
from rewardsmith.core.options import ComputeOptions

Options = TypeVar("Options")
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class WorkerPool:
    controller: Controller
    compute: Remote[Compute]
    scattered: WeakKeyDictionary[Batch, dict[bool, Any]] = field(default_factory=WeakKeyDictionary)
    """The ranks keep a batch while the driver does. So it is sent and packed once for all models
    and epochs, and a frozen trunk that the models share runs on it once."""
    _by_controller: dict[Controller, "WorkerPool"] = field(default_factory=dict)
    """The run's pools, of which --placement makes several."""

    @classmethod
    def start(
        cls,
        options: ComputeOptions | None = None,
        controller: Controller | None = None,
        *,
        scaling: ScalingOptions | None = None,
        kernel: Kernel | None = None,
    ) -> "WorkerPool":
        """By default, one worker in the driver's own process."""
        options, controller = options or ComputeOptions(), controller or Controller()
        settings = only(ComputeOptions, options), TokenBudgets.given_in(options)
        scaling = scaling or ScalingOptions()
        pools: dict[Controller, WorkerPool] = {}
        for own in dict.fromkeys([controller, *controller.roles.values()]):
            roles = {role for role, other in controller.roles.items() if other is own}
            # Reward functions' workers have no device and no model.
            if roles == {"functions"}:
                on_cpu = ComputeOptions(device="cpu", cpu_kernels=False)
                compute = own.create(Compute.choose, on_cpu)
            else:
                layout = own.group.size > 1, scaling.shards_weights, kernel, scaling.zero
                compute = own.create(Compute.choose, *settings, *layout)
            pools[own] = cls(own, compute, _by_controller=pools)
            kernel = kernel or pools[own].settings.cpu_kernel
        return pools[controller]

    @property
    def size(self) -> int:
        return self.controller.group.size

    @cached_property
    def settings(self) -> Compute:
        """Rank 0's."""
        return self.compute.local or self.controller.call(Compute.without_handle, self.compute)[0]

    def for_role(self, role: str) -> "WorkerPool":
        return self._by_controller.get(self.controller.for_role(role), self)

    def for_functions(self) -> "WorkerPool | None":
        """The workers for reward functions, or None if they run in the driver's process."""
        named = [role for role in ("functions", "reward") if role in self.controller.roles]
        return self.for_role(named[0]) if named else None

    def map(self, function: Callable[..., T], parts: Sequence[Any], *arguments: Any) -> list[T]:
        """Each rank's result of `function(its part, *arguments)`."""
        return self.controller.call(function, PerRank(parts), *arguments)

    def seed(self, seed: int) -> None:
        """Seed the initialisation of new heads and adapters."""
        self.controller.call(_seed, seed)

    def random_state(self) -> Tensor:
        return self.controller.call(torch.get_rng_state)[0]

    def set_random_state(self, state: Tensor) -> None:
        """So that a model starts from the same values here as it would on another pool."""
        self.controller.call(torch.set_rng_state, state)


def only(group: type[Options], options: Any) -> Options:
    """One group of a command's options. The rest may hold a data set, which no worker needs."""
    return group(**{each.name: getattr(options, each.name) for each in fields(group)})  # type: ignore[arg-type]


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
