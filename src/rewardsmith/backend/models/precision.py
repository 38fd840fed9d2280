"""Which weights are held in bf16, and which layers compute in fp32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.pytorch_utils import Conv1D

from rewardsmith.backend.kernels.mixins import add_mixin


def narrow_frozen_weights(model: Any) -> None:
    """Cast the frozen weight matrices to bf16."""
    for weight in _frozen_matrices(model):
        weight.data = weight.data.bfloat16()
    cast_frozen_experts_to_bf16(model)


def move_to(model: Any, device: torch.device, *, bf16: bool) -> Any:
    """Weights that were read in 16 bits and must be fp32 are cast on the device, one at a time."""
    experts = (w for m in model.modules() if isinstance(m, BFloat16) for w in m.parameters())
    narrow = {w for w in experts if w.ndim == 3} | set(_frozen_matrices(model) if bf16 else ())
    for weight in () if getattr(model, "is_quantized", False) else model.parameters():
        if weight.dtype in (torch.bfloat16, torch.float16) and weight not in narrow:
            weight.data = weight.data.to(device).float()
    return model.to(device)


def _frozen_matrices(model: Any) -> list[Tensor]:
    layers = (layer for layer in model.base_model.modules() if type(layer) in (nn.Linear, Conv1D))
    return [layer.weight for layer in layers if not layer.weight.requires_grad]


@contextmanager
def weights_in_bf16(model: Any) -> Iterator[None]:
    """Cast the weight matrices once. In inference mode, autocast would at every decoded token."""
    weights = {m: m.weight for m in model.modules() if type(m) in (nn.Linear, Conv1D)}
    try:
        for layer, weight in weights.items():
            layer.weight = nn.Parameter(weight.detach().bfloat16(), requires_grad=False)
        yield
    finally:
        for layer, weight in weights.items():
            layer.weight = weight


def cast_frozen_experts_to_bf16(model: Any) -> None:
    for layer in model.modules():
        for weight in layer.parameters(recurse=False):
            if holds_experts(layer, weight) and not weight.requires_grad:
                weight.data = weight.data.bfloat16()
                add_mixin(layer, BFloat16)


@contextmanager
def building_in(dtype_of: Callable[[nn.Module, Tensor], torch.dtype]) -> Iterator[None]:
    """Transformers loads a weight in its parameter's dtype, so this avoids an fp32 copy."""

    def cast(layer: nn.Module, name: str, weight: nn.Parameter) -> None:
        if weight.is_meta and weight.dtype == torch.float32:
            weight.data = weight.data.to(dtype_of(layer, weight))

    with register_module_parameter_registration_hook(cast):
        yield


def holds_experts(layer: nn.Module, weight: Tensor) -> bool:
    """A mixture of experts stacks its experts' matrices in one parameter."""
    return weight.ndim == 3 and weight.is_floating_point() and hasattr(layer, "num_experts")


def keep_in_fp32(layer: nn.Linear) -> None:
    """Exempt a layer from autocast."""
    add_mixin(layer, Float32)


class BFloat16(nn.Module):
    def forward(self, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with torch.autocast(states.device.type, torch.bfloat16):
            return super().forward(states, *args, **kwargs).to(states.dtype)


class Float32(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.float())
