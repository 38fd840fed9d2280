"""A whole training run: each member trained, calibrated and saved, then the whole audited."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from rewardsmith.audit.pairs.run import Plan, run_audit
from rewardsmith.audit.pairs.summary import Files
from rewardsmith.audit.results import read_audit
from rewardsmith.backend.models.classifier import Classifier
from rewardsmith.backend.workers.model_worker import ModelWorker
from rewardsmith.core.formatting import listed
from rewardsmith.core.results import Finding
from rewardsmith.data.sources import as_arguments
from rewardsmith.data.write import write_preferences
from rewardsmith.report.write import write_audit
from rewardsmith.runs.checkpoints import Checkpoint
from rewardsmith.runs.manifest import (
    Ensemble,
    InputRecipe,
    Manifest,
    Normalisation,
    SharedBase,
    read_manifest,
)
from rewardsmith.runs.metrics import RewardStep
from rewardsmith.runs.names import HELD_OUT_FILE, MANIFEST_FILE, MEMBER_WEIGHTS_FILE, METRICS_FILE
from rewardsmith.runs.run_folder import RunFolder
from rewardsmith.scorers.base import Scorer
from rewardsmith.scorers.model import AGGREGATES
from rewardsmith.train.loop import OnStep, Progress, no_progress, run_loop, warn_of
from rewardsmith.train.reward.calibration import (
    cross_fit_temperatures,
    fit_calibration,
    fit_normalisation,
    project_out_length,
)
from rewardsmith.train.reward.examples import TrainingData, count_pairs, sequences_of
from rewardsmith.train.reward.options import RewardTrainOptions
from rewardsmith.train.reward.results import TrainedReward
from rewardsmith.train.reward.trainer import RewardTrainer
from rewardsmith.train.reward.trunk_cache import TrunkCache

log = logging.getLogger(__name__)
_MAX_CALIBRATED_ON_TRAINING = 500


def train_reward(
    load_start: Callable[[], ModelWorker[Classifier]],
    load_saved: Callable[[], Scorer],
    data: TrainingData,
    options: RewardTrainOptions,
    folder: RunFolder,
    progress: Progress = no_progress,
) -> TrainedReward:
    """Each member starts from `load_start()`. `load_saved()` is the folder's model, to audit."""
    trained, evaluated = count_pairs(data.train), count_pairs(data.evaluation)
    dropped, findings = listed(data.dropped), list(data.findings)
    log.info("Training on %d pairs and evaluating on %d. Dropped: %s.", trained, evaluated, dropped)
    warn_of(findings)
    if folder.resumed and (manifest := read_manifest(folder.path)):
        log.info("%s is already finished.", folder.path)
    else:
        run = RewardRun(load_start, data, options, folder)
        with progress() as on_step:
            manifest = run.train(on_step)
        findings += run.findings
        del run  # Frees its model and optimizer before the audit loads the saved one.
    audit = None
    has_pairs = options.eval_data is not None or any(each.row.pairs() for each in data.evaluation)
    if options.audit and not has_pairs:
        log.warning("Too few prompts to hold any out, so there is no audit. Give --eval-data.")
    elif options.audit and not (audit := read_audit(folder.path)):
        pairs = folder.path / HELD_OUT_FILE if options.eval_data is None else options.eval_data
        files = Files(as_arguments(pairs), as_arguments(options.data))
        audit = run_audit(
            Plan(str(folder.path), load_saved(), data.held_out, manifest, files=files)
        )
        with folder.publishing() as draft:
            write_audit(draft, audit)
    return TrainedReward(
        out=folder.path,
        steps=(folder.path / METRICS_FILE).read_bytes().count(b"\n"),
        train_pairs=trained,
        eval_pairs=evaluated,
        dropped=data.dropped,
        calibration=manifest.calibration,
        findings=findings,
        audit=audit,
    )


