"""Which lines of the user's code lie in a `try` that may recover from the error of a kernel.

An example is a Cholesky factorisation that is tried again with more jitter.
"""

from __future__ import annotations

import ast
import dis
import linecache
from functools import lru_cache
from itertools import pairwise
from types import CodeType

from memsave_fx.ir.source import is_user_file

# No kernel raises these once its sizes and types have passed Dynamo's trace.
_NOT_FROM_KERNELS = frozenset(
    ("AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "NameError", "OSError")
) | {"KeyboardInterrupt", "StopIteration", "TypeError", "ValueError", "ZeroDivisionError"}


def has_handler(file: str, line: int | None) -> bool:
    return is_user_file(file) and line in _lines_in("".join(linecache.getlines(file)))


@lru_cache(maxsize=4096)
def may_swallow(code: CodeType) -> bool:
    """Whether it is part of a user's context manager that may recover from an error."""
    if not is_user_file(code.co_filename):
        return False
    instructions = list(dis.get_instructions(code))
    if code.co_name == "__exit__":
        return any(_may_return_true(*pair) for pair in pairwise(instructions))
    yields = {i.positions.lineno for i in instructions if i.opname == "YIELD_VALUE" and i.positions}
    return any(has_handler(code.co_filename, line) for line in yields)


def _may_return_true(before: dis.Instruction, last: dis.Instruction) -> bool:
    if last.opname == "RETURN_VALUE":
        return before.opname != "LOAD_CONST" or bool(before.argval)
    return last.opname == "RETURN_CONST" and bool(last.argval)


@lru_cache(maxsize=64)
def _lines_in(text: str) -> frozenset[int]:
    lines: set[int] = set()
    for node in ast.walk(ast.parse(text)) if "except" in text or "suppress" in text else ():
        if isinstance(node, ast.Try):
            caught = [handler.type for handler in node.handlers if not _only_raises(handler)]
        elif isinstance(node, ast.With):
            caught = [kind for item in node.items for kind in _suppressed(item.context_expr)]
        else:
            continue
        if any(map(_may_come_from_kernel, caught)):
            lines.update(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1))
    return frozenset(lines)


def _only_raises(handler: ast.ExceptHandler) -> bool:
    leaves = any(isinstance(n, ast.Return | ast.Continue | ast.Break) for n in ast.walk(handler))
    return isinstance(handler.body[-1], ast.Raise) and not leaves


def _suppressed(manager: ast.expr) -> list[ast.expr]:
    if isinstance(manager, ast.Call) and ast.unparse(manager.func).endswith("suppress"):
        return manager.args
    return []


def _may_come_from_kernel(kind: ast.expr | None) -> bool:
    if isinstance(kind, ast.Tuple):
        return any(map(_may_come_from_kernel, kind.elts))
    return kind is None or ast.unparse(kind) not in _NOT_FROM_KERNELS
