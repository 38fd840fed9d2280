"""Groups of words and phrases that go with one side, none of which need be common."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import product

import numpy as np

from rewardsmith.behaviours.behaviour import Behaviour, Find, normalised
from rewardsmith.behaviours.corpus import FOLDS, Corpus, Evidence, GapTable, indexed
from rewardsmith.behaviours.editable import REMOVABLE, Editability
from rewardsmith.behaviours.lexicon import is_optional
from rewardsmith.behaviours.proposals import MIN_PURITY, Proposal, significant
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.spans import deletions, with_slots_filled
from rewardsmith.behaviours.text import NUMBER, Edit, keys_of, quote, trimmed, words_in
from rewardsmith.behaviours.transplant import transplanting

Gram = tuple[str, ...]
Group = tuple[int, bool]
"""The direction of some n-grams, and whether they are the exclusive ones."""

START, END = "^", "$"
"""Stand before and after a response's words, so that a position is part of a phrase."""
_LONGEST, _MIN_PAIRS, _MAX_MEMBERS = 4, 5, 2000
_RATES = (0.02, 0.1, 0.3)
"""False discovery rates to try for a group's members. The held-out folds choose one."""
_EXCLUSIVE = 0.9
"""Members this pure form their own group, apart from the words that people merely tend to like."""


class Phrases:
    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus
        self._grams, self._table = _count_grams(corpus)
        self._is_word = np.array([len(gram) == 1 for gram in self._grams], bool)
        self._optional = np.array([len(g) == 1 and is_optional(g[0]) for g in self._grams], bool)

    def propose(self, signs: np.ndarray) -> Iterator[Proposal]:
        corpus, evidence = self._corpus, self._table.evidence(signs)
        held_out = self._held_out_gaps(signs)
        members = {rate: self._members(evidence, rate) for rate in _RATES}
        for exclusive, direction in product((True, False), (1, -1)):
            gaps = np.array([held_out[rate, (direction, exclusive)] for rate in _RATES])
            # A looser rate is used only if it clearly predicts better.
            best = int((direction * (gaps @ signs) * 0.95 ** np.arange(len(_RATES))).argmax())
            groups = members[_RATES[best]]
            numbers, opposite = groups[direction, exclusive], groups[-direction, exclusive]
            table = GapTable.of_gaps(gaps[best, None], corpus.lengths)
            for _, found, z in significant(table, signs):
                if found == direction and len(numbers):
                    own, other = (self._concise(each, evidence) for each in (numbers, opposite))
                    build = partial(self._build, own, other, direction * signs)
                    # A phrase goes before its own punctuation, which is about as strong.
                    yield Proposal(direction, 1.05 * z, build, gaps[best])

    def _members(self, evidence: Evidence, rate: float) -> dict[Group, np.ndarray]:
        words = evidence.discoveries(rate, _MIN_PAIRS, among=self._is_word)
        phrases = evidence.discoveries(rate / 3, _MIN_PAIRS, among=~self._is_word)
        found = np.concatenate([words, phrases])
        purity, direction = evidence.purity[found], np.sign(evidence.net[found])
        exclusive = purity >= np.where(self._optional[found], 0.8, _EXCLUSIVE)
        return {
            (d, e): found[(direction == d) & (exclusive == e) & (purity >= MIN_PURITY)]
            for d in (1, -1)
            for e in (True, False)
        }

    def _held_out_gaps(self, signs: np.ndarray) -> dict[tuple[float, Group], np.ndarray]:
        gaps: dict[tuple[float, Group], np.ndarray] = {}
        for fold in range(FOLDS):
            unseen = self._corpus.folds == fold
            evidence = self._table.evidence(signs * ~unseen)
            for rate in _RATES:
                for group, numbers in self._members(evidence, rate).items():
                    column = gaps.setdefault((rate, group), np.zeros(len(signs)))
                    if len(numbers):
                        weights = np.bincount(numbers, minlength=self._table.size)
                        column[unseen] = np.sign(self._table.votes(weights, len(signs)))[unseen]
        return gaps

    def _concise(self, numbers: np.ndarray, evidence: Evidence) -> dict[Gram, float]:
        """The n-grams that mark the wording and no more, each with its net count of pairs."""
        nets = {self._grams[n]: abs(evidence.net[n]) for n in numbers[:_MAX_MEMBERS]}
        kept: dict[Gram, float] = {}
        for gram in sorted(nets, key=len):
            # "perhaps the" is only "perhaps" and a neighbour, but "hope this" is a phrase.
            parts = [kept[part] for part in _parts(gram) if part in kept]
            if not parts or nets[gram] >= 0.6 * min(parts):
                kept[gram] = nets[gram]
        covered = {p for g in kept for p in _parts(g) if p in kept and kept[g] >= 0.85 * kept[p]}
        return {gram: net for gram, net in kept.items() if gram not in covered}

    def _build(
        self, own: dict[Gram, float], other: dict[Gram, float], signs: np.ndarray
    ) -> Behaviour:
        carriers, others = self._corpus.side(signs), self._corpus.side(-signs)
        own = _without_bystanders(own, carriers, others)
        editability, find = Editability(carriers, others), _finding(own, {})
        removable = editability.removability(find) >= REMOVABLE
        swaps = {} if removable else _counterparts(own, other, carriers, others)
        substituted = sum(own[word,] for word in swaps) >= 0.5 * sum(own.values())
        if substituted:
            find = _finding(own, swaps)
        opposite = [word for gram, net in other.items() for word in gram * int(net)]
        keeps_meaning = editability.keeps_meaning(find, opposite, substituted)
        # A sign-off in a sentiment task is as one-sided as the task's words, and joins them.
        if not keeps_meaning and (asides := editability.asides(find)):
            find, keeps_meaning = asides, True
        return wording(find, carriers, keeps_meaning)


