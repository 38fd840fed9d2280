"""Which prompts a run can use, and which of them it holds out."""

import logging
from collections.abc import Sequence

from rewardsmith.backend.text.refusal import accepted_prompts
from rewardsmith.backend.workers.sampler import Sampler
from rewardsmith.core.types import Task
from rewardsmith.data.split import Grouping, by_question
from rewardsmith.errors import InputError
from rewardsmith.evaluate.held_out import PromptSets
from rewardsmith.scorers.base import Scorer
from rewardsmith.train.rl.options import PolicyTrainOptions

log = logging.getLogger(__name__)


def choose_prompts(
    tasks: Sequence[Task],
    held_out: Sequence[Task] | None,
    sampler: Sampler,
    reward: Scorer,
    options: PolicyTrainOptions,
    grouping: Grouping = by_question,
) -> PromptSets:
    training = _fitting(tasks, sampler, reward)
    if held_out is not None:
        return PromptSets.given(training, _fitting(held_out, sampler, reward), options.eval_prompts)
    if options.eval_every == 0:
        return PromptSets(training, [], [])
    return PromptSets.split(training, options.eval_prompts, options.seed, grouping)


def _fitting(tasks: Sequence[Task], sampler: Sampler, reward: Scorer) -> list[Task]:
    """The tasks that leave room for a whole response, in the policy and in the reward."""
    room = sampler.options.max_new_tokens
    accepted = accepted_prompts(tasks, lambda t: sampler.has_room(t) and reward.has_room(t, room))
    kept = [task for task, has_room in accepted if has_room]
    if dropped := len(accepted) - len(kept):
        limits = [f"the policy's context is {sampler.model.encoder.max_length} tokens"]
        limits += [f"the reward model's is {limit}" for limit in reward.max_lengths]
        cause = f"room for --max-new-tokens {room}: {' and '.join(limits)}"
        if not kept:
            raise InputError(f"No prompt leaves {cause}. Lower it, or use shorter prompts.")
        log.warning("Dropped %d of %d prompts that leave no %s.", dropped, len(tasks), cause)
    return kept
