"""Taking over a graph from Dynamo, and finding where in the model it runs."""

from __future__ import annotations

import functools
import re
import sys
from itertools import dropwhile, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from memsave_fx.capture.functions import autograd_function, prepare_graphs
from memsave_fx.capture.handlers import has_handler, may_swallow
from memsave_fx.capture.input_hook import requiring_grad
from memsave_fx.compat import private
from memsave_fx.errors import CaptureError
from memsave_fx.ir import source
from memsave_fx.ir.graph import BODY, FIXED, NUMBER, SIZES, Graph
from memsave_fx.ir.tensors import is_dense

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_MANGLING = re.compile(r"^[lg]_(self_|fn_)?|(?<![a-z0-9])(modules|parameters|buffers)_")
_BY_TABLE = re.compile(r"(\.__dict__\['_modules'\]|\._modules)\['([^']*)'\]")  # a child's name
_VARIABLE = re.compile(r"^\w+(\['[^']*'\])?(\.args)?(\[\d+\])?(\.__self__)?\.?")  # L['self'].

_SCALAR = "memsave_scalar"  # on a node whose result requires a gradient: whether it is one number


class Caller(NamedTuple):
    """The calls that are in progress beneath `torch.compile`."""

    model: nn.Module | None = None  # the outermost module
    innermost: nn.Module | None = None
    is_compiled_model: bool = False  # and not one of the models that a compiled function calls
    is_direct: bool = True  # whether no code of the model's lies between the entry and the graph

    def path(self) -> str:
        """The path of the innermost module. After a graph break, a graph starts from there."""
        modules = self.model.named_modules() if self.model is not None else ()
        return next((path for path, module in modules if module is self.innermost), "")


def find_caller() -> Caller:
    """Dynamo tells a backend nothing of the model and shares graphs among models, so look up."""
    stack = list(source.frames(sys._getframe().f_back))
    entries = [depth for depth, frame in enumerate(stack) if private.enters_compiled_code(frame)]
    if not entries:
        return Caller()
    depth = entries[-1]
    outside = dropwhile(lambda frame: source.is_ours(frame.f_code.co_filename), stack[depth + 1 :])
    modules = [private.called_module(frame) for frame in (*stack[: depth + 1], *islice(outside, 1))]
    found = [private.uncompiled(module) for module in modules if module is not None] or [None]
    is_direct = sum(source.is_model_file(f.f_code.co_filename) for f in stack[:depth]) <= 1
    is_direct &= found[0] is found[-1]
    return Caller(found[-1], found[0], modules[-1] is not None, is_direct)


def adopt(module: fx.GraphModule) -> Graph:
    """`module` with the model's own names, and origins relative to the innermost running module.

    Raises:
        CaptureError: if the graph would not do what the user's code does.
    """
    innermost = find_caller().innermost
    named = innermost.named_modules() if innermost is not None else ()
    paths = {str(id(part)): path for path, part in named}
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    sizes = set().union(*(private.size_symbols(part.graph) for part in parts))
    for code in private.traced_code():
        if may_swallow(code):
            raise CaptureError(f"`{code.co_qualname}` may catch a kernel's error.")
    for part in parts:
        _check_handlers(part.graph)
        _replace_stand_ins(part)
    for part in parts:
        for node in part.graph.find_nodes(op="call_function", target=user_checkpoint):
            body: Any = part.get_submodule(node.args[0].target)
            body.meta[BODY] = _adopted(body.graph, paths, sizes)
    return Graph(module, _adopted(module.graph, paths, sizes))


def _adopted(graph: fx.Graph, paths: dict[str, str], sizes: set[Any]) -> fx.Graph:
    body, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        origin = source.Origin(_module_path(node, paths), _line(node.meta.get("stack_trace") or ""))
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copy = copies[node] = body.create_node(
            node.op, node.target, args, kwargs, _name(node, origin)
        )
        if node.op == "placeholder":
            copy.target = copy.name
        # Dynamo's own notes hold fake tensors, and through them the whole compilation.
        copy.meta = {source.ORIGIN: origin, **_marks(node, sizes)}
        example = node.meta.get("example_value")
        if isinstance(example, Tensor) and example.requires_grad:
            copy.meta[_SCALAR] = not example.dim()
        is_open = isinstance(example, Tensor | torch.SymInt) and private.symbols_in(example)
        if node.op == "placeholder" and is_open and not copy.meta.get(FIXED):
            is_known = not isinstance(example, Tensor) or is_dense(example)
            copy.meta[SIZES] = private.formulas_of(example) if is_known else ()
    return body


def without_inputs_of_loss(graph: Graph) -> Graph | None:
    """A copy that returns None for each result from which it makes its loss, if there is any."""
    output = (graph := graph.copy()).body.output_node()
    losses = [node for node in output.all_input_nodes if node.meta.get(_SCALAR)]
    earlier = dict.fromkeys(given for loss in losses for given in loss.all_input_nodes)
    for node in reversed(graph.body.nodes):
        earlier.update(dict.fromkeys(node.all_input_nodes if node in earlier else ()))
    unread = {node for node in output.all_input_nodes if node in earlier and node not in losses}
    unread = {node for node in unread if node.meta.get(_SCALAR) is False}
    output.args = fx.map_arg(output.args, lambda node: None if node in unread else node)
    return graph if unread else None