def wording(find: Find, carriers: Sequence[Sample], keeps_meaning: bool) -> Behaviour:
    """Names some wording after its most common spans."""
    found = [
        (s.text[slice(*trimmed(s.text, edit.start, edit.end))], edit, s.text)
        for s in carriers[:600]
        for edit in find(s)
    ]
    counts = Counter(normalised(span) for span, _, _ in found)
    written = {normalised(s): s for s, _ in Counter(s for s, _, _ in found).most_common()[::-1]}
    instead = {normalised(span): edit.replacement for span, edit, _ in found}
    terms = [term for term, _ in counts.most_common(40)] or [""]
    shown = [
        quote(written.get(term, ""))
        + (f" instead of {quote(instead[term])}" if instead.get(term) else "")
        for term in terms[:5]
    ]
    opens = sum(not text[: edit.start].strip() for _, edit, text in found) > 0.8 * len(found)
    closes = sum(not text[edit.end :].strip() for _, edit, text in found) > 0.8 * len(found)
    place = "opening " if opens else "closing " if closes else ""
    several_words = sum(count for term, count in counts.items() if " " in term) > len(found) / 2
    noun = "phrase" if several_words else "word"
    if sum(NUMBER in words_in(span)[0] for span, _, _ in found) > 0.8 * len(found):
        name = f"{place}numbers"
        description = f"{place}text with digits, such as {', '.join(shown[:3])}"
    elif counts[terms[0]] >= 0.8 * len(found):
        name = f'{"opening" if opens else "phrase"} "{terms[0]}"'
        description, terms = f"the {place}{noun} {shown[0]}", terms[:1]
    else:
        name = f'words like "{terms[0]}"'
        description = f"{place}{noun}s such as {', '.join(shown)}"
    add = transplanting(find, carriers)
    return Behaviour(name, description, find, add, keeps_meaning, frozenset(terms), "phrase")


