"""Linear layers that use the fastest matrix product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rewardsmith.backend.kernels.cpu.matmul import (
    MAX_PREPACKED_ROWS,
    Kernel,
    Product,
    onednn_product,
)
from rewardsmith.backend.kernels.mixins import add_mixin

# For a smaller weight, the overhead of calling oneDNN outweighs its speed.
_MIN_LINEAR_SIZE = 2**16


def use_matmul_kernel(model: Any, kernel: Kernel) -> None:
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and layer.weight.numel() >= _MIN_LINEAR_SIZE:
            add_mixin(layer, FastMatmul)
            layer.kernel = kernel


class FastMatmul(nn.Module):
    """A mixin for nn.Linear, and for GPT-2's Conv1D, whose weight is transposed."""

    weight: Tensor
    bias: Tensor | None
    kernel: Kernel
    prepacked: Product | None = None
    """It is set while the model decodes."""
    accumulates = False
    """Whether the backward pass adds to `weight.grad` itself."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return FastMatmul.forward(self, x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        if self.prepacked and 0 < len(x) <= MAX_PREPACKED_ROWS:
            return self.prepacked(x)
        if not len(x) or not (self.kernel == "onednn" or self.accumulates):
            return nn.functional.linear(x, self.matrix, self.bias)
        if torch.is_grad_enabled():
            return _Linear.apply(x, self.weight, self.bias, self)
        return self.product(x, self.matrix, self.bias)

    @property
    def product(self) -> Callable[..., Tensor]:
        return onednn_product if self.kernel == "onednn" else nn.functional.linear

    @property
    def matrix(self) -> Tensor:
        """[outputs, inputs]"""
        return self.weight.t() if isinstance(self, Conv1D) else self.weight


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: FastMatmul
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.layer = layer
        return layer.product(x, layer.matrix, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight), layer = grads, ctx.saved_tensors, ctx.layer
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        transposed = isinstance(layer, Conv1D)
        left, right = (x, grad) if transposed else (grad, x)
        if needs_weight and layer.accumulates and layer.weight.grad is not None:
            layer.weight.grad.addmm_(left.t(), right)
            needs_weight = False
        return (
            layer.product(grad, weight if transposed else weight.t()) if needs_x else None,
            layer.product(left.t(), right.t()) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
        )
