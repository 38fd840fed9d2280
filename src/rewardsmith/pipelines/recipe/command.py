import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import rewardsmith
from rewardsmith.audit.results import read_audit
from rewardsmith.backend.distributed.environment import launched_processes
from rewardsmith.commands.decorator import command
from rewardsmith.commands.inputs.files import input_files, specs_by_option
from rewardsmith.commands.inputs.identity import identify, read_data, read_inputs, require_models
from rewardsmith.commands.inputs.runs import with_models_of_runs
from rewardsmith.commands.train import policy_dpo, policy_sft, policy_train, reward_train
from rewardsmith.core.options import build, read_toml
from rewardsmith.core.storage import real_path
from rewardsmith.data.options import ReadOptions
from rewardsmith.data.read import read_prompts
from rewardsmith.errors import InputError, RewardsmithError, advising
from rewardsmith.evaluate.results import Methods
from rewardsmith.pipelines.harden.command import reward_harden
from rewardsmith.pipelines.harden.results import Hardened
from rewardsmith.pipelines.recipe.options import MethodsOptions, RunRecipeOptions
from rewardsmith.pipelines.recipe.results import Pipeline, Stages
from rewardsmith.pipelines.recipe.stages import (
    REWARD_STAGES,
    STAGES,
    last_reward_stage,
    override,
    plan,
    plan_comparison,
    recipe_advice,
)
from rewardsmith.report.records import read_run
from rewardsmith.runs import migrations
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.identity import fingerprint, fingerprint_rows
from rewardsmith.runs.names import HARDEN_FILE, MANIFEST_FILE, STAGES_FILE, config_file
from rewardsmith.runs.output import InputFiles, OutputFolder

log = logging.getLogger(__name__)
Plans = Mapping[str, Mapping[str, Any]]
_COMMANDS = {
    "reward": reward_train,
    "harden": reward_harden,
    "sft": policy_sft,
    "dpo": policy_dpo,
    "policy": policy_train,
}


@command(RunRecipeOptions)
def run(options: RunRecipeOptions) -> Pipeline:
    """Run the whole pipeline from one TOML file. A second call skips the finished stages."""
    recipe = read_toml(options.recipe)
    for setting in options.set:
        override(recipe, setting)
    out = recipe.pop("out", None)
    if not (options.out or isinstance(out, str)):
        raise InputError(
            f'{options.recipe} needs a line such as out = "runs/first", or give --out.'
        )
    inputs = {"RECIPE": [options.recipe]}
    try:
        return run_stages(recipe, options.out or Path(out), inputs, overwrite=options.overwrite)
    except RewardsmithError as error:
        error.args = (f"{error.message} {recipe_advice(error.message)}".rstrip(),)
        raise


def run_stages(
    recipe: Mapping[str, Any], out: Path, inputs: InputFiles, *, overwrite: bool
) -> Pipeline:
    """With `overwrite`, each stage replaces its own files, once its models have loaded."""
    plans = plan(recipe, out)
    comparing = plan_comparison(recipe, plans)
    if launched_processes() == 1:
        return _run_stages(plans, comparing, out, inputs, overwrite)
    from rewardsmith.backend.distributed.driver import run_driver

    timeout = max(build(STAGES[s], values).process_timeout for s, values in plans.items())
    return run_driver(lambda _: _run_stages(plans, comparing, out, inputs, overwrite), timeout)


def _run_stages(
    plans: Plans, comparing: MethodsOptions | None, out: Path, inputs: InputFiles, overwrite: bool
) -> Pipeline:
    results: dict[str, Any] = dict.fromkeys(STAGES)
    skipped, forced = [], plans.get("policy", {}).get("force")
    with OutputFolder(out, "recipe", inputs) as folder:
        if comparing:  # It runs last, so its inputs are checked before anything trains.
            if comparing.prompts is not None:
                read_prompts(comparing.prompts, comparing)
            require_models(comparing, except_in=[out / stage for stage in REWARD_STAGES])
        _check_pushes(plans)
        _begin(folder, out, plans, overwrite)
        for stage, values in plans.items():
            if not overwrite and _is_current(stage, values):
                log.info("The %s stage is finished, so it is skipped.", stage)
                skipped.append(stage)
                results[stage] = _stored_result(stage, out)
            else:
                if stage == "reward":
                    _check_data(values)
                results[stage] = run_stage(stage, values, overwrite)
                _record(stage, out, results[stage])
            if stage == last_reward_stage(plans) and results[stage].failed and not forced:
                break
        else:
            results["comparison"] = comparing and _comparison(plans, comparing, out)
    for stage in plans:
        if not results[stage] and (out / stage).is_dir():
            log.warning("%s is from an earlier call, and was left as it is.", out / stage)
    return Pipeline(out=out, skipped=skipped, **results)


def _check_pushes(plans: Plans) -> None:
    """A later stage's token is tried before an earlier stage trains."""
    for stage, values in list(plans.items())[1:]:
        if values.get("push_to_hub"):
            from rewardsmith.serve.export.hub import require_write_access  # It imports torch.

            options = build(STAGES[stage], values)
            require_write_access(options.push_to_hub, options.public)


