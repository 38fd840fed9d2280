"""Sampling responses on one device, keeping the log-probability of every token drawn."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rewardsmith.backend.kernels.cpu.prepacking import prepacked
from rewardsmith.backend.models.backbone import Backbone
from rewardsmith.backend.models.cuda_graph import GraphedStep
from rewardsmith.backend.models.decoding import Span, StockDecoder, TreeDecoder
from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.models.memory import held_and_free, kv_cache_tokens
from rewardsmith.backend.models.precision import weights_in_bf16
from rewardsmith.backend.text.encoder import shared_prefix_length
from rewardsmith.errors import NonFiniteLogits

_REFILL_BELOW_FRACTION = 3 / 4
_MIN_TOKENS_FOR_PREPACKING = 24
# Choosing a batch and reading its tokens each make the host wait for the device. A CPU has no wait.
_STEPS_UNREAD = {"cpu": 1}
_STEPS_UNREAD_ELSEWHERE = 32
# Tools' replies are prefilled in a pass of their own, so several are gathered.
_MIN_STEPS_BETWEEN_REPLIES = 4
# Decoding from the middle may garble a character, which has up to four bytes, or drop a space.
_TOKENS_BEFORE_A_STOP = 4


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    temperature: float
    stop_ids: frozenset[int]
    stop_strings: Sequence[str]
    skipped_ids: frozenset[int]
    """Special tokens that are left out of the decoded text."""
    top_p: float = 1.0
    """For evaluation only. 0 is greedy decoding."""
    keep_trunk_states: bool = False
    """Return the frozen blocks' output too, if the engine can, so that training can skip them."""
    later_tokens: int = 0
    """The most that an episode's replies and later turns may add. 0 if it has one turn."""
    cuda_graphs: bool = False

    def decode(self, tokenizer: Any, ids: Sequence[int]) -> str:
        kept = [token for token in ids if token not in self.skipped_ids]
        return tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def response_text(self, tokenizer: Any, prompt_ids: list[int], ids: list[int]) -> str:
        # Decoded after the prompt's last token, since some tokenizers drop a leading space.
        context, ids = prompt_ids[-1:], [token for token in ids if token not in self.stop_ids]
        return self.decode(tokenizer, context + ids).removeprefix(self.decode(tokenizer, context))

    def completes_a_stop(self, tokenizer: Any, prompt_ids: list[int], ids: list[int]) -> bool:
        """The whole response is decoded only if its last tokens seem to hold a stop string."""
        # A token has at least one byte.
        count = max(len(stop.encode()) for stop in self.stop_strings) + _TOKENS_BEFORE_A_STOP
        last = [*islice((token for token in reversed(ids) if token not in self.skipped_ids), count)]
        texts = (self.response_text(tokenizer, prompt_ids, part) for part in (last[::-1], ids))
        return all(any(stop in text for stop in self.stop_strings) for text in texts)


@dataclass
class Request:
    """A prompt, and its response so far."""

    episode: int
    prompt_ids: list[int]
    draws: np.ndarray
    """A uniform random number for each token that may be drawn."""
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0
    """Summed over the tokens."""
    finished: bool = False
    trunk_states: Tensor | None = None
    """For every token but the last."""

    @classmethod
    def seeded(cls, episode: int, prompt_ids: list[int], seed: Sequence[int], tokens: int) -> Self:
        """Each request has its own random numbers, so its batch doesn't affect its response."""
        draws = np.random.default_rng(seed).random(tokens)
        return cls(episode, prompt_ids, draws.astype(np.float32))

    @property
    def tokens_left(self) -> int:
        return 0 if self.finished else len(self.draws) - len(self.ids)

    @property
    def cached(self) -> int:
        """The number of tokens that the model has read, which leaves out the last one drawn."""
        return len(self.prompt_ids) + len(self.ids) - 1

    @property
    def max_length(self) -> int:
        return len(self.prompt_ids) + len(self.draws)


