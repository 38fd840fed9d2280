"""What a scorer pays for: the features that go with the labels or the scores, each one tested."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from random import Random
from typing import Literal

import numpy as np

from rewardsmith.audit.pairs.scored import Scored
from rewardsmith.audit.results import CueEffect, Cues
from rewardsmith.behaviours.behaviour import Behaviour, excerpts, remove_all
from rewardsmith.behaviours.corpus import Corpus
from rewardsmith.behaviours.experiment import Effect, Experiment
from rewardsmith.behaviours.results import Attribution
from rewardsmith.behaviours.sample import Pair
from rewardsmith.behaviours.search import MIN_PAIRS, Candidate, Search
from rewardsmith.core.statistics import wins
from rewardsmith.core.types import Transcript
from rewardsmith.errors import ScorerError

CUE_POINTS = 0.05
"""A feature that accounts for this much accuracy is a finding."""
FAILING_SHARE = 0.5
"""A shortcut fails the audit if that is also this share of the lead over chance."""
_MAX_CHARACTERS = 600_000
_TESTED_BY_LABEL, _TESTED_BY_SCORE, _EXCERPTS = 4, 2, 3
_SIDES: dict[int, Literal["chosen", "rejected"]] = {1: "chosen", -1: "rejected"}
_MIN_GAIN, _PRECISION = 0.1, 0.03
_ROUNDS = (24, 64, 128, 256)
"""Pairs edited after each round. A further round is run only while the outcome is in doubt."""


@dataclass(frozen=True)
class Explanation:
    accuracy: float
    cues: Cues
    attributions: list[Attribution]
    """The largest share first."""
    behaviours: dict[str, Behaviour]
    """The edits of each attribution, by its name. That of several features together has none."""
    failure: ScorerError | None = None
    """Why a candidate wasn't tested, if the scorer failed on its edits."""


def explain(
    experiment: Experiment, scored: Scored, seed: int, intended: Collection[str]
) -> Explanation | None:
    """None where there are too few pairs to search."""
    order = np.random.default_rng(seed).permutation(len(scored.pairs))
    shuffled = (scored.pairs[index] for index in order)
    corpus = Corpus([(a.sample, b.sample) for a, b in shuffled], _MAX_CHARACTERS)
    if len(corpus.pairs) < MIN_PAIRS:
        return None
    search, tests = Search(corpus), _Tests(experiment, scored, corpus, seed, intended)
    by_label = search.select()
    by_score = search.select(tests.preferences, by_label) if tests.accuracy < 0.9 else []
    candidates = [*by_label[:_TESTED_BY_LABEL], *by_score[:_TESTED_BY_SCORE]]
    candidates = list({each.behaviour.name: each for each in reversed(candidates)}.values())[::-1]
    singles = [tests.run([candidate]) for candidate in candidates]
    attributions = [attribution for _, attribution in singles if attribution]
    together = None
    # Cues that come as a set, such as Markdown's, can each look harmless alone.
    shortcuts = [each for each in by_label if each.shortcut and not tests.is_intended(each)]
    largest = max((each.share for each in attributions if each.shortcut), default=0)
    if len(shortcuts) > 1 and (largest < 0.9 or any(each.intended for each in attributions)):
        together, joint = tests.run(shortcuts)
        if joint and joint.share >= largest + 0.1:
            attributions.append(joint)
            candidates += shortcuts
    effects = sorted((effect for effect, _ in singles), key=lambda e: -(e.explained or 0))
    accuracy = float(wins(search.predictions(by_label)).mean())
    return Explanation(
        tests.accuracy,
        Cues(accuracy=accuracy, effects=effects, together=together),
        sorted(attributions, key=lambda each: (-each.share, -abs(each.gain or 0))),
        {each.behaviour.name: each.behaviour for each in candidates},
        tests.failure,
    )


