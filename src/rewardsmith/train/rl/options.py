from dataclasses import KW_ONLY, asdict, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from rewardsmith.audit.options import AnswerTemplate
from rewardsmith.backend.options import EngineOptions, SamplingOptions, parse_placement
from rewardsmith.core.options import (
    Count,
    Fraction,
    Natural,
    NonNegative,
    PolicyName,
    Positive,
    Source,
    Topic,
    one_or_many,
    options,
)
from rewardsmith.core.types import Aggregate
from rewardsmith.data.options import ReadOptions
from rewardsmith.episodes.episode import Limits
from rewardsmith.errors import InputError
from rewardsmith.monitor.options import DEFAULT_KL_PER_TOKEN, MonitorOptions
from rewardsmith.runs.names import RunKind
from rewardsmith.runs.options import RunOptions
from rewardsmith.scorers.options import EpisodeOptions
from rewardsmith.scorers.spec import ScorerNames
from rewardsmith.train.options import SavingOptions, Schedule
from rewardsmith.train.rl.presets import PRESETS, Algo, Average, Estimator, Objective, Preset, Ratio

DEFAULT_KL_COEF = 0.05
DEFAULT_KL_TARGET = 6.0


@options
class PresetOptions:
    topic = Topic.TRAINING

    _: KW_ONLY
    algo: Algo = "ppo"
    """PPO learns a critic. The others compare responses to the same prompt instead. Each is a set
    of defaults, which any option overrides."""

    @property
    def preset(self) -> Preset:
        return PRESETS[self.algo]

    @property
    def settings(self) -> Preset:
        """The preset, with the options that were given in place of its own."""
        given = {name: getattr(self, name, None) for name in vars(self.preset)}
        return replace(self.preset, **{k: v for k, v in given.items() if v is not None})


@options
class RewardShapingOptions(PresetOptions):
    topic = Topic.REWARD

    _: KW_ONLY
    normalise_rewards: bool | None = None
    """Normalise scores by their running mean and standard deviation (default: on for ppo, grpo and
    rloo)."""
    normalise_parts: bool = False
    """Normalise each --reward within its group before adding them up, as in GDPO."""
    reward_clip: tuple[float, float] | None = None
    """Clip normalised rewards to this range, in standard deviations (default: squash extreme
    rewards, which keeps their order)."""
    unfinished_penalty: NonNegative | None = None
    """The penalty for a response that hits --max-new-tokens, in standard deviations if rewards are
    normalised. Plain text continuations are exempt (default: 1 for ppo, grpo and rloo, else 0)."""
    overlong_penalty: NonNegative | None = None
    """A penalty, in the scorer's units, that rises from 0 to this over the last --overlong-buffer
    tokens before --max-new-tokens (default: 1 for dapo, else 0)."""
    overlong_buffer: Count | None = None
    """The tokens over which --overlong-penalty rises (default: a fifth of --max-new-tokens)."""
    aggregate: Aggregate | None = None
    """How to combine an ensemble's scores (default: as saved with the model)."""
    disagreement_penalty: NonNegative = 0.0
    """Subtract this multiple of the ensemble members' standard deviation from each score."""
    max_disagreement: Positive | None = None
    """Skip responses on which the ensemble members' standard deviation exceeds this."""


@options
class KlOptions:
    topic = Topic.KL

    _: KW_ONLY
    kl_coef: NonNegative | None = None
    """The KL penalty coefficient: fixed if given alone, the initial value with --kl-target
    (default: adaptive for ppo, grpo and rloo, else 0)."""
    kl_target: Positive | None = None
    """Adapt the KL coefficient towards this many nats per response (default: the larger of 6 and
    0.02 per token, or no target if --kl-coef is set)."""
    kl_estimator: Estimator | None = None
    """k1 adds KL to the reward, k2 and k3 to the loss (default: k1 for ppo and rloo, else k3)."""


@options
class PolicyLossOptions:
    topic = Topic.LOSS

    _: KW_ONLY
    policy_loss: Objective | None = None
    """ppo gives a clipped token no gradient. cispo weights the log-probability by the clipped
    ratio, so every token keeps one (default: ppo, except for cispo)."""
    ratio: Ratio | None = None
    """Whether each token has its own probability ratio, or its response's geometric mean (default:
    sequence for gspo, else token)."""
    clip: Annotated[float, Field(gt=0, le=1)] | None = None
    """The clip range (epsilon) of the ratio (default: 3e-4 for gspo, 1 for cispo, else 0.2)."""
    clip_high: Positive | None = None
    """A separate upper clip range (default: 0.28 for dapo, 4e-4 for gspo, 4 for cispo, else
    --clip)."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Also clip the ratio at this value where the advantage is negative."""
    average: Average | None = None
    """Divide the loss by the batch's tokens, by each response's, or by the most that responses may
    have (default: sequence for gspo, constant for dr-grpo, else token)."""
    scale_groups: bool | None = None
    """Divide advantages by their group's standard deviation. PPO and RLOO never do (default: on,
    except for dr-grpo and with --normalise-parts)."""
    entropy_bonus: NonNegative = 0.0
    """The coefficient of the per-token entropy bonus."""


