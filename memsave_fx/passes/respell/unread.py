"""Leaves out large elementwise results that nobody reads, which would have to exist whole.

Accelerate casts all of a model's outputs to float32, even logits that the trainer ignores.
"""

import math

from torch import fx

from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.options import Options
from memsave_fx.passes.respell import nodes_of
from memsave_fx.tiling.search import SMALLEST
from memsave_fx.trace.observe import Traced


def offer(traced: Traced, options: Options) -> Form:
    unread, trace = dict[fx.Node, None](), traced.trace
    for node in reversed(nodes_of(traced, options) if "tile" in options.enabled else ()):
        record, call = trace.nodes[node.name], traced.calls.get(node.name)
        is_pure = call and call.is_for_result and not (record.hazard or record.writes)
        is_large = any(s and math.prod(s.shape) > SMALLEST for s in record.results)
        draws = any(kernel.is_random for kernel in trace.kernels_of(record))
        is_idle = node.op.startswith("call") and unread.keys() >= node.users.keys()
        if is_idle and is_pure and is_large and record.is_elementwise and not draws:
            unread[node] = None
    if not any(trace.nodes[node.name].made for node in unread):
        return ()
    return tuple(Candidate(Kind.DROP, (node.name,)) for node in unread)


def emit(node: fx.Node, _: Candidate) -> None:
    node.graph.erase_node(node)
