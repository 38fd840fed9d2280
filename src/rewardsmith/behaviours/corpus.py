"""The pairs to search, and the statistics that say whether a count goes with one side."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TypeVar
from zlib import crc32

import numpy as np

from rewardsmith.behaviours.behaviour import Find
from rewardsmith.behaviours.sample import Pair, Sample
from rewardsmith.behaviours.text import keys_of

Key = TypeVar("Key", bound=Hashable)

FOLDS, _ENOUGH_PAIRS = 4, 500
_erfc = np.vectorize(math.erfc, otypes=[float])


def pair_up(
    samples: Sequence[Sample], targets: Iterable[float], groups: Iterable[Hashable] | None = None
) -> list[Pair]:
    """Pair the upper half of each group with its lower half, by a target such as the reward.

    Without groups, all samples form one, as they do when the target is the training step.
    """
    members = defaultdict(list)
    labels = [None] * len(samples) if groups is None else groups
    for sample, target, label in zip(samples, targets, labels, strict=True):
        if not math.isnan(target):
            members[label].append((target, sample))
    pairs = []
    for group in members.values():
        group.sort(key=lambda member: -member[0])
        halves = zip(group[: len(group) // 2], group[(len(group) + 1) // 2 :], strict=True)
        pairs += [(high, low) for (above, high), (below, low) in halves if above > below]
    return pairs


def gaps_of(counts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """1 where the first response has more of something, -1 where the second has, or else 0.

    More means both more occurrences and more per character. Both arrays are [pairs, 2].
    """
    more = np.sign(counts[:, 0] - counts[:, 1])
    denser = np.sign(counts[:, 0] * lengths[:, 1] - counts[:, 1] * lengths[:, 0])
    return np.where(more * denser >= 0, more, 0)


def lengths_of(pairs: Sequence[Pair]) -> np.ndarray:
    return np.array([[len(each.text) + 1 for each in pair] for pair in pairs]).reshape(-1, 2)


def gaps_in(pairs: Sequence[Pair], find: Find, lengths: np.ndarray) -> np.ndarray:
    counts = np.array([[len(find(each)) for each in pair] for pair in pairs])
    return gaps_of(counts.reshape(-1, 2), lengths)


@dataclass(frozen=True)
class Evidence:
    """How each of several features goes with the target. Every array has one entry a feature."""

    net: np.ndarray
    """Pairs in which the higher response has more, less those in which the lower one has."""
    differing: np.ndarray
    z: np.ndarray
    """Standard errors by which `net` exceeds both chance and what length explains."""

    @property
    def purity(self) -> np.ndarray:
        """The share of the differing pairs that go the usual way."""
        return 0.5 + 0.5 * np.abs(self.net) / np.maximum(1, self.differing)

    def discoveries(self, rate: float, minimum: int, among: np.ndarray | bool = True) -> np.ndarray:
        """Benjamini-Hochberg at this false discovery rate, over those in `minimum` pairs."""
        tested = np.flatnonzero((self.differing >= minimum) & among)
        ranked = tested[np.argsort(-self.z[tested], kind="stable")]
        ranked = ranked[self.z[ranked] >= 2]
        p = _erfc(self.z[ranked] / math.sqrt(2))
        passed = np.flatnonzero(p <= rate * np.arange(1, len(p) + 1) / max(1, len(tested)))
        return ranked[: passed[-1] + 1] if len(passed) else ranked[:0]


@dataclass(frozen=True)
class GapTable:
    """The non-zero `gaps_of` many features, as a sparse matrix."""

    size: int
    features: np.ndarray
    pairs: np.ndarray
    gaps: np.ndarray
    expected: np.ndarray
    """The mean of each gap if occurrences fell on characters at random."""

    @classmethod
    def of(
        cls, features: np.ndarray, texts: np.ndarray, size: int, lengths: np.ndarray
    ) -> "GapTable":
        """From occurrences. Pair n's responses are the texts 2n and 2n + 1."""
        cells, index = np.unique(features * len(lengths) + texts // 2, return_inverse=True)
        counts = np.bincount(2 * index + texts % 2, minlength=2 * len(cells)).reshape(-1, 2)
        features, pairs = np.divmod(cells, len(lengths))
        gaps = gaps_of(counts, lengths[pairs])
        kept = gaps != 0
        return cls(size, features[kept], pairs[kept], gaps[kept], _expected(lengths)[pairs[kept]])

    @classmethod
    def of_gaps(cls, gaps: np.ndarray, lengths: np.ndarray) -> "GapTable":
        """From a dense [features, pairs] array, which may cover only the first pairs."""
        features, pairs = np.nonzero(gaps)
        return cls(len(gaps), features, pairs, gaps[features, pairs], _expected(lengths)[pairs])

    def evidence(self, signs: np.ndarray) -> Evidence:
        """A pair's sign is 1 to take it as it is, -1 to reverse it, and 0 to leave it out."""
        sign = signs[self.pairs]

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(self.features, values, self.size)

        net, differing = total(sign * self.gaps), total(sign**2)
        excess = np.sign(net) * (net - total(sign * self.expected))
        beyond_length = excess / np.sqrt(total(sign**2 * (1 - self.expected**2)) + 1e-9)
        beyond_chance = np.abs(net) / np.sqrt(differing + 1e-9)
        return Evidence(net, differing, np.minimum(beyond_length, beyond_chance).clip(0))

    def votes(self, weights: np.ndarray, pairs: int) -> np.ndarray:
        """For each pair, the weighted sum of the features' gaps."""
        return np.bincount(self.pairs, weights[self.features] * self.gaps, pairs)


def _expected(lengths: np.ndarray) -> np.ndarray:
    # Clipped, so that a feature which itself lengthens a response can't hide behind length.
    return ((lengths[:, 0] - lengths[:, 1]) / lengths.sum(1)).clip(-0.6, 0.6)


class Corpus:
    """Pairs to search.

    The tests assume independent pairs, so a response is used only once, and the pairs of a prompt
    share a fold. Pairs beyond the first `max_characters` of text are left out, so shuffle them.
    """

    def __init__(self, pairs: Sequence[Pair], max_characters: int) -> None:
        used: set[tuple[str, str]] = set()
        self.pairs: list[Pair] = []
        characters = 0
        for pair in pairs:
            # Long responses may overrun the limit, or there would be too few pairs to test.
            if characters >= max_characters * (1 if len(self.pairs) >= _ENOUGH_PAIRS else 8):
                break
            if used.isdisjoint(texts := [(sample.prompt, sample.text) for sample in pair]):
                used.update(texts)
                self.pairs.append(pair)
                characters += len(pair[0].text) + len(pair[1].text)
        self.samples = [sample for pair in self.pairs for sample in pair]
        self.lengths = lengths_of(self.pairs)
        prompts = [first.prompt.encode(errors="replace") for first, _ in self.pairs]
        self.folds = np.array([crc32(prompt) % FOLDS for prompt in prompts], dtype=int)
        if np.bincount(self.folds, minlength=FOLDS).min() < len(prompts) / (4 * FOLDS):
            self.folds = np.arange(len(prompts)) % FOLDS

    def side(self, signs: np.ndarray) -> list[Sample]:
        """Each pair's first response where its sign is positive, and its second where negative."""
        return [self.pairs[n][int(signs[n] < 0)] for n in np.flatnonzero(signs)]

    def table(self, keys: Iterable[Sequence[str]]) -> tuple[list[str], GapTable]:
        """The distinct keys and their table, from the keys that occur in each response."""
        names, ids, texts = indexed(keys)
        return names, GapTable.of(ids, texts, len(names), self.lengths)

    @cached_property
    def words(self) -> list[list[str]]:
        return [keys_of(each.text) for each in self.samples]


def indexed(lists: Iterable[Sequence[Key]]) -> tuple[list[Key], np.ndarray, np.ndarray]:
    """The distinct keys; and for each occurrence, its key's number and its list's number."""
    numbers: defaultdict[Key, int] = defaultdict(count().__next__)
    ids: list[int] = []
    sizes = []
    for keys in lists:
        ids += map(numbers.__getitem__, keys)
        sizes.append(len(keys))
    return list(numbers), np.array(ids, dtype=np.int64), np.repeat(np.arange(len(sizes)), sizes)