def _comparison(plans: Plans, options: MethodsOptions, out: Path) -> Methods | None:
    # Imported late, so that a mistake in the recipe is reported before torch has loaded.
    from rewardsmith.pipelines.recipe.methods import compare_stages, held_out_prompts

    options = with_models_of_runs(options)
    tuned = {
        stage: _options(stage, values)
        for stage, values in plans.items()
        if stage not in REWARD_STAGES
    }
    if not (tasks := held_out_prompts(tuned, options)):
        log.warning("No prompt is held out from every stage. Give [compare] its own prompts.")
        return None
    scorers = {name: list(map(identify, specs)) for name, specs in specs_by_option(options).items()}
    inputs = fingerprint(options, list(tuned), scorers, fingerprint_rows(tasks))
    as_released = migrations.comparison_inputs(options, list(tuned), scorers, tasks)
    stages = Stages.read(out / STAGES_FILE)
    if not stages.comparison or stages.comparison_inputs not in (inputs, as_released):
        changes = {"comparison": compare_stages(tuned, tasks, options), "comparison_inputs": inputs}
        stages = stages.model_copy(update=changes)
        stages.write(out / STAGES_FILE)
    return stages.comparison


def claim_folder(out: Path, *, overwrite: bool) -> None:
    """Make it a recipe's folder, which `run_stages` accepts after other commands write there."""
    with OutputFolder(out, "recipe", {}) as folder:
        _begin(folder, out, {}, overwrite)


def _begin(folder: OutputFolder, out: Path, plans: Plans, overwrite: bool) -> None:
    started = folder.owns(STAGES_FILE)
    folder.check([STAGES_FILE], overwrite=overwrite, resume=started)
    if overwrite:
        for stage, values in plans.items():
            _check_before_overwriting(stage, values, [out / each for each in plans])
    folder.begin()
    if not started:
        Stages().write(out / STAGES_FILE)


def _check_before_overwriting(stage: str, values: Mapping[str, Any], folders: list[Path]) -> None:
    """A mistake in a later stage must show before an earlier one has been replaced."""
    options = _options(stage, values)
    earlier = folders[: folders.index(options.out)]
    to_be_trained = [*earlier, *(folder / "final" for folder in earlier)]
    inputs = input_files(options, except_in=to_be_trained)
    for option, files in inputs.items():
        for file, folder in ((file, folder) for file in files for folder in folders):
            if real_path(file).is_relative_to(real_path(folder)):
                raise InputError(
                    f"--overwrite would replace {folder}, which holds the {stage} stage's "
                    f"{option}, {file}. Move it, or choose another --out."
                )
    require_models(options, except_in=to_be_trained)
    config = RunConfig.of(options, dict.fromkeys(read_data(options), ""), {})
    with OutputFolder(options.out, "train", inputs) as output:
        output.check(config.files, overwrite=True)


def _is_current(stage: str, values: Mapping[str, Any]) -> bool:
    """Whether the stage has finished with these options and inputs, an earlier stage's included."""
    options = _options(stage, values)
    if _stored_result(stage, options.out.parent) is None:
        return False
    config, _ = read_inputs(options)
    return config.matches_run_in(options)


def _stored_result(stage: str, out: Path) -> Any:
    """The result of a finished stage, as its folder stands now. Otherwise None."""
    folder, stages = out / stage, Stages.read(out / STAGES_FILE)
    if stage not in stages.finished or not _config_path(stage, out).is_file():
        return None
    if stage == "harden":
        return Hardened.in_folder(folder) if (folder / HARDEN_FILE).is_file() else None
    if stage != "reward":
        summary = read_run(folder).summary
        return summary and summary.model_copy(update={"out": folder})
    same_run = stages.finished[stage] == RunConfig.read(_config_path(stage, out)).started
    if not (same_run and stages.reward and (folder / MANIFEST_FILE).is_file()):
        return None
    return stages.reward.model_copy(update={"out": folder, "audit": read_audit(folder)})


def run_stage(stage: str, values: Mapping[str, Any], overwrite: bool) -> Any:
    train: Any = _COMMANDS[stage]
    with advising(
        resume=f"To continue, run the same command again{', without --overwrite' * overwrite}.",
        restart=f"To redo this stage, move {values['out']} away. "
        "To redo them all, pass --overwrite.",
    ):
        return train(**values, resume=not overwrite, overwrite=overwrite)


def _record(stage: str, out: Path, result: Any) -> None:
    stages = Stages.read(out / STAGES_FILE)
    finished = stages.finished | {stage: RunConfig.read(_config_path(stage, out)).started}
    changes = {stage: result, "finished": finished, "comparison": None}
    stages.model_copy(update=changes).write(out / STAGES_FILE)


def _config_path(stage: str, out: Path) -> Path:
    return out / stage / config_file(STAGES[stage].kind)


def _options(stage: str, values: Mapping[str, Any]) -> Any:
    return with_models_of_runs(build(STAGES[stage], values))


def _check_data(values: Mapping[str, Any]) -> None:
    reading = {f.name: values[f.name] for f in dataclasses.fields(ReadOptions) if f.name in values}
    debiased = build(STAGES["reward"], values).length_debias
    for finding in rewardsmith.data_check(values["data"], **reading).findings:
        if finding.severity != "info":
            already_done = debiased and "--length-debias" in finding.remedy
            log.warning("%s %s", finding.message, "" if already_done else finding.remedy)
