"""Writes the machine's best FLOP/s with each matrix product: `python peak.py DEVICE FILE`."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from rewardsmith.backend.kernels.cpu.matmul import onednn_product


def peak(product: Callable[[Tensor, Tensor], Tensor], device: str) -> float:
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    x, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(10):
        start = time.perf_counter()
        product(x, x)[0, 0].item()  # Reading a value waits for a GPU.
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


if __name__ == "__main__":
    device, path = sys.argv[1:]
    # The kernel `swapped` differs from torch's only on a few rows.
    products = dict.fromkeys(["torch", "swapped"], torch.nn.functional.linear)
    if device == "cpu" and torch.backends.mkldnn.is_available():
        products["onednn"] = onednn_product
    Path(path).write_text(json.dumps({name: peak(f, device) for name, f in products.items()}))
