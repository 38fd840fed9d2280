"""A faster forward pass on a CPU for the decoder blocks of Llama, Mistral and Qwen.

Elementwise operations are fused, for fewer passes over memory and fewer saved activations. The
block's own linear layers are called, so adapters and sharding are unaffected. Padded batches take
the stock pass, and `Backbone.with_packing` checks that the two agree.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from rewardsmith.backend.kernels.attention import AttentionSettings
from rewardsmith.backend.kernels.cpu.matmul import MAX_PREPACKED_ROWS
from rewardsmith.backend.kernels.mixins import add_mixin

_BLOCKS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def fuse_blocks(model: Any) -> None:
    for block in model.modules():
        is_known = type(block).__name__ in _BLOCKS and block.__module__.startswith("transformers.")
        if is_known and block.self_attn.config.hidden_act == "silu":
            add_mixin(block, Fused)


class Fused(nn.Module):
    """A mixin for a decoder block."""

    prepacked: Callable[..., Tensor] | None = None
    """It is set while the model decodes, and takes the passes of one token in each row."""

    def forward(self: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Given `output_indices`, the last block returns the states of only those tokens."""
        if "attend" not in kwargs:
            return super().forward(hidden, *args, **kwargs)
        attend, (cos, sin) = kwargs["attend"], kwargs["position_embeddings"]
        if self.prepacked and hidden.shape[1] == 1 and len(hidden) <= MAX_PREPACKED_ROWS:
            return self.prepacked(hidden.squeeze(1), attend, cos, sin).unsqueeze(1)
        attention, mlp, rows, x = self.self_attn, self.mlp, len(hidden), hidden.flatten(0, 1)
        normed = _rms_norm(self.input_layernorm, x)
        mixed = _attend(attention, normed, rows, attend, cos, sin)
        indices = kwargs.get("output_indices")
        if indices is not None and attention.layer_idx == attention.config.num_hidden_layers - 1:
            x, mixed = x[indices], mixed[indices]
        x = attention.o_proj(mixed).add_(x)
        normed = _rms_norm(self.post_attention_layernorm, x)
        gated = _swiglu(mlp.gate_proj(normed), mlp.up_proj(normed))
        return mlp.down_proj(gated).add_(x).unflatten(0, (rows, len(x) // rows))


def settings_of(attention: Any) -> AttentionSettings:
    # Qwen's layers each have a window or none, and Mistral's share one.
    owner = attention.config if attention.config.model_type == "mistral" else attention
    return AttentionSettings(attention.scaling, getattr(owner, "sliding_window", None))


def _attend(
    attention: Any, x: Tensor, rows: int, attend: Callable[..., Tensor], cos: Tensor, sin: Tensor
) -> Tensor:
    tokens, width = len(x), attention.head_dim
    cos, sin = (angles.view(tokens, 1, 1, width)[..., : width // 2] for angles in (cos, sin))

    def heads(layer: Any, norm: Any = None, *, rotary: bool = True) -> Tensor:
        y = layer(x)
        if norm:
            y = _rms_norm(norm, y.view(-1, width))
        if rotary:
            y = _rotate(y.view(tokens, -1, 2, width // 2), cos, sin)
        return y.view(rows, tokens // rows, -1, width).transpose(1, 2)

    query = heads(attention.q_proj, getattr(attention, "q_norm", None))
    key = heads(attention.k_proj, getattr(attention, "k_norm", None))
    value = heads(attention.v_proj, rotary=False)
    mixed = attend(attention, query, key, value, settings_of(attention))
    return mixed.transpose(1, 2).reshape(tokens, -1)


def _rms_norm(layer: Any, x: Tensor) -> Tensor:
    """weight * x / sqrt(mean(x²) + epsilon), along the last dimension."""
    squares = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True).square_()
    scale = squares.div_(x.shape[-1]).add_(layer.variance_epsilon).rsqrt_()
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, layer.weight, scale)
    return (x * scale).mul_(layer.weight)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding. `x` is [tokens, heads, 2, half], and the angles [tokens, 1, 1, half]."""
    return _Rotation.apply(x, cos, sin) if torch.is_grad_enabled() else _rotated(x, cos, sin, 1)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up. Without gradients, `gate` is overwritten."""
    if torch.is_grad_enabled():
        return _SwiGlu.apply(gate, up)
    return silu(gate, inplace=True).mul_(up)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight, scale) = grads, ctx.saved_tensors
        output_mask = [True, ctx.needs_input_grad[1], False]
        # Layer norm's backward kernel with a mean of zero, minus its gradient through the mean.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, output_mask
        )
        through_mean = (grad @ weight)[..., None].mul_(scale)
        return grad_x.add_(through_mean, alpha=1 / len(weight)), grad_weight, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    rotated = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, 2), rotated.chunk(2, 2)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return rotated


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(grads[0], cos, sin, -1), None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (gate, up) = grads, ctx.saved_tensors
        grad_gate = grad * up
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, silu(gate).mul_(grad)
