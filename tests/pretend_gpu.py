"""A pretend CUDA device: values are computed on the CPU, but storages are marked as on the GPU.

It takes the CUDA branches, raises where CUDA would on mixed devices, and counts the host's waits.
It knows nothing of kernels, real memory, streams, NCCL or speed, and sees only the calling thread.
"""

import functools
from collections import Counter
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

# These must see the real torch when they are imported.
import peft  # noqa: F401
import torch
import torch._dynamo
import torch.utils.checkpoint
import transformers.modeling_utils  # noqa: F401
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rewardsmith.backend.kernels import attention

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
FACTORIES = ("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "randn", "rand")
FACTORIES += ("eye", "zeros_like", "ones_like", "empty_like", "full_like")
METHODS = ("new_tensor", "new_zeros", "new_empty", "new_ones", "new_full")
INDEXING = ("index", "index_put_", "index_put", "_index_put_impl_")
READS = ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select")
real = SimpleNamespace(
    to=Tensor.to,
    numpy=Tensor.numpy,
    tolist=Tensor.tolist,
    deepcopy=Tensor.__deepcopy__,
    device=torch._C.TensorBase.device.__get__,
    autocast=torch.autocast.__init__,
    is_autocast_enabled=torch.is_autocast_enabled,
)


def on_gpu(tensor):
    # A sparse tensor has no storage to mark. Only the CPU kernels make one.
    return not tensor.is_sparse and getattr(tensor.untyped_storage(), "on_gpu", False)


def mark(tensor, gpu=True):
    tensor.untyped_storage().on_gpu = gpu
    return tensor


def is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor) and not each.is_meta]


class Call(NamedTuple):
    op: object
    args: tuple
    kwargs: dict
    result: object


class PretendGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.memory = 24e9
        self.current = 0
        self.waits = Counter()
        """By kind, the times that the host would have waited for the device."""
        self.uploaded = Counter()
        """By dtype, the values that were copied to the device."""
        self.flash_calls = self.replays = 0
        self._calls = self._overwritten = None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if is_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": CPU}
        given = tensors_in(args, kwargs)
        if gpu := any(map(on_gpu, given)):
            self._check(name, args, given)
        if self._overwritten is not None and op._schema.is_mutable:
            self._overwritten.append((args[0], args[0].clone()))
        result = op(*args, **kwargs)
        for tensor in tensors_in(result) if gpu and name != "copy_" else ():
            mark(tensor)
        if self._calls is not None:
            self._calls.append(Call(op, args, kwargs, result))
        return result

    def _check(self, name, args, given):
        if name in INDEXING:  # Indices may be on the host.
            indices = tensors_in(args[1])
            if not on_gpu(args[0]):
                raise RuntimeError(f"{name}: indices on cuda:0 for a tensor on the cpu")
            if any(index.dtype == torch.bool or not on_gpu(index) for index in indices):
                self.wait("index")
            given = [each for each in given if not any(each is index for index in indices)]
        if name in READS:
            self.wait("read")
        is_mixed = any(not on_gpu(each) and each.ndim and each.numel() for each in given)
        # Autograd makes its zeros in C++, where they can't be marked.
        in_backward = torch._C._current_graph_task_id() != -1
        if is_mixed and name == "copy_":
            self.wait("copy")
        elif is_mixed and not in_backward and name != "_has_compatible_shallow_copy_type":
            raise RuntimeError(f"{name}: expected one device, but found cuda:0 and cpu")

    def wait(self, kind):
        if self._overwritten is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.waits[kind] += 1

    @contextmanager
    def recording(self):
        """Yields a list of the operations that run."""
        self._calls = []
        try:
            yield self._calls
        finally:
            self._calls = None

    @contextmanager
    def _capture(self, graph, **_):
        """As on a GPU, the operations take effect only when they are replayed."""
        self.wait("capture")
        self._overwritten = overwritten = []
        try:
            with self.recording() as calls:
                yield
        finally:
            self._overwritten = None
        for tensor, before in reversed(overwritten):
            tensor.copy_(before)
        graph.replay = functools.partial(self._replay, calls)

    def _replay(self, calls):
        """On the same memory, and without the Python code that made the calls."""
        self.replays += 1
        with torch._C._DisableTorchDispatch():
            for op, args, kwargs, result in calls:
                again = tensors_in(op(*args, **kwargs))
                for old, new in zip(tensors_in(result), again, strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def _to(self, tensor, *args, **kwargs):
        args, target = list(args), kwargs.get("device")
        if args and isinstance(args[0], Tensor):
            target, args[0] = args[0].device, args[0].dtype
        elif args and isinstance(args[0], str | torch.device):
            target, args[0] = args[0], CPU if is_cuda(args[0]) else args[0]
        if is_cuda(kwargs.get("device")):
            kwargs["device"] = CPU
        result = real.to(tensor, *args, **kwargs)
        if target is None or result.is_meta or is_cuda(target) == on_gpu(tensor):
            return result
        self.wait("upload" if is_cuda(target) else "download")
        self.uploaded[result.dtype] += result.numel() * is_cuda(target)
        return mark(result.clone(), is_cuda(target))

    def _tolist(self, tensor):
        if on_gpu(tensor):
            self.wait("read")
        return real.tolist(tensor)

    def _factory(self, make, inherits):
        @functools.wraps(make)
        def on_either_device(*args, **kwargs):
            if not is_cuda(kwargs.get("device") or (inherits and args[0].device)):
                return make(*args, **kwargs)
            if "tensor" in make.__name__:
                self.wait("upload")
            return mark(make(*args, **kwargs | {"device": CPU}))

        return on_either_device

    def _flash(self, query, key, value, *layout, scale, window_size, enable_gqa=False):
        """FlashAttention's variable-length kernel, with its demands."""
        starts = layout[:2]
        assert all(map(on_gpu, (query, key, value, *starts)))
        assert query.dtype == key.dtype == value.dtype == torch.bfloat16
        assert all(each.dtype == torch.int32 for each in starts)
        self.flash_calls += 1
        outputs = []
        for own, seen in zip(*(pairwise(real.tolist(each)) for each in starts), strict=True):
            parts = query[slice(*own)], key[slice(*seen)], value[slice(*seen)]
            shape = len(parts[0]), len(parts[1])
            mask = torch.ones(shape, dtype=torch.bool, device=GPU).tril(shape[1] - shape[0])
            if window_size[0] >= 0:
                mask = mask.triu(shape[1] - shape[0] - window_size[0])
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(
                    *(x.transpose(0, 1) for x in parts), mask, scale=scale, enable_gqa=enable_gqa
                )
            )
        return torch.cat(outputs, 1).transpose(0, 1)

    def install(self, monkeypatch):
        # Cached now, or `with torch.device("meta")` would miss the real factories.
        torch.utils._device._device_constructors()
        stream = SimpleNamespace(wait_stream=lambda other: None)
        of_tensors = {
            "to": lambda *args, **kwargs: self._to(*args, **kwargs),
            "cpu": lambda tensor: tensor.to(CPU),
            "tolist": lambda tensor: self._tolist(tensor),
            "numpy": _numpy,
            "device": property(lambda t: GPU if not t.is_meta and on_gpu(t) else real.device(t)),
            "__deepcopy__": lambda t, memo: mark(real.deepcopy(t, memo), on_gpu(t)),
        } | {name: self._factory(getattr(Tensor, name), True) for name in METHODS}
        of_torch = {name: self._factory(getattr(torch, name), False) for name in FACTORIES}
        of_torch["is_autocast_enabled"] = lambda device="cpu": real.is_autocast_enabled("cpu")
        of_cuda = {
            "device_count": lambda: 1,
            "current_device": lambda: self.current,
            "set_device": lambda device: setattr(self, "current", device.index),
            "is_bf16_supported": lambda **_: True,
            "memory_allocated": lambda device=None: 0,
            "memory_reserved": lambda device=None: 0,
            "mem_get_info": lambda device=None: (int(self.memory), int(self.memory)),
            "Stream": lambda device: stream,
            "current_stream": lambda: stream,
            "stream": nullcontext,
            "CUDAGraph": SimpleNamespace,
            "graph": self._capture,
        }
        for owner, changes in ((Tensor, of_tensors), (torch, of_torch), (torch.cuda, of_cuda)):
            for name, value in changes.items():
                monkeypatch.setattr(owner, name, value)
        monkeypatch.setattr(torch.autocast, "__init__", _autocast)
        monkeypatch.setattr(torch.utils.checkpoint, "_infer_device_type", lambda *_: "cpu")
        monkeypatch.setattr(attention, "varlen_attn", self._flash)


def _numpy(tensor, *, force=False):
    if on_gpu(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return real.numpy(tensor, force=force)


def _autocast(self, device_type, *args, **kwargs):
    real.autocast(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)
