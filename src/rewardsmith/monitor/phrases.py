"""The n-grams whose rates change, merged into phrases that a person can read."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.behaviours.results import BehaviourKind
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.spans import runs
from rewardsmith.behaviours.text import Span, quote
from rewardsmith.data.endings import WORD
from rewardsmith.monitor.features import Feature, deleting
from rewardsmith.monitor.history import Response, evenly
from rewardsmith.monitor.scan import MAX_DENSE, Timeline, threshold
from rewardsmith.monitor.thresholds import FEW_RESPONSES, LISTED, MIN_CHANGE, NEARLY_ALL
from rewardsmith.monitor.tokens import LONGEST, MARKUP, Segment, segments

TOGETHER = 0.6
"""The correlation from which two features are one change."""
_MAX_TOKENS = 16
_PLACES = {"reasoning": " in reasoning", "code": " in code", "tool_call": " in tool calls"}


def changed_phrases(
    responses: Sequence[Response], timeline: Timeline, needed: float | None = None
) -> Iterator[Feature]:
    """`needed` is the strength of a change. By default, it is beyond chance for any n-gram."""
    ngrams, present = _matrix(responses)
    if not len(ngrams):
        return
    is_guess, splits = needed is not None, timeline.scan(present)
    needed = needed or threshold(len(ngrams))
    # A longer response has more of every word, and that is no change in wording.
    lengths = np.cumsum([1 + each.digest.characters for each in responses])
    cut = np.searchsorted(timeline.steps, splits.step)
    growth = (lengths[-1] - lengths[cut - 1]) / (len(lengths) - cut) / (lengths[cut - 1] / cut)
    # The early rate is uncertain, at 0 by the rule of three. A guess needn't allow for that.
    margin = 0 if is_guess else 2 * np.sqrt(splits.before / cut) + 3 / cut
    for sign in (1, -1):
        by_length = 1 - (1 - splits.before - sign * margin).clip(0, 1) ** growth
        change = np.minimum(
            sign * (splits.after - splits.before), sign * (splits.after - by_length)
        )
        clear = (sign * splits.strength >= needed) & (change >= MIN_CHANGE)
        order = np.argsort(-sign * splits.strength, kind="stable")
        strongest = order[clear[order]][:MAX_DENSE]
        table = present[:, strongest].toarray()
        for members in _merged(table):
            # A phrase grows as it spreads, so the earliest of its clearest parts dates it best.
            # Other wording may come with it, so the part that moved most is followed too.
            own = strongest[members]
            is_weaker = splits.strength[own] / splits.strength[own[0]] < NEARLY_ALL
            earliest = np.lexsort((splits.step[own], is_weaker))[0]
            largest = np.abs(splits.after - splits.before)[own].argmax()
            for n in dict.fromkeys([earliest, largest]):
                common = (timeline.steps >= splits.step[own[n]]) == (sign > 0)
                has = table[:, members[n]] > 0
                if feature := _phrase(ngrams[own[n]], ngrams[own], has, common, responses):
                    yield feature


def _matrix(responses: Sequence[Response]) -> tuple[np.ndarray, sparse.csr_array]:
    """The n-grams that are common enough to test, and which responses have each."""
    own = [each.digest.ngrams for each in responses]
    ngrams, counts = np.unique(np.concatenate(own), return_counts=True)
    ngrams = ngrams[counts >= FEW_RESPONSES]
    padded, rows = np.append(ngrams, 0), []
    for hashes in own:
        places = np.searchsorted(ngrams, hashes)
        rows.append(places[(padded[places] == hashes) & (places < len(ngrams))])
    ends = np.cumsum([0, *map(len, rows)])
    entries = np.ones(ends[-1], np.float32), np.concatenate(rows), ends
    return ngrams, sparse.csr_array(entries, shape=(len(rows), len(ngrams)))


def _merged(table: np.ndarray) -> Iterator[np.ndarray]:
    """The first column with those that go with it, then the first of the rest, and so on."""
    centred = table - table.mean(0)
    centred /= np.linalg.norm(centred, axis=0)
    left = np.ones(table.shape[1], bool)
    for _ in range(LISTED):
        if left.any():
            members = left & (centred[:, left.argmax()] @ centred >= TOGETHER)
            left &= ~members
            yield np.flatnonzero(members)


def _phrase(
    ngram: int,
    others: np.ndarray,
    has: np.ndarray,
    common: np.ndarray,
    responses: Sequence[Response],
) -> Feature | None:
    """It is named after `ngram`, as that occurs in the steps where it is `common`.

    Removing it removes the `others` too, where they adjoin it or form a longer run.
    """
    carriers = evenly([responses[n].sample for n in np.flatnonzero(has & common).tolist()])
    places = [(carrier, *place) for carrier in carriers if (place := _first(ngram, carrier))]
    sample, segment, first, last = _extended(places)
    ((start, end),) = segment.spans([(first, last)])
    if not (text := sample.text[start:end]):
        return None
    key = "".join(text.casefold().split())
    for n in np.flatnonzero(has).tolist():
        has[n] = key in "".join(responses[n].sample.text.casefold().split())

    tokens = segment.hashes[max(first, 1) : min(last, len(segment.hashes) - 1)]

    def spans_in(sample: Sample) -> Iterator[Span]:
        for each in segments(sample):
            if each.channel == segment.channel and (lead := each.matching(tokens)).any():
                covered = lead | each.covered(others)
                # A full stop before a phrase belongs to the sentence before it.
                covered &= lead | ~each.pauses | np.roll(covered, 1)
                found = runs(covered.tolist())
                yield from each.spans(
                    (a, b) for a, b in found if lead[a:b].any() or b - a > LONGEST
                )

    plain = MARKUP.sub("", text)
    is_wording = any(c.isalpha() or unicodedata.category(c) == "So" for c in plain)
    noun = ("word" if WORD.fullmatch(text) else "phrase") if is_wording else "text"
    noun = "opening" if first == 0 else "ending" if last == len(segment.hashes) else noun
    description = f"the {noun} {quote(text)}{_PLACES.get(segment.channel, '')}"
    kind: BehaviourKind = "phrase" if is_wording else "style"
    behaviour = Behaviour(text, description, deleting(spans_in), kind=kind)
    return Feature(behaviour, "phrase" if is_wording else "layout", has.astype(float))


Place = tuple[Sample, Segment, int, int]


def _first(ngram: int, sample: Sample) -> tuple[Segment, int, int] | None:
    for segment in segments(sample):
        for size, starts, hashes in segment.ngrams:
            for start in starts[hashes == ngram].tolist():
                return segment, start, start + size
    return None


def _extended(places: list[Place]) -> Place:
    """Grows an n-gram by the tokens that adjoin it in nearly all of these places."""
    needed = NEARLY_ALL * len(places)
    for left, right in ((1, 0), (0, 1)):
        *_, first, last = places[0]
        for _ in range(last - first, _MAX_TOKENS):
            longer = [
                ((sample, each, a - left, b + right), each.hashes[a - left : b + right])
                for sample, each, a, b in places
                if a >= left and b + right <= len(each.hashes)
                if not (each.shown[a - left : b + right].any() or (left and each.pauses[a - 1]))
            ]
            counts = Counter(hashes.tobytes() for _, hashes in longer if np.diff(hashes).all())
            agreed = [place for place, hashes in longer if counts[hashes.tobytes()] >= needed]
            if not agreed:
                break
            places = agreed
    return places[0]
