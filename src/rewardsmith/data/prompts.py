"""What "the same prompt" means, for splits, confidence intervals and overlap warnings.

A prompt is identified by its question: its first user turn that isn't part of a worked example.
So a dialogue and its continuations are one prompt, and few-shot prompts are as many as they ask.
"""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self, TypeVar

from rewardsmith.core.results import Stored
from rewardsmith.core.types import Message, Preference, Prompt, Task, Transcript, as_messages
from rewardsmith.data.similar import template_size

Asked = Prompt | Task | Transcript | Preference
T = TypeVar("T", Task, Transcript, Preference)


class Outline(NamedTuple):
    """A conversation, as hashes."""

    turns: tuple[str, ...]
    """Each user turn."""
    exchanges: tuple[str, ...]
    """Each user turn but the last, with the messages that answer it."""

    @classmethod
    def of(cls, asked: Asked) -> Self:
        exchanges = _exchanges(asked)
        return cls(
            tuple(digest(normalised(texts[0])) for texts in exchanges),
            tuple(digest("\0".join(map(normalised, texts))) for texts in exchanges[:-1]),
        )

    def question(self, examples: Collection[str]) -> int:
        """The index of the first user turn after the worked examples."""
        own = (n for n, exchange in enumerate(self.exchanges) if exchange not in examples)
        return next(own, len(self.exchanges))

    def fingerprint(self, examples: Collection[str]) -> str:
        return self.turns[self.question(examples)]


def worked_examples(outlines: Iterable[Outline]) -> set[str]:
    """The exchanges that too many different conversations share to be one dialogue's."""
    distinct = set(outlines)
    continued = {each.turns[:n] for each in distinct for n in range(1, len(each.turns))}
    ends = [each for each in distinct if each.turns not in continued]
    uses = Counter(exchange for each in ends for exchange in set(each.exchanges))
    limit = min(template_size(len(ends)), max(1, len(ends) - 1))
    return {exchange for exchange, count in uses.items() if count > limit}


def fingerprints(rows: Iterable[Asked]) -> list[str]:
    """A hash for each row, which rows with the same prompt share."""
    outlines = list(map(Outline.of, rows))
    examples = worked_examples(outlines)
    return [outline.fingerprint(examples) for outline in outlines]


def questions(rows: Sequence[Asked]) -> list[str]:
    """The text that each row's fingerprint is a hash of."""
    outlines = list(map(Outline.of, rows))
    examples = worked_examples(outlines)
    return [
        normalised(user_turns(row)[outline.question(examples)])
        for row, outline in zip(rows, outlines, strict=True)
    ]


class KnownPrompts(Stored):
    """The prompts of one set of rows, such as a model's training data, to look others up in."""

    fingerprints: list[str] = []
    worked_examples: list[str] = []

    @classmethod
    def of(cls, rows: Iterable[Asked]) -> Self:
        outlines = list(map(Outline.of, rows))
        examples = worked_examples(outlines)
        found = {outline.fingerprint(examples) for outline in outlines}
        return cls(fingerprints=sorted(found), worked_examples=sorted(examples))

    def __or__(self, other: "KnownPrompts") -> "KnownPrompts":
        return KnownPrompts(
            fingerprints=sorted({*self.fingerprints, *other.fingerprints}),
            worked_examples=sorted({*self.worked_examples, *other.worked_examples}),
        )

    def holds(self, rows: Iterable[Asked]) -> list[bool]:
        """Whether each row's prompt is one of these."""
        outlines, known = list(map(Outline.of, rows)), set(self.fingerprints)
        examples = worked_examples(outlines).union(self.worked_examples)
        return [outline.fingerprint(examples) in known for outline in outlines]

    def others(self, rows: Sequence[T]) -> list[T]:
        """The rows whose prompts aren't among these."""
        return [row for row, known in zip(rows, self.holds(rows), strict=True) if not known]


def user_turns(asked: Asked) -> list[str]:
    return [texts[0] for texts in _exchanges(asked)]


def normalised(text: str) -> str:
    """Without case, spacing or final punctuation. Models store its hash, so it can't change."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(text.replace("\u2019", "'").split()).rstrip(" .?!")


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).hexdigest()


def _exchanges(asked: Asked) -> list[list[str]]:
    """The text of each user turn, followed by that of its replies."""
    messages, exchanges = _messages(asked), list[list[str]]()
    for message in messages:
        if message["role"] == "user":
            exchanges.append([])
        if exchanges:
            exchanges[-1].append(message["content"])
    return exchanges or [[messages[0]["content"]]]


def _messages(asked: Asked) -> Sequence[Message]:
    if isinstance(asked, str | list):
        return as_messages(asked)
    # In a whole conversation for SFT, everything after the first user turn is the response.
    if isinstance(asked, Preference) and len(asked.responses) == 1:
        return asked.task.messages + asked.responses[0].messages
    return task_of(asked).messages


def task_of(row: Task | Transcript | Preference) -> Task:
    return row if isinstance(row, Task) else row.task
