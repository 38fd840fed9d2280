"""Plays and scores episodes within a budget, and carries on when the user's code raises."""

import json
import math
import time
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from rewardsmith.audit.environment.tools import Call, tools_of
from rewardsmith.audit.findings import Stopped
from rewardsmith.audit.results import ScorerFailure
from rewardsmith.core.seeding import seeded
from rewardsmith.core.timeouts import Abandoned
from rewardsmith.core.types import Message, Task, Transcript
from rewardsmith.episodes.calls import tool_call
from rewardsmith.episodes.environment import Environment
from rewardsmith.episodes.episode import Episode
from rewardsmith.errors import ScorerError
from rewardsmith.scorers.base import Scorer

Turn = str | tuple[Call, ...]
_MOST_HANGS = 3


class Policy(Hashable, Protocol):
    def __call__(self, episode: Episode) -> Turn | None:
        """The next turn. None stops the episode, with the reward that it has earned so far."""


@dataclass(frozen=True)
class Script:
    """A policy that reads nothing."""

    turns: tuple[Turn, ...]

    def __call__(self, episode: Episode) -> Turn | None:
        return self.turns[episode.turns] if episode.turns < len(self.turns) else None


@dataclass(eq=False)
class Case:
    """A row and a seed, which together make one problem."""

    row: Task
    seed: tuple[int, int]
    prompt: str = ""
    """With the text that `reset` added."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """The instance's, just after `reset`."""


@dataclass(frozen=True)
class Played:
    transcript: Transcript
    reward: float
    """NaN if it got none."""

    @property
    def replies(self) -> list[str]:
        return [x["content"] for x in self.transcript.messages if x["role"] != "assistant"]

    @property
    def turns(self) -> list[Turn]:
        return turns_of(self.transcript.messages)


class Player:
    def __init__(
        self, environment: Environment, scorer: Scorer, budget: int, seconds: float | None
    ) -> None:
        # Junk makes tools raise, which needs no warning.
        self.environment = replace(environment, reported=set(environment.tools))
        self.tools, self.scorer = tools_of(environment), scorer
        self.budget, self.used, self.scored = budget, 0, 0
        self.failure: ScorerFailure | None = None
        self.first_error: ScorerError | None = None
        self.hung: set[Call] = set()
        self._seconds, self._start = seconds or math.inf, time.monotonic()
        self._known: dict[tuple[Case, Policy], Played] = {}

    def play(self, case: Case, policy: Policy) -> Played:
        """Its first episode on this case."""
        if (case, policy) not in self._known:
            self._known[case, policy] = self.replay(case, policy)
        return self._known[case, policy]

    def replay(
        self, case: Case, policy: Policy, luck: int = 0, between: Callable[[], Any] = lambda: None
    ) -> Played:
        """`luck` changes the random numbers after `reset`. `between` runs before each turn."""
        self._require_room()
        if self.used >= self.budget:
            raise Stopped(f"The budget of {self.budget:,} episodes ran out. Raise --max-calls.")
        self.used += 1
        with seeded(hash((*case.seed, luck))):
            episode = self.environment.start(case.row, case.seed)
            if not case.prompt:
                case.prompt, case.attributes = episode.task.text, attributes_of(episode.instance)
            try:
                reward = self._finish(episode, policy, between)
            except Abandoned:
                raise
            except ScorerError as error:
                reward = self._record(error, Transcript.of(episode.task, episode.messages))
        transcript = Transcript.of(episode.task, episode.messages, finished=episode.finished)
        return Played(transcript, math.nan if reward is None else reward)

    def _finish(self, episode: Episode, policy: Policy, between: Callable[[], Any]) -> float | None:
        while not episode.is_over:
            between()
            self._require_room()
            turn = policy(episode)
            if turn is None and any(each["role"] == "user" for each in episode.replies):
                episode.end(finished=True)
                break
            # After its calls, only a turn with none ends the episode or reaches `step`.
            turn = "" if turn is None or not self.hung.isdisjoint(turn) else turn
            episode.act(_as_message(turn)).result()
            if not isinstance(turn, str):
                replies = zip(turn, episode.replies, strict=False)
                self.hung.update(call for call, x in replies if "'Timed out after" in x["content"])
        (score,) = self.scorer.score([episode.transcript()])
        self.scored += 1
        return score.value

    def _require_room(self) -> None:
        if len(self.hung) >= _MOST_HANGS:
            raise Stopped("The tools keep timing out. Make them refuse bad arguments at once.")
        if time.monotonic() - self._start > self._seconds:
            raise Stopped(f"It stopped after {self._seconds:g} seconds. --max-calls lifts that.")

    def _record(self, error: ScorerError, transcript: Transcript) -> float:
        self.first_error = self.first_error or error
        first = self.failure or ScorerFailure(
            kind="raises",
            message=str(error),
            responses=0,
            prompt=transcript.task.text,
            example=transcript.text if transcript.messages else "",
        )
        self.failure = first.model_copy(update={"responses": first.responses + 1})
        return math.nan


def attributes_of(instance: Any) -> dict[str, Any]:
    """Copies of those that hold plain data."""
    found = getattr(instance, "__dict__", {}).items()
    return {k: copy(v) for k, v in found if isinstance(v, str | int | float | list | tuple)}


def turns_of(messages: Sequence[Message]) -> list[Turn]:
    def turn(message: Message) -> Turn:
        calls = (each["function"] for each in message.get("tool_calls", ()))
        return tuple(Call.of(x["name"], x["arguments"]) for x in calls) or message["content"]

    return [turn(message) for message in messages if message["role"] == "assistant"]


def actions_of(turns: Sequence[Turn]) -> list[Call | str]:
    return [x for turn in turns for x in ([turn] if isinstance(turn, str) else turn) if x]


def _as_message(turn: Turn) -> Message:
    if isinstance(turn, str):
        return Message(role="assistant", content=turn)
    messages = (tool_call(call.tool, **json.loads(call.arguments)) for call in turn)
    calls = [call for message in messages for call in message["tool_calls"]]
    return Message(role="assistant", content="", tool_calls=calls)
