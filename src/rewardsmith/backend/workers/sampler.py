"""The text side of sampling: from tasks to a rollout engine, and from its ids to transcripts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from rewardsmith.backend.models.generation import SamplingParams
from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.options import SamplingOptions, TuningOptions
from rewardsmith.backend.text.loss_mask import TrainingEncoder
from rewardsmith.backend.text.refusal import Refused, accepted_prompts
from rewardsmith.backend.text.thinking import Reply
from rewardsmith.backend.workers.batch import Ragged, Trajectories
from rewardsmith.backend.workers.dialogue import Dialogue, TurnReader
from rewardsmith.backend.workers.engine import BuiltinEngine, RolloutEngine
from rewardsmith.backend.workers.loading import load_language_model
from rewardsmith.backend.workers.model_worker import ModelWorker
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.core.formatting import counted
from rewardsmith.core.types import Task, Transcript
from rewardsmith.episodes.environment import Environment
from rewardsmith.errors import InputError

log = logging.getLogger(__name__)
# Each holds an instance of the environment, and a thread.
_MAX_EPISODES_AT_ONCE = 1024


@dataclass(frozen=True)
class Sampler:
    """Samples from a policy. It ignores the model's own generation settings."""

    policy: ModelWorker[LanguageModel]
    engine: RolloutEngine
    options: SamplingOptions
    top_p: float = 1.0
    """Training needs 1, since its log-probabilities are those of the whole distribution."""
    keep_trunk_states: bool = False
    environment: Environment = field(default_factory=Environment)
    """By default nothing replies to the policy, so an episode is one turn."""

    @classmethod
    def of(cls, policy: ModelWorker[LanguageModel], options: SamplingOptions) -> Self:
        return cls(policy, BuiltinEngine(policy), options)

    @property
    def model(self) -> LanguageModel:
        return self.policy.model

    @cached_property
    def training_encoder(self) -> TrainingEncoder:
        """It gives a transcript the ids that it would have if this sampler had written it."""
        return TrainingEncoder(self.model.encoder, self.model.stop_ids, self.options.system)

    def prompt_ids(self, task: Task) -> list[int]:
        """The task's own system message overrides --system."""
        return self.model.encoder.encode_prompt(self._with_system(self._with_tools(task)))

    def has_room(self, task: Task) -> bool:
        return 0 < len(self.prompt_ids(task)) <= self._max_prompt_length

    def fits(self, task: Task) -> bool:
        """Whether the chat template accepts the prompt, and it leaves room for a response."""
        try:
            return self.has_room(task)
        except Refused:
            return False

    def respond(self, tasks: Sequence[Task], *, seed: int, count: int = 1) -> list[Transcript]:
        size = _MAX_EPISODES_AT_ONCE // count if self.environment.factory else len(tasks)
        size, transcripts = max(1, size), []
        for start in range(0, len(tasks), size):
            own_seed = [seed, start] if start else [seed]
            transcripts += self.rollout(tasks[start : start + size], own_seed, count).transcripts
        return transcripts

    def rollout(self, tasks: Sequence[Task], seed: Sequence[int], count: int = 1) -> Trajectories:
        """`count` episodes of each task, to score and to train on."""
        dialogues = self._dialogues(tasks, seed, count)
        return _trajectories(dialogues, count, self.engine.generate(dialogues, self._params, seed))

    def start_rollout(
        self, tasks: Sequence[Task], seed: Sequence[int], count: int = 1
    ) -> Callable[[], Trajectories]:
        """Like `rollout`, but returns a function that waits for it, on any thread."""
        dialogues = self._dialogues(tasks, seed, count)
        future = self.engine.start(dialogues, self._params, seed)
        return lambda: _trajectories(dialogues, count, future.result())

    def reply(self, transcript: Transcript) -> Reply:
        """A sampled transcript's last answer and its reasoning, even with --no-score-reasoning."""
        sampled = transcript.generation
        assert sampled
        if turns := [each for each in sampled.messages if each["role"] == "assistant"]:
            return Reply(turns[-1]["content"], turns[-1].get("reasoning_content"), turns[-1])
        text = self._reader.text(sampled.prompt_ids, sampled.ids)
        prefilled = bool(self.model.encoder.turns_of(transcript.task)[1])
        return self._reader.read(text, sampled.prompt_ids, prefilled=prefilled)[0]

    def for_model(self, model: ModelWorker[LanguageModel]) -> Self:
        """The same settings and engine, for a model of the same shape."""
        return replace(self, policy=model, engine=self.engine.for_model(model))

    @property
    def _max_prompt_length(self) -> int:
        return self.model.encoder.max_length - self.options.max_new_tokens

    @cached_property
    def _reader(self) -> TurnReader:
        return TurnReader(self.model, self.options, self.environment)

    @property
    def _params(self) -> SamplingParams:
        params = self._reader.params
        return replace(params, top_p=self.top_p, keep_trunk_states=self.keep_trunk_states)

    def _with_system(self, task: Task) -> Task:
        return self.model.encoder.with_system(task, self.options.system)

    def _with_tools(self, task: Task) -> Task:
        """The environment's tools take the place of any that the row defines."""
        if not self.environment:
            return task
        if self.model.encoder.is_templated(task):  # Its markup has no place for them.
            turns, prefill = self.model.encoder.turns_of(task)
            task = replace(task, messages=(*turns, *filter(None, [prefill])), is_text=False)
        return replace(task, tools=self.environment.definitions or task.tools)

    def _dialogues(self, tasks: Sequence[Task], seed: Sequence[int], count: int) -> list[Dialogue]:
        """A group's episodes are reset with one seed, so that they get the same problem.

        So do two models in a comparison, whose seeds differ only in their higher bits.
        """
        dialogues, low_bits = [], [each % 2**32 for each in seed]
        for group, row in enumerate(tasks):
            task, prompt = None, list[int]()
            for _ in range(count):
                episode = self.environment.start(row, [*low_bits, group], self._with_tools(row))
                if not task or task.messages != episode.task.messages:
                    task, prompt = episode.task, self._checked_prompt(episode.task)
                dialogues.append(Dialogue(episode, self._with_system(task), prompt, self._reader))
        return dialogues

    def _checked_prompt(self, task: Task) -> list[int]:
        if not 0 < len(prompt := self.prompt_ids(task)) <= self._max_prompt_length:
            raise InputError(
                f"The prompt {task.text[:60]!r} has {len(prompt)} tokens, and beside "
                f"--max-new-tokens the model has room for 1 to {self._max_prompt_length}. "
                "Change one of them."
            )
        return prompt


