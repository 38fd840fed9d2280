"""The fastest fp32 matrix product on this CPU, chosen by timing.

oneDNN, which ships inside torch, can be twice as fast as torch's default, or slower. Where it is
slower, the default may still be twice as fast on a few rows if its operands are swapped.
"""

import contextlib
import functools
import math
import os
import platform
import time
from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from rewardsmith.core.results import Stored
from rewardsmith.errors import InputError

Kernel = Literal["torch", "swapped", "onednn"]
Product = Callable[[Tensor], Tensor]
"""A linear layer, as a function of a matrix."""
MAX_PREPACKED_ROWS = 128
"""On more, a product is about as fast from the weight as it is stored."""
_SWAPPED_ROWS = range(4, 49)


class _Memo(Stored):
    format_version: int = 2
    kernel: Kernel


def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def swapped_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if len(x) not in _SWAPPED_ROWS:
        return nn.functional.linear(x, weight, bias)
    product = torch.mm(weight, x.t()).t().contiguous()
    return product if bias is None else product.add_(bias)


def prepack(weight: Tensor, bias: Tensor | None, kernel: Kernel, rows: int) -> Product:
    """For many products of about this many rows. It may keep a copy of the weight."""
    if kernel == "onednn":
        # Otherwise oneDNN reorders it for each product, which takes a third of a decoding step.
        reordered = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
        return lambda x: onednn_product(x, reordered, bias)
    if kernel == "swapped":
        contiguous = weight.contiguous()
        return lambda x: swapped_product(x, contiguous, bias)
    # On few rows, MKL is about twice as fast with a batch of narrow products as with one wide one.
    width = 16 if rows <= 32 else 64
    if len(weight) % width or not torch.backends.mkl.is_available():
        return lambda x: nn.functional.linear(x, weight, bias)
    blocks = weight.unflatten(0, (-1, width)).mT.contiguous()
    count = len(blocks)

    def product(x: Tensor) -> Tensor:
        joined = torch.bmm(x.expand(count, -1, -1), blocks).transpose(0, 1).flatten(1)
        return joined if bias is None else joined.add_(bias)

    return product


@functools.cache
def fastest_kernel() -> Kernel:
    """Timed once for each machine and cached on disk, so that runs are bit-for-bit repeatable."""
    if not torch.backends.mkldnn.is_available():
        return "torch"
    if name := os.environ.get("REWARDSMITH_KERNEL"):
        return next((kernel for kernel in get_args(Kernel) if kernel == name), "torch")
    machine = f"{platform.node()}-{torch.backends.cpu.get_cpu_capability()}-{torch.__version__}"
    memo = user_cache_path("rewardsmith") / f"kernel-{machine}.json"
    with contextlib.suppress(InputError):
        return _Memo.read(memo).kernel
    with contextlib.suppress(OSError, ValueError):  # Version 1 is the bare name, with no suffix.
        return _Memo.model_validate({"kernel": memo.with_suffix("").read_text()}).kernel
    kernel = _measure()
    with contextlib.suppress(OSError):
        _Memo(kernel=kernel).write(memo)
    return kernel


def _measure() -> Kernel:
    def beats_default(product: Any, rows: int) -> bool:
        return _seconds(product, rows) < 0.9 * _seconds(nn.functional.linear, rows)

    if beats_default(onednn_product, rows=512):
        return "onednn"
    # An odd-sized batch, as is left once some responses have ended.
    return "swapped" if beats_default(swapped_product, rows=14) else "torch"


def _seconds(product: Any, rows: int) -> float:
    # A product of few rows is memory-bound, so the weights must not fit in the CPU cache.
    x, weights = torch.ones(rows, 768), torch.ones(max(1, 512 // rows), 1536, 768)
    best = math.inf
    for _ in range(10):
        start = time.perf_counter()
        for weight in weights:
            product(x, weight)
        best = min(best, time.perf_counter() - start)
    return best
