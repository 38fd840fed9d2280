"""The fastest fp32 matrix product on this CPU, chosen by measuring.

Torch's default can run at half the speed of oneDNN, which ships inside torch, or beat it. Where
it does, it may still take twice as long over a few rows as it does with its operands swapped.
"""

import contextlib
import functools
import math
import os
import platform
import time
from collections.abc import Iterator
from types import MethodType
from typing import Any, Literal, get_args

import torch
from platformdirs import user_cache_path
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rewardsmith.storage import write_text

Kernel = Literal["torch", "swapped", "onednn"]
# Below this, the cost of a call to oneDNN outweighs its speed.
_SMALLEST_WEIGHT = 2**16
_SMALLEST_SPARSE_TABLE = 2**20
_FEW_ROWS = range(4, 49)


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def swapped_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` is a matrix, and the result lies in memory column by column."""
    product = torch.mm(weight, x.t()).t()
    return product if bias is None else product.add_(bias)


def product_in_any_layout(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, for a caller that spares it turning a swapped product back into rows."""
    if _swaps(layer, len(x)):
        return swapped_product(x, layer.weight, layer.bias)
    return layer(x)


class _Linear(torch.autograd.Function):
    """Either kernel's product of matrices, and its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Any) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.layer = layer
        ctx.product = onednn_product if layer.kernel == "onednn" else nn.functional.linear
        return ctx.product(x, _matrix(layer, weight), bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight), layer = grads, ctx.saved_tensors, ctx.layer
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        for_weight = None
        if wants_weight:
            left, right = (x, grad) if isinstance(layer, Conv1D) else (grad, x)
            so_far = layer.weight.grad
            if layer.adds_in_place and so_far is not None and not so_far.is_sparse:
                so_far.addmm_(left.t(), right)
            else:
                for_weight = ctx.product(left.t(), right.t())
        for_x = ctx.product(grad, _matrix(layer, weight).t()) if wants_x else None
        return for_x, for_weight, grad.sum(0) if wants_bias else None, None


def _matrix(layer: Any, weight: Tensor) -> Tensor:
    """[outputs, inputs], which GPT-2's layers hold the other way round."""
    return weight.t() if isinstance(layer, Conv1D) else weight


def _swaps(layer: Any, rows: int) -> bool:
    chosen = vars(layer).get("kernel") == "swapped" and not isinstance(layer, Conv1D)
    return chosen and rows in _FEW_ROWS and not torch.is_grad_enabled()


def _forward(layer: Any, x: Tensor) -> Tensor:
    if x.ndim != 2:
        return _forward(layer, x.flatten(0, -2)).unflatten(0, x.shape[:-1])
    if len(x) and torch.is_grad_enabled():
        return _Linear.apply(x, layer.weight, layer.bias, layer)
    weight = _matrix(layer, layer.weight)
    if _swaps(layer, len(x)):
        return swapped_product(x, weight, layer.bias).contiguous()
    if len(x) and layer.kernel == "onednn":
        return onednn_product(x, vars(layer).get("prepacked", weight), layer.bias)
    return nn.functional.linear(x, weight, layer.bias)


@contextlib.contextmanager
def prepacked(model: nn.Module, rows: int) -> Iterator[None]:
    """Hold a copy of the weights in oneDNN's own layout, for many products of few rows.

    Otherwise it lays them out again for each product, which is a third of a decoding step.
    """
    layers = [m for m in model.modules() if vars(m).get("kernel") == "onednn"]
    try:
        for layer in layers:
            weight = _matrix(layer, layer.get_parameter("weight")).detach()
            vars(layer)["prepacked"] = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("prepacked", None)


def use_kernel(model: Any, kernel: Kernel, *, sharded: bool = False) -> None:
    """Also spares each backward pass a fresh copy of every gradient, to be added to the last.

    Sharding can't have that: it finds a pass's gradients where autograd leaves them.
    """
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and layer.weight.numel() >= _SMALLEST_WEIGHT:
            layer.kernel, layer.adds_in_place = kernel, kernel != "onednn" and not sharded
            layer.forward = MethodType(_forward, layer)
        if type(layer) is nn.Embedding and layer.weight.numel() >= _SMALLEST_SPARSE_TABLE:
            layer.sparse = not sharded


@functools.cache
def fastest_kernel() -> Kernel:
    """Measured once for each machine and remembered, so that runs repeat bit for bit."""
    if not torch.backends.mkldnn.is_available():
        return "torch"
    machine = f"{platform.node()}-{torch.backends.cpu.get_cpu_capability()}-{torch.__version__}"
    memo = user_cache_path("rewardsmith") / f"kernel-{machine}"
    choice = os.environ.get("REWARDSMITH_KERNEL") or (memo.is_file() and memo.read_text())
    if not choice:
        choice = _measure()
        with contextlib.suppress(OSError):
            write_text(memo, choice)
    return next((kernel for kernel in get_args(Kernel) if kernel == choice), "torch")


def _measure() -> Kernel:
    def beats_default(product: Any, rows: int) -> bool:
        return _seconds(product, rows) < 0.9 * _seconds(nn.functional.linear, rows)

    if beats_default(onednn_product, rows=512):
        return "onednn"
    # An awkward count, as a batch has once some of its answers have ended.
    return "swapped" if beats_default(swapped_product, rows=14) else "torch"


def _seconds(product: Any, rows: int) -> float:
    # Few rows wait on memory, so there must be more weights than the cache holds.
    x, weights = torch.ones(rows, 768), torch.ones(max(1, 512 // rows), 1536, 768)
    best = math.inf
    for _ in range(10):
        start = time.perf_counter()
        for weight in weights:
            product(x, weight)
        best = min(best, time.perf_counter() - start)
    return best
