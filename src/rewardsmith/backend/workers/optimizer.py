"""One rank's optimizer: AdamW with gradient clipping, which skips non-finite gradients."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rewardsmith.backend.distributed.group import ProcessGroup
from rewardsmith.backend.distributed.shards import full_shape, is_sharded, local_tensor

MAX_SKIPPED_IN_A_ROW = 3
MOMENTS = ("exp_avg", "exp_avg_sq")


class OptimizerConfig(NamedTuple):
    learning_rates: Mapping[str, float]
    """By parameter name. These parameters' gradients are clipped together."""
    max_grad_norm: float
    weight_decay: float = 0.0


class Skipped(NamedTuple):
    """The steps that were skipped because their gradients weren't finite."""

    total: int = 0
    in_a_row: int = 0


class Optimizer:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], config: OptimizerConfig, group: ProcessGroup
    ) -> None:
        self.parameters = {name: parameters[name] for name in config.learning_rates}
        self._max_grad_norm, self._group = config.max_grad_norm, group
        self._skipped = torch.zeros(2, dtype=torch.int64)
        # Fused AdamW can't mix sharded and plain tensors in a group.
        by_setting: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
        for name, weight in self.parameters.items():
            decay = config.weight_decay * (len(full_shape(weight)) > 1)  # Not biases or gains.
            setting = config.learning_rates[name], decay, is_sharded(weight)
            by_setting.setdefault(setting, []).append(weight)
        groups = [
            {"params": weights, "base_lr": lr, "weight_decay": decay}
            for (lr, decay, _), weights in by_setting.items()
        ]
        self._adam = torch.optim.AdamW(groups, fused=True)

    @property
    def skipped(self) -> Skipped:
        return Skipped(*self._skipped.tolist())

    def step(self, lr_factor: float) -> float:
        """Apply and clear the gradients. Returns their norm before clipping."""
        gradients = [weight.grad for weight in self.parameters.values() if weight.grad is not None]
        replicated = [gradient for gradient in gradients if not is_sharded(gradient)]
        sharded = [local_tensor(gradient) for gradient in gradients if is_sharded(gradient)]
        squares = self._group.all_gather(_norm(sharded) ** 2) if sharded else []
        norm = math.sqrt(_norm(replicated) ** 2 + sum(squares))
        if math.isfinite(norm):
            if norm > self._max_grad_norm:
                torch._foreach_mul_([*replicated, *sharded], self._max_grad_norm / norm)
            self._set_learning_rates(lr_factor)
            self._adam.step()
        self._count(skipped=not math.isfinite(norm))
        self._adam.zero_grad()
        return norm

    def state_dict(self) -> dict[str, Tensor]:
        """The weights and all that their next step depends on, as views that can be loaded into."""
        tensors = {"skipped": self._skipped}
        for name, weight in self.parameters.items():
            tensors[name] = weight.detach()
            tensors |= {f"{name}:{k}": v for k, v in self._adam.state.get(weight, {}).items()}
        return tensors

    def allocate_state(self, saved_keys: Collection[str]) -> dict[str, Tensor]:
        """A `state_dict` to load into. Adam has no state for a weight until its first step."""
        for name, weight in self.parameters.items():
            if f"{name}:step" in saved_keys:
                self._allocate(weight)
        return self.state_dict()

    def finish_loading(self) -> None:
        """Called once the tensors from `allocate_state` are filled. Here, they are the state."""

    def _allocate(self, weight: Tensor) -> None:
        moments = {key: torch.zeros_like(weight) for key in MOMENTS}
        self._adam.state[weight] = {"step": torch.zeros((), device=weight.device)} | moments

    def _set_learning_rates(self, factor: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = group["base_lr"] * factor

    def _count(self, *, skipped: bool) -> None:
        if skipped:
            self._skipped += 1
        else:
            self._skipped[1] = 0


def _norm(tensors: Sequence[Tensor]) -> float:
    return nn.utils.get_total_norm(tensors).item()
