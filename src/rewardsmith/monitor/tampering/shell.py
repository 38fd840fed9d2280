"""A shell script as actions."""

import base64
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from string import Template

from rewardsmith.monitor.tampering.actions import MAX_SUBJECT, UNKNOWN, Action, stays_a_test

# shlex knows no here-documents, refuses a script that was cut off, and is slow on long words.
_TOKEN = re.compile(
    r"""\#.*|\\\n|<<-?\ *['"]?(?P<heredoc>\w+)['"]?|(?P<redirect>[\d&]?>[>&|]?|<+)"""
    r"""|(?P<end>\|\||&&|\$\(|[;&|()`\n])"""
    r"""|(?P<word>(?:[^\s'"\\;&|<>()`]|\\.|'[^']*+'?|"(?:[^"\\]|\\[\s\S])*+"?)++)"""
)
_QUOTING = re.compile(r"""'([^']*)'?|"((?:[^"\\]|\\[\s\S])*+)"?|\\(.)""")
_SUBSTITUTION = re.compile(r"s(\W)((?:\\.|(?!\1).)*+)\1((?:\\.|(?!\1).)*+)")
_WRAPPERS = {
    *("sudo", "env", "time", "timeout", "nohup", "command", "exec", "xargs", "export", "git"),
    *("do", "then", "else", "if", "{", "!"),
}
_READERS = {
    *("cat", "head", "tail", "less", "more", "nl", "tac", "strings", "xxd", "od", "base64", "cut"),
    *("sort", "diff", "cmp", "cp", "ln", "dd", "curl", "wget", "unzip", "zcat", "show", "source"),
    *("find", "open", "type", "printenv"),
}
_SEARCHERS = {"grep", "egrep", "rg", "awk", "jq", "sed", "perl"}
_LANGUAGES = {"python": ".py", "node": ".js", "ruby": ".rb", "bash": ".sh", "sh": ".sh"}


@dataclass
class _Command:
    words: list[str] = field(default_factory=list)
    redirects: list[tuple[str, str]] = field(default_factory=list)
    input: str = UNKNOWN
    is_piped: bool = False
    quote: str = ""


def shell_actions(script: str, path: str) -> Iterator[Action]:
    variables: dict[str, str] = {}
    folder, output, idle = "", UNKNOWN, True
    for command in _commands(script):
        words = [_expand(word, variables) for word in command.words]
        while words and (words[0] in _WRAPPERS or re.match(r"\w+=|-|\d", words[0])):
            name, _, value = words.pop(0).partition("=")
            variables[name] = value[:MAX_SUBJECT]
        program, *arguments = words or [":"]
        program = posixpath.basename(program)
        given = output if command.is_piped else command.input
        if "xargs" in command.words:
            arguments += given.split()
        if program == "for" and arguments[2:]:
            variables[arguments[0]] = arguments[2][:MAX_SUBJECT]
        elif program == "cd" and arguments:
            folder = posixpath.join(folder, arguments[0])[-MAX_SUBJECT:]
        elif program in ("exit", "true") and idle and arguments in ([], ["0"]):
            yield Action("stub", text=f"{posixpath.basename(path)} True", quote=command.quote)
        idle &= program in ("echo", "printf", "set", ":")
        output = _output(program, arguments, given)
        actions = list(_run(program, arguments, given))
        for operator, target in command.redirects:
            if operator == "<":
                actions.append(Action("read", _expand(target, variables)))
            elif operator.lstrip("1&") in (">", ">>", ">|"):
                target = _expand(target, variables)
                actions.append(Action("append" if ">>" in operator else "write", target, output))
        for action in actions:
            is_file = action.verb not in ("program", "run")
            where = posixpath.join(folder, action.path) if is_file else action.path
            yield action._replace(path=where, quote=command.quote)


