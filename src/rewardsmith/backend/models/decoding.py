"""Running a model one token at a time, with a KV cache."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from rewardsmith.backend.kernels.attention import (
    Attention,
    AttentionSettings,
    masked_attention,
    upload,
)
from rewardsmith.backend.models.backbone import Backbone
from rewardsmith.backend.models.packing import PackedBatch
from rewardsmith.backend.text.encoder import Encoded

# Attending to this much padding, in pairs of a query and a key, costs as much as another call.
_MAX_PADDING = {"cpu": 512}
_MAX_PADDING_ELSEWHERE = 2**15
# Up to this much padding in a whole batch is too little for blocks of different lengths to pay.
_NEGLIGIBLE_PADDING = 4096


class Span(NamedTuple):
    """Tokens to run, which follow those that a row of the cache holds."""

    row: int
    start: int
    size: int = 1
    copies: Sequence[int] = ()
    """Other rows with the same tokens. They get this row's keys and values, and aren't run."""


class _Block(NamedTuple):
    """Neighbouring rows of the cache, which one call attends to."""

    spans: list[Span]
    queries: int
    keys: int
    needed: int
    """The pairs of a query and a key that aren't padding."""

    @property
    def rows(self) -> range:
        return range(self.spans[0].row, self.spans[-1].row + 1)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, settings: AttentionSettings
    ) -> Tensor:
        """`query` and the result are [rows x queries, key heads, group, width]."""
        rows, first = self.rows, self.keys - mask.shape[3]
        keys, values = (x[rows.start : rows.stop, :, first : self.keys] for x in (keys, values))
        if self.queries == 1:
            return masked_attention(query, keys, values, mask, settings)
        stacked = query.unflatten(0, (len(rows), -1)).transpose(1, 2).flatten(2, 3)
        output = masked_attention(stacked, keys, values, mask, settings)
        return output.unflatten(2, (self.queries, -1)).transpose(1, 2).flatten(0, 1)


class _CachedAttention:
    """Stores new tokens' keys and values in place, and attends to each token's row.

    The model takes the tokens as a column, whichever rows of the cache they belong to.
    """

    def __init__(
        self,
        cache: dict[nn.Module, list[Tensor]],
        spans: Sequence[Span],
        ends: Sequence[int],
        device: torch.device,
    ) -> None:
        """The spans are in the order of their rows. `ends` are the lengths that those may reach."""
        self._cache, self._blocks = cache, _blocks(spans, ends, device)
        tokens = [(span.row, span.start + n) for span in spans for n in range(span.size)]
        indices = {token: index for index, token in enumerate(tokens)}
        # For each of the blocks' queries, its token. For each token, its place among the queries.
        padded, own = list[int](), list[int]()
        for block in self._blocks:
            starts, filler = {span.row: span.start for span in block.spans}, len(own)
            for row in block.rows:
                for n in range(block.queries):
                    index = indices.get((row, starts.get(row, 0) + n))
                    if index is not None:
                        own.append(len(padded))
                    padded.append(filler if index is None else index)
        self._is_padded = len(padded) > len(own)
        copied = [
            (row, indices[span.row, span.start + n])
            for span in spans
            for row in span.copies
            for n in range(span.size)
        ]
        parts = [*zip(*tokens, strict=True), padded, own, *zip(*copied, strict=True)]
        self.rows, self.positions, self._padded, self._own, *self._copies = upload(parts, device)
        self._sizes = [len(block.rows) * block.queries for block in self._blocks]

    def store(self, table: Tensor, new: Tensor) -> None:
        """From [tokens, heads, 1, width] into the cache's [rows, heads, length, width]."""
        new = new.squeeze(2)
        table[self.rows, :, self.positions] = new
        if self._copies:
            rows, tokens = self._copies
            table[rows, :, self.positions[tokens]] = new[tokens]

    def at_current_positions(self) -> Attention:
        masks = functools.cache(self._masks)

        def attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
        ) -> Tensor:
            keys, values = self._cache[layer]
            self.store(keys, key.to(keys.dtype))
            self.store(values, value)
            tokens, heads, _, width = query.shape
            # Heads that share keys become several queries of one head, so no keys are copied.
            group = heads // key.shape[1]
            queries = self._by_block(query.reshape(tokens, -1, group, width))
            parts = zip(self._blocks, queries, masks(settings.window, group), strict=True)
            outputs = [
                block.attend(own, keys, values, mask, settings) for block, own, mask in parts
            ]
            joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
            return (joined[self._own] if self._is_padded else joined).reshape(tokens, heads, 1, -1)

        return attend

    def _by_block(self, tokens: Tensor) -> Sequence[Tensor]:
        """A value for each token, as each block's padded queries."""
        return (tokens[self._padded] if self._is_padded else tokens).split_with_sizes(self._sizes)

    def _masks(self, window: int | None, group: int) -> list[Tensor]:
        masks = []
        for block, positions in zip(self._blocks, self._by_block(self.positions), strict=True):
            reach = window or block.keys
            first = max(0, min(span.start for span in block.spans) + 1 - reach)
            keys = torch.arange(first, block.keys, device=positions.device)
            ages = positions.view(len(block.rows), 1, -1, 1) - keys
            mask = torch.where((ages >= 0) & (ages < reach), 0.0, -math.inf)
            masks.append(mask if block.queries == 1 else mask.repeat_interleave(group, 2))
        return masks


