"""How a run's inputs are recognised when it is resumed: by their content, not by their paths."""

import hashlib
from collections.abc import Iterable
from typing import Any, Literal

from pydantic_core import to_json

from rewardsmith.core.results import Record
from rewardsmith.core.types import TEMPLATE_COLUMN, Preference, Task
from rewardsmith.data.prompts import task_of


class Identity(Record):
    """A model or a scorer."""

    kind: Literal["folder", "hub", "function", "url"]
    name: str
    """Must match as well as the content: a classifier's label, a function's name, or a URL."""
    version: str = ""
    """A digest of its files, or its commit on the Hub."""


def fingerprint(*values: Any) -> str:
    return _digest(to_json(value, fallback=str) for value in values)


def fingerprint_rows(rows: Iterable[Task | Preference]) -> str:
    return _digest(to_json(_canonical(row), fallback=repr) for row in rows)


def _canonical(row: Task | Preference) -> dict[str, Any]:
    """Runs and checkpoints store its digest, so neither its keys nor their order can change."""
    variables = task_of(row).template_kwargs
    optional = {TEMPLATE_COLUMN: variables} if variables else {}
    if isinstance(row, Task):
        return {"prompt": row.prompt, "columns": row.columns, **optional}
    return {
        "prompt": row.task.prompt,
        "responses": row.texts,
        "ranks": row.ranks,
        "id": row.id,
        "margin": row.margin,
        "votes": row.votes,
        "tags": row.tags,
        **optional,
    }


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
