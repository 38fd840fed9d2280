"""A checkpoint's tensors, saved and loaded with torch.distributed.checkpoint.

The files are safetensors, so that loading a checkpoint unpickles nothing.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.futures import Future

from rewardsmith.backend.distributed.group import ProcessGroup
from rewardsmith.backend.models.saving import follow_umask
from rewardsmith.core.storage import flush

# Each thread copies one file's tensors from the GPU at once, so large files would raise the peak.
_BYTES_PER_FILE, _THREADS = 2**26, 4


def save_tensors(tensors: Mapping[str, Tensor], folder: Path, group: ProcessGroup) -> None:
    """A collective. Each rank writes its own shards, and a share of the replicated tensors."""
    _run(dcp.save, tensors, group, storage_writer=_Writer(folder, group.rank))


def load_tensors(
    allocate: Callable[[Collection[str]], Mapping[str, Tensor]], folder: Path, group: ProcessGroup
) -> None:
    """A collective. `allocate` gets the saved keys, and returns the tensors to fill in place."""
    reader = dcp.HuggingFaceStorageReader(str(folder))
    tensors = allocate(reader.read_metadata().state_dict_metadata)
    _run(dcp.load, tensors, group, storage_reader=reader)


class _Writer(dcp.HuggingFaceStorageWriter):
    """It writes the same files as torch's, which first copies each of them twice in memory."""

    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(str(folder), save_distributed=True)
        self._folder, self._rank = folder, rank

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future:
        shards: list[Any] = [planner.resolve_data(item) for item in plan.items]
        files = defaultdict(list)
        ends = accumulate(shard.nbytes for shard in shards)
        for item, shard, end in zip(plan.items, shards, ends, strict=True):
            files[end // _BYTES_PER_FILE].append((item, shard))
        prefix, suffix = f"shard-{self._rank + 1:05d}-model", f"of-{len(files):05d}.safetensors"
        paths = [self._folder / f"{prefix}-{n + 1:05d}-{suffix}" for n in range(len(files))]
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(_write_file, paths, files.values()))
        written: Future = Future()
        written.set_result([])  # Only an index of the files would need these results.
        return written


def _write_file(path: Path, shards: list[tuple[Any, Tensor]]) -> None:
    tensors = {item.index.fqn: shard.detach().cpu().contiguous() for item, shard in shards}
    offsets = {i.index.fqn: {"saved_offsets": i.tensor_data.chunk.offsets} for i, _ in shards}
    metadata = {"DCP_SHARDING_INFO": json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt"}
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    follow_umask(path)
    flush(path)


def _run(function: Any, tensors: Mapping[str, Tensor], group: ProcessGroup, **storage: Any) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            function(dict(tensors), process_group=group.handle, no_dist=group.size == 1, **storage)
    except dcp.CheckpointException as wrapper:
        error, _ = next(iter(wrapper.failures.values()))
        raise error from None
