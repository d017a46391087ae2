"""Moves the update of batch norm's running statistics to the end of the graph.

What is left changes nothing, so it may be fused, tiled and replayed.
"""

import operator
from collections import Counter

import torch
from torch import Tensor, fx

from memsave_fx.ir.calls import canonical
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.options import Options
from memsave_fx.passes.respell import call_beside, nodes_of, retarget
from memsave_fx.trace.observe import Traced


def offer(traced: Traced, options: Options) -> Form:
    graph, records = traced.graph, traced.trace.nodes
    opaque = (graph.fetch(node.target) for node in graph.body.nodes if node.op == "call_module")
    if any([*module.buffers()] for module in opaque):
        return ()  # an opaque module may read the statistics unseen
    readers = Counter(storage for record in records.values() for storage, _ in record.reads)

    def is_deferrable(node: fx.Node) -> bool:
        call, record = canonical(node), records[node.name]
        if not call or call.op != "batch_norm" or call.arguments.get("training") is not True:
            return False
        written = [record.reads[index][0] for index in record.writes]
        is_plain = all(s and readers[s] == 1 and s.dtype in ("float32", "float64") for s in written)
        # With no weight, the batch's statistics would be rounded to the input's dtype.
        dtypes = {storage and storage.dtype for storage, _ in record.reads}
        is_rounded = call.arguments.get("weight") is None and len(dtypes) > 1
        return len(written) == 2 and is_plain and not is_rounded

    def counter_of(norm: fx.Node) -> tuple[str, ...]:
        """The module's `num_batches_tracked.add_(1)`, which comes just before."""
        node = norm.prev
        while node.op == "get_attr":
            node = node.prev
        if node.target != "add_" or node.users or node.args[1:] != (1,):
            return ()
        storage = records[node.name].reads[0][0]
        is_counter = storage and storage.is_external and storage.dtype == "int64"
        return (node.name,) if is_counter and readers[storage] == 1 else ()

    nodes = filter(is_deferrable, nodes_of(traced, options))
    return tuple(Candidate(Kind.DEFER_STATISTICS, (n.name, *counter_of(n))) for n in nodes)


def emit(node: fx.Node, candidate: Candidate) -> None:
    call = canonical(node)
    assert call
    given = call.arguments
    eps, momentum = given.get("eps", 1e-5), given.get("momentum", 0.1)
    affine = given.get("weight"), given.get("bias")
    parts = call_beside(node, normalise_batch, given["input"], *affine, eps, name="normalised")
    statistics = [
        call_beside(node, operator.getitem, parts, index, name=name)
        for index, name in enumerate(("mean", "inverse", "count"), 1)
    ]
    if len(candidate.nodes) > 1:  # its count of batches, which is a few nodes back
        counter = parts
        while counter.name != candidate.nodes[1]:
            counter = counter.prev
        node.graph.output_node().prepend(counter)
    with node.graph.inserting_before(node.graph.output_node()):
        running = given["running_mean"], given["running_var"]
        call_beside(node, update_statistics, *running, *statistics, momentum, eps, name="update")
    retarget(node, operator.getitem, parts, 0)


def normalise_batch(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The output, the batch's mean and inverse deviation, and the number of values in each."""
    output, mean, inverse = torch.native_batch_norm(input, weight, bias, None, None, True, 0.0, eps)
    return output, mean, inverse, input.numel() // input.size(1)


@torch.no_grad()
def update_statistics(
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    inverse: Tensor,
    count: int,
    momentum: float,
    eps: float,
) -> None:
    variance = inverse.pow(-2).sub_(eps).clamp_(min=0).mul_(count / (count - 1))
    # Torch's kernel hides this write from autograd too, as another call may have saved them.
    running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
    running_var.data.lerp_(variance.to(running_var.dtype), momentum)
