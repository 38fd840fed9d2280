from dataclasses import KW_ONLY

from rewardsmith.errors import InputError
from rewardsmith.options.base import ComputeOptions, Name, Names, Source, options
from rewardsmith.options.data import ReadOptions
from rewardsmith.types import Aggregate


@options
class RewardScoreOptions(ReadOptions, ComputeOptions):
    scorer: Name
    """A reward model's folder or Hub id, ID#LABEL, file.py:name, rubric.toml or a URL."""
    _: KW_ONLY
    data: Source = None
    """Rows of responses, with or without ranks."""
    prompt: str | None = None
    """A single prompt, instead of --data."""
    response: Names = ()
    """A response to --prompt. Repeatable."""
    policy: Name | None = None
    """The model that wrote the responses, if a reward function needs its tokenizer or template."""
    raw: bool = False
    """Return the raw logit, without normalisation."""
    aggregate: Aggregate | None = None
    """How to combine an ensemble's scores (default: as saved with the model)."""

    def __post_init__(self) -> None:
        has_prompt = self.prompt is not None
        if has_prompt == (self.data is not None) or has_prompt != bool(self.response):
            raise InputError("Give either --data, or --prompt with at least one --response.")
