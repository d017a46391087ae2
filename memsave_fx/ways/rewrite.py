"""`rewrite`, and the module that it returns."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from memsave_fx.capture.symbolic import Arguments, Capture, capture
from memsave_fx.compat import modes, private
from memsave_fx.errors import CaptureError, OptionError
from memsave_fx.explain.rehearsal import make_runner
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.plan import Plan
from memsave_fx.machine.fitter import Fitter
from memsave_fx.options import Options
from memsave_fx.passes.swap import suggest_swaps
from memsave_fx.runtime import keys
from memsave_fx.runtime.module import BoundModule, emit
from memsave_fx.runtime.runner import Runner, evaluating, records_gradients
from memsave_fx.runtime.scope import GraphCall, Scope, running
from memsave_fx.runtime.state import StepState
from memsave_fx.runtime.trace_filter import TraceFilter


class Rewriter:
    """Keeps the captures and the plans of one model, and makes new ones when none applies."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model = model
        self.options = options
        self.latest: BoundModule | None = None
        self.filter = TraceFilter(state := StepState(options))
        self._fitter = Fitter(state, model)
        self._captures = LRU[tuple[Capture, Runner]](8)
        self._runners = LRU[Runner](8)

    def _capture(self, arguments: Arguments, options: Options) -> tuple[Capture, Runner]:
        found = capture(self.model, arguments, options)
        new = make_runner(found.graph, options.for_model(self.model))
        # Most changes of Python state leave the graph as it was, or change only a number that
        # scales a tensor. Its plans then still apply.
        key = options, found.identity(), *keys.structure(found.graph.body)
        old = self._runners.get(key, lambda: new)
        if old is new or str(old.graph) == str(new.graph):
            return found, old
        new.known = old.known
        return found, new

    def captured(self, arguments: Arguments, options: Options) -> tuple[Capture, Runner]:
        key: Any = options, arguments.form, keys.situation(), self.model.training
        if key in self._captures.items and not self._captures.items[key][0].holds():
            del self._captures.items[key]
        return self._captures.get(key, lambda: self._capture(arguments, options))

    def prepare(self, arguments: Arguments) -> None:
        """Plans for a call, without making it."""

        def plan(scope: Scope) -> None:
            call = GraphCall(lambda options: self.captured(arguments, options)[1], arguments.inputs)
            if found := scope.plans_as_whole(call):
                runner, plans = found
                self.latest = runner.module(plans.plans[0])

        self._fitter.run(arguments.inputs, plan)

    def suggest(self) -> BoundModule:
        """The graph with the swaps that its structure suggests, for when no inputs are known."""
        with torch.enable_grad():
            graph = capture(self.model, Arguments.required_by(self.model), self.options).graph
        options = self.options.for_model(self.model)
        self.latest = emit(graph, Plan(suggest_swaps(graph, options)), options)
        return self.latest

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with modes.restored():
            return self._fitter.call(self._run, args, kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        scope = running.get()
        assert scope
        arguments = Arguments(args, kwargs)
        captures = []

        def runner_for(options: Options) -> Runner:
            found, runner = self.captured(arguments, options)
            captures.append(found)
            return runner

        call = GraphCall(runner_for, arguments.inputs)
        if torch.is_grad_enabled():
            output = scope.run(call)
            self.latest = scope.latest_module
        else:
            with evaluating():
                output = scope.evaluate(call)
        captures[-1].after_call()
        return output


class RewrittenModule(fx.GraphModule):
    """Another face of a model: it has the model's own submodules, tensors and modes."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        own = vars(self)
        own.update(vars(nn.Module()), _rewriter=Rewriter(model, options), meta={})
        own.update({name: getattr(model, name) for name in private.SHARED_TABLES})
        del own["training"]
        type(self).__name__ = f"Rewritten{type(model).__name__}"

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        rewriter, model = self._rewriter, self._rewriter.model
        if private.is_fx_tracing() and any(
            isinstance(leaf, fx.Proxy) for leaf in private.pytree.tree_leaves((args, kwargs))
        ):
            raise CaptureError("A rewritten model cannot be traced again. Trace the original.")
        is_rewritten = records_gradients() or (
            not torch.is_grad_enabled() and rewriter.filter.would_overflow((args, kwargs), model)
        )
        forward = rewriter if is_rewritten else model.forward
        if private.has_own_hooks(model):
            return private.call_with_forward(model, forward, args, kwargs)
        return forward(*args, **kwargs)

    def _latest(self) -> BoundModule:
        return self._rewriter.latest or self._rewriter.suggest()

    # What a GraphModule shows is the latest graph.

    @property  # type: ignore[misc]
    def graph(self) -> fx.Graph:
        return self._latest().graph

    _graph = graph

    @property
    def code(self) -> str:
        return self._latest().code

    def recompile(self) -> Any:
        return self._latest().recompile()

    def __str__(self) -> str:
        return f"{nn.Module.__repr__(self)}\n{self.code}"

    # Everything else is the model's.

    def __getattr__(self, name: str) -> Any:
        rewriter = vars(self).get("_rewriter")
        if rewriter is None or name.startswith("__"):
            raise AttributeError(name)
        return getattr(rewriter.latest or rewriter.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(nn.Module, name):
            vars(self)[name] = value
        else:
            setattr(self._rewriter.model, name, value)

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self._rewriter.model.training

    def train(self, mode: bool = True) -> RewrittenModule:
        self._rewriter.model.train(mode)
        return self

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> RewrittenModule:
        self._rewriter.model._apply(fn, *(() if recurse else (False,)))
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._rewriter.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._rewriter.model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._rewriter.model._load_from_state_dict(*args, **kwargs)

    # A copy or a pickle holds the model and the options. It plans again at its first call.

    def __reduce__(self) -> tuple[Any, ...]:
        hooks = {name: vars(self)[name] for name in vars(self) if "hook" in name}
        return restore, (self._rewriter.model, self._rewriter.options.to_dict()), hooks

    def __deepcopy__(self, memo: dict[int, Any]) -> RewrittenModule:
        _, args, hooks = self.__reduce__()
        twin = memo[id(self)] = restore(*copy.deepcopy(args, memo))
        vars(twin).update(copy.deepcopy(hooks, memo))
        return twin

    def __copy__(self) -> RewrittenModule:
        return RewrittenModule(self._rewriter.model, self._rewriter.options)


def rewrite(
    model: nn.Module,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> fx.GraphModule:
    """Returns a module that trains like `model`, on the same parameters, in less memory.

    Only the shapes of the examples are used. Without examples, the graph shows the swaps that its
    structure suggests until the first call settles them.

    Raises:
        CaptureError: if the `forward` of `model` itself cannot be traced faithfully.
    """
    lean = RewrittenModule(original(model), Options.for_training(options))
    if example_args is None and example_kwargs is None:
        lean._rewriter.suggest()
    else:
        with torch.enable_grad():
            lean._rewriter.prepare(
                Arguments(*example_call(lean._rewriter.model, example_args, example_kwargs))
            )
    return lean


def example_call(model: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = () if args is None else (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise OptionError(
            "`example_args` must be a tuple of the model's positional arguments, and "
            "`example_kwargs` a dict of its keyword arguments."
        )
    args, kwargs = tuple(args), dict(kwargs or {})
    try:
        inspect.signature(getattr(model, "forward", model)).bind(*args, **kwargs)
    except TypeError as error:
        raise OptionError(f"The examples do not fit the model's arguments: {error}.") from None
    except ValueError:
        pass  # a built-in function has no signature to check
    return args, kwargs


def original(model: Any) -> nn.Module:
    """The user's own module, without the wrapper of an earlier rewrite or compile."""
    if not isinstance(model, nn.Module):
        raise OptionError(
            f"Expected a torch.nn.Module, not {type(model).__name__}. Wrap a function in one, or "
            'use torch.compile(function, backend="memsave").'
        )
    model = private.uncompiled(model)
    return model._rewriter.model if isinstance(model, RewrittenModule) else model


def restore(model: nn.Module, options: dict[str, Any]) -> RewrittenModule:
    """Opens a pickle. Pickles store this function's name and its arguments, so they stay."""
    return RewrittenModule(model, Options.for_training(options))
