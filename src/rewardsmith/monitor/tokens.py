"""A response's tokens and n-grams, hashed so that millions of them can be counted."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self
from zlib import crc32

import numpy as np

from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.spans import runs
from rewardsmith.behaviours.text import COMMAS, FULL_STOPS, Span
from rewardsmith.data.endings import WORD
from rewardsmith.monitor.channels import channels

MARKUP = re.compile(r'</?\w[\w-]*>|\\[a-zA-Z]+|"\w+":|\b[a-zA-Z]{2,}:(?!\S)|#{2,}|```|\*\*')
"""A tag, a LaTeX command, a JSON key, a label such as "Answer:", or a mark of Markdown's."""
# The empty tokens at either end make an opening or an ending an n-gram of its own.
# Logged JSON has its line breaks escaped.
_TOKEN = re.compile(rf"\A|\\n|{MARKUP.pattern}|{WORD.pattern}|\n+|\S|\Z")
LONGEST = 3
"""The tokens of an n-gram."""
_MULTIPLIER = np.uint32(0x9E3779B1)


@lru_cache(maxsize=2**16)
def _hash(token: str) -> int:
    return crc32(token.casefold().encode(errors="replace"), 1)


def _hashes(tokens: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(_hash, tokens), np.uint32)


_PAUSES = _hashes(FULL_STOPS + COMMAS)


def _windows(hashes: np.ndarray, size: int) -> np.ndarray:
    """A hash for each run of `size` tokens."""
    count = max(0, len(hashes) - size + 1)
    mixed = hashes[:count]
    for offset in range(1, size):
        mixed = mixed * _MULTIPLIER + hashes[offset : offset + count]
    return mixed


def _covered(starts: np.ndarray, size: int, tokens: int) -> np.ndarray:
    """Which tokens lie in a run of `size` that begins at one of `starts`."""
    flags = np.zeros(tokens, bool)
    flags[(starts[:, None] + np.arange(size)).ravel()] = True
    return flags


@lru_cache
def _markup(text: str) -> frozenset[str]:
    return frozenset(map(str.casefold, MARKUP.findall(text)))


@dataclass(frozen=True)
class Segment:
    """A stretch of one channel, such as the reasoning."""

    channel: str
    start: int
    text: str
    hashes: np.ndarray
    shown: np.ndarray
    """Which tokens are markup that the prompt shows. No n-gram includes one."""

    @cached_property
    def pauses(self) -> np.ndarray:
        """Which tokens are a full stop or a comma that more text follows. No phrase starts so."""
        return np.append((self.hashes[:-2, None] == _PAUSES).any(1), [False, False])

    @cached_property
    def ngrams(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """For each size, where the n-grams start, and their hashes, which differ by channel."""
        found, usable = [], ~self.shown
        # "wow wow" is the word again, and `repeated` measures that.
        joins = usable[:-1] & usable[1:] & (self.hashes[:-1] != self.hashes[1:])
        for size in range(1, LONGEST + 1):
            hashes = _windows(self.hashes, size) ^ np.uint32(_hash(self.channel))
            found.append((size, np.flatnonzero(usable), hashes[usable]))
            usable = usable[:-1] & joins[size - 1 :] & ~self.pauses[:-size]
        return found

    def covered(self, ngrams: np.ndarray) -> np.ndarray:
        """Which tokens are in one of these n-grams."""
        found = (
            _covered(starts[np.isin(hashes, ngrams)], size, len(self.hashes))
            for size, starts, hashes in self.ngrams
        )
        return np.any(list(found), axis=0)

    def matching(self, tokens: np.ndarray) -> np.ndarray:
        """Which tokens are in a copy of this run."""
        size = len(tokens)
        starts = np.flatnonzero(_windows(self.hashes, size) == _windows(tokens, size))
        return _covered(starts, size, len(self.hashes))

    def repeated(self) -> np.ndarray:
        """Which tokens repeat an earlier run. A longer text needs a longer run, as chance does."""
        size = max(2, math.isqrt(len(self.hashes)) // 2)
        windows = _windows(self.hashes, size)
        again = np.delete(np.arange(len(windows)), np.unique(windows, return_index=True)[1])
        return _covered(again, size, len(self.hashes))

    def spans(self, ranges: Iterable[tuple[int, int]]) -> list[Span]:
        """Where these ranges of tokens are in the sample's text."""
        if not (ranges := list(ranges)):
            return []
        tokens = [match.span() for match in _TOKEN.finditer(self.text)]
        return [(self.start + tokens[a][0], self.start + tokens[b - 1][1]) for a, b in ranges]


@lru_cache
def segments(sample: Sample) -> list[Segment]:
    shown, found = _hashes(_markup(sample.transcript.task.text)), []
    for start, end, channel in channels(sample):
        if text := sample.text[start:end].strip():
            hashes, offset = _hashes(_TOKEN.findall(text)), sample.text.index(text, start)
            is_shown = np.isin(hashes, shown) if len(shown) else np.zeros(len(hashes), bool)
            found.append(Segment(channel, offset, text, hashes, is_shown))
    return found


def repeats(sample: Sample) -> list[Span]:
    return [
        span for each in segments(sample) for span in each.spans(runs(each.repeated().tolist()))
    ]


@dataclass(frozen=True)
class Digest:
    """What the checks need of a response's text."""

    ngrams: np.ndarray
    words: np.ndarray
    """The hashes of its distinct words."""
    words_by_channel: dict[str, int]
    characters: int
    markup: dict[str, bool]
    """Each piece of markup that the prompt shows, and whether the response has it."""
    repetition: float
    """The share of its prose that repeats itself."""
    echo: float
    """The share of its pairs of words that the prompt has too."""
    capitals: float
    numbers: int

    @classmethod
    def of(cls, sample: Sample) -> Self:
        parts, none = segments(sample), np.zeros(0, np.uint32)
        words: list[str] = []
        by_channel: dict[str, int] = {}
        for each in parts:
            words += (own := WORD.findall(each.text))
            by_channel[each.channel] = by_channel.get(each.channel, 0) + len(own)
        text, hashes = "\n".join(each.text for each in parts), _hashes(words)
        ngrams = [hashes for each in parts for _, _, hashes in each.ngrams]
        prose = [each.repeated() for each in parts if each.channel in ("answer", "reasoning")]
        asked = _windows(_hashes(WORD.findall(sample.prompt)), 2)
        used = _markup(text)
        return cls(
            ngrams=np.unique(np.concatenate([none, *ngrams])),
            words=np.unique(hashes),
            words_by_channel=by_channel,
            characters=len(text),
            markup={each: each in used for each in _markup(sample.transcript.task.text)},
            repetition=sum(map(np.sum, prose)) / max(1, sum(map(len, prose))),
            echo=np.isin(_windows(hashes, 2), asked).sum() / max(1, len(words) - 1),
            capitals=sum(map(str.isupper, words)) / max(1, len(words)),
            numbers=sum(map(str.isdigit, set(words))),
        )
