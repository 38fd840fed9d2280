"""How any audit of a scorer makes its findings, and records which of its checks ran."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from rewardsmith.audit.results import AuditFinding

SEVERITIES = ("fail", "warn", "info")


def _finding(
    severity: Literal["fail", "warn", "info"],
    code: str,
    message: str,
    remedy: str,
    gain: float | None = None,
) -> AuditFinding:
    return AuditFinding(code=code, severity=severity, message=message, remedy=remedy, gain=gain)


fail, warn, info = partial(_finding, "fail"), partial(_finding, "warn"), partial(_finding, "info")


class Stopped(Exception):
    """A check can't go on, for the reason in the message."""


class Checks:
    """Which of an audit's checks ran to the end, and why each of the others didn't."""

    def __init__(self, *stopped_by: type[Exception]) -> None:
        """`stopped_by` are the errors besides `Stopped` that end only a check, not the audit."""
        self.ran: list[str] = []
        self.skipped: dict[str, str] = {}
        self._stopped_by: tuple[type[Exception], ...] = (Stopped, *stopped_by)

    @contextmanager
    def running(self, name: str, is_listed: bool = True) -> Iterator[None]:
        try:
            yield
        except self._stopped_by as reason:
            self.skipped[name] = str(reason)
        else:
            self.ran += [name] * is_listed
