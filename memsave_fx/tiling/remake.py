"""The pass that makes a pairwise tensor anew for each loop that reads it.

One that is reduced along both its dimensions is made twice. Each reduction then has a loop of its
own, whose tiles hold whole rows or whole columns. So it is the very kernel of eager's that picks
among equals. A mask that many layers of attention read is made just before each, and so in tiles.
"""

from __future__ import annotations

import math

from torch import fx

from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.tiling.find import loops_through
from memsave_fx.tiling.search import SMALLEST
from memsave_fx.tiling.survey import Survey
from memsave_fx.trace.dataflow import Op, Operand

_EXPANSION = 8  # a pairwise tensor is at least so many times the size of what it is made from
_FEWEST_ROWS = 16
_MOST_OPS = 64
_LONG = 2**20  # pairs of positions. A mask with fewer is small beside the layers that read it.


def offer_remakes(survey: Survey) -> Form:
    found, seen = list[Candidate](), set[Op]()
    for op in (op for ops in survey.ops.values() for op in ops if op.inputs and not op.is_view):
        least = max(SMALLEST, _EXPANSION * max(value.root.numel for value in op.inputs))
        if op.results[0].numel > least and op not in seen:
            seen.update(ops := _downstream(op, least))
            found += filter(None, [_candidate(survey, ops, least)])
    return tuple(found)


def offer_masks(survey: Survey) -> Form:
    found = list[Candidate | None]()
    for ops in survey.ops.values():
        if not any(value.requires_grad for op in ops for value in op.results):
            continue
        given = (value for op in ops for value in op.inputs if value.op and value.op not in ops)
        if (mask := next(filter(_is_mask, given), None)) and (makers := _makers_of_mask(mask)):
            positions = _with_aliases(survey, makers, ops[0].position)
            if all(position in survey.ops for position in positions):
                found.append(_checked(survey, positions, ops[:1]))
    return tuple(filter(None, found))


def _with_aliases(survey: Survey, makers: list[Op], reader: int) -> list[int]:
    """The nodes of `makers`, and those between that hand on what they made, as `to` may."""
    found = {op.position for op in makers}
    own = {storage for position in found for storage in survey.records[position].made}
    used = {survey.nodes[position] for position in (*found, reader)}
    for position in reversed(range(min(found), reader)):
        node, is_alias = survey.nodes[position], own & {*survey.records[position].results}
        if is_alias and used & node.users.keys():
            found.add(position)
            used.add(node)
    return sorted(found)


def _is_mask(value: Operand) -> bool:
    return not value.requires_grad and len(value.shape) > 1 and math.prod(value.shape[-2:]) >= _LONG


def _makers_of_mask(mask: Operand) -> list[Op]:
    """The ops that make it from far smaller tensors, if they are few and light."""
    least, large, ops = math.prod(mask.shape[-2:]) // _EXPANSION, [mask], list[Op]()
    for value in large:
        if not value.op or value.op.kernel.is_heavy or len(ops) > _MOST_OPS:
            return []
        ops.append(value.op)
        large += (v for v in value.op.inputs if v.root.numel > least and v not in large)
    return ops if mask.root.numel > least else []


def _downstream(first: Op, least: int) -> list[Op]:
    """`first`, and the ops that it leads to through tensors of more than `least` elements."""
    ops = [first]
    for op in ops:
        users = (user for value in op.results if value.numel > least for user in value.users)
        ops += (user for user in dict.fromkeys(users) if user not in ops)
        if len(ops) > _MOST_OPS:
            break
    return sorted(ops, key=lambda op: op.index)


def _candidate(survey: Survey, ops: list[Op], least: int) -> Candidate | None:
    large = [value for op in ops for value in op.results if value.numel > least]
    end = ops[-1].position
    is_open = len(ops) <= _MOST_OPS and all(op.position in survey.ops for op in ops)
    if not is_open or any(value.last_read > end for value in large):
        return None
    loops = [loop for loop in loops_through(ops, end, large[0]) if loop.rows >= _FEWEST_ROWS]
    left = [[op for op in ops if op not in loop.body and not op.is_view] for loop in loops]
    if not all(left):
        return None  # as one loop takes them all
    for loop, readers in zip(loops, left, strict=True):
        if max(op.position for op in loop.body) < readers[0].position:
            makers = _makers(readers, large)
            return _checked(survey, sorted({op.position for op in makers}), readers)
    return None


def _makers(readers: list[Op], large: list[Operand]) -> list[Op]:
    """The ops from which the `large` inputs of `readers` come."""
    ops = list(readers)
    for op in ops:
        makers = (value.op for value in op.inputs if value in large)
        ops += (maker for maker in dict.fromkeys(makers) if maker and maker not in ops)
    return ops[len(readers) :]


def _checked(survey: Survey, makers: list[int], readers: list[Op]) -> Candidate | None:
    """Unless the nodes at `makers` would do something else just before the first reader."""
    first, records = readers[0].position, survey.records
    own = {storage for position in makers for storage in records[position].made}
    settings = survey.traced.calls[survey.nodes[first].name].settings
    for position in makers:
        outside = (storage for storage, _ in records[position].reads if storage not in own)
        if (
            position >= first
            or any(survey.last_writes.get(storage, -1) >= position for storage in outside)
            or any(op.kernel.is_random for op in survey.ops[position])
            or survey.traced.calls[survey.nodes[position].name].settings != settings
        ):
            return None
    # The copies are cut off from all other nodes, so none may alias, change or hook what they make.
    known = {survey.nodes[position] for position in (*makers, *(op.position for op in readers))}
    for position in range(makers[0], readers[-1].position + 1):
        node, record = survey.nodes[position], records[position]
        is_touching = any(storage in own for storage, _ in record.reads)
        is_alias = node not in known and own & {*record.results} and known & node.users.keys()
        is_writing = record.writes and position not in makers
        if is_touching and (is_alias or is_writing or position not in survey.ops):
            return None
    positions = [*dict.fromkeys(op.position for op in readers), *makers]
    names = tuple(survey.nodes[position].name for position in positions)
    return Candidate(Kind.REMAKE, names, (len(names) - len(makers),))


def emit_remake(first: fx.Node, candidate: Candidate) -> None:
    """The candidate names the readers, and then the nodes that make what they read."""
    graph, (count,) = first.graph, candidate.numbers
    nodes, copies = {node.name: node for node in graph.nodes}, dict[fx.Node, fx.Node]()
    for node in map(nodes.__getitem__, candidate.nodes[count:]):
        arguments = fx.map_arg((node.args, node.kwargs), lambda given: copies.get(given, given))
        name = f"{first.name}_{node.name}"
        copies[node] = graph.create_node(node.op, node.target, *arguments, name)
        copies[node].meta = dict(node.meta)
    for reader in map(nodes.__getitem__, candidate.nodes[:count]):
        for node, copy in copies.items():
            reader.replace_input_with(node, copy)
    # The last reader to get copies leaves the first makers with no use.
    if all(user in copies for node in copies for user in node.users):
        for node in reversed(copies):
            graph.erase_node(node)
