"""Atomic writes: a crash leaves the old version of a file or the new one, never a partial one."""

import glob
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from rewardsmith.errors import InputError, NewerFormat

FORMAT_VERSION = 1
DRAFT_PREFIX = ".draft-"


def require_known_version(version: int, path: Path, latest: int = FORMAT_VERSION) -> None:
    if version > latest:
        raise NewerFormat(
            f"{path} has format version {version}, and this rewardsmith reads up to "
            f"{latest}. Upgrade rewardsmith."
        )


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike Path.resolve, it survives a loop of links.


def files_matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    """Matching files and links. A pattern may come from a file, so it can't leave the folder."""
    safe = (p for p in patterns if not PurePath(p).anchor and ".." not in PurePath(p).parts)
    names = (
        name
        for pattern in safe
        for name in glob.iglob(pattern, root_dir=folder, recursive=True, include_hidden=True)  # noqa: PTH207
    )
    return {path for name in names if (path := folder / name).is_symlink() or not path.is_dir()}


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def draft_of(target: Path) -> Path:
    return target.with_name(DRAFT_PREFIX + target.name)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, and move it to `target` on success.

    If `target` is an existing folder, its other files are kept.
    """
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise InputError(f"{target} is a device or a pipe. Give the path of an ordinary file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(target)
    remove(draft)
    try:
        yield draft
        for path in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
            flush(path)
        if draft.is_dir() and target.is_dir():
            for path in sorted(draft.iterdir()):
                path.replace(target / path.name)
        else:
            draft.replace(target)
        flush(target.parent)
    finally:
        remove(draft)


def prune(folder: Path, up_to: Path) -> None:
    """Remove a folder if it is empty, and then its parents below `up_to`."""
    with suppress(OSError):
        while folder != up_to:
            folder.rmdir()
            folder = folder.parent


def write_text(target: Path, text: str) -> None:
    with staged(target) as draft:
        draft.write_text(text, encoding="utf-8")


def sha256_of(files: Iterable[Path]) -> list[bytes]:
    """Each file's digest. Threads help with a model's shards, since hashing releases the GIL."""

    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as threads:
        return list(threads.map(digest, files))


def flush(path: Path) -> None:
    if os.name != "posix":  # Windows can't open a folder, or sync a read-only handle.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
