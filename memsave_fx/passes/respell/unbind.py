"""Takes at once the slices that a loop takes one by one, as in `x[:, t]`.

The backward of each slice would fill a tensor as large as all of `x`, and add it to the others.
"""

from typing import Any

import torch
from torch import fx

from memsave_fx.ir.calls import picked
from memsave_fx.ir.graph import COMMENT
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.options import Options
from memsave_fx.passes.respell import call_beside, nodes_of
from memsave_fx.trace.observe import Traced

_MIN_SLICES = 4


def offer(traced: Traced, options: Options) -> Form:
    found = []
    for node in nodes_of(traced, options):
        if len(node.users) < _MIN_SLICES or not node.op.startswith("call"):
            continue
        picks, record = list(map(picked, node.users)), traced.trace.nodes[node.name]
        storage = record.results[0] if len(record.results) == 1 else None
        # Torch forbids writes to such slices, and to their base.
        if not all(picks) or not storage or storage.is_external or storage.is_output:
            continue
        dims, indices = map(set, zip(*picks, strict=True))
        calls: list[Any] = [traced.calls.get(each.name) for each in (node, *node.users)]
        if storage.version or len(dims) > 1 or len(indices) < len(picks) or not all(calls):
            continue
        is_alike = len({call.settings for call in calls}) == 1  # and not some under `no_grad`
        is_tensor = calls[1].arguments[0][0] is torch.Tensor
        if is_alike and is_tensor and calls[1].tensors[0].requires_grad:
            found.append(Candidate(Kind.UNBIND, (node.name,), (*dims,)))
    return tuple(found)


def emit(node: fx.Node, candidate: Candidate) -> None:
    users = list(node.users)
    with node.graph.inserting_after(node):
        slices = call_beside(node, torch.unbind, node, candidate.numbers[0])
    slices.meta[COMMENT] = "spares backward a whole tensor for each slice"
    for user in users:
        user.args = slices, picked(user)[1]  # type: ignore[index]
