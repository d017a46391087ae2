"""Holding Dynamo to what eager does, while it traces for us.

Dynamo models some of Python more loosely than our users can afford. Each rule here wraps one of its
methods, and breaks the graph where the model would differ. That code then runs as in eager.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import GeneratorType
from typing import Any, NoReturn

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from memsave_fx.compat import autograd, branches, breaks, frames, modes, private
from memsave_fx.compat.frames import break_graph, callers
from memsave_fx.compat.patching import wrapped
from memsave_fx.compat.private.missing import TRACING, features_off, found

with contextlib.suppress(ImportError):  # which `features.check` reports
    from torch._dynamo import (
        config,
        guards,
        output_graph,
        side_effects,
        source,
        symbolic_convert,
        variables,
    )
    from torch._dynamo.variables import (
        base,
        builder,
        functions,
        higher_order_ops,
        misc,
        user_defined,
    )

_LOGS = ("warning", "warning_once", "info_once")  # Transformers adds the last two to every logger
_SETTINGS = {
    "trace_numpy": False,  # or torch's kernels and generator would stand in for NumPy's
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would go unnoticed
    "rewrite_assert_with_torch_assert": False,  # which raises another error, or none on a GPU
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,  # `_checkpoint` decides instead
}
_NEWER_SETTINGS = ("enable_dynamo_decompositions",)  # which round otherwise
_ASK_IF_TRACED = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    found(lambda: torch._dynamo.is_compiling),
    found(lambda: torch._utils.is_compiling),
)
# Told that they are traced, these packages take a path with the same results and the same memory.
_MAY_KNOW = ("torch", "torchao", "transformers", "kernels", "bitsandbytes")
_CACHE_PURELY = (*_MAY_KNOW, "einops", "timm")  # what these cache depends only on the arguments
_MAKE_TENSORS = frozenset(("tensor", "as_tensor", "asarray"))  # which tell np.float64 from float

# Of the trace in progress: a mark of each object that it made, and each container it changed.
_made: list[Any] = []
_changed: list[Any] = []


@contextlib.contextmanager
def tracing(
    broken: breaks.BrokenCalls, integers: breaks.Integers, has_limit: bool = False
) -> Iterator[None]:
    """For the trace of one frame. The lock keeps the rules from the traces of other threads.

    Without `has_limit`, it is for the caller to count the recompiles.
    """
    if TRACING in features_off:
        raise frames.NotYet
    # A logged warning comes after the graph, so that it does not part a head from its loss.
    logs = config.reorderable_logging_functions | _logs()
    settings: dict[str, Any] = _SETTINGS | {n: False for n in _NEWER_SETTINGS if hasattr(config, n)}
    rules: list[tuple[Any, str, Callable[..., Any]]] = [
        (misc.NumpyVariable, "call_function", _numpy),
        (misc.RandomVariable, "call_method", _python_generator),
        (user_defined, "call_random_fn", _python_generator),
        (variables.TensorVariable, "_method_register_hook", _tensor_hook),
        (variables.UnspecializedNNModuleVariable, "call_function", _module),
        (misc.AutogradFunctionVariable, "call_apply", autograd.apply),
        (higher_order_ops.CheckpointHigherOrderVariable, "_call_function", _checkpoint),
        (functions.WrapperUserFunctionVariable, "call_function", _cached_function),
        (variables.TorchInGraphFunctionVariable, "call_function", _is_traced),
        (torch._dynamo.utils, "warn_once", _warning),
        # Not `wrap_literal`, which Dynamo puts in a table that would keep a rule for good.
        (builder.VariableBuilder, "_wrap", partial(_value, integers)),
        (misc.DebuggingVariable, "call_function", _log),
        (base.MutationType, "__init__", _note_made),
        (side_effects.SideEffects, "mutation", _note_changed),
        (symbolic_convert.InstructionTranslatorBase, "call_function", partial(breaks.call, broken)),
        (output_graph.OutputGraph, "_get_stack_values_to_restore", breaks.stack_at_break),
    ]
    step = autograd.step
    if private.active_fake_mode() is None:  # eager's branches on a mask need its values
        rules.append((functions.UserFunctionVariable, "call_function", branches.call))
        step = _step_with_branches
    rules.append((symbolic_convert.InstructionTranslatorBase, "step", step))
    with (
        private.compile_lock(),
        config.patch(
            reorderable_logging_functions=logs,
            recompile_limit=config.recompile_limit
            if has_limit
            else config.accumulated_recompile_limit,
            **settings,
        ),
        private.no_tracer_logs(),
        modes.no_garbage_collection(),  # nearly all that a trace makes lives to its end
        contextlib.ExitStack() as stack,
    ):
        stack.callback(_made.clear)
        stack.callback(_changed.clear)
        for owner, name, rule in rules:
            stack.enter_context(wrapped(owner, name, partial(_with_rule, rule)))
        yield


def _with_rule(rule: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A rule takes Dynamo's own method, and then that method's arguments."""
    return lambda *args, **kwargs: rule(original, *args, **kwargs)


def _step_with_branches(run: Callable[[Any], bool], tx: Any) -> bool:
    return autograd.step(partial(branches.step, run), tx)


