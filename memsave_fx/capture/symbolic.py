"""Symbolic tracing of a whole model: which modules stay opaque, and how long the trace holds."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from memsave_fx.capture.proxy import AUGMENTED, INSPECTED
from memsave_fx.capture.tracer import Tracer
from memsave_fx.compat import private
from memsave_fx.compat.private import pytree
from memsave_fx.errors import CaptureError
from memsave_fx.ir import source
from memsave_fx.ir.graph import NUMBER, Graph
from memsave_fx.options import Options
from memsave_fx.trace.snapshot import SCALARS, Change, Snapshot, methods_run, names_in, preserved

_GIVE_NUMBERS = (getattr, len, "size", "dim", "numel", "stride", "item", "tolist")
_ADVICE = 'Use torch.compile(model, backend="memsave"), which handles such code.'


class Arguments:
    """The arguments of one call: constants are built into the trace, the rest are its inputs."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._leaves, self._spec = pytree.tree_flatten((args, kwargs))
        self.inputs = [leaf for leaf in self._leaves if type(leaf) not in SCALARS]
        # A model may ask `query is key`, so a trace also depends on which inputs are one object.
        firsts: dict[int, int] = {}
        kinds = (
            (type(leaf), leaf)
            if type(leaf) in SCALARS
            else (isinstance(leaf, Tensor), firsts.setdefault(id(leaf), len(firsts)))
            for leaf in self._leaves
        )
        self.form = self._spec, *kinds

    @classmethod
    def required_by(cls, model: nn.Module) -> Arguments:
        """Stand-ins for the arguments of `forward` that have no default."""
        parameters = inspect.signature(model.forward).parameters.values()
        required = (p for p in parameters if p.default is p.empty and p.kind < p.KEYWORD_ONLY)
        return cls(tuple(torch.empty(0) for _ in required), {})

    def symbolic(self, tracer: Tracer, model: nn.Module) -> tuple[Any, Any]:
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        proxies: dict[int, Any] = {}

        def stand_in(name: str, leaf: Any) -> Any:
            if type(leaf) in SCALARS:
                return leaf
            return proxies.setdefault(id(leaf), tracer.placeholder(name, isinstance(leaf, Tensor)))

        def convert(name: str, value: Any) -> Any:
            return pytree.tree_map(lambda leaf: stand_in(name, leaf), value)

        args, kwargs = pytree.tree_unflatten(self._leaves, self._spec)
        names += ["input"] * len(args)
        return tuple(map(convert, names, args)), {k: convert(k, v) for k, v in kwargs.items()}


@dataclass
class Capture:
    """A graph of a model, which holds while the model's Python state stays as it was."""

    graph: Graph
    _readers: dict[str, tuple[nn.Module, frozenset[str]]]
    _state: Snapshot
    _runs_user_code: bool
    _is_stale: bool = False

    def __post_init__(self) -> None:
        self._tensors = self._state.tensors()
        self.layout = self._layout()

    def _layout(self) -> tuple[Any, ...]:
        """All about the model's tensors and modes that a trace or a plan can depend on."""
        tensors = (tensor for tensor in self._tensors if not nn.parameter.is_lazy(tensor))
        return tuple((t.shape, t.dtype, t.device, t.requires_grad) for t in tensors)

    def identity(self) -> Hashable:
        """Equal for two captures that can share their plans, if their nodes are alike too."""
        modules = self._state.modules()
        return (
            self.layout,
            tuple(map(id, self.graph.extras.values())),
            tuple((m.training, *map(len, private.hook_tables(m))) for m in modules),
        )

    def holds(self) -> bool:
        return not self._is_stale and not self._state.changes() and self._layout() == self.layout

    def after_call(self) -> None:
        """Accepts what hooks and opaque modules did to the model, unless traced code reads it."""
        if not self._runs_user_code or not (changes := self._state.changes()):
            return
        for path, reason in _stale_readers(self._readers, changes):
            self._is_stale = True
            raise CaptureError(f"Cannot trace {path or 'the model'}: it {reason}. {_ADVICE}")
        self._is_stale = any(change.name in private.HOOK_TABLES for change in changes)
        self._state.accept_changes()
        self.__post_init__()