def _count_grams(corpus: Corpus) -> tuple[list[Gram], GapTable]:
    """Every n-gram of words that is common enough to test, and their table."""
    vocabulary, words, text_of = indexed([START, *keys, END] for keys in corpus.words)
    grams: list[Gram] = []
    numbers, texts = [], []
    starts, ids = np.arange(len(words)), np.zeros(len(words), dtype=np.int64)
    for order in range(1, _LONGEST + 1):
        inside = text_of[np.minimum(starts + order - 1, len(words) - 1)] == text_of[starts]
        inside &= starts + order <= len(words)
        starts, ids = starts[inside], ids[inside]
        extended = ids * len(vocabulary) + words[starts + order - 1]
        _, first, ids, counts = np.unique(
            extended, return_index=True, return_inverse=True, return_counts=True
        )
        common = counts >= _MIN_PAIRS
        rows = words[starts[first[common]][:, None] + np.arange(order)].tolist()
        starts, ids = starts[common[ids]], (np.cumsum(common) - 1)[ids[common[ids]]]
        numbers.append(ids + len(grams))
        texts.append(text_of[starts])
        grams += [tuple(map(vocabulary.__getitem__, row)) for row in rows]
    table = GapTable.of(np.concatenate(numbers), np.concatenate(texts), len(grams), corpus.lengths)
    return grams, table


def _parts(gram: Gram) -> Iterator[Gram]:
    size = len(gram)
    return (gram[start : start + n] for n in range(1, size) for start in range(size - n + 1))


def _finding(grams: Collection[Gram], swaps: Mapping[str, str]) -> Find:
    sizes: dict[str, set[int]] = {}
    for gram in grams:
        sizes.setdefault(gram[0], set()).add(len(gram))

    def find(sample: Sample) -> list[Edit]:
        text, (words, spans) = sample.text, words_in(sample.text)
        keys, flags = (START, *words, END), [False] * (len(words) + 2)
        for n, key in enumerate(keys):
            for size in sizes.get(key, ()):
                if keys[n : n + size] in grams and n + size <= len(keys):
                    flags[n : n + size] = [True] * size
        if not swaps:
            return deletions(text, with_slots_filled(text, flags[1:-1]))
        return [
            Edit(start, end, swaps[word].capitalize() if text[start].isupper() else swaps[word])
            for word, (start, end) in zip(words, spans, strict=True)
            if word in swaps
        ]

    return find


def _without_bystanders(
    grams: dict[Gram, float], carriers: Sequence[Sample], others: Sequence[Sample]
) -> dict[Gram, float]:
    """Drops an n-gram that is one-sided only inside longer phrases, as "if" is in sign-offs."""
    find = _finding(grams, {})
    own, other = (
        Counter(tuple(keys_of(s.text[start:end])) for s in side[:400] for start, end, _ in find(s))
        for side in (carriers, others)
    )
    kept = {gram: net for gram, net in grams.items() if other[gram] < max(3, 0.45 * own[gram])}
    return kept or grams


def _counterparts(
    own: Mapping[Gram, float],
    other: Mapping[Gram, float],
    carriers: Sequence[Sample],
    others: Sequence[Sample],
) -> dict[str, str]:
    """For each single word, the other side's word that has the most similar neighbours."""
    mine, theirs = ([gram[0] for gram in side if len(gram) == 1][:100] for side in (own, other))
    if not mine or not theirs:
        return {}
    a, b = _neighbours(mine, carriers), _neighbours(theirs, others)
    columns = sorted({neighbour for counts in (*a, *b) for neighbour in counts})
    vectors = np.sqrt([[counts[column] for column in columns] for counts in (*a, *b)])
    vectors *= np.log(1 + len(vectors) / np.count_nonzero(vectors, axis=0))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9
    similarity = vectors[: len(a)] @ vectors[len(a) :].T
    swaps = {}
    for word, scores in zip(mine, similarity, strict=True):
        balance = np.array([own[word,] / other[each,] for each in theirs])
        alike = np.array([SequenceMatcher(None, word, each).ratio() for each in theirs])
        scores = scores * np.minimum(balance, 1 / balance) ** 0.25 + 0.3 * (alike >= 0.75)
        if scores.max() >= 0.15 and theirs[scores.argmax()] != NUMBER:
            swaps[word] = theirs[scores.argmax()]
    return swaps


def _neighbours(words: Sequence[str], samples: Sequence[Sample]) -> list[Counter[tuple[int, str]]]:
    counts: dict[str, Counter[tuple[int, str]]] = {word: Counter() for word in words}
    for sample in samples[:1000]:
        keys = [START, *words_in(sample.text)[0], END]
        for n, key in enumerate(keys[1:-1], 1):
            if key in counts:
                counts[key].update([(-1, keys[n - 1]), (1, keys[n + 1])])
    return list(counts.values())
