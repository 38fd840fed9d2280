"""The base class of layouts, and the parsing steps that they share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardsmith.core.types import (
    TEMPLATE_COLUMN,
    Message,
    Preference,
    Prompt,
    Response,
    Task,
    Transcript,
    as_messages,
)
from rewardsmith.data.clean import PARTED, TRUNCATED
from rewardsmith.data.fields import Row, deserialised, plain_name
from rewardsmith.data.layouts.conversations import Divided, divide, shared_prefix
from rewardsmith.data.numbers import number_of
from rewardsmith.data.prompts import user_turns
from rewardsmith.data.records import (
    BadRow,
    describe,
    is_empty,
    require_few_responses,
    template_kwargs_of,
)
from rewardsmith.data.tools import definitions_of, with_tools
from rewardsmith.data.turns import (
    dialogue,
    flag_of,
    hh_text,
    hh_turns,
    is_conversation,
    is_hh_text,
    is_stored_turns,
    response_of,
    text_of,
    text_prompt,
    untrained_turns,
)

_TEMPLATED = re.compile(r"\s*(<[|\uff5c]|<s>|<bos>|<start_of_turn>|\[INST\])")
_FINISH_REASONS = {"stop": True, "tool_calls": True, "length": False}


class Layout(ABC):
    """Reads the rows of one table. It may remember them, to group them when the table ends."""

    @abstractmethod
    def name(self, row: Row) -> str | None:
        """The layout's display name if it matches this row, and otherwise None."""

    @abstractmethod
    def parse(self, row: Row) -> list[Preference]: ...

    def prompts(self, row: Row) -> list[Task]:
        return [preference.task for preference in self.parse(row)[:1]]

    def finish(self) -> Iterable[Preference]:
        return ()


def prompt_of(row: Row) -> Prompt:
    """The prompt column, with any system turn, tools, history and Alpaca-style input."""
    value, column = row.content("prompt"), row.fields.column("prompt")
    if isinstance(value, dict) and "messages" in value:  # OpenAI's "input".
        row.note_unused(value, ("messages", "tools"), column)
        tools = _tools(row, value.get("tools"), f"{column}.tools")
        prompt = with_tools(_prompt_value(row, value["messages"], column), tools)
    else:
        prompt = _prompt_value(row, value, column)
    if isinstance(prompt, str) and _input_adds_to_prompt(row) and row.has("input"):
        prompt = "\n".join(filter(None, [prompt, text_of(row["input"], "input")]))
    if row.has("history") and (history := _history(row)):
        prompt = history + as_messages(prompt)
    return with_context(row, prompt)


def with_context(row: Row, prompt: Prompt) -> Prompt:
    """The prompt with the system turn and the tool definitions from their own columns."""
    # Templated text already has both, and would be templated twice if it became a message.
    if isinstance(prompt, str) and _TEMPLATED.match(prompt):
        return prompt
    if row.has("system"):
        system = Message(role="system", content=text_of(row["system"], "system"))
        first = as_messages(prompt)[0]
        if first["role"] != "system":
            prompt = [system, *as_messages(prompt)]
        elif first["content"].strip() != system["content"].strip():
            row.account.unused.add(f"{row.fields.column('system')} (beside a system message)")
    if "tools" not in row.fields:
        return prompt
    return with_tools(prompt, _tools(row, row["tools"], row.fields.column("tools")))


def task_in(row: Row, prompt: Prompt) -> Task:
    """The prompt's task, with the row's variables for the chat template."""
    task, variables = Task.of(prompt), template_kwargs_of(deserialised(row[TEMPLATE_COLUMN]))
    return replace(task, template_kwargs=variables) if variables else task


def _tools(row: Row, value: Any, column: str) -> list[dict[str, Any]] | None:
    if is_empty(value):
        return None
    tools = definitions_of(row.unpadded(value) if row.table.typed else deserialised(value))
    if tools is None:
        row.account.unused.add(f"{column} (which isn't a list of tool definitions)")
    return tools


def _prompt_value(row: Row, value: Any, column: str) -> Prompt:
    if isinstance(value, str):
        return text_prompt(value)
    if not is_conversation(value):
        return text_of(value, column)
    if turns := row.messages(value, column):
        return turns
    raise BadRow(f"'{column}' has no messages.")


def _input_adds_to_prompt(row: Row) -> bool:
    """A column called "prompt" is complete already; an instruction or a question may not be."""
    return "input" in row.fields.mapped or plain_name(row.fields.column("prompt")) != "prompt"


def _history(row: Row) -> list[Message]:
    history = row.items("history")
    if is_conversation(history):
        return row.messages(history, "history")
    if not all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
        raise BadRow(f"'history' must hold [question, answer] pairs, not {describe(history)}.")
    return dialogue([text_of(text, "history") for text in exchange] for exchange in history)


def preference_of(
    row: Row,
    sides: Sequence[tuple[str, Any]],
    ranks: Sequence[int] | None,
    votes: Sequence[float] | None = None,
    prompt: Prompt | None = None,
    finished: Sequence[bool] | None = None,
) -> Preference:
    """A row's preference. Each side is a column's name, and a response or a whole conversation."""
    require_few_responses(len(sides))
    if prompt is None and "prompt" in row.fields and not _has_implicit_prompt(row, sides):
        prompt = prompt_of(row)
    values = [value for _, value in sides]
    diverged = False
    responses: Sequence[Response]
    if prompt is not None and any(map(is_stored_turns, values)):
        responses = [response_of(_answer_turns(row, *side)) for side in sides]
    elif any(map(is_conversation, values)) or _are_hh_texts(row, values, prompt):
        prompt, responses, diverged = _divide_conversations(row, prompt, sides)
    else:
        responses = [text_of(value, column) for column, value in sides]
        if prompt is None:
            prompt, responses = _divide_texts(row, responses)
    tags, margin = _tags(row), _margin(row)
    finished = finished or finished_of(row, len(sides))
    if not finished and TRUNCATED in tags:
        finished = [rank > min(ranks) for rank in ranks] if ranks else [False] * len(sides)
    if any(isinstance(value, int | float) for value in values):
        row.remark("not_text")
    task = task_in(row, prompt)
    each = zip(sides, responses, finished or [True] * len(sides), strict=True)
    return Preference(
        task,
        tuple(_transcript(task, *side, response, ended) for side, response, ended in each),
        None if ranks is None else tuple(ranks),
        id=_id(row),
        margin=margin,
        votes=None if votes is None else tuple(votes),
        tags=(*tags, PARTED) if diverged and PARTED not in tags else tags,
        origin=row.origin,
    )


