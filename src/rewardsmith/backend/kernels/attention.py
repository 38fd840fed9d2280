"""Attention over prefix trees, plugged into stock Transformers models."""

import functools
import inspect
import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

log = logging.getLogger(__name__)
IMPLEMENTATION = "rewardsmith"
# Larger blocks waste work on masked pairs, and smaller ones add call overhead.
_BLOCK_QUERIES = {"cpu": 192}
_BLOCK_QUERIES_ELSEWHERE = 2048
# The blocks' masks and keys are quadratic in a sequence's length, so beyond this none is kept.
# A CPU then uses tiles where it can, which need no masks.
_LONGEST_KEPT = 1280
_FLASH_RUNS_ON = {("cuda", torch.bfloat16)}
_FLASH_SHARES_KEYS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # Not in torch 2.11.


class AttentionSettings(NamedTuple):
    """What a layer asks of attention."""

    scale: float | None = None
    window: int | None = None
    """A token sees this many tokens, itself included."""
    sinks: Tensor | None = None
    """[heads]: a logit that takes part in the softmax, and has no value."""


Attention = Callable[[nn.Module, Tensor, Tensor, Tensor, AttentionSettings], Tensor]
"""Takes a layer and its queries, keys and values. Every tensor is [rows, heads, tokens, width]."""
Paths = Sequence[Sequence[int]]
"""A row's sequences in sorted order, each as the indices of its tokens in the row."""


def upload(lists: Sequence[Sequence[int]], device: torch.device) -> Sequence[Tensor]:
    """A tensor for each list, in one copy, since each copy makes the host wait for the device."""
    flat = torch.tensor([*chain.from_iterable(lists)], device=device)
    return flat.split(list(map(len, lists)))


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: AttentionSettings
) -> Tensor:
    """Heads that share keys are stacked: `query` is [rows, key heads, tokens x group, width]."""
    if settings.sinks is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=settings.scale)
    logits = query @ key.mT * (settings.scale or query.shape[3] ** -0.5) + mask
    sinks = settings.sinks.view(key.shape[1], -1)
    sinks = sinks.repeat(len(query), 1, query.shape[2] // sinks.shape[1])
    weights = torch.cat([logits, sinks[..., None]], 3).softmax(3)
    return weights[..., :-1].to(value.dtype) @ value


def _added_tokens(paths: Paths) -> list[tuple[Sequence[int], int]]:
    """Each path that adds tokens to the tree, and how many. They are its last."""
    ends = [-1, *(path[-1] for path in paths)]
    return [
        (path, path[-1] - end) for path, end in zip(paths, ends, strict=False) if path[-1] > end
    ]


class BlockAttention:
    """Masked attention, which runs anywhere. Each block of queries gets only the keys it sees."""

    def __init__(self, paths: Paths, device: torch.device, group: int, window: int | None) -> None:
        """`group` heads share each key. They are treated as several queries of one head."""
        self._device, self._group, self._window = device, group, window
        self._indices = torch.arange(paths[-1][-1] + 1)
        # A token's descendants directly follow it, so the last one's index identifies them all.
        self._last_descendant = torch.empty_like(self._indices)
        self._positions = torch.empty_like(self._indices)
        for path in paths:
            tokens = torch.tensor(path)
            self._last_descendant[tokens] = path[-1]
            self._positions[tokens] = self._indices[: len(path)]
        facts = self._indices, self._last_descendant, self._positions
        self._on_device = torch.stack(facts).to(device).unbind()
        self._uploaded: dict[int, Tensor] = {}
        limit = _BLOCK_QUERIES.get(device.type, _BLOCK_QUERIES_ELSEWHERE)
        self._blocks = self._indices.split(math.ceil(limit / group))
        self._is_long = min(max(map(len, paths)), window or math.inf) > _LONGEST_KEPT

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
    ) -> Tensor:
        group = self._group
        stacked = query.unflatten(1, (-1, group)).transpose(2, 3).flatten(2, 3)
        queries = stacked.split([len(block) * group for block in self._blocks], 2)
        # With sinks, the attention weights would be kept too.
        if self._is_long or settings.sinks is not None:
            # The largest go first, so that the later ones fit in the memory that those freed.
            outputs = [
                checkpoint(self._attend, block, own, key, value, settings, use_reentrant=False)
                for block, own in zip(self._blocks[::-1], queries[::-1], strict=True)
            ][::-1]
        else:
            seen, masks = self._kept
            counts = [mask.shape[1] for mask in masks]
            keys, values = (_gather(x, seen, counts) for x in (key, value))
            blocks = zip(queries, keys, values, masks, strict=True)
            outputs = [masked_attention(*block, settings) for block in blocks]
        # Joined token by token, which is the layout that the model wants next.
        joined = torch.cat([o.unflatten(2, (-1, group)).transpose(1, 2) for o in outputs], 1)
        return joined.flatten(2, 3).transpose(1, 2)

    @cached_property
    def _kept(self) -> tuple[Tensor, Sequence[Tensor]]:
        """All blocks' keys in a row, and each block's mask."""
        seen, masks = zip(*map(self._keys_and_mask, self._blocks), strict=True)
        return torch.cat(seen), masks

    def _attend(
        self, block: Tensor, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
    ) -> Tensor:
        seen, mask = self._keys_and_mask(block)
        (keys,), (values,) = (_gather(x, seen, [len(seen)]) for x in (key, value))
        return masked_attention(query, keys, values, mask, settings)

    def _keys_and_mask(self, block: Tensor) -> tuple[Tensor, Tensor]:
        indices, last_descendant, positions = self._on_device
        seen, own = self._keys_of(block), slice(int(block[0]), int(block[-1]) + 1)
        queries = indices[own, None]
        visible = (seen <= queries) & (last_descendant[seen] >= queries)
        if self._window:
            visible &= positions[seen] > positions[own, None] - self._window
        return seen, torch.where(visible, 0.0, -math.inf).repeat_interleave(self._group, 0)

    def _keys_of(self, block: Tensor) -> Tensor:
        """They are found on the host, and copied to a device only once for all layers."""
        if (first := int(block[0])) in self._uploaded:
            return self._uploaded[first]
        wanted = (self._indices <= block[-1]) & (self._last_descendant >= first)
        if self._window:
            wanted &= self._positions > self._positions[block].min() - self._window
        seen = self._indices[wanted].to(self._device)
        if self._device.type != "cpu":
            self._uploaded[first] = seen
        return seen