@options
class CriticOptions:
    topic = Topic.CRITIC

    _: KW_ONLY
    critic: Literal["separate", "shared"] = "separate"
    """A separate critic model, or a value head on the policy."""
    critic_lr: Positive | None = None
    """The critic's learning rate (default: twice --lr, and at least 9e-6)."""
    critic_warmup: Natural = 0
    """Initial steps in which only the critic is trained."""
    value_clip: Positive = 0.2
    """The clip range of the value function."""
    value_coef: Positive = 0.1
    """The value loss coefficient, for a shared critic."""
    gamma: Fraction = 1.0
    """The discount factor."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, which trades bias against variance."""


@options
class AlgorithmOptions(KlOptions, PolicyLossOptions, CriticOptions, RewardShapingOptions):
    topic = Topic.TRAINING

    _: KW_ONLY
    batch_size: Count = 32
    """Responses per step."""
    group_size: Count | None = None
    """Responses per prompt (default: 1 for PPO, otherwise 4)."""
    epochs: Count = 2
    """Epochs over each step's responses."""
    minibatches: Count = 2
    """Optimizer steps per epoch."""
    dynamic_sampling: bool | None = None
    """Replace each group whose scores are all equal with a group for another prompt (default: on
    for dapo)."""
    max_resamples: Count = 9
    """The most times that --dynamic-sampling samples again in one step."""
    max_staleness: Natural = 0
    """Sample and score up to this many steps ahead, while training goes on."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """The limit on a token's importance weight, which corrects for stale rollouts and for vLLM's
    rounding."""

    @property
    def responses_per_prompt(self) -> int:
        if self.group_size or self.algo == "ppo":
            return self.group_size or 1
        return next((size for size in (4, 3, 2) if self.batch_size % size == 0), self.batch_size)

    @property
    def preset(self) -> Preset:
        """Without the defaults that would undo another option."""
        preset = PRESETS[self.algo]
        if self.kl_target:
            preset = replace(preset, kl_coef=None)
        if self.reward_clip:
            preset = replace(preset, normalise_rewards=True)
        if self.normalise_parts:
            preset = replace(preset, normalise_rewards=False, scale_groups=False)
        return preset

    @property
    def starting_kl_coef(self) -> float:
        coef = self.settings.kl_coef
        return DEFAULT_KL_COEF if coef is None else coef

    def kl_target_for(
        self, response_length: float, per_token: float = DEFAULT_KL_PER_TOKEN
    ) -> float | None:
        """The KL target in nats per response, or None if the coefficient is fixed."""
        default = max(DEFAULT_KL_TARGET, per_token * response_length)
        return self.kl_target or (default if self.settings.kl_coef is None else None)


@options
class PolicyTrainOptions(
    AlgorithmOptions,
    SamplingOptions,
    EpisodeOptions,
    EngineOptions,
    MonitorOptions,
    SavingOptions,
    ReadOptions,
    RunOptions,
):
    topic = Topic.TRAINING
    common = (
        *("model", "reward", "prompts", "out", "judge", "algo"),
        *("steps", "batch_size", "max_new_tokens", "lr", "lora", "resume"),
    )
    kind: ClassVar[RunKind] = "rl"
    _: KW_ONLY
    model: PolicyName
    """The causal language model to start from, or a run (its best/ is used)."""
    reward: ScorerNames = ()
    """A reward model's folder or Hub id, ID#LABEL, file.py:name, rubric.toml or a URL. Repeat to
    sum several. Required, unless --env gives rewards."""
    reward_weight: Annotated[tuple[float, ...], BeforeValidator(one_or_many), Topic.REWARD] = ()
    """The weight of each --reward, in order (default: 1 each)."""
    prompts: Source
    """Prompts: a text file, or any data with prompts."""
    logit_chunk_size: Annotated[Count | None, Topic.MEMORY] = None
    """The most logits (tokens times vocabulary size) to hold at once in training (default: 65,536
    times --micro-tokens)."""
    steps: Count = 200
    """RL steps. Each samples a batch of responses and trains on it."""
    lr: Positive | None = None
    """The policy's peak learning rate (default: set by the hidden size and which weights train)."""
    warmup: Fraction = 0.0
    """The fraction of steps over which the policy's learning rate rises from 0."""
    lr_schedule: Schedule = "constant"
    """The policy's learning rate after the warmup. linear and cosine decay to 0."""
    force: Annotated[bool, Topic.REWARD] = False
    """Train even against a reward whose audit failed."""
    audit_calls: Annotated[Natural | None, Topic.REWARD] = None
    """The most responses to score in the audit of a function or rubric, before the first step
    (default: 5,000 for functions alone, and otherwise 800). 0 skips that audit."""
    answer_format: Annotated[AnswerTemplate | None, Topic.REWARD] = None
    """For that audit, how a response states its answer, as in 'Answer: {answer}'."""
    placement: Annotated[str | None, Topic.SCALING] = None
    """With --ray, each role's devices, as in policy=4,critic=2,reference+reward=1. A role that is
    left out shares the policy's. functions=N runs reward functions on N CPU workers."""

    @property
    def eval_interval(self) -> int:
        return max(1, round(self.steps / 10)) if self.eval_every is None else self.eval_every

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self.preset).items() if hasattr(self, name)}

    @property
    def max_episode_tokens(self) -> int:
        """The most that the policy can write, over all its turns."""
        turns = (self.max_turns or Limits.turns) if self.tools or self.env else 1
        return self.max_new_tokens * turns

    def __post_init__(self) -> None:
        self.check_saving(has_adapters=self.adapters)
        self.check_backend()
        self.check_engine()
        self.check_episodes()
        group, settings = self.responses_per_prompt, self.settings
        placement = parse_placement(self.placement) if self.placement else {}
        problems = {
            "--reward is required.": not (self.reward or self.env),
            "--placement needs a cluster. Add --ray ADDRESS.": placement and not self.ray,
            "--placement sets the number of workers. Leave out --processes.": (
                placement and self.processes
            ),
            "--placement gives the critic devices, but only PPO with a separate one has any use "
            "for them.": ("critic",) in placement
            and (self.algo != "ppo" or self.critic == "shared"),
            "vLLM can't sample from the 4-bit weights of --qlora. Use --lora.": (
                self.qlora and self.uses_vllm
            ),
            f"{self.algo.upper()} compares responses to a prompt, so a group of one teaches "
            "nothing. Give a --group-size of 2 or more.": self.algo != "ppo" and group < 2,
            f"--batch-size {self.batch_size} must be a multiple of --group-size {group}.": (
                self.batch_size % group
            ),
            "Give one --reward-weight for each --reward, or none.": (
                len(self.reward_weight) not in (0, len(self.reward))
            ),
            "A --reward is given twice. Give it once, with a --reward-weight.": (
                len(set(self.reward)) < len(self.reward)
            ),
            "--kl-target can't adapt a --kl-coef of 0.": self.kl_target and self.kl_coef == 0,
            "--dynamic-sampling and --normalise-parts compare responses to a prompt. Give a "
            "--group-size of 2 or more.": group < 2
            and (settings.dynamic_sampling or self.normalise_parts),
            "--normalise-parts reads each reward's own score. Leave out --normalise-rewards and "
            "--disagreement-penalty.": self.normalise_parts
            and (self.normalise_rewards or self.disagreement_penalty),
            "--reward-clip clips normalised rewards, so it can't go with --no-normalise-rewards "
            "or --normalise-parts.": self.reward_clip and not settings.normalise_rewards,
            "--overlong-buffer needs an --overlong-penalty.": (
                self.overlong_buffer and settings.overlong_penalty == 0
            ),
            "--overlong-buffer can't exceed --max-new-tokens.": (
                (self.overlong_buffer or 0) > self.max_new_tokens
            ),
            "--dual-clip is for --policy-loss ppo. cispo clips the ratio for either sign.": (
                self.dual_clip and settings.policy_loss == "cispo"
            ),
            "--reward-clip takes the low end first.": (
                self.reward_clip and self.reward_clip[0] >= self.reward_clip[1]
            ),
            "--eval-every 0 never evaluates on --eval-data.": (
                self.eval_data is not None and self.eval_every == 0
            ),
            "--train-layers 0 leaves a policy nothing to tune.": self.train_layers == 0,
        }
        for message, applies in problems.items():
            if applies:
                raise InputError(message)
