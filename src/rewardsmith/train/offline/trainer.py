"""The steps and evaluations of an SFT or DPO run."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.workers.batch import Batch
from rewardsmith.backend.workers.model_worker import ModelWorker
from rewardsmith.backend.workers.optimizer import OptimizerConfig
from rewardsmith.core import statistics
from rewardsmith.data.prompts import fingerprints
from rewardsmith.monitor.results import Alarm, HeldOutFit
from rewardsmith.runs.checkpoints import Checkpoint
from rewardsmith.runs.metrics import OfflineStep
from rewardsmith.train.loop import require_within
from rewardsmith.train.offline.checks import collapse_alarm
from rewardsmith.train.offline.examples import OfflineData, digest_of
from rewardsmith.train.offline.likelihood import total_logprobs
from rewardsmith.train.offline.losses import DpoLoss, SftLoss, Sums
from rewardsmith.train.offline.options import DpoOptions, OfflineTrainingOptions
from rewardsmith.train.schedules import eval_interval, lr_factor, plan_steps

log = logging.getLogger(__name__)
_OPTIMIZER = "policy"
_MAX_EVALUATED = 500


class OfflineTrainer:
    """It holds no reference model: the starting log-probabilities are part of its checkpoints."""

    def __init__(
        self, policy: ModelWorker[LanguageModel], data: OfflineData, options: OfflineTrainingOptions
    ) -> None:
        self.policy, self._options = policy, options
        self._dpo = options if isinstance(options, DpoOptions) else None
        held_out = data.held_out[:: math.ceil(len(data.held_out) / _MAX_EVALUATED) or 1]
        self._examples = [*data.train, *held_out]
        self._digest = digest_of(self._examples)
        self._held_out = range(len(data.train), len(self._examples))
        sizes, size = [example.size for example in self._examples], options.batch_size
        self._plan = plan_steps(
            range(len(data.train)), sizes, size, [options.seed], options.epochs, options.steps
        )
        self.planned_steps, evaluated = len(self._plan), sum(sizes[len(data.train) :])
        self._eval_every = eval_interval(options.eval_every, self.planned_steps, evaluated, size)
        self.reference: dict[int, list[float]] = {}
        self._latest: tuple[int, list[list[float]]] | None = None
        self.reference_seconds = 0.0
        self.history: list[OfflineStep] = []
        self.alarm: Alarm | None = None
        self._lr = options.lr or default_lr(policy.model, options, self.planned_steps)
        rates = dict.fromkeys(policy.backbone.trainable(), 1.0)  # Each step gives its own rate.
        config = OptimizerConfig(rates, options.max_grad_norm, options.weight_decay)
        policy.add_optimizer(_OPTIMIZER, config)
        policy.fit_train_tokens()

    @property
    def steps(self) -> int:
        return len(self.history)

    @property
    def finished(self) -> bool:
        return self.steps >= self.planned_steps

    def measure_start(self) -> None:
        """Call it before the first step, while the policy is still the starting model."""
        used = dict.fromkeys(index for step in self._plan for index in step) if self._dpo else ()
        indices, start = [*used, *self._held_out], time.perf_counter()
        log.info("Computing the starting model's log-probabilities for %d rows.", len(indices))
        totals = total_logprobs(self.policy, [self._examples[index] for index in indices])
        self.reference = dict(zip(indices, totals, strict=True))
        self.reference_seconds = time.perf_counter() - start

    def step(self) -> OfflineStep:
        number = self.steps + 1
        metrics = self._update(number)
        if self._held_out and (number % self._eval_every == 0 or number == self.planned_steps):
            totals = _flat(self._held_out_totals(number))
            measured = self._loss(self._held_out).of_totals(totals)[1].metrics()
            named = {f"eval_{name}": value for name, value in measured.items()}
            logged = {name: named[name] for name in named.keys() & OfflineStep.model_fields.keys()}
            metrics = metrics.model_copy(update=logged)
        self.history.append(metrics)
        if not self.alarm and (alarm := collapse_alarm(self.history, self._options.batch_size)):
            log.warning("Step %d: %s %s", number, alarm.message, alarm.remedy)
            self.alarm = alarm
        return metrics

    def held_out_fit(self) -> HeldOutFit | None:
        if not self._held_out:
            return None
        examples = [self._examples[index] for index in self._held_out]
        start = [self.reference[index] for index in self._held_out]
        now, loss = self._held_out_totals(self.steps), self._loss(self._held_out)
        changes = [
            sum(after[n] - before[n] for n in each.chosen)
            / sum(each.tokens[n] for n in each.chosen)
            for each, before, after in zip(examples, start, now, strict=True)
        ]
        prompts = fingerprints(each.row for each in examples)
        change, accuracy = statistics.mean(changes, prompts), None
        if isinstance(loss, DpoLoss):
            of_pairs = [
                p for p, each in zip(prompts, examples, strict=True) for _ in range(each.size)
            ]
            accuracy = statistics.rate(statistics.wins(loss.margins(_flat(now)).numpy()), of_pairs)
        return HeldOutFit(
            rows=len(examples),
            start_loss=loss.of_totals(_flat(start))[1].loss,
            loss=loss.of_totals(_flat(now))[1].loss,
            logprob_change=change.value,
            logprob_change_ci=change.interval,
            accuracy=accuracy.value if accuracy else None,
            accuracy_ci=accuracy.interval if accuracy else None,
        )

    def save_checkpoint(self, folder: Path) -> dict[str, Any]:
        self.policy.save_checkpoint(folder)
        return {
            "planned_steps": self.planned_steps,
            "history": [step.model_dump(exclude_none=True) for step in self.history],
            "lr": self._lr,
            "examples": self._digest,
            "reference": list(self.reference.items()),
            "reference_seconds": self.reference_seconds,
            "alarm": self.alarm and self.alarm.model_dump(),
        }

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        require_within(self.planned_steps, checkpoint, self._options.out)
        # Stored log-probabilities are useless if the rows now encode to other ids.
        same_ids = state["examples"] == self._digest
        if not same_ids or (self._dpo and self.planned_steps > state["planned_steps"]):
            self.measure_start()  # Added steps may use other rows.
        if same_ids:
            self.reference |= dict(state["reference"])
        self.reference_seconds += state["reference_seconds"]
        self.history = [OfflineStep(**step) for step in state["history"]]
        # The default rate depends on --steps and on the release, and a run keeps its own.
        self._lr = state["lr"]
        self.alarm = state["alarm"] and Alarm(**state["alarm"])
        self.policy.load_checkpoint(checkpoint.folder)

    def _update(self, number: int) -> OfflineStep:
        start, options, indices = time.perf_counter(), self._options, self._plan[number - 1]
        examples = [self._examples[index] for index in indices]
        batch = Batch.of_samples([sample for example in examples for sample in example.samples])
        if self._dpo:
            batch = replace(batch, group_sizes=[len(example.samples) for example in examples])
        sums = sum(self.policy.forward_backward(batch, self._loss(indices)), Sums())
        lr = self._lr * lr_factor(options.lr_schedule, number, self.planned_steps, options.warmup)
        grad_norm = self.policy.optimizer_step(_OPTIMIZER, lr)
        self.policy.require_finite_gradients(number, self._lr)
        return OfflineStep(
            step=number,
            **sums.metrics(),
            tokens=sum(sum(example.tokens) for example in examples),
            lr=lr,
            grad_norm=grad_norm,
            skipped_steps=self.policy.skipped[_OPTIMIZER].total,
            seconds=time.perf_counter() - start,
        )

    def _loss(self, indices: Sequence[int]) -> SftLoss | DpoLoss:
        examples = [self._examples[index] for index in indices]
        if self._dpo:
            return DpoLoss.of(examples, [self.reference[index] for index in indices], self._dpo)
        return SftLoss.of(examples)

    def _held_out_totals(self, step: int) -> list[list[float]]:
        if not self._latest or self._latest[0] != step:
            examples = [self._examples[index] for index in self._held_out]
            self._latest = step, total_logprobs(self.policy, examples)
        return self._latest[1]


def _flat(totals: Sequence[Sequence[float]]) -> Tensor:
    return torch.tensor([total for row in totals for total in row])


def default_lr(policy: LanguageModel, options: OfflineTrainingOptions, steps: int) -> float:
    """Fitted to the sweep in docs/sft-and-dpo.md. Narrow models and partial tuning need more."""
    scale = min(16, 2048 / policy.backbone.text_config.hidden_size)
    if isinstance(options, DpoOptions):
        # DPO keeps pushing both responses down, so a longer run collapses at a lower rate.
        scale *= min(1, math.sqrt(16 / steps))
    else:
        scale = max(1, scale)
    return 2e-5 * scale * (10 if options.adapters else 4 if options.partial else 1)
