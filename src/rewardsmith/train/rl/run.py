"""A policy's training run: its steps, the monitor that watches them, and the models it saves."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rewardsmith.backend.workers.model_worker import ModelWorker
from rewardsmith.backend.workers.sampler import Sampler
from rewardsmith.core.types import Task, Transcript
from rewardsmith.diagnosis.diagnose import why_not_learning
from rewardsmith.errors import NonFiniteLogits, ServiceError
from rewardsmith.evaluate.held_out import PromptSets
from rewardsmith.monitor.options import Algorithm, WatchConfig
from rewardsmith.monitor.results import Alarm, Ending, RunSummary
from rewardsmith.monitor.watch import RunWatcher
from rewardsmith.runs.checkpoints import Checkpoint
from rewardsmith.runs.metrics import PolicyStep
from rewardsmith.runs.names import SAMPLES_FILE
from rewardsmith.runs.rollouts import RolloutFiles
from rewardsmith.runs.run_folder import RunFolder
from rewardsmith.scorers.base import Scorer
from rewardsmith.scorers.environment import unrun_tools
from rewardsmith.scorers.function.batch import PolicyContext
from rewardsmith.scorers.judge import Judge
from rewardsmith.train.loop import OnStep, Progress, no_progress, require_within, run_loop, warn_of
from rewardsmith.train.rl.options import PolicyTrainOptions
from rewardsmith.train.rl.preflight import preflight
from rewardsmith.train.rl.trainer import PolicyTrainer, StepResult
from rewardsmith.train.summary import write_summary

_SAMPLE_PROMPTS = 5


def train_policy(
    sampler: Sampler,
    reward: Scorer,
    judge: Judge | None,
    prompts: PromptSets,
    options: PolicyTrainOptions,
    folder: RunFolder,
    progress: Progress = no_progress,
    context: PolicyContext | None = None,
) -> RunSummary:
    """Tune the sampler's model, and write the models and their summary into the folder.

    `context` is the one that the reward functions were loaded with. It tells them the step.
    """
    folder.trains_on(prompts.training, options.model)
    trainer = PolicyTrainer(sampler, reward, prompts.training, options)
    if context:
        context.finished_steps = lambda: trainer.steps
    watcher = RunWatcher(
        watch_config(options),
        prompts,
        policy=sampler,
        start=sampler.for_model(trainer.reference),
        reward=trainer.scorer,
        judge=judge,
        append=folder.append,
    )
    run = PolicyRun(trainer, watcher, folder, [*prompts.test, *prompts.training][:_SAMPLE_PROMPTS])
    notes = unrun_tools(prompts.training, sampler.environment)
    warn_of(notes)
    if not folder.resumed:
        preflight(trainer)
        if judge or not sampler.environment.factory:  # An environment scores no trial text.
            watcher.check_judge()
    with progress(lambda: run.recent) as on_step:
        ending = run.train(on_step)
    try:
        summary, comparison = watcher.conclude(ending)
    except ServiceError as error:
        message = f"{error.message} The run and its models are saved."
        raise type(error)(message, advice="resume") from error
    if summary.verdict != "pass":
        notes = [*notes, *why_not_learning(folder.path)]
    summary = summary.model_copy(update={"findings": [*summary.findings, *notes]})
    write_summary(folder, summary, comparison)
    return summary


def watch_config(options: PolicyTrainOptions) -> WatchConfig:
    algorithm = Algorithm(
        kl_target_for=options.kl_target_for,
        epochs=options.epochs,
        minibatches=options.minibatches,
        clips_tokens=options.settings.ratio == "token" and options.settings.policy_loss == "ppo",
        normalises_rewards=options.settings.normalise_rewards,
        critic_warmup=options.critic_warmup if options.algo == "ppo" else 0,
        disagreement_penalty=options.disagreement_penalty,
        fp32=options.precision == "fp32",
    )
    return WatchConfig(
        out=options.out,
        model=options.model,
        steps=options.steps,
        seed=options.seed,
        eval_interval=options.eval_interval,
        checkpoint_due=options.checkpoint_due,
        algorithm=algorithm,
        mode=options.monitor,
        intended=options.intended,
        has_eval_data=options.eval_data is not None,
        reading=options,
    )


@dataclass
class PolicyRun:
    trainer: PolicyTrainer
    watcher: RunWatcher
    folder: RunFolder
    sample_prompts: list[Task]
    """The prompts of `samples.txt`."""
    recent: Transcript | None = None
    _stop: Alarm | None = None

    @property
    def steps(self) -> int:
        return self.trainer.steps

    @property
    def planned_steps(self) -> int:
        return self.trainer.options.steps

    @property
    def finished(self) -> bool:
        return self.steps >= self.planned_steps or self._stop is not None

    def train(self, on_step: OnStep) -> Ending:
        """Take the remaining steps and write `final/` and `best/`.

        The policy is left with the best step's weights or, if that is step 0, the last step's.
        """
        run_loop(self, self.folder, on_step, save_last=True)
        policy, reference = self.trainer.policy, self.trainer.reference
        checkpoint = self.folder.checkpoint
        took_no_step = checkpoint and checkpoint.step == self.steps
        if took_no_step and not self._stop and (key := self.watcher.evaluate_latest()):
            policy.snapshot(key)
        changed = not policy.equals(reference)
        best_step, snapshot = self.watcher.best(self._stop)
        best_step *= changed
        self._publish("final", policy)
        if best_step and snapshot:
            policy.restore_snapshot(snapshot)
        self._publish("best", policy if best_step else reference)
        return Ending(self.steps, best_step, self._stop, changed)

    def step(self) -> PolicyStep | None:
        metrics = None
        try:
            result = self.trainer.step()
            metrics, self.recent = result.metrics, result.transcripts[0]
            metrics = self._observe(result)
            if self.finished or self.trainer.options.checkpoint_due(self.steps):
                self._write_samples()
        except NonFiniteLogits as error:
            self._stop = self._divergence(str(error))
        except ServiceError:
            if metrics:  # The step was taken, and will be in the checkpoint.
                self.folder.log(self.steps, metrics)
            raise
        return metrics

    def save_checkpoint(self, folder: Path) -> dict[str, Any]:
        return self.trainer.save_checkpoint(folder) | {
            "watcher": self.watcher.state(),
            "stop": self._stop and self._stop.model_dump(),
        }

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        require_within(self.planned_steps, checkpoint, self.folder.path)
        state = checkpoint.state
        self._stop = state["stop"] and Alarm(**state["stop"])
        self.watcher.load_state(state["watcher"])
        self.trainer.load_checkpoint(checkpoint, has_snapshot=self.watcher.has_snapshot)

    @cached_property
    def _rollouts(self) -> RolloutFiles:
        """Made after the first new step, when the folder has been claimed."""
        return RolloutFiles(self.folder.path, self.trainer.options.rollouts_limit, self.steps - 1)

    def _observe(self, result: StepResult) -> PolicyStep:
        outliers = self.trainer.shaper.outliers
        self._rollouts.add(self.steps, result.rollouts())
        # The monitor knows a task by its row, and keeps transcripts for longer than an instance.
        transcripts = [
            replace(each, task=each.outcome.row, outcome=None) if each.outcome else each
            for each in result.transcripts
        ]
        seen = self.watcher.observe(result.metrics, transcripts, result.scores, outliers)
        self._stop = seen.stop
        if any(worker.diverged for worker in self.trainer.learner.workers):
            self._stop = self._divergence("The gradients were not finite several times in a row.")
        if seen.snapshot:
            self.trainer.policy.snapshot(seen.snapshot)
        return seen.metrics

    def _divergence(self, cause: str) -> Alarm:
        bf16 = self.trainer.policy.backbone.compute.bf16
        message = f"{cause} Lower --lr{', or try --precision fp32' * bf16}."
        step = self.steps
        return Alarm(
            step=step, code="non_finite", message=message, outcome="collapsed", onset_step=step
        )

    def _write_samples(self) -> None:
        sampled = self.trainer.sampler.respond(self.sample_prompts, seed=self.trainer.options.seed)
        entries = [f"> {each.task.text}\n{each.text}\n\n" for each in sampled]
        self.folder.append(SAMPLES_FILE, f"===== step {self.steps} =====\n\n{''.join(entries)}")

    def _publish(self, name: str, model: ModelWorker) -> None:
        options = self.trainer.options
        with self.folder.publishing() as draft:
            model.save(draft / name, adapter=options.save == "adapter", dtype=options.save_dtype)