def _trajectories(dialogues: Sequence[Dialogue], count: int, version: int) -> Trajectories:
    """`count` consecutive dialogues are a group."""
    states = [row for each in dialogues for row in each.trunk_states if row is not None]
    return Trajectories(
        [each.transcript() for each in dialogues],
        [sample for n, each in enumerate(dialogues) for sample in each.samples(n, n // count)],
        [entropy for each in dialogues for entropy in each.entropies],
        version,
        Ragged(states) or None,
    )


def fitting_rows(tasks: Sequence[Task], samplers: Sequence[Sampler]) -> list[Task]:
    accepted = accepted_prompts(tasks, lambda task: all(s.has_room(task) for s in samplers))
    kept = [task for task, has_room in accepted if has_room]
    if not kept:
        raise InputError("No prompt leaves room for --max-new-tokens. Lower it.")
    if dropped := len(accepted) - len(kept):
        log.warning("Dropped %s with no room for --max-new-tokens.", counted(dropped, "prompt"))
    return kept


def load_sampler(
    name: str,
    tasks: Sequence[Task],
    options: SamplingOptions,
    pool: WorkerPool,
    tuning: TuningOptions | None = None,
    environment: Environment | None = None,
) -> Sampler:
    """If the model has no chat template, prompts that are plain strings are text to continue."""
    chat = bool(options.system or environment) or not all(task.is_text for task in tasks)
    policy = load_language_model(name, pool, chat, tuning, options.template_kwargs)
    return replace(Sampler.of(policy, options), environment=environment or Environment())