def _numpy(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """NumPy itself works out a constant, such as `np.sqrt(width)`, so that needs no break."""
    numpy = sys.modules["numpy"]
    is_pure = isinstance(function.value, numpy.ufunc) and not kwargs
    is_type_seen = any(_MAKE_TENSORS.intersection(c.f_code.co_names) for c in callers(tx))
    if is_pure and not is_type_seen and all(arg.is_python_constant() for arg in args):
        result = function.value(*(arg.as_python_constant() for arg in args))
        if isinstance(result, float):
            return variables.ConstantVariable.create(float(result))
    return call(function, tx, args, kwargs)


def _python_generator(*_: Any, **__: Any) -> NoReturn:
    """Dynamo would draw ahead of the graph, or from a copy of the generator."""
    break_graph("Python's random generators")


def _tensor_hook(*_: Any, **__: Any) -> NoReturn:
    """Dynamo would trace the hook now, with the values that its variables have now."""
    break_graph("a hook on a tensor")


def _module(call: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo looks for global hooks, but would not notice one that is added later. And it would
    draw the weights of a lazy module ahead of the graph's own random numbers."""
    if issubclass(type(module.value), LazyModuleMixin) and module.value.has_uninitialized_params():
        raise frames.NotYet
    home = tx.import_source(torch.nn.modules.module.__name__)
    for name in private.HOOK_TABLES:
        table = source.AttrSource(home, f"_global{name}")
        guards.install_guard(table.make_guard(guards.GuardBuilder.SEQUENCE_LENGTH))
    return call(module, tx, args, kwargs)


def _value(integers: breaks.Integers, wrap: Any, maker: Any, value: Any) -> Any:
    """Dynamo would run a copy of a generator that has not started, and not advance the real one."""
    if type(value) is not GeneratorType:
        return breaks.literal(integers, wrap, maker, value)
    maker.install_guards(guards.GuardBuilder.TYPE_MATCH)
    return variables.UserDefinedObjectVariable(value, source=maker.source)


def _log(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """After the graph, a tensor may have other values, and would have been kept alive."""
    is_ours = getattr(function.value, "__func__", function.value) in _logs()
    if is_ours and not all(arg.is_python_constant() for arg in args):
        break_graph("a warning that holds more than constants")
    return call(function, tx, args, kwargs)


def _logs() -> set[Any]:
    return {getattr(logging.Logger, name, logging.Logger.warning) for name in _LOGS}


def _checkpoint(call: Any, checkpoint: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Backward would run the graph again, but not the Python round it."""
    reentrant = kwargs.get("use_reentrant")
    if is_reentrant := reentrant is None or reentrant.as_python_constant() is not False:
        tensors = (arg for arg in args[1:] if isinstance(arg, variables.TensorVariable))
        examples = (tensor.as_proxy().node.meta["example_value"] for tensor in tensors)
        if not any(example.requires_grad for example in examples):
            break_graph("a reentrant checkpoint that no gradient goes through")
    with _no_lasting_effects(tx), autograd.in_checkpoint(is_reentrant):
        return call(checkpoint, tx, args, kwargs)


def _cached_function(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo ignores `functools.cache`, and would run the function each time."""
    wrapper = function.wrapper_obj
    if hasattr(wrapper, "cache_info") and wrapper.__module__.split(".")[0] not in _CACHE_PURELY:
        break_graph("a cached function")
    return call(function, tx, args, kwargs)


@contextlib.contextmanager
def _no_lasting_effects(tx: Any) -> Iterator[None]:
    """Breaks the graph unless the code traced in the block leaves all older objects as they were.

    An attribute may be set and put back, as by a context manager.
    """
    pending = tx.output.side_effects.store_attr_mutations
    before = {item: dict(stores) for item, stores in pending.items()}
    first_change, first_made = len(_changed), len(_made)
    yield
    changed = _changed[first_change:]
    for item, stores in list(tx.output.side_effects.store_attr_mutations.items()):
        old = before.get(item, {})
        if not all(_is_unchanged(item, name, old.get(name), new) for name, new in stores.items()):
            changed.append(item)
    made = set(map(id, _made[first_made:]))
    if any(id(item.mutation_type) not in made for item in changed):
        break_graph("a checkpoint whose code changes Python state")


def _note_made(create: Any, kind: Any, origin: Any) -> None:
    create(kind, origin)
    if origin is base.SourceType.New:
        _made.append(kind)


def _note_changed(change: Any, effects: Any, container: Any) -> None:
    change(effects, container)
    _changed.append(container)


def _is_unchanged(item: Any, name: str, old: Any, new: Any) -> bool:
    """`old` is None if the trace had not set the attribute before."""
    if old is new:
        return True
    if old is None:
        was = getattr(getattr(item, "value", None), "__dict__", {}).get(name, object())
    else:
        was = _constant(old)
    return was is _constant(new) and variables.ConstantVariable.is_literal(was)


def _constant(variable: Any) -> Any:
    """Its value, or else an object that equals nothing."""
    return variable.as_python_constant() if variable.is_python_constant() else object()


def _is_traced(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Code that asks whether it is traced gets eager's answer, so that it takes eager's path."""
    is_asked = any(function.value is question for question in _ASK_IF_TRACED)
    is_hidden = is_asked and not _may_know(tx)
    if is_hidden or function.value is torch.compiler.is_exporting:  # true in torch 2.11
        return variables.ConstantVariable.create(False)
    return call(function, tx, args, kwargs)


def _may_know(tx: Any) -> bool:
    """The models of Transformers may not, as some would take another algorithm."""
    homes = (caller.f_globals.get("__name__") or "" for caller in callers(tx))
    asker = next((home for home in homes if home != "transformers.utils.import_utils"), "")
    return asker.split(".")[0] in _MAY_KNOW and not asker.startswith("transformers.models.")


def _warning(*_: Any, **__: Any) -> None:
    """Dynamo warns of what it cannot trace, or traces loosely. All of that runs as in eager."""
