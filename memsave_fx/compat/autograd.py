"""Which autograd functions Dynamo may trace.

Dynamo traces a function's backward at once, and without gradients. That trace is faithful if the
code reads nothing that may change before it really runs, and cannot tell which grad mode it is in.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from itertools import takewhile
from types import CodeType, ModuleType
from typing import Any

from torch import nn

from memsave_fx.compat.frames import break_graph, callers, package_of

with contextlib.suppress(ImportError):  # which `features.check` reports
    from torch._dynamo import variables
    from torch._dynamo.variables import misc

_TELL_GRAD_MODE = frozenset(
    ("no_grad", "enable_grad", "inference_mode", "set_grad_enabled", "is_grad_enabled")
) | {"requires_grad", "grad_fn", "ctx_factory"}
_HOLD_CONSTANTS = ("torch", "math", "numpy")
_KEEP_THEIR_STATE = ("torch", "torchao", "bitsandbytes", "memsave_fx")  # until backward is over
_backwards: list[CodeType | None] = []  # of the functions that are being traced
_checkpoints: list[bool] = []  # whether each of those that are being traced is reentrant


def _backward_of(tx: Any) -> Any:
    """The trace of the function's backward that `tx` is part of, if there is one."""
    return _backwards and next((c for c in callers(tx) if c.f_code in _backwards), None)


def apply(call: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Wraps the tracing of `Function.apply`."""
    if _backward_of(tx):
        break_graph("an autograd function whose backward applies another")
    _backwards.append(getattr(function.fn_cls.backward, "__code__", None))
    try:
        return call(function, tx, args, kwargs)
    finally:
        _backwards.pop()


@contextlib.contextmanager
def in_checkpoint(is_reentrant: bool) -> Iterator[None]:
    """Eager runs a reentrant one as an autograd function, and so without gradients."""
    _checkpoints.append(is_reentrant)
    try:
        yield
    finally:
        _checkpoints.pop()


def step(run: Callable[[Any], bool], tx: Any) -> bool:
    """Wraps the tracing of one instruction."""
    if not (_backwards or any(_checkpoints)) or tx.instruction_pointer is None:
        return run(tx)
    instruction, backward = tx.instructions[tx.instruction_pointer], _backward_of(tx)
    is_name = instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
    name = instruction.argval if is_name else None
    if name == "set_materialize_grads":
        break_graph("an autograd function that wants None for an unused output")
    if name == "is_grad_enabled" and any(_checkpoints):
        break_graph("a reentrant checkpoint whose code asks for the grad mode")
    if not backward:
        return run(tx)
    if name in _TELL_GRAD_MODE:
        break_graph("an autograd function whose backward depends on the grad mode")
    below, owner = len(tx.stack), tx.stack[-1] if tx.stack else None
    goes_on = run(tx)
    if all(package_of(each.f_globals) not in _KEEP_THEIR_STATE for each in (backward, tx)):
        is_attribute = instruction.opname == "LOAD_ATTR"
        is_variable = (
            instruction.opname == "LOAD_GLOBAL"
            or (instruction.opname == "LOAD_DEREF" and not _is_made_in(name, tx, backward))
            or (is_attribute and _holds_variables(owner))
        )
        is_on_ctx = is_attribute and isinstance(owner, misc.AutogradFunctionContextVariable)
        loaded = tx.stack[below:] or tx.stack[-1:]
        older = (v for v in loaded if is_variable or is_on_ctx or getattr(v, "source", None))
        if any(_may_change(value, is_variable) for value in older):
            break_graph("an autograd function whose backward reads Python state")
    return goes_on


def _is_made_in(name: str | None, tx: Any, backward: Any) -> bool:
    """Whether the variable of a closure belongs to `backward` or to a function that it calls."""
    inside = takewhile(lambda caller: caller is not backward.parent, callers(tx))
    return any(name in caller.f_code.co_cellvars for caller in inside)


def _holds_variables(owner: Any) -> bool:
    """Whether it is a module, a class or a function, whose attributes anyone may set."""
    if not owner.source or isinstance(owner, variables.TensorVariable):
        return False
    value = getattr(owner, "value", None)
    return not isinstance(value, ModuleType) or package_of(vars(value)) not in _HOLD_CONSTANTS


def _may_change(value: Any, is_variable: bool) -> bool:
    """A number or a tensor that forward has put on `ctx` stays, where a variable may be rebound."""
    numeric = variables.TensorVariable | variables.SymNodeVariable
    if isinstance(value, numeric | variables.ConstantVariable | variables.TupleVariable):
        return is_variable
    if isinstance(value, variables.ConstDictVariable | variables.lists.BaseListVariable):
        return True
    if isinstance(value, variables.UserDefinedObjectVariable):
        return isinstance(value.value, nn.Module) or not callable(value.value)
    return False
