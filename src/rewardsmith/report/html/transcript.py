"""A transcript as HTML, whole and escaped, for every page. `transcript.css` styles it."""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup, escape

from rewardsmith.behaviours.results import Excerpt
from rewardsmith.core.formatting import counted, printable
from rewardsmith.core.types import Message, Task, Transcript
from rewardsmith.data.records import BadRow
from rewardsmith.data.tools import calls_of

# A response that was cut off may leave a fence open.
_FENCED = re.compile(r"(^[ \t]*```[^`\n]*\n.*?(?:^[ \t]*```[ \t\r]*$\n?|\Z))", re.M | re.S)
_INLINE_CODE = re.compile(r"(`[^`\n]+`)")
_TAGGED_CALL = re.compile(r"(<tool_call>(?:(?!<tool_call>).)*?</tool_call>\n?)", re.S)
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_WORD = re.compile(r"[^\W\d_]+")
# A browser would drop these, or let them reorder the text around them.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u202a-\u202e\ud800-\udfff]")
_PREVIEW_CHARACTERS, _SHARED_START = 300, 80
_TAB_SIZE = 4


def prompt_html(task: Task) -> Markup:
    return _definitions(task.tools) + Markup().join(map(_turn, task.messages))


def response_html(transcript: Transcript) -> Markup:
    messages = transcript.messages
    is_one_reply = [message["role"] for message in messages] == ["assistant"]
    html = _message(messages[0]) if is_one_reply else Markup().join(map(_turn, messages))
    return html if transcript.finished else html + Markup('<p class="cut-off">Cut off</p>')


def text_html(text: str) -> Markup:
    """Markdown isn't rendered, because a reward may depend on its exact characters."""
    pieces = enumerate(_FENCED.split(text))
    html = Markup().join(_code(piece) if n % 2 else _prose(piece) for n, piece in pieces)
    return Markup('<div class="content">{}</div>').format(html)


def excerpt_html(excerpt: Excerpt) -> Markup:
    """Part of a response, with its spans marked. It may begin in a fence, so it is all prose."""
    lines = Markup()
    for line in _LINE.finditer(excerpt.text):
        html, done = Markup(), line.start()
        for start, end in excerpt.spans:
            if (start := max(start, done)) < (end := min(end, line.end())):
                marked = Markup("<mark>{}</mark>").format(_visible(excerpt.text[start:end]))
                html, done = html + _visible(excerpt.text[done:start]) + marked, end
        html += _visible(excerpt.text[done : line.end()])
        lines += _directed(line[0], html, _is_right_to_left(line[0]))
    return Markup('<div class="content">{}</div>').format(lines)


def previews(tasks: Sequence[Task]) -> list[str]:
    """Each prompt's last turn, without any long instructions that they all start with."""
    texts = [" ".join(x.messages[-1]["content"].split()) if x.messages else "" for x in tasks]
    shared = os.path.commonprefix(texts).rpartition(" ")[0]  # noqa: RUF071 (These aren't paths.)
    if len(shared) >= _SHARED_START and len(set(texts)) > 1:
        texts = ["…" + text.removeprefix(shared) for text in texts]
    return [text[:_PREVIEW_CHARACTERS] for text in texts]


def _turn(message: Message) -> Markup:
    role = " ".join(filter(None, [message["role"], message.get("name")]))
    return Markup('<div class="turn" data-role="{}"><div class="role">{}</div>{}</div>').format(
        message["role"], role, _message(message)
    )


def _message(message: Message) -> Markup:
    reasoning, content = message.get("reasoning_content"), message["content"]
    if message["role"] == "tool":
        return _block(content)
    if message["role"] != "assistant":
        return text_html(content)
    if not reasoning:
        reasoning, content = _split_reasoning(content)
    pieces = enumerate(_TAGGED_CALL.split(content))
    answer = [_tagged_call(piece) if n % 2 else text_html(piece) for n, piece in pieces if piece]
    answer += map(_call, message.get("tool_calls", ()))
    if reasoning:
        answer.insert(0, _reasoning(reasoning, is_open=not answer))
    return Markup().join(answer) or text_html("")


