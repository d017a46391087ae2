"""Moving the update of batch norm's running statistics to the end of the graph.

What is left changes nothing, so Inductor may fuse it and a plan may replay it.
"""

from __future__ import annotations

import operator
from collections import Counter

from torch import Tensor, fx

from memsave_fx.ir.calls import canonical
from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Step
from memsave_fx.ops.statistics import normalise_batch, update_statistics
from memsave_fx.options import Options


def defer_statistics(module: BoundGraph, step: Step, options: Options) -> BoundGraph:
    graph = module.copy_graph()
    if any(_buffers(module, node) for node in graph.nodes if node.op == "call_module"):
        return module  # an opaque module may read the statistics unseen
    readers = Counter(storage for node in step.nodes.values() for storage, _ in node.reads)
    for node in list(graph.nodes):
        call = canonical(node)
        if not call or call.op != "batch_norm" or options.excludes(origin(node).module):
            continue
        given, record = call.arguments, step.nodes[node.name]
        written = [record.reads[index][0] for index in record.writes]
        is_plain = all(s and readers[s] == 1 and s.dtype in ("float32", "float64") for s in written)
        if given.get("training") is not True or len(written) != 2 or not is_plain:
            continue
        eps, momentum = given.get("eps", 1e-5), given.get("momentum", 0.1)
        with graph.inserting_before(node):
            args = given["input"], given.get("weight"), given.get("bias"), eps
            parts = graph.call_function(normalise_batch, args)
            statistics = [graph.call_function(operator.getitem, (parts, i)) for i in (1, 2, 3)]
        with graph.inserting_before(graph.output_node()):
            running = given["running_mean"], given["running_var"]
            update = graph.call_function(update_statistics, (*running, *statistics, momentum, eps))
        for new in (parts, *statistics, update):
            new.meta = node.meta
        node.op, node.target, node.args = "call_function", operator.getitem, (parts, 0)
        node.kwargs = {}
    return module.with_graph(graph)


def _buffers(module: BoundGraph, node: fx.Node) -> list[Tensor]:
    return list(operator.attrgetter(str(node.target))(module).buffers())
