"""The options of handing a scorer to another program: as a function, a server or an export."""

from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from rewardsmith.core.options import (
    ComputeOptions,
    Count,
    ModelName,
    OverwriteOptions,
    PolicyName,
    Positive,
    Source,
    flag,
    options,
)
from rewardsmith.core.types import Aggregate
from rewardsmith.data.options import ReadOptions
from rewardsmith.errors import InputError
from rewardsmith.scorers.spec import ScorerName

Format = Literal["hf", "onnx", "torch", "openrlhf", "verl"]
TRAINER_FORMATS = ("openrlhf", "verl")


@options
class ExternalTrainerOptions(ComputeOptions):
    _: KW_ONLY
    aggregate: Aggregate | None = None
    """How to combine an ensemble's scores (default: as saved with the model)."""
    policy: PolicyName | None = None
    """The model that OpenRLHF is tuning. Its chat template is stripped before scoring."""
    unscored_reward: float | None = None
    """The reward for an unscored response in OpenRLHF and veRL, which need a number (default:
    -10, or 1 below the lowest score so far once a score has reached -10)."""


@options
class FunctionOptions(ExternalTrainerOptions):
    scorer: ScorerName
    """A reward model's folder or Hub id, ID#LABEL, file.py:name, rubric.toml or a URL."""
    _: KW_ONLY
    trainer: Literal["trl", "openrlhf", "verl"] = "trl"
    """The trainer whose calling convention the function follows."""


@options
class ServeOptions(ExternalTrainerOptions):
    scorer: ScorerName
    """A reward model's folder or Hub id, ID#LABEL, file.py:name, rubric.toml or a URL."""
    _: KW_ONLY
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to listen on. 0 picks a free one."""
    host: str = "127.0.0.1"
    """The address to listen on. A non-loopback address needs a token in REWARDSMITH_TOKEN."""
    max_queue: Count = 8192
    """Maximum responses waiting to be scored. Beyond that, requests get status 429."""


@options
class ExportOptions(ReadOptions, OverwriteOptions):
    model: ModelName
    """A reward model's folder or Hub id, or any sequence classifier as ID#LABEL."""
    _: KW_ONLY
    out: Path
    """The output folder."""
    format: Format = "hf"
    """A Transformers folder, an ONNX graph, a torch.export program, or a trainer's reward file."""
    tolerance: Positive = 1e-4
    """The maximum allowed difference between the export's logits and the source's."""
    push_to_hub: str | None = None
    """Upload the verified export to this Hub repository, as in NAME/MODEL."""
    public: bool = False
    """Create a public Hub repository, or allow pushing to one. Otherwise it must be private."""
    policy: PolicyName | None = None
    """For openrlhf and verl: the model to tune."""
    prompts: Source = None
    """For openrlhf and verl: prompts to write in the trainer's data format."""
    trust_remote_code: bool = False
    """Let a model's repository run its own code."""

    def __post_init__(self) -> None:
        for name in ("policy", "prompts"):
            if getattr(self, name) is not None and self.format not in TRAINER_FORMATS:
                raise InputError(f"{flag(name)} is for --format openrlhf or verl. Leave it out.")
        if self.public and not self.push_to_hub:
            raise InputError("--public needs --push-to-hub NAME/MODEL.")
