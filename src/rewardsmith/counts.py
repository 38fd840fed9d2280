"""Counts in messages."""

from collections.abc import Mapping


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(by_reason: Mapping[str, int]) -> str:
    """As in "2 empty, 1 over-long"."""
    counts = (f"{count:,} {reason.replace('_', '-')}" for reason, count in by_reason.items())
    return ", ".join(counts) or "none"