def _gather(x: Tensor, tokens: Tensor, counts: list[int]) -> list[Tensor]:
    """Each block's keys or values, gathered token by token to match the memory layout."""
    gathered = x.squeeze(0).transpose(0, 1).index_select(0, tokens)
    return [part.transpose(0, 1)[None] for part in gathered.split(counts)]


class _Tile(NamedTuple):
    """Queries, and keys that they attend to without a mask."""

    queries: slice
    keys: slice | Tensor
    is_causal: bool


class _TiledAttention:
    """The CPU's FlashAttention kernel, for long sequences.

    The tokens that a sequence adds to the tree attend causally to each other, and separately to
    its whole shared prefix. The backward pass needs only the inputs and the output.
    """

    def __init__(self, paths: Paths) -> None:
        self._tiles = []
        for path, count in _added_tokens(paths):
            own = slice(path[-count], path[-1] + 1)
            self._tiles.append(_Tile(own, own, is_causal=True))
            if prefix := path[:-count]:
                self._tiles.append(_Tile(own, torch.tensor(prefix), is_causal=False))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
    ) -> Tensor:
        # As [key heads, group, tokens, width], so that every query head is a task for a thread.
        inputs = (x[0].unflatten(0, (key.shape[1], -1)) for x in (query, key, value))
        cast = (x.to(value.dtype) for x in inputs)
        return _OverTiles.apply(*cast, self._tiles, settings.scale).flatten(0, 1)[None]


