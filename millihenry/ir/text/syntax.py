"""From text to Python's syntax tree, within stated limits, and the errors that point back into the text."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from millihenry.ir.text.notation import VERSION
from millihenry.ir.values import IRError

MAX_CHARACTERS = 16 * 2**20
MAX_NESTING = 150  # of blocks and expressions together; a sum nests once for each of its terms
MAX_INTEGER = 2**128


class ParseError(IRError):
    """Text that is not a well-formed program. Lines and columns count from 1."""

    def __init__(self, reason: str, line: int = 1, column: int = 1) -> None:
        super().__init__(reason, line, column)
        self.reason, self.line, self.column = reason, line, column

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}: {self.reason}"


class Source:
    """A text and its tree. A tab in the indentation counts as four columns."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"IR text must be a str, such as a file's read_text(), not a {type(text).__name__}")
        if len(text) > MAX_CHARACTERS:
            raise ParseError(f"the text is longer than the limit of {MAX_CHARACTERS} characters")
        written = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        text = re.sub(r"(?m)^ *\t[ \t]*", lambda indent: indent[0].expandtabs(4), written)
        self.written, self.lines = written.split("\n"), text.split("\n")
        # The version comes before anything else, since a later one need not be Python at all.
        marker = re.match(r"(?:\s|#.*)*+version\s*=\s*(\d{1,9})\b", text)
        if marker and int(marker[1]) > VERSION:
            reason = f"the text is of version {marker[1]}, and this millihenry reads up to {VERSION}: upgrade it"
            raise ParseError(reason, marker[0].count("\n") + 1)
        if found := re.search("[\0\ud800-\udfff]", written):
            before = written[: found.start()].split("\n")
            raise ParseError(f"{found[0]!a} is not a character of text", len(before), len(before[-1]) + 1)
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(text)
        except SyntaxError as error:
            raise self._error(error.msg, error.lineno or 1, (error.offset or 1) - 1) from None
        except (RecursionError, MemoryError):  # how Python's parser refuses deep nesting
            longest = max(range(len(self.lines)), key=lambda number: len(self.lines[number]))
            raise ParseError(f"the text nests deeper than the limit of {MAX_NESTING}", longest + 1) from None
        self._check_limits()

    def _check_limits(self) -> None:
        pending: list[tuple[ast.AST, int]] = [(self.tree, 0)]
        while pending:
            node, depth = pending.pop()
            if depth > MAX_NESTING and hasattr(node, "lineno"):
                raise self.error(node, f"the text nests deeper than the limit of {MAX_NESTING}")
            if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value >= MAX_INTEGER:
                raise self.error(node, "an integer must be below 2**128")
            pending += ((child, depth + 1) for child in ast.iter_child_nodes(node))

    def _error(self, reason: str, line: int, offset: int) -> ParseError:
        line = min(max(line, 1), len(self.lines))
        return ParseError(reason, line, max(offset + len(self.written[line - 1]) - len(self.lines[line - 1]), 0) + 1)

    def error(self, node: Any, reason: str) -> ParseError:
        before = self.lines[node.lineno - 1].encode()[: node.col_offset]  # `ast` counts bytes
        return self._error(reason, node.lineno, len(before.decode(errors="ignore")))

    @contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        """Give this node's position to the faults found inside."""
        try:
            yield
        except ParseError:
            raise
        except IRError as error:
            raise self.error(node, str(error)) from None
        except (RecursionError, OverflowError):
            raise self.error(node, "this is too large or too deeply nested") from None


def members(node: ast.expr) -> list[ast.expr]:
    """Those of a tuple, or else the expression itself."""
    return node.elts if isinstance(node, ast.Tuple) else [node]


def word(node: ast.AST | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def callee(node: ast.AST | None) -> str | None:
    return word(node.func) if isinstance(node, ast.Call) else None


def arguments(call: Any, required: str, optional: str = "") -> list[Any]:
    """A call's arguments in the order of these parameter names, with None for those left out."""
    names = [*required.split(), *optional.split()]
    given = dict(zip(names, call.args, strict=False)) | {keyword.arg: keyword.value for keyword in call.keywords}
    if len(given) != len(call.args) + len(call.keywords) or not set(required.split()) <= set(given) <= set(names):
        shown = [*required.split(), *(f"[{name}]" for name in optional.split())]
        raise IRError(f"{callee(call) or 'this'} takes ({', '.join(shown)})")
    return [given.get(name) for name in names]


def literal(node: ast.AST | None, kind: type, default: Any = None) -> Any:
    if node is None:
        return default
    if isinstance(node, ast.Constant) and type(node.value) is kind:
        return node.value
    raise IRError("expected a quoted string" if kind is str else "expected True or False")


def parameters(definition: ast.FunctionDef) -> Sequence[tuple[str, ast.expr]]:
    """Each parameter's name and type."""
    given = definition.args
    unusual = given.posonlyargs or given.kwonlyargs or given.vararg or given.kwarg or given.defaults
    typed = [(parameter.arg, parameter.annotation) for parameter in given.args if parameter.annotation]
    if unusual or len(dict(typed)) != len(given.args):
        raise IRError("each parameter needs its own name and a type, as in `x: f32[n, 4]`, and nothing else")
    return typed
