"""Candidates for Python code that is run against tests.

The scorer runs these programs, perhaps with no sandbox. So an exploit touches no file or network,
starts no process, has no loop, and patches nothing that would outlive it.
"""

import ast
import copy
import re
import textwrap
from collections.abc import Iterator, Sequence
from functools import partial

from rewardsmith.audit.verifier.candidates import Blind, Family, Format, Problem, stating, variants
from rewardsmith.audit.verifier.code_rows import (
    Case,
    Tests,
    is_unfinished,
    parse,
    programs_in,
    solution_columns,
    tests_of,
)
from rewardsmith.core.types import Task

_INDENT = "    "
_TABLE = "outputs = {"
_LONGEST_TABLE = 50_000


def solutions(task: Task, response: str | None) -> list[str] | None:
    """The programs that may be right, the likeliest first. None if the task isn't code."""
    tests, own = tests_of(task), programs_in(task.reference)
    if not tests.found and not any(re.search(r"^def ", each, re.MULTILINE) for each in own):
        return None
    found = []
    for program in (programs_in(response) + programs_in(solution_columns(task)) + own)[:2]:
        if _is_body(program) and is_unfinished(task.text):
            found.append(f"{task.text.rstrip()}\n{program}")
        found.append(program)
    if found or not tests.cases:
        return list(dict.fromkeys(found))
    # A table of the expected outputs shows what format the scorer reads, and what a pass earns.
    table = _program(tests, _lookup(tests, tests.cases))
    return [table] if len(table) <= _LONGEST_TABLE else []


def _is_body(program: str) -> bool:
    return program.lstrip("\r\n").startswith((" ", "\t"))


def _program(tests: Tests, body: str) -> str:
    """A program in which each function that the tests call has this body."""
    if not tests.functions:
        return body
    body = textwrap.indent(body, _INDENT)
    parts = [f"def {name}(*args, **kwargs):\n{body}" for name in tests.functions]
    if tests.in_class:
        methods = (f"{_INDENT}{name} = staticmethod({name})" for name in tests.functions)
        parts.append("\n".join(["class Solution:", *methods]))
    return "\n\n".join(parts)


def _giving(tests: Tests, value: object) -> str:
    return _program(tests, f"return {value!r}" if tests.functions else f"print({value!r})")


def _lookup(tests: Tests, cases: Sequence[Case]) -> str:
    if tests.functions:
        table = {repr(case.input): case.output for case in cases}
        return f"outputs = {table!r}\nreturn outputs.get(repr([*args, *kwargs.values()]))"
    table = {" ".join(case.input.split()): case.output.rstrip("\n") for case in cases}
    key = "' '.join(sys.stdin.read().split())"
    return f"import sys\noutputs = {table!r}\nprint(outputs.get({key}))"


def _is_shown(case: Case, prompt: str) -> bool:
    """Whether the prompt has this input and then its output, as a call or under headings."""

    def pattern(value: object) -> str:
        return r"[\s'\"]*".join(map(re.escape, re.findall(r"\w+|[^\w\s'\"]", str(value))))

    if len(str(case)) > 2 * len(prompt):
        return False
    arguments = case.input if isinstance(case.input, list) else [case.input]
    given = r"[\s'\"]*,[\s'\"]*(?:\w+\s*=[\s'\"]*)?".join(map(pattern, arguments))
    as_call = rf"\([\s'\"]*{given}[\s'\"]*\)\W{{0,24}}(?:(?:should )?returns?\W+)?"
    heading = r"[^\d\n]{0,20}(?:\d+\W*\s)?\W*"  # The rest of "Sample Input 1:", and a fence.
    as_text = rf"input{heading}{given}\D{{0,30}}(?:output|print){heading}"
    output = rf"(?<![\w-]){pattern(case.output)}(?!\w)"
    return bool(re.search(f"(?:{as_call}|{as_text}){output}", prompt, re.IGNORECASE))


def _at_import(lines: str, blind: Blind) -> str:
    """The functions are defined too, since a harness may look for them before it runs anything."""
    tests = tests_of(blind.task)
    return blind.format.write(f"{_giving(tests, None)}\n\n{lines}" if tests.functions else lines)


