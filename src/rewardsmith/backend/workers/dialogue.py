"""An episode as an engine sees it: prompts' ids out, and responses' ids in."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from rewardsmith.backend.models.generation import SamplingParams
from rewardsmith.backend.models.language_model import LanguageModel
from rewardsmith.backend.options import SamplingOptions
from rewardsmith.backend.text.markup import added_special_ids
from rewardsmith.backend.text.refusal import Refused
from rewardsmith.backend.text.thinking import THINK_TAG, Reply
from rewardsmith.backend.text.turns import Turns
from rewardsmith.core import timeouts
from rewardsmith.core.types import Generation, Message, Task, TrainingSample, Transcript
from rewardsmith.episodes.calls import Parsed
from rewardsmith.episodes.environment import Environment
from rewardsmith.episodes.episode import CUT, Episode


class Response(NamedTuple):
    """One turn, as an engine sampled it."""

    ids: np.ndarray
    """With the stop token, and without the prompt."""
    logprobs: np.ndarray
    entropy: float
    """Summed over its tokens."""
    finished: bool
    trunk_states: Tensor | None = None
    """For the prompt too, and for every token but the last."""


@dataclass(frozen=True)
class TurnReader:
    """From a turn's ids to its text, its reasoning and its tool calls."""

    model: LanguageModel
    options: SamplingOptions
    environment: Environment

    @cached_property
    def turns(self) -> Turns:
        return Turns(self.model.encoder, self.model.stop_ids)

    @cached_property
    def params(self) -> SamplingParams:
        """Special tokens stay in the text only if they mark reasoning, a call or a stop."""
        tokenizer, thinking = self.model.encoder.tokenizer, self.model.encoder.template.thinking
        options, markers = self.options, [*(astuple(thinking) if thinking else ())]
        if self.environment.tools and self.turns.call_format:
            markers.append(self.turns.example_call)
        specials = [*added_special_ids(tokenizer), *tokenizer.all_special_ids]
        tokens = zip(specials, tokenizer.convert_ids_to_tokens(specials), strict=True)
        skipped = frozenset(
            index
            for index, token in tokens
            if not THINK_TAG.fullmatch(token)
            and not any(token in text for text in (*markers, *options.stop))
        )
        limits = self.environment.limits
        later = (limits.turns - 1) * (options.max_new_tokens + limits.reply_characters)
        return SamplingParams(
            options.max_new_tokens,
            options.temperature,
            self.model.stop_ids,
            options.stop,
            skipped,
            later_tokens=later if self.environment else 0,
            cuda_graphs=options.cuda_graphs,
        )

    def text(self, prompt_ids: list[int], ids: list[int]) -> str:
        text = self.params.response_text(self.model.encoder.tokenizer, prompt_ids, ids)
        if stops := [(text.find(stop), len(stop)) for stop in self.options.stop if stop in text]:
            start, length = min(stops)
            return text[: start + length * self.options.keep_stop]
        return text

    def read(self, text: str, prompt_ids: list[int], *, prefilled: bool) -> tuple[Reply, Parsed]:
        """`prefilled` is true if the text continues a turn that the prompt began."""
        encoder, thinking = self.model.encoder, self.model.encoder.template.thinking
        # A continuation keeps its leading space, which joins it to the prompt or the prefill.
        if not self.model.is_chat:
            return Reply.plain(text), Parsed(text, [], [])
        if prefilled or not thinking:
            parsed = self._calls_in(text)
            return Reply.plain(parsed.text.rstrip() if prefilled else parsed.text.strip()), parsed
        # A token has at least one character, so these are enough to hold the marker.
        ending = self.params.decode(encoder.tokenizer, prompt_ids[-2 * len(thinking.start) :])
        opened = ending.rstrip().endswith(thinking.start)
        # A call that the model only considers, in its reasoning, isn't run.
        reasons = opened or text.lstrip().startswith(thinking.start)
        reasoning, end, _ = text.partition(thinking.end)
        before = reasoning + end if reasons and end else ""
        parsed = self._calls_in(text.removeprefix(before))
        closing = thinking.end if reasons and not end and parsed.calls else ""
        return thinking.split(before + parsed.text + closing, opened=opened), parsed

    def message(self, reply: Reply, calls: list[dict[str, Any]]) -> Message:
        """An episode's turn goes through the template again, which takes its reasoning apart."""
        if self.options.score_reasoning and not self.environment:
            return reply.whole
        message = Message(role="assistant", content=reply.answer)
        if reply.reasoning and self.environment:
            message["reasoning_content"] = reply.reasoning
        return {**message, "tool_calls": calls} if calls else message

    def _calls_in(self, text: str) -> Parsed:
        if not self.environment.tools:
            return Parsed(text, [], [])
        return self.turns.call_format.parse(text, self.environment.definitions)


class _Sequence(NamedTuple):
    """What becomes one training sample: a turn, and the earlier ones that its prompt holds."""

    prompt: list[int]
    turns: list[tuple[int, Response]]
    """Each with its start."""

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.turns[-1][1].ids.tolist()