def _split_reasoning(text: str) -> tuple[str, str]:
    """Some templates end the prompt with <think>. Tags in any other order stay in the answer."""
    before, end, after = text.partition("</think>")
    start = before.lstrip()
    if (end or start.startswith("<think>")) and "<think>" not in start.removeprefix("<think>"):
        return before + end, after.removeprefix("\n")
    return "", text


def _reasoning(text: str, *, is_open: bool) -> Markup:
    preview = text.lstrip().removeprefix("<think>").removesuffix("</think>")[:_PREVIEW_CHARACTERS]
    summary = Markup('<summary data-preview="{}">Reasoning, {}</summary>').format(
        preview.strip(), counted(len(text), "character")
    )
    return Markup('<details class="reasoning"{}>{}{}</details>').format(
        " open" * is_open, summary, text_html(text)
    )


def _tagged_call(text: str) -> Markup:
    """Trainers that log decoded text leave calls in their tags."""
    try:
        calls = calls_of(text.removeprefix("<tool_call>").rpartition("</tool_call>")[0], "call")
    except BadRow:
        calls = []
    return Markup().join(map(_call, calls)) or text_html(text)


def _call(call: Mapping[str, Any]) -> Markup:
    function = call.get("function", call)
    return _function(f"Calls {function.get('name')}", function.get("arguments", {}))


def _definitions(tools: Sequence[Mapping[str, Any]]) -> Markup:
    if not tools:
        return Markup()
    functions = [dict(tool.get("function", tool)) for tool in tools]
    names = [str(function.pop("name", "")) for function in functions]
    return Markup('<details class="tools"><summary>Tools: {}</summary>{}</details>').format(
        ", ".join(names), Markup().join(map(_function, names, functions))
    )


def _function(title: str, fields: Any) -> Markup:
    named = fields.items() if isinstance(fields, Mapping) else [("arguments", fields)]
    row = Markup("<dt>{}</dt><dd>{}</dd>")
    rows = Markup().join(row.format(name, _block(value)) for name, value in named)
    return Markup('<div class="call"><div class="role">{}</div><dl>{}</dl></div>').format(
        title, rows
    )


def _block(value: Any) -> Markup:
    if not isinstance(value, str):
        value = json.dumps(value, indent=2, ensure_ascii=False, default=str)
    return Markup('<div class="content">{}</div>').format(_code(value) if value else "")


def _code(text: str) -> Markup:
    lines = (_line(line, _visible(line)) for line in _LINE.findall(text))
    return Markup('<code class="block" dir="ltr">{}</code>').format(Markup().join(lines))


def _prose(text: str) -> Markup:
    return Markup().join(map(_prose_line, _LINE.findall(text)))


def _prose_line(line: str) -> Markup:
    pieces = _INLINE_CODE.split(line)
    code = Markup('<code dir="ltr">{}</code>')
    html = Markup().join(
        code.format(_visible(piece)) if n % 2 else _visible(piece) for n, piece in enumerate(pieces)
    )
    return _directed(line, html, _is_right_to_left(" ".join(pieces[::2])))


def _directed(line: str, html: Markup, is_right_to_left: bool) -> Markup:
    if is_right_to_left:
        return _line(line, html, "rtl")
    return _line(line, html) if line[0] in " \t" else html


def _line(line: str, html: Markup, direction: str = "ltr") -> Markup:
    """A line that wraps to its own indentation."""
    spaced = line.expandtabs(_TAB_SIZE)
    return Markup('<span class="line" dir="{}" style="--indent:{}">{}</span>').format(
        direction, len(spaced) - len(spaced.lstrip(" ")), html
    )


def _is_right_to_left(text: str) -> bool:
    """By most of its words. A browser goes by the first letter, which may be a Latin name's."""
    if text.isascii():
        return False
    words = [unicodedata.bidirectional(word[0]) in ("R", "AL") for word in _WORD.findall(text)]
    return any(words) and 2 * sum(words) >= len(words)


def _visible(text: str) -> Markup:
    return escape(_INVISIBLE.sub(lambda match: printable(match[0]), text))