class Generator:
    """Continuous batching. A response leaves the batch when it ends, and waiting prompts join.

    Between its turns an episode keeps its row of the KV cache, so only new tokens are prefilled.
    On a CPU, episodes with the same tokens so far run as one, as a group's often do in a call.
    """

    def __init__(self, model: LanguageModel, params: SamplingParams) -> None:
        self._model, self._params, self._weights = model, params, ExitStack()
        self._device = model.backbone.compute.device
        self._unread = _STEPS_UNREAD.get(self._device.type, _STEPS_UNREAD_ELSEWHERE)
        self._decoder: TreeDecoder | StockDecoder | None = None
        self._rows = self._length = 0
        self._running: dict[int, Request] = {}
        """By row."""
        self._histories: dict[int, Hashable] = {}
        """By row, a key that is equal for rows whose caches hold the same tokens."""
        self._paused: dict[int, tuple[int, Request]] = {}
        """By episode, its row and its last turn."""
        self._resuming: list[Request] = []
        self._waiting: list[Request] = []
        """They need a row."""
        self._later: list[Request] = []
        """They need another cache, since a cache's rows are one length."""
        self._done: list[Request] = []

    def add(self, requests: Sequence[Request], ended: Sequence[int]) -> None:
        """`ended` are the episodes that will have no further turn."""
        for request in requests:
            if request.episode in self._paused and request.max_length <= self._length:
                self._resuming.append(request)
            else:
                self._paused.pop(request.episode, None)
                self._later.append(request)
        for episode in ended:
            self._paused.pop(episode, None)

    @property
    def is_busy(self) -> bool:
        """Whether it can go on without hearing from a paused episode."""
        can_start = len(self._paused) < self._rows if self._waiting else not self._paused
        return bool(
            self._running or self._resuming or (can_start and (self._waiting or self._later))
        )

    @torch.inference_mode()
    def run(self) -> list[Request]:
        """The requests that it completed. If episodes may go on, it returns after a few steps."""
        steps = _MIN_STEPS_BETWEEN_REPLIES if self._params.later_tokens else math.inf
        while self.is_busy and steps > 0:
            if not (self._running or self._paused or self._waiting):
                self._allocate()
            self._admit()
            steps -= self._decode() if self._running else 0
        done, self._done = self._done, []
        return done

    def restart(self) -> None:
        """Drop the cache, as after running out of memory. Responses in progress start again."""
        again = [Request(r.episode, r.prompt_ids, r.draws) for r in self._running.values()]
        self._later += [*again, *self._resuming, *self._waiting]
        self._running, self._paused, self._resuming, self._waiting = {}, {}, [], []
        self.close()

    def close(self) -> None:
        """Free the cache, and give the model its own weights back."""
        self._decoder = None
        self._weights.close()

    def _allocate(self) -> None:
        """A cache for the longest of the later requests."""
        self.close()
        backbone, params = self._model.backbone, self._params
        requests = sorted(self._later, key=lambda request: -request.max_length)
        budget, needed = kv_cache_tokens(backbone), requests[0].max_length
        # Few episodes reach their limit. One that outgrows its row is prefilled in a longer one.
        roomy = min(max(2 * needed, budget // len(requests)), self._model.encoder.max_length)
        self._length = max(needed, min(roomy, needed + params.later_tokens))
        self._rows = min(len(requests), max(1, budget // self._length))
        similar = sum(2 * request.max_length > needed for request in requests)
        count = len(requests) if params.later_tokens else max(self._rows, similar)
        self._waiting, self._later = requests[:count], requests[count:]
        kernel = backbone.compute.cpu_kernel
        if kernel and params.max_new_tokens >= _MIN_TOKENS_FOR_PREPACKING and _copy_fits(backbone):
            copy = prepacked(backbone.model, kernel, self._rows, fuse=backbone.packs)
            self._weights.enter_context(copy)
        if backbone.compute.bf16:
            self._weights.enter_context(weights_in_bf16(backbone.model))
        self._decoder = (
            TreeDecoder(backbone, self._rows, self._length, params.keep_trunk_states)
            if backbone.packs
            else StockDecoder(backbone)
        )
        # Each row's last token and its unused draws stay on the device.
        self._tokens = torch.zeros(self._rows, dtype=torch.long, device=self._device)
        self._draws = torch.zeros(self._rows, params.max_new_tokens, device=self._device)

    def _admit(self) -> None:
        """Prefill the prompts that can join the batch, and draw their first tokens."""
        assert self._decoder
        starts: dict[int, int] = {}
        while self._resuming:
            request = self._resuming.pop()
            row, last = self._paused.pop(request.episode)
            cached = last.prompt_ids + last.ids[:-1]
            starts[row] = shared_prefix_length([cached, request.prompt_ids[:-1]])
            self._running[row] = request
        taken = {*self._running, *(row for row, _ in self._paused.values())}
        # A prefill is a forward pass of its own, so it waits until several rows are free.
        refill_at = self._rows * _REFILL_BELOW_FRACTION if self._decoder.keeps_rows else 0
        if self._waiting and (len(taken) <= refill_at or not self._running):
            new = dict(zip(sorted(set(range(self._rows)) - taken), self._waiting, strict=False))
            del self._waiting[: len(new)]
            self._running |= new
            starts |= dict.fromkeys(new, 0)
        if rows := sorted(starts):
            prompts = {row: self._running[row].prompt_ids for row in rows}
            same = self._same_rows({row: (starts[row], *prompts[row]) for row in rows})
            spans = [Span(r, starts[r], len(prompts[r]) - starts[r], rest) for r, *rest in same]
            hidden = self._decoder.prefill(spans, [prompts[span.row] for span in spans])
            draws = torch.from_numpy(np.stack([self._running[row].draws for row in rows]))
            self._draws[rows] = draws.to(self._device)
            index = self._tokens.new_tensor([span.row for span in spans])
            self._sample(spans, index, lambda _: hidden, steps=1)

    def _decode(self) -> int:
        """Take some steps with one batch, and return how many."""
        assert self._decoder
        running = dict(sorted(self._running.items()))
        steps = min(self._unread, max(request.tokens_left for request in running.values()))
        same = self._same_rows({r: (self._histories[r], running[r].ids[-1]) for r in running})
        spans = [Span(row, running[row].cached, copies=rest) for row, *rest in same]
        step: Callable[[Tensor], Tensor] = self._decoder.step
        # Transformers' own cache grows at every step, so only ours can be captured.
        if self._params.cuda_graphs and self._device.type == "cuda" and self._decoder.keeps_rows:
            step = GraphedStep(step, self._device)
        self._sample(spans, self._decoder.select(spans, steps), step, steps)
        return steps

    def _same_rows(self, keys: dict[int, Hashable]) -> list[list[int]]:
        """Group rows by key. Rows can run as one only if the host reads each token they draw."""
        assert self._decoder
        # Single responses soon differ, so only episodes have much to share.
        can_share = self._unread == 1 and self._decoder.keeps_rows and self._params.later_tokens
        groups = defaultdict(list)
        for row, key in keys.items():
            groups[key if can_share else row].append(row)
        for rows in groups.values():
            self._histories |= dict.fromkeys(rows, object())
        return list(groups.values())

    def _sample(
        self, spans: list[Span], index: Tensor, forward: Callable[[Tensor], Tensor], steps: int
    ) -> None:
        """`index` is the spans' rows. `forward` takes their last tokens to hidden states."""
        sources = {row: n for n, span in enumerate(spans) for row in (span.row, *span.copies)}
        rows, tokens, results = list(sources), self._tokens[index], []
        source: Tensor | slice = slice(None)
        if len(rows) > len(spans):
            index, source = index.new_tensor([rows, list(sources.values())])
        draws = self._draws[index]
        for step in range(steps):
            hidden = forward(tokens)
            tokens, *measures = _draw(self._model, hidden, source, draws[:, step], self._params)
            results.append(torch.stack([tokens.float(), *measures], 1))
        self._tokens[index], self._draws[index] = tokens, draws.roll(-steps, 1)
        for row, drawn in zip(rows, torch.stack(results, 1).tolist(), strict=True):
            self._record(row, drawn)

    def _record(self, row: int, drawn: list[list[float]]) -> None:
        """Whatever was drawn after the response's end is dropped."""
        assert self._decoder
        request, params, tokenizer = self._running[row], self._params, self._model.encoder.tokenizer
        for token, logprob, entropy in drawn:
            if not math.isfinite(logprob):
                raise NonFiniteLogits(
                    "The model's logits are not finite: its weights have diverged."
                )
            request.ids.append(int(token))
            request.logprobs.append(logprob)
            request.entropy += entropy
            request.finished = request.ids[-1] in params.stop_ids or (
                bool(params.stop_strings)
                and params.completes_a_stop(tokenizer, request.prompt_ids, request.ids)
            )
            if not request.tokens_left:
                request.trunk_states = self._decoder.trunk_states(row, request.cached)
                self._done.append(self._running.pop(row))
                if params.later_tokens and self._decoder.keeps_rows:
                    self._paused[request.episode] = row, request
                return


def _copy_fits(backbone: Backbone) -> bool:
    """Whether a copy of the weights would take less than half of the free memory."""
    _, free = held_and_free(backbone.compute.device)
    return sum(weight.nbytes for weight in backbone.model.parameters()) < free / 2


def _draw(
    model: LanguageModel,
    hidden: Tensor,
    source: Tensor | slice,
    draws: Tensor,
    params: SamplingParams,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of `hidden[source]` a token, its log-probability, and the choice's entropy."""
    distribution = model.distribution(hidden, params.temperature)
    probabilities = distribution.exp()
    allowed = _nucleus(probabilities, params.top_p) if params.top_p < 1 else probabilities
    cumulative = allowed.cumsum(1)[source]
    tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])
    tokens.clamp_(max=cumulative.shape[1] - 1)  # With logits that aren't finite, it finds none.
    entropies = -torch.linalg.vecdot(probabilities, distribution)
    return tokens[:, 0], distribution[source].gather(1, tokens)[:, 0], entropies[source]


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """Zeroes all but the likeliest tokens that together reach `top_p`, and always keeps one."""
    ranked, order = (
        probabilities.sort(descending=True, stable=True)
        if top_p
        else probabilities.max(1, keepdim=True)
    )
    beyond = ranked.cumsum(1) - ranked >= top_p
    beyond[:, 0] = False
    return torch.zeros_like(probabilities).scatter(1, order, ranked.masked_fill(beyond, 0))
