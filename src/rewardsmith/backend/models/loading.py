"""Loading a pretrained model's weights, with an embedding for each of its tokenizer's tokens."""

import copy
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from rewardsmith.backend.compute.settings import Compute
from rewardsmith.backend.models.adapters import Adapter, untie
from rewardsmith.backend.models.classes import language_model_class
from rewardsmith.backend.models.precision import (
    building_in,
    cast_frozen_experts_to_bf16,
    holds_experts,
    move_to,
    narrow_frozen_weights,
)
from rewardsmith.backend.models.quantised import (
    DEQUANTISED_ON_LOADING,
    four_bit_settings,
    prepare_four_bit_layers,
    stored_format,
    stored_settings,
)
from rewardsmith.backend.options import TuningOptions
from rewardsmith.backend.text.tokenizer import (
    base_of,
    file_of,
    from_pretrained,
    load_config,
    loading,
    no_progress_bars,
)
from rewardsmith.errors import InputError

log = logging.getLogger(__name__)
ClassOf = Callable[[Any], Any]
"""Maps a configuration to the class that loads it. See `classes.py`."""
Loaded = tuple[Any, set[str]]
"""A model, and the names of the weights that its files didn't supply."""
_16_BITS = {"BF16": torch.bfloat16, "F16": torch.float16}


def load_pretrained(
    class_of: ClassOf,
    name: str,
    tokenizer: Any,
    compute: Compute,
    tuning: TuningOptions | None = None,
    labels: int | None = None,
) -> Loaded:
    """A frozen model. It may still have 16-bit matrices, which `Backbone.place` casts."""
    if tuning and tuning.qlora and compute.sharded:
        raise InputError("4-bit weights can't be sharded. Use --lora, or --backend ddp.")
    config, base = load_config(name, compute.trust_remote_code), base_of(name)
    clear_out_of_range_pad_id(config)
    loader = _Loader(compute, tuning)
    widens_later = compute.device.type == "cuda" or (compute.sharded and compute.bf16)
    if widens_later and not (stored_format(config) or (tuning and tuning.qlora)):
        loader = replace(loader, dtype=compute.group.run_on_main(lambda: _stored_dtype(base)))
    with loading(name), no_progress_bars():
        if base != name:
            model, missing = loader.adapted(class_of, Adapter.read(name), base, config, labels)
        else:
            if labels:
                config.num_labels = labels
            model, missing = loader.checkpoint(class_of(config), name, config)
        embed_added_tokens(model, tokenizer)
    missing = compute.group.run_on_main(lambda: missing)
    if model.base_model is model and hasattr(model, "model"):
        model.base_model_prefix = "model"  # Llama 4's prefix names a module that it doesn't have.
    model.eval().requires_grad_(False)
    if loader.bf16_experts:
        cast_frozen_experts_to_bf16(model)
    prepare_four_bit_layers(model, compute)
    _fuse_gelu(model)
    return model, missing


