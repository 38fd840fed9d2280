"""Tensors that may be one process's rows of a sharded whole. Plain ones pass through."""

from typing import Any

from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # Not by isinstance: importing DTensor would cost every plain run a second.
    return hasattr(tensor, "device_mesh")


def own_part(tensor: Any) -> Tensor:
    """A view of what this process holds."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def whole(tensor: Any) -> Tensor:
    """Every process must ask at once."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def overwrite(weight: Tensor, values: Tensor) -> None:
    """Set a weight, sharded or not, from a whole tensor."""
    own_part(weight).copy_(own_part(laid_out_like(weight, values)))


def laid_out_like(model: Any, tensor: Tensor) -> Tensor:
    """A copy of a whole tensor, on `model`'s device and sharded as it is."""
    copy = tensor.to(model.device, copy=True)
    if not is_sharded(model):
        return copy
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(copy, model.device_mesh, model.placements, src_data_rank=None)
