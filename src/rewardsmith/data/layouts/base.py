"""What a layout is, and the steps that layouts share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rewardsmith.data.clean import PARTED
from rewardsmith.data.fields import Fields, Row, number_of, plain_name, require_few_responses
from rewardsmith.data.records import BadRow
from rewardsmith.data.split import first_user_turn
from rewardsmith.data.turns import (
    as_transcript,
    describe,
    is_conversation,
    is_transcript,
    messages_of,
    shared_opening,
    shared_turns,
    text_of,
    text_prompt,
    transcript_turns,
)
from rewardsmith.types import Message, Preference, Prompt, as_messages


class Layout(ABC):
    """Reads the rows of one table. It may remember them, to group them when the table ends."""

    @abstractmethod
    def name(self, row: Row) -> str | None:
        """What to call the layout of rows with these fields, or None if it isn't this one."""

    @abstractmethod
    def parse(self, row: Row) -> list[Preference]: ...

    def prompts(self, row: Row) -> list[Prompt]:
        return [preference.prompt for preference in self.parse(row)]

    def finish(self) -> Iterable[Preference]:
        return ()


def prompt_of(row: Row) -> Prompt:
    """The prompt column, with any system turn, history and Alpaca-style input."""
    prompt = _prompt_column(row)
    if isinstance(prompt, str) and row.has("input") and _input_adds_to_prompt(row.fields):
        prompt = "\n".join(filter(None, [prompt, text_of(row["input"], "input")]))
    if row.has("history") and (history := _history(row)):
        prompt = history + as_messages(prompt)
    return with_system(row, prompt)


def with_system(row: Row, prompt: Prompt) -> Prompt:
    if not row.has("system") or as_messages(prompt)[0]["role"] == "system":
        return prompt
    system = Message(role="system", content=str(text_of(row["system"], "system")))
    return [system, *as_messages(prompt)]


def _prompt_column(row: Row) -> Prompt:
    value, column = row.content("prompt"), row.fields.column("prompt")
    if isinstance(value, Mapping) and "messages" in value:  # OpenAI's "input".
        value = value["messages"]
    if isinstance(value, str):
        return text_prompt(str(value))
    if not is_conversation(value):
        return str(text_of(value, column))
    if turns := messages_of(value, column):
        return turns
    raise BadRow(f"'{column}' has no messages.")


def _input_adds_to_prompt(fields: Fields) -> bool:
    """A column called "prompt" is complete already; an instruction or a question may not be."""
    return "input" in fields.mapped or plain_name(fields.column("prompt")) != "prompt"


