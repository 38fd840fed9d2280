"""Layers that add each micro-batch's gradient straight into their weight's.

Otherwise autograd builds it as a tensor of its own first. Tied embeddings need three of those,
each so large that the operating system pages it in afresh.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rewardsmith.backend.kernels.cpu.linear import FastMatmul
from rewardsmith.backend.kernels.mixins import add_mixin


def accumulate_in_place(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, FastMatmul):
            # oneDNN's product can't add to its output.
            layer.accumulates = layer.weight.requires_grad and layer.kernel != "onednn"
        elif isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
            add_mixin(layer, Accumulating)
            layer.sparse = True


class Accumulating(nn.Module):
    """A mixin for an embedding. Autograd adds its sparse gradients to a dense one, for Adam."""

    weight: Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if torch.is_grad_enabled() and self.weight.requires_grad and self.weight.grad is None:
            self.weight.grad = torch.zeros_like(self.weight)
        return super().forward(*args, **kwargs)
