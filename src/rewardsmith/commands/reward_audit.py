import logging
import random
from contextlib import suppress
from itertools import islice
from pathlib import Path

from rewardsmith.audit.environment.run import audit_environment
from rewardsmith.audit.options import AuditOptions
from rewardsmith.audit.pairs.best_of_n import Preview
from rewardsmith.audit.pairs.run import Plan, run_audit
from rewardsmith.audit.pairs.summary import Files
from rewardsmith.audit.results import Audit, VerifierAudit
from rewardsmith.audit.verifier.run import PAID_BUDGET, VerifierPlan, audit_verifier, has_answers
from rewardsmith.commands.decorator import command
from rewardsmith.commands.out import out_folder
from rewardsmith.core.options import one_or_many
from rewardsmith.core.types import Preference, Responder, Task
from rewardsmith.data.clean import prompt_key
from rewardsmith.data.fields import is_known
from rewardsmith.data.prompts import KnownPrompts
from rewardsmith.data.read import read_preferences, read_preferences_or_tasks, read_prompts
from rewardsmith.data.sources import as_arguments
from rewardsmith.data.turns import is_conversation
from rewardsmith.episodes.environment import Environment
from rewardsmith.errors import InputError
from rewardsmith.report.write import write_audit
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.names import AUDIT_FILE, AUDIT_FILES, AUDIT_PAGE, CONFIG_FILE, MANIFEST_FILE
from rewardsmith.scorers.base import Scorer
from rewardsmith.scorers.environment import load_environment
from rewardsmith.scorers.function.batch import PolicyContext
from rewardsmith.scorers.load import load_rewards, load_scorer

log = logging.getLogger(__name__)
_SAMPLED_PROMPTS, _EPISODES_A_PROMPT = 8, 4


@command(AuditOptions)
def reward_audit(options: AuditOptions) -> Audit | VerifierAudit:
    """Test a scorer or an environment, and report what a policy would learn from it."""
    folder = Path(str(options.scorer)) if options.scorer and options.scorer.is_model else None
    in_place = bool(folder and options.out and options.out.resolve() == folder.resolve())
    if options.out:
        with out_folder(options, "audit") as out:
            _check_out(out.out, in_place, options)
            out.check(AUDIT_FILES, overwrite=options.overwrite)
            audit = _audit(options)
            with out.publishing() as draft:
                write_audit(draft, audit)
        log.info("Wrote %s and %s.", options.out / AUDIT_FILE, options.out / AUDIT_PAGE)
    else:
        audit = _audit(options)
        log.info("Nothing was written. --out DIR saves %s and %s.", AUDIT_FILE, AUDIT_PAGE)
    if folder and (folder / MANIFEST_FILE).is_file() and not in_place:
        log.info(
            "`policy train` reads the audit in the model's folder, which this command hasn't "
            "changed. To replace it, pass --out %s --overwrite.",
            folder,
        )
    return audit


def _audit(options: AuditOptions) -> Audit | VerifierAudit:
    if options.env or options.tools:
        return _audit_on_episodes(options)
    # Any scorer but a model gets each row's other columns, as it does in `policy train`.
    columns = any(spec and not spec.is_model for spec in (options.scorer, options.judge))
    rows, tasks = read_preferences_or_tasks(options.data, options, columns=columns)
    return _audit_on_tasks(tasks, options) if tasks else _audit_on_pairs(rows, options, columns)


def _audit_on_episodes(options: AuditOptions) -> VerifierAudit:
    _refuse_options_for_pairs(options, "episodes have")
    tasks, environment, samples = read_prompts(options.data, options), load_environment(options), []
    context = PolicyContext(options.policy, options.trust_remote_code, environment=environment)
    specs = [options.scorer] if options.scorer else []
    scorer = load_rewards(specs, (), options, options.aggregate, context)
    if options.policy:
        sampler, prompts = _sampler(options.policy, tasks, _SAMPLED_PROMPTS, options, environment)
        samples = sampler.respond(prompts, seed=options.seed, count=_EPISODES_A_PROMPT)
    log.info("Playing scripted policies against %s. Their tool calls really run.", scorer.name)
    budget = _budget(scorer.components[0], options.max_calls)
    plan = VerifierPlan(scorer, tasks, options.answer_format, samples, budget, options.seed)
    return audit_environment(environment, plan)


def _refuse_options_for_pairs(options: AuditOptions, subject: str) -> None:
    is_given = {
        "--suite": options.suite is not None,
        "--training-data": options.training_data is not None,
        "--intended": options.intended,
        "--judge": options.judge,
    }
    if flag := next(filter(is_given.get, is_given), None):
        raise InputError(f"{flag} needs preferences, and {subject} none.")


