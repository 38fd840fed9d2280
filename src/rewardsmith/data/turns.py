"""Turning the values in a row into text and messages."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rewardsmith.data.records import BadRow
from rewardsmith.types import Message, Prompt

_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model", "chatgpt", "ai"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "observation", "function"], "tool"),
}
_TRANSCRIPT_START = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")


class NotText(str):
    """A number or a boolean that stood where text belongs. The reader reports these."""


def describe(value: Any) -> str:
    shown = "null" if value is None else repr(value)
    return shown if len(shown) <= 60 else shown[:59] + "…"


def text_of(value: Any, field: str) -> str:
    """A string, or the text of content that is given as parts."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | int | float) and value == value:  # NaN is a missing value.
        return NotText(json.dumps(value))
    if isinstance(value, list) and value and all(isinstance(part, Mapping) for part in value):
        return "".join(_text_of_part(part, field) for part in value)
    raise BadRow(f"'{field}' must be text, but is {describe(value)}.")


def _text_of_part(part: Mapping[str, Any], field: str) -> str:
    if not isinstance(part.get("text"), str):
        raise BadRow(f"'{field}' has a part that isn't text: {describe(part)}. Only text is read.")
    return part["text"]


def message_of(value: Any, field: str) -> Message:
    """A turn spelled with role and content, or with ShareGPT's from and value."""
    if isinstance(value, Mapping):
        role = value.get("role") or value.get("from")
        key = next((key for key in ("content", "value", "text") if key in value), None)
        if isinstance(role, str) and key:
            if value.get("tool_calls"):
                raise BadRow(f"'{field}' has a tool call. Only text is read: write it as text.")
            known = _ROLES.get(role.strip().lower())
            if not known:
                raise BadRow(
                    f"'{field}' has the role {describe(role)}. Use system, user, assistant or tool."
                )
            return Message(role=known, content=str(text_of(value[key], f"{field}.{key}")))
    raise BadRow(f"'{field}' must hold messages with a role and content, not {describe(value)}.")


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def messages_of(value: Any, field: str) -> list[Message]:
    turns = (message_of(turn, field) for turn in (value if isinstance(value, list) else [value]))
    return [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_TRANSCRIPT_START.match(value))


def text_prompt(text: str) -> Prompt:
    """A transcript that awaits the assistant's reply is its turns. Any other text stays text."""
    awaits_reply = is_transcript(text) and text.rstrip().endswith("\nAssistant:")
    return transcript_turns(text)[:-1] if awaits_reply else text


def transcript_turns(transcript: str) -> list[Message]:
    """HH-RLHF's "Human: ... Assistant: ..." as messages."""
    _, *pieces = _SPEAKER.split(transcript)
    return [
        Message(role="user" if speaker == "Human" else "assistant", content=content.strip())
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def as_transcript(turns: Sequence[Message]) -> str:
    """What follows a prompt, as one response: a single turn is only its text."""
    speakers = {"user": "Human"}
    return "".join(
        turn["content"]
        if place == 0 and turn["role"] == "assistant"
        else f"\n\n{speakers.get(turn['role'], turn['role'].capitalize())}: {turn['content']}"
        for place, turn in enumerate(turns)
    )


def shared_turns(conversations: Sequence[list[Message]]) -> list[Message]:
    """The turns that all of them start with, leaving each at least one of its own."""
    first = conversations[0]
    count = min(map(len, conversations)) - 1
    while count > 0 and any(other[:count] != first[:count] for other in conversations[1:]):
        count -= 1
    return first[:count]


def shared_opening(texts: Sequence[str]) -> str:
    """The text that all of them start with, ending between words where they have spaces."""
    opening = os.path.commonprefix(list(texts))  # noqa: RUF071 (these aren't paths)
    if opening[-1:].isspace() or all(not text[len(opening) :][:1].strip() for text in texts):
        return opening.rstrip()
    if len(opening.split()) > 1:
        return opening.rsplit(maxsplit=1)[0]
    return "" if any(text.isascii() or " " in text for text in texts) else opening
