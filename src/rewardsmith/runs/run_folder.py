"""A training run's folder: its settings, its logs and its checkpoints."""

import logging
import os
import platform
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rewardsmith.backend.distributed.controller import Controller
from rewardsmith.backend.workers.pool import WorkerPool
from rewardsmith.core.results import Record
from rewardsmith.data.prompts import Asked, KnownPrompts
from rewardsmith.data.split import Grouping
from rewardsmith.errors import InputError, import_extra
from rewardsmith.runs.checkpoints import Checkpoint, Checkpoints
from rewardsmith.runs.config import RunConfig
from rewardsmith.runs.manifest import policy_prompts
from rewardsmith.runs.names import (
    CONFIG_FILE,
    LOG_FILES,
    METRICS_FILE,
    REPORT_FILE,
    SUMMARY_FILE,
    TRAINED_PROMPTS_FILE,
    run_id,
)
from rewardsmith.runs.options import RunOptions
from rewardsmith.runs.output import InputFiles, OutputFolder
from rewardsmith.runs.scrub import scrub_run
from rewardsmith.runs.trackers import TensorBoard, WeightsAndBiases, scalars

log = logging.getLogger(__name__)


class RunFolder:
    """Entering locks, checks and scrubs the folder. Nothing else is written until `begin`.

    So a run that fails while loading its models leaves the folder as it was.
    """

    def __init__(
        self, options: RunOptions, controller: Controller, config: RunConfig, inputs: InputFiles
    ) -> None:
        self.path, self.options, self.controller = options.out, options, controller
        checkpoints = self.path / "checkpoints"
        self.checkpoints = Checkpoints(checkpoints, options.keep_checkpoints, controller)
        self.resumed = False
        self._config = config
        self._output = OutputFolder(self.path, "train", inputs)
        self._exits = ExitStack()
        self._trackers: list[TensorBoard | WeightsAndBiases] = []
        self._saved_step = 0
        self._trained: KnownPrompts | None = None

    def __enter__(self) -> Self:
        for name in self.options.tracker:
            import_extra(name, name)
        with self._exits:
            self._exits.enter_context(self._output)
            self._check()
            scrub_run(self._output.path, self._output.own_files)
            self._exits = self._exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The one that this run resumes from."""
        if not self.resumed:
            return None
        self._exits.callback(self.checkpoints.remove_drafts)
        if checkpoint := self.checkpoints.newest():
            log.info("Resuming after step %d.", checkpoint.step)
            self._saved_step = checkpoint.step
        return checkpoint

    @cached_property
    def pool(self) -> WorkerPool:
        """A resumed run keeps its checkpoint's CPU kernel, so that its numbers stay the same."""
        options, kernel = self.options, self.checkpoint.state["kernel"] if self.checkpoint else None
        return WorkerPool.start(options, self.controller, scaling=options, kernel=kernel)

    @property
    def grouping(self) -> Grouping:
        return self._config.grouping

    def trains_on(self, rows: Iterable[Asked], start: str) -> None:
        """`begin` records these prompts, with those that the starting model was tuned on."""
        self._trained = KnownPrompts.of(rows) | (policy_prompts(start) or KnownPrompts())

    def begin(self) -> None:
        self._output.begin()
        if self.checkpoint:
            self.checkpoints.remove_drafts()  # An old checkpoint's upgraded copy has been loaded.
        # These files mean that the run has ended, which is no longer true of a resumed one.
        self.remove(SUMMARY_FILE, REPORT_FILE)
        self._config.write(self.path / CONFIG_FILE)
        if self._trained:
            self._trained.write(self.path / TRAINED_PROMPTS_FILE)
        sizes = self.checkpoint.state["log_sizes"] if self.checkpoint else {}
        for path in self._own(*LOG_FILES):
            os.truncate(path, min(sizes.get(path.name, 0), path.stat().st_size))
        name = run_id(self._config.started)
        if "tensorboard" in self.options.tracker:
            self._track(TensorBoard(self.path, name, self._saved_step + 1))
        if "wandb" in self.options.tracker:
            self._track(WeightsAndBiases(self.path, name, self._config.options))
        for controller in {self.controller, self.controller.for_role("critic")}:
            controller.call(_wait_for_file, self.path / CONFIG_FILE, self.options.process_timeout)

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yield an empty folder, whose files are then moved into the run's folder."""
        with self._output.publishing() as draft:
            try:
                yield draft
            except InputError as error:
                raise InputError(error.message, advice="resume") from error

    def log(self, step: int, metrics: Record) -> None:
        self.append(METRICS_FILE, metrics.model_dump_json(exclude_none=True) + "\n")
        for tracker in self._trackers:
            tracker.log(step, scalars(metrics.model_dump()))

    def append(self, name: str, text: str) -> None:
        """Add to a log. A resumed run truncates its logs to their size at the checkpoint."""
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())

    def save(self, step: int, write: Callable[[Path], dict[str, Any]]) -> None:
        """Take a checkpoint, unless this step has one already."""
        if step != self._saved_step:
            sizes = {path.name: path.stat().st_size for path in self._own(*LOG_FILES)}
            own_state = {"log_sizes": sizes, "kernel": self.pool.settings.cpu_kernel}
            self.checkpoints.save(step, lambda folder: write(folder) | own_state)
            self._saved_step = step

    def remove(self, *names: str) -> None:
        for path in self._own(*names):
            path.unlink()

    def _check(self) -> None:
        options, has_run = self.options, bool(self._own(CONFIG_FILE))
        self.resumed = options.resume and has_run
        if self.resumed:
            earlier = RunConfig.read(self.path / CONFIG_FILE, resumed_by=self._config)
            self._config.require_same_run(earlier, options)
            kept = earlier.model_dump(include={"started", "split_version"})
            self._config = self._config.model_copy(update=kept)
        self._output.check(
            self._config.files,
            overwrite=options.overwrite,
            resume=self.resumed,
            remedy=", add --resume" * has_run,
        )

    def _track(self, tracker: TensorBoard | WeightsAndBiases) -> None:
        self._trackers.append(tracker)
        self._exits.callback(tracker.close)

    def _own(self, *names: str) -> list[Path]:
        return [self.path / name for name in names if self._output.owns(name)]


def _wait_for_file(path: Path, timeout: float) -> None:
    # A network file system may take a while to show a new file.
    deadline = time.monotonic() + timeout
    while not path.is_file():
        if time.monotonic() > deadline:
            raise InputError(
                f"A worker on {platform.node()} can't see what the driver wrote in {path.parent}. "
                "Put --out on a file system that all the machines share."
            )
        time.sleep(1)