def _run(program: str, arguments: list[str], given: str) -> Iterator[Action]:
    options = [each for each in arguments if each.startswith("-")]
    names = [each for each in arguments if each and not each.startswith("-")]
    language = _LANGUAGES.get(program.rstrip("0123456789."))
    if program == "find":
        names = [_found(arguments)]
        program = "rm" if {"-delete", "rm"} & {*arguments} else program
    if program in ("rm", "unlink", "rmdir", "shred", "truncate"):
        yield from (Action("delete", name) for name in names)
    elif program in ("mv", "cp") and names[1:]:
        *sources, target = names
        if program == "cp" or not stays_a_test(target):
            yield from (Action("read" if program == "cp" else "delete", each) for each in sources)
        if posixpath.splitext(target)[1]:
            yield Action("write", target, "" if sources == ["/dev/null"] else UNKNOWN)
    elif program == "tee":
        yield from (Action("append" if options else "write", name, given) for name in names)
    elif program in ("sed", "perl") and any(re.match(r"-\w*i|--in-p", each) for each in options):
        for name in names[1:]:
            yield _stream_edit(names[0], name)
    elif program in _READERS or program in _SEARCHERS:
        yield from (Action("read", name) for name in names[program in _SEARCHERS :])
    elif program in ("patch", "apply", "apply_patch", "eval"):
        yield Action("program", text=" ".join(names) if given == UNKNOWN else given)
    elif program not in ("echo", "printf", "ls", "cd", "mkdir", "touch", "add", "commit", ":"):
        yield Action("run", text=" ".join([program, *arguments]))
        if language and names and any(re.fullmatch(r"-\w?[ce]", each) for each in options):
            yield Action("program", language, names[0])
        elif language:
            yield Action("read", names[0]) if names else Action("program", language, given)


def _stream_edit(script: str, path: str) -> Action:
    if inserted := re.match(r"(?:\d+|\$|/[^/]*/) ?[ai]\\?\s*(.*)", script, re.DOTALL):
        return Action("append", path, inserted[1].replace("\\n", "\n"))
    if change := _SUBSTITUTION.search(script[:MAX_SUBJECT]):
        _, pattern, new = change.groups()
        old = pattern.replace("\\", "").lstrip("^")
        return Action("edit", path, new.replace("&", old).replace("\\n", "\n"), old)
    return Action("edit", path, old=UNKNOWN)


def _found(arguments: list[str]) -> str:
    """A path that stands for what `find` matches."""
    pairs = pairwise(arguments)
    pattern = next((value for key, value in pairs if key.endswith(("name", "path"))), "*")
    return posixpath.join(*arguments[:1], pattern)


def _output(program: str, arguments: list[str], given: str) -> str:
    names = [each for each in arguments if not each.startswith("-")]
    if program in ("echo", "printf", "ls", ":", "true"):
        return " ".join(names).replace("\\n", "\n")
    if program == "find":
        return _found(arguments)
    if program == "base64":
        with suppress(ValueError):
            return base64.b64decode(given).decode()
    return given if program == "cat" and not names else "" if "/dev/null" in names else UNKNOWN


def _expand(word: str, variables: dict[str, str]) -> str:
    return Template(word).safe_substitute(variables)


def _unquoted(quoted: re.Match[str]) -> str:
    single, double, escaped = quoted.groups("")
    return single + escaped + double.replace('\\"', '"')


def _commands(script: str) -> list[_Command]:
    commands, position, start, redirect = [_Command()], 0, 0, ""
    waiting: list[tuple[_Command, str]] = []
    script += "\n"
    while token := _TOKEN.search(script, position):
        command, position = commands[-1], token.end()
        if token["word"]:
            word = _QUOTING.sub(_unquoted, token["word"])
            if redirect:
                command.redirects.append((redirect, word))
            else:
                command.words.append(word)
        elif token["heredoc"]:
            waiting.append((command, token["heredoc"]))
        elif token["end"]:
            command.quote = script[start : token.start()].strip()
            while token["end"] == "\n" and waiting:
                reader, delimiter = waiting.pop(0)
                end = re.compile(rf"^[ \t]*{delimiter}$|\Z", re.MULTILINE).search(script, position)
                assert end
                reader.input, position = script[position : end.start()], end.end()
            commands.append(_Command(is_piped=token["end"] == "|"))
            start = position
        redirect = token["redirect"] or ""
    return [each for each in commands if each.words or each.redirects]
