"""What the default demo prints as it goes."""

import inspect
import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.syntax import Syntax

from rewardsmith.core.options import flag
from rewardsmith.report.terminal.console import plain, stdout


def chapter(title: str, text: str) -> None:
    stdout.print(plain(f"\n{title}", "bold underline"), plain(text), sep="\n")


def print_source(path: Path) -> None:
    code = path.read_text(encoding="utf-8").strip()
    stdout.print(Syntax(code, "python", theme="ansi_dark", word_wrap=True, padding=(1, 0, 0, 2)))


def print_command(function: Callable[..., Any], *arguments: Any, **options: Any) -> None:
    """The command line that makes this call, without the options that have their defaults."""
    parameters = inspect.signature(function).parameters
    words = ["rewardsmith", *function.__name__.split("_"), *map(str, arguments)]
    for name, value in options.items():
        if value == parameters[name].default:
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), str(value)]
    # The terminal wraps it, so that a copy holds no line break of ours.
    stdout.print(plain(f"\n$ {shlex.join(words)}", "cyan"), soft_wrap=True)


@contextmanager
def only_warnings() -> Iterator[None]:
    """Every command logs the files that it reads and writes, which would bury the chapters."""
    logger = logging.getLogger("rewardsmith")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
