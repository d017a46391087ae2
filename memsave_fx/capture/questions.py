"""Noticing the questions that Python answers without asking a proxy: `is`, `type` and `match`.

Only a trace function sees them, and it cannot see their operands. So the bytecode tells which
instructions compute an operand, and a question counts as asked of every proxy that those
instructions load from a variable or create.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dis import Instruction
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from memsave_fx.capture.handlers import may_swallow
from memsave_fx.capture.proxy import Proxy
from memsave_fx.compat import private
from memsave_fx.ir.source import is_model_file
from memsave_fx.trace.snapshot import Snapshot

_ABOUT_TRACING = ("Proxy", "is_fx_tracing", "is_fx_symbolic_tracing", private.FX_TRACING_FLAG)
_ABOUT_TYPES = ("type", "callable", "id")
_LOADS_VARIABLE = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_LOADS_NAME = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_KEEPS_OPERAND = ("LOAD_CONST", "LOAD_GLOBAL", "PUSH_NULL", "PRECALL", *_LOADS_VARIABLE)


def _may_be_none(node: fx.Node) -> bool:
    """Whether `node` gives what unseen code returned, or a part of that."""
    if node.op == "call_method":
        return not hasattr(Tensor, str(node.target))
    if node.target is operator.getitem:
        whole = node.args[0]
        is_from_python = isinstance(getattr(whole, "target", None), FunctionType)
        return is_from_python or (isinstance(whole, fx.Node) and _may_be_none(whole))
    if node.target is getattr:
        return node.args[1] not in ("shape", "dtype", "device", "ndim", "data", "T", "mT")
    if node.op == "call_function":
        home = getattr(node.target, "__module__", None) or "torch"
        is_known = home.partition(".")[0] in ("torch", "_operator", "math")
        return not is_known or home.startswith("torch.utils")
    return node.op == "call_module"


class _Subject(NamedTuple):
    words: str
    is_unknown: Callable[[fx.Node], bool]


_NONE = _Subject("asks `is None` of", _may_be_none)
_IDENTITY = _Subject("asks `is` of", lambda node: node.op != "placeholder")
_TYPE = _Subject("tests the type of", lambda node: True)


class _Question(NamedTuple):
    subject: _Subject
    start: int  # the offset at which its operands begin
    variables: tuple[str, ...] | None  # those that its operands load; None if it may be any
    is_direct: bool  # whether the operands are those variables, and not something inside them


def _operands(before: Sequence[Instruction], count: int) -> Sequence[Instruction]:
    """The last instructions of `before`, which put `count` values on the stack."""
    for start in reversed(range(len(before))):
        count -= dis.stack_effect(before[start].opcode, before[start].arg, jump=False)
        if count <= 0:
            return before[start:]
    return before


def _question(subject: _Subject, operands: Sequence[Instruction], test: Instruction) -> _Question:
    has_branches = any(i.is_jump_target for i in (*operands[1:], test))
    if has_branches or operands[0].opname in ("COPY", "SWAP"):
        return _Question(subject, 0, None, False)
    variables: list[str] = []
    for load in (i for i in operands if i.opname.startswith(_LOADS_VARIABLE)):
        variables += load.argval if isinstance(load.argval, tuple) else [load.argval]
    is_direct = all(i.opname.startswith(_KEEPS_OPERAND) for i in operands)
    if any(i.argval in _ABOUT_TYPES for i in operands[1:]):  # as in `map(type, outputs)`
        is_direct = False
    return _Question(subject, operands[0].offset, tuple(variables), is_direct)


@functools.lru_cache(maxsize=4096)
def _questions(code: CodeType) -> dict[int, _Question]:
    """By the offset of the instruction that answers each."""
    instructions, found = list(dis.get_instructions(code)), {}
    pending: set[int] = set()  # the offsets at which `type` is loaded for a call that is to come
    for index, test in enumerate(instructions):
        before = instructions[:index]
        if test.opname == "LOAD_GLOBAL" and test.argval in _ABOUT_TYPES:
            pending.add(test.offset)
            continue
        if test.opname.endswith("_NONE"):
            subject, operands = _NONE, _operands(before, 1)
        elif test.opname == "IS_OP":
            is_none = before[-1].opname == "LOAD_CONST" and before[-1].argval is None
            subject, operands = _NONE if is_none else _IDENTITY, _operands(before, 2)
            if operands[0].opname == "LOAD_GLOBAL" and operands[0].argval == "type":
                continue  # the call of `type` is the question
        elif test.opname in ("MATCH_SEQUENCE", "MATCH_MAPPING"):
            subject, operands = _TYPE, _operands(before, 1)
        elif pending and test.opname in ("CALL", "CALL_KW"):
            count = 1 - dis.stack_effect(test.opcode, test.arg)
            subject, operands = _TYPE, _operands(before, count)
            if max(pending) < operands[0].offset:
                continue
            pending -= {i.offset for i in operands}
        else:
            continue
        question = _question(subject, operands, test)
        # An instruction with a long argument is reported at the first of its prefixes.
        while instructions[index - 1].opname == "EXTENDED_ARG":
            index -= 1
        found[instructions[index].offset] = question
    return found


def _nodes_in(frame: FrameType, question: _Question) -> Iterator[fx.Node]:
    variables = frame.f_locals
    for name in list(variables) if question.variables is None else question.variables:
        values = [variables.get(name)]
        # A module that holds a proxy has changed its state, and is refused for that.
        if not question.is_direct and not issubclass(type(values[0]), nn.Module):
            values = list(Snapshot(*values).reached.values())
        yield from (value.node for value in values if type(value) is Proxy)


@functools.lru_cache(maxsize=4096)
def _names_loaded(code: CodeType) -> frozenset[str]:
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opname in _LOADS_NAME)


def _asks_about_tracing(frame: FrameType) -> bool:
    def is_about_tracing(value: Any) -> bool:
        if type(value) is tuple:
            return any(item is fx.Proxy for item in value)
        is_named = type(value) is FunctionType or value is fx.Proxy
        return is_named and value.__name__ in _ABOUT_TRACING

    names = _names_loaded(frame.f_code)
    return any(n in _ABOUT_TRACING or is_about_tracing(frame.f_globals.get(n)) for n in names)


@contextlib.contextmanager
def watching(tracer: Any) -> Iterator[None]:
    """Makes `tracer` refuse the code in the block if a proxy would give it a wrong answer."""

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if not is_model_file(frame.f_code.co_filename):
            return None
        if may_swallow(frame.f_code):
            tracer.refuse("may catch the error of a kernel")
        if _asks_about_tracing(frame):
            tracer.refuse("asks whether it is being traced")
        if not (questions := _questions(frame.f_code)):
            return None
        sizes: dict[int, int] = {}  # how many nodes the graph had at each offset
        first = len(tracer.graph.nodes)

        def on_instruction(frame: FrameType, event: str, argument: Any) -> Any:
            nodes = tracer.graph.nodes
            sizes[frame.f_lasti] = len(nodes)
            if event == "opcode" and (question := questions.get(frame.f_lasti)):
                created = islice(reversed(nodes), len(nodes) - sizes.get(question.start, first))
                subject = question.subject
                if any(map(subject.is_unknown, (*created, *_nodes_in(frame, question)))):
                    tracer.refuse(f"{subject.words} a value that is known only at run time")
            return on_instruction

        frame.f_trace = on_instruction
        frame.f_trace_opcodes = True
        return on_instruction

    outer = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # without which Python 3.12 reports no instructions
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(outer)
