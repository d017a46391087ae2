"""Routes the second use of a large embedding's weight through the embedding.

Once a budget has shrunk the rest, the sum of the two gradients would set the peak.
"""

import operator
from typing import Any

import torch.nn.functional as F
from torch import fx

from memsave_fx.ir.calls import embedding_arguments
from memsave_fx.ir.graph import COMMENT
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.ops.tied import tied_embedding
from memsave_fx.options import Options
from memsave_fx.passes.respell import call_beside, nodes_of, retarget
from memsave_fx.tiling.search import SMALLEST
from memsave_fx.trace.observe import Traced


def offer(traced: Traced, options: Options) -> Form:
    nodes = nodes_of(traced, options) if options.budget else []
    found = []
    for position, node in enumerate(nodes):
        if not (given := embedding_arguments(node)) or node.name not in traced.calls:
            continue
        weight, record = given[1], traced.trace.nodes[node.name]
        others, value = weight.users.keys() - {node}, traced.calls[node.name].tensors[1]
        if len(others) != 1 or others.isdisjoint(nodes[position:]) or not record.saved:
            continue
        if any(other.target not in (F.linear, "t") for other in others):  # it may need a leaf
            continue
        storage = record.reads[1][0]
        is_left_alone = storage and storage.is_external and not storage.version
        if is_left_alone and value.requires_grad and value.numel > SMALLEST:
            found.append(Candidate(Kind.TIE, (node.name,)))
    return tuple(found)


def emit(node: fx.Node, _: Candidate) -> None:
    given: Any = embedding_arguments(node)
    (other,) = given[1].users.keys() - {node}
    both = call_beside(node, tied_embedding, *given)
    both.meta[COMMENT] = "adds the weight's two gradients in place"
    other.replace_input_with(given[1], call_beside(node, operator.getitem, both, 1))
    retarget(node, operator.getitem, both, 0)
