"""Takes a policy's chat template off its text, to give back the turns and the response."""

import re
from dataclasses import dataclass
from typing import Any, Protocol, Self

from jinja2 import TemplateError

from rewardsmith.errors import InputError
from rewardsmith.serve.protocol import as_prompt
from rewardsmith.text.specials import special_pattern
from rewardsmith.types import Message, Prompt


class Markup(Protocol):
    def turns(self, text: str) -> list[Message] | None:
        """The turns, ending in the assistant's, which may be empty. None for other markup."""


@dataclass(frozen=True)
class Family:
    """Templates known by the marker that opens a turn, which captures the role."""

    opener: str

    def turns(self, text: str) -> list[Message] | None:
        before, *pieces = re.split(self.opener, text)
        turns = [
            Message(role=_ROLES.get(role, role.lower()), content=_without_specials(content))
            for role, content in zip(pieces[::2], pieces[1::2], strict=True)
        ]
        if len(turns) < 2 or turns[-1]["role"] != "assistant":
            return None
        if system := _without_specials(before):
            turns.insert(0, Message(role="system", content=system))
        if turns[0]["role"] == "system":
            turns[0]["content"] = _TEMPLATES_OWN_WORDS.sub("", turns[0]["content"])
        return [turn for turn in turns if turn["role"] != "system" or turn["content"]]


_ROLE = "(system|user|assistant|tool)"
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_ROLES = {"model": "assistant", "INST": "user", "/INST": "assistant"}
FAMILIES = [
    Family(rf"<\|im_start\|>{_ROLE}(?:\n|<\|im_sep\|>)"),  # ChatML: Qwen, SmolLM, Phi-4
    Family(rf"<\|start_header_id\|>{_ROLE}<\|end_header_id\|>"),  # Llama 3
    Family(r"<start_of_turn>(user|model)\n"),  # Gemma
    Family(rf"<\|{_ROLE}\|>"),  # Zephyr, Phi-3, Tulu
    Family(rf"<{_BAR}(User|Assistant){_BAR}>"),  # DeepSeek
    Family(r"\[(/?INST)\]"),  # Mistral, Llama 2
]
# What popular templates put in the system turn unasked.
_TEMPLATES_OWN_WORDS = re.compile(
    r"\AYou are a helpful AI assistant named SmolLM, trained by Hugging Face\Z"
    r"|\AYou are Qwen, created by Alibaba Cloud\. You are a helpful assistant\.\Z"
    r"|\ACutting Knowledge Date: .*\nToday Date: .*\s*"
)
_BARRED = re.compile(rf"<[|{_BAR}][\w▁-]{{1,40}}[|{_BAR}]>")
# These could be HTML, so they are dropped only from the end.
_BARE = ("<s>", "</s>", "<bos>", "<eos>", "<pad>", "<end_of_turn>")


def _without_specials(text: str) -> str:
    text = _BARRED.sub("", text).strip()
    end = len(text)
    while token := next((t for t in (*_BARE, " ", "\n") if text.endswith(t, 0, end)), None):
        end -= len(token)
    return text[:end]


@dataclass(frozen=True)
class Template:
    """One tokenizer's markup, learned by rendering conversations of placeholders."""

    opening: str
    """All before the first user turn, with any system turn that the template adds unasked."""
    system: tuple[str, str] | None
    """What stands before and after a system turn."""
    separators: tuple[str, str]
    """What follows a user's turn, and an assistant's."""
    closing: str

    @classmethod
    def learn(cls, tokenizer: Any) -> Self | None:
        def around(*roles: str) -> list[str]:
            turns = [{"role": role, "content": "\ue000"} for role in roles]
            try:
                text = tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=True
                )
            except TemplateError:
                return []
            pieces = text.split("\ue000")
            return pieces if len(pieces) == len(roles) + 1 else []

        if not tokenizer.chat_template or not (chat := around("user", "assistant", "user")):
            return None
        if not (chat[1].strip() and chat[2].strip()) or chat[1] == chat[2]:
            return None
        system = around("system", "user")
        # A template that folds the system turn into the user's can't be undone.
        distinct = system and system[1].strip()
        framing = (system[0], system[1]) if distinct else None
        return cls(chat[0], framing, (chat[1], chat[2]), chat[3])

    def turns(self, text: str) -> list[Message] | None:
        if not text.endswith(self.closing):
            return None
        turns, rest = [], text.removesuffix(self.closing)
        if rest.startswith(self.opening):
            rest = rest.removeprefix(self.opening)
        elif self.system and rest.startswith(self.system[0]) and self.system[1] in rest:
            content, _, rest = rest.removeprefix(self.system[0]).partition(self.system[1])
            turns.append(Message(role="system", content=content))
        else:
            return None
        # The closing stands for the last separator, which opens the reply.
        for exchange in rest.split(self.separators[1]):
            asked, _, answered = exchange.partition(self.separators[0])
            turns.append(Message(role="user", content=asked))
            turns.append(Message(role="assistant", content=answered))
        return None if turns[-1]["content"] else turns


class Unwrapper:
    """Given the policy's tokenizer it knows any template, and without, the common ones."""

    def __init__(self, tokenizer: Any = None) -> None:
        self._markups: list[Markup] = list(FAMILIES)
        self._specials = None
        if tokenizer is not None:
            self._specials = special_pattern(tokenizer)
            if template := Template.learn(tokenizer):
                self._markups.insert(0, template)

    def unwrap(self, query: str, prompt: str) -> tuple[Prompt, str]:
        """`query` is the prompt and then the response, decoded with its special tokens."""
        asked = self._turns(prompt)
        # Cutting at the prompt's end comes first, so that a policy can't hide what it wrote
        # behind a marker of its own.
        if prompt and query.startswith(prompt):
            response = query.removeprefix(prompt)
        elif not asked and (whole := self._turns(query)):
            return whole[:-1], self._clean(whole[-1]["content"])
        else:
            response = _after(prompt, query)
        return asked[:-1] if asked else as_prompt(prompt), self._clean(response)

    def _turns(self, text: str) -> list[Message] | None:
        return next(filter(None, (markup.turns(text) for markup in self._markups)), None)

    def _clean(self, text: str) -> str:
        return self._specials.sub("", text).strip() if self._specials else _without_specials(text)


def _after(prompt: str, query: str) -> str:
    """What follows a prompt whose start was cut off, or whose spaces changed in decoding."""
    dense_prompt, dense_query = "".join(prompt.split()), "".join(query.split())
    ending = dense_prompt[-32:]
    ends: list[int] = []
    place = dense_query.find(ending) if ending else -1
    # Each of the prompt's turns may end alike. The true end is the last with the prompt before it.
    while 0 <= place <= len(dense_prompt) + 32 and len(ends) < 1000:
        ends.append(place + len(ending))
        place = dense_query.find(ending, place + 1)
    for end in reversed(ends):
        seen = dense_query[:end]
        if dense_prompt.endswith(seen) or seen.endswith(dense_prompt):
            marks = [index for index, character in enumerate(query) if not character.isspace()]
            return query[marks[end - 1] + 1 :]
    raise InputError(
        f"Can't tell where the response starts in the query {query[:60]!r}. "
        "'prompts' must hold the text that each query starts with."
    )
