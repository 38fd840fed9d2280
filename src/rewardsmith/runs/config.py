"""`config.toml`: how a run was started, and whether a later call asks for the same run."""

import dataclasses
import logging
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import tomlkit
from pydantic import field_validator
from pydantic_core import to_jsonable_python

from rewardsmith.backend.options import EngineOptions
from rewardsmith.core.endpoint import is_url, redact
from rewardsmith.core.options import PYTHON_ONLY, flag, one_or_many
from rewardsmith.core.results import Stored
from rewardsmith.core.storage import require_known_version, write_text
from rewardsmith.data.split import SPLIT_VERSION, Grouping
from rewardsmith.errors import InputError
from rewardsmith.runs import migrations
from rewardsmith.runs.identity import Identity
from rewardsmith.runs.names import RunKind, config_file, training_files
from rewardsmith.runs.options import Resumable

log = logging.getLogger(__name__)

# These options affect how a run is executed and logged, but not what it learns.
_OPERATIONAL = {
    *("out", "resume", "overwrite", "checkpoint_every", "keep_checkpoints", "tracker"),
    *("device", "micro_tokens", "activation_checkpointing", "trust_remote_code"),
    *("train_tokens", "scoring_tokens", "logit_chunk_size", "kv_cache_tokens", "cpu_kernels"),
    *("processes", "ray", "process_timeout", "trunk_cache", "cuda_graphs"),
    *("backend", "zero_stage", "offload", "placement"),
    *(field.name for field in dataclasses.fields(EngineOptions)),
    *("force", "judge_key_env", "judge_max_calls", "judge_cache", "rollouts_limit", "intended"),
    *("audit_calls", "answer_format", "text_only", "reader", "reader_model", "reader_key_env"),
    *("judge_concurrency", "judge_max_tokens", "push_to_hub", "public", *PYTHON_ONLY),
}
# These may change when a run is resumed, to extend it.
_EXTENDING = {"steps", "audit"}
_SECRET_ARGUMENT = re.compile(r"(--(?:api[-_]key|hf[-_]token)[= ]+)[^\s-]\S*")
_FORMAT_VERSION = 2


