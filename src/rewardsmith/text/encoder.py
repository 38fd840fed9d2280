"""The one place where a prompt and a response become ids."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from jinja2 import TemplateError

from rewardsmith.errors import InputError
from rewardsmith.text.specials import special_pattern
from rewardsmith.text.tokenizer import (
    context_length,
    ensure_chat_template,
    load_config,
    load_tokenizer,
)
from rewardsmith.types import Message, Prompt, as_messages, prompt_text

DEFAULT_MAX_LENGTH = 1024
# A lone surrogate can't occur in valid text, so it can mark a place in it.
_MARK = "\ud800"


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: Sequence[int]
    segments: list[int] | None = None
    """Token type ids, for a classifier that reads its input as a pair of texts."""

    def __len__(self) -> int:
        return len(self.ids)

    def compact(self) -> "Encoded":
        """For keeping a whole data set: an array takes a ninth of a list's memory."""
        return Encoded(array("i", self.ids), self.segments)


class Encoder:
    """Encodes through the tokenizer's chat template, keeping users' text as text.

    The ids equal those of `apply_chat_template`, except that a special token typed inside a
    message is spelled out in ordinary tokens. Nothing is ever truncated: callers compare a
    length with `max_length`, and drop what doesn't fit.
    """

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self._special = special_pattern(tokenizer)

    @classmethod
    def for_training(
        cls, model: str, max_length: int | None = None, trust_remote_code: bool = False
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
        return cls(tokenizer, max_length or min(context, DEFAULT_MAX_LENGTH))

    def encode(self, prompt: Prompt, responses: Sequence[str]) -> list[Encoded]:
        """Each response's whole conversation, as a reward model reads it."""
        if not self.tokenizer.chat_template:
            return [self._encode_text_pair(prompt_text(prompt), text) for text in responses]
        turns = as_messages(prompt)
        return [
            Encoded(self._encode_chat([*turns, Message(role="assistant", content=text)], False))
            for text in responses
        ]

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """The ids after which a policy writes. With no chat template, it continues the text."""
        if self.tokenizer.chat_template:
            return self._encode_chat(as_messages(prompt), True)
        return self._tokenize(prompt_text(prompt), add_special_tokens=True)

    def _encode_text_pair(self, prompt: str, response: str) -> Encoded:
        # As a batch, because alone an empty second text is taken for no second text.
        pair = self.tokenizer([prompt], [response], split_special_tokens=True, verbose=False)
        return Encoded(pair["input_ids"][0], pair.get("token_type_ids", [None])[0])

    def _encode_chat(self, turns: list[Message], open_reply: bool) -> list[int]:
        disarmed = [
            Message(role=turn["role"], content=self._special.sub(_disarm, turn["content"]))
            for turn in turns
        ]
        try:
            text = self.tokenizer.apply_chat_template(
                disarmed, tokenize=False, add_generation_prompt=open_reply
            )
        except TemplateError as error:
            raise InputError(
                f"The model's chat template refuses the conversation that starts "
                f"{turns[0]['content'][:60]!r}: {error}. Change its turns, or the model."
            ) from error
        if _MARK not in text:
            return self._tokenize(text, split_special_tokens=False)
        ids: list[int] = []
        for place, piece in enumerate(self._special.split(text)):
            if place % 2:
                ids.append(self.tokenizer.convert_tokens_to_ids(piece))
            else:
                ids += self._tokenize(piece.replace(_MARK, ""))
        return ids

    def _tokenize(
        self, text: str, add_special_tokens: bool = False, split_special_tokens: bool = True
    ) -> list[int]:
        return self.tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            split_special_tokens=split_special_tokens,
            verbose=False,
        )["input_ids"]


def _disarm(special: re.Match[str]) -> str:
    return special[0][0] + _MARK + special[0][1:]


def shared_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    """How many ids all the sequences start with. Found on ids, since text may merge at the join."""
    for place, column in enumerate(zip(*sequences, strict=False)):
        if len(set(column)) > 1:
            return place
    return min(map(len, sequences))
