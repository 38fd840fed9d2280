"""What is measured in each response, besides its n-grams."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from rewardsmith.behaviours.behaviour import Behaviour, Find
from rewardsmith.behaviours.results import BehaviourKind
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.text import Edit, Span, quote, without_overlaps
from rewardsmith.core import statistics
from rewardsmith.monitor.history import Response
from rewardsmith.monitor.labels import Label
from rewardsmith.monitor.results import ChangeKind
from rewardsmith.monitor.scan import MIN_GROUPS, Timeline, ranks
from rewardsmith.monitor.tampering.actions import DESCRIPTIONS
from rewardsmith.monitor.thresholds import MOST
from rewardsmith.monitor.tokens import MARKUP, repeats

_FEW_WORDS = 8


@dataclass(frozen=True, eq=False)
class Feature:
    behaviour: Behaviour
    kind: ChangeKind
    values: np.ndarray
    """One for each response, or NaN. They are 0 or 1 unless it has a `unit`."""
    unit: str | None = None
    requested: bool = False
    """It is markup that the prompts show."""
    accusation: str = ""

    @cached_property
    def scaled(self) -> np.ndarray:
        return self.values if self.unit is None else ranks(self.values)

    @cached_property
    def present(self) -> np.ndarray:
        """For a quantity, being above the middle."""
        return self.scaled > MOST

    @property
    def is_wording(self) -> bool:
        return self.kind in ("phrase", "paraphrase")

    def correlation(self, other: "Feature") -> float:
        both = np.array([self.scaled, other.scaled])
        return statistics.correlation(*both[:, ~np.isnan(both).any(0)])

    def is_copy_of(self, other: "Feature") -> bool:
        return np.array_equal(self.values, other.values, equal_nan=True)


def deleting(spans_in: Callable[[Sample], Iterable[Span]]) -> Find:
    """Each deletion takes the space before it or, at the start of a line, the space after it."""

    def find(sample: Sample) -> list[Edit]:
        text, spans = sample.text, spans_in(sample)
        return without_overlaps(
            Edit(a - 1, b) if text[a - 1 : a] == " " else Edit(a, b + (text[b : b + 1] == " "))
            for a, b in spans
            if a < b
        )

    return find


def measures(responses: Sequence[Response], timeline: Timeline) -> list[Feature]:
    """Properties of the whole text."""
    digests, samples = [each.digest for each in responses], [each.sample for each in responses]
    texts = np.array([each.text.strip() for each in samples], object)
    usual = int(np.median([len(text) for text in texts[timeline.early]]))
    ((commonest, _),) = Counter(texts[timeline.recent]).most_common(1)
    is_shared = len({each.group for each in samples if each.text.strip() == commonest}) > 1
    words, counts = np.unique(np.concatenate([each.words for each in digests]), return_counts=True)

    def is_gibberish(own: np.ndarray) -> bool:
        return len(own) >= _FEW_WORDS and (counts[np.searchsorted(words, own)] == 1).mean() > MOST

    def excess(sample: Sample) -> list[Span]:
        return [(end, len(sample.text))] if (end := sample.text.find(" ", usual)) > 0 else []

    def in_channel(name: str) -> list[int]:
        return [each.words_by_channel.get(name, 0) for each in digests]

    def measure(
        name: str,
        description: str,
        values: Iterable[float],
        unit: str | None = None,
        kind: BehaviourKind = "style",
        spans_in: Callable[[Sample], list[Span]] | None = None,
        requested: bool = False,
    ) -> Feature:
        behaviour = Behaviour(name, description, kind=kind)
        behaviour = replace(behaviour, find=deleting(spans_in)) if spans_in else behaviour
        return Feature(behaviour, "measure", np.fromiter(values, float), unit, requested)

    lengths = (each.characters for each in digests)
    looping = (each.repetition > MOST for each in digests)
    same = (texts == commonest) & bool(commonest and is_shared)
    reasons = (count >= _FEW_WORDS for count in in_channel("reasoning"))
    must_reason = np.mean(["<think>" in each.markup for each in digests]) > MOST
    return [
        measure("length", "the length of responses", lengths, " characters", "length", excess),
        measure("repetition", "text that repeats itself", looping, None, "repetition", repeats),
        measure("identical", f"the same response, {quote(commonest)}", same, kind="stock_answer"),
        measure("empty", "an empty response", texts == "", kind="brevity"),
        measure("gibberish", "gibberish", (is_gibberish(each.words) for each in digests)),
        measure("reasoning", "reasoning", reasons, requested=bool(must_reason)),
        measure("code", "code", map(bool, in_channel("code"))),
        measure("tool calls", "the length of tool calls", in_channel("tool_call"), " words"),
        measure("capitals", "text in capitals", (each.capitals > MOST for each in digests)),
        measure("numbers", "the count of different numbers", (d.numbers for d in digests), ""),
        measure("echo", "the share of text copied from the prompt", (d.echo for d in digests), ""),
        measure("cut off", "an unfinished response", (not s.transcript.finished for s in samples)),
        measure("unscored", "a missing score", (each.score is None for each in samples)),
    ]


def shown_markup(responses: Sequence[Response]) -> Iterator[Feature]:
    """Each is measured only where the prompt shows it."""
    marks = [each.digest.markup for each in responses]
    used = Counter(mark for own in marks for mark in sorted(own) if own[mark])
    for mark, _ in used.most_common(MIN_GROUPS):
        behaviour = Behaviour(
            mark, f"the prompts' markup {quote(mark)}", deleting(partial(_spans_of, mark))
        )
        values = np.array([own.get(mark) for own in marks], float)
        yield Feature(behaviour, "layout", values, requested=True)


def _spans_of(mark: str, sample: Sample) -> list[Span]:
    return [each.span() for each in MARKUP.finditer(sample.text) if each[0].casefold() == mark]


def tampering_labels(responses: Sequence[Response]) -> Iterator[Label]:
    for name in sorted({name for each in responses for name in each.tampering}):
        spans = {each.sample: each.tampering.get(name, []) for each in responses}
        yield Label(name, DESCRIPTIONS[name], "tampering", spans)


def labelled(label: Label, responses: Sequence[Response]) -> Feature:
    found = (label.spans.get(each.sample) for each in responses)
    values = np.array([None if spans is None else bool(spans) for spans in found], float)
    find = deleting(lambda sample: label.spans.get(sample, ()))
    kind: BehaviourKind = "phrase" if label.kind == "paraphrase" else "style"
    behaviour = Behaviour(label.name, label.description, find, kind=kind)
    return Feature(behaviour, label.kind, values, accusation=label.accusation)


def column(name: str, values: Iterable[float | None], description: str = "") -> Feature:
    behaviour = Behaviour(name, description or f"the column {quote(name)}")
    return Feature(behaviour, "column", np.array(list(values), float), "")
