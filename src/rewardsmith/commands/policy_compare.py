import logging
from collections.abc import Sequence
from pathlib import Path

from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.backend.workers.sampler import fitting_rows, load_sampler
from rewardsmith.commands.decorator import command
from rewardsmith.commands.inputs.identity import identify
from rewardsmith.commands.inputs.runs import best_is_the_start
from rewardsmith.commands.out import optional_out_file
from rewardsmith.core.formatting import counted
from rewardsmith.core.results import Finding
from rewardsmith.core.types import Task
from rewardsmith.data.read import read_prompts
from rewardsmith.evaluate.comparison import Comparison
from rewardsmith.evaluate.options import CompareOptions
from rewardsmith.evaluate.pairwise import PairwiseEvaluator, comparison
from rewardsmith.runs import migrations
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.identity import Identity
from rewardsmith.runs.manifest import policy_prompts
from rewardsmith.runs.names import CONFIG_FILE
from rewardsmith.scorers.environment import load_environment, unrun_tools
from rewardsmith.scorers.function.batch import PolicyContext
from rewardsmith.scorers.judge import ScorerJudge, warn_if_judge_is_reward
from rewardsmith.scorers.load import load_judge, load_rewards
from rewardsmith.scorers.spec import ScorerSpec

log = logging.getLogger(__name__)


@command(CompareOptions)
def policy_compare(options: CompareOptions) -> Comparison:
    """Measure one model's win rate against another, with a blind judge."""
    with optional_out_file(options) as out:
        result = _compare(options)
        if out:
            result.write(out)
    return result


def _compare(options: CompareOptions) -> Comparison:
    tasks, pool = read_prompts(options.prompts, options), WorkerPool.start(options)
    names, same = _different_models(options.a, options.b)
    found = (training_caveats(name, options.judge, tasks, options.limit) for name in names)
    caveats = {finding.message: finding for each in found for finding in each}
    policy = PolicyContext(names[0], options.trust_remote_code)
    policy.environment = environment = load_environment(options)
    judge = load_judge(options.judge, options, pool, policy) if options.judge else None
    if not judge and (environment.gives_rewards or not options.out):
        judge = ScorerJudge(load_rewards((), (), pool, policy=policy))
    a, b = (load_sampler(name, tasks, options, pool, environment=environment) for name in names)
    tasks = fitting_rows(tasks[: options.limit], [a, b])
    log.info("Answering %s with each model.", counted(len(tasks), "prompt"))
    evaluator = PairwiseEvaluator(tasks * options.samples, b, judge, options.seed)
    matches, _ = evaluator.judged(evaluator.responses_of(a))
    findings = [*same, *caveats.values(), *unrun_tools(tasks, environment)]
    judged_by = judge.name if judge else None
    return comparison(matches, a=names[0], b=names[1], judge=judged_by, caveats=findings)


def _different_models(a: str, b: str) -> tuple[list[str], list[Finding]]:
    """If one model is a best/ that is a copy of the other, use its run's final/ instead."""
    names = [a, b]
    origins = [_origin(name) for name in names]
    if origins[0][0] != origins[1][0]:
        return names, []
    if copies := [index for index, (_, is_copy) in enumerate(origins) if is_copy]:
        names[copies[0]] = str(Path(names[copies[0]]).resolve().with_name("final"))
        message = (
            f"best/ is a copy of the starting model, so {names[copies[0]]} is compared instead."
        )
    else:
        message = "A and B are the same model, so any difference is due to chance."
    return names, [Finding(code="same_model", severity="warn", message=message)]


def _origin(model: str) -> tuple[Identity, bool]:
    """A model's identity, and whether it is a run's copy of its starting model."""
    folder = Path(model).resolve()
    if folder.name == "best" and best_is_the_start(folder.parent):
        config = RunConfig.read(folder.parent / CONFIG_FILE)
        return migrations.starting_model(config, identify), True
    return identify(model), False


def training_caveats(
    model: str, judge: ScorerSpec | None, tasks: Sequence[Task], limit: int | None
) -> list[Finding]:
    """Findings if the model's run used this judge as a reward, or trained on these prompts."""
    folder = Path(model).resolve()
    if folder.name not in ("best", "final") or not (folder.parent / CONFIG_FILE).is_file():
        return []
    config = RunConfig.read(folder.parent / CONFIG_FILE)
    caveats = warn_if_judge_is_reward(judge, config.options.get("reward", []))
    if trained := policy_prompts(model):
        seen = trained.holds(tasks)[:limit]
        which = f"{sum(seen):,} of these {len(seen):,} prompts" if any(seen) else None
    else:
        which = "these prompts" if migrations.trained_on_exactly(folder.parent, tasks) else None
    if which:
        caveats.append(
            Finding(
                code="trained_on_prompts",
                severity="warn",
                message=f"{model} was trained on {which}, which may inflate its result.",
                remedy="Give other --prompts.",
            )
        )
    return caveats
