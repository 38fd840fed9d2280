"""Removes the credentials in URLs from a run's files, where an earlier release wrote them."""

import hashlib
import html
import io
import json
import logging
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import markupsafe

from rewardsmith.core.options import one_or_many
from rewardsmith.core.storage import files_matching, flush, remove, staged
from rewardsmith.errors import import_extra
from rewardsmith.runs.migrations import public_names, stored_config
from rewardsmith.runs.names import LOG_FILES

log = logging.getLogger(__name__)
Scrub = Callable[[bytes], bytes]
_SCRUBBED = ".scrubbed"


def scrub_run(run: Path, own_files: Callable[[], Iterable[Path]]) -> None:
    """Rewrite every file of the run that holds a credential from its `config.toml`.

    A checkpoint records its checksums and the sizes of the logs, so the files must change together.
    They are all staged first. If a crash interrupts their moves, the next call finishes them.
    """
    ready, stored = run / _SCRUBBED, stored_config(run)
    if not ready.exists() and stored.get("format_version") == 1 and public_names(stored):
        with staged(ready) as draft:
            draft.mkdir()
            for path, content in _scrubbed_files(run, own_files(), _scrubber(stored)):
                target = draft / path.relative_to(run)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
                shutil.copymode(path, target)
    for path in files_matching(ready, ["**"]):
        flush(path.replace(run / path.relative_to(ready)).parent)
    remove(ready)


def _scrubber(stored: dict[str, Any]) -> Scrub:
    """Replaces each URL, however text, JSON, TOML or HTML spells it."""
    public = public_names(stored)
    as_json = [partial(json.dumps, ensure_ascii=each) for each in (True, False)]

    def spellings(url: str) -> list[str]:
        quoted = (dumps(url)[1:-1] for dumps in as_json)
        return [url, html.escape(url), str(markupsafe.escape(url)), *quoted]

    changes: dict[str, str] = {}
    for url, name in public.items():
        changes.update(zip(spellings(url), spellings(name), strict=True))
    # Two accounts on one server get the same name, and a table of scores must keep both.
    rewards, seen = one_or_many(stored["options"].get("reward", [])), Counter[str]()
    for url in dict.fromkeys(rewards):
        seen[name := public.get(url, url)] += 1
        if seen[name] > 1:
            numbered = json.dumps(f"{name} ({seen[name]})")
            changes |= {f"{dumps(url)}:": f"{numbered}:" for dumps in as_json}
    pattern = re.compile("|".join(map(re.escape, sorted(changes, key=len, reverse=True))).encode())
    return partial(pattern.sub, lambda found: changes[found[0].decode()].encode())


def _scrubbed_files(run: Path, files: Iterable[Path], scrub: Scrub) -> Iterator[tuple[Path, bytes]]:
    for path in sorted(files):
        if path.suffix == ".safetensors" or not path.is_file() or path.is_symlink():
            continue
        content = scrub(before := path.read_bytes())
        if path.name == "state.json":
            yield from _scrubbed_checkpoint(run, path, scrub)
        elif content == before:
            continue
        elif path.suffix == ".wandb":  # Its records have checksums, and wandb can't rewrite them.
            log.warning("%s holds a URL's credentials. Change them, or delete it.", path)
        elif path.name.startswith("events.out.tfevents"):
            yield path, _scrubbed_events(path, scrub)
        else:
            yield path, content


def _scrubbed_checkpoint(run: Path, path: Path, scrub: Scrub) -> Iterator[tuple[Path, bytes]]:
    """A damaged checkpoint's checksums still don't match afterwards."""
    content, listing = scrub(before := path.read_bytes()), path.with_name("SHA256SUMS")
    with suppress(ValueError, LookupError):
        stored = json.loads(content)
        sizes = stored["state"]["log_sizes"]
        for name in filter(lambda name: (run / name).is_file(), sizes.keys() & LOG_FILES):
            sizes[name] = len(scrub((run / name).read_bytes()[: sizes[name]]))
        content = json.dumps(stored, indent=2).encode()
    yield path, content
    if listing.is_file():
        old, new = (hashlib.sha256(each).hexdigest().encode() for each in (before, content))
        yield listing, listing.read_bytes().replace(old, new)


def _scrubbed_events(path: Path, scrub: Scrub) -> bytes:
    """TensorBoard's tags held the rewards' names."""
    loader = import_extra("tensorboard.backend.event_processing.event_file_loader", "tensorboard")
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer = RecordWriter(buffer := io.BytesIO())
    for event in loader.LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            value.tag = scrub(value.tag.encode()).decode()
        writer.write(event.SerializeToString())
    return buffer.getvalue()
