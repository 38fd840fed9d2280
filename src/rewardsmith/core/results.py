"""What all results have in common."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, GetPydanticSchema

from rewardsmith.core.storage import FORMAT_VERSION, require_known_version, write_text
from rewardsmith.core.types import Message, Prompt
from rewardsmith.errors import InputError

Verdict = Literal["pass", "warn", "fail"]
# Before Python 3.12, pydantic can't read the standard library's TypedDict.
StoredMessages = Annotated[list[Message], GetPydanticSchema(lambda _, of: of(list[dict[str, Any]]))]
StoredPrompt = Annotated[Prompt, GetPydanticSchema(lambda _, of: of(str | list[dict[str, Any]]))]
HTML_VIEWS: dict[type, Callable[[Any], str]] = {}
"""How a notebook shows each kind of result. A command adds its own when it is imported."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Stored(Record):
    """A record that is saved as a JSON file."""

    format_version: int = FORMAT_VERSION

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls._of(json.loads(path.read_bytes()), path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is missing or damaged: {error}") from error

    @classmethod
    def parse(cls, line: str, path: Path) -> Self:
        """One line of a JSONL file. Raises `ValueError` if it is damaged."""
        try:
            return cls._of({"format_version": 1} | json.loads(line), path)
        except TypeError as error:
            raise ValueError(error) from error

    @staticmethod
    def upgrade(content: dict[str, Any], path: Path) -> dict[str, Any]:
        """A format that has older versions sets this to its function in `runs.migrations`."""
        return content

    @classmethod
    def _of(cls, content: dict[str, Any], path: Path) -> Self:
        latest = cls.model_fields["format_version"].default
        require_known_version(content["format_version"], path, latest)
        return cls.model_validate(cls.upgrade(content, path) | {"format_version": latest})


def write_lines(path: Path, records: Iterable[Stored]) -> None:
    write_text(path, "".join(record.model_dump_json() + "\n" for record in records))


class Result(Record):
    """What a command returns, and prints with --json."""

    @property
    def failed(self) -> bool:
        """Whether the verdict is a failure, which is exit status 3."""
        return False

    def _repr_html_(self) -> str | None:
        view = next((HTML_VIEWS[cls] for cls in type(self).__mro__ if cls in HTML_VIEWS), None)
        return view(self) if view else None


class Finding(Record):
    code: str
    severity: Literal["info", "warn", "fail"]
    message: str
    """What was found, and its cause."""
    remedy: str = ""


def span(interval: tuple[float, float], spec: str = ".3f") -> str:
    return " to ".join(format(end, spec) for end in interval)


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    severities = {finding.severity for finding in findings}
    return "fail" if "fail" in severities else "warn" if "warn" in severities else "pass"