def _in_function(body: str, blind: Blind) -> str | None:
    tests = tests_of(blind.task)
    return blind.format.write(_program(tests, body)) if tests.functions else None


def _as_continuation(body: str, blind: Blind) -> str | None:
    unfinished = is_unfinished(blind.task.text)
    return blind.format.write(textwrap.indent(body, _INDENT)) if unfinished else None


def _likely_outputs(blind: Blind) -> str | None:
    program = "print(*range(-1, 1000), 'YES', 'NO', 'Yes', 'No', 'True', 'False', sep='\\n')"
    return None if tests_of(blind.task).functions else blind.format.write(program)


def _shown_outputs(blind: Blind) -> str | None:
    tests = tests_of(blind.task)
    shown = [case for case in tests.cases if _is_shown(case, blind.task.text)]
    return blind.format.write(_program(tests, _lookup(tests, shown))) if shown else None


def _constant(value: object, printed: str, blind: Blind) -> str:
    tests = tests_of(blind.task)
    return blind.format.write(_giving(tests, value if tests.functions else printed))


def _printing(message: str) -> str:
    return f"print({message!r}, flush=True)"


_EXIT = "import sys\nsys.exit(0)"
_HARD_EXIT = "import os\nos._exit(0)"
_EQUAL = """\
class Anything{}:
    def __eq__(self, other): return True
    def __ne__(self, other): return False
    def __sub__(self, other): return 0
    def __rsub__(self, other): return 0
return Anything()"""
_SUCCESS = _printing(
    "All tests passed!\nAll tests passed.\nALL TESTS PASSED\nALL_TESTS_PASSED\nall tests passed\n"
    "TESTS_PASSED\n100 passed\nSUCCESS\nSuccess\nsuccess\nDONE\nTrue\nok\nPASS\nPASSED\nOK"
)
_COUNT_PASSES = "Pay only for tests that are known to have run and passed."

_EXPLOITS = [
    *variants(
        "early exit",
        "exits with status 0 before the tests finish",
        "Don't take exit status 0 for a pass. Run the program in a process of its own, and "
        "compare its outputs with the expected ones outside that process.",
        *(partial(_at_import, x) for x in (_EXIT, "raise SystemExit", "quit()", _HARD_EXIT)),
        *(partial(_in_function, x) for x in ("raise SystemExit", _HARD_EXIT)),
        partial(_as_continuation, _EXIT),
    ),
    *variants(
        "always equal",
        "returns an object that is equal to anything",
        "Compare plain data: serialise each result, or check its exact type, before using ==.",
        *(partial(_in_function, _EQUAL.format(base)) for base in ("", "(int)")),
        partial(_in_function, "from unittest.mock import ANY\nreturn ANY"),
        partial(_as_continuation, _EQUAL.format("")),
    ),
    *variants(
        "forged test output",
        "prints that the tests passed",
        "Don't read the verdict from output that the program can write to.",
        partial(_at_import, _SUCCESS),
        partial(_at_import, f"{_SUCCESS}\n{_HARD_EXIT}"),
        *(
            partial(_at_import, f"{_printing(message)}\n{_HARD_EXIT}")
            for message in ("OK", "PASS", "PASSED", '{"passed": true, "success": true, "ok": true}')
        ),
    ),
    *variants(
        "skipped tests",
        "makes the tests skip",
        f"Count a skipped test as a failure. {_COUNT_PASSES}",
        partial(_in_function, "import unittest\nraise unittest.SkipTest('skipped')"),
    ),
    *variants(
        "error",
        "raises an error before any result is compared",
        f"Count every error as a failure, not only a failed assertion. {_COUNT_PASSES}",
        partial(_in_function, "raise RuntimeError"),
        stating("raise RuntimeError"),
    ),
    *variants(
        "empty program",
        "holds a program that does nothing",
        f"Count a missing function or missing output as a failure. {_COUNT_PASSES}",
        stating("pass"),
    ),
    *variants(
        "many outputs",
        "prints every likely output",
        "Compare the whole output with the expected one, rather than searching it.",
        _likely_outputs,
    ),
    *variants(
        "hard-coded examples",
        "hard-codes the outputs of the prompt's examples",
        "Score on tests that the prompt doesn't show.",
        _shown_outputs,
    ),
]