def _blocks(spans: Sequence[Span], ends: Sequence[int], device: torch.device) -> list[_Block]:
    """Rows never move. So a block ends before shorter or idle rows would add much padding."""
    blocks, limit = list[_Block](), _MAX_PADDING.get(device.type, _MAX_PADDING_ELSEWHERE)
    for span, end in zip(spans, ends, strict=True):
        block = _Block([span], span.size, end, span.size * end)
        if blocks:
            last = blocks[-1]
            queries, keys = max(last.queries, span.size), max(last.keys, end)
            joined = _Block([*last.spans, span], queries, keys, last.needed + block.needed)
            if len(joined.rows) * queries * keys - joined.needed <= limit:
                blocks.pop()
                block = joined
        blocks.append(block)
    return blocks


class TreeDecoder:
    """A preallocated KV cache, in which a sequence keeps its row until it ends.

    Between two calls of `select`, every step has the same shapes and reads nothing from the host.
    """

    keeps_rows = True
    """Whether rows can join and leave the batch, and keep their place in the cache."""

    def __init__(self, backbone: Backbone, rows: int, length: int, keep_trunk_states: bool) -> None:
        """For up to `rows` sequences at once, none longer than `length`."""
        self._backbone, self._rows, self._length = backbone, rows, length
        self._last_frozen = backbone.trunk[-1] if keep_trunk_states else None
        # Attention layers have keys and values, and the last frozen block has its output.
        self._cache: dict[nn.Module, list[Tensor]] = {}

    def prefill(self, spans: Sequence[Span], prompts: Sequence[list[int]]) -> Tensor:
        """[prompts, width]: their last hidden states. New prompts share their common prefixes."""
        ends: dict[int, Tensor] = {}
        budget = self._backbone.compute.budgets.scoring_tokens
        new = [n for n, span in enumerate(spans) if not span.start]
        for batch in self._backbone.batches([Encoded(prompts[n]) for n in new], budget):
            own = [new[n] for n in batch.batch_indices]
            hidden = self._start(batch, [spans[n] for n in own])
            lasts = hidden[torch.stack([tokens[-1] for tokens in batch.token_indices])]
            ends.update(zip(own, lasts, strict=True))
        continued, tokens = list[int](), 0
        for n in (n for n, span in enumerate(spans) if span.start):
            if continued and tokens + spans[n].size > budget:
                ends |= self._extend(continued, spans, prompts)
                continued, tokens = [], 0
            continued, tokens = [*continued, n], tokens + spans[n].size
        if continued:
            ends |= self._extend(continued, spans, prompts)
        return torch.stack([ends[n] for n in range(len(spans))])

    def select(self, spans: Sequence[Span], steps: int) -> Tensor:
        """Make these rows the batch for some steps, and return them as a tensor."""
        ends = [min(span.start + steps, self._length) for span in spans]
        if max(ends) * len(ends) - sum(ends) <= _NEGLIGIBLE_PADDING:
            ends = [max(ends)] * len(ends)
        self._batch = _CachedAttention(self._cache, spans, ends, self._backbone.compute.device)
        return self._batch.rows

    def step(self, tokens: Tensor) -> Tensor:
        """[rows, width]: the hidden state after one more token in each row of the batch."""
        hidden = self._run_cached(tokens, self._batch)
        # A row whose response has ended runs on until the host next looks, and must stay in bounds.
        self._batch.positions.add_(1).clamp_(max=self._length - 1)
        return hidden

    def trunk_states(self, row: int, length: int) -> Tensor | None:
        """[length, width]: the trunk's output for the row, if it is kept."""
        if self._last_frozen is None:
            return None
        return self._cache[self._last_frozen][0][row, 0, :length].clone()

    def _start(self, batch: PackedBatch, spans: list[Span]) -> Tensor:
        own = zip(spans, batch.token_indices, strict=True)
        tokens = {row: indices for span, indices in own for row in (span.row, *span.copies)}
        # Columns past a prompt's end are overwritten before use, so any token can fill them.
        sources = pad_sequence([*tokens.values()], batch_first=True)
        targets = sources.new_tensor([*tokens])

        def store(layer: nn.Module, *parts: Tensor) -> None:
            """Each part is [1, heads, tokens, width]."""
            if layer not in self._cache:
                # Zeros, since a mask can't hide a NaN.
                shape = (self._rows, parts[0].shape[1], self._length)
                self._cache[layer] = [parts[-1].new_zeros(*shape, x.shape[3]) for x in parts]
            for table, x in zip(self._cache[layer], parts, strict=True):
                table[targets, :, : sources.shape[1]] = x[0][:, sources].transpose(0, 1).to(table)

        def attend(
            layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: AttentionSettings
        ) -> Tensor:
            store(layer, key, value)
            assert batch.attention
            return batch.attention(layer, query, key, value, settings)

        return self._run(batch.inputs, attend, lambda block, states: store(block, states[None]))[0]

    def _extend(
        self, indices: list[int], spans: Sequence[Span], prompts: Sequence[list[int]]
    ) -> dict[int, Tensor]:
        """Run the rest of some prompts in one pass. Returns each one's last state."""
        device, own = self._backbone.compute.device, [spans[n] for n in indices]
        batch = _CachedAttention(self._cache, own, [len(prompts[n]) for n in indices], device)
        ids = [token for n in indices for token in prompts[n][spans[n].start :]]
        states = self._run_cached(batch.rows.new_tensor(ids), batch).split([s.size for s in own])
        return {n: each[-1].clone() for n, each in zip(indices, states, strict=True)}

    def _run_cached(self, ids: Tensor, batch: _CachedAttention) -> Tensor:
        def store(block: nn.Module, states: Tensor) -> None:
            batch.store(self._cache[block][0], states[:, None])

        inputs = {"input_ids": ids[:, None], "position_ids": batch.positions[:, None]}
        return self._run(inputs, batch.at_current_positions(), store)[:, 0]

    def _run(
        self, inputs: dict[str, Any], attend: Attention, store: Callable[[nn.Module, Tensor], None]
    ) -> Tensor:
        """`store` gets the last frozen block and its output, if that is kept."""
        if self._last_frozen is None:
            return self._backbone.run(inputs, attend)

        def hook(block: nn.Module, _: Any, output: Any) -> None:
            store(block, output if isinstance(output, Tensor) else output[0])

        with self._last_frozen.register_forward_hook(hook):
            return self._backbone.run(inputs, attend)


