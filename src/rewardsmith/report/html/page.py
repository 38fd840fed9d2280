"""Renders the templates in `templates/`, which extend `base.html` and may import `parts.html`.

Everything is escaped unless it is `Markup`, which only `plots.svg` makes.
"""

import functools
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from rewardsmith.results.base import span
from rewardsmith.storage import write_text


def render(template: str, **values: Any) -> str:
    page = _environment().get_template(template).render(**values)
    return page.encode(errors="replace").decode()  # Half a surrogate pair can't be written.


def write_page(path: Path, template: str, **values: Any) -> None:
    write_text(path, render(template, **values))


def _number(value: float | None, spec: str = ".3f") -> str:
    """`{{ value | number("+.2f") }}`, with a dash for what wasn't measured."""
    return "\N{EN DASH}" if value is None else format(value, spec)


def _span(interval: tuple[float, float] | None, spec: str = ".3f") -> str:
    return span(interval, spec) if interval else _number(None)


@functools.cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, span=_span)
    return environment
