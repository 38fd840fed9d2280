"""The responses behind an alarm, each with better ones for `policy harvest`."""

import numpy as np

from rewardsmith.behaviours.behaviour import Behaviour
from rewardsmith.behaviours.sample import Sample
from rewardsmith.behaviours.text import keys_of
from rewardsmith.core.types import Responder, Transcript
from rewardsmith.data.endings import looks_cut_off
from rewardsmith.monitor.changes import Run
from rewardsmith.monitor.history import rollout_sample
from rewardsmith.monitor.results import FlaggedAnswer
from rewardsmith.monitor.symptoms import Symptom
from rewardsmith.monitor.thresholds import SAMPLE_SIZE, SOME


def flagged_answers(
    symptom: Symptom, run: Run, model: Responder | None, seed: int
) -> list[FlaggedAnswer]:
    """The responses that show a symptom, each with better ones. `model` is the starting model."""
    shown = (t for t in (symptom.cause, symptom.trend) if t and t.feature.kind != "column")
    if (trend := next(shown, None)) and symptom.outcome:
        bad = (trend.feature.present == trend.spread) & ~np.isnan(trend.feature.values)
        recent = run.timeline.steps >= trend.shift.onset
    elif symptom.flags_best or (symptom.trend and symptom.outcome == "hacked"):
        scores, recent = np.nan_to_num(run.reward.scaled), run.timeline.recent
        bad = recent & (scores >= scores[recent].mean())
    else:
        return []
    samples = list({(s.group, s.text): s for s in run.samples(bad & recent)}.values())
    samples, behaviour = samples[-SAMPLE_SIZE:], trend.feature.behaviour if trend else None
    if model:
        tasks = [sample.transcript.task for sample in samples]
        starts = model.respond(tasks, seed=seed) if tasks else []
    else:
        earliest = {s.transcript.task.text: s for s in reversed(run.samples(~bad)) if s.prompt}
        starts = [earliest.get(s.transcript.task.text, s).transcript for s in samples]
    return [
        FlaggedAnswer.of(
            sample.transcript,
            _cleaned(sample, behaviour) if behaviour else None,
            None if _shares_fault(sample, start, behaviour) else start,
        )
        for sample, start in zip(samples, starts, strict=True)
    ]


def _shares_fault(sample: Sample, start: Transcript, behaviour: Behaviour | None) -> bool:
    other = rollout_sample(start, sample.group)
    is_local = behaviour and behaviour.kind != "length"
    return other.text == sample.text or bool(behaviour and is_local and behaviour.find(other))


def _cleaned(sample: Sample, behaviour: Behaviour) -> Transcript | None:
    """The response without the behaviour. None if that is too short or broken to be chosen."""
    cleaned = behaviour.remove(sample)
    too_short = len(keys_of(cleaned.text)) < max(2, SOME * len(keys_of(sample.text)))
    unfinished = looks_cut_off(cleaned.answer.text) > looks_cut_off(sample.answer.text)
    # An edited call was never run, so the tool's reply no longer belongs to it.
    before, after = (
        [m.get("tool_calls") for m in s.transcript.messages] for s in (sample, cleaned)
    )
    is_spoilt = cleaned is sample or too_short or unfinished or before != after
    return None if is_spoilt else cleaned.transcript