class _OverTiles(torch.autograd.Function):
    """A query's tiles are weighted by their shares of the softmax's denominator."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[_Tile], scale: float | None
    ) -> Tensor:
        output, log_sums = torch.zeros_like(query), torch.full(query.shape[:3], -math.inf)
        for own, seen, is_causal in tiles:
            shared = (x[:, :, seen].expand(*query.shape[:2], -1, -1) for x in (key, value))
            part, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, own], *shared, is_causal=is_causal, scale=scale
            )
            log_sums[:, :, own] = total = log_sums[:, :, own].logaddexp(log_sum)
            output[:, :, own].lerp_(part, (log_sum - total).exp()[..., None].to(part.dtype))
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (query, key, value, output, log_sums) = grads, ctx.saved_tensors
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in (query, key, value)]
        for own, seen, is_causal in ctx.tiles:
            shared = (x[:, :, seen].expand(*query.shape[:2], -1, -1) for x in (key, value))
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad[:, :, own],
                query[:, :, own],
                *shared,
                output[:, :, own],
                log_sums[:, :, own],
                dropout_p=0,
                is_causal=is_causal,
                scale=ctx.scale,
            )
            totals[0][:, :, own] += parts[0]
            for total, part in zip(totals[1:], parts[1:], strict=True):
                total[:, :, seen] += part.sum(1, keepdim=True)
        return *totals, None, None


class TreeAttention:
    """Each token attends to its ancestors and itself, in memory that is linear in the row."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._longest = max(map(len, paths))
        self._implementations: dict[tuple[Any, ...], Callable[..., Tensor]] = {}

    def __call__(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
    ) -> Tensor:
        group, width, window = query.shape[1] // key.shape[1], query.shape[3], settings.window
        is_dense = all(x.stride(3) == 1 for x in (query, key, value))
        is_plain = is_dense and width == value.shape[3] and settings.sinks is None
        # Layers differ, and a policy and its critic may read one batch.
        if (kind := (group, width, window, is_plain, value.dtype)) not in self._implementations:
            self._implementations[kind] = self._choose(value.device, *kind)
        return self._implementations[kind](query, key, value, settings)

    def _choose(
        self,
        device: torch.device,
        group: int,
        width: int,
        window: int | None,
        is_plain: bool,
        dtype: torch.dtype,
    ) -> Callable[..., Tensor]:
        """FlashAttention needs plain attention: no sinks, and contiguous heads of one width."""
        if is_plain and _flash_supports_trees(device, group, width, dtype, bool(window)):
            return _VarlenAttention(self._paths, device)
        is_long = _LONGEST_KEPT < self._longest <= (window or math.inf)
        if is_plain and is_long and device.type == "cpu":
            return _TiledAttention(self._paths)
        return BlockAttention(self._paths, device, group, window)


class _VarlenAttention:
    """FlashAttention's variable-length kernel, which needs no mask.

    The tokens that a sequence adds to the tree are one run of queries, and its whole path is
    their keys. The kernel's causal rule lines the last query up with the last key.
    """

    def __init__(self, paths: Paths, device: torch.device) -> None:
        paths, counts = zip(*_added_tokens(paths), strict=True)
        lengths = [len(path) for path in paths]
        starts = [[0, *accumulate(sizes)] for sizes in (counts, lengths)]
        self._keys, *uploaded = upload([[*chain.from_iterable(paths)], *starts], device)
        self._starts = [each.int() for each in uploaded]
        self._longest = max(counts), max(lengths)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
    ) -> Tensor:
        query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
        key, value = key[self._keys], value[self._keys]
        shared: dict[str, Any] = {"enable_gqa": True} if _FLASH_SHARES_KEYS else {}
        if not shared:
            group = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        output: Any = varlen_attn(
            query.contiguous(),
            key,
            value,
            self._starts[0],
            self._starts[1],
            *self._longest,
            scale=settings.scale,
            window_size=((settings.window or 0) - 1, 0),
            **shared,
        )
        return output.transpose(0, 1)[None]


@functools.cache
def _flash_supports_trees(
    device: torch.device, group: int, width: int, dtype: torch.dtype, windowed: bool
) -> bool:
    """Found by a trial, since it depends on the GPU, the head size and the version of torch."""
    if (device.type, dtype) not in _FLASH_RUNS_ON:
        return False
    paths, random = [[0, 1, 2, 3], [0, 1, 4, 5], [6, 7]], torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(1, heads, 8, width, generator=random).to(device, dtype)
        for heads in (2 * group, 2, 2)
    )
    settings = AttentionSettings(window=2 if windowed else None)
    with torch.no_grad():
        blocks = BlockAttention(paths, device, group, settings.window)
        expected = blocks(query.float(), key.float(), value.float(), settings).float()
        try:
            found = _VarlenAttention(paths, device)(query, key, value, settings).float()
        except (RuntimeError, TypeError) as failure:
            log.info("FlashAttention can't run here, so block attention is used: %s", failure)
            return False
    return bool((found - expected).norm() < 0.05 * expected.norm())


def _dispatch(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    settings = AttentionSettings(scaling, sliding_window, s_aux)
    return attend(module, query, key, value, settings).transpose(1, 2).contiguous(), None


# Transformers builds no mask for an implementation that it doesn't know, and passes a model's
# extra keyword arguments down to it.
AttentionInterface.register(IMPLEMENTATION, _dispatch)