def _transcript(task: Task, column: str, value: Any, response: Response, ended: bool) -> Transcript:
    """`response` is the end of the column's `value`, which may mark turns as context only."""
    if isinstance(response, str):
        response = [{"role": "assistant", "content": response}]
    if isinstance(value, str):
        return Transcript(task, tuple(response), ended)
    marked = (len(response) + index for index in untrained_turns(_unwrapped(value), column))
    return Transcript(task, tuple(response), ended, tuple(n for n in marked if n >= 0))


def finished_of(row: Row, count: int) -> list[bool] | None:
    """For each of the row's responses, whether it finished. None if the row doesn't say."""
    if not row.has("finished"):
        return None
    value = deserialised(row["finished"])
    given = value if isinstance(value, list) else [value]
    flags = [is_empty(each) or _FINISH_REASONS.get(str(each), flag_of(each)) for each in given]
    if len(flags) != count or None in flags:
        column = row.fields.column("finished")
        row.account.unused.add(f"{column} (which isn't true or false for each response)")
        return None
    return list(map(bool, flags))


def _unwrapped(value: Any) -> Any:
    return value["messages"] if is_stored_turns(value) else value


def ranks_of(values: Sequence[float], *, highest_wins: bool) -> list[int]:
    levels = sorted(set(values), reverse=highest_wins)
    return [levels.index(value) for value in values]


def _are_hh_texts(row: Row, values: Sequence[Any], prompt: Prompt | None) -> bool:
    """False for responses that start with "Human:" because the prompt asked for a dialogue."""
    if "responses" in row.fields or not all(map(is_hh_text, values)):
        return False
    return prompt is None or all(user_turns(prompt)[0].strip() in value for value in values)


def _has_implicit_prompt(row: Row, sides: Sequence[tuple[str, Any]]) -> bool:
    """Tables that mix explicit and implicit prompts leave the column null in some rows."""
    return row["prompt"] is None and all(is_conversation(v) or is_hh_text(v) for _, v in sides)


def _divide_conversations(
    row: Row, prompt: Prompt | None, sides: Sequence[tuple[str, Any]]
) -> Divided:
    tools: Sequence[dict[str, Any]] = ()
    if isinstance(prompt, list):  # Its turns are compared with the sides', which have no tools.
        task = Task.of(prompt)
        prompt, tools = list(task.messages), task.tools
    conversations = [
        _require_answer(hh_turns(value), column)
        if is_hh_text(value)
        else _answer_turns(row, column, value)
        for column, value in sides
    ]
    if (divided := divide(prompt, conversations)) is None:
        raise _no_prompt(row)
    for turns, response in zip(conversations, divided.responses, strict=True):
        if isinstance(response, str):  # Its message's other keys, such as a name, are dropped.
            keys = turns[-1].keys() - {"role", "content"}
            row.account.unused.update(f"a response's {key}" for key in keys)
    prompt, responses, diverged = divided
    if all(is_hh_text(value) for _, value in sides):
        responses = list(map(_as_written, responses))
    return Divided(with_context(row, with_tools(prompt, tools)), responses, diverged)


def _as_written(response: Response) -> Response:
    """In HH-RLHF, "Assistant:" straight after an assistant turn is the model's own text."""
    if isinstance(response, list) and all(turn["role"] == "assistant" for turn in response):
        return hh_text(response)
    return response


def _answer_turns(row: Row, column: str, value: Any) -> list[Message]:
    if is_conversation(value := _unwrapped(value)):
        return _require_answer(row.messages(value, column), column)
    return [Message(role="assistant", content=text_of(value, column))]


def _require_answer(turns: list[Message], column: str) -> list[Message]:
    """An agent's conversation may also end with the result of its last call."""
    if [turn["role"] for turn in turns if turn["role"] != "tool"][-1:] != ["assistant"]:
        raise BadRow(f"'{column}' must end with the assistant's turn, which is the response.")
    return turns


def _divide_texts(row: Row, texts: list[str]) -> tuple[Prompt, list[str]]:
    """TRL's implicit prompt: the words that every text starts with."""
    opening = shared_prefix(texts) if len(texts) > 1 else ""
    if not opening:
        raise _no_prompt(row)
    return with_context(row, opening), [text[len(opening) :] for text in texts]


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
    tags = listed_tags(row)
    for field in filter(row.has, ("subset", "domain")):
        if not isinstance(row[field], str | int):
            row.account.unused.add(row.fields.column(field))
        elif (tag := str(row[field]).strip()) not in tags:
            tags += (tag,)
    return tags


def listed_tags(row: Row) -> tuple[str, ...]:
    if not row.has("tags"):
        return ()
    value = row["tags"]
    if isinstance(value, str) and not value.startswith("["):
        return (value,)
    if isinstance(value, Mapping):
        return tuple(f"{key}={item}" for key, item in value.items())
    return tuple(map(str, row.items("tags") if isinstance(value, str | list) else [value]))
