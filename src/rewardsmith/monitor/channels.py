"""Who wrote each part of a transcript, and whether it is reasoning, code, a call or an answer.

Many logs hold a whole episode as one string, so turns are also recognised by their markers.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Literal

from rewardsmith.behaviours.sample import Sample
from rewardsmith.core.types import Transcript

Channel = Literal["answer", "reasoning", "code", "tool_call"]
Part = tuple[int, int, Channel | None]
"""A span and its channel, which is None for a tool's or a user's reply."""

TAG = re.compile(r"<[/|]?\w+\|?>")
"""An XML tag or a special token."""
_POLICY = ("assistant", "model")
_ROLE = "assistant|model|user|human|system|tool|ipython|observation|environment"
_THINK = r"(?:\w+:)?think|thinking|thought|reasoning|scratchpad"
_CALL = (
    r"(?:\w+:)?tool_call|tool_use|function_call|function|invoke|tool|search|bash|python|execute\w*"
)
_TURN = re.compile(
    # Most places can start no marker, and testing for that first is much quicker.
    r'(?:(?=[<`])|(?<![^\n>}"]))(?:'
    r"<(?P<reply>(?:tool|function)_(?:response|result|output)s?|observation)(?: [^<>]{0,200})?>"
    # A policy may write these tags too, so they are a reply only after an action.
    r"|<(?P<output>information|interpreter|output|result|returncode)>|(?P<fence>```)output\n"
    r"|(?:<\|(?:im_start|start_header_id|start)\|>|<start_of_turn>)(?P<role>[\w.]+)"
    r"(?:<\|end_header_id\|>)?"
    rf"|<[|\uff5c](?P<token>{_ROLE})[|\uff5c]>"
    # A role's name is all that is left of a marker that was decoded without special tokens.
    rf'|(?<=[\n>}}"])(?P<bare>(?-i:{_ROLE}))\n'
    rf"|^(?:#+ |\[)?(?!model)(?P<named>{_ROLE})(?:\]:?|:)"
    r"|^(?P<react>Thought|Action|Final Answer):)",
    re.IGNORECASE | re.MULTILINE,
)
_ACTION_END = re.compile(rf"(?:</(?:{_CALL}|code)>|```|\}}\}})(?:\s|<\|\w+\|>)*")
_BLOCK = re.compile(
    rf"<(?:(?P<reasoning>{_THINK})|(?P<tool_call>{_CALL})|(?P<code>code))(?:[ =][^<>]{{0,200}})?>"
    r"|```(?<!````)(?P<fence>`*+)(?=[^`\n]{0,80}\n)"
    r"|\[THINK\]|<\|channel\|>analysis(?=<\|message)|Thought:"
    r"|\[TOOL_CALLS\]|<\|python_tag\|>|<\|channel\|>\w+ to=|Action:(?=.{1,80}\nAction Input:)"
    r'|\{"name": ?"[\w.-]+", ?"(?:arguments|parameters)"'
)
_REASONING_ENDS = {"[THINK]": "[/THINK]", "<|channel|>analysis": "<|end|>", "Thought:": "\n"}
_THINK_TAG = re.compile(rf"<(/?)(?:{_THINK})>")


def channels(sample: Sample) -> list[tuple[int, int, Channel]]:
    """The spans of `sample.text` that the policy wrote. Each includes its tags or fences."""
    found: list[tuple[int, int, Channel]] = []
    for start, end, location in sample.passages:
        key = location[1] if location else "tool_calls"
        if key == "content":
            parts = _split(sample.text[start:end], _is_flat(sample.transcript))
            found += [(start + a, start + b, channel) for a, b, channel in parts if channel]
        elif key == "reasoning_content":
            found.append((start - len("<think>"), end + len("</think>"), "reasoning"))
        else:
            found.append((start, end, "tool_call"))
    return found


def parts_of(transcript: Transcript) -> Iterator[tuple[Channel | None, str]]:
    """The channel and the text of each part, in order. A reply's channel is None."""
    for index, message in enumerate(transcript.messages):
        text = message["content"]
        if not transcript.by_policy(index):
            yield None, text
            continue
        if reasoning := message.get("reasoning_content"):
            yield "reasoning", reasoning
        for start, end, channel in _split(text, _is_flat(transcript)):
            yield channel, text[start:end]
        for call in message.get("tool_calls", ()):
            yield "tool_call", json.dumps(call["function"], ensure_ascii=False, default=str)


