"""Makes each micro-batch reuse the last one's memory, so that the process doesn't grow."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT, _LARGEST_KEPT_WHEN_SHARDED = 32 * 2**20, 2**18
_CACHED_KERNELS = 64


def reuse_freed_memory(*, sharded: bool) -> None:
    """Tune glibc's malloc, unless the user has set MALLOC_TRIM_THRESHOLD_.

    By default it returns activations to the operating system after every backward pass and then
    page-faults them back in, which can take a third of a step. FSDP's gather buffers are still
    returned, because keeping them fragments the heap until it is larger than the whole model.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_WHEN_SHARDED if sharded else _LARGEST_KEPT)


def release_freed_memory() -> None:
    """Give back what was kept, for work that can't reuse it, such as loading on other threads."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def limit_kernel_caches() -> None:
    """Shrink the kernel caches of oneDNN and torch, which read these variables at first use.

    By default each keeps kernels for 1,024 shapes. Packed rows rarely repeat a length, so the
    entries are never reused, and they fragment the heap until the process is a gigabyte larger.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_KERNELS))
