"""Derives a command's flags from its options class."""

import inspect
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, get_origin, get_type_hints

from cyclopts import Group, Parameter
from pydantic import PlainValidator

from rewardsmith.core.options import Source, Topic, help_of, metadata_of, sections_of

_GROUPS = {topic: Group(topic.value, sort_key=n) for n, topic in enumerate(Topic)}
_FREE_TEXT = {"prompt", "response", "system", "stop", "vllm_args", "answer_format", "find"}
_COMMA_SEPARATED = {"vllm_gpus"}


def signature_of(cls: Any) -> inspect.Signature:
    """A signature for cyclopts in which nothing is required, since --config may supply it."""
    sections, output = sections_of(cls), _GROUPS[Topic.OUTPUT]
    config = Parameter(help="A TOML file of options. Flags override it.", group=output)
    json = Parameter(
        help="Print the result as one JSON object.", negative=(), group=output, show_default=False
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Signature(
        [
            *(_flag(cls, each, _GROUPS[topic]) for topic in sections for each in sections[topic]),
            inspect.Parameter(
                "config", keyword, default=None, annotation=Annotated[Path | None, config]
            ),
            inspect.Parameter("json", keyword, default=False, annotation=Annotated[bool, json]),
        ]
    )


def _flag(cls: Any, option: inspect.Parameter, group: Group) -> inspect.Parameter:
    required = option.default is option.empty
    positional = option.kind is not option.KEYWORD_ONLY
    is_source = option.annotation is Source
    settings = Parameter(
        help=help_of(cls, option.name) + " [required]" * required,
        group=group.name if positional else group,  # cyclopts has its own "Arguments" group.
        negative=None if option.default is True or option.annotation == bool | None else (),
        consume_multiple=is_source,
        show_default=not (required or option.default in (None, ()) or option.default is False),
        # A response such as "- one" or '["a"]' is text, not a flag or a list.
        allow_leading_hyphen=option.name in _FREE_TEXT,
        json_list=False,
    )
    # Constraints are left to `build`, which gives a better error message.
    is_split_later = is_source or option.name in _COMMA_SEPARATED
    parsed: Any = list[str] if is_split_later else _unconstrained(option.annotation)
    return option.replace(
        kind=option.POSITIONAL_ONLY if positional else option.kind,
        default=None if required else option.default,
        annotation=Annotated[parsed | None, settings],
    )


def _unconstrained(annotation: Any) -> Any:
    bare = get_type_hints(SimpleNamespace(__annotations__={"value": annotation}))["value"]
    if any(isinstance(each, PlainValidator) for each in metadata_of(annotation)):
        return tuple[str, ...] if get_origin(bare) is tuple else str  # `build` makes the object.
    return bare
