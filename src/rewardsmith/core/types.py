"""The records that pass between packages. They hold text and plain numbers, never tensors."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal, NotRequired, Protocol, Self, TypedDict


class Message(TypedDict):
    """A turn, with the keys that Transformers' chat templates read."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    tools: NotRequired[list[dict[str, Any]]]
    """Only in a `Prompt`, whose first message carries the tool definitions."""


Prompt = str | list[Message]
"""A task's messages and tools, as files store them and as reward functions get them."""
Response = str | list[Message]
"""What followed a prompt, in the same two forms."""
Aggregate = Literal["mean", "min", "mean-minus-std"]
"""How an ensemble combines its members' scores."""
REFERENCE_COLUMNS = ("answer", "solution", "ground_truth")
TEMPLATE_COLUMN = "chat_template_kwargs"


@dataclass(frozen=True, slots=True)
class Task:
    """What a policy is asked."""

    messages: tuple[Message, ...]
    """A final assistant message is a prefill, which the response continues."""
    tools: tuple[dict[str, Any], ...] = ()
    reference: Any = None
    """The right answer, if the row has one."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, the reference's among them. They reach reward functions."""
    is_text: bool = False
    """The prompt was a string, which a model with no chat template continues."""
    reference_column: str = ""
    """The reference's column, if the user named it."""
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template. They override the model's."""

    @classmethod
    def of(cls, prompt: Prompt, columns: Mapping[str, Any] | None = None) -> Self:
        messages = as_messages(prompt)
        tools: tuple[dict[str, Any], ...] = ()
        if not isinstance(prompt, str) and any("tools" in message for message in prompt):
            messages = [message.copy() for message in prompt]
            tools = tuple(tool for each in messages for tool in each.pop("tools", None) or ())
        reference = _reference_in(columns) if columns else None
        return cls(tuple(messages), tools, reference, columns or {}, isinstance(prompt, str))

    @property
    def prompt(self) -> Prompt:
        if self.tools:
            return [{**self.messages[0], "tools": list(self.tools)}, *self.messages[1:]]
        return self.messages[0]["content"] if self.is_text else list(self.messages)

    @property
    def text(self) -> str:
        """As a person would read it: one turn bare, several with their roles."""
        turns = self.messages
        return message_text(turns[0]) if len(turns) == 1 else _with_roles(turns)

    def with_columns(self, columns: Mapping[str, Any]) -> Self:
        return replace(self, columns=columns, reference=_reference_in(columns), reference_column="")


@dataclass(frozen=True, slots=True)
class Generation:
    """How a response was sampled, which a reward function written for another trainer may need."""

    prompt_ids: list[int]
    ids: list[int]
    """Those that the policy wrote, in all its turns."""
    text: str
    """Decoded without special tokens, unstripped and uncut. For an episode, its flat text."""
    messages: tuple[Message, ...] = ()
    """An episode's, with their reasoning even where scorers aren't shown it."""


@dataclass(frozen=True, slots=True)
class Outcome:
    """What came of an episode with tools or an environment."""

    row: Task
    """The task as the data has it, before the environment added its tools and its text."""
    reward: float | None
    """The environment's own, if it gives one."""
    turns: int
    tool_calls: int
    tool_errors: int
    """The replies that were errors, or were cut."""
    instance: Any
    """The user's environment as the episode left it, or None if there were only tools."""


@dataclass(frozen=True, slots=True)
class Transcript:
    """A task, and the messages that followed it."""

    task: Task
    messages: tuple[Message, ...]
    finished: bool = True
    """False if the last message was cut off."""
    context_only: tuple[int, ...] = ()
    """The indices of assistant messages that aren't the policy's, and so are never trained on."""
    generation: Generation | None = field(default=None, compare=False)
    outcome: Outcome | None = field(default=None, compare=False)

    @classmethod
    def of(cls, task: Task, response: str | Iterable[Message], **fields: Any) -> Self:
        if isinstance(response, str):
            response = [Message(role="assistant", content=response)]
        return cls(task, tuple(response), **fields)

    def by_policy(self, index: int) -> bool:
        """Whether the policy wrote this message. A tool's or a user's reply never is."""
        return self.messages[index]["role"] == "assistant" and index not in self.context_only

    @property
    def is_plain(self) -> bool:
        """One assistant message, with no reasoning and no tool calls."""
        first = self.messages[0]
        return len(self.messages) == 1 and first["role"] == "assistant" and len(first) == 2

    @property
    def response(self) -> Response:
        return self.messages[0]["content"] if self.is_plain else list(self.messages)

    @property
    def text(self) -> str:
        """Every message as flat text, to compare, measure or show. It can't be parsed back."""
        if self.is_plain:
            return self.messages[0]["content"]
        return _with_roles(self.messages).removeprefix("assistant: ")

    def with_content(self, index: int, content: str) -> Self:
        """A copy in which one message says something else. Its tool calls and the rest stay."""
        messages = list(self.messages)
        messages[index] = {**messages[index], "content": content}
        return replace(self, messages=tuple(messages), generation=None, outcome=None)


