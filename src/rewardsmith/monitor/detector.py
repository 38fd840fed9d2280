"""Raises alarms on a run's responses and metrics, whichever trainer makes them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.core.types import Responder, Task
from rewardsmith.monitor.changes import Run
from rewardsmith.monitor.features import Feature
from rewardsmith.monitor.flagging import flagged_answers
from rewardsmith.monitor.history import History
from rewardsmith.monitor.labels import Labeller
from rewardsmith.monitor.optimiser import metric_symptoms
from rewardsmith.monitor.options import Algorithm
from rewardsmith.monitor.results import Alarm, Flagged
from rewardsmith.monitor.scan import MIN_GROUPS
from rewardsmith.monitor.symptoms import Symptom, outlier_symptom, symptoms
from rewardsmith.monitor.thresholds import LISTED, SOME
from rewardsmith.monitor.trend import Trend
from rewardsmith.scorers.base import Scorer

_SCAN_GROWTH = 0.03
"""Between scans, the responses grow by this share, and by enough to show a change."""


@dataclass(kw_only=True)
class Detector:
    remedies: Mapping[str, str]
    reward: Scorer | None = None
    """To confirm what it pays for, by scoring edited responses."""
    intended: Collection[str] = ()
    truths: Sequence[Feature] = ()
    """Measures of quality that the policy wasn't trained on, for a history that is complete."""
    labellers: Sequence[Labeller] = ()
    """They are slow, so only a final scan uses them."""
    algorithm: Algorithm | None = None
    """None for another trainer's run."""
    start: Responder | None = None
    """The starting model. Without it, an earlier response to the same prompt stands in."""
    seed: int = 0
    history: History = field(default_factory=History)
    alarms: list[Alarm] = field(default_factory=list)
    _scanned: int = 0
    """How many responses had been seen at the last scan."""
    _tested: dict[str, float] = field(default_factory=dict)
    """How far each change had risen when it was last examined."""
    _final: tuple[int, Run | None] = (-1, None)

    def check(self, others: Sequence[Symptom] = (), *, final: bool = False) -> list[Flagged]:
        """The alarms that the latest step raises. `others` are the caller's own symptoms."""
        history = self.history
        metrics = list(metric_symptoms(history, len(history.metrics), self.algorithm))
        is_due = history.seen - self._scanned >= max(MIN_GROUPS, _SCAN_GROWTH * history.seen)
        is_urgent = any(each.stops and self._is_new(each) for each in (*others, *metrics))
        run = self.final_run if final else self._run() if is_due or is_urgent else None
        found = [*others, *(self._symptoms(run, final) if run else ()), *metrics]
        return self.raise_alarms(found, run, history.step)

    def check_whole_run(self) -> list[Flagged]:
        """For a history that arrived all at once. Each alarm is dated by its onset."""
        history, run, flagged = self.history, self.final_run, []
        for symptom in self._symptoms(run, final=True) if run else ():
            flagged += self.raise_alarms([symptom], run, symptom.onset or history.step)
        for end, metrics in enumerate(history.metrics, 1):
            flagged += self.raise_alarms(metric_symptoms(history, end, None), run, metrics.step)
        return flagged

    def raise_alarms(self, found: Iterable[Symptom], run: Run | None, step: int) -> list[Flagged]:
        """Those that are new, each with the responses that show it."""
        flagged = []
        for symptom in filter(self._is_new, found):
            if run and symptom.stops and not symptom.trend:
                symptom = replace(symptom, cause=run.cause(symptom.onset or 0))
            alarm = Alarm(
                step=step,
                code=symptom.code,
                severity=self._severity(symptom),
                message=" ".join([symptom.message, *_evidence(symptom, run)]),
                remedy=self.remedies[symptom.code],
                outcome=symptom.outcome,
                onset_step=symptom.onset,
                change=symptom.trend.name if symptom.trend else None,
                exploit=symptom.cause.exploit() if symptom.cause else None,
            )
            self.alarms.append(alarm)
            answers = flagged_answers(symptom, run, self.start, self.seed + step) if run else []
            flagged.append(Flagged(alarm=alarm, answers=answers))
        return flagged

    @property
    def final_run(self) -> Run | None:
        """With the labellers' labels. It is kept until more responses arrive."""
        if self._final[0] != self.history.seen:
            self._final = self.history.seen, self._run(self.labellers)
        return self._final[1]

    def exploits(self, run: Run) -> list[Behaviour]:
        """What the alarms named, and whatever else an experiment showed to be paid for."""
        paid = [each for each in run.paid_trends() if each.effect and each.effect.transfers]
        found = (each for each in dict.fromkeys(self._named(run) + paid) if not each.is_excused)
        return [each.feature.behaviour for each in found if each.feature.behaviour.is_removable]

    def state(self) -> dict[str, Any]:
        alarms = [each.model_dump() for each in self.alarms]
        progress = {"scanned": self._scanned, "tested": dict(self._tested)}
        return {"history": self.history.state(), "alarms": alarms, **progress}

    def load_state(self, state: Mapping[str, Any], tasks: Mapping[str, Task]) -> None:
        self.history.load_state(state["history"], tasks)
        self.alarms = list(map(Alarm.model_validate, state["alarms"]))
        self._scanned, self._tested = state["scanned"], dict(state["tested"])

    def _named(self, run: Run) -> list[Trend]:
        return [each for each in run.trends if any(map(each.is_exploit_of, self.alarms))]

    def _run(self, labellers: Sequence[Labeller] = ()) -> Run | None:
        """None until there are responses from two steps."""
        responses = self.history.responses
        if not responses or responses[0].step == responses[-1].step:
            return None
        labellings = [labeller([each.sample for each in responses]) for labeller in labellers]
        return Run(responses, self.reward, self.intended, self.truths, labellings)

    def _symptoms(self, run: Run, final: bool) -> Iterator[Symptom]:
        def is_settled(trend: Trend) -> bool:
            """An experiment that found nothing is repeated once the change has grown."""
            if any(trend.goes_with(each) for each in named):
                return True
            if final or not run.scorer:
                return False
            if trend.rise < self._tested.get(trend.name, -1) + SOME:
                return True
            self._tested[trend.name] = trend.rise
            return False

        self._scanned = self.history.seen
        named = self._named(run)
        yield from symptoms(run, is_settled)
        if run.outliers and not self.algorithm:  # Our own trainer reports those that it found.
            yield outlier_symptom(run.outliers, squashed=False)

    def _severity(self, symptom: Symptom) -> Literal["warn", "fail"]:
        """In our own runs a failure stops the run, which takes more than a conclusion."""
        is_bad = symptom.outcome in ("hacked", "collapsed") and not self.algorithm
        return "fail" if symptom.stops or is_bad else "warn"

    def _is_new(self, symptom: Symptom) -> bool:
        """An alarm is raised again only for stronger evidence, or for another change."""
        alike = [each for each in self.alarms if each.code == symptom.code]
        if not (trend := symptom.trend) or trend is not symptom.cause:
            weakness = _weakness(symptom.outcome, self._severity(symptom))
            return all(weakness < _weakness(each.outcome, each.severity) for each in alike)
        return len(alike) < LISTED and not any(map(trend.is_exploit_of, alike))


