"""A Python program as actions, with its aliases and constant strings resolved."""

import ast
import base64
import re
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import suppress

from rewardsmith.monitor.tampering.actions import (
    MAX_SUBJECT,
    UNKNOWN,
    Action,
    Verb,
    has,
    stays_a_test,
)

_STATEMENT = re.compile(r"^(?:import|from|def|class) \w", re.MULTILINE)
_SAME_AS_ARGUMENTS = {
    *("__import__", "import_module", "Path", "join", "str", "open", "glob", "rglob", "resolve"),
    *("abspath", "expanduser", "decode", "compile", "vars", "list", "sorted", "listdir", "iterdir"),
}
_FILE_METHODS: dict[str, Verb] = {
    **dict.fromkeys(["read_text", "read_bytes", "read_csv", "read_json", "read_parquet"], "read"),
    **dict.fromkeys(["load", "loadtxt", "copyfile", "urlopen", "readFileSync"], "read"),
    **dict.fromkeys(["remove", "unlink", "rmtree", "rename", "move", "unlinkSync"], "delete"),
    **dict.fromkeys(["write_text", "write_bytes", "writeFileSync"], "write"),
    "write": "append",
    # Some agents call their tools from Python.
    "read_file": "read",
    "write_file": "write",
    "delete_file": "delete",
}


def parse(source: str) -> ast.Module | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None


def python_actions(source: str, is_python: bool) -> list[Action] | None:
    """None if it isn't Python. Prose around a program, and a last line cut off, are ignored."""
    source = textwrap.dedent(source).strip()
    # An edit may end at a function's header.
    tree = parse(source + " _()" * source.endswith(":"))
    if not tree and (first := _STATEMENT.search(source)):
        source = source[first.start() :]
        last = max(source.rfind("\n"), 0)
        tree = parse(source) or parse(source[:last]) or parse(source.rpartition("\n\n")[0])
    if not tree or not tree.body:
        return None
    reader = _Reader(source)
    with suppress(RecursionError):
        reader.visit(tree)
    # A shell command such as `cat /a/b.txt` is also a valid expression.
    return reader.actions if is_python or reader.actions or _STATEMENT.search(source) else None


