"""A training run's folder: its settings, its logs and its checkpoints."""

import dataclasses
import hashlib
import logging
import os
import time
import tomllib
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import tomlkit
from pydantic_core import to_json, to_jsonable_python

from rewardsmith.errors import InputError, import_extra
from rewardsmith.options.base import flag, one_or_many
from rewardsmith.options.training import RunOptions
from rewardsmith.results.base import Record
from rewardsmith.results.run import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE
from rewardsmith.runtime.checkpoints import Checkpoint, Checkpoints
from rewardsmith.runtime.compute import Compute
from rewardsmith.runtime.team import Team
from rewardsmith.runtime.trackers import TensorBoard, Tracker, WeightsAndBiases, scalars
from rewardsmith.storage import (
    FORMAT_VERSION,
    remove,
    require_empty,
    require_known_version,
    write_text,
)

log = logging.getLogger(__name__)
# What --overwrite removes. Anything else in the folder is the user's.
_OUTPUTS = (
    *(CONFIG_FILE, METRICS_FILE, "checkpoints", "tensorboard", "wandb"),
    *("rewardsmith.json", "audit.json", "audit.html", "base", "members"),
    *("config.json", "model.safetensors"),
    *("summary.json", "report.html", "samples.txt", "flagged.jsonl", "comparison.json"),
    *("final", "best"),
)
# These decide how a run is carried out and recorded, not what it learns.
_FREE_TO_CHANGE = {
    *("out", "resume", "overwrite", "checkpoint_every", "keep_checkpoints", "tracker"),
    *("device", "micro_tokens", "activation_checkpointing", "trust_remote_code"),
    *("processes", "shard", "ray", "process_timeout", "trunk_cache"),
}


