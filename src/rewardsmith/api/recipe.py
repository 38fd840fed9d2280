"""`run`: the stages in order, each done once."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

import rewardsmith
from rewardsmith.api.command import command
from rewardsmith.errors import InputError
from rewardsmith.options.base import build, one_or_many, read_toml, suggestion
from rewardsmith.options.data import ReadOptions
from rewardsmith.options.policy import PolicyTrainOptions
from rewardsmith.options.recipe import RunRecipeOptions
from rewardsmith.options.reward import RewardTrainOptions
from rewardsmith.results.manifest import MANIFEST_FILE
from rewardsmith.results.recipe import STAGES_FILE, Pipeline, Stages
from rewardsmith.results.run import SUMMARY_FILE
from rewardsmith.runtime.launcher import launched_processes
from rewardsmith.storage import remove, require_empty

log = logging.getLogger(__name__)
_OPTIONS: dict[str, Any] = {"reward": RewardTrainOptions, "policy": PolicyTrainOptions}
_LAST_FILE = {"reward": MANIFEST_FILE, "policy": SUMMARY_FILE}


@command(RunRecipeOptions)
def run(options: RunRecipeOptions) -> Pipeline:
    """Run the whole pipeline from one TOML file. A second call skips the finished stages."""
    recipe = read_toml(options.recipe)
    for change in options.set:
        _change(recipe, change)
    out = recipe.pop("out", None)
    if not (options.out or isinstance(out, str)):
        raise InputError(
            f'{options.recipe} needs a line such as out = "runs/first", or give --out.'
        )
    return run_stages(recipe, options.out or Path(out), overwrite=options.overwrite)


def run_stages(recipe: Mapping[str, Any], out: Path, *, overwrite: bool) -> Pipeline:
    plans = _plan(recipe, out)
    record = out / STAGES_FILE
    timeout = max(build(_OPTIONS[s], values).process_timeout for s, values in plans.items())
    once = partial(_once, timeout=timeout)
    once(partial(_begin, out, plans, overwrite))
    stages, skipped = Stages.read(record), []
    results: dict[str, Any] = dict.fromkeys(_OPTIONS)
    for stage, values in plans.items():
        fingerprint = _fingerprint(values)
        if (
            stages.finished.get(stage) == fingerprint
            and (out / stage / _LAST_FILE[stage]).is_file()
        ):
            log.info("The %s stage is finished, so it is skipped.", stage)
            skipped.append(stage)
        else:
            if stage == "reward":
                once(partial(_check_data, values))
            done = {stage: _command(f"{stage}_train")(**values, resume=True)}
            stages = stages.model_copy(
                update=done | {"finished": stages.finished | {stage: fingerprint}}
            )
            once(partial(stages.write, record))
        results[stage] = getattr(stages, stage)
        if results[stage].failed and not plans.get("policy", {}).get("force"):
            break
    return Pipeline(out=out, skipped=skipped, **results)


def _change(recipe: dict[str, Any], change: str) -> None:
    """The value stays text, which the option's own type then reads."""
    path, equals, value = change.partition("=")
    stage, _, key = path.replace("-", "_").rpartition(".")
    table = recipe.get(stage) if stage else recipe
    if not (equals and isinstance(table, dict)):
        raise InputError(
            f"--set is '{change}'. Give KEY=VALUE, or TABLE.KEY=VALUE for a table of the recipe."
        )
    table[key] = value


def _begin(out: Path, stages: Iterable[str], overwrite: bool) -> None:
    if overwrite or not (out / STAGES_FILE).is_file():
        require_empty(out, overwrite=overwrite)
        for stage in stages if overwrite else ():
            remove(out / stage)
        Stages().write(out / STAGES_FILE)


def _once(work: Callable[[], None], timeout: float) -> None:
    """Under a launcher, the leader does it while the others wait."""
    if launched_processes() == 1:
        work()
        return
    from rewardsmith.runtime.joining import joined

    with joined("cpu", timeout) as team:
        team.lead(work)


def _plan(recipe: Mapping[str, Any], out: Path) -> dict[str, dict[str, Any]]:
    """Each stage's options, all validated now rather than after an hour of the first stage."""
    tables = {stage: recipe[stage] for stage in _OPTIONS if isinstance(recipe.get(stage), dict)}
    names = {stage: {f.name for f in dataclasses.fields(cls)} for stage, cls in _OPTIONS.items()}
    shareable = (names["reward"] & names["policy"]) - {"resume", "overwrite"}
    shared = {key: value for key, value in recipe.items() if key not in tables}
    for key in sorted(shared.keys() - shareable):
        raise InputError(
            f"The recipe has an unknown key '{key}'.{suggestion(key, [*_OPTIONS, *shareable])} "
            "Only options that [reward] and [policy] share may stand above them."
        )
    if not tables:
        raise InputError("The recipe has no [reward] table and no [policy] table.")
    plans = {}
    for stage, table in tables.items():
        if managed := table.keys() & {"out", "resume", "overwrite"}:
            raise InputError(
                f"In the recipe's [{stage}]: remove '{min(managed)}', which `run` sets."
            )
        trained = {"reward": out / "reward"} if stage == "policy" and "reward" in tables else {}
        plans[stage] = {**shared, **trained, **table, "out": out / stage}
        try:
            build(_OPTIONS[stage], plans[stage])
        except InputError as error:
            raise InputError(f"In the recipe's [{stage}]: {error}") from None
    return plans


def _check_data(values: Mapping[str, Any]) -> None:
    reading = {f.name: values[f.name] for f in dataclasses.fields(ReadOptions) if f.name in values}
    for finding in _command("data_check")(values["data"], **reading).findings:
        if finding.severity != "info":
            log.warning("%s %s", finding.message, finding.remedy)


def _command(name: str) -> Callable[..., Any]:
    # Looked up late, so that a mistake in the recipe is reported before torch has loaded.
    return getattr(rewardsmith, name)


def _fingerprint(values: Mapping[str, Any]) -> str:
    """Of a stage's options, the local files that they name, and the reward models that they do."""
    digest = hashlib.sha256(to_json(sorted(values.items())))
    for name in ("data", "eval_data", "prompts", "reward"):
        for source in one_or_many(values.get(name, ())):
            path = Path(str(source), MANIFEST_FILE if name == "reward" else "")
            if path.is_file():
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
