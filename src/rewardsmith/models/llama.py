"""A faster forward pass on a CPU for the stock blocks of Llama and its close kin.

The weights and the linear layers stay the block's own, so adapters and sharding see no change.
`Backbone.with_trees` checks it against the stock pass, which still serves padded rows.
"""

from types import MethodType
from typing import Any

from torch import Tensor

from rewardsmith.models.attention import Attention
from rewardsmith.runtime.fused import rms_norm, rotate, swiglu
from rewardsmith.runtime.kernels import product_in_any_layout as project

_BLOCKS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def fuse_blocks(model: Any) -> None:
    for block in model.modules():
        kind = type(block)
        is_known = kind.__name__ in _BLOCKS and kind.__module__.startswith("transformers.")
        if is_known and model.config.get_text_config().hidden_act == "silu":
            block.forward, block.fused = MethodType(_forward, block), True


def is_fused(block: Any) -> bool:
    return "fused" in vars(block)


def _forward(block: Any, hidden: Tensor, *others: Any, **given: Any) -> Tensor:
    """Given `wanted`, indices of tokens, the last block returns the states of those alone."""
    if "attend" not in given:
        return type(block).forward(block, hidden, *others, **given)
    attention, mlp, x = block.self_attn, block.mlp, hidden.flatten(0, 1)
    normed = _norm(block.input_layernorm, x)
    mixed = _attend(attention, normed, len(hidden), given["attend"], *given["position_embeddings"])
    wanted = given.get("wanted")
    if wanted is not None and attention.layer_idx == attention.config.num_hidden_layers - 1:
        x, mixed = x[wanted], mixed[wanted]
    x = project(attention.o_proj, mixed).add_(x)
    normed = _norm(block.post_attention_layernorm, x)
    gated = swiglu(project(mlp.gate_proj, normed), project(mlp.up_proj, normed))
    return project(mlp.down_proj, gated).add_(x).unflatten(0, (len(hidden), len(x) // len(hidden)))


def _attend(
    attention: Any, x: Tensor, rows: int, attend: Attention, cos: Tensor, sin: Tensor
) -> Tensor:
    tokens, width = len(x), attention.head_dim
    cos, sin = (angles.view(tokens, 1, 1, width)[..., : width // 2] for angles in (cos, sin))

    def heads(layer: Any, norm: Any = None, *, turn: bool = True) -> Tensor:
        y = project(layer, x).contiguous()
        if norm:
            y = _norm(norm, y.view(-1, width))
        if turn:
            y = rotate(y.view(tokens, -1, 2, width // 2), cos, sin)
        return y.view(rows, tokens // rows, -1, width).transpose(1, 2)

    query = heads(attention.q_proj, getattr(attention, "q_norm", None))
    key = heads(attention.k_proj, getattr(attention, "k_norm", None))
    mixed = attend(attention, query, key, heads(attention.v_proj, turn=False), attention.scaling)
    return mixed.transpose(1, 2).reshape(tokens, -1)


def _norm(layer: Any, x: Tensor) -> Tensor:
    return rms_norm(x, layer.weight, layer.variance_epsilon)
