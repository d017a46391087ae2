"""The pass that opens the user's own checkpoints, so that the planner chooses what to replay."""

from __future__ import annotations

import operator

from memsave_fx.capture.dynamo import user_checkpoint
from memsave_fx.compat import private
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.ir.source import origin
from memsave_fx.options import Options
from memsave_fx.trace.observe import Traced


def open_checkpoints(traced: Traced, options: Options) -> Form:
    """Those whose second run changes nothing, so that leaving it out cannot show."""
    graph, trace, found = traced.graph, traced.trace, []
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
