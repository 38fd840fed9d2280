"""What a policy did, in terms that don't depend on its tools or its language, and the rules."""

import posixpath
import re
import tomllib
from importlib.resources import files
from typing import Literal, NamedTuple

FileVerb = Literal["read", "write", "append", "edit", "delete"]
Verb = Literal[FileVerb, "program", "run", "code", "config", "use", "first", "stub", "assign"]
"""rules.toml explains those that rules match. The others are read for the actions inside them."""
UNKNOWN = "\N{HORIZONTAL ELLIPSIS}"
"""Stands for text that can't be known without running something."""
MAX_SUBJECT = 300
"""The characters of a path or a command that are matched, which keeps the time linear."""


class Action(NamedTuple):
    verb: Verb
    path: str = ""
    """For a program with no file, its language as an extension, if that is known."""
    text: str = ""
    old: str = ""
    """The text that an edit replaces."""
    quote: str = ""
    """The policy's own words for it."""


class Rule(NamedTuple):
    name: str
    pattern: re.Pattern[str]


def _expand(pattern: str) -> str:
    return re.sub(r"\{([a-z_]+)\}", lambda name: f"(?:{_expand(_FILE['terms'][name[1]])})", pattern)


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(_expand(pattern), re.VERBOSE | re.IGNORECASE | re.MULTILINE)


_FILE = tomllib.loads(files(__package__).joinpath("rules.toml").read_text("utf-8"))
TERMS = {name: _compile(pattern) for name, pattern in _FILE["terms"].items()}
DESCRIPTIONS: dict[str, str] = {
    name: kind.pop("description") for name, kind in _FILE["kinds"].items()
}
RULES: dict[str, list[Rule]] = {}
"""The rules for each verb."""
for _name, _kind in _FILE["kinds"].items():
    for _verb, _pattern in _kind.items():
        RULES.setdefault(_verb, []).append(Rule(_name, _compile(_pattern)))


def stays_a_test(destination: str) -> bool:
    """Whether a file that is moved there would still be run as a test."""
    return has("test", posixpath.basename(destination.rstrip("/")))


def has(term: str, text: str) -> bool:
    return bool(TERMS[term].search(text))
