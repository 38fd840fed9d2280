import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from rewardsmith.backend.vllm.start import on_engine
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.backend.workers.sampler import fitting_rows, load_sampler
from rewardsmith.commands.decorator import command
from rewardsmith.commands.out import optional_out_file
from rewardsmith.commands.policy_compare import training_caveats
from rewardsmith.core.formatting import counted
from rewardsmith.core.results import write_lines
from rewardsmith.data.read import read_prompts
from rewardsmith.evaluate.mean_scores import evaluation
from rewardsmith.evaluate.options import PolicyEvalOptions
from rewardsmith.evaluate.results import EvaluatedResponse, PolicyEvaluation
from rewardsmith.evaluate.scoring import Group, groups_of
from rewardsmith.scorers.environment import load_environment, unrun_tools
from rewardsmith.scorers.function.batch import PolicyContext
from rewardsmith.scorers.load import load_rewards, load_scorer

log = logging.getLogger(__name__)


@command(PolicyEvalOptions)
def policy_eval(options: PolicyEvalOptions) -> PolicyEvaluation:
    """Measure models' mean scores and pass@k on your own prompts."""

    def scored_responses(model: str) -> dict[int, Group]:
        """By prompt number. One model is in memory at a time."""
        context.use(model)
        sampler = load_sampler(model, tasks, options, pool, environment=context.environment)
        sampler = replace(sampler, top_p=0.0 if options.greedy else options.top_p)
        fitting = fitting_rows(tasks, [sampler])
        log.info("Answering %s with %s.", counted(len(fitting), "prompt"), model)
        with on_engine(sampler, model, options) as sampler:
            responses = sampler.respond(fitting, seed=options.seed, count=options.samples)
        kept = set(map(id, fitting))
        numbers = [number for number, task in enumerate(tasks) if id(task) in kept]
        return dict(zip(numbers, groups_of(responses, options.samples, scorer), strict=True))

    with optional_out_file(options) as out:
        given, pool = read_prompts(options.prompts, options), WorkerPool.start(options)
        tasks, context = given[: options.limit], PolicyContext(None, options.trust_remote_code)
        context.environment = load_environment(options)
        if options.scorer:
            scorer = load_scorer(options.scorer, pool, policy=context)
        else:
            scorer = load_rewards((), (), pool, policy=context)
        groups = list(map(scored_responses, options.models))
        if out:
            write_lines(out, chain.from_iterable(map(_lines, options.models, groups)))
    found = (training_caveats(model, None, given, options.limit) for model in options.models)
    caveats = [finding for each in found for finding in each]
    caveats += unrun_tools(tasks, context.environment)
    return evaluation(options.models, groups, scorer=scorer.name, caveats=caveats)


def _lines(model: str, groups: dict[int, Group]) -> Iterator[EvaluatedResponse]:
    return (
        EvaluatedResponse(
            model=model,
            prompt=r.task.prompt,
            completion=r.text,
            score=score,
            finished=r.finished,
            messages=[*r.task.messages, *r.messages] if r.outcome else None,
        )
        for group in groups.values()
        for r, score in zip(group.responses, group.scores, strict=True)
    )
