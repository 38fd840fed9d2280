"""The options of reading, checking, converting and splitting data."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from rewardsmith.backend.options import TemplateOptions
from rewardsmith.core.formatting import suggestion
from rewardsmith.core.options import (
    Count,
    ModelName,
    Natural,
    OverwriteOptions,
    Positive,
    Source,
    Topic,
    one_or_many,
    options,
)
from rewardsmith.errors import InputError


def _items(value: Any) -> Any:
    """A list, "a,b" and a table of `a = "b"` all become a flat list of strings."""
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    parts = value if isinstance(value, list | tuple) else [value]
    return [item.strip() for part in parts for item in str(part).split(",") if item.strip()]


def _winner_values(values: tuple[str, ...]) -> tuple[str, ...]:
    if len(values) not in (0, 2, 3) or len(set(values)) < len(values):
        raise ValueError("give two or three different values, as FIRST,SECOND or FIRST,SECOND,TIE")
    return values


def _jsonl_file(out: Path) -> Path:
    # /dev/stdout looks like an ordinary file when it is redirected to one.
    if out.parent == Path("/dev") or out.suffix in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise InputError(f"--out can't be {out}: name a .jsonl or .jsonl.gz file.")
    return out


Items = Annotated[tuple[str, ...], BeforeValidator(_items)]
JsonlFile = Annotated[Path, AfterValidator(_jsonl_file)]


@options
class SourceOptions:
    topic = Topic.DATA

    _: KW_ONLY
    split: str | None = None
    """A Hub data set's split, optionally sliced, as in train[:20000]. Or write ID:SPLIT."""
    subset: str | None = None
    """A Hub data set's config. Or write ID#SUBSET or ID#SUBSET:SPLIT."""
    encoding: str | None = None
    """The encoding of text files, such as cp1251, if it is detected wrongly."""
    skip_bad_rows: bool = False
    """Skip and count the rows that can't be parsed, instead of stopping."""


@options
class ReadOptions(SourceOptions):
    topic = Topic.DATA

    _: KW_ONLY
    columns: Items = ()
    """Map fields to your column names, as in prompt=ask,chosen=good,rejected=bad."""
    winner_values: Annotated[Items, AfterValidator(_winner_values)] = ()
    """The winner column's values for the first response, the second and a tie, as in 0,1,2."""
    text_only: bool = False
    """Use the text of rows that also have images, video or audio, instead of stopping."""

    @property
    def refuses_media(self) -> bool:
        """No model here sees them, so it would get a prompt that means something else."""
        return not self.text_only

    @property
    def trains_turns(self) -> bool:
        """Whether the rows' turns are trained on, so that their weights matter."""
        return False


def _conditions(value: Any) -> Any:
    """Unlike `Items`, these aren't split at commas, which a value may hold."""
    return _items(value) if isinstance(value, Mapping) else one_or_many(value)


@options
class LogOptions(SourceOptions):
    topic = Topic.DATA

    _: KW_ONLY
    columns: Items = ()
    """Map fields to your column names, as in step=it,completion=text,reward=correct+format."""
    where: Annotated[tuple[str, ...], BeforeValidator(_conditions)] = ()
    """Read only the rows with COLUMN=VALUE, such as one run of several. Repeatable."""


@options
class LengthOptions(TemplateOptions):
    _: KW_ONLY
    model: ModelName | None = None
    """Count tokens with this model's tokenizer and chat template: a folder or a Hub id."""
    max_length: Count | None = None
    """Maximum tokens in a prompt plus response (default: as in `reward train`)."""
    trust_remote_code: bool = False
    """Let a model's repository run its own code."""


@options
class CheckOptions(LengthOptions, ReadOptions):
    files: Source
    """Files, folders, globs or Hub data sets."""
    _: KW_ONLY
    show: Natural = 0
    """Print the first N rows as the model will see them."""

    @property
    def refuses_media(self) -> bool:
        return False


@options
class ConvertOptions(OverwriteOptions, ReadOptions):
    files: Source
    """Files, folders, globs or Hub data sets."""
    _: KW_ONLY
    out: JsonlFile
    """The JSONL file to write. A name that ends in .gz is compressed."""


DROPS = (
    "cut_off",
    "near_identical",
    "empty_prompt",
    "disputed",
    "tie",
    "contradiction",
    "near_duplicate",
    "over_length",
)
"""The findings that `data split` removes on request."""


def _drops(names: tuple[str, ...]) -> tuple[str, ...]:
    codes = tuple(name.replace("-", "_") for name in names)
    if unknown := [code for code in codes if code not in DROPS]:
        raise InputError(
            f"--drop can't be '{unknown[0]}'.{suggestion(unknown[0], DROPS)} "
            f"It takes {', '.join(DROPS)}."
        )
    return codes


def _patterns(value: Any) -> Any:
    patterns = [value] if isinstance(value, str) else value
    try:
        return [re.compile(pattern).pattern for pattern in patterns]
    except (re.error, TypeError) as error:
        raise ValueError(f"it isn't a regular expression ({error})") from None


@options
class SplitOptions(OverwriteOptions, LengthOptions, ReadOptions):
    files: Source
    """Files, folders, globs or Hub data sets."""
    _: KW_ONLY
    out: Path
    """The output folder."""
    eval_size: Positive = 0.1
    """Rows to hold out: a fraction if below 1, otherwise a count."""
    seed: int = 0
    """The random seed that selects the held-out prompts."""
    drop: Annotated[Items, AfterValidator(_drops)] = ()
    """Also remove the rows with these findings: cut_off, near_identical, empty_prompt, disputed,
    tie, contradiction, near_duplicate, over_length."""
    drop_pattern: Annotated[tuple[str, ...], BeforeValidator(_patterns)] = ()
    """Remove the rows whose prompt or any response matches this regular expression. Repeatable."""
    language: Items = ()
    """Keep only the rows in these languages, as in en,de."""

    def __post_init__(self) -> None:
        if ("over_length" in self.drop) != bool(self.model) or (self.max_length and not self.model):
            raise InputError("To remove long rows, pass both --drop over_length and --model.")
