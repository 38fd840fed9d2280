"""Ways to take one speed-up out of rewardsmith, for ablate.py."""

from pkgutil import resolve_name
from typing import Any


def _whole_lengths(sequences: list[Any]) -> dict[int, int]:
    return dict(enumerate(map(len, sequences)))


# What each replaces, in modules of the backend.
ABLATIONS: dict[str, dict[str, Any]] = {
    "prefix sharing": {
        "models.packing.tree_costs": _whole_lengths,
        "models.backbone.tree_costs": _whole_lengths,
    },
    "packing": {"models.backbone.Backbone.with_packing": lambda backbone: backbone},
    "the sampler's frozen blocks": {
        "workers.runner.ModelRunner.has_cacheable_trunk": lambda runner: False
    },
    "fused blocks": {"models.backbone.fuse_blocks": lambda model: None},
    "choice of matrix kernel": {"compute.settings.fastest_kernel": lambda: "torch"},
    "prepacked weights": {"models.generation._copy_fits": lambda backbone: False},
    "gradients in place": {"models.backbone.accumulate_in_place": lambda model: None},
    "allocator settings": {"compute.settings.reuse_freed_memory": lambda **_: None},
}


def take_out(ablation: str) -> None:
    for path, replacement in ABLATIONS[ablation].items():
        module, _, name = f"rewardsmith.backend.{path}".rpartition(".")
        owner = resolve_name(module)
        assert hasattr(owner, name), path
        setattr(owner, name, replacement)
