"""Lets several picks from one large tensor share a gradient, as a loss over a lattice makes them.

The backward of each would fill a tensor as large as their source, and a gather would keep that.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx.compat import private
from memsave_fx.ir.graph import COMMENT
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.ops.common import unchanged
from memsave_fx.options import Options
from memsave_fx.passes.respell import call_beside, nodes_of, retarget
from memsave_fx.tiling.search import SMALLEST
from memsave_fx.trace.observe import Traced

_BASIC = (int, slice, type(None), type(...))


def offer(traced: Traced, options: Options, taken: Form) -> Form:
    """For each tensor of which little is read, the picks that are in no region of `taken`."""
    free = {node.name for node in nodes_of(traced, options)}
    free -= {name for region in taken for name in region.nodes}
    records, found = traced.trace.nodes, []
    for source in traced.graph.body.nodes:
        picks = sorted(user for user in source.users if _is_pick(user, source))
        calls: list[Any] = [traced.calls.get(pick.name) for pick in picks]
        if len(picks) < 2 or not all(calls) or not free.issuperset(pick.name for pick in picks):
            continue
        if calls[0].arguments[0][0] is not Tensor:  # but a tuple
            continue
        value, storage = calls[0].tensors[0], records[picks[0].name].reads[0][0]
        is_large = value.numel > SMALLEST and value.requires_grad and value.dtype.is_floating_point
        # To autograd a pick is no view here, so nobody may write to it or to its source.
        is_fixed = storage and not storage.version and not storage.is_output
        is_alike = len({call.settings for call in calls}) == 1
        read = sum(result.numel for op in value.users for result in op.results)
        if is_large and is_fixed and is_alike and 2 * read <= value.numel:
            found.append(Candidate(Kind.PICKS, tuple(pick.name for pick in picks)))
    return tuple(found)


def _is_pick(node: fx.Node, source: fx.Node) -> bool:
    if node.kwargs or node.args[:1] != (source,):
        return False
    if node.target is operator.getitem:
        index = node.args[1] if type(node.args[1]) is tuple else (node.args[1],)
        return all(type(item) in _BASIC for item in index)
    return node.target in ("gather", torch.gather) and len(node.args) == 3


def emit(first: fx.Node, candidate: Candidate) -> None:
    source = link = first.all_input_nodes[0]
    for node in sorted(user for user in source.users if user.name in candidate.nodes):
        with node.graph.inserting_before(node):
            both = call_beside(node, pick, link, source, *node.args[1:], name="picked")
            link = call_beside(node, operator.getitem, both, 1, name="link")
        both.meta[COMMENT] = "adds to the gradient of the other picks"
        retarget(node, operator.getitem, both, 0)


def pick(link: Tensor, source: Tensor, where: Any, index: Tensor | None = None) -> Any:
    """`source[where]`, or a gather along `where`; and the `link` for the next pick.

    The first link is the source itself. The gradient passes back along the links, and since nobody
    else has those, each pick can add to it in place.
    """
    return _Pick.apply(link, source.detach(), where, index)


class _Pick(private.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, source: Tensor, where: Any, index: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        # Not by `save_for_backward`, as the backward pass of a later pick comes through here too.
        ctx.index, ctx.version = index, 0 if index is None else private.version(index)
        ctx.where, ctx.shape = where, source.shape
        picked = source[where].detach() if index is None else source.gather(where, index)
        return picked, source.new_empty_strided(source.shape, (0,) * source.dim())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, total: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            total = grad.new_zeros(ctx.shape) if total is None else total
            if ctx.index is None:
                total[ctx.where].add_(grad)
            else:
                total.scatter_add_(ctx.where, unchanged(ctx.index, ctx.version), grad)
        return total, None, None, None
