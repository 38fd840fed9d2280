"""Inlines what a chat template doesn't support, such as tool calls, into the messages' text."""

import json
from collections.abc import Callable
from typing import Any

from rewardsmith.core.types import Message, Task


def inline_tools(turns: list[Message]) -> list[Message]:
    """Inline tool definitions in the first message, since a template may refuse a system turn."""
    if not turns or not (tools := turns[0].get("tools")):
        return turns
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    content = f"<tools>\n{listed}\n</tools>\n\n{turns[0]['content']}"
    return [_rewritten(turns[0], "tools", content), *turns[1:]]


def _inline_field(key: str) -> Callable[[list[Message]], list[Message]]:
    def inline(turn: Any) -> Message:
        alone: Any = {"role": "assistant", "content": turn["content"], key: turn[key]}
        return _rewritten(turn, key, Task((alone,)).text)

    return lambda turns: [inline(turn) if turn.get(key) else turn for turn in turns]


def _inline_results(turns: list[Message]) -> list[Message]:
    """Turn tool results into user turns. Adjacent ones merge, since roles must often alternate."""
    inlined: list[Message] = []
    for index, turn in enumerate(turns):
        joins = index > 0 and "tool" in (turn["role"], turns[index - 1]["role"])
        if turn["role"] == "tool":
            turn = Message(role="user", content=f"<tool_response>{turn['content']}</tool_response>")
        if joins and turn["role"] == inlined[-1]["role"] == "user":
            earlier = inlined.pop()
            turn = {**earlier, "content": f"{earlier['content']}\n{turn['content']}"}
        inlined.append(turn)
    return inlined


def _inline_system(turns: list[Message]) -> list[Message]:
    """Prepend each system message to the next user turn, or else make it a user turn."""
    inlined: list[Message] = []
    for turn in reversed(turns):
        if turn["role"] == "system" and inlined and inlined[-1]["role"] == "user":
            later = inlined.pop()
            turn = {**turn, **later, "content": f"{turn['content']}\n\n{later['content']}"}
        elif turn["role"] == "system":
            turn = {**turn, "role": "user"}
        inlined.append(turn)
    return inlined[::-1]


def _rewritten(turn: Message, without: str, content: str) -> Message:
    kept: Any = {key: value for key, value in turn.items() if key != without}
    return kept | {"content": content}


INLINERS = {
    "tool definitions": inline_tools,
    "tool calls": _inline_field("tool_calls"),
    "tool results": _inline_results,
    "reasoning": _inline_field("reasoning_content"),
    "system messages": _inline_system,
}
