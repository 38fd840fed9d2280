"""Loading models onto a pool's ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from rewardsmith.backend.compute.settings import Compute
from rewardsmith.backend.models.classifier import Classifier
from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.options import TuningOptions
from rewardsmith.backend.text.tokenizer import loading
from rewardsmith.backend.workers.model_worker import ModelWorker
from rewardsmith.backend.workers.pool import WorkerPool, only
from rewardsmith.errors import InputError


def load_classifier(
    name: str, pool: WorkerPool, max_length: int | None = None
) -> ModelWorker[Classifier]:
    return ModelWorker(pool, Classifier.load, name, pool.compute, max_length)


def load_trainable_classifier(
    name: str,
    pool: WorkerPool,
    tuning: TuningOptions,
    max_length: int | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> ModelWorker[Classifier]:
    pool.controller.call(Compute.make_current, pool.compute)
    settings = only(TuningOptions, tuning), max_length, template_kwargs
    return ModelWorker(pool, Classifier.for_training, name, pool.compute, *settings)


def load_language_model(
    name: str,
    pool: WorkerPool,
    chat: bool,
    tuning: TuningOptions | None,
    template_kwargs: Mapping[str, Any],
) -> ModelWorker[LanguageModel]:
    pool.controller.call(Compute.make_current, pool.compute)
    settings = chat, tuning and only(TuningOptions, tuning), template_kwargs
    return ModelWorker(pool, LanguageModel.load, name, pool.compute, *settings)


def load_over_shared_base(
    base: Path, files: Sequence[Path], pool: WorkerPool, tuning: TuningOptions, max_length: int
) -> list[ModelWorker[Classifier]]:
    """A classifier for each file of tuned weights. They share one unsharded copy of the rest."""
    shared = ModelWorker(pool, _load_unsharded, str(base), pool.compute, tuning, max_length)
    return [shared.derive(_with_weights, str(base), file) for file in files]


def _load_unsharded(name: str, compute: Compute, *settings: Any) -> Classifier:
    return Classifier.for_training(name, replace(compute, sharded=False), *settings)


def _with_weights(base: Classifier, name: str, file: Path) -> Classifier:
    backbone = base.backbone.clone()
    with loading(name):
        weights = load_file(file)
    if missing := backbone.trainable().keys() - weights.keys():
        raise InputError(f"{file.parent} lacks {min(missing)}, so its scores would be wrong.")
    backbone.model.load_state_dict(weights, strict=False)
    backbone.model.requires_grad_(False)
    return replace(base, backbone=backbone)