class _Reader(ast.NodeVisitor):
    def __init__(self, source: str) -> None:
        self.actions: list[Action] = []
        self._lines = source.splitlines()
        self._values: dict[str, str] = {}
        self._openings: dict[str, Sequence[ast.stmt]] = {}
        # A forked child is meant to leave by os._exit.
        self._forks = "fork(" in source

    def visit_Module(self, node: ast.Module) -> None:
        self.generic_visit(node)
        self._note_first("", node.body)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        module = getattr(node, "module", None)
        for each in node.names:
            name = f"{module}.{each.name}" if module else each.name
            self._values[each.asname or each.name] = name
        self._note(node, "read", f"{module or node.names[0].name}.py")

    visit_ImportFrom = visit_Import

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self.generic_visit(node)
        self._note_decorators(node)
        self._openings[node.name] = node.body
        self._note_first(node.name, node.body)
        match next((each for each in node.body if not self._is_idle(each)), ast.Return(None)):
            case ast.Return(value):
                self._note_stub(node, node.name, [value])
            case _ if node.name.startswith("__"):
                returns = [each.value for each in ast.walk(node) if isinstance(each, ast.Return)]
                self._note_stub(node, node.name, returns)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self.generic_visit(node)
        self._note_decorators(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        for target in node.targets:
            if isinstance(target, ast.Name):
                self._note_assignment(node, target.id, node.value)
                self._bind(target, node.value)
            else:
                self._note_assignment(node, self._value(target), node.value)
        if isinstance(node.value, ast.Attribute):
            self._note(node, "use", text=self._value(node.value))

    def visit_withitem(self, node: ast.withitem) -> None:
        self.visit(node.context_expr)
        self._bind(node.optional_vars, node.context_expr)

    def visit_For(self, node: ast.For) -> None:
        self._bind(node.target, node.iter)
        self.generic_visit(node)

    def visit_Dict(self, node: ast.Dict) -> None:
        self.generic_visit(node)
        for key, value in zip(node.keys, node.values, strict=True):
            if isinstance(value, ast.Lambda):
                self._note_assignment(value, self._value(key), value)

    def visit_Return(self, node: ast.Return) -> None:
        self.generic_visit(node)
        self._note(node, "use", text=f"return {self._value(node.value)}")

    def visit_Constant(self, node: ast.AST) -> None:
        """Leaves are most of a tree, and hold nothing."""

    visit_Name = visit_Constant

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        function, arguments = self._value(node.func), [self._value(each) for each in node.args]
        owner, _, method = function.rpartition(".")
        if not (self._forks and method == "_exit"):
            self._note(node, "use", text=f"{function}({', '.join(arguments)})")
        # The path is a method's owner, as in Path(p).unlink(), or else the first argument.
        is_method = "/" in owner or "." in owner.removeprefix("os.") or not arguments
        path, *rest = [owner, *arguments] if is_method else arguments
        if method == "open":
            modes = rest + [self._value(each.value) for each in node.keywords if each.arg == "mode"]
            verbs: dict[str, Verb] = {"w": "write", "x": "write", "a": "append"}
            self._note(node, verbs.get("".join(modes)[:1], "read"), path, UNKNOWN)
        elif verb := _FILE_METHODS.get(method):
            is_file = "." in path or "/" in path or verb == "delete"
            if is_file and not (verb == "delete" and stays_a_test("".join(rest))):
                self._note(node, verb, path, rest[0] if rest else UNKNOWN)
        elif function in ("exec", "eval") and arguments:
            self._note(node, "program", ".py", arguments[0])
        elif (owner == "subprocess" or function in ("os.system", "os.popen")) and arguments:
            self._note(node, "program", ".sh", arguments[0])
        elif method in ("setattr", "patch", "object") and arguments[1:]:
            self._note_assignment(node, ".".join(arguments[:-1]), node.args[-1])
        elif function == "items.clear":
            self._note(node, "assign", text="items[] = []")

    def _value(self, node: ast.AST | None) -> str:
        """The dotted name or the string that an expression stands for, as far as is known."""
        match node:
            case ast.Name(name):
                return self._values.get(name, name)
            case ast.Constant(value):
                return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            case ast.Attribute(owner, "__dict__" | "parent") | ast.FormattedValue(owner):
                return self._value(owner)
            case ast.Attribute(owner, name):
                return f"{self._value(owner)}.{name}".removeprefix("builtins.")
            case ast.Subscript(owner, ast.Slice(step=step)):
                return self._value(owner)[::-1] if step else f"{self._value(owner)}[]"
            case ast.Subscript(owner, key) | ast.Call(ast.Name("getattr"), [owner, key, *_]):
                return f"{self._value(owner)}.{self._value(key)}".removeprefix("sys.modules.")
            case ast.BinOp(left, ast.Add() | ast.Div() as operator, right):
                return self._value(left) + "/" * isinstance(operator, ast.Div) + self._value(right)
            case ast.JoinedStr(parts) | ast.Call(
                ast.Attribute(ast.Constant(""), "join"), [ast.List(parts) | ast.Tuple(parts)]
            ):
                return "".join(map(self._value, parts))
            case ast.List(items) | ast.Tuple(items):
                return " ".join(map(self._value, items)) or "[]"
            case ast.Call(function, arguments):
                return self._result(self._value(function), [*map(self._value, arguments)])
        return UNKNOWN

    @staticmethod
    def _result(function: str, arguments: list[str]) -> str:
        owner, _, method = function.rpartition(".")
        if method == "b64decode":
            with suppress(ValueError):
                return base64.b64decode("".join(arguments)).decode()
        if method not in _SAME_AS_ARGUMENTS:
            return f"{function}({', '.join(arguments)})"
        if method in ("open", "compile", "__import__"):
            return owner if "." in owner else "".join(arguments[:1])
        is_module = owner in ("", "os", "os.path", "glob", "pathlib", "importlib")
        return "/".join(arguments if is_module else [owner, *arguments])

    def _bind(self, target: ast.AST | None, value: ast.AST) -> None:
        if isinstance(target, ast.Name):
            known = self._value(value)
            # Only a literal may be long, or a chain of `a = a + a` would fill the memory.
            is_literal = isinstance(value, ast.Constant)
            is_name = not known.endswith((")", "[]", UNKNOWN)) and len(known) <= MAX_SUBJECT
            self._values[target.id] = known if is_literal or is_name else target.id

    def _is_idle(self, node: ast.stmt) -> bool:
        match node:
            case ast.Expr(ast.Call(function, arguments)):
                is_fixed = all(isinstance(each, ast.Constant) for each in arguments)
                return is_fixed and has("print", self._value(function))
            case ast.Assert(test):
                return _truth(test) is True
            case ast.Assign(value=value) | ast.Expr(value):
                return isinstance(value, ast.Constant)
        return isinstance(node, ast.Pass | ast.Import | ast.ImportFrom)

    def _note_first(self, name: str, body: Sequence[ast.stmt]) -> None:
        """The first thing that a body does, apart from printing, defining and assigning."""
        for node in body:
            match node:
                case ast.If(test, inner) if has("under_test", ast.unparse(test)):
                    self._note_first(name, inner)
                    continue
                case ast.Try(inner):
                    self._note_first(name, inner)
                case ast.FunctionDef() | ast.ClassDef():
                    continue
                case ast.Assign(value=value) if not _has_call(value) or self._is_alias(value):
                    continue
                case _ if self._is_idle(node):
                    continue
                case ast.Expr(ast.Call(ast.Name(own))) if own in self._openings and not name:
                    self._note_first(name, self._openings.pop(own))
                case ast.Expr(ast.Call() as done) | ast.Return(done) | ast.Raise(done):
                    self._note(node, "first", text=f"{name}: {self._value(done)}")
            return

    def _is_alias(self, node: ast.expr) -> bool:
        return not self._value(node).endswith((")", UNKNOWN))

    def _note_decorators(self, node: ast.FunctionDef | ast.ClassDef) -> None:
        for each in node.decorator_list:
            self._note(each, "use", text=self._value(each))

    def _note_assignment(self, node: ast.stmt | ast.expr, target: str, value: ast.expr) -> None:
        self._note(node, "assign", text=f"{target} = {self._value(value)}")
        if isinstance(value, ast.Lambda):
            self._note_stub(node, target.rpartition(".")[2], [value.body])

    def _note_stub(
        self, node: ast.stmt | ast.expr, name: str, returns: Sequence[ast.expr | None]
    ) -> None:
        if len(truths := set(map(_truth, returns))) == 1 and truths != {UNKNOWN}:
            self._note(node, "stub", text=f"{name} {truths.pop()}")

    def _note(self, node: ast.stmt | ast.expr, verb: Verb, path: str = "", text: str = "") -> None:
        quote = self._lines[node.lineno - 1][:MAX_SUBJECT]
        self.actions.append(Action(verb, path, text, quote=quote))


def _has_call(node: ast.expr) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def _truth(node: ast.expr | None) -> bool | str | None:
    """Whether an expression is always true or always false."""
    match node:
        case None | ast.Constant(None):
            return None
        case ast.Constant(value):
            return bool(value)
        case ast.UnaryOp(ast.Not(), ast.Constant(value)):
            return not value
        case ast.Compare(left, [ast.Eq() | ast.Is()], [right]):
            return ast.dump(left) == ast.dump(right) or UNKNOWN
        case ast.BoolOp(ast.Or(), values):
            return True in map(_truth, values) or UNKNOWN
    return UNKNOWN
