"""Other spellings of nodes, which let the later passes do more.

Each file has an `offer`, which finds the nodes; an `emit`, which edits the graph for one that was
chosen; and the functions that the new nodes call.
"""

from typing import Any

from torch import fx

from memsave_fx.ir.source import origin
from memsave_fx.options import Options
from memsave_fx.trace.observe import Traced


def nodes_of(traced: Traced, options: Options) -> list[fx.Node]:
    """Those that the trace has reached, and that the user has not excluded."""
    nodes = (node for node in traced.graph.body.nodes if node.name in traced.trace.nodes)
    return [node for node in nodes if not options.excludes(origin(node).module)]


def call_beside(beside: fx.Node, target: Any, *args: object, name: str = "") -> fx.Node:
    """With a `name`, the new node is called the same whichever other nodes are edited."""
    unique = f"{beside.name}_{name}" if name else None
    node = beside.graph.create_node("call_function", target, args, name=unique)  # type: ignore[arg-type]
    node.meta = dict(beside.meta)
    return node


def retarget(node: fx.Node, target: Any, *args: Any) -> None:
    """Makes `node` a call of another function. It keeps its name and its users."""
    node.op, node.target = "call_function", target
    node.args, node.kwargs = args, {}
