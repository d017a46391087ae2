"""Opens the user's own checkpoints, so that the planner chooses what to replay."""

import operator
from typing import Any

from torch import fx

from memsave_fx.capture.dynamo import user_checkpoint
from memsave_fx.compat import private
from memsave_fx.ir.graph import BODY, Graph
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.ir.source import origin
from memsave_fx.options import Options
from memsave_fx.trace.observe import Traced


def offer(traced: Traced, options: Options) -> Form:
    """Those whose second run changes nothing, so that leaving it out cannot show."""
    graph, trace = traced.graph, traced.trace
    found = []
    if trace.stopped or "recompute" not in options.enabled:
        return ()
    for node in graph.body.find_nodes(op="call_function", target=user_checkpoint):
        record, body = trace.nodes[node.name], graph.fetch(node.args[0].target)
        draws_anew = node.kwargs.get("preserve_rng_state") is False and any(
            kernel.is_random for kernel in trace.kernels_of(record)
        )
        is_plain = not (record.writes or draws_anew or private.checkpoint_context(body))
        is_plain &= all(user.target is operator.getitem for user in node.users)
        if is_plain and not options.excludes(origin(node).module):
            found.append(Candidate(Kind.OPEN, (node.name,)))
    return tuple(found)


def emit(graph: Graph, call: fx.Node) -> None:
    fetch = call.all_input_nodes[0]
    inner: fx.Graph = graph.fetch(fetch.target).meta[BODY]
    placeholders = inner.find_nodes(op="placeholder")
    copies: dict[fx.Node, Any] = dict(zip(placeholders, call.args[1:], strict=True))
    with graph.body.inserting_before(call):
        results: Any = graph.body.graph_copy(inner, copies)
    for node in inner.find_nodes(op="get_attr"):
        copies[node].target = f"{fetch.target}.{node.target}"
    for pick in list(call.users):
        pick.replace_all_uses_with(results[pick.args[1]])
        graph.body.erase_node(pick)
    graph.body.erase_node(call)
    if not fetch.users:
        graph.body.erase_node(fetch)
