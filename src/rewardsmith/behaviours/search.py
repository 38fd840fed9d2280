"""Selecting, from every family's proposals, a few behaviours that aren't copies of each other."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from rewardsmith.behaviours.behaviour import remove_all
from rewardsmith.behaviours.characters import Characters
from rewardsmith.behaviours.corpus import FOLDS, Corpus, Evidence, GapTable, gaps_in, lengths_of
from rewardsmith.behaviours.phrases import Phrases
from rewardsmith.behaviours.proposals import MIN_PURITY, Family, Proposal
from rewardsmith.behaviours.rules import Rules
from rewardsmith.behaviours.sample import Pair, Sample
from rewardsmith.behaviours.word_classes import WordClasses
from rewardsmith.core.statistics import sigmoid

FAMILIES: Sequence[Callable[[Corpus], Family]] = (Rules, Characters, Phrases, WordClasses)
MIN_PAIRS = 40
"""With fewer pairs than this, don't search."""
_MAX_BUILT, _MAX_SELECTED, _COMPARED_PAIRS = 24, 6, 100
_CACHED = 4096
_SURVIVING = 0.55
"""A behaviour is redundant if removing others leaves less than this share of its z."""
_WORDING_PURITY = 0.8
"""Wording that is less one-sided than this is a taste that the labellers had, not a leak."""


class Candidate:
    """A behaviour that goes with the target. Whether a scorer uses it takes an experiment."""

    def __init__(self, proposal: Proposal, corpus: Corpus, signs: np.ndarray) -> None:
        behaviour = proposal.build()
        self.behaviour = replace(behaviour, find=lru_cache(_CACHED)(behaviour.find))
        self.direction, self.corpus, self._signs = proposal.direction, corpus, signs
        self._fitted_gaps = proposal.held_out_gaps
        self.shortcut = behaviour.keeps_meaning
        """Whether it is style rather than content."""
        if self.shortcut and self._fitted_gaps is not None:
            # Purity is by the labels. By a scorer's own preference, what it likes is always pure.
            purity = _evidence(self._fitted_gaps, corpus.lengths).purity[0]
            self.shortcut = bool(purity >= _WORDING_PURITY)

    @cached_property
    def gaps(self) -> np.ndarray:
        """`gaps_of` the behaviour, for each pair. Lazy, since it reads the whole corpus."""
        return gaps_in(self.corpus.pairs, self.behaviour.find, self.corpus.lengths)

    @property
    def held_out_gaps(self) -> np.ndarray:
        """The same, but with no pair counted by a behaviour that was fitted on it."""
        return self.gaps if self._fitted_gaps is None else self._fitted_gaps

    def carriers(self) -> list[Sample]:
        """The responses that have more of the behaviour, and are on its usual side."""
        return self.corpus.side(self.gaps * (self.gaps * np.sign(self.gaps.sum() or 1) > 0))

    def adds_to(self, others: Sequence["Candidate"]) -> bool:
        """Whether it still goes with the target once the others are removed from the text."""
        # Content never displaces a shortcut, since only a shortcut can fail an audit.
        removed = [other.behaviour for other in others if other.shortcut or not self.shortcut]
        pairs = [(remove_all(removed, a), remove_all(removed, b)) for a, b in self._compared]
        return self._strength(pairs) >= max(2, _SURVIVING * self._z)

    @cached_property
    def _compared(self) -> list[Pair]:
        """Enough pairs to compare it with others, each with the behaviour's side first."""
        pairs: list[Pair] = []
        differing = 0
        for pair, sign in zip(self.corpus.pairs, self._signs * self.direction, strict=True):
            differs = self.behaviour.count(pair[0]) != self.behaviour.count(pair[1])
            # Removing another behaviour may uncover this one, so pairs without it count too.
            if sign and (differs or len(pairs) < 4 * _COMPARED_PAIRS):
                pairs.append(pair if sign > 0 else (pair[1], pair[0]))
                if (differing := differing + differs) == _COMPARED_PAIRS:
                    break
        return pairs

    @cached_property
    def _z(self) -> float:
        return self._strength(self._compared)

    def _strength(self, pairs: Sequence[Pair]) -> float:
        lengths = lengths_of(pairs)
        evidence = _evidence(gaps_in(pairs, self.behaviour.find, lengths), lengths)
        one_sided = evidence.net[0] > 0 and evidence.purity[0] >= MIN_PURITY - 0.03
        return float(evidence.z[0]) if one_sided else 0.0


class Search:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self._families = corpus, [make(corpus) for make in FAMILIES]

    def select(
        self,
        signs: np.ndarray | None = None,
        known: Sequence[Candidate] = (),
        *,
        only_shortcuts: bool = False,
    ) -> list[Candidate]:
        """The behaviours that go with the pairs' order beyond length, the strongest first.

        `signs` gives a second target on the same pairs, such as a scorer's preference: 1 where it
        agrees with the order, -1 where not, and 0 for a tie. It leaves out what `known` explains.
        """
        signs = np.ones(len(self.corpus.pairs)) if signs is None else signs
        proposals = [each for family in self._families for each in family.propose(signs)]
        proposals.sort(key=lambda proposal: -proposal.strength)
        selected: list[Candidate] = []
        for proposal in proposals[:_MAX_BUILT]:
            built = Candidate(proposal, self.corpus, signs)
            if (built.shortcut or not only_shortcuts) and built.adds_to([*known, *selected]):
                selected.append(built)
            if len(selected) == _MAX_SELECTED:
                break
        # "!" may come before "Hope this helps!", which then explains it.
        for built in selected.copy():
            if not built.adds_to([*known, *(other for other in selected if other is not built)]):
                selected.remove(built)
        return selected

    def predictions(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Each pair's held-out logit, by a Bradley-Terry model of length and the candidates."""
        lengths, folds = np.log(self.corpus.lengths), self.corpus.folds
        gaps = np.c_[lengths[:, 0] - lengths[:, 1], *(each.held_out_gaps for each in candidates)]
        logits = np.zeros(len(gaps))
        for fold in range(FOLDS):
            logits[folds == fold] = gaps[folds == fold] @ _fit(gaps[folds != fold])
        return logits


def _evidence(gaps: np.ndarray, lengths: np.ndarray) -> Evidence:
    return GapTable.of_gaps(gaps[None], lengths).evidence(np.ones(len(gaps)))


def _fit(gaps: np.ndarray) -> np.ndarray:
    """Ridge logistic regression by Newton's method, since scikit-learn takes seconds to import."""
    weights, ridge = np.zeros(gaps.shape[1]), np.eye(gaps.shape[1])
    for _ in range(12):
        chance = sigmoid(gaps @ weights)
        curvature = (gaps.T * chance * (1 - chance)) @ gaps + ridge
        weights += np.linalg.solve(curvature, gaps.T @ (1 - chance) - weights)
    return weights
