"""Routes the second use of a large embedding's weight through the embedding.

Autograd may hold the gradient from each use and their sum, which is the weight three times over.
Once a budget has shrunk the rest, that would set the peak.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from memsave_fx.compat import private
from memsave_fx.ir.calls import embedding_arguments
from memsave_fx.ir.graph import COMMENT
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.ops.common import applies, is_plain_backward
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


class _TiedEmbedding(private.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices)
        ctx.rows, ctx.padding = len(weight), -1 if padding is None else padding % len(weight)
        return F.embedding(indices, weight, padding), weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, other: Tensor | None) -> Any:
        if grad is None:
            return None, other, None
        own = torch.ops.aten.embedding_dense_backward(
            grad, ctx.saved_tensors[0], ctx.rows, ctx.padding, False
        )
        if other is None:
            return None, own, None
        is_plain = is_plain_backward(own) and is_plain_backward(other)
        return None, own.add_(other) if is_plain else own + other, None


def tied_embedding(indices: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor]:
    """The rows, and the weight for its other use. Backward adds the two gradients in place."""
    if applies(weight):
        return _TiedEmbedding.apply(indices, weight, padding)
    return F.embedding(indices, weight, padding), weight
