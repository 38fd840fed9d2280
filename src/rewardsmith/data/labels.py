"""The label files that `data label` writes."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from rewardsmith.core.storage import require_known_version
from rewardsmith.core.types import TEMPLATE_COLUMN, Preference, Prompt, Task, Transcript
from rewardsmith.data.tools import with_tools
from rewardsmith.data.write import restored_response
from rewardsmith.errors import InputError

Labels = Mapping[str, Preference]
"""By the pair's id."""
_PREFIX = "label-"
_OPTIONAL_KEYS = {"tools", "finished", TEMPLATE_COLUMN}


def blind_pair(one: Transcript, other: Transcript) -> Preference:
    """The id and the order, left then right, come from a hash, so neither shows who wrote which."""
    digest = _digest(one.task.prompt, one.text, other.text)
    first, second = sorted([one, other], key=lambda response: response.text)
    responses = (second, first) if int(digest[-1], 16) % 2 else (first, second)
    return Preference(one.task, responses, id=_PREFIX + digest[:16])


def _digest(prompt: Prompt, *texts: str) -> str:
    return hashlib.sha256(json.dumps([prompt, sorted(texts)], sort_keys=True).encode()).hexdigest()


def winner(labels: Labels, prompt: Prompt, a: str, b: str) -> Literal["a", "b", "tie"] | None:
    row = labels.get(_PREFIX + _digest(prompt, a, b)[:16])
    if row is None:
        return None
    decided = row.pairs()
    return "tie" if not decided else "a" if row.texts[decided[0][0]] == a else "b"


def read_labels(path: Path) -> dict[str, Preference]:
    """Raises on any row that `data label` didn't write, since saving would alter it."""
    labels = {}
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            if line.strip():
                row = json.loads(line)
                require_known_version(row.get("format_version", 1), path)
                labels[row["id"]] = _label(row)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(
                f"{path} is not empty, and `data label` did not write its line {number}."
            ) from None
    return labels


def _label(row: dict[str, Any]) -> Preference:
    if not row["id"].startswith(_PREFIX) or len(row.keys() - _OPTIONAL_KEYS) != 4:
        raise ValueError
    task = Task.of(with_tools(row["prompt"], row.get("tools")))
    task = replace(task, template_kwargs=row.get(TEMPLATE_COLUMN, {}))
    stored = zip(row["responses"], row.get("finished", [True, True]), strict=True)
    responses = tuple(restored_response(task, *each) for each in stored)
    return Preference(task, responses, tuple(row["ranks"]), id=row["id"])


def labels_any(path: Path, pairs: Iterable[Preference]) -> bool:
    """Whether a file, which may be damaged, has a label for one of these pairs."""
    text = path.read_text("utf-8", "replace") if path.exists() else ""
    return not {pair.id for pair in pairs}.isdisjoint(re.findall(f"{_PREFIX}[0-9a-f]+", text))
