"""Parting a graph of forward and backward: what forward keeps, and what backward makes again."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

from memsave_fx.compat import private


class Halves(NamedTuple):
    forward: fx.Graph  # from the inputs, to the outputs and then what else is kept
    backward: fx.Graph  # from what is kept and the outputs' gradients, to the inputs' gradients
    kept_inputs: list[int]
    kept_outputs: list[int]
    masks: list[int]  # among what else is kept: bytes that are zero or one


def partition(joint: fx.Graph, inputs: int, outputs: int, saved: Sequence[int]) -> Halves:
    """`joint` takes `inputs`, then what only backward has; it gives `outputs`, then gradients.

    Fused ops cost almost nothing to rerun, so only inputs and the results of reductions are kept.
    Masks are too, where a bit for each element stands in for an input. So are the `saved`
    outputs, which eager keeps as well, where one stands in for several inputs, as a sum does.
    """
    placeholders = list(joint.find_nodes(op="placeholder"))
    primals, tangents = placeholders[:inputs], placeholders[inputs:]
    results = results_of(joint)
    late = set(tangents)
    for node in joint.nodes:
        if not late.isdisjoint(node.all_input_nodes):
            late.add(node)

    def kept_with(is_kept: Callable[[fx.Node], bool]) -> list[fx.Node]:
        def stops(node: fx.Node) -> bool:
            return node not in late and (node.op == "placeholder" or is_kept(node))

        needed = _ancestors(results[outputs:], stops)
        return [node for node in joint.nodes if node in needed and stops(node)]

    keepable = {results[i]: i for i in saved if results[i] not in primals}
    choices = (
        kept_with(_is_reduced),
        kept_with(lambda node: _is_reduced(node) or _is_mask(node)),
        kept_with(lambda node: _is_reduced(node) or node in keepable),
    )
    kept = min(choices, key=lambda nodes: sum(map(_kept_bytes, nodes)))
    given, returned = [n for n in kept if n in primals], [n for n in kept if n in keepable]
    made = [node for node in kept if node not in (*given, *returned)]
    masks = [index for index, node in enumerate(made) if _is_mask(node)]
    for index in masks:
        made[index] = _through_bytes(made[index])
    return Halves(
        _between(joint, primals, [*results[:outputs], *made]),
        _between(joint, [*given, *returned, *made, *tangents], results[outputs:]),
        list(map(primals.index, given)),
        [keepable[node] for node in returned],
        masks,
    )


def _through_bytes(mask: fx.Node) -> fx.Node:
    """Hands `mask` on as bytes, which a CPU's kernels store far faster than bools."""
    users, like = list(mask.users), mask.meta["val"]
    chain = [mask]
    convert = torch.ops.prims.convert_element_type.default
    for op, arguments, dtype in (
        (torch.ops.aten.where.Scalar, (1.0, 0.0), torch.float32),
        (convert, (torch.uint8,), torch.uint8),
        (convert, (torch.float32,), torch.float32),
        (torch.ops.aten.gt.Scalar, (0,), torch.bool),
    ):
        with mask.graph.inserting_after(chain[-1]):
            chain.append(mask.graph.call_function(op, (chain[-1], *arguments)))
        layout = like.shape, like.stride(), dtype, like.device
        chain[-1].meta["val"] = private.fake_empty(like.fake_mode, *layout)
    for user in users:
        user.replace_input_with(mask, chain[-1])
    return chain[2]


def results_of(graph: fx.Graph) -> list[Any]:
    """The nodes, and Nones, that `graph` returns."""
    return list(cast(Any, graph.output_node().args[0]))


def _size(node: fx.Node) -> int:
    value = node.meta.get("val")
    return value.numel() if isinstance(value, Tensor) else 0


def _is_reduced(node: fx.Node) -> bool:
    op = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_view = getattr(op.target, "is_view", False)
    return not is_view and any(0 < 4 * _size(node) <= _size(n) for n in op.all_input_nodes)


def _is_mask(node: fx.Node) -> bool:
    is_view = getattr(node.target, "is_view", True)
    return not is_view and _size(node) > 0 and node.meta["val"].dtype == torch.bool


def _kept_bytes(node: fx.Node) -> float:
    return _size(node) * (1 / 8 if _is_mask(node) else node.meta["val"].element_size())


def _ancestors(nodes: Iterable[fx.Node | None], stops: Callable[[fx.Node], bool]) -> set[fx.Node]:
    found, pending = set(), list(filter(None, nodes))
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if stops(node) else node.all_input_nodes
    return found


def _between(
    joint: fx.Graph, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node | None]
) -> fx.Graph:
    graph, needed = fx.Graph(), _ancestors(outputs, set(inputs).__contains__)
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in joint.nodes:
        if node in copies:
            copies[node].meta["val"] = node.meta["val"]
        elif node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([node and copies[node] for node in outputs])
    return graph
