"""Lets each micro-batch use the last one's memory again, so that a process stays one size."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT, _LARGEST_KEPT_WHEN_SHARDED = 32 * 2**20, 2**18
_COMPILED_SHAPES_KEPT = 64


def keep_freed_memory(*, sharded: bool) -> None:
    """Tune glibc, unless the user has, with MALLOC_TRIM_THRESHOLD_.

    By default it hands activations back to the kernel after every backward pass, then faults
    them in again page by page, which can take a third of a step. But the buffers of gathered
    shards fragment a heap until it is larger than the whole model, so those do go back.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_WHEN_SHARDED if sharded else _LARGEST_KEPT)


def forget_old_shapes() -> None:
    """Shrink oneDNN's cache and torch's own above it, which read these settings at first use.

    Each keeps a kernel for 1,024 shapes. A packed row's length seldom comes again, so they only
    fill up, scattered through the heap, until the process is a gigabyte larger.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_COMPILED_SHAPES_KEPT))
