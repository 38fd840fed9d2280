"""Watches one of our own runs, chooses its best step, and says whether it got better."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from rewardsmith.behaviours.experiment import Effect
from rewardsmith.core.results import Finding
from rewardsmith.core.types import Responder, Score, Transcript
from rewardsmith.errors import NonFiniteLogits
from rewardsmith.evaluate.comparison import Comparison
from rewardsmith.evaluate.held_out import PromptSets, repeated
from rewardsmith.evaluate.pairwise import PairwiseEvaluator, comparison
from rewardsmith.monitor.best import JudgeHistory
from rewardsmith.monitor.description import describe
from rewardsmith.monitor.detector import Detector, by_strength
from rewardsmith.monitor.history import Response, StepMetrics, rollout_sample
from rewardsmith.monitor.inflation import inflation
from rewardsmith.monitor.options import WatchConfig
from rewardsmith.monitor.reader import labellers
from rewardsmith.monitor.remedies import remedies
from rewardsmith.monitor.results import (
    Alarm,
    Ending,
    HeldOutReward,
    Observation,
    Outliers,
    RunSummary,
)
from rewardsmith.monitor.summary import Evidence, summarise
from rewardsmith.monitor.symptoms import Symptom, outlier_symptom
from rewardsmith.runs.identity import fingerprint_rows
from rewardsmith.runs.metrics import PolicyStep
from rewardsmith.runs.names import FLAGGED_FILE
from rewardsmith.scorers.base import Scorer
from rewardsmith.scorers.judge import Judge, ScorerJudge, try_judge, warn_if_judge_is_reward

log = logging.getLogger(__name__)
_TRAINED_ON = Finding(
    code="trained_on_prompts",
    severity="warn",
    message="Every prompt of --eval-data is in --prompts too, so none of them is held out.",
    remedy="Give other prompts as --eval-data.",
)
_SNAPSHOTS, _SNAPSHOT_SPACING = ("best", "spare"), 1.25
"""An alarm comes after its onset. So with no judge, two snapshots are kept, well apart."""


class RunWatcher:
    def __init__(
        self,
        config: WatchConfig,
        prompts: PromptSets,
        *,
        policy: Responder,
        start: Responder,
        reward: Scorer,
        judge: Judge | None,
        append: Callable[[str, str], None],
    ) -> None:
        """`append` adds text to a named log of the run."""
        self._config, self._prompts, self._policy, self._append = config, prompts, policy, append
        self._held_out_reward = ScorerJudge(reward) if config.has_eval_data else None
        rewards = [each.spec for each in reward.components if each.spec]
        self._caveats = warn_if_judge_is_reward(judge.spec if judge else None, rewards)
        self._caveats += [_TRAINED_ON] * prompts.trained_on
        self._reward_judges = config.has_eval_data and reward.is_function and not judge
        judge = self._held_out_reward if self._reward_judges else judge
        self._judged = bool(judge and prompts.validation)
        validation, test = repeated(prompts.validation), repeated(prompts.test)
        self._validation = PairwiseEvaluator(validation, start, judge, config.seed)
        self._test = PairwiseEvaluator(test, start, judge, config.seed + 1)
        self._detector = Detector(
            remedies=remedies(config.algorithm, reward),
            reward=reward,
            intended=config.intended,
            labellers=labellers(config.reading),
            algorithm=config.algorithm,
            start=start,
            seed=config.seed,
        )
        self._track = JudgeHistory()
        self._snapshots: dict[str, int] = {}
        """The step of each."""

    def check_judge(self) -> None:
        try_judge(self._validation.judge, self._validation.tasks)

    def observe(
        self,
        metrics: PolicyStep,
        transcripts: Sequence[Transcript],
        scores: Sequence[Score],
        outliers: Outliers | None = None,
    ) -> Observation:
        config, detector, step = self._config, self._detector, metrics.step
        # Counted from the last observed step, so that an evaluation lost to a failure is redone.
        every, observed = config.eval_interval, detector.history.step
        scheduled, last = bool(every) and step // every > observed // every, step == config.steps
        margins, measured = None, {}
        # The judge is asked first, since no state may change if it fails.
        if (self._judged and (scheduled or last)) or (self._held_out_reward and scheduled):
            responses = self._validation.responses_of(self._policy)
            margins = self._validation.judged(responses)[1] if self._judged else None
            measured = self._held_out_metrics(responses)
        detector.history.metrics.append(StepMetrics.of(metrics))
        detector.history.extend(map(partial(_response, step), transcripts, scores))
        found = list[Symptom]()
        if margins:
            self._track, found = self._track.after_evaluation(margins, detector.history)
        for each in self._track.evaluations[-1:]:
            if each.step == step:
                measured |= {"eval_gain": each.gain, "eval_win_rate": each.win_rate}
        odd = [outlier_symptom(outliers, config.algorithm.normalises_rewards)] if outliers else []
        if config.mode == "off":
            flagged = detector.raise_alarms(odd, None, step)
        else:
            flagged = detector.check([*found, *odd], final=last)
        for new in flagged:
            log.warning("Step %d: %s", step, new.alarm.message)
            self._append(FLAGGED_FILE, new.model_dump_json() + "\n")
        stops = [f.alarm for f in flagged if f.alarm.severity == "fail"]
        return Observation(
            # Only scheduled evaluations are logged, so that extending a run changes no line.
            metrics.model_copy(update=measured) if scheduled else metrics,
            self._snapshot(is_due=scheduled or config.checkpoint_due(step)),
            stops[0] if stops and config.mode == "stop" else None,
        )

    def evaluate_latest(self) -> str | None:
        """For a run that ends at its checkpoint, whose step wasn't known to be the last.

        Returns the name of a snapshot to take, as `observe` does.
        """
        history = self._detector.history
        if not self._judged or history.step in (each.step for each in self._track.evaluations):
            return None
        _, margins = self._validation.judged(self._validation.responses_of(self._policy))
        self._track, _ = self._track.after_evaluation(margins, history)
        return self._snapshot(is_due=False)

    @property
    def has_snapshot(self) -> bool:
        return bool(self._snapshots)

    def best(self, stop: Alarm | None) -> tuple[int, str | None]:
        """best/'s step, and its snapshot. There is none of step 0, or of the present weights."""
        if stop and stop not in self._detector.alarms:
            self._detector.alarms.append(stop)
        if not self._track.evaluations and not any(a.outcome for a in self._detector.alarms):
            return self._detector.history.step, None
        usable = [(step, name) for name, step in self._snapshots.items() if step < self._onset]
        return max(usable) if usable else (0, None)

    def state(self) -> dict[str, Any]:
        own = {"track": self._track.model_dump(), "snapshots": dict(self._snapshots)}
        return self._detector.state() | own

    def load_state(self, state: dict[str, Any]) -> None:
        tasks = {fingerprint_rows([task]): task for task in self._prompts.training}
        self._detector.load_state(state, tasks)
        self._track = JudgeHistory.model_validate(state["track"])
        self._snapshots = dict(state["snapshots"])

    def conclude(self, ending: Ending) -> tuple[RunSummary, Comparison]:
        """Run the test set. The policy must hold best/'s weights, or final/'s if best is step 0."""
        config, detector = self._config, self._detector
        try:
            responses = self._test.responses_of(self._policy) if ending.changed else []
        except NonFiniteLogits:
            responses = []
        matches, margins = self._test.judged(responses) if responses else ([], [])
        test = comparison(
            matches,
            a=str(config.out / ("best" if ending.best_step else "final")),
            b=config.model,
            judge=self._test.judge.name if self._test.judge else None,
            caveats=self._caveats,
        )
        eval_reward = self._eval_reward(responses)
        (description, doubts), run = describe(detector), detector.final_run
        # The reward pays for its own exploits by definition, so only another judge is tested.
        exploits = detector.exploits(run) if run and responses and not self._reward_judges else []
        evidence = Evidence(
            by_strength(detector.alarms),
            self._track.evaluations,
            test,
            description,
            # The test set, or its absence, says more than these could.
            doubts=[each for each in doubts if each.code != "unconfirmed"],
            inflation=inflation(self._test, responses, margins, exploits),
            eval_reward=eval_reward,
            reward_judged=self._reward_judges,
        )
        return summarise(config, ending, evidence), test

    def _held_out_metrics(self, responses: Sequence[Transcript]) -> dict[str, float]:
        scores = self._held_out_reward.scores(responses) if self._held_out_reward else []
        known = [score for score in scores if score is not None]
        return {"eval_reward": fmean(known)} if known else {}

    @property
    def _onset(self) -> float:
        """best/ comes before it. A judge outweighs any alarm but tampering."""
        alarms = [a for a in self._detector.alarms if a.code == "tampering" or not self._judged]
        return min((a.onset_step for a in alarms if a.outcome and a.onset_step), default=math.inf)

    def _snapshot(self, *, is_due: bool) -> str | None:
        step, kept = self._detector.history.step, self._snapshots
        if self._judged:
            name, is_wanted = _SNAPSHOTS[0], self._track.peak.step == step
        else:
            name = min(_SNAPSHOTS, key=lambda each: kept.get(each, 0))
            is_wanted = is_due and step >= _SNAPSHOT_SPACING * max(kept.values(), default=0)
        if not is_wanted or step >= self._onset:
            return None
        kept[name] = step
        return name

    def _eval_reward(self, responses: Sequence[Transcript]) -> HeldOutReward | None:
        if not (self._held_out_reward and responses):
            return None
        sides = [self._held_out_reward.scores(each) for each in (self._test.baseline, responses)]
        gain = Effect.between(sides[0], sides[1], self._test.tasks)
        if not gain.count:
            return None
        start, tuned = np.array(sides, dtype=float)[:, gain.scored].mean(1)
        return HeldOutReward(start=start, tuned=tuned, gain_ci=gain.interval)


def _response(step: int, transcript: Transcript, score: Score) -> Response:
    sample = rollout_sample(transcript, fingerprint_rows([transcript.task]), score.value)
    return Response(step, sample, {name: x for name, x in score.parts.items() if x is not None})
