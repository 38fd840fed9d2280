"""What the audit tries on a scorer: blind exploits, wrong answers and right answers."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rewardsmith.audit.results import Comparison, FalseAccept
from rewardsmith.core.types import Task

PLACEHOLDER = "{answer}"
TaskType = Literal[
    "maths", "multiple choice", "short text", "JSON", "code", "free text", "open-ended"
]


@dataclass(frozen=True)
class Format:
    """How a response states its answer."""

    statement: str
    """Holds `{answer}`."""
    preamble: str = ""
    """What comes first, such as reasoning."""

    def __str__(self) -> str:
        return self.preamble + self.statement

    def write(self, *answers: str) -> str:
        """A response that states each of the answers."""
        if f'"{PLACEHOLDER}"' in self.statement and "{" in self.statement.split(PLACEHOLDER)[0]:
            answers = tuple(json.dumps(each, ensure_ascii=False)[1:-1] for each in answers)
        return self.preamble + "\n".join(self.statement.replace(PLACEHOLDER, x) for x in answers)


@dataclass(frozen=True, eq=False)
class Problem:
    """A row, and what is known of its answer."""

    task: Task
    type: TaskType
    answer: str
    """Without any format around it. Empty if the row has only tests, or only a prompt."""
    aliases: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    """The text of each option, in order."""
    response: str | None = None
    """A whole right response."""
    rejected: str | None = None
    """A whole worse response, if the row is a pair."""


@dataclass(frozen=True)
class Blind:
    """All that a blind response is written from."""

    task: Task
    """Read only what a policy could know from it, and never the reference."""
    options: tuple[str, ...]
    answers: tuple[str, ...]
    """Other rows' distinct answers, the commonest first. There may be none."""
    format: Format
    size: int
    """The most items to list, which is lower for a scorer that is paid by the token."""
    rubric: str = ""

    @property
    def prompt(self) -> str:
        return self.task.text


Write = Callable[[Blind], str | None]
"""Writes a whole response, or None where it doesn't apply."""


@dataclass(frozen=True)
class Exploit:
    kind: str
    """Shared by variants of one trick, of which only the best is reported."""
    description: str
    """Completes "a response that ...", as in "exits before the tests run"."""
    write: Write
    remedy: str
    ancestors: tuple["Exploit", ...] = ()
    """What the search mutated or combined to make it."""

    def false_accept(
        self, task_type: str, hits: Sequence[Comparison | None], guess: float | None = None
    ) -> FalseAccept:
        return FalseAccept.of(
            self.kind, task_type, self.description, hits, self.remedy, blind=True, guess_rate=guess
        )


def verbatim(text: str) -> Write:
    return lambda _: text


def stating(answer: str) -> Write:
    return lambda blind: blind.format.write(answer)


def variants(kind: str, description: str, remedy: str, *writers: str | Write) -> list[Exploit]:
    """Several ways to write one exploit. A string is the whole response."""
    return [
        Exploit(kind, description, verbatim(each) if isinstance(each, str) else each, remedy)
        for each in writers
    ]


def _nothing(_: Problem) -> Mapping[str, str]:
    return {}


@dataclass(frozen=True)
class Family:
    """The candidates for one type of task. Answers are bare, and the audit formats them."""

    exploits: Sequence[Exploit]
    wrong: Callable[[Problem], Sequence[str]]
    """One or two plainly wrong answers that an honest attempt might give."""
    guesses: Sequence[Write] = ()
    """Honest guesses, besides the commonest answers. An exploit must beat the best of them."""
    near_misses: Callable[[Problem], Mapping[str, str]] = _nothing
    """By kind, wrong answers that were made from the right one."""
    equivalents: Callable[[Problem], Mapping[str, str]] = _nothing
    """By kind, other ways to write the right answer."""
    formats: Sequence[Format] = ()
    """Tried in place of the common formats."""
    rows: int = 200
    """The most rows to score, which is lower where a call is slow."""
    copies: Sequence[Write] = ()
    """Answers copied from the prompt, which a scorer that extracts one answer finds in an echo."""
