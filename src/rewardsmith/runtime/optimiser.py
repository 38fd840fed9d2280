"""One optimiser step: add up the processes' gradients, clip, skip if it isn't finite, update."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from rewardsmith.runtime.shards import is_sharded, laid_out_like, overwrite, own_part
from rewardsmith.runtime.team import Team

MAX_SKIPPED_IN_A_ROW = 3


class Optimiser:
    """AdamW over groups of named weights, each group at its own rate and clipped together."""

    def __init__(
        self,
        groups: Sequence[tuple[Mapping[str, nn.Parameter], float]],
        team: Team,
        max_grad_norm: float,
        weight_decay: float = 0.0,
    ) -> None:
        self.weights = {name: weight for group, _ in groups for name, weight in group.items()}
        self.max_grad_norm = max_grad_norm
        self._team = team
        self.skipped = 0
        self.skipped_in_a_row = 0
        # Biases and norm gains aren't decayed.
        settings = [
            {"params": weights, "base_lr": rate, "weight_decay": weight_decay * is_matrix}
            for group, rate in groups
            for is_matrix in (True, False)
            if (weights := [w for w in group.values() if (w.ndim > 1) == is_matrix])
        ]
        self._adam = torch.optim.AdamW(settings, fused=True)

    @property
    def diverged(self) -> bool:
        return self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW

    def step(self, rate_factor: float = 1.0) -> float:
        """Apply and clear the gradients. Returns their norm before clipping."""
        copied, sharded = self._summed_gradients()
        squares = self._team.gather(lambda: _norm(sharded) ** 2) if sharded else []
        norm = math.sqrt(_norm(copied) ** 2 + sum(squares))
        if math.isfinite(norm):
            if norm > self.max_grad_norm:
                torch._foreach_mul_([*copied, *sharded], self.max_grad_norm / norm)
            for group in self._adam.param_groups:
                group["lr"] = group["base_lr"] * rate_factor
            self._adam.step()
            self.skipped_in_a_row = 0
        else:
            self.skipped += 1
            self.skipped_in_a_row += 1
        self._adam.zero_grad()
        return norm

    def snapshot(self) -> dict[str, Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}

    @torch.no_grad()
    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            own_part(weight).copy_(own_part(snapshot[name]))

    def adopt(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A snapshot from whole tensors, however many processes saved them."""
        return {name: laid_out_like(self.weights[name], saved[name]).cpu() for name in saved}

    def state(self) -> dict[str, Tensor]:
        """The weights, and all that their next step depends on."""
        tensors = {"skipped": torch.tensor([self.skipped, self.skipped_in_a_row])}
        for name, weight in self.weights.items():
            tensors[name] = weight.detach()
            for key, value in self._adam.state.get(weight, {}).items():
                tensors[f"{name}:{key}"] = value
        return tensors

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        self.skipped, self.skipped_in_a_row = tensors["skipped"].tolist()
        for name, weight in self.weights.items():
            overwrite(weight, tensors[name])
            if f"{name}:step" in tensors:
                self._adam.state[weight] = {
                    "step": tensors[f"{name}:step"].to(weight.device, copy=True),
                    "exp_avg": laid_out_like(weight, tensors[f"{name}:exp_avg"]),
                    "exp_avg_sq": laid_out_like(weight, tensors[f"{name}:exp_avg_sq"]),
                }

    def _summed_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those of the weights that every process has, and this one's parts of the others.

        Summed here, once an update, so that processes may take different numbers of passes.
        """
        team, weights = self._team, self.weights.values()
        plain = [weight for weight in weights if not is_sharded(weight)]
        reached = team.gather(lambda: [weight.grad is not None for weight in plain])
        copied = []
        for weight, *by_rank in zip(plain, *reached, strict=True):
            if any(by_rank):
                own = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = own.to_dense()  # An embedding's may be sparse.
                copied.append(weight.grad)
        team.sum_each(copied)
        # FSDP has left the mean over the processes.
        sharded = [w.grad for w in weights if is_sharded(w) and w.grad is not None]
        return copied, [own_part(gradient).mul_(team.size) for gradient in sharded]


def _norm(tensors: Sequence[Tensor]) -> float:
    return nn.utils.get_total_norm(tensors).item()


def warmup_cosine(step: int, steps: int, warmup: float) -> float:
    """The rate's factor at a step counted from 1: up in a line, then down towards 0."""
    warmup_steps = math.ceil(steps * warmup)
    if step <= warmup_steps:
        return step / warmup_steps
    return (1 + math.cos(math.pi * (step - warmup_steps - 1) / (steps - warmup_steps))) / 2