def capture(model: nn.Module, arguments: Arguments, options: Options) -> Capture:
    """Traces `model` again and again, until every module is either traced faithfully or opaque."""
    options = options.for_model(model)
    paths = (path for path, _ in model.named_modules())
    opaque = {path: "is excluded" for path in paths if path and options.excludes(path)}
    changes: list[Change] = []
    careful = False
    while "" not in opaque:
        known = len(opaque)
        tracer, graph = _trace_once(model, arguments, opaque, careful)
        changes += tracer.changes
        readers = _readers(tracer)
        opaque.update(_stale_readers(readers, changes))
        opaque.update(_blind_readers(graph))
        if len(opaque) > known:
            continue
        if tracer.has_side_effects and not careful:
            careful = True
            continue
        _tidy(graph)
        _mark_numbers(graph)
        runs_user_code = bool(opaque or tracer.constants)
        traced = Graph(model, graph, tracer.constants)
        return Capture(traced, readers, Snapshot(model), runs_user_code)
    raise CaptureError(f"Cannot trace {type(model).__name__}: it {opaque['']}. {_ADVICE}")


def _trace_once(
    model: nn.Module, arguments: Arguments, opaque: dict[str, str], careful: bool
) -> tuple[Tracer, fx.Graph]:
    def call() -> Any:
        args, kwargs = arguments.symbolic(tracer, model)
        before = pytree.tree_flatten((args, kwargs))
        output = model.forward(*args, **kwargs)
        leaves, spec = pytree.tree_flatten((args, kwargs))
        if spec != before[1] or any(a is not b for a, b in zip(leaves, before[0], strict=True)):
            tracer.refuse("changes a list or dict that it was given")
        return output

    with preserved(model) as state:
        tracer = Tracer(model, opaque, state, careful)
        return tracer, tracer.run(model, call)


def _readers(tracer: Tracer) -> dict[str, tuple[nn.Module, frozenset[str]]]:
    """Each traced module, with the names that its traced code mentions."""
    whole = [getattr(constant, "__func__", None) for constant in tracer.constants.values()]
    names = {
        kind: frozenset().union(*(names_in(f.__code__) for f in methods_run(kind, ignore=whole)))
        for kind in {type(module) for module in tracer.entered.values()}
    }
    traced = (item for item in tracer.entered.items() if item[0] not in tracer.opaque)
    return {path: (module, names[type(module)]) for path, module in traced}


def _stale_readers(
    readers: dict[str, tuple[nn.Module, frozenset[str]]], changes: list[Change]
) -> Iterable[tuple[str, str]]:
    """The traced modules that may have built into the graph a value which changes at run time."""
    for owner, name, only_swaps_tensor in changes:
        for path, (module, names) in readers.items():
            if name not in names or (only_swaps_tensor and name in dir(owner)):
                continue
            if owner is None or any(part is owner for part in module.modules()):
                yield path, f"reads `{name}`, which a hook or an opaque module changes"


def _blind_readers(graph: fx.Graph) -> Iterable[tuple[str, str]]:
    """The modules that fetched an attribute of a proxy only to ask `is` or `hasattr` of it."""
    for node in graph.nodes:
        if node.meta.get(INSPECTED) and not node.users:
            path, line = source.origin(node)
            yield path, f"inspects `.{node.args[1]}` of a tensor{source.at(line)}"


def _tidy(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        node.meta.pop("is_wrapped", None)
        if not node.users and (node.op == "get_attr" or node.target is getattr):
            graph.erase_node(node)
        elif node.target in AUGMENTED and len(node.args[0].users) > 1:
            node.target = _as_call(node.target)


def _mark_numbers(graph: fx.Graph) -> None:
    """Marks the nodes that may give a size, as a proxy does not know its type."""
    for node in graph.nodes:
        given = node.all_input_nodes
        is_derived = node.op == "call_function" and given and all(NUMBER in n.meta for n in given)
        is_operator = getattr(node.target, "__module__", None) in ("_operator", "math", __name__)
        if node.target in _GIVE_NUMBERS or (is_derived and is_operator):
            node.meta[NUMBER] = False


@functools.cache
def _as_call(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Hides `operator` from fx, whose `a += b` would change a number `a` for its other users."""

    def call(left: Any, right: Any) -> Any:
        return operator(left, right)

    call.__name__ = call.__qualname__ = operator.__name__
    return call
