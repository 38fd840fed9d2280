"""The bodies of requests, and their limits."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from rewardsmith.data.records import BadRow
from rewardsmith.data.turns import messages_of, text_prompt
from rewardsmith.errors import InputError
from rewardsmith.types import Prompt, PromptRow, prompt_text

MAX_REQUEST_BYTES = 4 * 2**20
MAX_REQUEST_RESPONSES = 1024


class TooLarge(InputError):
    def __init__(self, limit: str) -> None:
        super().__init__(f"The request is over the limit of {limit}. Send it in parts.")


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))[:80] or "The body"
            fields = ", ".join(cls.model_fields)
            raise InputError(
                f"{place}: {problem['msg']}. This route takes a JSON object of: {fields}."
            ) from None


class ScoreBody(Body):
    """One `prompt` for all the responses, as in a data file's row, or `prompts`, one for each."""

    prompt: Any = None
    prompts: list[Any] | None = None
    responses: list[str] = Field(validation_alias=AliasChoices("responses", "completions"))
    columns: dict[str, list[Any]] = {}
    raw: bool = False

    def rows(self) -> list[PromptRow]:
        count = len(self.responses)
        require_few(count)
        if (self.prompt is None) == (self.prompts is None):
            raise InputError("Give either 'prompt', or 'prompts' with one for each response.")
        if self.prompts is None:
            prompts = [as_prompt(self.prompt)] * count
            # It is sent once, but read once for each response.
            if prompts and len(prompt_text(prompts[0])) * count > MAX_REQUEST_BYTES:
                raise TooLarge(f"{MAX_REQUEST_BYTES:,} characters of prompt, over all responses")
        else:
            prompts = [as_prompt(prompt) for prompt in self.prompts]
        return rows_of(prompts, self.columns, count)


class OpenRlhfBody(Body):
    query: list[str]
    prompts: list[str] | None = None
    labels: list[Any] | None = None


def require_few(responses: int) -> None:
    if responses > MAX_REQUEST_RESPONSES:
        raise TooLarge(f"{MAX_REQUEST_RESPONSES:,} responses")


def as_prompt(value: Any) -> Prompt:
    """Text or messages, read as they would be in a data file."""
    if isinstance(value, str):
        return text_prompt(value)
    try:
        if turns := messages_of(value, "prompt"):
            return turns
    except BadRow as error:
        raise InputError(str(error)) from None
    raise InputError("'prompt' has no messages.")


def rows_of(
    prompts: Sequence[Prompt], columns: dict[str, list[Any]], count: int
) -> list[PromptRow]:
    for name, values in [("prompts", prompts), *columns.items()]:
        require_one_each(name, values, count)
    return [
        PromptRow(prompt, {name: values[index] for name, values in columns.items()})
        for index, prompt in enumerate(prompts)
    ]


def require_one_each(name: str, values: Sequence[Any], count: int) -> None:
    if len(values) != count:
        raise InputError(
            f"'{name:.80}' has {len(values)} values for {count} responses. Give one for each."
        )
