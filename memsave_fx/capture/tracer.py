"""One pass of symbolic tracing, which notes each module that it could not trace faithfully."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn

from memsave_fx.capture import intercept, questions
from memsave_fx.capture.handlers import has_handler
from memsave_fx.capture.proxy import Proxy, next_name
from memsave_fx.compat import modes, private
from memsave_fx.ir import source
from memsave_fx.ir.graph import OPAQUE, target_of
from memsave_fx.trace.dry_run import without_effects
from memsave_fx.trace.snapshot import (
    Change,
    RandomState,
    Snapshot,
    methods_run,
    names_in,
    unwatched_name,
)

_MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault"}
# These take sizes one by one, and reject a proxy as the first before any mode sees the call.
_SIZED = (torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn)
_SIZED_METHODS = ("expand", "repeat", "tile", "reshape", "new_zeros", "new_ones", "new_empty")


class Unfaithful(Exception):
    """The graph would not do what the running module does."""


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """Pauses the watch for questions and effects, which would make our own code much slower."""
    trace, profile = sys.gettrace(), sys.getprofile()
    sys.settrace(None)
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.settrace(trace)
        sys.setprofile(profile)


def _content(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents


class Tracer(fx.Tracer):
    """Traces `call`, which builds its arguments with `placeholder` and runs the model.

    A module in `opaque` is called whole. One that turns out untraceable is added to it, and then
    the graph of this pass is void. Blaming a module for a change of Python state takes a look at
    all state after every module, so that is done only in a `careful` pass.
    """

    def __init__(
        self, model: nn.Module, opaque: dict[str, str], state: Snapshot, careful: bool
    ) -> None:
        checkpoint = torch.utils.checkpoint
        super().__init__(
            autowrap_functions=(checkpoint.checkpoint, checkpoint.checkpoint_sequential, *_SIZED)
        )
        homes = {f.__module__ for f in state.reached.values() if type(f) is FunctionType}
        private.autowrap(self, {torch, checkpoint, *filter(None, map(sys.modules.get, homes))})
        self.opaque = opaque
        self.constants: dict[str, Any] = {}
        self.entered: dict[str, nn.Module] = {}
        self.changes: list[Change] = []  # made by modules that have become opaque for it
        self.has_side_effects = False
        self._state, self._careful = state, careful
        self._streams = RandomState()
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._slots = {
            id(value): (place, key)
            for place in reversed(state.places)
            for key, value in place.saved.items()
        }
        self._scope = [""]  # the paths of the running modules
        self._thread = threading.get_ident()
        self._refusal: str | None = None
        # For each running module, the variables of the functions that it has put in the graph.
        self._cells: list[list[tuple[CellType, Any]]] = [[]]
        self._context = self._unrecordable_context()
        self._sequence_number = private.next_sequence_number()
        self._autocasts: list[tuple[tuple[modes.Autocast, ...], list[fx.Node]]] = []

    def run(self, model: nn.Module, call: Callable[[], Any]) -> fx.Graph:
        self._call = call
        with modes.restored(), intercept.autograd_functions(self):
            self._autocasts.append((modes.autocast_state(), []))
            with self._blaming(""), without_effects(self.refuse):
                self.trace(model)
        return self.graph

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        def root() -> Any:
            with intercept.TensorOps(self), self._inside("", self.root):
                output = self._call()
            self.has_side_effects = bool(self._side_effect())
            return output

        return root, []

    def is_on_its_thread(self) -> bool:
        """While it traces, fx sends it the modules that every other thread calls too."""
        return threading.get_ident() == self._thread

    def refuse(self, reason: str) -> NoReturn:
        # Noted as well as raised, because the model may catch the exception.
        self._refusal = self._refusal or reason + source.at(self._line())
        raise Unfaithful(self._refusal)

    def _line(self) -> source.Line | None:
        """The running line of the model; between its lines, the start of the module's code."""
        if line := source.line_of_stack(sys._getframe(1), until=Tracer.run.__code__):
            return line
        methods = methods_run(type(self.entered.get(self._scope[-1])))
        codes = (method.__code__ for method in methods)
        return source.best_line(source.Line(c.co_filename, c.co_firstlineno) for c in codes)

    # Modules

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if not self.is_on_its_thread():
            return forward(*args, **kwargs)
        self._check_context()
        self._check_state()
        path = self._paths.get(id(m))
        if any(private.hook_tables(m)):
            if path is None:
                self.refuse("calls a module that has hooks and is no part of the model")
            self.opaque.setdefault(path, "has hooks")
        if path is None:
            return forward(*args, **kwargs)
        if path not in self.opaque:
            with self._blaming(path), self._inside(path, m):
                return forward(*args, **kwargs)
        self._check_callable_whole(path, m, (*args, *kwargs.values()))
        output = self.create_proxy("call_module", target_of(path), args, kwargs)
        output.node.meta[source.ORIGIN] = source.Origin(path, self._line())
        output.node.meta[OPAQUE] = self.opaque[path]
        return output

    @contextlib.contextmanager
    def _blaming(self, path: str) -> Iterator[None]:
        outer, self._refusal = self._refusal, None
        try:
            yield
        except Exception as error:
            where = source.at(source.line_of_error(error))
            failure = f"cannot be traced{where} ({source.summary(error)})"
            self.opaque[path] = self._refusal or failure
            self.changes += self._state.changes()
            self._state.restore()
            self._streams.restore()
            self._sequence_number = private.next_sequence_number()
        finally:
            self._refusal = outer

    @contextlib.contextmanager
    def _inside(self, path: str, module: nn.Module) -> Iterator[None]:
        self.entered[path] = module
        self._scope.append(path)
        self._cells.append([])
        try:
            if name := unwatched_name(module, self._state):
                self.refuse(f"reads `{name}`, whose changes tracing cannot see,")
            with intercept.rank_check(self, module), questions.watching(self):
                yield
            self._check_context()
            if any(_content(cell) is not content for cell, content in self._cells[-1]):
                self.refuse("passes on a function, and then changes a variable of that function")
            if self._refusal:
                raise Unfaithful(self._refusal)
            self._check_state()
        finally:
            self._scope.pop()
            self._cells.pop()

    def _check_callable_whole(self, path: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        kind = type(module)
        if kind.__call__ is not nn.Module.__call__ and not kind.__module__.startswith("torch."):
            self.refuse(f"calls `{path}`, which is opaque and overrides `__call__`,")
        if any(isinstance(arg, list | dict) for arg in args if not isinstance(arg, Proxy)):
            kinds = {type(part) for part in module.modules()}
            names = {n for k in kinds for f in methods_run(k) for n in names_in(f.__code__)}
            if names & {*_MUTATORS, "__setitem__"}:
                self.refuse(f"passes a list or dict that the opaque `{path}` may change")

    # Side effects

    @_unwatched()
    def _side_effect(self) -> str | None:
        changes = (c for c in self._state.changes() if c.name != private.RANK_CHECK)
        if change := next(changes, None):
            return f"changes Python state (`{change.name}`)"
        if self._streams.has_moved():
            return "draws random numbers outside torch (or another thread does), or seeds torch"
        return None

    def _check_state(self) -> None:
        if self._careful and (effect := self._side_effect()):
            self.refuse(effect)

    @staticmethod
    def _unrecordable_context() -> tuple[Any, ...]:
        return (
            private.in_autograd_function(),
            private.is_transformed(),
            private.saved_tensor_hooks(),
            private.dispatch_mode_count(),
            private.default_device(),
            private.current_stream_id(),
            torch.initial_seed(),
            modes.kernel_settings(),
        )

    @_unwatched()
    def _check_context(self) -> None:
        if self._unrecordable_context() != self._context:
            self.refuse("runs ops in a context that a graph cannot record")
        # No op runs while tracing, so a new autograd node is that of a function we did not see.
        if self._sequence_number != private.next_sequence_number():
            self.refuse("applies an autograd function that tracing cannot record")

    def _check_handlers(self) -> None:
        """The graph runs outside any `try` of the model's."""
        for frame in source.frames(sys._getframe(1), until=Tracer.run.__code__):
            if has_handler(frame.f_code.co_filename, frame.f_lineno):
                self.refuse("may catch the error of a kernel")

    def _follow_autocast(self) -> None:
        """Emits the nodes that take the graph from its last autocast state to the present one."""
        state, stack = modes.autocast_state(), self._autocasts
        is_return = any(state == earlier for earlier, _ in stack)
        while is_return and stack[-1][0] != state:
            for entry in reversed(stack.pop()[1]):
                self.graph.call_function(private.exit_autocast, (entry,))
        if not is_return:
            new = [now for now, was in zip(state, stack[-1][0], strict=True) if now != was]
            entries = [self.graph.call_function(private.enter_autocast, (*args,)) for args in new]
            stack.append((state, entries))

    # Nodes

    def proxy(self, node: fx.Node) -> Proxy:
        return Proxy(node, self)

    def placeholder(self, name: str, is_tensor: bool) -> Proxy:
        proxy = self.proxy(self.graph.placeholder(name))
        proxy.node.target, proxy._is_tensor = proxy.node.name, is_tensor
        return proxy

    @_unwatched()
    def create_proxy(self, *args: Any, **kwargs: Any) -> Any:
        return super().create_proxy(*args, **kwargs)

    def create_node(self, kind: str, target: Any, *rest: Any, **options: Any) -> fx.Node:
        if kind != "get_attr":
            if not options.pop("whole", False):
                self._check_context()
            self._follow_autocast()
            self._check_handlers()
        node = self.graph.create_node(kind, target, *rest, **options)
        node.type = None
        node.meta[source.ORIGIN] = source.Origin(self._scope[-1], self._line())
        return node

    def record_whole(self, function: Any, args: Any, kwargs: Any) -> Proxy:
        """Records a call from inside an autograd function, whose context is of no concern."""
        self._sequence_number = min(self._sequence_number + 1, private.next_sequence_number())
        if self._unrecordable_context()[1:] != self._context[1:]:
            self._check_context()
        args, kwargs = self.create_arg((args, kwargs))
        return self.proxy(self.create_node("call_function", function, args, kwargs, whole=True))

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        """Real tensors become nodes where they are used, so that their shapes stay known."""
        is_ours = isinstance(attr_val, Tensor) and self.is_on_its_thread()
        if is_ours and next_name(sys._getframe(2)) in _SIZED_METHODS:
            return self.proxy(self._tensor(attr_val))
        return attr_val

    def to_bool(self, obj: fx.Proxy) -> bool:
        self.refuse("branches on a tensor's value or shape")

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        self.refuse("loops over a tensor or a shape")

    def keys(self, obj: fx.Proxy) -> Any:
        self.refuse("unpacks a value that is known only at run time")

    def create_arg(self, a: Any) -> Any:
        kind = type(a)
        if kind is Proxy:
            return a.node
        if issubclass(kind, Tensor):
            return self._tensor(a)
        if id(a) in self._paths:
            return self.create_node("get_attr", target_of(self._paths[id(a)]), (), {})
        if kind.__module__ == "numpy" and getattr(a, "ndim", None) == 0:
            return a.item()
        if kind is OrderedDict:
            return self.create_node("call_function", kind, (self.create_arg(dict(a)),), {})
        if kind in (FunctionType, MethodType, functools.partial):
            reached = Snapshot(a).reached.values()
            if any(type(item) is Proxy for item in reached):
                self.refuse("passes on a function that has captured a tensor")
            cells = (c for f in reached if type(f) is FunctionType for c in f.__closure__ or ())
            self._cells[-1] += ((cell, _content(cell)) for cell in cells)
            return self._constant(a)
        if kind is torch.Generator and id(a) in self._state.reached:
            return self._constant(a)
        if issubclass(kind, dict | list) and kind not in (dict, list):
            self.refuse(f"passes on a `{kind.__name__}`")
        return super().create_arg(a)

    def _tensor(self, tensor: Tensor) -> fx.Node:
        """Reads `tensor` from where the model keeps it, in case that is filled anew at run time."""
        if id(tensor) in self._slots:
            place, key = self._slots[id(tensor)]
            is_attribute = place.name is None and isinstance(place.container, dict)
            if is_attribute and id(place.owner) in self._paths:
                path = f"{self._paths[id(place.owner)]}.{key}".lstrip(".")
                return self.create_node("get_attr", target_of(path), (), {})
        with private.no_torch_function():
            if tensor.grad_fn is not None and id(tensor) not in self._state.reached:
                self.refuse("uses a tensor with a history that tracing did not see")
        return self._constant(tensor)

    def _constant(self, value: Any) -> fx.Node:
        known = (name for name, constant in self.constants.items() if constant is value)
        name = next(known, f"_constant{len(self.constants)}")
        self.constants[name] = value
        return self.create_node("get_attr", name, (), {})

    def check_mutable(self, tensor: Tensor) -> None:
        if id(tensor) not in self._state.reached:
            self.refuse("changes a tensor whose making tracing did not see")
