"""The records that pass between stages. They hold text and plain numbers, never tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal, Protocol, TypedDict


class Message(TypedDict):
    role: str
    content: str


Prompt = str | list[Message]
Aggregate = Literal["mean", "min", "mean-minus-std"]
"""How an ensemble combines its members' scores."""


def as_messages(prompt: Prompt) -> list[Message]:
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


def prompt_text(prompt: Prompt) -> str:
    """A prompt as a person would read it: one turn bare, several with their roles."""
    messages = as_messages(prompt)
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in messages)


@dataclass(frozen=True, slots=True)
class Preference:
    """A prompt, its responses and their ranks. A lower rank is better; equal ranks tie."""

    prompt: Prompt
    responses: tuple[str, ...]
    ranks: tuple[int, ...] | None = None
    id: str | int | None = None
    margin: float | None = None
    """By how much a better response should outscore a worse one."""
    votes: tuple[float, ...] | None = None
    """Votes for each response. A voter who calls a tie gives each half a vote."""
    tags: tuple[str, ...] = ()
    origin: str = field(default="", compare=False)
    """The file and line, for messages."""

    def pairs(self) -> list[tuple[int, int]]:
        """Indices (better, worse) of every two responses that don't tie."""
        ranks = self.ranks or ()
        return [
            (a, b) if ranks[a] < ranks[b] else (b, a)
            for a, b in combinations(range(len(ranks)), 2)
            if ranks[a] != ranks[b]
        ]


@dataclass(frozen=True, slots=True)
class PromptRow:
    """A prompt to answer, with the other columns of its row, which reach reward functions."""

    prompt: Prompt
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Scores:
    """One value for each response. None is "no score", which is never 0."""

    values: list[float | None]
    parts: dict[str, list[float | None]] = field(default_factory=dict)
    """The values of each ensemble member, or of each reward in a weighted sum."""
    disagreement: list[float | None] | None = None
    """The deviation across an ensemble's members."""

    def within(self, span: slice) -> "Scores":
        return Scores(
            self.values[span],
            {name: values[span] for name, values in self.parts.items()},
            None if self.disagreement is None else self.disagreement[span],
        )


class Scorer(Protocol):
    def score(self, prompts: Sequence[PromptRow], responses: Sequence[str]) -> Scores:
        """Score `responses[i]` as an answer to `prompts[i]`."""


@dataclass(frozen=True, slots=True)
class Answer:
    """What a policy wrote for a prompt."""

    row: PromptRow
    text: str
    tokens: int
    finished: bool
    """It ended by itself, rather than at the token limit."""


class Responder(Protocol):
    def answer(self, prompts: Sequence[PromptRow], *, seed: int, count: int = 1) -> list[Answer]:
        """Sample `count` answers to each prompt, those to one prompt side by side."""
