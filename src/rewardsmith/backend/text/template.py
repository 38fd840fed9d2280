"""Renders a conversation through a chat template, and checks that none of it is lost.

A template can lose content in two ways. It may not support a feature, such as tool calls: a trial
render with placeholders detects that, and the feature is inlined as text. Or it may cut a text, as
around `</think>`: searching the output for each text detects that, and the text is escaped.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations
from typing import Any, Literal, Self

from rewardsmith.backend.text.inlining import INLINERS
from rewardsmith.backend.text.refusal import Refused
from rewardsmith.backend.text.settings import template_source, used_kwargs, variables_of
from rewardsmith.backend.text.thinking import Thinking
from rewardsmith.core.types import Message

log = logging.getLogger(__name__)

# Lone surrogates can't occur in valid text, so they are safe to use as markers.
_ESCAPE, _PLACEHOLDER = "\ud801", "\ud802"
_KIND_OF_ROLE = {"system": "system messages", "tool": "tool results"}
_EARLIER_REASONING, _NAMES = "the reasoning of earlier turns", "speakers' names"
# System messages aren't listed: a model whose template refuses them wasn't trained on them.
_OFTEN_REFUSED = ("tool definitions", "tool results", "tool calls", "reasoning")

Side = Literal["prompt", "response"]
Item = tuple[Side, str]
"""Where a piece of a conversation is, and its kind, such as "tool calls"."""


@dataclass(frozen=True)
class Conversation:
    prompt: list[Message]
    response: list[Message]
    """With none, the conversation ends in the generation prompt."""
    unfinished: bool = False
    """The response is a prefill, which the model is to continue."""

    @property
    def turns(self) -> list[Message]:
        return [*self.prompt, *self.response]

    def inlined(self, kind: str, *sides: Side) -> "Conversation":
        changes: Any = {side: INLINERS[kind](getattr(self, side)) for side in sides}
        return replace(self, **changes)

    def with_turns(self, turns: list[Any]) -> "Conversation":
        return Conversation(turns[: len(self.prompt)], turns[len(self.prompt) :], self.unfinished)


class ChatTemplate:
    """Renders as `apply_chat_template` does, except where that would lose part of a message."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.kwargs = used_kwargs(tokenizer, kwargs)
        self._logged: set[str] = set()

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> Self:
        """A copy in which these override its variables. Names that it never reads are ignored."""
        template = copy(self)
        template.kwargs = self.kwargs | {k: v for k, v in kwargs.items() if k in self._variables}
        template.thinking = self.thinking
        return template

    @cached_property
    def _variables(self) -> set[str]:
        return variables_of(self.tokenizer)

    @cached_property
    def thinking(self) -> Thinking | None:
        def render(turns: list[Message]) -> str:
            return self._apply(Conversation(turns[:1], turns[1:]))

        if not self.tokenizer.chat_template:
            return None
        try:
            return Thinking.learn(render, template_source(self.tokenizer))
        except Refused:
            return None

    def render(self, conversation: Conversation) -> str:
        if not conversation.unfinished and all(len(turn) == 2 for turn in conversation.turns):
            try:
                text = self._apply(conversation)
                if not _missing_texts(conversation, text, str.strip):
                    return text
            except Refused:
                pass  # It may have refused tool results, which can be inlined.
        return self._render_whole(self._inline_unsupported(conversation))

    def say_once(self, message: str, level: int = logging.WARNING) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.log(level, "%s", message)

    def _inline_unsupported(self, conversation: Conversation) -> Conversation:
        """The conversation, with what the template would drop or refuse inlined."""
        while True:
            conversation, lost = self._first_renderable(conversation)
            for _, kind in lost:
                if kind in (_EARLIER_REASONING, _NAMES):
                    self._warn_left_out(kind)
                elif kind not in INLINERS:
                    raise Refused(f"it leaves out {kind}")
            if not (wanted := [(side, kind) for side, kind in lost if kind in INLINERS]):
                return conversation
            side, kind = wanted[0]
            if (inlined := conversation.inlined(kind, side)) == conversation:
                raise Refused(f"it leaves out {kind}")
            message = f"The chat template leaves out {kind}, so that is written into the text."
            self.say_once(message, logging.INFO)
            conversation = inlined

    def _first_renderable(self, conversation: Conversation) -> tuple[Conversation, list[Item]]:
        """The least-inlined form of the conversation that renders, and what the template drops."""
        refusal = None
        for candidate in _inlined_variants(conversation):
            trial, meanings = _with_placeholders(candidate)
            try:
                text = self._apply(trial)
            except Refused as error:
                refusal = error
            else:
                return candidate, [item for key, item in meanings.items() if key not in text]
        assert refusal
        raise refusal

    def _render_whole(self, conversation: Conversation) -> str:
        turns: list[Any] = [dict(turn) for turn in conversation.turns]
        try:
            text = self._apply(conversation)
        except Refused:
            # The trial passed, so it is the response's text that the template objects to.
            cut = [(index, "content") for index in range(len(conversation.prompt), len(turns))]
        else:
            cut = [
                (index, key)
                for index, key in _missing_texts(conversation, text, _without_spaces)
                if index >= len(conversation.prompt) or not self._cut_by_design(turns[index], text)
            ]
            if not cut:
                return text
        # With a mark after every character, the template finds nothing to cut at.
        marks = 0
        for index, key in cut:
            turns[index][key], count = re.subn(r"\S", rf"\g<0>{_ESCAPE}", turns[index][key])
            marks += count
        text = self._apply(conversation.with_turns(turns))
        if text.count(_ESCAPE) < marks:
            raise Refused("it leaves out part of a message")
        return text.replace(_ESCAPE, "")

    def _cut_by_design(self, turn: Message, text: str) -> bool:
        """A prompt may lose earlier reasoning, or a switch of the template's, like /no_think."""
        if turn["role"] != "assistant":
            source = template_source(self.tokenizer)
            return all(w in text or w in source for w in re.findall(r"\w+", turn["content"]))
        reply = self.thinking and self.thinking.split(turn["content"], opened=True)
        if not reply or reply.reasoning is None or reply.answer not in text:
            return False
        if reply.reasoning not in text:
            self._warn_left_out(_EARLIER_REASONING)
        return True

    def _warn_left_out(self, kind: str) -> None:
        self.say_once(f"The chat template leaves out {kind}, which the model therefore never sees.")

    def _apply(self, conversation: Conversation) -> str:
        turns = conversation.turns
        try:
            return self.tokenizer.apply_chat_template(
                [turn if len(turn) == 2 else _for_template(turn) for turn in turns],
                tools=turns[0].get("tools") or None,
                add_generation_prompt=not conversation.response,
                continue_final_message=conversation.unfinished,
                tokenize=False,
                **self.kwargs,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = str(error).encode(errors="ignore").decode().strip() or type(error).__name__
            raise Refused(cause.splitlines()[0][:200].rstrip(".!")) from error


def _for_template(turn: Message) -> dict[str, Any]:
    """Templates test whether a key is there, so empty ones are removed."""
    given = {k: v for k, v in turn.items() if k == "content" or (v and k != "tools")}
    if reasoning := turn.get("reasoning_content"):
        given["thinking"] = reasoning  # gpt-oss's name for it.
    return given


def _inlined_variants(conversation: Conversation) -> Iterator[Conversation]:
    yield conversation

    def inline(partly: Conversation, kind: str) -> Conversation:
        return partly.inlined(kind, "prompt", "response")

    present = [kind for kind in _OFTEN_REFUSED if inline(conversation, kind) != conversation]
    for count in range(1, len(present) + 1):
        yield from (reduce(inline, kinds, conversation) for kinds in combinations(present, count))


def _with_placeholders(conversation: Conversation) -> tuple[Conversation, dict[str, Item]]:
    """The conversation with each text replaced by a placeholder, and what each one replaced."""
    meanings: dict[str, Item] = {}

    def placeholder(side: Side, kind: str) -> str:
        meanings[text := f"{_PLACEHOLDER}{len(meanings)}{_PLACEHOLDER}"] = side, kind
        return text

    def function(entry: dict[str, Any], side: Side, kind: str) -> dict[str, Any]:
        if "function" in entry:
            return entry | {"function": function(entry["function"], side, kind)}
        entry = entry | {"name": placeholder(side, kind)}
        if arguments := entry.get("arguments"):
            value = placeholder(side, kind)
            entry["arguments"] = arguments | {"_": value} if isinstance(arguments, dict) else value
        return entry

    turns = []
    for index, original in enumerate(conversation.turns):
        side: Side = "prompt" if index < len(conversation.prompt) else "response"
        turn: dict[str, Any] = dict(original)
        for key, kind in (("tools", "tool definitions"), ("tool_calls", "tool calls")):
            if turn.get(key):
                turn[key] = [function(entry, side, kind) for entry in turn[key]]
        if turn["content"].strip():
            kind = _KIND_OF_ROLE.get(turn["role"], f"the {turn['role']}'s text")
            # Some templates write either a turn's calls or its text.
            turn["content"] = placeholder(side, "tool calls" if turn.get("tool_calls") else kind)
        if turn.get("reasoning_content"):
            kind = _EARLIER_REASONING if side == "prompt" else "reasoning"
            turn["reasoning_content"] = placeholder(side, kind)
        if turn.get("name") and turn["role"] != "tool":
            turn["name"] = placeholder(side, _NAMES)
        turns.append(turn)
    return conversation.with_turns(turns), meanings


def _missing_texts(
    conversation: Conversation, text: str, normalise: Callable[[str], str]
) -> list[tuple[int, str]]:
    """The texts that aren't in the output, by turn and key.

    Texts must appear in order, so that a quotation in the prompt isn't mistaken for the response.
    Only a system message may appear anywhere.
    """
    text, start, missing = normalise(text), 0, []
    turn: Any
    for index, turn in enumerate(conversation.turns):
        reasons = "reasoning_content" in turn and index >= len(conversation.prompt)
        for key in ("reasoning_content", "content") if reasons else ("content",):
            sought, in_order = normalise(turn[key]), turn["role"] != "system"
            found = text.find(sought, start * in_order)
            if found < 0:
                missing.append((index, key))
            elif in_order:
                start = found + len(sought)
    return missing


def _without_spaces(text: str) -> str:
    return "".join(text.split())
