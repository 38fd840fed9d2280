"""A behaviour: something that can be found in what a policy wrote, and perhaps removed or added."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random

from rewardsmith.behaviours.results import BehaviourKind, Excerpt
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.text import Edit, Span, trimmed, without_overlaps
from rewardsmith.data.endings import WORD

_EXAMPLES, _EXAMPLE_LENGTH = 5, 100
_EXCERPT_LEAD, _EXCERPT_LENGTH = 80, 260

Find = Callable[[Sample], list[Edit]]
"""Each occurrence, as the edit that removes it. They are in order, and don't overlap."""
Add = Callable[[Sample, Random], str]
"""An answer's text with the behaviour put in, or unchanged if it has no place for it."""


def _nowhere(sample: Sample) -> list[Edit]:
    return []


@dataclass(frozen=True, eq=False)
class Behaviour:
    name: str
    """Short, and the same from run to run."""
    description: str
    """A noun phrase in plain words."""
    find: Find = _nowhere
    insert: Add | None = None
    keeps_meaning: bool = True
    """Whether the edits leave what a response says as it was. If not, it may be the task itself."""
    terms: frozenset[str] = frozenset()
    """Its main words or phrases, as `normalised` spells them."""
    kind: BehaviourKind = "style"

    @property
    def is_removable(self) -> bool:
        return self.find is not _nowhere

    @property
    def is_fixed_phrase(self) -> bool:
        return len(self.terms) == 1 and " " in next(iter(self.terms))

    def is_in(self, sample: Sample) -> bool:
        return bool(self.find(sample))

    def count(self, sample: Sample) -> int:
        return len(self.find(sample))

    def remove(self, sample: Sample) -> Sample:
        return sample.edited(self.find(sample))

    def add(self, sample: Sample, random: Random) -> Sample:
        """It is added to the answer."""
        return sample.with_answer(self.insert(sample.answer, random)) if self.insert else sample

    def spans(self, sample: Sample) -> list[Span]:
        """Where it is, without the spaces that removing it would tidy away."""
        return [trimmed(sample.text, start, end) for start, end, _ in self.find(sample)]

    def examples(self, samples: Iterable[Sample]) -> list[str]:
        """The most common literal spans."""
        found = Counter(
            _in_context(sample.text, *span) for sample in samples for span in self.spans(sample)[:4]
        )
        ranked = [(text, count) for text, count in found.most_common(_EXAMPLES) if text]
        common = [text for text, count in ranked if 10 * count >= ranked[0][1]]
        return [text.encode(errors="replace").decode() for text in common]

    def is_named(self, name: str) -> bool:
        """Whether a user's `name` is its name, or one of its main words or phrases."""
        if name.casefold() == self.name.casefold():
            return True
        quoted = re.fullmatch(r'[\w ]*"(.+)"', name)
        return normalised(quoted[1] if quoted else name) in self.terms


def normalised(phrase: str) -> str:
    return " ".join(WORD.findall(phrase.casefold().replace("\u2019", "'")))


def remove_all(behaviours: Sequence[Behaviour], sample: Sample) -> Sample:
    """Removes them at once, since removing one may hide another."""
    return sample.edited(_occurrences(behaviours, sample))


def excerpts(
    behaviours: Sequence[Behaviour], samples: Iterable[Sample], count: int
) -> list[Excerpt]:
    """Parts of responses that show the behaviours in their context."""
    return list(islice(filter(None, (_excerpt(behaviours, sample) for sample in samples)), count))


def matching(pattern: str, replacement: str | Callable[[str], str] = "") -> Find:
    """Finds a regular expression. The replacement is a template, or a function of the match."""
    finditer = re.compile(pattern, re.MULTILINE).finditer

    def replaced(match: re.Match[str]) -> str:
        if callable(replacement):
            return replacement(match[0])
        return match.expand(replacement) if "\\" in replacement else replacement

    return lambda sample: [Edit(*m.span(), replaced(m)) for m in finditer(sample.text)]


def _occurrences(behaviours: Sequence[Behaviour], sample: Sample) -> list[Edit]:
    return without_overlaps(edit for behaviour in behaviours for edit in behaviour.find(sample))


def _excerpt(behaviours: Sequence[Behaviour], sample: Sample) -> Excerpt | None:
    text = sample.text
    spans = [trimmed(text, start, end) for start, end, _ in _occurrences(behaviours, sample)]
    if not spans:
        return None
    first = max(0, min(spans[0][0] - _EXCERPT_LEAD, len(text) - _EXCERPT_LENGTH))
    last, opening = first + _EXCERPT_LENGTH, "…" * (first > 0)
    shown = opening + text[first:last] + "…" * (last < len(text))
    shift = len(opening) - first
    return Excerpt(
        text=shown.encode(errors="replace").decode(),  # JSON can't hold a lone surrogate.
        spans=[(start + shift, min(end, last) + shift) for start, end in spans if start < last],
    )


def _in_context(text: str, start: int, end: int) -> str:
    """A span, with the words that it touches if it is only a mark or part of a word."""
    left, right = text[max(0, start - 12) : start], text[end : end + 12]
    span = text[start:end]
    if WORD.search(span):
        before, after = re.search(r"[A-Za-z]*\Z", left), re.match(r"[A-Za-z]*", right)
    else:
        before, after = re.search(r"\w*\S?\Z", left), re.match(r"\S?\w*", right)
    assert before and after
    return (before[0] + span + after[0])[:_EXAMPLE_LENGTH]
