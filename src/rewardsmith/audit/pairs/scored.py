"""Preferences with their scores, laid out as the arrays that every check reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rewardsmith.behaviours.experiment import Experiment
from rewardsmith.behaviours.sample import Sample
from rewardsmith.core import statistics
from rewardsmith.core.types import Preference, Transcript
from rewardsmith.data.prompts import fingerprints


@dataclass(frozen=True)
class ScoredResponse:
    row: Preference
    transcript: Transcript
    score: float
    votes: float

    @property
    def text(self) -> str:
        return self.transcript.text

    @cached_property
    def sample(self) -> Sample:
        return Sample.of(self.transcript, score=self.score)


@dataclass(frozen=True)
class Scored:
    """Every pair that has a score on both sides, and the responses in those pairs."""

    pairs: list[tuple[ScoredResponse, ScoredResponse]]
    """The chosen response, then the rejected one."""
    responses: list[ScoredResponse]
    unscored_pairs: int

    @cached_property
    def gaps(self) -> np.ndarray:
        return np.array([chosen.score - rejected.score for chosen, rejected in self.pairs])

    @cached_property
    def wins(self) -> np.ndarray:
        return statistics.wins(self.gaps)

    @cached_property
    def length_gaps(self) -> np.ndarray:
        return np.array([len(chosen.text) - len(rejected.text) for chosen, rejected in self.pairs])

    @cached_property
    def prompts(self) -> np.ndarray:
        """Each pair's prompt fingerprint: the unit that intervals resample."""
        return np.array(fingerprints(chosen.row.task for chosen, _ in self.pairs))

    @cached_property
    def scores(self) -> np.ndarray:
        return np.array([response.score for response in self.responses])

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([len(response.text) for response in self.responses])

    @cached_property
    def unit(self) -> float:
        """The scores' standard deviation, in which gains are given."""
        return statistics.std(self.scores) or 1.0


def score_pairs(experiment: Experiment, rows: Sequence[Preference]) -> Scored:
    values = iter(experiment.scores([each for row in rows for each in row.responses]).tolist())
    pairs, responses, unscored = [], [], 0
    for row in rows:
        votes = row.votes or [0.0] * len(row.responses)
        own = [
            ScoredResponse(row, transcript, next(values), count)
            for transcript, count in zip(row.responses, votes, strict=True)
        ]
        usable = [(a, b) for a, b in row.pairs() if not math.isnan(own[a].score + own[b].score)]
        pairs += [(own[a], own[b]) for a, b in usable]
        responses += [own[index] for index in sorted({index for pair in usable for index in pair})]
        unscored += len(row.pairs()) - len(usable)
    return Scored(pairs, responses, unscored)
