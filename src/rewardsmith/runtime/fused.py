"""Elementwise steps in fewer passes over memory, and with less kept for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """weight * x / sqrt(mean(x²) + epsilon), along the last dimension."""
    squares = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True).square_()
    scale = squares.div_(x.shape[-1]).add_(epsilon).rsqrt_()
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, scale)
    return (x * scale).mul_(weight)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions. `x` is [tokens, heads, 2, half], and the angles [tokens, 1, 1, half]."""
    return _Rotation.apply(x, cos, sin) if torch.is_grad_enabled() else _turned(x, cos, sin, 1)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up. Without gradients, `gate` is overwritten."""
    if torch.is_grad_enabled():
        return _SwiGlu.apply(gate, up)
    return silu(gate, inplace=True).mul_(up)


def chosen_logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    """log_softmax(logits) at each row's token. Both passes work in `logits`, overwriting it."""
    return _ChosenLogprobs.apply(logits, tokens)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight, scale) = grads, ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        # Layer norm's kernel at a mean of zero, less the term that flows through the mean.
        for_x, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        through_mean = (grad @ weight)[..., None].mul_(scale)
        return for_x.add_(through_mean, alpha=1 / len(weight)), for_weight, None


def _turned(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    turned = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, 2), turned.chunk(2, 2)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return turned


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(grads[0], cos, sin, -1), None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (gate, up) = grads, ctx.saved_tensors
        for_gate = grad * up
        torch.ops.aten.silu_backward(for_gate, gate, grad_input=for_gate)
        return for_gate, silu(gate).mul_(grad)


class _ChosenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        table = logits.detach()
        torch.log_softmax(table, 1, out=table)
        ctx.save_for_backward(table, tokens)
        return table.gather(1, tokens[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (table, tokens), grad = ctx.saved_tensors, grads[0][:, None]
        return table.exp_().mul_(-grad).scatter_add_(1, tokens[:, None], grad), None