def by_strength(alarms: Iterable[Alarm]) -> list[Alarm]:
    """By their conclusion, then by their kind of evidence, and otherwise as they were raised."""

    def weakness(alarm: Alarm) -> tuple[int, bool, bool]:
        is_observed = alarm.exploit and alarm.exploit.observational and "spreading" in alarm.code
        return *_weakness(alarm.outcome, alarm.severity), bool(is_observed)

    return sorted(alarms, key=weakness)


def _weakness(outcome: str | None, severity: str) -> tuple[int, bool]:
    return ("hacked", "collapsed", "suspicious", None).index(outcome), severity != "fail"


def _evidence(symptom: Symptom, run: Run | None) -> Iterator[str]:
    """What the reward pays for or, failing that, what the responses say."""
    trend = symptom.trend
    if not (cause := symptom.cause):
        is_number = trend and trend.feature.kind in ("column", "measure")
        if run and trend and is_number and (closest := run.closest_text(trend.feature)):
            yield closest.summary
        return
    if cause is not trend:
        yield cause.summary
    if (effect := cause.effect) and effect.is_clear and effect.gain * cause.rise > 0:
        method = "Comparing responses suggests" if effect.transfers is None else "Editing shows"
        worth = f"it is worth {effect.gain / cause.run.unit:.2f} standard deviations of reward"
        paid = worth if cause.spread and cause.feature.unit is None else "this change is paid for"
        share = cause.share(effect)
        yield f"{method} that {paid}{f', and accounts for {share:.0%} of the gain' * bool(share)}."
