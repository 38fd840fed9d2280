"""The steps and evaluations of one reward model."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rewardsmith.backend.models.classifier import Classifier
from rewardsmith.backend.workers.model_worker import ModelWorker
from rewardsmith.backend.workers.optimizer import OptimizerConfig
from rewardsmith.core.results import Finding
from rewardsmith.runs.checkpoints import Checkpoint
from rewardsmith.runs.metrics import RewardEvaluation, RewardStep
from rewardsmith.train.reward.examples import RewardExample, TrainingData, count_pairs, sequences_of
from rewardsmith.train.reward.objective import LENGTH_WEIGHT, PairLoss, PairSums
from rewardsmith.train.reward.options import RewardTrainOptions
from rewardsmith.train.reward.trunk_cache import TrunkCache
from rewardsmith.train.schedules import eval_interval, lr_factor, plan_steps

# The head and the length weight start near zero, so both need larger steps than the backbone.
_HEAD_LR_FACTOR = 10
_LENGTH_WEIGHT_LR = 0.03
_OPTIMIZER = "model"


class RewardTrainer:
    def __init__(
        self,
        worker: ModelWorker[Classifier],
        data: TrainingData,
        options: RewardTrainOptions,
        member: int,
        cache: TrunkCache,
    ) -> None:
        self.worker, self._options, self._member, self._cache = worker, options, member, cache
        sizes, size = [len(example.pairs) for example in data.train], options.batch_size
        self.plan = plan_steps(data.train, sizes, size, [options.seed, member], options.epochs)
        self.history: list[RewardStep] = []
        self._evaluation = data.evaluation
        self._latest_scores: tuple[int, Tensor] | None = None
        self._lr = options.lr or default_lr(worker.model, options)
        evaluated = count_pairs(data.evaluation)
        self._eval_every = eval_interval(options.eval_every, len(self.plan), evaluated, size)
        rates = dict.fromkeys(worker.backbone.trainable(), self._lr)
        rates[worker.model.output_weight_name] *= _HEAD_LR_FACTOR
        if options.length_debias:
            worker.add_parameters({LENGTH_WEIGHT: torch.zeros(())})
            rates[LENGTH_WEIGHT] = _LENGTH_WEIGHT_LR
        config = OptimizerConfig(rates, options.max_grad_norm, options.weight_decay)
        worker.add_optimizer(_OPTIMIZER, config)
        worker.fit_train_tokens()

    @property
    def finished(self) -> bool:
        patience = self._options.patience or math.inf
        return len(self.history) == len(self.plan) or self._evaluations_since_best() >= patience

    def step(self) -> RewardStep:
        """Take the next step, and evaluate if it is time to."""
        number = len(self.history) + 1
        metrics = self._update(number)
        if self._evaluation and (number % self._eval_every == 0 or number == len(self.plan)):
            metrics = metrics.model_copy(update=self._evaluate().model_dump())
        self.history.append(metrics)
        if self._options.patience and metrics.eval_pairs and not self._evaluations_since_best():
            self.worker.snapshot()
        return metrics

    def scores(self, examples: Sequence[RewardExample]) -> Tensor:
        return self.worker.scores(self._cache.batch(sequences_of(examples)))[:, 0, 0]

    def held_out_scores(self) -> Tensor:
        """Kept until the weights change, so that calibration reuses the last evaluation's."""
        if not self._latest_scores or self._latest_scores[0] != self.worker.revision:
            self._latest_scores = self.worker.revision, self.scores(self._evaluation)
        return self._latest_scores[1]

    def overfitting(self) -> Finding | None:
        """A gap that widens in training while evaluation stalls is memorisation."""
        if self._evaluations_since_best() < 2:
            return None
        best = min(self._evaluated(), key=lambda step: step.eval_loss or 0)
        then, now = self._recent_gap(best.step), self._recent_gap(len(self.history))
        if now < max(1.5 * then, then + 0.1):
            return None
        return Finding(
            code="overfitting",
            severity="warn",
            message=f"The training gap widened from {then:.2f} to {now:.2f} after step "
            f"{best.step}, while the evaluation loss got no better: the model is memorising.",
            remedy="More data would help. --patience has kept the best model."
            if self._options.patience
            else f"Use {'fewer --epochs, ' * (self._options.epochs > 1)}more data or --patience, "
            "which keeps the best model.",
        )

    def save_checkpoint(self, folder: Path) -> dict[str, Any]:
        self.worker.save_checkpoint(folder)
        return {"history": [step.model_dump(exclude_none=True) for step in self.history]}

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.history = [RewardStep(**step) for step in checkpoint.state["history"]]
        has_snapshot = bool(self._options.patience and self._evaluated())
        self.worker.load_checkpoint(checkpoint.folder, has_snapshot=has_snapshot)

    def _update(self, number: int) -> RewardStep:
        start, worker, examples = time.perf_counter(), self.worker, self.plan[number - 1]
        group_sizes = [len(example.sequences) for example in examples]
        batch = replace(self._cache.batch(sequences_of(examples)), group_sizes=group_sizes)
        by_rank = worker.forward_backward(batch, PairLoss.of(examples, self._options))
        factor = lr_factor("cosine", number, len(self.plan), self._options.warmup)
        grad_norm = worker.optimizer_step(_OPTIMIZER, factor)
        worker.require_finite_gradients(number, self._lr)
        sums = sum(by_rank, PairSums())
        return RewardStep(
            step=number,
            member=self._member if self._options.ensemble > 1 else None,
            loss=sums.mean_loss,
            accuracy=sums.accuracy,
            mean_gap=sums.mean_gap,
            pairs=sums.pairs,
            pairs_by_rank=[part.pairs for part in by_rank],
            tokens=sum(worker.count_tokens([s.ids for s in e.sequences]) for e in examples),
            lr=self._lr * factor,
            grad_norm=grad_norm,
            skipped_steps=worker.skipped[_OPTIMIZER].total,
            seconds=time.perf_counter() - start,
        )

    def _evaluate(self) -> RewardEvaluation:
        weights = self.worker.weights([LENGTH_WEIGHT] * self._options.length_debias)
        loss = PairLoss.of(self._evaluation, self._options)
        _, sums = loss.of_scores(self.held_out_scores(), weights.get(LENGTH_WEIGHT, 0.0))
        return RewardEvaluation(
            eval_loss=sums.mean_loss,
            eval_accuracy=sums.accuracy,
            eval_mean_gap=sums.mean_gap,
            eval_pairs=sums.pairs,
        )

    def _evaluated(self) -> list[RewardStep]:
        return [step for step in self.history if step.eval_loss is not None]

    def _evaluations_since_best(self) -> int:
        losses = [step.eval_loss or 0 for step in self._evaluated()]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    def _recent_gap(self, step: int) -> float:
        recent = self.history[max(0, step - self._eval_every) : step]
        return sum(metrics.mean_gap for metrics in recent) / len(recent)


def default_lr(classifier: Classifier, options: RewardTrainOptions) -> float:
    """1e-5 from a hidden size of 2,048 up. Narrower models and partial tuning need more."""
    width = classifier.backbone.text_config.hidden_size
    full = 1e-5 * min(5, max(1, 2048 / width))
    return full * (10 if options.adapters else 4 if options.partial else 1)
