"""Taking over a graph from Dynamo, and finding where in the model it runs."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from memsave_fx import _torch, source
from memsave_fx.capture.graph import BoundGraph

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_VARIABLE = re.compile(r"^\w+(\['[^']*'\])?(\.__self__)?\.?")  # L['self'].


class Caller(NamedTuple):
    """The modules whose calls are in progress, beneath `torch.compile`."""

    model: nn.Module | None  # the outermost
    innermost: nn.Module | None
    is_compiled_model: bool  # as opposed to one of the models that a compiled function calls

    def path(self) -> str:
        """The path of the innermost module. After a graph break, a graph starts from there."""
        modules = self.model.named_modules() if self.model is not None else ()
        return next((path for path, module in modules if module is self.innermost), "")


def find_caller() -> Caller:
    """Dynamo tells a backend nothing of the model and shares graphs among models, so look up."""
    stack = list(source.frames(sys._getframe(1)))
    entries = [depth for depth, frame in enumerate(stack) if _torch.enters_compiled_code(frame)]
    if not entries:
        return Caller(None, None, False)
    modules = [_torch.called_module(frame) for frame in stack[: entries[-1] + 2]]
    found = [_torch.uncompiled(module) for module in modules if module is not None]
    if not found:
        return Caller(None, None, False)
    return Caller(found[-1], found[0], modules[-1] is not None)


def adopt(module: fx.GraphModule) -> BoundGraph:
    """`module` with real checkpoints, and origins relative to the innermost running module."""
    innermost = find_caller().innermost
    named = innermost.named_modules() if innermost is not None else ()
    paths = {str(id(part)): path for path, part in named}
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            _use_real_checkpoints(part)
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.type = None
        # Dynamo's own notes hold fake tensors, and through them the whole compilation.
        node.meta = {source.ORIGIN: source.Origin(_module_path(node, paths), _line(node))}
    return BoundGraph(module, graph, {})


def _use_real_checkpoints(module: fx.GraphModule) -> None:
    """Dynamo's stand-in for a checkpoint does not put the random state back when run as it is."""
    nodes = [node for node in module.graph.nodes if _torch.is_dynamo_checkpoint(node.target)]
    for node in nodes:
        node.target = user_checkpoint
    if nodes:
        module.recompile()


def user_checkpoint(body: fx.GraphModule, *args: object, **options: object) -> object:
    # Dynamo passes the weights as arguments, to which the reentrant kind would be no better.
    settings = {**options, **_torch.checkpoint_context(body), "use_reentrant": False}
    return checkpoint(body, *args, **settings)


def _module_path(node: fx.Node, paths: dict[str, str]) -> str:
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    key, (spelled, _) = next(reversed(stack.items()))
    return paths.get(key.partition("@")[0], _VARIABLE.sub("", spelled))


def _line(node: fx.Node) -> source.Line | None:
    found = _FRAME.findall(node.meta.get("stack_trace") or "")
    return source.best_line(source.Line(file, int(number)) for file, number in reversed(found))
