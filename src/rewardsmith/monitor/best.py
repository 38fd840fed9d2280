"""The judge's evaluations of one of our own runs, which choose best/."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

from rewardsmith.core.outliers import clip_outliers
from rewardsmith.core.results import Record
from rewardsmith.core.statistics import wins
from rewardsmith.monitor.history import History
from rewardsmith.monitor.results import Evaluation
from rewardsmith.monitor.symptoms import Symptom
from rewardsmith.monitor.thresholds import FEW_RESPONSES, SAMPLE_SIZE, SOME
from rewardsmith.scorers.judge import Margins

# In standard errors. The peak is the best of many noisy evaluations, so 2 would stop good runs.
_Z_CERTAIN, _Z_LIKELY = 4.0, 2.5
# A step samples from the weights before its update, so a peak's reward is known only later.
_REWARD_LAG = 2


class Peak(Record):
    """The best evaluation so far. The default is the starting model, whose gain is 0."""

    step: int = 0
    gain: float = 0.0
    margins: Margins | None = None

    def is_above(self, margins: Margins, z: float) -> bool:
        """A paired test, so that the prompts' difficulty cancels out."""
        pairs = zip(self.margins or [0.0] * len(margins), margins, strict=True)
        drops = [then - now for then, now in pairs if then is not None and now is not None]
        fall, error = _mean_and_error(drops)
        return len(drops) >= FEW_RESPONSES and fall > max(z * error, SOME * self.gain)


class JudgeHistory(Record):
    evaluations: list[Evaluation] = []
    peak: Peak = Peak()
    doubted: bool = False
    """The last evaluation showed a likely fall. A second one confirms it."""

    def after_evaluation(
        self, margins: Margins, history: History
    ) -> tuple["JudgeHistory", list[Symptom]]:
        # One extreme score must not choose best/ or stop the run.
        margins = clip_outliers(margins, symmetric=True)
        known = [margin for margin in margins if margin is not None]
        if not known:
            return self, []
        now = Evaluation(step=history.step, gain=fmean(known), win_rate=fmean(wins(known)))
        evaluations = [*self.evaluations, now]
        if now.gain > self.peak.gain:
            peak = Peak(step=now.step, gain=now.gain, margins=margins)
            return JudgeHistory(evaluations=evaluations, peak=peak), []
        likely = self.peak.is_above(margins, _Z_LIKELY)
        track = JudgeHistory(evaluations=evaluations, peak=self.peak, doubted=likely)
        return track, self._symptoms(now, margins, history) if likely else []

    def _symptoms(self, now: Evaluation, margins: Margins, history: History) -> list[Symptom]:
        """A good run can dip for a few steps, but its reward doesn't climb meanwhile."""
        before, first_error = _reward(history, self.peak.step + _REWARD_LAG)
        after, second_error = _reward(history, now.step)
        has_risen = after - before > 2 * math.hypot(first_error, second_error)
        certain = has_risen and self.peak.is_above(margins, _Z_CERTAIN)
        if not (certain or self.doubted):
            return []
        message = (
            f"The judge's gain over the starting model fell from {self.peak.gain:.3g} at step "
            f"{self.peak.step} to {now.gain:.3g}, while reward went from {before:.3g} to "
            f"{after:.3g}."
        )
        onset = self.peak.step + 1
        if after >= before:
            # Flag responses only if the starting model's are likely to be better.
            is_worse = now.gain < 0
            return [Symptom("judge_falling", message, "hacked", onset, True, flags_best=is_worse)]
        # The KL controller can cause such a fall in a good run, but not below the starting model.
        if Peak().is_above(margins, _Z_LIKELY):
            return [Symptom("regressing", message, "collapsed", onset, stops=True)]
        return [Symptom("regressing", message, "suspicious", onset)]


def _reward(history: History, step: int) -> tuple[float, float]:
    """Of the last responses up to a step."""
    scores = [each.sample.score for each in history.responses if each.step <= step]
    return _mean_and_error([x for x in clip_outliers(scores[-SAMPLE_SIZE:]) if x is not None])


def _mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    error = math.sqrt(variance(values) / len(values)) if len(values) > 1 else 0.0
    return fmean(values or [0.0]), error
