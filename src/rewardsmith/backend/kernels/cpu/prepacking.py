"""A copy of the weights that is laid out for decoding, in which every product has few rows."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from rewardsmith.backend.kernels.attention import Attention
from rewardsmith.backend.kernels.cpu.linear import FastMatmul
from rewardsmith.backend.kernels.cpu.llama import Fused, settings_of
from rewardsmith.backend.kernels.cpu.matmul import Kernel, Product, prepack


@contextlib.contextmanager
def prepacked(model: nn.Module, kernel: Kernel, rows: int, *, fuse: bool) -> Iterator[None]:
    """Meanwhile, the weights must not change. `fuse` says whether fused blocks are in use."""
    blocks = [m for m in model.modules() if fuse and isinstance(m, Fused) and _is_plain(m)]
    inside = {layer for block in blocks for layer in block.modules()}
    layers = [m for m in model.modules() if isinstance(m, FastMatmul) and m not in inside]
    try:
        for block in blocks:
            block.prepacked = _DecodingBlock(block, lambda w, b: prepack(w, b, kernel, rows))
        for layer in layers:
            layer.prepacked = prepack(layer.matrix.detach(), layer.bias, kernel, rows)
        yield
    finally:
        for block in blocks:
            block.prepacked = None
        for layer in layers:
            layer.prepacked = None


def _is_plain(block: nn.Module) -> bool:
    """Whether no projection has an adapter or is quantised."""
    layers = [layer for name, layer in block.named_modules() if name.endswith("_proj")]
    return all(isinstance(layer, FastMatmul) or type(layer) is nn.Linear for layer in layers)


class _DecodingBlock:
    """A fused block, for one token in each row.

    With so few tokens, an operation costs about the same whatever it does. So projections of
    one input are joined, and the weights of the norm before them are multiplied in.
    """

    def __init__(self, block: Any, pack: Callable[[Tensor, Tensor | None], Product]) -> None:
        def joined(*layers: Any, norm: Any = None) -> Product:
            weight = torch.cat([layer.weight.detach() for layer in layers])
            if norm:
                weight *= norm.weight.detach() * math.sqrt(len(norm.weight))
            has_bias = layers[0].bias is not None
            return pack(weight, torch.cat([x.bias.detach() for x in layers]) if has_bias else None)

        attention, mlp, norm = block.self_attn, block.mlp, block.input_layernorm
        self._qkv = joined(attention.q_proj, attention.k_proj, attention.v_proj, norm=norm)
        self._out = joined(attention.o_proj)
        self._gate_and_up = joined(mlp.gate_proj, mlp.up_proj, norm=block.post_attention_layernorm)
        self._down = joined(mlp.down_proj)
        self._attention, self._settings = attention, settings_of(attention)
        self._epsilon, self._width = norm.variance_epsilon, attention.head_dim
        self._min_norm = torch.tensor(math.sqrt(self._epsilon * len(norm.weight)))
        self._heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self._signs = torch.tensor([-1.0, 1.0]).repeat_interleave(self._width // 2)
        self._head_norms = None
        if hasattr(attention, "q_norm"):
            weights = torch.stack([attention.q_norm.weight, attention.k_norm.weight]).detach()
            self._head_norms = weights.repeat_interleave(torch.tensor(self._heads), 0)[:, None]

    def __call__(self, x: Tensor, attend: Attention, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is [rows, width], and the angles are [rows, 1, head width]."""
        rows, width = x.shape[0], self._width
        heads = self._qkv(self._normalised(x)).view(rows, -1, 1, width)
        both, value = heads.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._head_norms is not None:
            both = rms_norm(both, [width], eps=self._epsilon).mul_(self._head_norms)
        turned = both.roll(width // 2, 3).mul_(self._signs).mul_(sin.unsqueeze(1))
        query, key = turned.addcmul_(both, cos.unsqueeze(1)).split_with_sizes(self._heads, 1)
        mixed = attend(self._attention, query, key, value, self._settings)
        x = self._out(mixed.reshape(rows, -1)).add_(x)
        gate, up = self._gate_and_up(self._normalised(x)).chunk(2, 1)
        return self._down(silu(gate).mul_(up)).add_(x)

    def _normalised(self, x: Tensor) -> Tensor:
        """An RMS norm, but for the factors that are in the weights."""
        return x / torch.linalg.vector_norm(x, dim=1, keepdim=True).hypot_(self._min_norm)