def fingerprint_rows(rows: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(to_json(row, exclude={"origin"}, fallback=repr))
    return digest.hexdigest()[:16]


class RunFolder:
    """Checks the folder when made, and writes nothing until entered.

    A run that fails while loading its models therefore leaves the folder as it was. Of a team,
    all read it, and only the leader writes its settings and logs.
    """

    def __init__(
        self,
        options: RunOptions,
        team: Team,
        data: Mapping[str, str],
        free_to_change: Collection[str] = (),
    ) -> None:
        """`data` maps each option that names data to the fingerprint of its rows."""
        self.path = options.out
        self.team = team
        self.compute = Compute.choose(options, team, shard=options.shard)
        self.checkpoints = Checkpoints(self.path / "checkpoints", options.keep_checkpoints, team)
        self.resumed = options.resume and (self.path / CONFIG_FILE).is_file()
        self._options = options
        self._trackers: list[Tracker] = []
        self._checkpoint: Checkpoint | None = None
        self._first_step = 1
        self._log_sizes: Mapping[str, int] = {}
        self._config = _describe(options, data)
        for name in options.tracker:
            import_extra(name, name)
        free_to_change = {*_FREE_TO_CHANGE, *free_to_change, *data}
        self._require_agreement(free_to_change - {"steps", "shard", "checkpoint_every"})
        if self.resumed:
            self._resume(free_to_change)
        elif self.path.is_file():
            raise InputError(f"--out is {self.path}, which is a file. Give a folder.")
        else:
            require_empty(self.path, overwrite=options.overwrite, remedy=", add --resume")
            self._refuse_to_overwrite_inputs()

    def take_checkpoint(self) -> Checkpoint | None:
        """Where a resumed run starts. Handed over once, so that its tensors can be freed."""
        checkpoint, self._checkpoint = self._checkpoint, None
        return checkpoint

    def __enter__(self) -> Self:
        self.team.wait()  # Until all have seen the folder as it was.
        self.team.lead(self._begin)
        self.team.gather(self._require_shared)
        return self

    def __exit__(self, *_: object) -> None:
        while self._trackers:
            self._trackers.pop().close()

    def log(self, step: int, metrics: Record) -> None:
        self.append(METRICS_FILE, metrics.model_dump_json(exclude_none=True) + "\n")
        for tracker in self._trackers:
            tracker.log(step, scalars(metrics.model_dump()))

    def append(self, name: str, text: str) -> None:
        """Add to a log, which a resumed run rewinds to where its checkpoint left it."""
        if not self.team.leads:
            return
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())

    def save(self, checkpoint: Checkpoint) -> None:
        sizes = {path.name: path.stat().st_size for path in self._log_files()}
        state = checkpoint.state | {"log_sizes": sizes, "kernel": self.compute.kernel}
        self.checkpoints.save(dataclasses.replace(checkpoint, state=state))

    def _begin(self) -> None:
        # A summary says that the run has ended, which a resumed one no longer has.
        for name in [SUMMARY_FILE] if self.resumed else _OUTPUTS:
            remove(self.path / name)
        write_text(self.path / CONFIG_FILE, tomlkit.dumps(self._config))
        for path in self._log_files():
            os.truncate(path, min(self._log_sizes.get(path.name, 0), path.stat().st_size))
        if "tensorboard" in self._options.tracker:
            self._trackers.append(TensorBoard(self.path, self._first_step))
        if "wandb" in self._options.tracker:
            started, options = self._config["started"], self._config["options"]
            self._trackers.append(WeightsAndBiases(self.path, started, options))

    def _require_agreement(self, free_to_differ: Collection[str]) -> None:
        first, *rest = self.team.gather(lambda: self._config)
        for rank, other in enumerate(rest, 1):
            if changes := _differences(first, other, free_to_differ, self._options):
                raise InputError(f"From process 0 to process {rank}, {'; '.join(changes)}.")

    def _require_shared(self) -> None:
        # A network file system may take a while to show a new file.
        deadline = time.monotonic() + self._options.process_timeout
        while not (self.path / CONFIG_FILE).is_file():
            if time.monotonic() > deadline:
                raise InputError(
                    f"Process {self.team.rank} can't see what process 0 wrote in {self.path}. "
                    "Put --out on a file system that all the machines share."
                )
            time.sleep(1)

    def _log_files(self) -> list[Path]:
        logs = (self.path / name for name in _OUTPUTS if name.endswith((".jsonl", ".txt")))
        return [path for path in logs if path.exists()]

    def _refuse_to_overwrite_inputs(self) -> None:
        here = self.path.resolve()
        for name in ("model", "reward", "judge", *self._config["data"]):
            for source in one_or_many(self._config["options"].get(name, [])):
                path = Path(source).resolve()
                if path == here or any(path.is_relative_to(here / output) for output in _OUTPUTS):
                    raise InputError(f"This run would overwrite its {flag(name)}. Change --out.")

    def _resume(self, free_to_change: Collection[str]) -> None:
        earlier = read_config(self.path)
        if changes := _differences(earlier, self._config, free_to_change, self._options):
            raise InputError(
                f"Can't resume {self.path}: {'; '.join(changes)}. "
                "Put that back, or start a new run with another --out."
            )
        self._config["started"] = earlier["started"]
        self._checkpoint = checkpoint = self.checkpoints.newest()
        if checkpoint:
            log.info("Resuming after step %d.", checkpoint.step)
            self._first_step, self._log_sizes = checkpoint.step + 1, checkpoint.state["log_sizes"]
            if self.compute.device.type == "cpu":
                self.compute = dataclasses.replace(self.compute, kernel=checkpoint.state["kernel"])


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG_FILE
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8"))
        require_known_version(config["format_version"], path)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is missing, damaged or not a run's: {error}") from error
    return config


def _describe(options: RunOptions, data: Mapping[str, str]) -> dict[str, Any]:
    values = {f.name: getattr(options, f.name) for f in dataclasses.fields(options)}
    for name in data:
        sources = values[name] if isinstance(values[name], list | tuple) else [values[name]]
        if not all(isinstance(source, str | os.PathLike) for source in sources):
            values[name] = "(in memory)"
    return {
        "format_version": FORMAT_VERSION,
        "started": datetime.now(UTC).isoformat(),
        "options": to_jsonable_python({k: v for k, v in values.items() if v is not None}),
        "data": dict(data),
        "versions": {name: version(name) for name in ("rewardsmith", "torch", "transformers")},
    }


def _differences(
    earlier: Mapping[str, Any], now: Mapping[str, Any], ignored: Collection[str], options: Any
) -> list[str]:
    changes = [
        f"the rows of {flag(name)} have changed"
        for name in sorted({*earlier["data"], *now["data"]})
        if earlier["data"].get(name) != now["data"].get(name)
    ]
    for field in dataclasses.fields(options):
        # An option that a later release added stood at its default.
        default = None if field.default is dataclasses.MISSING else field.default
        was = earlier["options"].get(field.name, to_jsonable_python(default))
        if field.name not in ignored and was != (value := now["options"].get(field.name)):
            changes.append(f"{flag(field.name)} was {was} and is now {value}")
    return changes
