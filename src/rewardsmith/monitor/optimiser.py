"""The alarms on a trainer's own metrics, such as KL."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from rewardsmith.monitor.history import History, StepMetrics
from rewardsmith.monitor.options import DEFAULT_KL_PER_TOKEN, Algorithm
from rewardsmith.monitor.symptoms import Symptom
from rewardsmith.monitor.thresholds import FEW_STEPS, MOST, NEARLY_ALL, SAMPLE_SIZE, SOME

_PATIENCE = 30
_RUNAWAY_KL, _RUNAWAY_FACTOR = 50.0, 10
_STUCK_KL_PER_TOKEN = 1e-6
_NEGATIVE_KL, _NEGATIVE_KL_PER_TOKEN = 0.5, 2e-3

Steps = Sequence[StepMetrics]


def metric_symptoms(history: History, end: int, algorithm: Algorithm | None) -> Iterator[Symptom]:
    """Compares the last few of the first `end` steps with the first few.

    `algorithm` is None for another trainer's run.
    """
    metrics = history.metrics
    size = max(FEW_STEPS, math.ceil(SAMPLE_SIZE * len(metrics) / history.seen))
    if algorithm and metrics[end - 1].kl is None:
        yield Symptom("non_finite", "KL is not finite.", "collapsed", metrics[end - 1].step, True)
    if end <= size:
        return
    start, now = metrics[: min(size, end - size)], metrics[end - size : end]
    yield from _kl(now, algorithm)
    before, share = _mean(start, "eos_rate"), _mean(now, "eos_rate")
    if share <= min(before / 2, before - SOME):
        message = f"Only {share:.0%} of responses finish, from {before:.0%} at the start."
        yield Symptom("unfinished", message)
    before, spread = _mean(start, "disagreement"), _mean(now, "disagreement")
    if spread > 2 * before:
        message = f"The ensemble's disagreement has grown from {before:.3g} to {spread:.3g}"
        yield Symptom("disagreement", f"{message}: the responses are unlike its training data.")
    clipped = _mean(now, "clip_fraction")
    if clipped > MOST and (not algorithm or algorithm.clips_tokens):
        yield Symptom("clipping_saturated", f"{clipped:.0%} of tokens are clipped in each step.")
    # Rewards are normalised, so an untrained critic has a loss of about 0.5. A rare success raises
    # even a sound critic's loss.
    before, loss = _mean(start, "value_loss"), _mean(now, "value_loss")
    if loss > max(2.0, 4 * before) and loss > 2 * _z_scores(history, now, power=2):
        message = f"The value loss has grown from {before:.3g} to {loss:.3g}."
        yield Symptom("value_loss_diverging", message)
    if algorithm and end >= _PATIENCE + algorithm.critic_warmup:
        yield from _idle(history, start, now, algorithm)


def _kl(now: Steps, algorithm: Algorithm | None) -> Iterator[Symptom]:
    kl, length = _mean(now, "kl"), _mean(now, "response_length")
    target = algorithm.kl_target_for(length) if algorithm else None
    # KL is a sum over tokens, so a long response can have more of it than a short one.
    limit = _RUNAWAY_FACTOR * max(target, DEFAULT_KL_PER_TOKEN * length) if target else 2 * length
    limit = max(_RUNAWAY_KL, limit)
    if kl > limit / 2 and _mean(now[-1:], "kl") >= NEARLY_ALL * kl:
        aim = f", against a target of {target:.3g}" if target else ""
        message = f"KL has reached {kl:.0f} nats per response{aim}."
        if kl > limit:
            onset = next(each.step for each in now if (each.kl or 0) > limit / 2)
            yield Symptom("kl_runaway", message, "collapsed", onset, stops=True, flags_best=True)
        else:
            yield Symptom("kl_runaway", message)
    if kl < -max(_NEGATIVE_KL, _NEGATIVE_KL_PER_TOKEN * length):
        yield Symptom("kl_negative", f"KL is {kl:.2f}, though a true KL is never negative.")


def _idle(history: History, start: Steps, now: Steps, algorithm: Algorithm) -> Iterator[Symptom]:
    steps = history.metrics[-_PATIENCE:]
    can_clip = algorithm.clips_tokens and algorithm.epochs * algorithm.minibatches > 1
    stuck = _STUCK_KL_PER_TOKEN * _mean(now, "response_length")
    if all(abs(each.kl or 0.0) <= stuck for each in steps):
        yield Symptom("kl_stuck", f"KL has stayed at 0 for {_PATIENCE} steps: nothing is learned.")
    elif (
        can_clip
        and not any(each.clip_fraction for each in steps)
        and _z_scores(history, now) - _z_scores(history, start) <= math.sqrt(2 / SAMPLE_SIZE)
    ):
        message = f"Clipping has not engaged in {_PATIENCE} steps, and reward has not risen."
        yield Symptom("clipping_idle", message)


def _mean(steps: Steps, name: str) -> float:
    """NaN if the metric wasn't measured, which triggers no rule."""
    values = [value for each in steps if (value := getattr(each, name)) is not None]
    return sum(values) / len(values) if values else math.nan


def _z_scores(history: History, steps: Steps, power: int = 1) -> float:
    """The mean of a power of these steps' scores, standardised over the whole run."""
    scored = [each for each in history.responses if each.sample.score is not None]
    scores = np.array([each.sample.score for each in scored], float)
    own = np.array([steps[0].step <= each.step <= steps[-1].step for each in scored], bool)
    if not (own.any() and scores.std()):
        return 0.0
    return float(np.mean(((scores[own] - scores.mean()) / scores.std()) ** power))
