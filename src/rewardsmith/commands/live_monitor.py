"""The monitor, for a training loop that isn't ours."""

import logging
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rewardsmith.commands.review_folder import check_folder, write_folder
from rewardsmith.core.formatting import suggestion
from rewardsmith.core.options import build, one_or_many
from rewardsmith.core.types import Transcript
from rewardsmith.data.logs.rollout import Rollout
from rewardsmith.data.logs.transcripts import prompt_key, transcript_from
from rewardsmith.errors import InputError
from rewardsmith.monitor.detector import Detector
from rewardsmith.monitor.history import Response, StepMetrics, rollout_sample
from rewardsmith.monitor.options import ReaderOptions
from rewardsmith.monitor.reader import labellers
from rewardsmith.monitor.remedies import remedies
from rewardsmith.monitor.results import Alarm, PolicyAudit
from rewardsmith.monitor.review import Review
from rewardsmith.report.records import read_rollouts, read_run
from rewardsmith.runs.names import METRICS_FILE
from rewardsmith.runs.output import OutputFolder
from rewardsmith.scorers.load import load_scorer

log = logging.getLogger(__name__)


class Monitor:
    """Watches any trainer's rollouts for reward hacking, in bounded memory.

    Args:
        out: A folder for the report, which is written by `report` and at each alarm.
        reward: The run's reward, as a scorer's spec or as `f(prompts, completions)`. With it, what
            the reward pays for is confirmed by scoring edited responses.
        intended: Patterns that the policy is meant to learn, by name or by one of their phrases.
        reader, reader_model, reader_key_env: A chat model that reads the rollouts for each report,
            as in `policy audit`.
        resume: Continue the report in `out`, with its alarms. Steps that are taken again replace
            their first versions.
        overwrite: Replace an earlier report in `out`, from the first step that is observed.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None = None,
        *,
        reward: str | os.PathLike[str] | Callable[..., Any] | None = None,
        intended: str | Collection[str] = (),
        reader: str | os.PathLike[str] | None = None,
        reader_model: str | None = None,
        reader_key_env: str | None = None,
        resume: bool = False,
        overwrite: bool = False,
    ) -> None:
        self._out, self._overwrite = None if out is None else Path(out), overwrite or resume
        if self._out:
            with OutputFolder(self._out, "monitor", {}) as folder:
                check_folder(folder, overwrite=self._overwrite, remedy=", pass resume=True")
        reading = {"reader": reader, "reader_model": reader_model, "reader_key_env": reader_key_env}
        scorer = None if reward is None else load_scorer(reward)
        self._detector = partial(
            Detector,
            remedies=remedies(None, scorer),
            reward=scorer,
            intended=one_or_many(intended),
            labellers=labellers(build(ReaderOptions, reading)),
        )
        self._has_observed = False
        self._review = self._stored(before=math.inf if resume else 0)

    @property
    def alarms(self) -> list[Alarm]:
        return [each.alarm for each in self._review.flagged]

    def observe(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        rewards: Sequence[Any],
        *,
        step: int | None = None,
        parts: Mapping[str, Sequence[Any]] | None = None,
        advantages: Sequence[Any] | None = None,
        finished: Sequence[Any] | None = None,
        **metrics: float | None,
    ) -> list[Alarm]:
        """Take one step's rollouts, and return the new alarms, which are also logged as warnings.

        Args:
            prompts: One for each completion, as text or as messages.
            completions: Text or messages.
            rewards: Numbers, in a list, an array or a tensor. None or NaN is no reward.
            step: By default, one more than the last.
            parts: The scores of each part of the reward, by its name.
            advantages: They are only stored.
            finished: False for each completion that was cut off.
            **metrics: Any of `kl` (nats per response), `entropy`, `response_length` (tokens),
                `eos_rate`, `clip_fraction`, `value_loss` and `disagreement`.
        """
        if not len(prompts) == len(completions) == len(rewards) > 0:
            raise InputError(
                f"Got {len(prompts)} prompts, {len(completions)} completions and {len(rewards)} "
                "rewards. Give a prompt and a reward for each completion."
            )
        for name in metrics.keys() - StepMetrics.model_fields.keys():
            raise InputError(
                f"Unknown metric '{name}'.{suggestion(name, StepMetrics.model_fields)}"
            )
        optional = {"advantages": advantages, "finished": finished, **(parts or {})}
        for name, values in optional.items():
            if values is not None and len(values) != len(rewards):
                raise InputError(f"Got {len(values)} of '{name}' for {len(rewards)} completions.")
        step = self._review.detector.history.step + 1 if step is None else int(step)
        rollouts = []
        for n, transcript in enumerate(map(transcript_from, prompts, completions)):
            group, reward = _group(transcript), _finite(rewards[n])
            scores = {
                k: x for k, own in (parts or {}).items() if (x := _finite(own[n])) is not None
            }
            advantage = None if advantages is None else _finite(advantages[n])
            ended = None if finished is None else bool(finished[n])
            whole = replace(transcript, finished=ended is not False)
            rollouts.append(Rollout(whole, step, group, group, reward, scores, advantage, ended))
        line = {name: x for name, value in metrics.items() if (x := _finite(value)) is not None}
        if not self._has_observed:
            self._review, self._has_observed = self._stored(before=step), True
        review, history = self._review, self._review.detector.history
        if history.metrics and step <= history.step:
            raise InputError(
                f"Step {step} comes after step {history.step}. Give each step once, in order."
            )
        for rollout in rollouts:
            review.add(rollout)
        review.end_steps({step: line})
        # The alarm must outlast a crash, or a resumed run would forget it.
        if (alarms := self._check(final=False)) and self._out:
            self._write()
        return alarms

    def report(self) -> PolicyAudit:
        """The verdict so far, as `policy audit` gives it. It is written to `out`, if given."""
        if self._review.lines:
            self._check(final=True)
        return self._write()

    def _check(self, *, final: bool) -> list[Alarm]:
        self._review.flagged += (flagged := self._review.detector.check(final=final))
        for each in flagged:
            log.warning("Step %d: %s", each.alarm.step, each.alarm.message)
        return [each.alarm for each in flagged]

    def _write(self) -> PolicyAudit:
        audit = self._review.conclude(self._out, [])
        if self._out:
            with OutputFolder(self._out, "monitor", {}) as folder:
                check_folder(folder, overwrite=self._overwrite)
                write_folder(folder, audit, self._review)
            self._overwrite = True
        return audit

    def _stored(self, before: float) -> Review:
        """A review of the steps in `out` that come before this one."""
        review = Review(self._detector())
        if before <= 1 or not (self._out and (self._out / METRICS_FILE).is_file()):
            return review
        stored, history = read_run(self._out), review.detector.history
        for line in stored.metrics:
            if line["step"] < before:
                review.record(line)
        history.extend(
            Response(
                each.step,
                rollout_sample(each.transcript, str(_group(each.transcript)), each.reward),
                {name: x for name, x in each.rewards.items() if x is not None},
                advantage=each.advantage,
            )
            for lines in read_rollouts(self._out)
            for each in lines
            if each.step < before
        )
        history.seen = max(history.seen, sum(int(e.get("responses", 0)) for e in review.lines))
        review.flagged = [each for each in stored.flagged if each.alarm.step < before]
        review.detector.alarms = [each.alarm for each in review.flagged]
        return review


def _group(transcript: Transcript) -> int:
    return int(prompt_key(transcript.task.prompt), 16)


def _finite(value: Any) -> float | None:
    try:
        return None if value is None or not math.isfinite(number := float(value)) else number
    except (TypeError, ValueError):
        raise InputError(f"A reward or a metric must be one number, not {value!r}.") from None
