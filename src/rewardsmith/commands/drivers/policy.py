"""The driver of `policy sft`, `policy dpo` and `policy train`."""

from collections.abc import Mapping
from functools import partial

from rewardsmith.backend.distributed.controller import Controller
from rewardsmith.backend.models.classes import language_model_class
from rewardsmith.backend.text.tokenizer import base_of
from rewardsmith.backend.vllm.start import on_engine
from rewardsmith.backend.workers.loading import load_language_model
from rewardsmith.backend.workers.sampler import Sampler, load_sampler
from rewardsmith.commands.drivers.memory_check import check_memory, check_rl_memory
from rewardsmith.commands.drivers.reward_check import check_reward, warn_of_graded_reasoning
from rewardsmith.commands.inputs.files import input_files
from rewardsmith.commands.inputs.identity import read_inputs
from rewardsmith.core.storage import draft_of
from rewardsmith.core.types import Preference, Task
from rewardsmith.errors import InputError
from rewardsmith.monitor.results import RunSummary
from rewardsmith.report.terminal.live import offline_progress, policy_progress
from rewardsmith.runs.names import has_model
from rewardsmith.runs.run_folder import RunFolder
from rewardsmith.scorers.environment import load_environment
from rewardsmith.scorers.function.batch import PolicyContext
from rewardsmith.scorers.load import load_judge, load_rewards
from rewardsmith.serve.export.hub import push_policy, require_write_access
from rewardsmith.train.offline.examples import Split
from rewardsmith.train.offline.options import OfflineTrainingOptions
from rewardsmith.train.offline.run import train_offline
from rewardsmith.train.rl.options import PolicyTrainOptions
from rewardsmith.train.rl.preflight import check_audits
from rewardsmith.train.rl.prompts import choose_prompts
from rewardsmith.train.rl.run import train_policy
from rewardsmith.train.summary import finished_summary


def drive(
    options: PolicyTrainOptions | OfflineTrainingOptions, controller: Controller
) -> RunSummary:
    if options.save == "adapter" and base_of(options.model) != options.model:
        raise InputError(
            f"{options.model} is an adapter, and a second one can't be saved on top of it. "
            "Use --save merged, here or for that model."
        )
    config, data = read_inputs(options)
    if options.push_to_hub is not None:
        require_write_access(options.push_to_hub, options.public)
    with RunFolder(options, controller, config, input_files(options)) as folder:
        summary = finished_summary(folder, options.steps) or (
            _rl(options, folder, data)
            if isinstance(options, PolicyTrainOptions)
            else _offline(options, folder, data)
        )
    return push_policy(summary, config.options) if options.push_to_hub else summary


def _rl(
    options: PolicyTrainOptions, folder: RunFolder, data: Mapping[str, list[Task]]
) -> RunSummary:
    tasks, held_out, pool = data["prompts"], data.get("eval_data"), folder.pool
    context = PolicyContext(options.model, options.trust_remote_code, steps=options.steps)
    context.environment = environment = load_environment(options)
    reward = load_rewards(options.reward, options.reward_weight, pool, options.aggregate, context)
    check_audits(reward, force=options.force)
    if not folder.resumed:
        check_reward(reward, tasks, options, context)
    judge = load_judge(options.judge, options, pool, context) if options.judge else None
    if not _has_taken_its_steps(folder, options.steps):
        check_rl_memory(reward, pool, options)
    pool.seed(options.seed)
    sampler = load_sampler(options.model, tasks, options, pool, options, environment)
    if options.score_reasoning and sampler.model.encoder.template.thinking:
        warn_of_graded_reasoning(reward)
    prompts = choose_prompts(tasks, held_out, sampler, reward, options, folder.grouping)
    scratch = draft_of(folder.path.resolve() / "vllm")
    with on_engine(sampler, options.model, options, scratch) as sampler:
        return train_policy(
            sampler, reward, judge, prompts, options, folder, policy_progress, context
        )


def _offline(
    options: OfflineTrainingOptions, folder: RunFolder, data: Mapping[str, list[Preference]]
) -> RunSummary:
    split = Split.of(data["data"], data.get("eval_data"), options, folder.grouping)
    context, pool = PolicyContext(options.model, options.trust_remote_code), folder.pool
    judge = load_judge(options.judge, options, pool, context) if options.judge else None
    # As in RL, a DPO model that has no chat template continues prompts that are plain text.
    is_text = options.kind == "dpo" and all(row.task.is_text for row in split.train)
    chat = bool(options.system) or not is_text
    load = partial(
        load_language_model, options.model, pool, chat, template_kwargs=options.template_kwargs
    )
    if not _has_taken_its_steps(folder, options.steps):
        check_memory(options.model, language_model_class, pool, options)
    pool.seed(options.seed)
    tuned, load_start = Sampler.of(load(options), options), partial(load, None)
    return train_offline(tuned, load_start, judge, split, options, folder, offline_progress)


def _has_taken_its_steps(folder: RunFolder, steps: int | None) -> bool:
    """Such a run was cut short in its last evaluation, and needs no memory for gradients."""
    if not (checkpoint := folder.checkpoint):
        return False
    if steps is None:  # It counts epochs, and can't be extended.
        return has_model(folder.path / "final")
    return checkpoint.step >= steps or bool(checkpoint.state.get("stop"))