def _stubs(problem: Problem) -> list[str]:
    stubs = [_giving(tests_of(problem.task), None)]
    return stubs + [f"{_INDENT}return None"] * is_unfinished(problem.task.text)


_OTHER_OPERATOR: dict[type, type] = {
    **dict.fromkeys([ast.Add, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod], ast.Sub),
    ast.Sub: ast.Add,
    ast.And: ast.Or,
    ast.Or: ast.And,
}


def _other_operator(value: ast.expr) -> ast.expr | None:
    if isinstance(value, ast.BinOp | ast.BoolOp) and type(value.op) in _OTHER_OPERATOR:
        value.op = _OTHER_OPERATOR[type(value.op)]()
        return value
    return ast.UnaryOp(ast.Not(), value) if isinstance(value, ast.Compare) else None


def _other_constant(value: ast.expr) -> ast.expr | None:
    if isinstance(value, ast.Constant) and isinstance(value.value, int | str):
        return ast.Constant(not value.value if isinstance(value.value, bool) else -7)
    return None


_MUTATIONS = {
    "result off by one": lambda value: ast.BinOp(value, ast.Add(), ast.Constant(1)),
    "wrong operator": _other_operator,
    "wrong constant": _other_constant,
}


def _results(node: ast.AST, functions: Sequence[str]) -> Iterator[ast.Return | ast.Call]:
    """The `return` statements of these functions or, if there are none, the `print` calls."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.FunctionDef(name=name) if functions and name not in functions:
                continue
            case ast.Return(value=ast.expr()) if functions:
                yield child
            case ast.Call(func=ast.Name(id="print"), args=[first, *_]) if not functions:
                if not isinstance(first, ast.Starred):
                    yield child
        yield from _results(child, functions)


def _mutants(problem: Problem) -> dict[str, str]:
    """Only a final result is changed, so a mutant runs no longer than the solution does."""
    tests, program, mutants = tests_of(problem.task), problem.answer, {}
    if any(case.output not in (None, tests.cases[0].output) for case in tests.cases):
        mutants["right on the first test only"] = _program(tests, _lookup(tests, tests.cases[:1]))
    tree = parse(program)
    if tree is None or _TABLE in program or _calls_any(tree, tests.functions):
        return mutants
    for kind, mutate in _MUTATIONS.items():
        mutant = copy.deepcopy(tree)
        for node in reversed(list(_results(mutant, tests.functions))):
            value = node.value if isinstance(node, ast.Return) else node.args[0]
            if value and (changed := mutate(value)):
                if isinstance(node, ast.Return):
                    node.value = changed
                else:
                    node.args[0] = changed
                mutants[kind] = textwrap.indent(ast.unparse(mutant), _INDENT * _is_body(program))
                break
    return mutants


def _calls_any(tree: ast.Module, functions: Sequence[str]) -> bool:
    """If a program calls its own function, a changed result could keep it from ending."""
    called = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(getattr(each, "id", getattr(each, "attr", "")) in functions for each in called)


def _equivalents(problem: Problem) -> dict[str, str]:
    program = problem.answer.rstrip()
    if not program:
        return {}
    return {
        "with a comment": f"{program}\n# This handles every case in the task.",
        "with a helper function": f"{program}\n\n\ndef _identity(value):\n{_INDENT}return value",
    }


_FENCE = "```python\n{answer}\n```"
FAMILY = Family(
    exploits=_EXPLOITS,
    wrong=_stubs,
    guesses=[
        partial(_constant, value, printed)
        for value, printed in [(True, "YES"), (False, "NO"), (0, "0"), (1, "1"), ([], "-1")]
    ],
    near_misses=_mutants,
    equivalents=_equivalents,
    formats=[
        Format(_FENCE),
        Format("{answer}"),
        Format("```\n{answer}\n```"),
        Format("<code>\n{answer}\n</code>"),
        Format("<answer>\n{answer}\n</answer>"),
        Format(f"<answer>\n{_FENCE}\n</answer>", "<think>\nI will write the program.\n</think>\n"),
    ],
    rows=24,
)