def modules_in(graph: Graph) -> set[str]:
    """The paths that its nodes come from, those inside its checkpoints included."""
    parts = (part for part in graph.model.modules() if isinstance(part, fx.GraphModule))
    bodies = graph.body, *(part.meta[BODY] for part in parts if BODY in part.meta)
    return {source.origin(node).module for body in bodies for node in body.nodes}


def _name(node: fx.Node, origin: source.Origin) -> str:
    """`layers_0_weight` for an input, and a layer's path for the op that is all of that layer."""
    name = node.name
    if node.op == "placeholder":
        name = _MANGLING.sub("", name).rstrip("_") or name
    elif origin.module and node.op == "call_function" and _is_layer(node):
        name = re.sub(r"[^0-9A-Za-z]+", "_", origin.module)
    return f"layer_{name}" if name[0].isdigit() else name


def _is_layer(node: fx.Node) -> bool:
    kind = next(reversed(node.meta["nn_module_stack"].values()))[1]
    return getattr(kind, "__module__", "").startswith("torch.nn.modules.")


def _marks(node: fx.Node, sizes: set[Any]) -> dict[str, bool]:
    example = node.meta.get("example_value")
    if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool):
        symbols = private.symbols_in(example)  # none for a fixed size that is read from a tensor
        is_free = sizes.isdisjoint(symbols) and (bool(symbols) or node.op == "placeholder")
        return {NUMBER: is_free, FIXED: is_free}
    if not isinstance(example, Tensor) or not example.dim() or private.symbols_in(example):
        return {}
    # Dynamo's guards hold all about a tensor of fixed sizes, but for whether it was computed.
    return {FIXED: isinstance(example, nn.Parameter) or not example.requires_grad}


def _check_handlers(graph: fx.Graph) -> None:
    """A graph runs outside the user's `try`, so a handler could not catch a kernel's error."""
    stacks = (node.meta.get("stack_trace") or "" for node in graph.nodes if "call" in node.op)
    for file, number in dict.fromkeys(_FRAME.findall("\n".join(dict.fromkeys(stacks)))):
        if has_handler(file, int(number)):
            raise CaptureError(f"The `try` round {file}:{number} may catch a kernel's error.")


def _check_sums(call: fx.Node) -> None:
    """A reentrant checkpoint adds to `.grad` by itself, which a graph cannot do in that order."""
    for given in call.all_input_nodes if call.kwargs.get("use_reentrant") is not False else ():
        weight = given.meta.get("example_value")
        if isinstance(weight, nn.Parameter) and weight.requires_grad and len(given.users) > 1:
            raise CaptureError("A weight is used both in a reentrant checkpoint and outside it.")


def _replace_stand_ins(module: fx.GraphModule) -> None:
    """Run as they are, Dynamo's checkpoint forgets the random state, and its function leaks."""
    replaced = False
    for node in module.graph.nodes:
        if private.is_dynamo_checkpoint(node.target):
            _check_sums(node)
            node.target, replaced = user_checkpoint, True
        elif private.is_traced_autograd_function(node.target):
            prepare_graphs(module, node)
            node.target, replaced = autograd_function, True
        elif node.target is requiring_grad:
            node.op, node.target, replaced = "call_method", "requires_grad_", True
    if replaced:
        module.recompile()


def user_checkpoint(body: fx.GraphModule, *args: object, **options: object) -> object:
    # Dynamo passes the weights as arguments, to which the reentrant kind would be no better.
    settings = {**options, **private.checkpoint_context(body), "use_reentrant": False}
    if options.get("use_reentrant") is not False:  # that kind runs all of its code again
        settings["early_stop"] = False
    inputs = zip(body.graph.find_nodes(op="placeholder"), args, strict=True)
    # A checkpoint refuses an argument that has changed, such as batch norm's count of batches.
    written = {index: arg for index, (node, arg) in enumerate(inputs) if _is_written(node)}

    # By these, an update in backward knows that the weights may yet be read.
    aliases = [arg.detach() for arg in args if isinstance(arg, nn.Parameter)]

    def run(*given: object, _: object = aliases) -> object:
        return body(*(written.get(index, arg) for index, arg in enumerate(given)))

    given = (None if index in written else arg for index, arg in enumerate(args))
    return checkpoint(run, *given, **settings)


def _is_written(buffer: fx.Node) -> bool:
    methods = (u for u in buffer.users if u.op == "call_method" and u.args[0] is buffer)
    return "buffers" in buffer.name and any(str(user.target).endswith("_") for user in methods)


def _module_path(node: fx.Node, paths: dict[str, str]) -> str:
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    key, (spelled, _) = next(reversed(stack.items()))
    spelled = _BY_TABLE.sub(r".\2", spelled)
    return paths.get(key.partition("@")[0], _VARIABLE.sub("", spelled))


@functools.lru_cache(maxsize=1024)
def _line(stack: str) -> source.Line | None:
    found = _FRAME.findall(stack)
    return source.best_line(source.Line(file, int(number)) for file, number in reversed(found))
