"""The module that runs a rewritten graph, and its code as people read it."""

from __future__ import annotations

import re
from functools import cached_property
from types import FrameType
from typing import Any

from torch import fx, nn

from memsave_fx.compat import private
from memsave_fx.ir.graph import COMMENT, MODEL, Graph
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.source import Origin, frames, origin
from memsave_fx.options import Options
from memsave_fx.passes.emit.candidates import apply
from memsave_fx.runtime.sites import add_sites

_ASSIGNMENT = re.compile(r"^(\w+) = .*", re.MULTILINE)
_DELETION = re.compile(r";  (\w+ = )+None(?=(  # .*)?$)", re.MULTILINE)
_MANY_LOCALS, _CHUNK_SLOTS = 200, 2**11


def emit(graph: Graph, plan: Plan, options: Options) -> BoundModule:
    rewritten = apply(
        graph, plan.candidates, options if plan.uses_inductor else options.without_inductor()
    )
    return BoundModule(add_sites(rewritten, plan.sites, options.budget is not None))


class BoundModule(fx.GraphModule):
    """Unlike a plain `GraphModule` it copies nothing: it reads from the model at every call."""

    bound: Graph

    def __init__(self, graph: Graph) -> None:
        super().__init__(nn.Module(), fx.Graph(), "Rewritten")
        vars(self).update({**graph.extras, MODEL: graph.model, "bound": graph})
        vars(self).update({name: getattr(graph.model, name) for name in private.SHARED_TABLES})
        comments = {n.name: n.meta[COMMENT] for n in graph.body.nodes if COMMENT in n.meta}

        def comment(line: re.Match[str]) -> str:
            return f"{line[0]}  # {comments[line[1]]}" if line[1] in comments else line[0]

        body = graph.body if graph.body.owning_module is None else graph.copy().body
        body.on_generate_code(lambda _: lambda parts: [_ASSIGNMENT.sub(comment, "".join(parts))])
        self.graph = body
        # CPython keeps frames in chunks of 16 KiB. If a graph's frame nearly fills one, each call
        # from it maps and unmaps another. A frame that is too large for a chunk gets room to spare.
        forward: Any = type(self).forward
        if (code := forward.__code__).co_nlocals > _MANY_LOCALS:
            forward.__code__ = code.replace(co_stacksize=code.co_stacksize + _CHUNK_SLOTS)

    @cached_property
    def origins(self) -> dict[int, Origin]:
        """By the line of its code."""
        named = {node.name: origin(node) for node in self.graph.nodes}
        lines = enumerate((line.split(" = ")[0].strip() for line in self.code.splitlines()), 1)
        return {number: named[name] for number, name in lines if name in named}

    def __getattr__(self, name: str) -> Any:
        if MODEL not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(vars(self)[MODEL], name)


def readable(module: fx.GraphModule) -> str:
    """Its code, without the statements that only free a tensor."""
    return _DELETION.sub("", module.code).strip()


def running_origin(frame: FrameType) -> Origin:
    """Of the node that is running, if `frame` was called from a graph and no module since."""
    for caller in frames(frame):
        if private.called_module(caller) is not None:
            break
        module = caller.f_locals.get("self") if caller.f_code.co_name == "forward" else None
        if isinstance(module, BoundModule):
            return module.origins.get(caller.f_lineno, Origin())
    return Origin()
