"""Times a step of decoding on a CPU, and one layer's attention over a long sequence."""

import statistics
import timeit
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from rewardsmith.backend.compute.settings import Compute
from rewardsmith.backend.kernels.attention import AttentionSettings, BlockAttention, TreeAttention
from rewardsmith.backend.kernels.cpu.prepacking import prepacked
from rewardsmith.backend.models.decoding import Span, TreeDecoder
from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.models.memory import kv_bytes
from rewardsmith.core.options import ComputeOptions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES = [(1, 1450), (4, 330), (16, 100)]
"""Rows, and the tokens that each has in the cache."""
LONG_TOKENS = 2040


def milliseconds(work: Callable[[], object], repeats: int = 9) -> float:
    return 1000 * statistics.median(timeit.repeat(work, number=1, repeat=repeats))


@torch.inference_mode()
def time_decoding(model: LanguageModel, rows: int, cached: int) -> None:
    backbone, spans = model.backbone, [Span(row, cached) for row in range(rows)]
    decoder = TreeDecoder(backbone, rows, cached + 1, keep_trunk_states=False)
    decoder.prefill([Span(row, 0, 2) for row in range(rows)], [[5, 6]] * rows)

    def step() -> None:
        model.distribution(decoder.step(decoder.select(spans, steps=1)), temperature=1)

    packing = prepacked(backbone.model, backbone.compute.cpu_kernel, rows, fuse=True)
    for name, context in {"as stored": nullcontext(), "prepacked": packing}.items():
        with context:
            print(f"{rows} x {cached} tokens, weights {name}: {milliseconds(step):.0f} ms")
    weights = sum(weight.nbytes for weight in backbone.model.parameters())
    memory = torch.ones((weights + rows * cached * kv_bytes(backbone)) // 4)
    print(f"Only reading the weights and the cache: {milliseconds(memory.sum):.0f} ms")


def time_attention(config: Any) -> None:
    paths, settings = [range(LONG_TOKENS)], AttentionSettings()
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    inputs = [
        torch.randn(1, LONG_TOKENS, count, config.head_dim).transpose(1, 2).requires_grad_()
        for count in (heads, key_heads, key_heads)
    ]
    blocks = BlockAttention(paths, torch.device("cpu"), heads // key_heads, window=None)
    tree = TreeAttention(paths)
    passes = {
        "masked blocks": lambda: blocks(*inputs, settings).sum().backward(),
        "the causal kernel": lambda: tree(None, *inputs, settings).sum().backward(),
    }
    for name, work in passes.items():
        print(f"Attention, forward and backward, with {name}: {milliseconds(work, 3):.0f} ms")


if __name__ == "__main__":
    loaded = LanguageModel.load(MODEL, Compute.choose(ComputeOptions(device="cpu")), chat=True)
    for batch in BATCHES:
        time_decoding(loaded, *batch)
    time_attention(loaded.backbone.text_config)
