"""The table that ends a recipe: it samples each stage's model on prompts that none trained on."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from rewardsmith.backend.workers.batch import Trajectories
from rewardsmith.backend.workers.loading import load_language_model
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.backend.workers.sampler import Sampler, fitting_rows
from rewardsmith.commands.inputs.identity import read_data
from rewardsmith.core.formatting import counted
from rewardsmith.core.types import Task
from rewardsmith.data.prompts import KnownPrompts, fingerprints
from rewardsmith.data.read import read_prompts
from rewardsmith.evaluate.methods import MethodResponses, compare_methods
from rewardsmith.evaluate.results import Methods
from rewardsmith.evaluate.scoring import groups_of
from rewardsmith.pipelines.recipe.options import MethodsOptions
from rewardsmith.report.records import read_run
from rewardsmith.runs import migrations
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.names import CONFIG_FILE
from rewardsmith.scorers.base import Scorer
from rewardsmith.scorers.function.batch import PolicyContext
from rewardsmith.scorers.judge import warn_if_judge_is_reward
from rewardsmith.scorers.load import load_judge, load_rewards
from rewardsmith.train.offline.examples import Split

log = logging.getLogger(__name__)
_NAMES = {"sft": "SFT", "dpo": "DPO"}


def held_out_prompts(stages: Mapping[str, Any], options: MethodsOptions) -> list[Task]:
    """Those of [compare] or, by default, of the last stage. One row for each prompt."""
    trained = reduce(or_, (_trained_on(*stage) for stage in stages.items()))
    if options.prompts is not None:
        rows = read_prompts(options.prompts, options)
    else:
        last = list(stages.values())[-1]
        own = last.prompts if "policy" in stages else last.data
        source = own if last.eval_data is None else last.eval_data
        rows = read_prompts(source, migrations.read_options(last))
    unseen = trained.others(rows)
    if (seen := len(rows) - len(unseen)) and options.prompts is not None:
        log.warning("Left out %s of [compare] that a stage trained on.", counted(seen, "prompt"))
    return list(dict(zip(fingerprints(unseen), unseen, strict=True)).values())[: options.limit]


def _trained_on(stage: str, options: Any) -> KnownPrompts:
    data = read_data(options)
    if stage != "policy":
        grouping = RunConfig.read(options.out / CONFIG_FILE).grouping
        return KnownPrompts.of(
            Split.of(data["data"], data.get("eval_data"), options, grouping).train
        )
    # The validation set chose best/, so only the test set counts as held out.
    test = None if "eval_data" in data else read_run(options.out).comparison
    held_out = KnownPrompts.of(match.prompt for match in (test.samples if test else ()))
    return KnownPrompts.of(held_out.others(data["prompts"]))


def compare_stages(
    stages: Mapping[str, Any], tasks: Sequence[Task], options: MethodsOptions
) -> Methods:
    """`stages` has the options of each finished stage that tuned a language model."""
    start = next(iter(stages.values())).model
    pool, context = WorkerPool.start(options), PolicyContext(start, options.trust_remote_code)
    reward = None
    if options.reward:
        weights = options.reward_weight
        reward = load_rewards(options.reward, weights, pool, options.aggregate, context)
    judge = load_judge(options.judge, options, pool, context) if options.judge else None
    chat = "sft" in stages or bool(options.system) or not all(task.is_text for task in tasks)
    sampling = _Sampling(list(tasks), options, pool, chat)
    entries = [sampling.of_start(start)]
    entries += [sampling.of_stage(name, stages[name]) for name in _NAMES if name in stages]
    if reward:
        source = stages["policy"].model if "policy" in stages else None
        default = entries[1].model if "sft" in stages else start
        entries.append(sampling.best_of_n(source or default, reward))
    if "policy" in stages:
        entries.append(sampling.of_stage("policy", stages["policy"]))
    caveats = warn_if_judge_is_reward(options.judge, options.reward)
    return compare_methods(entries, judge, reward, caveats)


@dataclass
class _Sampling:
    """Each model is loaded for its own row, and has its own random numbers."""

    tasks: list[Task]
    options: MethodsOptions
    pool: WorkerPool
    chat: bool
    _stream: int = 0

    def of_start(self, model: str) -> MethodResponses:
        sampler = self._load(model)
        self.tasks = fitting_rows(self.tasks, [sampler])
        sampled, seconds = self._rollout(sampler)
        return MethodResponses("Start", model, sampled.transcripts, seconds)

    def of_stage(self, stage: str, trained: Any) -> MethodResponses:
        run = read_run(trained.out)
        assert run.summary
        model = str(trained.out / run.summary.model_folder)
        sampled, seconds = self._rollout(self._load(model))
        before = self._load(trained.model).policy.logprobs(sampled.batch, self.options.temperature)
        kl = (sampled.logprobs.flat() - before.flat()).sum().item() / len(self.tasks)
        training = run.summary.reference_seconds + sum(run.series("seconds")[1])
        name = _NAMES.get(stage) or trained.algo.upper()
        return MethodResponses(name, model, sampled.transcripts, seconds, kl, training)

    def best_of_n(self, model: str, reward: Scorer) -> MethodResponses:
        count, sampler, began = self.options.best_of, self._load(model), time.perf_counter()
        groups = groups_of(self._rollout(sampler, count)[0].transcripts, count, reward)
        best = [(group.ranked().responses or group.responses)[0] for group in groups]
        kl = math.log(count) - (count - 1) / count  # An upper bound, which is exact without ties.
        return MethodResponses(f"Best of {count}", model, best, time.perf_counter() - began, kl)

    def _load(self, model: str) -> Sampler:
        log.info("Loading %s for the comparison.", model)
        policy = load_language_model(
            model, self.pool, self.chat, None, self.options.template_kwargs
        )
        return Sampler.of(policy, self.options)

    def _rollout(self, sampler: Sampler, count: int = 1) -> tuple[Trajectories, float]:
        self._stream, began = self._stream + 1, time.perf_counter()
        sampled = sampler.rollout(self.tasks, [self.options.seed, self._stream], count)
        return sampled, time.perf_counter() - began
