"""Copies the modules that an exported reward.py runs into a package that needs no rewardsmith."""

import re
from pathlib import Path

ENTRY_MODULE = "serve.export.standalone"
MODULES = (
    *("errors", "core.types", "core.formatting", "core.endpoint", "core.timeouts"),
    "core.storage",
    *("backend.compute.devices", "backend.kernels.mixins"),
    *("backend.models.classes", "backend.models.precision"),
    *("backend.text.encoder", "backend.text.markup", "backend.text.refusal"),
    *("backend.text.revisions", "backend.text.settings", "backend.text.inlining"),
    *("backend.text.template", "backend.text.thinking", "backend.text.tokenizer"),
    *("data.records", "data.tools", "data.turns"),
    *("scorers.base", "scorers.encoding", "scorers.http_client", "scorers.remote"),
    *("serve.batcher", "serve.parsing", "serve.trainers"),
    *("serve.export.stock", ENTRY_MODULE),
)
"""They may import only each other, the standard library, torch, transformers and what those two
require. tests/export/test_handover.py checks that."""

_ROOT = Path(__file__).parents[2]
_OWN_IMPORT = re.compile(r"^( *from )rewardsmith\.(?=[\w.]+ import )", re.MULTILINE)


def bundle(folder: Path) -> None:
    """Imports are made relative, so that the copy can be loaded under any name."""
    for module in MODULES:
        path = Path(*module.split(".")).with_suffix(".py")
        source = (_ROOT / path).read_text(encoding="utf-8")
        copy = _OWN_IMPORT.sub(r"\1" + "." * len(path.parts), source)
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(copy, encoding="utf-8")