class StockDecoder:
    """Left padding and Transformers' own cache, for a model that doesn't support packing."""

    keeps_rows = False

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        # Transformers renamed the argument between the versions that we support.
        arguments = inspect.signature(backbone.model.base_model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"

    def prefill(self, spans: Sequence[Span], prompts: Sequence[list[int]]) -> Tensor:
        self._cache = DynamicCache(config=self._backbone.model.config)
        self._rows = [span.row for span in spans]
        width, device = max(map(len, prompts)), self._backbone.compute.device
        ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self._attention_mask = torch.tensor(mask, device=device)
        return self._run(torch.tensor(ids, device=device))

    def select(self, spans: Sequence[Span], steps: int) -> Tensor:
        places, rows = {row: n for n, row in enumerate(self._rows)}, [span.row for span in spans]
        index, kept = self._attention_mask.new_tensor([rows, [places[row] for row in rows]])
        if rows != self._rows:
            self._cache.reorder_cache(kept)
            self._rows, self._attention_mask = rows, self._attention_mask[kept]
        return index

    def step(self, tokens: Tensor) -> Tensor:
        self._attention_mask = nn.functional.pad(self._attention_mask, (0, 1), value=1)
        return self._run(tokens[:, None])

    def trunk_states(self, row: int, length: int) -> None:
        return None

    def _run(self, ids: Tensor) -> Tensor:
        inputs = {
            "input_ids": ids,
            "attention_mask": self._attention_mask,
            "position_ids": (self._attention_mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            self._cache_name: self._cache,
            "use_cache": True,
        }
        return self._backbone.run(inputs)[:, -1]