class RewardRun:
    """An ensemble's members train one after another, and `steps` counts across all of them."""

    def __init__(
        self,
        load_start: Callable[[], ModelWorker[Classifier]],
        data: TrainingData,
        options: RewardTrainOptions,
        folder: RunFolder,
    ) -> None:
        self.options, self.data, self.folder = options, data, folder
        self.findings: list[Finding] = []
        self.steps = 0
        self._load_start, self._cache = load_start, TrunkCache()
        self._calibration_rows = data.evaluation or data.train[:_MAX_CALIBRATED_ON_TRAINING]
        if not data.evaluation:
            log.warning("No held-out pair is usable, so the scale is set on training pairs.")
        # Each finished member's normalised scores for the calibration rows.
        self._member_scores = folder.checkpoint.state["member_scores"] if folder.checkpoint else []
        self._trainer = self._new_trainer()

    @property
    def planned_steps(self) -> int:
        """Those of the current member."""
        return len(self._trainer.plan)

    @property
    def finished(self) -> bool:
        return self._trainer.finished and len(self._member_scores) == self.options.ensemble - 1

    def train(self, on_step: OnStep) -> Manifest:
        """The manifest is written last, so a folder that has one is complete."""
        run_loop(self, self.folder, on_step, save_last=False)
        manifest = self._finish_member()
        if self.options.ensemble > 1:
            manifest = self._as_ensemble(manifest)
        if self.options.eval_data is None:
            write_preferences(self.folder.path / HELD_OUT_FILE, self.data.held_out)
        manifest.write(self.folder.path / MANIFEST_FILE)
        self.folder.checkpoints.remove_all()
        return manifest

    def step(self) -> RewardStep:
        if self._trainer.finished:
            self._finish_member()
            del self._trainer  # Frees its model before the next one loads.
            self._trainer = self._new_trainer()
        metrics = self._trainer.step()
        self.steps += 1
        return metrics

    def save_checkpoint(self, folder: Path) -> dict[str, Any]:
        return self._trainer.save_checkpoint(folder) | {"member_scores": self._member_scores}

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.steps = checkpoint.step
        self._trainer.load_checkpoint(checkpoint)

    def _new_trainer(self) -> RewardTrainer:
        member, options, pool = len(self._member_scores), self.options, self.folder.pool
        pool.seed((options.seed + member * 1_000_003) % 2**32)
        worker = self._load_start()
        # Held-out rows are always used again: for evaluation, debiasing and calibration.
        reused = self.data.evaluation + self.data.train * (options.epochs * options.ensemble > 1)
        self._cache.fill(worker, reused, options.trunk_cache)
        return RewardTrainer(worker, self.data, options, member, self._cache)

    def _finish_member(self) -> Manifest:
        trainer, worker, rows = self._trainer, self._trainer.worker, self._calibration_rows
        if len(trainer.history) < len(trainer.plan):
            log.info("Stopped early, after step %d. The best model is kept.", len(trainer.history))
        if finding := trainer.overfitting():
            self.findings.append(finding)
        if self.options.patience:
            worker.restore_snapshot()
        if self.options.length_debias:
            project_out_length(worker, self._cache.batch(sequences_of(rows)), rows)
        raw = (trainer.held_out_scores() if self.data.evaluation else trainer.scores(rows)).tolist()
        scale = fit_normalisation(raw)
        scores = [(score - scale.mean) / scale.std for score in raw]
        manifest = Manifest(
            base_model=self.options.model,
            input=InputRecipe(
                max_length=self.data.max_length,
                pooling="last-token" if worker.model.is_decoder else "first-token",
            ),
            normalisation=scale,
            **self._calibrate(scores),
            length_debiased=self.options.length_debias,
            training_prompts=self.data.trained_prompts.fingerprints,
            worked_examples=self.data.trained_prompts.worked_examples,
        )
        with self.folder.publishing() as draft:
            if self.options.ensemble == 1:
                worker.save(draft)
            else:
                self._save_member(worker, manifest, draft)
        self._member_scores.append(scores)
        return manifest

    def _calibrate(self, scores: list[float]) -> dict[str, Any]:
        """The manifest's fields. With no held-out rows, they keep their defaults."""
        if not (rows := self.data.evaluation):
            return {}
        return {
            "calibration": fit_calibration(scores, rows),
            "cross_fitted_temperatures": cross_fit_temperatures(scores, rows),
        }

    def _save_member(self, worker: ModelWorker, manifest: Manifest, folder: Path) -> None:
        member = len(self._member_scores)
        home = folder / _member_folder(member)
        home.mkdir(parents=True, exist_ok=True)
        if not self.options.partial:
            worker.save(home)
        else:
            weights = worker.weights(worker.backbone.trainable())
            save_file({k: w.contiguous() for k, w in weights.items()}, home / MEMBER_WEIGHTS_FILE)
            if member == 0:
                worker.save(folder / SharedBase().folder, merge_adapters=False)
        manifest.write(home / MANIFEST_FILE)

    def _as_ensemble(self, member: Manifest) -> Manifest:
        options = self.options
        rank = options.lora_rank if options.adapters else None
        ensemble = Ensemble(
            members=[_member_folder(index).as_posix() for index in range(options.ensemble)],
            aggregate=options.aggregate,
            shared_base=SharedBase(lora_rank=rank, train_layers=options.train_layers)
            if options.partial
            else None,
        )
        combined = list(map(AGGREGATES[options.aggregate], zip(*self._member_scores, strict=True)))
        changes = {"normalisation": Normalisation(), **self._calibrate(combined)}
        return member.model_copy(update={"ensemble": ensemble, **changes})


def _member_folder(index: int) -> Path:
    return Path("members", str(index))
