"""Notices a process that has died or frozen, however long the others' work takes.

A time limit on the work itself can't tell a dead process from a slow judge. So each process
beats from a thread, over connections of its own.
"""

import os
import sys
import threading
import time
from datetime import timedelta
from enum import IntEnum

import torch
import torch.distributed as dist

from rewardsmith.errors import ProcessLost

_SECONDS_BETWEEN_BEATS = 0.25
_SECONDS_TO_LEAVE = 5.0


class _State(IntEnum):
    WORKING = 0
    FINISHED = 1
    FAILED = 2


class Pulse:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        self._state = _State.WORKING
        self._lost: ProcessLost | None = None
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self, *, failed: bool) -> ProcessLost | None:
        """Tell the others, and say whether one of them had gone first."""
        self._state = _State.FAILED if failed else _State.FINISHED
        self._leaving.set()
        self._thread.join()
        if not (failed or self._lost):
            dist.destroy_process_group(self._group)
        return self._lost

    def _watch(self) -> None:
        try:
            while _State.WORKING in (states := self._beat()) and _State.FAILED not in states:
                time.sleep(_SECONDS_BETWEEN_BEATS)
            if states[dist.get_rank()] != _State.WORKING:
                return
            # This process may be about to meet the same mistake, and report it properly.
            self._lost, patience = ProcessLost.of(states.index(_State.FAILED), "failed"), None
        except ProcessLost as lost:
            self._lost, patience = lost, _SECONDS_TO_LEAVE
        if not self._leaving.wait(patience or self._timeout):
            # The main thread waits inside a collective, where no exception can reach it.
            print(f"error: {self._lost}", file=sys.stderr, flush=True)
            os._exit(self._lost.exit_status)

    def _beat(self) -> list[int]:
        """Everybody's state, by way of the leader."""
        rank, size = dist.get_rank(), dist.get_world_size()
        states, peer = torch.full((size,), self._state.value), 0
        try:
            if rank:
                dist.send(states[:1], 0, self._group)
                dist.recv(states, 0, self._group)
            else:
                for peer in range(1, size):
                    dist.recv(states[peer : peer + 1], peer, self._group)
                for peer in range(1, size):
                    dist.send(states, peer, self._group)
        except RuntimeError as error:
            raise ProcessLost.of(peer, f"died, or was silent for {self._timeout:g} s") from error
        return states.tolist()
