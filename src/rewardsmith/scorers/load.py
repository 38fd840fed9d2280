"""Loading a scorer or a judge from its spec. Only commands do this."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewardsmith.backend.text.revisions import split_revision
from rewardsmith.core.options import ComputeOptions
from rewardsmith.core.types import Aggregate
from rewardsmith.errors import InputError
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.manifest import Manifest, read_manifest
from rewardsmith.runs.names import CONFIG_FILE, MANIFEST_FILE
from rewardsmith.scorers.base import Scorer
from rewardsmith.scorers.chat_judge import ChatJudge
from rewardsmith.scorers.environment import EnvironmentScorer
from rewardsmith.scorers.function.batch import PolicyContext
from rewardsmith.scorers.function.scorer import FunctionScorer, ParallelFunctionScorer
from rewardsmith.scorers.http_client import HttpxTransport
from rewardsmith.scorers.judge import Judge, ScorerJudge
from rewardsmith.scorers.options import ChatJudgeOptions
from rewardsmith.scorers.remote import RemoteScorer
from rewardsmith.scorers.rubric import RubricScorer
from rewardsmith.scorers.spec import IN_MEMORY, ScorerSpec
from rewardsmith.scorers.weighted import WeightedScorer

if TYPE_CHECKING:
    from rewardsmith.backend.workers.pool import WorkerPool


def load_scorer(
    spec: Any,
    options: "ComputeOptions | WorkerPool | None" = None,
    *,
    raw: bool = False,
    aggregate: Aggregate | None = None,
    policy: PolicyContext | None = None,
) -> Scorer:
    """`spec` is a `ScorerSpec`, or whatever `ScorerSpec.of` takes."""
    spec = ScorerSpec.of(spec)
    if str(spec).startswith("trl:") and not spec.as_trl:
        raise InputError(f"trl: goes before a reward function, as in trl:file.py:name, not {spec}.")
    scorer: Scorer
    if spec.endpoint:
        scorer = RemoteScorer(spec.endpoint, HttpxTransport(spec.endpoint))
    elif spec.kind == "rubric":
        scorer = RubricScorer(Path(spec.location))
    elif spec.kind == "function":
        pool = None if isinstance(options, ComputeOptions | None) else options.for_functions()
        if pool and spec.location != IN_MEMORY and not (policy and policy.environment):
            scorer = ParallelFunctionScorer(spec, pool, policy or PolicyContext())
        else:
            scorer = FunctionScorer(spec, policy)
    else:
        scorer = _load_model(spec, options, aggregate)
    scorer.spec = spec
    return scorer.as_raw() if raw else scorer


def load_rewards(
    specs: Sequence[ScorerSpec],
    weights: Sequence[float],
    options: "ComputeOptions | WorkerPool",
    aggregate: Aggregate | None = None,
    policy: PolicyContext | None = None,
) -> Scorer:
    """As in TRL, an environment's own reward is added with a weight of 1."""
    scorers = [load_scorer(spec, options, aggregate=aggregate, policy=policy) for spec in specs]
    if policy and policy.environment.gives_rewards:
        scorers.append(EnvironmentScorer(policy.environment))
        weights = weights and [*weights, 1.0]
    if not scorers:
        raise InputError(
            "The environment gives no reward: it has neither get_reward() nor Gymnasium's step(). "
            "Add one, or give a reward function that reads `environments`."
        )
    if len(scorers) == 1 and not weights:
        return scorers[0]
    return WeightedScorer(scorers, weights or [1.0] * len(scorers))


def load_judge(
    spec: ScorerSpec,
    options: ChatJudgeOptions,
    pool: "WorkerPool",
    policy: PolicyContext | None = None,
) -> Judge:
    """Any scorer or, with --judge-model, a chat endpoint."""
    if options.judge_model:
        if not spec.endpoint:
            raise InputError(
                f"--judge-model goes with a chat endpoint, and --judge {spec} is not a URL."
            )
        return ChatJudge(spec, options)
    if options.judge_rubric:
        raise InputError("--judge-rubric goes with a chat endpoint and its --judge-model.")
    if spec.is_chat_endpoint:
        raise InputError("--judge looks like a chat endpoint. Name its model with --judge-model.")
    return ScorerJudge(load_scorer(spec, pool, policy=policy))


def own_folder(model: ScorerSpec | str) -> Path | None:
    """A rewardsmith model's folder, downloaded if it is on the Hub. None for other scorers."""
    if not (spec := ScorerSpec(str(model))).is_model:
        return None
    folder = Path(spec.location)
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download, snapshot_download

        repository, revision = split_revision(folder.as_posix())
        try:
            hf_hub_download(repository, MANIFEST_FILE, revision=revision)
            return Path(snapshot_download(repository, revision=revision))
        except (OSError, ValueError):
            return None
    if (folder / MANIFEST_FILE).is_file():
        return folder
    if _is_reward_run(folder):
        raise InputError(
            f"{folder} is an unfinished reward model: it has no {MANIFEST_FILE}, so its scores "
            "would not be normalised. Finish it with `reward train --resume`."
        )
    return None


def manifest_of(model: ScorerSpec | str) -> Manifest | None:
    folder = own_folder(model)
    return read_manifest(folder) if folder else None


def _is_reward_run(folder: Path) -> bool:
    with suppress(InputError):
        return RunConfig.read(folder / CONFIG_FILE).kind == "reward"
    return False


def _load_model(
    spec: ScorerSpec, options: "ComputeOptions | WorkerPool | None", aggregate: Aggregate | None
) -> Scorer:
    # Imported here, so that loading a function or a remote scorer doesn't import torch.
    from rewardsmith.backend.workers.loading import load_classifier
    from rewardsmith.backend.workers.pool import WorkerPool
    from rewardsmith.scorers.model import EnsembleScorer, ModelScorer, label_index

    pool = options if isinstance(options, WorkerPool) else WorkerPool.start(options)
    pool = pool.for_role("reward")
    scorer: Scorer
    if (folder := own_folder(spec)) is None:
        worker = load_classifier(spec.location, pool)
        scorer = ModelScorer(worker, label=label_index(worker.model, spec.location, spec.member))
        scorer.folder = Path(spec.location) if Path(spec.location).is_dir() else None
        return scorer
    manifest = Manifest.read(folder / MANIFEST_FILE)
    if manifest.ensemble:
        scorer = EnsembleScorer.load(folder, manifest, pool, aggregate)
    else:
        worker = load_classifier(str(folder), pool, manifest.input.max_length)
        scorer = ModelScorer(worker, manifest.normalisation)
    scorer.folder, scorer.manifest = folder, manifest
    return scorer