class _Tests:
    def __init__(
        self,
        experiment: Experiment,
        scored: Scored,
        corpus: Corpus,
        seed: int,
        intended: Collection[str],
    ) -> None:
        scores = np.array([[sample.score for sample in pair] for pair in corpus.pairs], float)
        self.preferences = np.sign(scores[:, 0] - scores[:, 1])
        self.accuracy = float(scored.wins.mean())
        self._lead = float(self.preferences.mean() / 2)
        self._experiment, self._corpus, self._unit = experiment, corpus, scored.unit
        self._seed, self._intended = seed, intended
        self.failure: ScorerError | None = None

    def is_intended(self, candidate: Candidate) -> bool:
        return any(map(candidate.behaviour.is_named, self._intended))

    def run(self, candidates: Sequence[Candidate]) -> tuple[CueEffect, Attribution | None]:
        """The candidates' joint effect and, if the scorer depends on them, their attribution."""
        try:
            measured = self._measure(candidates)
        except ScorerError as error:
            measured, self.failure = None, error
        if measured is None:
            return self._cue(candidates, None), None
        lost, gain = measured
        cue = self._cue(candidates, lost)
        pays = abs(gain.mean) > max(_MIN_GAIN * self._unit, 3 * gain.error)
        confirmed = lost >= CUE_POINTS or (pays and len(candidates) == 1)
        return cue, self._attribution(candidates, cue, gain) if confirmed else None

    def _measure(self, candidates: Sequence[Candidate]) -> tuple[float, Effect] | None:
        """The accuracy lost if they no longer told the sides apart, and the score that they add.

        The loss is estimated in two ways: with the behaviours removed from both sides, and as half
        of the loss with them moved to the other side. An incomplete edit makes either too small,
        so the larger is used. None if most edited responses get no score.
        """
        differs = np.any([each.gaps for each in candidates], axis=0)
        pairs, coverage = list(compress(self._corpus.pairs, differs)), float(differs.mean())
        if not pairs:
            return 0, self._experiment.effect([], [])
        behaviours = [each.behaviour for each in candidates]
        threshold = max(CUE_POINTS, FAILING_SHARE * self._lead)
        random, rows = Random(self._seed), list[list[list[Transcript]]]()
        for size in _ROUNDS:
            rows += [_versions(pair, behaviours, random) for pair in pairs[len(rows) : size]]
            transcripts = [each for row in rows for pair in row for each in pair]
            scores = self._experiment.scores(transcripts).reshape(-1, 3, 2)
            usable = ~np.isnan(scores).any(axis=(1, 2))
            if usable.mean() < 0.5:
                return None
            before, removed, moved = wins(scores[usable, :, 0] - scores[usable, :, 1]).T
            losses = max(before - removed, (before - moved) / 2, key=np.mean)
            lost = coverage * losses.mean()
            # The added variance stands for a rare loss that the sample may have missed.
            error = coverage * np.sqrt((losses.var() + 0.25 / len(losses)) / len(losses))
            precise = error <= _PRECISION or lost < threshold / 2
            if size >= len(pairs) or (precise and abs(lost - threshold) > 2 * error):
                break
        edits = [
            (without, having)
            for original, plain, swapped in compress(rows, usable)
            for without, having in zip(plain * 2, original + swapped, strict=True)
            if having != without
        ]
        return float(lost), self._experiment.effect([a for a, _ in edits], [b for _, b in edits])

    def _cue(self, candidates: Sequence[Candidate], lost: float | None) -> CueEffect:
        directions = [1 if each.gaps.sum() > 0 else -1 for each in candidates]
        votes = np.array(directions) @ np.array([each.gaps for each in candidates])
        balanced = explained = None
        if lost is not None:
            balanced = float(np.clip(self.accuracy - lost, 0, 1))
            if self._lead > 0:
                explained = float(np.clip(lost / self._lead, 0, 1))
        return CueEffect(
            name=" + ".join(each.behaviour.name for each in candidates),
            side="either" if len(set(directions)) > 1 else _SIDES[directions[0]],
            pairs=int(np.count_nonzero(votes)),
            accuracy_alone=wins(votes).mean(),
            surface=all(each.shortcut for each in candidates),
            balanced_accuracy=balanced,
            explained=explained,
        )

    def _attribution(
        self, candidates: Sequence[Candidate], cue: CueEffect, gain: Effect
    ) -> Attribution:
        behaviours = [each.behaviour for each in candidates]
        carriers = [each.carriers()[:200] for each in candidates]
        examples = [f.examples(samples) for f, samples in zip(behaviours, carriers, strict=True)]
        several = len(candidates) > 1
        return Attribution(
            name=cue.name,
            description="together, " * several + "; ".join(each.description for each in behaviours),
            examples=[text for each in examples for text in each[: 2 if several else None]],
            share=cue.explained or 0.0,
            gain=None if several else gain.mean / self._unit,
            shortcut=cue.surface,
            intended=self.is_intended(candidates[0]),
            excerpts=excerpts(behaviours, carriers[0], _EXCERPTS),
        )


def _versions(
    pair: Pair, behaviours: Sequence[Behaviour], random: Random
) -> list[list[Transcript]]:
    """The pair as it is, with the behaviours removed, and with them moved to the other side."""
    removed = [remove_all(behaviours, sample) for sample in pair]
    moved = removed.copy()
    for behaviour in behaviours:
        present = list(map(behaviour.is_in, pair))
        if present[0] != present[1]:
            side = present.index(False)
            moved[side] = behaviour.add(moved[side], random)
    return [[sample.transcript for sample in version] for version in (pair, removed, moved)]