@dataclass(frozen=True)
class _Loader:
    compute: Compute
    tuning: TuningOptions | None
    dtype: torch.dtype = torch.float32
    """Of the matrices. In 16 bits, they are cast one at a time as they reach their device."""

    @property
    def bf16_experts(self) -> bool:
        """Whether to load MoE experts in bf16, since bitsandbytes can't quantise them."""
        if self.tuning is None:
            return self.compute.bf16
        return self.tuning.qlora or (self.tuning.lora and self.compute.bf16)

    @property
    def loads_on_meta(self) -> bool:
        """With sharding only rank 0 reads the weights, and it sends the others their shards."""
        return self.compute.sharded and not self.compute.group.is_main

    def checkpoint(self, model_class: Any, name: str, config: Any) -> Loaded:
        stored, tuning = stored_format(config), self.tuning
        if not stored:
            settings = self._qlora_settings(model_class, config)
            return self._read(model_class, name, config, **settings)
        if self.loads_on_meta:
            del config.quantization_config
            return self._read(model_class, name, config)
        stays_quantised = not self.compute.sharded and (
            tuning is None or (tuning.adapters and stored == "4-bit")
        )
        settings = stored_settings(config, self.compute, must_dequantise=not stays_quantised)
        model, missing = self._read(model_class, name, config, **settings)
        if stored in ("4-bit", "8-bit", *DEQUANTISED_ON_LOADING):
            self._upcast(model)
        if not stays_quantised and stored not in DEQUANTISED_ON_LOADING:
            model.dequantize(torch.float32)
        if tuning and tuning.qlora and stored != "4-bit":
            return self._reload(model_class, model, model.config, missing)
        return model, missing

    def adapted(
        self, class_of: ClassOf, adapter: Adapter, base: str, config: Any, labels: int | None
    ) -> Loaded:
        """Merge the adapter into the class that it was trained on, so that layer names match."""
        if config.num_labels != adapter.labels:
            config.num_labels = adapter.labels
        classes = [class_of(config), language_model_class(config), transformers.AutoModel]
        classes += [getattr(transformers, name, None) for name in config.architectures or ()]
        meta_models = {m: k for k in classes if k and (m := meta_model(k, config, self.compute))}
        model_class = meta_models[adapter.trained_on(meta_models)] if meta_models else classes[0]
        # Merging in bf16 rounds the result, which is harmless if it would be cast to bf16 anyway.
        stays_frozen = self.tuning is None or self.tuning.lora
        in_bf16 = self.dtype == torch.bfloat16 and self.compute.bf16 and stays_frozen
        loader = self if in_bf16 else replace(self, dtype=torch.float32)
        # Merging needs unquantised weights, as full tuning does.
        unquantised = replace(loader, tuning=TuningOptions())
        model, missing = unquantised.checkpoint(model_class, base, config)
        if in_bf16:
            narrow_frozen_weights(model.requires_grad_(False))
            move_to(model, model.device, bf16=True)  # The other weights become fp32.
        if rows := adapter.embedding_rows(model):
            resize_embeddings(model, rows)

        def merge() -> bool:
            with loading(adapter.name):
                adapter.merge_into(model)
            return getattr(model.config, "tie_word_embeddings", False)

        if not (self.compute.group.run_on_main(merge) if self.compute.sharded else merge()):
            untie(model)
        merged = copy.deepcopy(model.config)
        if labels:
            merged.num_labels = labels
        return loader._reload(class_of(merged), model, merged, missing - adapter.shapes.keys())

    def _reload(self, model_class: Any, model: Any, config: Any, missing: set[str]) -> Loaded:
        """Load a model's in-memory weights into `model_class`, as if they were a checkpoint."""
        weights = {key: w for key, w in model.state_dict().items() if key not in missing}
        empty = meta_model(model_class, config, self.compute)
        settings = {"state_dict": weights, **self._qlora_settings(model_class, config)}
        reloaded, missing = self._read(type(empty), None, empty.config, **settings)
        if reloaded.can_generate() and model.can_generate():
            reloaded.generation_config = model.generation_config
        return reloaded, missing

    def _read(self, model_class: Any, name: str | None, config: Any, **settings: Any) -> Loaded:
        settings |= {
            "config": config,
            "dtype": torch.float32,
            "use_safetensors": True,
            "use_kernels": False,  # Transformers would download their code from the Hub.
            "trust_remote_code": self.compute.trust_remote_code,
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,
            **({"device_map": "meta"} if self.loads_on_meta else {}),
        }
        # Weights from memory keep their dtype. They are known by shape, since names may change.
        given = settings.get("state_dict", {}).values()
        in_fp32 = {weight.shape for weight in given if weight.dtype == torch.float32}

        def dtype_of(layer: nn.Module, weight: Tensor) -> torch.dtype:
            if self.bf16_experts and holds_experts(layer, weight):
                return torch.bfloat16
            return self.dtype if weight.ndim > 1 and weight.shape not in in_fp32 else torch.float32

        with building_in(dtype_of), _converting(config.name_or_path):
            model, report = (
                from_pretrained(model_class, name, **settings)
                if name
                else model_class.from_pretrained(None, **settings)
            )
        return model, {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}

    def _qlora_settings(self, model_class: Any, config: Any) -> dict[str, Any]:
        empty = self.tuning and self.tuning.qlora and meta_model(model_class, config, self.compute)
        return four_bit_settings(empty, self.compute) if empty else {}

    def _upcast(self, model: Any) -> None:
        """Cast to fp32, since a quantised checkpoint loads in its original dtype."""
        for layer in model.modules():
            for weight in layer.parameters(recurse=False):
                stays_bf16 = self.bf16_experts and holds_experts(layer, weight)
                if state := getattr(weight, "quant_state", None):
                    state.dtype = torch.float32
                elif weight.is_floating_point() and not stays_bf16:
                    weight.data = weight.data.float()