class RunConfig(Stored):
    format_version: int = _FORMAT_VERSION
    kind: RunKind
    started: str
    options: dict[str, Any]
    data: dict[str, str]
    """The fingerprint of the rows of each option that names data."""
    models: dict[str, list[Identity]] = {}
    """For each option that names models or scorers."""
    data_revisions: dict[str, str] = {}
    """The commit of each Hub data set, for information. Resuming compares only the rows."""
    split_version: int = SPLIT_VERSION
    """Which rule chose its held-out prompts. A resumed run keeps it."""
    versions: dict[str, str]

    @field_validator("options")
    @classmethod
    def _hide_secrets(cls, options: dict[str, Any]) -> dict[str, Any]:
        """These two are free text. Other options that name a server never show its secrets."""
        texts = {name: redact(options[name]) for name in options.keys() & {"vllm_args", "ray"}}
        return options | {k: _SECRET_ARGUMENT.sub(r"\1[hidden]", v) for k, v in texts.items()}

    @classmethod
    def of(
        cls, options: Resumable, data: dict[str, str], models: dict[str, list[Identity]]
    ) -> Self:
        values = {f.name: getattr(options, f.name) for f in dataclasses.fields(options)}
        values = {name: value for name, value in values.items() if name not in PYTHON_ONLY}
        for name in data:
            if not all(isinstance(each, str | os.PathLike) for each in one_or_many(values[name])):
                values[name] = "(in memory)"
        values |= {name: each for name, each in options.defaults.items() if values[name] is None}
        values = {name: value for name, value in values.items() if value is not None}
        return cls(
            kind=options.kind,
            started=datetime.now(UTC).isoformat(),
            options=to_jsonable_python(values, fallback=str),
            data=data,
            models=models,
            versions={name: version(name) for name in ("rewardsmith", "torch", "transformers")},
        )

    @classmethod
    def read(cls, path: Path, resumed_by: "RunConfig | None" = None) -> Self:
        """`resumed_by` is the call to compare it with, which an older format needs to upgrade."""
        try:
            content = tomllib.loads(path.read_text(encoding="utf-8"))
            require_known_version(content["format_version"], path, _FORMAT_VERSION)
            now = resumed_by.model_dump() if resumed_by else None
            return cls.model_validate(migrations.config(content, now))
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path} is missing, damaged or not a run's: {cause}") from error

    def write(self, path: Path) -> None:
        write_text(path, tomlkit.dumps(self.model_dump()))

    @property
    def grouping(self) -> Grouping:
        """The rule that keeps prompts together in this run's split."""
        return migrations.grouping(self.split_version)

    @property
    def files(self) -> list[str]:
        """Glob patterns for every file that the run may write."""
        return training_files(self.model_dump())

    def matches_run_in(self, options: Resumable) -> bool:
        """Whether --out holds this very run, with no step added and no reward edited."""
        earlier = self.read(options.out / config_file(self.kind), resumed_by=self)
        return not (self._changes(earlier, options, _OPERATIONAL) or self._edited(earlier))

    def require_same_run(self, earlier: "RunConfig", options: Resumable) -> None:
        if changes := self._changes(earlier, options, _OPERATIONAL | _EXTENDING):
            raise InputError(
                f"{options.out} holds a different run: {'; '.join(changes)}. "
                "Undo the change to continue that run.",
                advice="restart",
            )
        for spec in self._edited(earlier):
            log.warning(
                "%s has been edited since %s last ran. Its finished steps used the old %s.",
                *(spec, options.out, "query" if is_url(spec) else "code"),
            )

    def _changes(
        self, earlier: "RunConfig", options: Resumable, ignored: Collection[str]
    ) -> list[str]:
        """Describe each change. A moved input or an edited reward file doesn't count."""
        if earlier.kind != self.kind:
            return ["another command started it"]
        if self.kind == "harden":  # Here --intended decides what is trained out.
            ignored = {*ignored} - {"intended"}
        changes = [
            f"the rows of {flag(name)} have changed"
            for name in sorted({*earlier.data, *self.data})
            if earlier.data.get(name) != self.data.get(name)
        ]
        for field in dataclasses.fields(options):
            # An option added since the earlier run is treated as having had its default.
            default = None if field.default is dataclasses.MISSING else field.default
            default = options.defaults.get(field.name, default)
            was = earlier.options.get(field.name, to_jsonable_python(default))
            now = self.options.get(field.name)
            if field.name in ignored or field.name in self.data:
                continue
            if 0 < len(earlier.models.get(field.name, ())) == len(self.models.get(field.name, ())):
                changes += self._model_changes(earlier, field.name)
            elif was != now:
                changes.append(f"{flag(field.name)} was {was} and is now {now}")
        return changes

    def _edited(self, earlier: "RunConfig") -> list[str]:
        """The reward files whose code has changed, and the URLs whose query has."""
        return [
            spec
            for option, identities in earlier.models.items()
            for spec, now, was in zip(
                one_or_many(self.options[option]), self.models[option], identities, strict=True
            )
            if now.kind in ("function", "url") and now != was
        ]

    def _model_changes(self, earlier: "RunConfig", option: str) -> Iterator[str]:
        old_specs, specs = (one_or_many(config.options[option]) for config in (earlier, self))
        identities = earlier.models[option], self.models[option]
        for old_spec, spec, was, now in zip(old_specs, specs, *identities, strict=True):
            renamed = f"{flag(option)} was {old_spec} and is now {spec}"
            if was.kind == now.kind == "url":  # A change of query may be only a new key.
                if was.name.partition("?")[0] != now.name.partition("?")[0]:
                    yield renamed
            elif (was.kind, was.name) != (now.kind, now.name):
                yield renamed
            elif was.version not in ("", now.version) and now.kind == "hub":
                yield f"{flag(option)} {spec} is not at the run's revision, @{was.version}"
            elif was.version != now.version and now.kind == "folder":
                yield f"the weights or settings of {flag(option)} {spec} have changed"
