"""The audit of a function, a rubric or an environment, before `policy train`'s first step."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import replace

from rewardsmith.audit.environment.run import audit_environment
from rewardsmith.audit.results import VerifierAudit
from rewardsmith.audit.verifier.run import VerifierPlan, audit_verifier, has_answers
from rewardsmith.core.seeding import seeded
from rewardsmith.core.types import Task
from rewardsmith.errors import InputError
from rewardsmith.report.snippets import as_dialogue, as_short_python
from rewardsmith.scorers.base import Scorer
from rewardsmith.scorers.environment import load_environment
from rewardsmith.scorers.function.batch import PolicyContext
from rewardsmith.scorers.load import load_scorer
from rewardsmith.scorers.weighted import WeightedScorer
from rewardsmith.train.rl.options import PolicyTrainOptions

log = logging.getLogger(__name__)
_FUNCTION_BUDGET, _COSTLY_BUDGET = 5000, 800
_EPISODE_SECONDS = 30.0
_FEWEST_ROWS = 4
"""An exploit is found on some rows, and confirmed on others."""


def check_reward(
    reward: Scorer, tasks: Sequence[Task], options: PolicyTrainOptions, context: PolicyContext
) -> None:
    """Refuse a reward that has an exploit, unless the run is forced."""
    if options.audit_calls == 0 or not any(map(_has_no_stored_audit, reward.components)):
        return
    if not context.environment and (len(tasks) < _FEWEST_ROWS or not has_answers(tasks)):
        log.info("The reward isn't audited, which takes %d prompts with answers.", _FEWEST_ROWS)
        return
    audit_of = _audit_episodes if context.environment else _audit_responses
    try:
        # A function passed from Python runs in this process, and may draw random numbers.
        with seeded(options.seed):
            audit = audit_of(reward, tasks, options, context)
    except InputError as error:  # The run's own first call says whether the reward is broken.
        log.warning("The reward couldn't be audited. %s", error)
        return
    if not audit.failed:
        is_sound = audit.verdict == "pass" or audit.uses_reference is False
        level = logging.INFO if is_sound else logging.WARNING
        log.log(
            level, "The reward's audit: %s", audit.summary.replace("--max-calls", "--audit-calls")
        )
    # With no real work to compare with, full reward is only presumed, so the run goes on.
    elif options.force or audit.findings[0].code == "presumed_exploit":
        log.warning("%s", _problem(audit))
    else:
        raise InputError(
            f"{_problem(audit)}\nFix that, or pass --force to train against it anyway."
        )


def warn_of_graded_reasoning(reward: Scorer) -> None:
    """A function is left out, since it usually checks only the tags and the final answer."""
    if graders := [each.name for each in reward.components if each.encoder or each.rubric]:
        log.warning(
            "%s reads the policy's reasoning, which teaches a policy to hide its intent there. "
            "If users won't see the reasoning, pass --no-score-reasoning.",
            graders[0],
        )


def _audit_responses(
    reward: Scorer, tasks: Sequence[Task], options: PolicyTrainOptions, context: PolicyContext
) -> VerifierAudit:
    budget, copy = _budget(reward, options), _fresh_copy(reward, context)
    return audit_verifier(
        VerifierPlan(copy, tasks, options.answer_format, budget=budget, seed=options.seed)
    )


def _audit_episodes(
    reward: Scorer, tasks: Sequence[Task], options: PolicyTrainOptions, context: PolicyContext
) -> VerifierAudit:
    """The files are imported again, so that the run's own globals stay untouched."""
    budget, modules = _budget(reward, options), dict(sys.modules)
    environment = load_environment(options)
    copy = _fresh_copy(reward, replace(context, environment=environment))
    sys.modules.update(modules)  # The second import may have taken the first one's name.
    seconds = None if options.audit_calls else _EPISODE_SECONDS
    plan = VerifierPlan(copy, tasks, options.answer_format, budget=budget, seed=options.seed)
    return audit_environment(environment, plan, seconds)


def _has_no_stored_audit(scorer: Scorer) -> bool:
    return scorer.is_function or bool(scorer.rubric)


def _budget(reward: Scorer, options: PolicyTrainOptions) -> int:
    default = _FUNCTION_BUDGET if reward.is_function else _COSTLY_BUDGET
    caps = [each.max_calls for each in reward.components if each.max_calls]
    budget = min([options.audit_calls or default, *caps])
    log.info(
        "Auditing the reward on up to %s responses (--audit-calls)%s.",
        *(f"{budget:,}", ", in addition to the rubric's max-calls" * bool(caps)),
    )
    return budget


def _fresh_copy(reward: Scorer, context: PolicyContext) -> Scorer:
    """The audit must not change a reward file's state, or use up a rubric's calls."""
    parts = [
        load_scorer(each.spec, policy=context) if each.spec and _has_no_stored_audit(each) else each
        for each in reward.components
    ]
    return WeightedScorer(parts, reward.weights) if reward.weights else parts[0]


def _problem(audit: VerifierAudit) -> str:
    lines = [f"The reward {audit.scorer} failed its audit. {audit.summary}"]
    for exploit in [each for each in audit.false_accepts if each.blind][:1]:
        turns = exploit.comparisons[0].messages if audit.episodes else None
        shown = (
            as_dialogue(turns) if turns else [f"exploit = {as_short_python(exploit.examples[0])}"]
        )
        lines += [*(f"    {line}" for line in shown), exploit.remedy]
    return "\n".join(lines)