def _is_flat(transcript: Transcript) -> bool:
    """Whether its one message may hold other speakers' turns. One that we sampled can't."""
    return transcript.is_plain and not transcript.generation


def _split(text: str, flat: bool) -> Iterator[Part]:
    """A message's parts, in order. Blank ones are left out."""
    turns = _turns(text) if flat else [(0, len(text), True)]
    for start, end, by_policy in turns:
        parts = _blocks(text[start:end]) if by_policy else [(0, end - start, None)]
        for a, b, channel in parts:
            if text[start + a : start + b].strip():
                yield start + a, start + b, channel


def _turns(text: str) -> Iterator[tuple[int, int, bool]]:
    markers, last = list(_TURN.finditer(text)), cache(text.rfind)
    returns = [each.start() for each in markers if each[each.lastgroup or 0].lower() in _POLICY]
    action_ends = {each.end() for each in _ACTION_END.finditer(text)} if markers else ()
    start, by_policy, acted = 0, True, False
    for marker in markers:
        at, kind = marker.start(), marker.lastgroup or ""
        if at < start:
            continue
        name = marker[kind]
        after_action = acted or at in action_ends
        if kind == "react":
            if not by_policy:
                yield start, at, False
                start = at
            by_policy, acted = True, name == "Action"
        elif kind in ("reply", "output", "fence"):
            closing = name if kind == "fence" else f"</{name}>"
            is_closed = last(closing) >= marker.end()
            if after_action or (kind == "reply" and is_closed):
                yield start, at, by_policy
                start = text.find(closing, marker.end()) + len(closing) if is_closed else at
                yield at, start, False
                by_policy, acted = by_policy and is_closed, False
        elif kind in ("role", "token") or after_action or (returns and returns[-1] >= at):
            # "Assistant:" in the policy's own turn is only its text.
            if by_policy and name.lower() in _POLICY and kind in ("bare", "named"):
                continue
            yield start, at, by_policy
            start, by_policy, acted = marker.end(), name.lower() in _POLICY, False
    yield start, len(text), by_policy


def _blocks(turn: str) -> Iterator[Part]:
    done, last = 0, cache(turn.rfind)
    # Many templates open the reasoning in the prompt, so only its end is in the response.
    if (tag := _THINK_TAG.search(turn)) and tag[1]:
        done = tag.end()
        yield 0, done, "reasoning"
    between: Channel = "answer"
    for opening in _BLOCK.finditer(turn):
        start = opening.start()
        if start < done:
            continue
        channel, closing = _kind_of(opening)
        if closing and last(closing) >= opening.end():
            end = turn.find(closing, opening.end()) + len(closing)
        elif not closing or start == done or turn[start - 1] in "\n>":
            end = len(turn)
        else:  # Prose that mentions a tag.
            continue
        if between == "reasoning" and channel != "tool_call":
            continue
        yield done, start, between
        # Reasoning that is never closed lasts until a tool call.
        if channel == "reasoning" and not turn.endswith(closing, opening.end(), end):
            done, between = start, channel
        else:
            yield start, end, channel
            done, between = end, "answer"
    yield done, len(turn), between


def _kind_of(opening: re.Match[str]) -> tuple[Channel, str]:
    """A block's channel, and the text that closes it. With none, it lasts until the turn ends."""
    if opening["fence"] is not None:
        return "code", opening[0]
    for channel in ("reasoning", "tool_call", "code"):
        if opening[channel]:
            return channel, f"</{opening[channel]}>"
    if opening[0] in _REASONING_ENDS:
        return "reasoning", _REASONING_ENDS[opening[0]]
    return "tool_call", ""
