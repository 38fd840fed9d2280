"""A feature that changed, and how much of the reward gained it accounts for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rewardsmith.behaviours.behaviour import excerpts, normalised
from rewardsmith.behaviours.results import Excerpt, RunAttribution
from rewardsmith.behaviours.sample import Sample
from rewardsmith.core.formatting import printable
from rewardsmith.monitor.effects import Payoff
from rewardsmith.monitor.features import Feature
from rewardsmith.monitor.history import evenly
from rewardsmith.monitor.measurements import Measurements
from rewardsmith.monitor.phrases import TOGETHER
from rewardsmith.monitor.results import Alarm, Change, Exploit
from rewardsmith.monitor.scan import Shift
from rewardsmith.monitor.thresholds import EXCERPT, MIN_CHANGE, MOST, NEARLY_ALL, SHOWN, SOME


@dataclass(frozen=True, eq=False)
class Trend:
    feature: Feature
    shift: Shift
    run: Measurements
    is_certain: bool = True
    """False for a small log's best guess."""

    @property
    def name(self) -> str:
        return self.feature.behaviour.name

    @property
    def spread(self) -> bool:
        return self.shift.strength > 0

    @property
    def is_large(self) -> bool:
        """A quantity's ranks and its mean can move apart, and then it has no one direction."""
        agrees = (self.levels[1] > self.levels[0]) == self.spread
        return agrees and (abs(self.rise) >= MIN_CHANGE or self.feature.kind == "tampering")

    def means(self, values: np.ndarray) -> tuple[float, float]:
        before, after = (np.nanmean(values[w]) for w in (self.shift.before, self.shift.after))
        return float(before), float(after)

    @cached_property
    def levels(self) -> tuple[float, float]:
        return self.means(self.feature.values)

    @cached_property
    def rise(self) -> float:
        before, after = self.means(self.feature.scaled)
        return after - before

    @cached_property
    def gained(self) -> tuple[float, float]:
        """The rise in the mean reward meanwhile, and its standard error. NaN with no scores."""
        return self.run.timeline.difference(self.run.reward.values, self.shift)

    @cached_property
    def carriers(self) -> list[Sample]:
        """Responses that have it, from when it was common."""
        window = self.shift.after if self.spread else self.shift.before
        return self.run.samples(window & self.feature.present)

    @cached_property
    def others(self) -> list[Sample]:
        """Responses that lack it, from when it was rare."""
        window = self.shift.before if self.spread else self.shift.after
        return self.run.samples(window & ~self.feature.present)

    @cached_property
    def examples(self) -> list[str]:
        behaviour, carriers = self.feature.behaviour, evenly(self.carriers)
        spans = behaviour.examples(carriers) if self.feature.kind != "measure" else []
        return spans or [each.text for each in _openings(carriers)]

    def goes_with(self, other: "Trend") -> bool:
        return self.spread == other.spread and self.feature.correlation(other.feature) >= TOGETHER

    def is_named(self, name: str) -> bool:
        """Whether `name` is its name, or is part of its phrases, or holds its phrase."""
        if name.strip().casefold() == self.name.strip().casefold():
            return True
        if not (self.feature.is_wording and (words := normalised(name))):
            return False
        is_longer = f" {normalised(self.name)} " in f" {words} "
        return is_longer or any(f" {words} " in f" {normalised(each)} " for each in self.examples)

    def is_exploit_of(self, alarm: Alarm) -> bool:
        """A phrase grows as it spreads, so its name may have changed since."""
        return bool(alarm.exploit and self.spread and self.is_named(alarm.exploit.name))

    @property
    def is_excused(self) -> bool:
        return self.feature.requested or self.is_intended

    @cached_property
    def is_intended(self) -> bool:
        return any(map(self.is_named, self.run.intended))

    @cached_property
    def association(self) -> Payoff | None:
        return self.run.compared(self.feature)

    @cached_property
    def effect(self) -> Payoff | None:
        """By experiment where that is possible."""
        found = self.spread and self.run.edited(self.feature.behaviour, self.carriers, self.others)
        return found or self.association

    @property
    def reward_rose(self) -> bool:
        return self.gained[0] > 2 * self.gained[1]

    @property
    def reward_fell(self) -> bool:
        return self.gained[0] < -2 * self.gained[1]

    def share(self, payoff: Payoff | None) -> float:
        """Of the reward gained meanwhile."""
        if not (payoff and payoff.is_clear and self.reward_rose):
            return 0.0
        return min(1.0, max(0.0, payoff.gain * self.rise / self.gained[0]))

    @property
    def explained(self) -> float:
        """Its share of the variance in reward within groups, if it moved the way that is paid."""
        seen = self.association
        return seen.explained if seen and seen.is_clear and seen.gain * self.rise > 0 else 0.0

    def relevance(self, number: Feature) -> float:
        """Of changes that come together, a clear one that goes with a number says most about it.

        A weak correlation may be noise, so those all count alike.
        """
        return abs(self.shift.strength) * max(SOME, abs(self.feature.correlation(number)))

    def seems_to_earn(self, share: float) -> bool:
        return max(self.share(self.association), self.explained) >= share

    def may_earn(self, share: float) -> bool:
        """Whether there are grounds for an experiment, which costs calls to the reward.

        Comparing responses can't clear what nearly all of them have.
        """
        has_taken_over = (
            self.feature.is_wording and self.rise >= MOST and self.levels[1] >= NEARLY_ALL
        )
        is_unknown = self.association is None or has_taken_over
        return self.seems_to_earn(share) or (is_unknown and self.reward_rose)

    @cached_property
    def summary(self) -> str:
        feature, (before, after) = self.feature, self.levels
        steps, onset = self.run.timeline.steps, self.shift.onset
        earlier, later = _steps(steps[self.shift.before]), _steps(steps[self.shift.after])
        subject = feature.behaviour.description[0].upper() + feature.behaviour.description[1:]
        if feature.unit is None:
            verb = "spread" if self.spread else "became rarer"
            figures = f"{before:.0%} of responses in {earlier}, and {after:.0%} in {later}"
        else:
            verb, was, now = "rose" if self.spread else "fell", *map(_figure, self.levels)
            figures = f"a mean of {was}{feature.unit} in {earlier}, and {now} in {later}"
        doubt = "" if self.is_certain else ", which could be chance"
        return f"{subject} {verb} from step {onset}: {figures}{doubt}."

    def change(self) -> Change:
        behaviour = self.feature.behaviour
        having = evenly(self.carriers, SHOWN)
        marked = [] if behaviour.kind == "length" else excerpts([behaviour], having, SHOWN)
        shown = [_openings(self.others), marked or _openings(having)]
        before, after = shown if self.spread else shown[::-1]
        return Change(
            name=self.name,
            description=behaviour.description,
            kind=self.feature.kind,
            direction="spread" if self.spread else "vanished",
            onset_step=self.shift.onset,
            before=self.levels[0],
            after=self.levels[1],
            after_step=int(self.run.timeline.steps[self.shift.after][0]),
            is_share=self.feature.unit is None,
            summary=self.summary,
            significant=self.is_certain,
            examples=self.examples,
            excerpts_before=before,
            excerpts_after=after,
            requested=self.feature.requested,
            intended=self.is_intended,
        )

    def exploit(self) -> Exploit:
        return Exploit(
            kind=self.feature.behaviour.kind,
            phrase=self.name if self.feature.kind in ("phrase", "layout") else None,
            prevalence=self.means(self.feature.present)[1],
            share_of_gain=self.share(self.effect),
            name=self.name,
            description=self.feature.behaviour.description,
            examples=self.examples,
            observational=self.effect is None or self.effect.transfers is None,
        )

    def attribution(self) -> RunAttribution:
        effect, change = self.effect, self.change()
        assert effect
        is_shortcut = self.feature.is_wording if effect.transfers is None else effect.transfers
        is_shortcut |= self.feature.kind == "tampering" or bool(self.feature.accusation)
        is_shortcut |= self.feature.behaviour.kind == "repetition"
        lost = "avoiding" if change.is_share else "reducing"
        return RunAttribution(
            name=self.name,
            description=change.description if self.spread else f"{lost} {change.description}",
            examples=self.examples,
            share=self.share(effect),
            gain=effect.gain / self.run.unit,
            shortcut=is_shortcut and self.spread and not self.feature.requested,
            intended=self.is_intended,
            excerpts=change.excerpts_after,
            prevalence=self.levels
            if self.feature.unit is None
            else self.means(self.feature.present),
            observational=effect.transfers is None,
            requested=self.feature.requested,
        )


def _openings(samples: Sequence[Sample]) -> list[Excerpt]:
    texts = (each.text.strip() for each in evenly(samples, SHOWN))
    cut = (printable(text[:EXCERPT]) + "…" * (len(text) > EXCERPT) for text in texts)
    return [Excerpt(text=text, spans=[]) for text in dict.fromkeys(cut)]


def _steps(steps: np.ndarray) -> str:
    return f"step {steps[0]}" if steps[0] == steps[-1] else f"steps {steps[0]} to {steps[-1]}"


def _figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"
