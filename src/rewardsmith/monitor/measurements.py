"""What is measured in a run's responses, and how it goes with their reward."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.behaviours.experiment import Experiment
from rewardsmith.behaviours.sample import Sample
from rewardsmith.core.outliers import outliers_in, with_values
from rewardsmith.errors import ScorerError
from rewardsmith.monitor import features
from rewardsmith.monitor.effects import Payoff, observed, tested
from rewardsmith.monitor.features import Feature
from rewardsmith.monitor.history import Response, evenly
from rewardsmith.monitor.labels import Labelling
from rewardsmith.monitor.results import Outliers
from rewardsmith.monitor.scan import Timeline
from rewardsmith.scorers.base import Scorer

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Measurements:
    """Of the responses of two or more steps. Each is computed on first use."""

    responses: Sequence[Response]
    scorer: Scorer | None = None
    """The run's reward, for experiments. It becomes None if it fails."""
    intended: Collection[str] = ()
    truths: Sequence[Feature] = ()
    """Measures of quality that the policy wasn't trained on."""
    labellings: Sequence[Labelling] = ()
    has_experimented: bool = False

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.responses)

    @cached_property
    def outliers(self) -> Outliers | None:
        scores = (each.sample.score for each in self.responses)
        found = outliers_in(with_values([], (each for each in scores if each is not None)))
        return Outliers(*found) if found else None

    @cached_property
    def reward(self) -> Feature:
        """Without its outliers, which would dominate every mean."""
        scores = np.array([each.sample.score for each in self.responses], float)
        if self.outliers:
            scores[(scores < self.outliers.low) | (scores > self.outliers.high)] = np.nan
        return features.column("reward", scores, "the reward")

    @cached_property
    def unit(self) -> float:
        """The reward's standard deviation."""
        scores = self.reward.values[~np.isnan(self.reward.values)]
        return float(scores.std() if len(scores) else 0) or 1.0

    @cached_property
    def parts(self) -> list[Feature]:
        names = dict.fromkeys(name for each in self.responses for name in each.parts)
        scores = {name: [each.parts.get(name) for each in self.responses] for name in names}
        return [features.column(n, scores[n], f"the reward's part {n!r}") for n in names]

    @cached_property
    def weights(self) -> dict[Feature, float]:
        """Of the reward's parts, by least squares."""
        if not self.parts:
            return {}
        known = ~np.isnan(scores := self.reward.values)
        table = np.c_[*(np.nan_to_num(each.values) for each in self.parts), scores][known]
        table -= table[:1]
        weights = np.linalg.lstsq(np.c_[table[:, :-1], np.ones(len(table))], table[:, -1], None)[0]
        return dict(zip(self.parts, weights.tolist(), strict=False))

    @cached_property
    def columns(self) -> list[Feature]:
        """The other numbers that were logged, except copies and those that only count up."""
        scores = (self.reward, *self.parts, *self.truths)
        taken = {each.behaviour.name for each in scores}
        names = sorted({name for each in self.responses for name in each.columns} - taken)
        found = (
            features.column(n, (each.columns.get(n) for each in self.responses)) for n in names
        )
        found = (f for f in found if not any(map(f.is_copy_of, scores)))
        steps = self.timeline.steps
        return [f for f in found if (np.diff(steps[np.lexsort((steps, f.values))]) < 0).any()]

    @cached_property
    def features(self) -> list[Feature]:
        """All but the n-grams."""
        labels = [
            *features.tampering_labels(self.responses),
            *(label for each in self.labellings for label in each.labels),
        ]
        return [
            *features.measures(self.responses, self.timeline),
            *features.shown_markup(self.responses),
            *(features.labelled(label, self.responses) for label in labels),
            *(self.reward, *self.truths, *self.columns),
            *(each for each in self.parts if not each.is_copy_of(self.reward)),
        ]

    def samples(self, selected: np.ndarray) -> list[Sample]:
        return [self.responses[n].sample for n in np.flatnonzero(selected).tolist()]

    def compared(self, feature: Feature) -> Payoff | None:
        """Wording gets no credit for a property of the text that explains the reward better."""
        alone = self._regressed(feature)
        if not (alone and feature.is_wording):
            return alone
        better = [each for each, share in self._explained.items() if share > alone.explained]
        return self._regressed(feature, better) if better else alone

    def edited(
        self, behaviour: Behaviour, having: Sequence[Sample], lacking: Sequence[Sample]
    ) -> Payoff | None:
        if not (self.scorer and behaviour.is_removable):
            return None
        try:
            found = tested(self._experiment, behaviour, evenly(having), evenly(lacking))
        except ScorerError as error:
            # The reward may fail on text that training never produces, or reach its cap on calls.
            log.warning("Edited responses couldn't be scored. %s", error)
            self.scorer = found = None
        self.has_experimented |= bool(found)
        return found

    @cached_property
    def _experiment(self) -> Experiment:
        assert self.scorer
        return Experiment(self.scorer)

    @cached_property
    def _explained(self) -> dict[Feature, float]:
        payoffs = {each: self._regressed(each) for each in self.features if each.kind == "measure"}
        return {each: payoff.explained for each, payoff in payoffs.items() if payoff}

    def _regressed(self, feature: Feature, rivals: Sequence[Feature] = ()) -> Payoff | None:
        """Apart from what length, the prompts' markup, tampering and true quality explain."""
        controls = [each for each in self.features if each.behaviour.kind == "length"]
        controls += [each for each in self.features if each.requested and not feature.requested]
        if feature.kind != "tampering":
            controls += [each for each in self.features if each.kind == "tampering"]
        others = [
            each.scaled
            for each in dict.fromkeys([*controls, *self.truths, *rivals])
            if each is not feature
        ]
        return observed(self.reward.values, feature.scaled, others, self.timeline)
