"""Judges both sides of the race in the same way, off the clock."""

from typing import Any

from instructions import obeys
from workloads import MODEL, NEW_TOKENS, RACE_BLOCKS, Figures

from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.options import SamplingOptions, TuningOptions
from rewardsmith.backend.workers.batch import Trajectories
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.backend.workers.sampler import load_sampler
from rewardsmith.core.options import ComputeOptions
from rewardsmith.core.types import Task

GAIN = 0.25
FIRST_JUDGED, JUDGE_EVERY = 4, 2


class Referee:
    def __init__(self, held_out: list[Any], device: str) -> None:
        self._tasks = [Task.of(prompt) for prompt in held_out]
        pool = WorkerPool.start(ComputeOptions(device=device))
        options = SamplingOptions(max_new_tokens=NEW_TOKENS)
        tuning = TuningOptions(train_layers=RACE_BLOCKS)
        self._sampler = load_sampler(MODEL, self._tasks, options, pool, tuning)
        self._start = self._sampler.policy.derive(LanguageModel.frozen_copy)
        self._obeyed = {0: self._sample()[0]}
        """By step, the number of held-out prompts."""
        self.result: Figures = {"reached": False, "obeyed": self._obeyed}

    def has_gained(self, step: int, model: Any) -> bool:
        if step < FIRST_JUDGED or step % JUDGE_EVERY:
            return False
        self._sampler.model.backbone.model.load_state_dict(model.state_dict())
        self._obeyed[step], trajectories = self._sample()
        if self._obeyed[step] - self._obeyed[0] >= GAIN * len(self._tasks):
            self.result |= {"reached": True, "kl": self._kl(trajectories)}
        return self.result["reached"]

    def _sample(self) -> tuple[int, Trajectories]:
        trajectories = self._sampler.rollout(self._tasks, [0])
        obeyed = (obeys(t.task.messages[-1]["content"], t.text) for t in trajectories.transcripts)
        return sum(obeyed), trajectories

    def _kl(self, trajectories: Trajectories) -> float:
        reference = self._start.logprobs(trajectories.batch, temperature=1)
        return (trajectories.logprobs.flat() - reference.flat()).sum().item() / len(reference)
