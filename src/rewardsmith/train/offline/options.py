"""The options of SFT and DPO."""

from dataclasses import KW_ONLY
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from rewardsmith.backend.options import SamplingOptions
from rewardsmith.core.options import (
    Count,
    Fraction,
    Names,
    Natural,
    NonNegative,
    PolicyName,
    Positive,
    Source,
    Topic,
    options,
)
from rewardsmith.data.options import ReadOptions
from rewardsmith.errors import InputError
from rewardsmith.runs.names import RunKind
from rewardsmith.runs.options import RunOptions
from rewardsmith.scorers.options import ChatJudgeOptions
from rewardsmith.scorers.spec import ScorerName
from rewardsmith.train.options import SavingOptions, Schedule


@options
class OfflineTrainingOptions(
    SavingOptions, SamplingOptions, ChatJudgeOptions, ReadOptions, RunOptions
):
    topic = Topic.TRAINING
    common = (
        *("model", "data", "out", "eval_data", "judge", "max_length"),
        *("epochs", "batch_size", "lr", "lora", "resume"),
    )

    _: KW_ONLY
    model: PolicyName
    """The causal language model to start from, or a run."""
    data: Source
    """Files, folders, globs or Hub data sets: preferences or, for SFT, conversations too."""
    eval_data: Source = None
    """Held-out rows. Without them, some prompts of --data are held out."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1), Topic.EVALUATION] = 0.05
    """The fraction of --data to hold out, up to 500 rows."""
    eval_every: Annotated[Natural | None, Topic.EVALUATION] = None
    """Steps between evaluations (default: up to ten in a run). With 0, only at the end."""
    max_length: Count | None = None
    """Drop conversations with more tokens (default: 4,096 or the model's limit). None is cut."""
    epochs: Count = 1
    """Passes over the data."""
    steps: Count | None = None
    """Take this many optimizer steps, instead of --epochs."""
    batch_size: Count = 32
    """Conversations (SFT) or pairs (DPO) per optimizer step. A ranking is never split."""
    lr: Positive | None = None
    """The peak learning rate (default: set by the hidden size, which weights train and, for DPO,
    the number of steps)."""
    warmup: Fraction = 0.03
    """The fraction of steps over which the learning rate rises from 0."""
    lr_schedule: Schedule = "cosine"
    """The learning rate after the warmup. linear and cosine decay to 0."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    logit_chunk_size: Annotated[Count | None, Topic.MEMORY] = None
    """The most logits (tokens times vocabulary size) to hold at once (default: 65,536 times
    --micro-tokens)."""
    judge: ScorerName | None = None
    """A scorer or chat endpoint that compares the tuned model with the starting one."""
    eval_prompts: Annotated[Count | None, Topic.EVALUATION] = None
    """Held-out prompts that both models answer at the end (default: 100, or 5 for SFT without a
    --judge)."""

    def __post_init__(self) -> None:
        self.check_backend()
        self.check_saving(has_adapters=self.adapters)
        if self.train_layers == 0:
            raise InputError("--train-layers 0 leaves a policy nothing to tune.")

    @property
    def trains_turns(self) -> bool:
        return True


@options
class DpoOptions(OfflineTrainingOptions):
    topic = Topic.LOSS
    kind: ClassVar[RunKind] = "dpo"
    _: KW_ONLY
    loss: Literal["sigmoid", "ipo", "length-normalised", "length-normalized", "sigmoid_norm"] = (
        "sigmoid"
    )
    """sigmoid is DPO's own. ipo and length-normalised divide each response's log ratio by its
    length. length-normalized and sigmoid_norm are other spellings of length-normalised."""
    beta: Positive | None = None
    """How closely the policy is held to the starting model (default: 0.1, or 5 for the
    length-normalised loss)."""
    sft_weight: NonNegative = 0.0
    """Add this multiple of the SFT loss on the chosen responses."""
    intended: Annotated[Names, Topic.EVALUATION] = ()
    """A pattern that the policy is meant to learn, which then raises no alarm. Repeatable."""

    @property
    def beta_or_default(self) -> float:
        return self.beta or (0.1 if self.loss in ("sigmoid", "ipo") else 5.0)


@options
class SftOptions(OfflineTrainingOptions):
    kind: ClassVar[RunKind] = "sft"