def _audit_on_tasks(tasks: list[Task], options: AuditOptions) -> VerifierAudit:
    _refuse_options_for_pairs(options, "the rows of --data have")
    if not has_answers(tasks):
        _refuse_unnamed_pairs(tasks[0])
    scorer, samples = _scorer(options), []
    if options.policy:
        sampler, prompts = _sampler(options.policy, tasks, _SAMPLED_PROMPTS, options)
        samples = sampler.respond(prompts, seed=options.seed)
    log.info("Searching for responses that %s misjudges.", scorer.name)
    plan = VerifierPlan(
        scorer,
        tasks,
        answer_format=options.answer_format,
        samples=samples,
        budget=_budget(scorer, options.max_calls),
        seed=options.seed,
    )
    return audit_verifier(plan)


def _budget(scorer: Scorer, max_calls: int | None) -> int | None:
    if scorer.max_calls and scorer.max_calls < (max_calls or PAID_BUDGET):
        log.warning("The rubric's own max-calls limits the audit to %d calls.", scorer.max_calls)
        return scorer.max_calls
    return max_calls


def _refuse_unnamed_pairs(task: Task) -> None:
    """With no answer to audit against, two more columns of text are probably a misnamed pair."""
    texts = [
        str(column)
        for column, value in task.columns.items()
        if (isinstance(value, str) or is_conversation(value)) and not is_known(column, {})
    ]
    if len(texts) > 1:
        raise InputError(
            f"No known layout fits the columns beside the prompt: {', '.join(texts)}. Name a pair "
            "with --columns chosen=NAME,rejected=NAME, or an answer with --columns reference=NAME."
        )


def _audit_on_pairs(rows: list[Preference], options: AuditOptions, columns: bool) -> Audit:
    suite = (
        [] if options.suite is None else read_preferences(options.suite, options, columns=columns)
    )
    trained = [] if options.training_data is None else read_prompts(options.training_data, options)
    scorer = _scorer(options)
    plan = Plan(
        scorer.name,
        scorer,
        rows,
        scorer.manifest,
        trained_on=KnownPrompts.of(trained),
        suite=suite,
        preview=_preview(options.policy, rows, options) if options.policy else None,
        probes=options.probes,
        seed=options.seed,
        intended=options.intended,
        answer_format=options.answer_format,
        budget=options.max_calls,
        files=Files(as_arguments(options.data), _training_files(options)),
    )
    return run_audit(plan)


def _training_files(options: AuditOptions) -> str:
    """As given, or else as the model's own run recorded them, if they are still there."""
    if options.training_data is not None:
        return as_arguments(options.training_data)
    with suppress(InputError):
        config = RunConfig.read(Path(str(options.scorer), CONFIG_FILE))
        if all(Path(name).exists() for name in one_or_many(config.options.get("data", ()))):
            return as_arguments(config.options.get("data"))
    return ""


def _scorer(options: AuditOptions) -> Scorer:
    policy = PolicyContext(options.policy, options.trust_remote_code)
    return load_scorer(options.scorer, options, aggregate=options.aggregate, policy=policy)


def _check_out(out: Path, in_place: bool, options: AuditOptions) -> None:
    if not in_place and (out / MANIFEST_FILE).is_file():
        raise InputError(
            f"{out} holds another reward model, and the audit of {options.scorer} would be "
            "mistaken for that model's. Choose another --out."
        )
    if in_place and not options.overwrite:
        raise InputError(
            f"{out} is the model's own folder, whose audit `policy train` reads. To replace "
            f"{AUDIT_FILE} and {AUDIT_PAGE} there, and nothing else, pass --overwrite."
        )


def _preview(policy: str, rows: list[Preference], options: AuditOptions) -> Preview:
    sampler, prompts = _sampler(
        policy, [row.task for row in rows], options.best_of_prompts, options
    )
    context = PolicyContext(policy, options.trust_remote_code)
    judge = load_scorer(options.judge, options, policy=context) if options.judge else None
    return Preview(policy, sampler, prompts, options.best_of, judge)


def _sampler(
    policy: str,
    tasks: list[Task],
    count: int,
    options: AuditOptions,
    environment: Environment | None = None,
) -> tuple[Responder, list[Task]]:
    """The policy, and up to `count` random prompts that it has room to answer."""
    # Imported here, so that auditing a function or a remote scorer doesn't import torch.
    from rewardsmith.backend.workers.pool import WorkerPool
    from rewardsmith.backend.workers.sampler import load_sampler

    prompts = list({prompt_key(task): task for task in tasks}.values())
    random.Random(options.seed).shuffle(prompts)
    sampler = load_sampler(policy, prompts, options, WorkerPool.start(options), None, environment)
    if not (fitting := list(islice(filter(sampler.fits, prompts), count))):
        raise InputError(f"No prompt leaves {policy} room for a response. Lower --max-new-tokens.")
    return sampler, fitting
