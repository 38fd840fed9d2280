import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from rewardsmith.commands.decorator import command
from rewardsmith.commands.inputs.files import input_files
from rewardsmith.commands.inputs.runs import run_files, run_in
from rewardsmith.core.options import one_or_many
from rewardsmith.data.labels import read_labels
from rewardsmith.data.read import read_preferences
from rewardsmith.errors import InputError
from rewardsmith.evaluate.comparison import Comparison
from rewardsmith.evaluate.tally import labelled, tally_by
from rewardsmith.report.labelling.server import LabelServer
from rewardsmith.report.labelling.session import Labelling, Session, pairs_in
from rewardsmith.report.options import LabelOptions
from rewardsmith.runs.labels import label_files, register
from rewardsmith.runs.names import COMPARISON_FILE, is_run
from rewardsmith.runs.output import OutputFolder, output_file

log = logging.getLogger(__name__)


@command(LabelOptions)
def data_label(options: LabelOptions) -> Labelling:
    """Label pairs of responses, blind and side by side, on a local web page."""
    paths = [Path(s) for s in one_or_many(options.file) if isinstance(s, str | os.PathLike)]
    compared = _comparison_file(run_in(paths[0])) if len(paths) == 1 else None
    inputs = {"FILE": [compared, *run_files(compared.parent)]} if compared else input_files(options)
    # The session decides whether to resume from the file or replace it.
    with output_file(options.out, inputs, overwrite=True) as out:
        if compared:
            comparison = Comparison.read(compared)
            rows = [match.pair for match in comparison.samples]
        else:
            rows = read_preferences(options.file, options, need_ranks=False, columns=True)
        if not (pairs := pairs_in(rows)):
            raise InputError(
                "No row has two different responses to choose between. "
                "`policy sample --samples 2 --out FILE` writes such rows."
            )
        session, tally = Session(pairs, out, overwrite=options.overwrite), None
        with LabelServer(session, options.port) as server:
            session.save(session.labels)  # Fail early if --out isn't writable.
            if compared:
                _register(comparison, compared, out)
            server.run()
        if compared:
            _store_tally(comparison, compared)
            tally = tally_by(read_labels(out), comparison.samples)
    return Labelling(out=options.out, pairs=len(pairs), labelled=session.labelled, comparison=tally)


def _comparison_file(path: Path) -> Path | None:
    if (path / COMPARISON_FILE).is_file():
        return path / COMPARISON_FILE
    if is_run(path) and run_files(path):
        raise InputError(
            f"The run {path} has no {COMPARISON_FILE}: it is unfinished, or has no test prompts. "
            "`policy compare --out FILE` writes one."
        )
    try:
        with path.open("rb") as file:
            # Comparisons start with this key. The check avoids parsing large data files twice.
            content: Any = json.load(file) if b'"format_version"' in file.peek(64)[:64] else None
    except (OSError, ValueError):
        return None
    return path if isinstance(content, dict) and "samples" in content else None


def _register(comparison: Comparison, path: Path, labels: Path) -> None:
    """Record beside the comparison where its labels are."""
    if comparison.by_labels and label_files(path) is None:
        log.warning(
            "%s was labelled before, but doesn't record in which file. If it wasn't this --out, "
            "run `data label` once with that file, so that both count.",
            path,
        )
    try:
        register(path, labels)
    except OSError as error:
        log.warning("`report` will not find these labels: %s", error)


def _store_tally(shown: Comparison, path: Path) -> None:
    """Write `by_labels` to the comparison, unless a resumed run has replaced its responses."""
    with suppress(InputError, OSError), OutputFolder(path.parent, "train", {}):
        stored = Comparison.read(path)
        if stored.samples == shown.samples:
            labelled(stored, path).write(path)
        else:
            log.warning("%s has newer responses, so these labels don't apply to it.", path)
