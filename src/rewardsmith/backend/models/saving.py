"""Writing a model as a stock Transformers folder, or as a PEFT adapter."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from rewardsmith.backend.models.classes import head_code
from rewardsmith.backend.text.revisions import split_revision
from rewardsmith.backend.text.tokenizer import no_progress_bars
from rewardsmith.errors import InputError, import_extra

log = logging.getLogger(__name__)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SAMPLED_PER_MATRIX = 1024
_MIN_KEPT = 0.9


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a model was loaded from, which decides how it is saved."""

    location: str
    """An absolute path, or a Hub id."""
    revision: str | None
    dtype: torch.dtype
    sample: Mapping[str, Tensor]
    """Evenly spaced values of each weight matrix, before training."""

    @classmethod
    def of(cls, name: str, config: Any, model: Any) -> Self:
        location, revision = split_revision(name)
        declared = config.dtype or config.get_text_config().dtype
        return cls(
            location=str(Path(location).resolve()) if Path(location).is_dir() else location,
            revision=revision or None,
            dtype=declared if declared in DTYPES.values() else torch.float32,
            sample={
                key: _spaced(weight)
                for key, weight in model.named_parameters()
                if weight.ndim > 1 and weight.is_floating_point() and not weight.is_meta
            },
        )

    def named_dtype(self, choice: str) -> torch.dtype | None:
        """None for `auto`."""
        return self.dtype if choice == "source" else DTYPES.get(choice)

    def dtype_for(self, weights: Mapping[str, Tensor], choice: str) -> torch.dtype:
        """A change below half of a dtype's spacing rounds back to the starting weight."""
        dtype = self.named_dtype(choice) or self.dtype
        if dtype == torch.float32 or (kept := self._share_kept(weights, dtype)) >= _MIN_KEPT:
            return dtype
        name = str(dtype).removeprefix("torch.")
        loss = f"Rounding to {name} undoes {1 - kept:.0%} of what training changed"
        if choice != "auto":
            log.warning("%s. --save-dtype fp32 would keep it.", loss)
            return dtype
        log.info("%s, so the model is saved in fp32. See --save-dtype.", loss)
        return torch.float32

    def _share_kept(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> float:
        """The projection of the rounded change onto the true one."""
        kept = total = 0.0
        for key in self.sample.keys() & weights.keys():
            start, tuned = self.sample[key], _spaced(weights[key])
            kept += float((tuned.to(dtype).float() - start) @ (tuned - start))
            total += float((tuned - start).square().sum())
        return kept / total if total else 1.0


def _spaced(weight: Tensor) -> Tensor:
    # An odd stride visits every column of a matrix whose width is a power of two.
    stride = weight.numel() // _SAMPLED_PER_MATRIX | 1
    return weight.detach().flatten()[::stride].to("cpu", torch.float32, copy=True)


@torch.no_grad()
def save_stock(
    model: Any,
    tokenizer: Any,
    folder: Path,
    *,
    merge_adapters: bool = True,
    dtype_for: Callable[[Mapping[str, Tensor]], torch.dtype] = lambda weights: torch.float32,
) -> None:
    """Write a whole model, with the adapters merged. The model in memory is left untouched."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = None
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        stock = type(model)(config)
    weights = {
        name: _merged_weight(model, stock, name, merge_adapters).to("cpu", torch.float32)
        for name in stock.state_dict()
    }
    dtype = dtype_for(weights)
    # Some families keep a router or a gate in fp32, whatever the dtype of the rest.
    in_fp32 = getattr(stock, "_keep_in_fp32_modules_strict", None) or ()
    for name, weight in weights.items():
        if not any(part in name for part in in_fp32):
            weights[name] = weight.to(dtype)
    stock.load_state_dict(weights, assign=True)
    stock.tie_weights()
    with _writing(folder), no_progress_bars():
        stock.save_pretrained(folder)
    for name, code in head_code(model).items():
        (folder / name).write_text(code, encoding="utf-8")
    if model.can_generate():
        # save_pretrained refuses settings that load well, such as a temperature without do_sample.
        model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def adapter_weight_names(model: Any) -> list[str]:
    return [name for name, _ in model.named_parameters() if ".lora_" in name]


@torch.no_grad()
def write_adapter(
    model: Any, weights: Mapping[str, Tensor], folder: Path, origin: Origin, dtype: torch.dtype
) -> None:
    """`weights` has the values of `adapter_weight_names`, so `model` may be sharded or meta."""
    config = replace(
        model.peft_config["default"],
        base_model_name_or_path=origin.location,
        revision=origin.revision,
        task_type="CAUSAL_LM",
        inference_mode=True,
    )
    # PEFT holds these as a set, whose order would differ between runs.
    config.target_modules = list(dict.fromkeys(name.partition(".lora_")[0] for name in weights))
    config.save_pretrained(folder)
    on_cpu = {
        f"base_model.model.{name.replace('.default.', '.')}": weight.to("cpu", dtype).contiguous()
        for name, weight in weights.items()
    }
    with _writing(folder):
        save_file(on_cpu, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def follow_umask(file: Path) -> None:
    """Give a file its folder's permissions. safetensors lets only the owner read what it writes."""
    with suppress(OSError):  # Some mounted file systems have no permissions.
        file.chmod(file.parent.stat().st_mode & 0o666)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise InputError(f"Can't write {folder}: {error}. Free some space.") from error
    for file in folder.glob("*.safetensors"):
        follow_umask(file)


def _merged_weight(model: Any, stock: Any, name: str, merge_adapters: bool) -> Tensor:
    path, _, kind = name.rpartition(".")
    layer = model.get_submodule(path)
    base = getattr(layer, "base_layer", layer)
    weight = getattr(base, kind)
    if kind != "weight":
        return weight
    if quantisation := getattr(weight, "quant_state", None):
        weight = import_extra("bitsandbytes.functional", "qlora").dequantize_4bit(
            weight.data, quantisation
        )
    if base is not layer and merge_adapters:
        weight = weight.float() + layer.get_delta_weight("default")
    # Quantising turns GPT-2's transposed layers into ordinary ones.
    transposed = isinstance(stock.get_submodule(path), Conv1D) and not isinstance(base, Conv1D)
    return weight.t().contiguous() if transposed else weight
