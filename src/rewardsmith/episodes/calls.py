"""Reading tool calls out of a policy's text, in each of the formats that chat templates have."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from rewardsmith.core.types import Message

_Call = tuple[Any, Any]
"""A name and arguments, not yet checked."""
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_GEMMA_QUOTE = '<|"|>'


class _Untyped(NamedTuple):
    """A value that was written without quotes. The tool's definition says whether it is text."""

    text: str


class Parsed(NamedTuple):
    text: str
    """Without the calls that could be read."""
    calls: list[dict[str, Any]]
    malformed: list[str]
    """What is wrong with each of the others."""


@dataclass(frozen=True)
class CallFormat:
    start: str
    end: str
    """Both are regular expressions. The end of the turn also ends a call."""
    read: Callable[[str], list[_Call]]
    """From the text between them."""

    def parse(self, text: str, definitions: Sequence[Mapping[str, Any]] = ()) -> Parsed:
        calls, malformed = [], []

        def take(match: re.Match[str]) -> str:
            try:
                calls.extend([_checked(*each, definitions) for each in self.read(match[1].strip())])
            except _UNREADABLE as error:
                malformed.append(f"The tool call is malformed: {error}")
                return match[0]
            return ""

        rest = re.sub(rf"{self.start}(.*?)(?:{self.end}|\Z)", take, text, flags=re.DOTALL)
        return Parsed(rest, calls, malformed)


def tool_call(name: str, /, **arguments: Any) -> Message:
    """A turn that calls one tool."""
    return Message(role="assistant", content="", tool_calls=[_checked(name, arguments, ())])


def format_of(written: str) -> CallFormat | None:
    """The format in which a chat template wrote `EXAMPLE`, if it is a known one."""
    return next((f for f in FORMATS if f.parse(written).calls == EXAMPLE["tool_calls"]), None)


def _checked(name: Any, arguments: Any, definitions: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("it needs a name, and arguments by name")
    tools = {each["function"]["name"]: each["function"] for each in definitions}
    schemas = tools.get(name, {}).get("parameters", {}).get("properties", {})
    typed = {key: _typed(value, schemas.get(key, {})) for key, value in arguments.items()}
    call = {"type": "function", "function": {"name": name, "arguments": typed}}
    # What JSON or UTF-8 can't hold couldn't be stored, or shown to the model again.
    return json.loads(json.dumps(call, ensure_ascii=False, allow_nan=False).encode())


def _typed(value: Any, schema: Mapping[str, Any]) -> Any:
    if not isinstance(value, _Untyped):
        return value
    if schema.get("type") != "string":
        for read in (json.loads, ast.literal_eval):
            with suppress(*_UNREADABLE):
                return read(value.text)
    return value.text


def _json_object(text: str) -> list[_Call]:
    if not isinstance(call := json.loads(text, strict=False), dict):
        raise ValueError("it must be a JSON object")
    arguments = call.get("arguments", call.get("parameters", {}))
    return [(call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments)]


def _named(pattern: str, read: Callable[[str], Any]) -> Callable[[str], list[_Call]]:
    """For a call that starts with its name, which `pattern` captures."""

    def read_call(text: str) -> list[_Call]:
        if not (head := re.match(pattern, text, re.DOTALL)):
            raise ValueError("it names no tool")
        return [(head[1], read(text[head.end() :]))]

    return read_call


def _tags(pattern: str) -> Callable[[str], dict[str, _Untyped]]:
    """For arguments in tags. `pattern` captures a key and its value."""
    return lambda text: {k: _Untyped(v) for k, v in re.findall(pattern, text, re.DOTALL)}


def _python_calls(text: str) -> list[_Call]:
    def value(node: ast.expr) -> Any:
        # Some templates write lists and objects as JSON, with its `true` and `null`.
        with suppress(ValueError):
            return ast.literal_eval(node)
        return json.loads(ast.get_source_segment(text, node) or "")

    found: list[Any] = [getattr(line, "value", None) for line in ast.parse(text).body]
    calls: list[Any] = found[0].elts if found and isinstance(found[0], ast.List) else found
    if not calls or not all(isinstance(call, ast.Call) and not call.args for call in calls):
        raise ValueError("it must be written as name(argument=value)")
    return [(ast.unparse(c.func), {k.arg: value(k.value) for k in c.keywords}) for c in calls]


def _gemma_object(text: str) -> Any:
    """JSON, but with bare keys and a token for a quotation mark."""
    pieces = text.split(_GEMMA_QUOTE)
    pieces[::2] = [re.sub(r"([{,]\s*)([\w-]+):", r'\1"\2":', each) for each in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return json.loads("".join(pieces))


EXAMPLE = tool_call("look_up", city="New York", days=3)
PLAIN = CallFormat("<tool_call>", "</tool_call>", _json_object)
"""Qwen's, and that of any template which has no place for calls."""
FORMATS = [
    PLAIN,
    CallFormat(  # Qwen3.5, Qwen3-Coder, Nemotron
        "<tool_call>",
        "</tool_call>",
        _named(r"<function=([^>\n]+)>", _tags(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>")),
    ),
    CallFormat(  # GLM
        "<tool_call>",
        "</tool_call>",
        _named(r"([^<\s]+)", _tags(r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>")),
    ),
    CallFormat(r'\A\s*(?=\{\s*"name")', r"\Z", _json_object),  # Llama 3
    CallFormat(  # Mistral
        r"\[TOOL_CALLS\]", r"(?=\[TOOL_CALLS\])", _named(r"([^\[]+)\[ARGS\]", json.loads)
    ),
    CallFormat(  # gpt-oss
        r"(?:<\|end\|><\|start\|>assistant)?(?:<\|channel\|>commentary)? ?to=functions\.",
        r"<\|call\|>",
        _named(r"([\w.-]+).*?<\|message\|>", json.loads),
    ),
    CallFormat(r"<\|tool_call>", r"<tool_call\|>", _named(r"call:([^{]+)", _gemma_object)),
    CallFormat(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python_calls),  # LFM2
    CallFormat("<function_calls>", "</function_calls>", _python_calls),  # Olmo
    CallFormat(  # DeepSeek-V4
        r"(?:<[^<>/]*calls>\s*)?<[^<>/]*invoke ",
        r"</[^<>]*invoke>(?:\s*</[^<>]*calls>)?",
        _named(r'name="([^"]+)"', _tags(r'parameter name="([^"]+)"[^>]*>(.*?)</[^<>]*parameter>')),
    ),
]
