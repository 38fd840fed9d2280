"""Checkpoints that are written atomically, and verified by checksum before they are loaded."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rewardsmith.backend.distributed.controller import Controller, PerRank
from rewardsmith.core.results import Stored
from rewardsmith.core.storage import draft_of, prune, remove, sha256_of, staged
from rewardsmith.errors import InputError
from rewardsmith.runs import migrations
from rewardsmith.runs.names import CHECKPOINT, CHECKPOINT_FILES

log = logging.getLogger(__name__)
_STATE, _CHECKSUMS = "state.json", "SHA256SUMS"


class _State(Stored):
    format_version: int = 3
    step: int
    state: dict[str, Any]

    upgrade = staticmethod(migrations.checkpoint_state)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    state: dict[str, Any]


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    keep: int
    controller: Controller

    def save(self, step: int, write: Callable[[Path], dict[str, Any]]) -> None:
        """`write` saves the tensors and returns the state. Old checkpoints are removed last."""
        target = self.folder / f"step-{step:08d}"
        try:
            with staged(target) as draft:
                draft.mkdir()
                _State(step=step, state=write(draft)).write(draft / _STATE)
                digests = _digests(draft, [draft / _STATE])
                for name in sorted(path.name for path in draft.iterdir() if path.is_dir()):
                    controller = self.controller.for_role(name)
                    ranks = PerRank(range(controller.group.size))
                    for own in controller.call(_digests_of_rank, draft / name, ranks):
                        digests |= own
                (draft / _CHECKSUMS).write_text(_listing(digests))
        except OSError as error:
            raise InputError(
                f"Can't write {target}: {error}. Earlier checkpoints are intact. Free some space.",
                advice="resume",
            ) from error
        self.remove_all(except_newest=self.keep)

    def remove_all(self, except_newest: int = 0) -> None:
        for checkpoint in self._saved()[: -except_newest or None]:
            for file in _own_files(checkpoint):
                file.unlink()
                prune(file.parent, up_to=self.folder.parent)

    def remove_drafts(self) -> None:
        for draft in self.folder.glob(f".d*-{CHECKPOINT}"):
            remove(draft)

    def newest(self) -> Checkpoint | None:
        """The newest that is intact. Damaged ones after it are renamed."""
        self.remove_drafts()
        if not (saved := self._saved()):
            return None
        intact = next((folder for folder in reversed(saved) if _is_intact(folder)), None)
        if intact is None:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a copy.",
                advice="restart",
            )
        for damaged in saved[saved.index(intact) + 1 :]:
            log.warning("%s is damaged, so %s is used instead.", damaged, intact.name)
            renamed = damaged.with_name(f"damaged-{damaged.name}")
            remove(renamed)
            damaged.replace(renamed)
        stored = _State.read(intact / _STATE)
        tensors = migrations.checkpoint_tensors(intact, draft_of(intact))
        return Checkpoint(tensors, stored.step, stored.state)

    def _saved(self) -> list[Path]:
        return sorted(filter(_own_files, self.folder.glob(CHECKPOINT)))


def _own_files(checkpoint: Path) -> list[Path]:
    return [file for pattern in CHECKPOINT_FILES for file in checkpoint.glob(pattern)]


def _digests_of_rank(folder: Path, rank: int) -> dict[str, str]:
    """Each rank hashes the files that it wrote, which another machine may not see yet."""
    return _digests(folder.parent, list(folder.glob(f"shard-{rank + 1:05d}-*")))


def _digests(checkpoint: Path, files: Sequence[Path]) -> dict[str, str]:
    names = (path.relative_to(checkpoint).as_posix() for path in files)
    return dict(zip(names, map(bytes.hex, sha256_of(files)), strict=True))


def _listing(digests: Mapping[str, str]) -> str:
    return "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))


def _is_intact(checkpoint: Path) -> bool:
    files = [file for file in _own_files(checkpoint) if file.name != _CHECKSUMS]
    listing = checkpoint / _CHECKSUMS
    return (
        listing.is_file() and listing.read_bytes() == _listing(_digests(checkpoint, files)).encode()
    )
