"""Dynamo and fx: which frames they trace, and what they note on a graph."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
import torch.fx
from torch import Tensor

from memsave_fx.compat.private.fakes import layout_of

F = TypeVar("F", bound=Callable[..., Any])
_TRACERS = ("torch._dynamo", "torch._subclasses", "torch._logging._internal")
FX_TRACING_FLAG = "_is_fx_tracing_flag"
TRACEABLE_ASSERT = "_assert"  # the function of torch that fx records in place of `assert`


def leave_uncompiled(code: CodeType, below: str = "SKIP") -> None:
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction.SKIP, getattr(frames._FrameAction, below)
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*actions))


def never_compiled(function: F, below: str = "SKIP") -> F:
    """For code that autograd calls. Dynamo would trace it, if backward runs in compiled code."""
    with contextlib.suppress(AttributeError, TypeError):  # which `features.check` reports
        leave_uncompiled(function.__code__, below)
    return function


def passed_through(function: F) -> F:
    """Dynamo leaves `function` alone, but compiles what it calls."""
    return never_compiled(function, below="DEFAULT")


def compile_lock() -> Any:
    """Dynamo's own lock. It swaps global state while it compiles, as tracing and analysis do."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def is_compiling_here() -> bool:
    """Whether Dynamo is at work on this thread. Under DDP it runs graphs on fake tensors."""
    return torch._guards.CompileContext.try_get() is not None


@passed_through
def is_under_dynamo() -> bool:
    """Whether the caller runs inside a compiled function."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def traced_code() -> list[CodeType]:
    """All that Dynamo has run through for the graph that it is making."""
    return torch._guards.TracingContext.get_traced_code() or []


def is_fx_tracing() -> bool:
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def autowrap(tracer: torch.fx.Tracer, modules: Iterable[Any]) -> None:
    """Makes `tracer` also look in `modules` for the functions that it records whole."""
    tracer._autowrap_search += modules


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_traced_autograd_function(target: object) -> bool:
    return getattr(target, "__name__", None) == "autograd_function_apply"


def symbols_in(example: Any) -> set[Any]:
    """Those in the sizes of one of Dynamo's example tensors, or in the value of a number."""
    if isinstance(example, Tensor):
        has_strides = layout_of(example) is torch.strided and not example.is_nested
        parts = *example.shape, *(example.stride() if has_strides else ())
        return set().union(*(symbols_in(part) for part in parts if type(part) is not int))
    if isinstance(example, tuple | list):
        return set().union(*map(symbols_in, example))
    return set(example.node.expr.free_symbols) if hasattr(example, "node") else set()


def formulas_of(example: Any) -> tuple[Any, ...]:
    """Of the sizes and then the strides of an example tensor, or of the value of an integer."""
    parts: Any = (*example.shape, *example.stride()) if isinstance(example, Tensor) else [example]
    return tuple(part if type(part) is int else part.node.expr for part in parts)


def size_symbols(graph: torch.fx.Graph) -> set[Any]:
    examples = (node.meta.get("example_value") for node in graph.nodes)
    return symbols_in([item for item in examples if isinstance(item, Tensor | tuple | list)])


def ends_in_graph_break(module: torch.fx.GraphModule) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)


def ends_in_branch(module: torch.fx.GraphModule) -> bool:
    """Whether Dynamo ended this graph at a branch on a tensor's value."""
    reason = getattr(getattr(module, "compile_subgraph_reason", None), "reason", "")
    return "generic_jump" in reason or "Data-dependent branching" in reason


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def fails_at_recompile_limit() -> bool:
    return torch._dynamo.config.fail_on_recompile_limit_hit


@contextlib.contextmanager
def no_tracer_logs() -> Iterator[None]:
    """Drops what Dynamo and fake tensors log on this thread, but for what `TORCH_LOGS` asks for.

    What they cannot trace runs as in eager, where any real error follows.
    """
    thread = threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING or record.thread != thread

    known = list(logging.root.manager.loggerDict.items())
    loggers = [log for name, log in known if name.startswith(_TRACERS) and hasattr(log, "filters")]
    for logger in loggers:
        logger.addFilter(is_wanted)  # type: ignore[union-attr]
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_wanted)  # type: ignore[union-attr]


def cache_entries(code: Any) -> int:
    return len(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)) if code else 0


def is_dynamo_checkpoint(target: object) -> bool:
    return getattr(target, "__name__", None) == "tag_activation_checkpoint"


def checkpoint_context(body: torch.fx.GraphModule) -> dict[str, Any]:
    """The `context_fn` argument of a user's checkpoint, which Dynamo moves to its body."""
    context_fn = body.meta.get("_checkpoint_context_fn")
    return {} if context_fn is None else {"context_fn": context_fn}


def enters_compiled_code(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def capturing_more() -> contextlib.AbstractContextManager[None]:
    """Lets Dynamo put a recurrent layer in a graph, as the one op that it is.

    Nor need it cut a graph at DDP's buckets, since our backward yields each gradient as it is made.
    """
    return torch._dynamo.config.patch(allow_rnn=True, optimize_ddp=False)
