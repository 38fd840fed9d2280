"""The registry beside a comparison, which lists the files that hold its labels."""

import os
from contextlib import suppress
from pathlib import Path

from rewardsmith.core.results import Stored
from rewardsmith.runs import migrations


class _Entry(Stored):
    """A line of the registry."""

    format_version: int = 2
    paths: tuple[str, str]
    """The relative path survives moving both files, and the absolute one moving the comparison."""


def register(comparison: Path, labels: Path) -> None:
    """Note where a comparison's labels are. Appending lets several people start at once."""
    if labels not in (label_files(comparison) or ()):
        entry = _Entry(paths=(os.path.relpath(labels, comparison.resolve().parent), str(labels)))
        with _registry(comparison).open("a", encoding="utf-8") as file:
            file.write(entry.model_dump_json() + "\n")


def label_files(comparison: Path) -> list[Path] | None:
    """The real paths of the files that label a comparison. None if none was ever registered."""
    if not (registry := _registry(comparison)).is_file():
        return None
    files = []
    for line in registry.read_bytes().splitlines():
        with suppress(ValueError):
            entry = _Entry.parse(migrations.label_registry_line(line.decode()), registry)
            paths = [(comparison.resolve().parent / each).resolve() for each in entry.paths]
            files.append(next(filter(Path.is_file, paths), paths[0]))
    return list(dict.fromkeys(files))


def _registry(comparison: Path) -> Path:
    return comparison.with_name(f".{comparison.name}.labels")
