"""Identifies inputs by content rather than path, to detect changes when a run is resumed."""

import hashlib
import inspect
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from rewardsmith.backend.text.revisions import split_revision
from rewardsmith.commands.inputs.files import as_spec, base_models, files_of, specs_by_option
from rewardsmith.core.options import flag
from rewardsmith.core.storage import sha256_of
from rewardsmith.data.options import ReadOptions
from rewardsmith.data.read import Reader
from rewardsmith.data.sources import hub_commits
from rewardsmith.errors import InputError
from rewardsmith.runs import migrations
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.identity import Identity
from rewardsmith.runs.names import MANIFEST_FILE
from rewardsmith.runs.options import Resumable
from rewardsmith.scorers.options import Rubric
from rewardsmith.scorers.spec import IN_MEMORY, ScorerSpec

Rows = dict[str, list[Any]]
"""By the option that names them."""
_READERS = {"rl": Reader.prompts, "sft": Reader.demonstrations}


def read_data(options: Resumable) -> Rows:
    return _read(options)[0]


def _read(options: Resumable) -> tuple[Rows, dict[str, str]]:
    """The rows of each data option of a training run, and their fingerprints."""
    read = _READERS.get(options.kind, Reader.preferences)
    columns, data, fingerprints = bool(getattr(options, "judge", None)), {}, {}
    for name in ("data", "eval_data", "prompts"):
        if (source := getattr(options, name, None)) is not None:
            data[name], fingerprints[name] = migrations.read_rows(
                partial(read, source=source), name, options, columns=columns
            )
    return data, fingerprints


def read_inputs(options: Resumable) -> tuple[RunConfig, Rows]:
    """A run's config and its data. Data is identified by its rows, whatever their source."""
    data, fingerprints = _read(options)
    named = specs_by_option(options).items()
    models = {name: list(map(identify, specs)) for name, specs in named if specs}
    config = RunConfig.of(options, fingerprints, models)
    assert isinstance(options, ReadOptions)
    commits = {
        k: v for name in data for k, v in hub_commits(getattr(options, name), options).items()
    }
    return config.model_copy(update={"data_revisions": commits}), data


def require_models(options: Any, except_in: Collection[Path]) -> None:
    """Check that every model and reward file exists, without loading any."""
    for name, specs in specs_by_option(options, except_in).items():
        for spec in specs:
            is_local = spec.kind == "url" or any(map(Path.is_file, files_of(spec)))
            if not (is_local or (spec.is_model and _commit(spec.location))):
                raise InputError(f"{flag(name)} is {spec.location}, which can't be found.")


def identify(model: ScorerSpec | str) -> Identity:
    spec = as_spec(model)
    path = Path(spec.location)
    if spec.kind == "url":
        return Identity(kind="url", name=spec.location)
    if spec.location == IN_MEMORY:
        return Identity(kind="function", name=str(spec), version=_hash(_source_of(spec.function)))
    if spec.kind == "rubric":
        return Identity(kind="function", name=path.name, version=_hash(Rubric.read(path).content))
    if spec.kind == "function":
        name = f"{'trl:' * spec.as_trl}{path.name}:{spec.member}"
        return Identity(kind="function", name=name, version=_digest([path] * path.is_file()))
    if not path.is_dir():
        return Identity(kind="hub", name=spec.member, version=_commit(spec.location))
    on_the_hub = [base for base in base_models(spec) if not Path(base).is_dir()]
    version = "+".join([_digest(files_of(spec)), *map(_commit, on_the_hub)])
    return Identity(kind="folder", name=spec.member, version=version)


def _source_of(function: Any) -> str:
    """Empty if Python can't find it, as for a function typed at the prompt."""
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return ""


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _digest(files: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(sha256_of(files))).hexdigest()[:16]


def _commit(name: str) -> str:
    """The commit that a Hub id resolves to (from the cache when offline), or an empty string."""
    from huggingface_hub import hf_hub_download

    repository, revision = split_revision(name)
    for file in ("config.json", MANIFEST_FILE):
        with suppress(OSError, ValueError):
            return Path(hf_hub_download(repository, file, revision=revision)).parent.name
    return ""
