"""Executes generated Python so that tracebacks, and Triton, can read its lines."""

import ast
import hashlib
import linecache
from typing import Any


def execute(source: str, label: str, names: dict[str, Any], tree: ast.Module | None = None) -> dict[str, Any]:
    """The namespace that `source` leaves, having started from `names`. `tree` is a rewrite of it to run instead."""
    module = f"{label}_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    file = f"<{module}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    namespace = {**names, "__name__": module}
    exec(compile(ast.fix_missing_locations(tree) if tree else source, file, "exec", dont_inherit=True), namespace)
    return namespace
