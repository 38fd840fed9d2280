"""What is stored about a trained model: `rewardsmith.json`, and a policy's training prompts."""

from pathlib import Path
from typing import Literal

from rewardsmith.core.results import Record, Stored
from rewardsmith.core.types import Aggregate
from rewardsmith.data.prompts import KnownPrompts
from rewardsmith.runs import migrations
from rewardsmith.runs.names import MANIFEST_FILE, TRAINED_PROMPTS_FILE


class InputRecipe(Record):
    """How text becomes a raw score: the saved chat template, with no special tokens added."""

    max_length: int
    pooling: Literal["last-token", "first-token"]


class Normalisation(Record):
    """score = (raw - mean) / std"""

    mean: float = 0.0
    std: float = 1.0


class Calibration(Record):
    """P(a is preferred to b) = sigmoid((score(a) - score(b)) / temperature)"""

    temperature: float = 1.0
    pairs: int = 0


class SharedBase(Record):
    folder: str = "base"
    lora_rank: int | None = None
    train_layers: int | None = None


class Ensemble(Record):
    members: list[str]
    """Folders inside this one, each with its own manifest."""
    aggregate: Aggregate = "mean"
    shared_base: SharedBase | None = None
    """If set, each member stores only its trained weights. Otherwise each is a whole model."""


class Manifest(Stored):
    base_model: str
    input: InputRecipe
    normalisation: Normalisation = Normalisation()
    calibration: Calibration = Calibration()
    cross_fitted_temperatures: dict[str, float] = {}
    """For the fingerprint of each calibration prompt, a temperature that was fitted without it."""
    length_debiased: bool = False
    """Trained with --length-debias. That is in the weights, so scoring needs no correction."""
    ensemble: Ensemble | None = None
    training_prompts: list[str] = []
    """The fingerprint of every prompt that the model was trained on."""
    worked_examples: list[str] = []
    """The hash of each worked example in those prompts."""

    upgrade = staticmethod(migrations.manifest)


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, or None for a model that rewardsmith didn't train."""
    path = folder / MANIFEST_FILE
    return Manifest.read(path) if path.is_file() else None


def trained_prompts(manifest: Manifest | None) -> KnownPrompts:
    if manifest is None:
        return KnownPrompts()
    return migrations.known_prompts(manifest.training_prompts, manifest.worked_examples)


def policy_prompts(model: str) -> KnownPrompts | None:
    """The training prompts of a run's best/ or final/, if that run recorded them."""
    folder = Path(model).resolve()
    path = folder.parent / TRAINED_PROMPTS_FILE
    return KnownPrompts.read(path) if folder.name in ("best", "final") and path.is_file() else None