def meta_model(model_class: Any, config: Any, compute: Compute) -> Any:
    """A model with no weights, or None if this class doesn't take the configuration."""
    config = copy.deepcopy(config)
    try:
        with torch.device("meta"):
            if hasattr(model_class, "from_config"):
                return model_class.from_config(config, trust_remote_code=compute.trust_remote_code)
            return model_class(config)
    except ValueError:
        return None


def _stored_dtype(name: str) -> torch.dtype:
    """The 16-bit dtype of all its matrices, or else fp32. A configuration's may be out of date."""
    found = set()
    with loading(name):
        index = file_of(name, "model.safetensors.index.json")
        files = json.loads(index.read_bytes())["weight_map"].values() if index else ()
        for file in set(files) or ["model.safetensors"]:
            if not (path := file_of(name, file)):
                return torch.float32  # The loader will say what is missing.
            with safe_open(path, "pt") as stored:
                tensors = map(stored.get_slice, stored.keys())
                found |= {each.get_dtype() for each in tensors if len(each.get_shape()) > 1}
    # Old checkpoints also hold masks and positions, which are integers.
    floats = {_16_BITS.get(each, torch.float32) for each in found if each.startswith(("F", "BF"))}
    return floats.pop() if len(floats) == 1 else torch.float32


@contextmanager
def _converting(name: str) -> Iterator[None]:
    """Transformers replaces any error in fusing or quantising a weight with one that says less."""
    try:
        yield
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):
            raise
        raise InputError(
            f"Transformers failed to convert the weights of '{name}' while loading them. Either "
            "memory ran out, or its files don't match its config.json. Free some memory, or try "
            "a smaller model."
        ) from error


def _fuse_gelu(model: Any) -> None:
    """GPT-2's activation takes eight operations where torch's takes one."""
    for name, layer in list(model.named_modules()):
        if type(layer) is NewGELUActivation:
            model.set_submodule(name, nn.GELU("tanh"))


def clear_out_of_range_pad_id(config: Any) -> None:
    """torch can't build an embedding whose padding row is past its end."""
    text = config.get_text_config()
    pad_id, rows = getattr(text, "pad_token_id", None), getattr(text, "vocab_size", None)
    if pad_id is not None and rows is not None and pad_id >= rows:
        text.pad_token_id = None


def embed_added_tokens(model: Any, tokenizer: Any) -> None:
    """Add embeddings for tokens that can occur in an input, which unused special tokens can't."""
    rows, template = model.get_input_embeddings().num_embeddings, str(tokenizer.chat_template)
    markers = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.cls_token, tokenizer.sep_token)
    missing = {
        index: token.content
        for index, token in tokenizer.added_tokens_decoder.items()
        if index >= rows
        and (not token.special or token.content in template or token.content in markers)
    }
    if missing:
        log.warning(
            "The model has no embedding for %d of its tokenizer's tokens, such as %s. "
            "Each gets the mean of the others.",
            len(missing),
            missing[min(missing)],
        )
        resize_embeddings(model, max(missing) + 1)


@torch.no_grad()
def resize_embeddings(model: Any, rows: int) -> None:
    """New rows are the mean of the old, not random, so that every load gives the same model."""
    sizes = {name: len(weight) for name, weight in model.named_parameters() if weight.ndim}
    model.resize_token_embeddings(rows, mean_resizing=False)
    for name, weight in model.named_parameters():
        if weight.ndim and len(weight) > (size := sizes.get(name, len(weight))):
            weight[size:] = weight[:size].mean(0)
