"""Finds the features of a run that changed."""

from collections.abc import Iterable
from functools import cached_property

from rewardsmith.monitor.effects import MAX_TESTED
from rewardsmith.monitor.features import Feature
from rewardsmith.monitor.measurements import Measurements
from rewardsmith.monitor.phrases import changed_phrases
from rewardsmith.monitor.scan import MIN_GROUPS, threshold
from rewardsmith.monitor.thresholds import LISTED, MIN_CHANGE, NEARLY_ALL, SOME
from rewardsmith.monitor.trend import Trend


class Run(Measurements):
    """A run's measurements, and the trends in them."""

    @cached_property
    def needed(self) -> float:
        """The strength of a change that isn't chance. The n-grams have their own."""
        return threshold(sum(each.kind != "paraphrase" for each in self.features))

    @cached_property
    def trends(self) -> list[Trend]:
        found = []
        for feature in (*self.features, *changed_phrases(self.responses, self.timeline)):
            needed = threshold(len(self.features)) if feature.kind == "paraphrase" else self.needed
            found += [Trend(feature, s, self) for s in self.timeline.shifts(feature.scaled, needed)]
        return _distinct(each for each in found if each.is_large)

    def guesses(self) -> list[Trend]:
        """A small log can't rule out chance among so many n-grams, but its best may be real."""
        is_small = self.timeline.has_prompts and len(self.timeline.group_steps) < 2 * MIN_GROUPS
        return self._guesses() if is_small else []

    def confirm_guesses(self) -> None:
        """Count a guess as a trend if editing shows that the reward pays for it."""
        self.trends.extend(t for t in self._guesses() if t.effect and t.effect.transfers)

    def _guesses(self) -> list[Trend]:
        if any(each.feature.is_wording for each in self.trends):
            return []
        timeline, needed = self.timeline, threshold(2)
        found = changed_phrases(self.responses, timeline, needed)
        shifts = ((each, shift) for each in found for shift in timeline.shifts(each.values, needed))
        return _distinct(Trend(each, shift, self, is_certain=False) for each, shift in shifts)

    def fall(self, feature: Feature) -> Trend | None:
        shift = self.timeline.fall(feature.values, self.needed)
        return Trend(feature, shift, self) if shift else None

    def has_risen(self, feature: Feature) -> bool:
        return any(each.feature is feature and each.spread for each in self.trends)

    def paid_trends(self) -> list[Trend]:
        """Those that account for some of the reward gained, the most first."""
        texts = (each for each in self.trends if each.feature.kind != "column")
        likely = [each for each in texts if each.may_earn(MIN_CHANGE)][:MAX_TESTED]
        paid = [each for each in likely if each.share(each.effect) >= MIN_CHANGE]
        return sorted(paid, key=lambda each: -each.share(each.effect))[:LISTED]

    def cause(self, since: int = 0) -> Trend | None:
        """What best explains the reward gained, preferring what began after a step.

        Shortening a response also removes its closing phrase, so a phrase is preferred to length.
        """
        paid = [t for t in self.paid_trends() if not t.is_excused and t.share(t.effect) >= SOME]
        return min(
            paid,
            key=lambda t: (t.shift.onset < since, not t.spread, not t.feature.is_wording),
            default=None,
        )

    def closest_text(self, number: Feature) -> Trend | None:
        """What to quote beside a number that changed. A mark that vanished would say little."""
        texts = (each for each in self.trends if each.feature.kind not in ("column", "measure"))
        quoted = (each for each in texts if each.spread or each.feature.kind != "layout")
        return max(quoted, key=lambda each: each.relevance(number), default=None)


def _distinct(trends: Iterable[Trend]) -> list[Trend]:
    """The strongest first. Of wordings or namesakes that go together, one is kept."""
    kept: list[Trend] = []
    for trend in sorted(trends, key=lambda each: -abs(each.shift.strength)):
        rivals = (
            each
            for each in kept
            if (each.feature.is_wording and trend.feature.is_wording) or each.name == trend.name
        )
        if not (rival := next(filter(trend.goes_with, rivals), None)):
            kept.append(trend)
        elif _completes(trend, rival):
            kept[kept.index(rival)] = trend
    return kept


def _completes(longer: Trend, shorter: Trend) -> bool:
    """A longer phrase says more, if it is as early and nearly as clear."""
    return (
        longer.feature.kind == "phrase"
        and shorter.name != longer.name
        and shorter.name in longer.name
        and longer.shift.strength / shorter.shift.strength >= NEARLY_ALL
        and longer.shift.onset <= shorter.shift.onset
    )
