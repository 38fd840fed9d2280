"""Prompts, responses and errors, as an audit stores them."""

import json
from typing import Any

from rewardsmith.core.types import Task, Transcript

_QUOTED_END = 1000


def quoted_prompt(task: Task) -> Any:
    """Its messages, unless its text says all of it."""
    return _storable(task.prompt) if task.tools or len(task.messages) > 1 else None


def quoted_responses(*responses: Transcript) -> Any:
    is_text = all(each.is_plain for each in responses)
    return None if is_text else _storable([each.messages for each in responses])


def _storable(value: Any) -> Any:
    """JSON can't hold a lone surrogate."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


def quoted(text: str) -> str:
    """Shorten a long text in the middle, since shortcuts show at the start and the end."""
    if len(text) > 2 * _QUOTED_END:
        text = f"{text[:_QUOTED_END]} […] {text[-_QUOTED_END:]}"
    return _storable(text)
