import inspect
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from rewardsmith.backend.kernels import attention
from rewardsmith.backend.kernels.attention import AttentionSettings
from rewardsmith.backend.models.packing import pack_trees
from rewardsmith.backend.text.encoder import Encoded

CPU = torch.device("cpu")
sequence_lists = st.lists(
    st.lists(st.integers(1, 3), min_size=1, max_size=12).map(Encoded), min_size=1, max_size=8
)


def flash_stand_in(calls, *, lower_right=True):
    """What torch documents of its CUDA kernel, under that kernel's own signature."""

    def run(query, key, value, query_starts, key_starts, max_q, max_k, **settings):
        inspect.signature(varlen_attn).bind(*[None] * 7, **settings)
        assert (query_starts.diff().max(), key_starts.diff().max()) == (max_q, max_k)
        calls.append(settings)
        outputs = []
        for own, seen in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
            q, k, v = query[slice(*own)], key[slice(*seen)], value[slice(*seen)]
            mask = torch.ones(len(q), len(k), dtype=bool).tril((len(k) - len(q)) * lower_right)
            if (left := settings["window_size"][0]) >= 0:
                mask = mask.triu(len(k) - len(q) - left)
            assert settings.get("enable_gqa") or q.shape[1] == k.shape[1]
            heads = (x.transpose(0, 1) for x in (q, k, v))
            outputs.append(scaled_dot_product_attention(*heads, mask, enable_gqa=True))
        return torch.cat(outputs, 1).transpose(0, 1)

    return run


def dense_attention(query, key, value, settings):
    key, value = (x.repeat_interleave(query.shape[1] // 2, 1) for x in (key, value))
    ages = torch.arange(query.shape[2])[:, None] - torch.arange(query.shape[2])
    weights = (query @ key.mT / 2).exp() * ((ages >= 0) & (ages < (settings.window or 1000)))
    sinks = 0 if settings.sinks is None else settings.sinks.exp()[:, None, None]
    return weights / (weights.sum(3, keepdim=True) + sinks) @ value


def assert_causal_along_each_path(sequences, group, window=None, has_sinks=False):
    (batch,) = pack_trees(sequences, 1000, CPU)
    tokens, _ = batch.inputs["input_ids"].numel(), torch.manual_seed(0)
    inputs = [torch.randn(1, heads, tokens, 4, requires_grad=True) for heads in (2 * group, 2, 2)]
    sinks = torch.randn(2 * group, requires_grad=True) if has_sinks else None
    settings = AttentionSettings(window=window, sinks=sinks)
    packed = batch.attention(None, *inputs, settings)
    ours = [packed[:, :, places] for places in batch.token_indices]
    alone = [dense_attention(*(x[:, :, p] for x in inputs), settings) for p in batch.token_indices]
    torch.testing.assert_close(ours, alone)
    leaves = inputs + [sinks] * has_sinks
    gradients = (torch.autograd.grad(torch.cat(o, 2).sin().sum(), leaves) for o in (ours, alone))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def use_flash(patch, kernel):
    patch.setattr(attention, "varlen_attn", kernel)
    patch.setattr(attention, "_FLASH_RUNS_ON", {("cpu", torch.float32)})
    patch.setattr(attention, "_flash_supports_trees", attention._flash_supports_trees.__wrapped__)


windows = st.none() | st.integers(1, 6)


@given(sequence_lists, st.integers(1, 10), st.integers(1, 3), windows, st.booleans(), st.booleans())
def test_blocks_give_causal_attention_along_each_path(sequences, block, group, window, sinks, long):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_BLOCK_QUERIES", {"cpu": block})
        patch.setattr(attention, "_LONGEST_KEPT", 0 if long else 100)
        assert_causal_along_each_path(sequences, group, window, sinks)


@given(sequence_lists, st.integers(1, 3), st.none() | st.just(12))
def test_so_do_tiles_when_no_window_cuts_a_sequence(sequences, group, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_LONGEST_KEPT", 0)
        patch.delattr(attention, "BlockAttention")
        assert_causal_along_each_path(sequences, group, window)


@given(sequence_lists, st.integers(1, 3), windows, st.booleans())
def test_so_does_the_variable_length_kernel(sequences, group, window, shares_keys):
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        use_flash(patch, flash_stand_in(calls))
        patch.setattr(attention, "_FLASH_SHARES_KEYS", shares_keys and attention._FLASH_SHARES_KEYS)
        assert_causal_along_each_path(sequences, group, window)
    assert len(calls) == 2  # The trial, then the row.


def test_tiles_take_the_mixed_dtypes_that_autocast_gives(monkeypatch):
    paths, dtypes = [[0, 1, 2, 3], [0, 1, 4]], (torch.float32, torch.float32, torch.bfloat16)
    inputs = [torch.randn(1, 2, 5, 8, dtype=dtype, requires_grad=True) for dtype in dtypes]
    results = []
    for longest in (0, 100):
        monkeypatch.setattr(attention, "_LONGEST_KEPT", longest)
        with torch.autocast("cpu", torch.bfloat16):
            output = attention.TreeAttention(paths)(None, *inputs, AttentionSettings(scale=0.2))
        results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
    torch.testing.assert_close(*results, atol=0.03, rtol=0.03)


@pytest.mark.parametrize("window", [None, 1500])
def test_a_long_row_keeps_little_but_its_inputs_for_the_backward_pass(window):
    (batch,) = pack_trees([Encoded([1] * 2000)], 2000, CPU)
    inputs, kept = [torch.randn(1, 1, 2000, 4, requires_grad=True) for _ in range(3)], set()

    def note(tensor):
        kept.add((tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()))

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        batch.attention(None, *inputs, AttentionSettings(window=window))
    assert sum(size for _, size in kept) < 1.5 * sum(x.nbytes for x in inputs)


@pytest.mark.parametrize("kernel", [flash_stand_in([], lower_right=False), varlen_attn])
def test_a_kernel_that_is_wrong_or_cannot_run_here_is_not_used(monkeypatch, kernel):
    use_flash(monkeypatch, kernel)
    assert_causal_along_each_path([Encoded([1, 2, 3]), Encoded([1, 2, 1, 1])], group=2)
