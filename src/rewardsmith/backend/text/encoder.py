"""The one place where a task or a transcript becomes ids."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Self

from rewardsmith.backend.text.inlining import inline_tools
from rewardsmith.backend.text.markup import (
    FAMILIES,
    Markup,
    Template,
    special_pattern,
    without_closing,
)
from rewardsmith.backend.text.settings import pin_template
from rewardsmith.backend.text.template import ChatTemplate, Conversation
from rewardsmith.backend.text.tokenizer import (
    context_length,
    ensure_chat_template,
    load_config,
    load_tokenizer,
)
from rewardsmith.core.types import Message, Task, Transcript, as_messages
from rewardsmith.errors import InputError

DEFAULT_MAX_LENGTH = 1024
# A lone surrogate can't occur in valid text, so it is safe to use as a marker.
_MARK = "\ud800"
# A call changes the tokenizer's settings, and vLLM's episodes each encode on their own thread.
_TOKENIZING = threading.Lock()


@dataclass(frozen=True, slots=True)
class Encoded:
    """A model's input."""

    ids: Sequence[int]
    segments: list[int] | None = None
    """Token type ids, for a classifier that reads its input as a pair of texts."""

    def __len__(self) -> int:
        return len(self.ids)


class Encoder:
    """Encodes through the tokenizer's chat template, keeping users' text as text.

    The ids equal those of `apply_chat_template`, except that a special token typed inside a
    message is encoded as ordinary tokens, and that what the template would lose is kept.
    A conversation that it can't render raises `Refused`. Nothing is ever truncated: callers
    compare a length with `max_length`, and drop what doesn't fit.
    """

    def __init__(
        self, tokenizer: Any, max_length: int, template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.template = ChatTemplate(tokenizer, template_kwargs or {})
        self._special = special_pattern(tokenizer)

    @classmethod
    def for_scoring(
        cls, tokenizer: Any, max_length: int, template_kwargs: Mapping[str, Any] | None = None
    ) -> Self:
        """The date and the template's variables are fixed in `tokenizer`, and saved with it."""
        pin_template(tokenizer, template_kwargs or {})
        return cls(tokenizer, max_length)

    @classmethod
    def for_training(
        cls,
        model: str,
        max_length: int | None = None,
        trust_remote_code: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """The encoder that a reward model trained from `model` has."""
        config = load_config(model, trust_remote_code)
        tokenizer = load_tokenizer(model, trust_remote_code)
        ensure_chat_template(tokenizer)
        context = context_length(config, tokenizer)
        if max_length and max_length > context:
            raise InputError(
                f"--max-length is {max_length}, but '{model}' reads at most {context} tokens. "
                "Lower it, or choose another model."
            )
        limit = max_length or min(context, DEFAULT_MAX_LENGTH)
        return cls.for_scoring(tokenizer, limit, template_kwargs)

    def for_task(self, task: Task) -> Self:
        """The encoder whose `render` has the task's own template variables."""
        if not task.template_kwargs:
            return self
        encoder = copy(self)
        encoder.template = self.template.with_kwargs(self.escaped(task.template_kwargs))
        encoder._markups = self._markups
        return encoder

    def encode(self, transcript: Transcript) -> Encoded:
        """The whole conversation, as a reward model reads it."""
        task = transcript.task
        if transcript.is_plain and self.is_templated(task):
            text = without_closing(transcript.text, task.text, self.tokenizer.eos_token)
            transcript = transcript.with_content(0, text)
        turns, prefill = self.turns_of(task)
        response = continued(prefill, transcript.messages)
        if self.tokenizer.chat_template:
            return Encoded(self.ids_of(self.for_task(task).render(Conversation(turns, response))))
        # As a batch, because otherwise an empty second text is treated as absent.
        texts = [Task.of(inline_tools(turns)).text], [Transcript.of(task, response).text]
        pair = self.tokenizer(*texts, split_special_tokens=True, verbose=False)
        return Encoded(pair["input_ids"][0], pair.get("token_type_ids", [None])[0])

    def encode_prompt(self, task: Task, continuation: str = "") -> list[int]:
        """The ids that a policy generates from. With no chat template, it continues the text."""
        ids = self.ids_of(self.prompt_markup(task) + continuation)
        is_plain = not self.tokenizer.chat_template and not self.is_own_markup(task)
        return self._start_ids + ids if is_plain else ids

    def prompt_markup(self, task: Task) -> str:
        """The text that a policy generates from, in the form that `ids_of` takes."""
        return self.for_task(task)._prompt_markup(task)

    def _prompt_markup(self, task: Task) -> str:
        if self.is_own_markup(task):
            start = self.tokenizer.bos_token
            needs_start = start and self._sample_prompt.startswith(start)
            return start + task.text.removeprefix(start) if needs_start else task.text
        if not self.tokenizer.chat_template:
            return self.escaped(task.text)
        turns, prefill = self.turns_of(task)
        if not prefill:
            return self.render(Conversation(turns, []))
        thinking, prefix = self.template.thinking, prefill["content"]
        if thinking and prefix.startswith(thinking.start) and thinking.end not in prefix:
            # As a message, unfinished reasoning would be rendered as the start of the answer.
            text = self.render(Conversation(turns, []))
            prefix = self.escaped(prefix.removeprefix(thinking.start))
            before, start, after = text.rpartition(thinking.start)
            if start and not after.strip():
                return before + start + after + prefix.lstrip()
            return text + thinking.start + prefix
        return self.render(Conversation(turns, [prefill], unfinished=True))

    def with_system(self, task: Task, system: str | None) -> Task:
        """The task with a system message, unless it has one of its own."""
        if not system:
            return task
        turns, prefill = self.turns_of(task)
        messages = Task.of([*turns, prefill] if prefill else turns).messages
        if messages[0]["role"] == "system":
            return task
        first = Message(role="system", content=system)
        return replace(task, messages=(first, *messages), is_text=False)

    def turns_of(self, task: Task) -> tuple[list[Message], Message | None]:
        """A task's finished turns, with any template's markup taken off, and its prefill."""
        turns = self._parse_markup(task) or as_messages(task.prompt)
        last = turns[-1]
        if last["role"] != "assistant" or last.get("tool_calls"):
            return turns, None
        is_empty = not (last["content"] or last.get("reasoning_content"))
        return turns[:-1], None if is_empty and len(turns) > 1 else last

    def is_templated(self, task: Task) -> bool:
        """Whether the prompt has been through a chat template, this model's or another."""
        return bool(self._parse_markup(task))

    def _parse_markup(self, task: Task) -> list[Message] | None:
        """The turns of a prompt that has been through a chat template. None for any other."""
        readings = (markup.prompt(task.text) for markup in self._markups) if task.is_text else ()
        return next(filter(None, readings), None)

    def is_own_markup(self, task: Task) -> bool:
        """Whether the prompt is in this model's own markup, including the generation prompt."""
        turns = self._parse_markup(task)
        if not turns or turns[-1]["role"] != "assistant" or self.template.kwargs:
            return False
        if not self.tokenizer.chat_template:
            return bool(self._special.search(task.text))
        header = self._sample_prompt.partition(_MARK)[2]
        if thinking := self.template.thinking:
            header = header.partition(thinking.start)[0].partition(thinking.end)[0]
        return header in task.text

    @cached_property
    def _markups(self) -> list[Markup]:
        # Plain words such as "User:" don't show that a text has been through a template.
        own = Template.learn(self.tokenizer)
        if own and ("<" in own.closing or self._special.search(own.closing)):
            return [own, *FAMILIES]
        return [*FAMILIES]

    @cached_property
    def _sample_prompt(self) -> str:
        """A rendered prompt, in which `_MARK` replaces the user's message."""
        if not self.tokenizer.chat_template:
            return ""
        return self.template.render(Conversation(as_messages(_MARK), []))

    @cached_property
    def _start_ids(self) -> list[int]:
        """What the tokenizer adds before a text. What it adds after one would end a prompt."""
        sample = self.tokenizer("a", return_special_tokens_mask=True)
        return sample["input_ids"][: sum(takewhile(bool, sample["special_tokens_mask"]))]

    def render(self, conversation: Conversation) -> str:
        """The template's text, with the special tokens in the messages escaped."""
        turns = [
            # Most turns are only a role and text with no special token, and need no copy.
            self.escaped(turn) if len(turn) > 2 or self._special.search(turn["content"]) else turn
            for turn in conversation.turns
        ]
        return self.template.render(conversation.with_turns(turns))

    def escaped(self, value: Any) -> Any:
        """The value with `_MARK` inserted in each special token, in strings at any depth."""
        if isinstance(value, str):
            return self._special.sub(lambda token: token[0][0] + _MARK + token[0][1:], value)
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escaped(item) for item in value]
        return value

    def ids_of(self, text: str) -> list[int]:
        """A special token is encoded as that token, unless it is escaped."""
        if _MARK not in text:
            return self._tokenize(text, split_special_tokens=False)
        ids: list[int] = []
        for index, piece in enumerate(self._special.split(text)):
            if index % 2:
                ids.append(self.tokenizer.convert_tokens_to_ids(piece))
            else:
                ids += self._tokenize(piece.replace(_MARK, ""))
        return ids

    def _tokenize(self, text: str, split_special_tokens: bool = True) -> list[int]:
        settings = {"add_special_tokens": False, "split_special_tokens": split_special_tokens}
        with _TOKENIZING:
            return self.tokenizer(text, verbose=False, **settings)["input_ids"]


def continued(prefill: Message | None, response: Sequence[Message]) -> list[Message]:
    """The response's turns, with the prefill joined to the first."""
    if not prefill:
        return list(response)
    first, *rest = response
    if first["role"] != "assistant":
        return [prefill, *response]
    joined: Message = {**prefill, **first, "content": prefill["content"] + first["content"]}
    if reasoning := prefill.get("reasoning_content", "") + first.get("reasoning_content", ""):
        joined["reasoning_content"] = reasoning
    return [joined, *rest]


def shared_prefix_length(sequences: Sequence[Sequence[Hashable]]) -> int:
    """How many ids all the sequences start with. Found on ids, since text may merge at the join."""
    for index, column in enumerate(zip(*sequences, strict=False)):
        if len(set(column)) > 1:
            return index
    return min(map(len, sequences))
