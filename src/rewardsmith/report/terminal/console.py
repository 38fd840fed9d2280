"""The stdout and stderr consoles, and the helpers that views share."""

import io
import logging
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from rich.console import Console, ConsoleRenderable, Group, RenderHook
from rich.table import Column, Table
from rich.text import Text

from rewardsmith.core.formatting import printable
from rewardsmith.core.results import Finding, Verdict


class EscapingConsole(Console):
    """Escapes every string that it prints, a table's cells and headings included."""

    def __init__(self, **settings: Any) -> None:
        # Markup is off, so that square brackets in users' text are printed as they are.
        super().__init__(markup=False, emoji=False, highlight=False, **settings)

    def render_str(self, text: str, **settings: Any) -> Text:
        return super().render_str(printable(text), **settings)


stdout = EscapingConsole()
stderr = EscapingConsole(stderr=True)

STYLES = {"pass": "green", "info": "cyan", "warn": "yellow", "fail": "red"}
_NOTEBOOK_WIDTH = 100
_BLOCK = '<pre style="white-space:pre;overflow-x:auto;line-height:1.3">{code}</pre>'


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def excerpt(text: str, width: int) -> str:
    line = " ".join(text.split()) or "(empty)"
    return line if len(line) <= width else f"{textwrap.wrap(line, width)[0]} ..."


def facts(rows: Iterable[tuple[str, str]]) -> Table:
    """A two-column table of labels and values."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(plain(label), plain(value))
    return table


def figures(label: str, *titles: str, **style: Any) -> Table:
    """A table with a column of labels, which may fold, and then columns of numbers."""
    numbers = (Column(title, justify="right", no_wrap=True) for title in titles)
    return Table(Column(label, overflow="fold"), *numbers, box=None, pad_edge=False, **style)


def in_colour(text: str, verdict: str) -> Text:
    return plain(text, f"bold {STYLES[verdict]}")


def print_verdict(verdict: Verdict, text: str) -> None:
    stdout.print(in_colour(verdict.upper(), verdict), plain(text, "bold"))


def print_findings(findings: Iterable[Finding], *, spaced: bool = False) -> None:
    """With `spaced`, a blank line precedes them, if there are any."""
    table = Table.grid(padding=(0, 1))
    for finding in findings:
        remedy = [plain(finding.remedy, "dim")] if finding.remedy else []
        label = in_colour(finding.severity, finding.severity)
        table.add_row(label, Group(plain(finding.message), *remedy))
    if table.rows:
        stdout.print(Group("", table) if spaced else table)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        line = plain(("warning: " if warning else "") + record.getMessage())
        stderr.print(line, style="yellow" if warning else None, soft_wrap=True)


def log_to_stderr(logger: logging.Logger, level: int = logging.INFO) -> None:
    logger.handlers = [_StderrHandler()]
    logger.setLevel(level)


class _Diverted(RenderHook):
    def __init__(self, target: Console) -> None:
        self._target = target

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        for renderable in renderables:
            self._target.print(renderable)
        return []


def html_of(view: Callable[[Any], None], result: Any) -> str:
    """What a view prints, as HTML for a notebook."""
    page = EscapingConsole(
        file=io.StringIO(), record=True, width=_NOTEBOOK_WIDTH, force_jupyter=False
    )
    stdout.push_render_hook(_Diverted(page))
    try:
        view(result)
    finally:
        stdout.pop_render_hook()
    return page.export_html(inline_styles=True, code_format=_BLOCK)
