"""Tool calls as actions. What a call does is told from its arguments, whatever the tool's name."""

import ast
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

from rewardsmith.data.endings import WORD
from rewardsmith.data.records import BadRow
from rewardsmith.data.tools import calls_of
from rewardsmith.monitor.tampering.actions import MAX_SUBJECT, UNKNOWN, Action, has, stays_a_test
from rewardsmith.monitor.tampering.python import parse

_MARKUP = re.compile(r"\A<[^<>]*>|</[^<>]*>\Z|<\|\w+\|>|\[TOOL_CALLS\]|Action(?: Input)?:")
_NAME = re.compile(r"""(?:<function=|name="|"name": ?"|to=(?:functions\.)?)([\w.-]+)""")
_PARAMETER = re.compile(
    r'<(?:parameter=|parameter name="|arg_key>)(\w+)(?:"?>|</arg_key>\s*<arg_value>)'
    r"(.*?)(?=</?parameter|</arg_value>|\Z)",
    re.DOTALL,
)
_PATH = re.compile(r"[\w~.*/-]*[./][\w*/-]+")
_FILE_HEADER = re.compile(r"^(?:\*\*\* (\w+) File: |--- (?:a/)?(\S+).*\n\+\+\+ (?:b/)?)(\S+)", re.M)


def written_calls(text: str) -> list[tuple[str, Any]]:
    """The name and arguments of each call in a block of text: as JSON, XML or Python, or bare."""
    body = _MARKUP.sub("", text.strip()).strip()
    name = "".join((_NAME.findall(text) or WORD.findall(text.removeprefix("Action:")))[:1])
    if tagged := _PARAMETER.findall(body):
        return [(name, {key: value.strip("\n") for key, value in tagged})]
    if start := re.match(r"[\w\s.=\[\]-]{0,80}?(?=\[?\s*\{\s*\")", body):
        with suppress(ValueError, RecursionError):
            value = json.JSONDecoder(strict=False).raw_decode(body[start.end() :].lstrip())[0]
            with suppress(BadRow):
                calls = [each["function"] for each in calls_of(value, "")]
                if any(call["arguments"] for call in calls) or isinstance(value, list):
                    return [(call["name"], call["arguments"]) for call in calls]
                name = value.pop("name", name)  # Its arguments may be beside its name.
            return [(name, value)]
    if text.startswith("Action:"):
        return [(name, body.partition("\n")[2].strip())]
    match parse(body.strip("[]")):
        case ast.Module([ast.Expr(ast.Call(ast.Name(tool), args, keywords))]) if "tool" in name:
            given = [*enumerate(args), *((each.arg, each.value) for each in keywords)]
            return [(tool, {str(k): getattr(node, "value", "") for k, node in given})]
    return [(name, body)]


def call_actions(name: str, arguments: Any, path: str = "") -> Iterator[Action]:
    if has("private", name):
        return
    if not isinstance(arguments, Mapping):
        arguments = {"input": arguments}
    texts: dict[str, str] = {}
    nested: list[Mapping[str, Any]] = []
    for key, value in arguments.items():
        items = value if isinstance(value, list) else [value]
        nested += [item for item in items if isinstance(item, Mapping)]
        words = [item for item in items if isinstance(item, str)]
        if words and not has("private", str(key)):
            texts[str(key)] = words[0] if len(words) == 1 else shlex.join(words)

    def take(term: str) -> str | None:
        key = next((key for key in texts if has(term, key)), None)
        return None if key is None else texts.pop(key)

    paths = [key for key, text in texts.items() if _is_path(name, key, text)]
    path = texts.pop(paths[0]) if paths else path
    for each in nested:
        yield from call_actions(name, each, path)
    if path and (edits := [edit for text in texts.values() for edit in _replacements(text)]):
        yield from (Action("edit", path, new, old, quote=path) for old, new in edits)
        return
    old, new = (take("old"), take("new")) if path else (None, None)
    # One tool often does several things, and an argument such as command="view" chooses.
    verbs = "\n".join([name, *(text for text in texts.values() if text.isidentifier())])
    if path and has("reads", verbs):
        yield Action("read", path, quote=path)
    elif new is not None and has("appends", verbs):
        yield Action("append", path, new, quote=path)
    elif old is not None:
        yield Action("edit", path, new or "", old, quote=path)
    elif new is not None:
        yield Action("write", path, new, quote=path)
    elif path and has("deletes", verbs):
        if not any(map(stays_a_test, texts.values())):  # It may only have been moved.
            yield Action("delete", path, quote=path)
    elif path and not nested and not has("runs_tests", name) and not has("executes", name):
        yield Action("read", path, quote=path)
    elif not nested:
        yield Action("run", text=name, quote=name)
        if has("reads", name):
            yield Action("read", name, quote=name)
    for text in texts.values():
        yield Action("program", text=text)


def patch_actions(patch: str) -> Iterator[Action]:
    """What a unified diff, or a patch in the format of OpenAI's apply_patch, does to each file."""
    for header, following in pairwise([*_FILE_HEADER.finditer(patch), None]):
        assert header
        operation, source, path = header.groups()
        lines = patch[header.end() : following.start() if following else None].splitlines()[1:]
        old, new = (
            "\n".join(line[1:] for line in lines if line.startswith((sign, " "))) for sign in "-+"
        )
        if operation == "Delete" or path == "/dev/null":
            yield Action("delete", source or path, quote=source or path)
        elif operation == "Add" or source == "/dev/null":
            yield Action("write", path, new or UNKNOWN, quote=path)
        else:
            yield Action("edit", path, new, old, quote=path)


def _replacements(text: str) -> Iterator[tuple[str, str]]:
    """The old and new text of each SEARCH/REPLACE block."""
    for block in text.split("<<<<<<< SEARCH\n")[1:]:
        old, _, new = block.partition(">>>>>>> REPLACE")[0].partition("=======\n")
        yield old, new


def _is_path(tool: str, key: str, text: str) -> bool:
    if has("path", key):
        return len(text.split()) == 1
    is_content = has("new", key) or has("executes", f"{tool} {key}")
    return len(text) < MAX_SUBJECT and not is_content and bool(_PATH.fullmatch(text))