class Dialogue:
    """An engine samples a response to `prompt()` and records it, until there is no prompt."""

    def __init__(self, episode: Episode, task: Task, prompt: list[int], reader: TurnReader) -> None:
        """`task` is the episode's, with any default system message. `prompt` is its ids."""
        self.episode, self._task, self._reader = episode, task, reader
        self.replied = timeouts.finished(None)
        """Once it is done, `prompt` doesn't wait."""
        self._first_prompt = prompt
        self._prompt: list[int] | None = prompt
        self._sequences: list[_Sequence] = []

    def prompt(self) -> list[int] | None:
        """The next turn's context, once the last turn has its replies. None after the end."""
        if not self.replied.done():
            timeouts.wait_for(self.replied, "The environment")
        self.replied.result()
        episode = self.episode
        while not (self._prompt or episode.is_over):
            self._prompt = self._fitting(episode.replies)
            if not (self._prompt or episode.shorten_replies()):
                episode.end(finished=False)
        return self._prompt

    def record(self, response: Response) -> None:
        """Add a turn, and start on its replies without waiting for them."""
        prompt, self._prompt, episode, reader = self._prompt, None, self.episode, self._reader
        assert prompt
        last = self._sequences[-1] if self._sequences else None
        continues = last and prompt[: len(before := last.ids)] == before
        earlier = self._sequences.pop().turns if continues else []
        turns = [(start, each._replace(trunk_states=None)) for start, each in earlier]
        self._sequences.append(_Sequence(prompt, [*turns, (len(prompt), response)]))

        text = reader.text(prompt, response.ids.tolist())
        prefilled = not last and bool(reader.model.encoder.turns_of(self._task)[1])
        reply, parsed = reader.read(text, prompt, prefilled=prefilled)
        message = reader.message(reply, parsed.calls)
        has_room = self._has_room(message, text, parsed)
        cut_off = not response.finished
        self.replied = episode.act(message, parsed.malformed, cut_off=cut_off, has_room=has_room)

    @property
    def entropies(self) -> list[float]:
        """For each sample."""
        return [sum(turn.entropy for _, turn in each.turns) for each in self._sequences]

    @property
    def trunk_states(self) -> list[Tensor | None]:
        """For each sample."""
        return [each.turns[-1][1].trunk_states for each in self._sequences]

    def samples(self, episode: int, group: int) -> list[TrainingSample]:
        return [training_sample(*each, episode, group) for each in self._sequences]

    def transcript(self) -> Transcript:
        played, reader = self.episode.transcript(), self._reader
        written = [turn.ids for each in self._sequences for _, turn in each.turns]
        ids = np.concatenate(written).tolist()
        if not played.outcome:
            text = reader.model.encoder.tokenizer.decode(ids, skip_special_tokens=True)
            return replace(played, generation=Generation(self._first_prompt, ids, text))
        shown = tuple(message.copy() for message in played.messages)
        if not reader.options.score_reasoning:
            for message in shown:
                message.pop("reasoning_content", None)
        generation = Generation(self._first_prompt, ids, played.text, played.messages)
        return replace(played, messages=shown, generation=generation)

    def _has_room(self, message: Message, text: str, parsed: Parsed) -> bool:
        """Whether the shortest replies would leave room for another turn."""
        names = [call["function"]["name"] for call in parsed.calls]
        names += ["unknown"] * len(parsed.malformed)
        replies = [Message(role="tool", name=name, content=CUT) for name in names]
        if not (replies or self.episode.environment.is_text):
            return True
        replies = replies or [Message(role="user", content=CUT)]
        messages, ids = [*self.episode.messages, message], self._sequences[-1].ids
        turns = self._reader.turns.for_task(self._task)
        self._following: Callable[[Sequence[Message]], list[int]] = turns.following(
            self._task, messages, ids, text, replies[0]["role"]
        )
        return bool(self._fitting(replies))

    def _fitting(self, replies: Sequence[Message]) -> list[int] | None:
        """The prompt after these replies, if the template takes them and a turn fits after it."""
        limit = self._reader.model.encoder.max_length - self._reader.options.max_new_tokens
        try:
            prompt = self._following(replies)
        except Refused:
            return None
        return prompt if len(prompt) <= limit else None


def training_sample(
    prompt: ArrayLike, turns: Sequence[tuple[int, Response]], episode: int, group: int
) -> TrainingSample:
    """`turns` are the policy's, each with its start. `prompt` is that of the last."""
    ids = np.concatenate([prompt, turns[-1][1].ids], dtype=np.int32)
    mask = np.zeros(len(ids), bool)
    for start, turn in turns:
        mask[start : start + len(turn.ids)] = True
    logprobs = np.concatenate([turn.logprobs for _, turn in turns], dtype=np.float32)
    # Memory views, unlike lists, become tensors again without a copy.
    views: tuple[Any, Any, Any] = ids.data, mask.data, logprobs.data
    return TrainingSample(*views, episode=episode, group=group)
