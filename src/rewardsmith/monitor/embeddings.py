"""Sentence embeddings from a BERT encoder, computed with NumPy.

Transformers would add five seconds to an audit, which promises to import no torch. And
inside another trainer's process, it would load the encoder under that trainer's sharding.
"""

import json
import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from safetensors.numpy import load_file
from tokenizers import Tokenizer

_MAX_TOKENS = 32
_BATCH_SIZE = 32
_HUB_TIMEOUT = 3.0


class SentenceEncoder:
    def __init__(self, model: str) -> None:
        """`model` is a folder or a Hub id."""
        self._config = json.loads(_file(model, "config.json").read_bytes())
        self._weights = load_file(_file(model, "model.safetensors"))
        self._tokenizer = Tokenizer.from_file(str(_file(model, "tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MAX_TOKENS)

    def __call__(self, sentences: Sequence[str]) -> np.ndarray:
        """A unit vector for each: the mean of its tokens' last hidden states."""
        ids = [self._tokenizer.encode(sentence).ids for sentence in sentences]
        vectors = np.empty((len(ids), self._config["hidden_size"]), np.float32)
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        # Sentences of one length need no padding and no mask.
        for _, group in groupby(order, key=lambda index: len(ids[index])):
            indices = list(group)
            for batch in np.array_split(indices, 1 + len(indices) // _BATCH_SIZE):
                vectors[batch] = self._forward(np.array([ids[index] for index in batch])).mean(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _forward(self, ids: np.ndarray) -> np.ndarray:
        word, position, segment = (
            self._weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        x = self._norm(word[ids] + position[: ids.shape[1]] + segment[0], "embeddings")
        for number in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            attended = self._attend(x, f"{layer}.attention.self")
            x = self._add(x, attended, f"{layer}.attention.output")
            x = self._add(
                x, _gelu(self._linear(x, f"{layer}.intermediate.dense")), f"{layer}.output"
            )
        return x

    def _attend(self, x: np.ndarray, name: str) -> np.ndarray:
        shape = (*x.shape[:2], self._config["num_attention_heads"], -1)
        query, key, value = (
            self._linear(x, f"{name}.{part}").reshape(shape).swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(-1, -2) / math.sqrt(query.shape[-1])
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights @ value / weights.sum(-1, keepdims=True)).swapaxes(1, 2).reshape(x.shape)

    def _add(self, x: np.ndarray, update: np.ndarray, name: str) -> np.ndarray:
        return self._norm(x + self._linear(update, f"{name}.dense"), name)

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        y = x.reshape(-1, x.shape[-1]) @ self._weights[f"{name}.weight"].T
        y += self._weights[f"{name}.bias"]
        return y.reshape(*x.shape[:-1], -1)

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = x - x.mean(-1, keepdims=True)
        x /= np.sqrt((x * x).mean(-1, keepdims=True) + self._config["layer_norm_eps"])
        scale, shift = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return x * scale + shift


def _gelu(x: np.ndarray) -> np.ndarray:
    """The usual tanh approximation, since NumPy has no erf."""
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))


def _file(model: str, name: str) -> Path:
    """A cached file is used without asking the Hub, which may be out of reach."""
    if Path(model).is_dir():
        return Path(model, name)
    if isinstance(cached := try_to_load_from_cache(model, name), str):
        return Path(cached)
    # With no network this fails at once, where a download would retry for half a minute.
    get_hf_file_metadata(hf_hub_url(model, name), timeout=_HUB_TIMEOUT)
    return Path(hf_hub_download(model, name))