def _history(row: Row) -> list[Message]:
    history = row.items("history")
    if is_conversation(history):
        return messages_of(history, "history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
        raise BadRow(f"'history' must hold [question, answer] pairs, not {describe(history)}.")
    return [
        Message(role=role, content=str(text_of(text, "history")))
        for exchange in history
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def preference_of(
    row: Row,
    sides: Sequence[tuple[str, Any]],
    ranks: Sequence[int] | None,
    votes: Sequence[float] | None = None,
    prompt: Prompt | None = None,
) -> Preference:
    """A row's preference. Each side is a column's name, and a response or a whole conversation."""
    require_few_responses(len(sides))
    if prompt is None and "prompt" in row.fields and not _null_beside_conversations(row, sides):
        prompt = prompt_of(row)
    values = [value for _, value in sides]
    parted = False
    if any(map(is_conversation, values)) or _are_transcripts(row, values, prompt):
        prompt, responses, parted = _divide_conversations(row, prompt, sides)
    else:
        responses = [text_of(value, column) for column, value in sides]
        if prompt is None:
            prompt, responses = _divide_texts(row, responses)
    tags = _tags(row)
    return Preference(
        prompt,
        tuple(responses),
        None if ranks is None else tuple(ranks),
        id=_id(row),
        margin=_margin(row),
        votes=None if votes is None else tuple(votes),
        tags=(*tags, PARTED) if parted and PARTED not in tags else tags,
        origin=row.origin,
    )


def sides_of(row: Row, fields: Iterable[str]) -> list[tuple[str, Any]]:
    return [(row.fields.column(field), row.content(field)) for field in fields]


def ranks_of(values: Sequence[float], *, highest_wins: bool) -> list[int]:
    levels = sorted(set(values), reverse=highest_wins)
    return [levels.index(value) for value in values]


def _are_transcripts(row: Row, values: Sequence[Any], prompt: Prompt | None) -> bool:
    """As opposed to responses that start with "Human:" because a dialogue was asked for."""
    if "responses" in row.fields or not all(map(is_transcript, values)):
        return False
    return prompt is None or all(first_user_turn(prompt).strip() in value for value in values)


def _null_beside_conversations(row: Row, sides: Sequence[tuple[str, Any]]) -> bool:
    """Tables that mix explicit and implicit prompts leave the column null in some rows."""
    return row["prompt"] is None and all(is_conversation(v) or is_transcript(v) for _, v in sides)


def _divide_conversations(
    row: Row, prompt: Prompt | None, sides: Sequence[tuple[str, Any]]
) -> tuple[Prompt, list[str], bool]:
    """The prompt, the responses, and whether the sides part before their last turn."""
    conversations = [_turns(column, value) for column, value in sides]
    shared = shared_turns(conversations)
    endings = [turns[len(shared) :] for turns in conversations]
    if prompt is None and not shared:
        if min(map(len, conversations)) < 2:
            raise _no_prompt(row)
        prompt = conversations[0][:1]
    elif prompt is None or (shared and _repeats_prompt(shared, prompt)):
        system = [turn for turn in as_messages(prompt or "")[:1] if turn["role"] == "system"]
        prompt = with_system(row, shared if shared[0]["role"] == "system" else system + shared)
    elif shared:
        prompt = as_messages(prompt) + shared
    parted = any(len(turns) > 1 for turns in endings)
    return prompt, [as_transcript(turns) for turns in endings], parted


def _repeats_prompt(shared: list[Message], prompt: Prompt) -> bool:
    """Whether the sides are whole conversations, rather than what follows the prompt."""
    return shared[0]["role"] != "assistant" and as_messages(prompt)[-1]["role"] != "assistant"


def _turns(column: str, value: Any) -> list[Message]:
    if is_conversation(value):
        turns = messages_of(value, column)
    elif is_transcript(value):
        turns = transcript_turns(value)
    else:
        turns = [Message(role="assistant", content=text_of(value, column))]
    if not turns or turns[-1]["role"] != "assistant":
        raise BadRow(f"'{column}' must end with the assistant's turn, which is the response.")
    return turns


def _divide_texts(row: Row, texts: list[str]) -> tuple[str, list[str]]:
    """TRL's implicit prompt: the words that every text starts with."""
    opening = shared_opening(texts) if len(texts) > 1 else ""
    if not opening:
        raise _no_prompt(row)
    return opening, [text[len(opening) :] for text in texts]


def _no_prompt(row: Row) -> BadRow:
    return BadRow(
        "There is no prompt column, and the responses don't start with a shared prompt. "
        f"The columns are: {', '.join(map(str, row.fields.columns))}. "
        "Add a prompt, or name its column with --columns prompt=NAME."
    )


def _id(row: Row) -> str | int | None:
    value = row["id"]
    return None if not row.has("id") else value if type(value) is int else str(value)


def _margin(row: Row) -> float | None:
    if not row.has("margin"):
        return None
    if (margin := number_of(row["margin"], "margin")) < 0:
        raise BadRow(f"'margin' is {margin:g}, but it is the better response's lead: 0 or more.")
    return margin


def _tags(row: Row) -> tuple[str, ...]:
    if not row.has("tags"):
        return ()
    value = row["tags"]
    if isinstance(value, str) and not value.startswith("["):
        return (value,)
    if isinstance(value, Mapping):
        return tuple(f"{key}={item}" for key, item in value.items())
    return tuple(map(str, row.items("tags") if isinstance(value, str | list) else [value]))
