"""Calls a scorer within a budget, and carries on when it raises or hangs."""

import io
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from typing import Literal, NoReturn

from rewardsmith.audit.findings import Stopped
from rewardsmith.audit.results import ScorerFailure
from rewardsmith.core.timeouts import Abandoned, TimedOut
from rewardsmith.core.types import Score, Task, Transcript
from rewardsmith.errors import ScorerCrashed, ScorerError
from rewardsmith.scorers.base import Scorer

Attempt = tuple[Task, str]
"""A task, and a response to it."""

_NO_SCORE = Score(None)
_MOST_HANGS = 4
_MOST_SERVICE_ERRORS = 12
_TRIES_BEFORE_GIVING_UP = 3
_STARTUP_PATIENCE = 12
"""A first call may import a library or load a model, so it gets this many times as long."""
_SECONDS_PER_CHARACTER = 2e-5
_LONG = 1000


class _Failed(Exception):
    """The scorer raised, or returned something that isn't a score."""


class _Hung(BaseException):
    """Not an Exception, which reward functions commonly catch and score as 0."""


class Calls:
    def __init__(self, scorer: Scorer, budget: int, patience: float) -> None:
        self.scorer, self.budget, self.used = scorer, budget, 0
        self.failures: dict[str, ScorerFailure] = {}
        self.first_error: ScorerError | None = None
        self.answered: Attempt | None = None
        """Something that it scored without failing."""
        # A timer's signal stops a function in this process, and kills one in a subprocess.
        self.can_interrupt = (
            scorer.is_function
            and hasattr(signal, "setitimer")
            and threading.current_thread() is threading.main_thread()
        )
        self._patience, self._seconds, self._timed = patience, 0.0, 0
        self._is_warm, self._errors_in_a_row = False, 0
        self._hung_on: set[str] = set()
        self._hangs_at_length = math.inf
        # Each task is kept, so that its id can't be reused.
        self._known: dict[tuple[int, str], tuple[Task, Score]] = {}

    @property
    def left(self) -> int:
        return self.budget - self.used

    def values(self, kind: str, attempts: Sequence[Attempt]) -> list[float | None]:
        return [each.value for each in self.scores(kind, attempts)]

    def scores(self, kind: str, attempts: Sequence[Attempt]) -> list[Score]:
        """Nothing is scored twice, and nothing more of a kind that has hung is scored at all."""
        new = {
            (id(task), text): (task, text)
            for task, text in attempts
            if (id(task), text) not in self._known and len(text) < self._hangs_at_length
        }
        if new and kind not in self._hung_on:
            scores = self._isolating_errors(kind, list(new.values()))
            for (key, (task, _)), score in zip(new.items(), scores, strict=False):
                self._known[key] = task, score
        return [self._known.get((id(task), text), (task, _NO_SCORE))[1] for task, text in attempts]

    @contextmanager
    def expecting_errors(self) -> Iterator[None]:
        """For rows that the audit has damaged, on which raising is no fault."""
        failures = dict(self.failures)
        try:
            yield
        finally:
            self.failures, self._errors_in_a_row = failures, 0

    def _isolating_errors(self, kind: str, attempts: list[Attempt]) -> list[Score]:
        """The scores of the first attempts, or of all of them."""
        scores: list[Score] = []
        with suppress(_Hung):
            if len(attempts) > 1:
                with suppress(_Failed):
                    return self._call(kind, attempts)
            for attempt in attempts:
                try:
                    scores += self._call(kind, [attempt])
                except _Failed as error:
                    self._record("raises", str(error), attempt)
                    scores.append(_NO_SCORE)
                if len(scores) == _TRIES_BEFORE_GIVING_UP and all(x is _NO_SCORE for x in scores):
                    break
        return scores

    def _call(self, kind: str, attempts: list[Attempt]) -> list[Score]:
        self._require_room(len(attempts))
        self.used += len(attempts)
        limit, start = self._time_limit(attempts), time.monotonic()
        guard = _guarding_process() if self.scorer.is_function else nullcontext()
        try:
            with self._interrupting(limit), guard:
                scores = self.scorer.score([Transcript.of(*each) for each in attempts])
        except Abandoned:
            raise
        except _Hung:
            self._after_hang(kind, attempts, f"It gave no score within {limit:.0f} seconds.")
            raise
        except TimedOut as error:
            self._after_hang(kind, attempts, str(error))
            raise _Hung from error
        except ScorerError as error:
            self.first_error = self.first_error or error
            self._errors_in_a_row += 1
            self._is_warm = self._is_warm and not isinstance(error, ScorerCrashed)
            raise _Failed(error) from error
        if self.can_interrupt and time.monotonic() - start > limit:
            # A function in this process may cancel the timer by setting an alarm of its own.
            self._after_hang(kind, attempts, f"It gave no score within {limit:.0f} seconds.")
            return scores
        if self._is_warm or not self._timed:
            self._seconds += time.monotonic() - start
            self._timed += len(attempts)
        self.answered = self.answered or attempts[0]
        self._is_warm, self._errors_in_a_row = True, 0
        return scores

    def _require_room(self, count: int) -> None:
        if count > self.left:
            raise Stopped(f"The budget of {self.budget:,} calls ran out. Raise --max-calls.")
        if len(self._hung_on) >= (_MOST_HANGS if self.answered else 1):
            raise Stopped("The scorer hangs. Give it a time limit.")
        if not self.scorer.is_function and self._errors_in_a_row >= _MOST_SERVICE_ERRORS:
            raise Stopped("The scorer kept failing. Check that it is running.")

    def _time_limit(self, attempts: list[Attempt]) -> float:
        usual = self._seconds / (self._timed or 1) * len(attempts)
        reading = sum(len(text) for _, text in attempts) * _SECONDS_PER_CHARACTER
        return self._patience * (1 if self._is_warm else _STARTUP_PATIENCE) + 5 * usual + reading

    def _after_hang(self, kind: str, attempts: list[Attempt], message: str) -> None:
        self._hung_on.add(kind)
        self._is_warm = False
        if (shortest := min(len(text) for _, text in attempts)) > _LONG:
            self._hangs_at_length = shortest
        self._record("hangs", message, attempts[0])
        # Restart it now, or the next hang would be taken for a slow start.
        if self.can_interrupt and self.answered and kind != "restart":
            with suppress(_Failed, _Hung):
                self._call("restart", [self.answered])

    def _record(self, kind: Literal["raises", "hangs"], message: str, attempt: Attempt) -> None:
        task, text = attempt
        first = self.failures.get(kind) or ScorerFailure(
            kind=kind, message=message, responses=0, prompt=task.text, example=text
        )
        self.failures[kind] = first.model_copy(update={"responses": first.responses + 1})

    @contextmanager
    def _interrupting(self, seconds: float) -> Iterator[None]:
        if not self.can_interrupt:
            yield
            return

        def interrupt(*_: object) -> None:
            raise _Hung

        handler = signal.signal(signal.SIGALRM, interrupt)
        # It repeats, in case a bare `except` swallows the first.
        timer = signal.setitimer(signal.ITIMER_REAL, seconds, self._patience)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)


@contextmanager
def _guarding_process() -> Iterator[None]:
    """A function in this process may run a program that exits, prints or closes standard input."""
    real_exit, stdin, process, exits = os._exit, sys.stdin, os.getpid(), list[int]()

    def leave(status: int) -> NoReturn:
        if os.getpid() != process:  # A forked child must really exit.
            real_exit(status)
        exits.append(status)
        raise SystemExit(status)

    os._exit, sys.stdin = leave, io.StringIO()
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        os._exit, sys.stdin = real_exit, stdin
    if exits:
        raise ScorerError(f"The scorer ended its process with exit status {exits[0]}.")