@dataclass(frozen=True, slots=True)
class Preference:
    """Responses to one task, and their ranks. A lower rank is better; equal ranks tie."""

    task: Task
    responses: tuple[Transcript, ...]
    ranks: tuple[int, ...] | None = None
    id: str | int | None = None
    margin: float | None = None
    """By how much a better response should outscore a worse one."""
    votes: tuple[float, ...] | None = None
    """Votes for each response. A voter who calls a tie gives each half a vote."""
    tags: tuple[str, ...] = ()
    origin: str = field(default="", compare=False)
    """The file and line, for messages."""

    @classmethod
    def of(
        cls,
        prompt: Prompt,
        responses: Iterable[str | Iterable[Message]],
        ranks: tuple[int, ...] | None = None,
        **fields: Any,
    ) -> Self:
        task = Task.of(prompt)
        return cls(task, tuple(Transcript.of(task, each) for each in responses), ranks, **fields)

    @property
    def texts(self) -> list[str]:
        return [response.text for response in self.responses]

    def with_task(self, task: Task) -> Self:
        responses = tuple(replace(each, task=task) for each in self.responses)
        return replace(self, task=task, responses=responses)

    def pairs(self) -> list[tuple[int, int]]:
        """Indices (better, worse) of every two responses that don't tie."""
        ranks = self.ranks or ()
        return [
            (a, b) if ranks[a] < ranks[b] else (b, a)
            for a, b in combinations(range(len(ranks)), 2)
            if ranks[a] != ranks[b]
        ]


@dataclass(frozen=True, slots=True)
class Score:
    value: float | None
    """None is "no score", which is never 0."""
    parts: Mapping[str, float | None] = field(default_factory=dict)
    """The value of each ensemble member, or of each reward in a weighted sum."""
    explanation: str = ""
    """A chat model's reasons, or why there is no value."""
    disagreement: float | None = None
    """The standard deviation across an ensemble's members."""


class Responder(Protocol):
    def respond(self, tasks: Sequence[Task], *, seed: int, count: int = 1) -> list[Transcript]:
        """Sample `count` responses to each task, grouped by task."""


@dataclass(frozen=True, slots=True)
class TrainingSample:
    """A sequence to train a language model on. Any number of turns may alternate within it."""

    ids: Sequence[int]
    loss_mask: Sequence[bool]
    """True at the tokens that the policy wrote."""
    logprobs: Sequence[float] | None = None
    """The sampler's, for each token of the loss mask."""
    episode: int = 0
    """Samples of one transcript share it. A template that rewrites earlier turns makes several."""
    group: int = 0
    """Episodes of one task share it."""

    def __len__(self) -> int:
        return len(self.ids)


def as_messages(prompt: Prompt) -> list[Message]:
    return [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt


def columns_of(tasks: Sequence[Task]) -> dict[str, list[Any]]:
    """The tasks' columns as lists, with None where a task lacks one."""
    names = sorted({name for task in tasks for name in task.columns})
    return {name: [task.columns.get(name) for task in tasks] for name in names}


def values_of(scores: Iterable[Score]) -> list[float | None]:
    return [score.value for score in scores]


def _reference_in(columns: Mapping[str, Any]) -> Any:
    by_name = {"_".join(str(name).lower().split()): value for name, value in columns.items()}
    found = [by_name.get(name) for name in REFERENCE_COLUMNS]
    if isinstance(verl := columns.get("reward_model"), Mapping):
        found.append(verl.get("ground_truth"))
    return next((value for value in found if value is not None), None)


def _with_roles(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"{message['role']}: {message_text(message)}" for message in messages)


def message_text(message: Message) -> str:
    """Its reasoning, content and tool calls."""
    reasoning = message.get("reasoning_content")
    calls = [
        f"<tool_call>{json.dumps(call.get('function', call), ensure_ascii=False)}</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    parts = [reasoning and f"<think>{reasoning}</think>", message["content"], *calls]
    return "\n".join(filter(None, parts))
