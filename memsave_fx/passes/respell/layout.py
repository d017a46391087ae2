"""Runs a CPU's convolutions channels-last, as Inductor would, unless that could show."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, fx

from memsave_fx.capture.functions import autograd_function
from memsave_fx.ir.calls import canonical
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Storage, Trace
from memsave_fx.options import Options
from memsave_fx.passes.respell import call_beside
from memsave_fx.trace.observe import Traced

_READ_STRIDES = ("stride", "contiguous", "as_strided", "view_as_complex")


def offer(traced: Traced, options: Options, trace_of: Callable[[Form], Traced]) -> Form:
    eager = traced.trace
    form: list[Candidate] = []
    moved: set[fx.Node] = set()  # whose results may have another layout
    for node in traced.graph.body.nodes:
        call = canonical(node)
        if call and call.op == "conv2d" and not options.excludes(origin(node).module):
            form.append(Candidate(Kind.CHANNELS_LAST, (node.name,)))
            moved.add(node)
        elif not moved.isdisjoint(node.all_input_nodes):
            moved.add(node)
            is_view = node.op == "call_method" and node.target in ("view", "view_as")
            if is_view and not any(isinstance(a, torch.dtype) for a in node.args):
                form.append(Candidate(Kind.RESHAPE, (node.name,)))
    trace = trace_of(tuple(form)).trace
    if trace.stopped or _changed_views(trace, eager) != _changed_views(eager, eager):
        return ()

    def differs(node: fx.Node) -> bool:
        return node in moved and trace.nodes[node.name].strides != eager.nodes[node.name].strides

    output = traced.graph.body.output_node()
    readers = (node for node in moved - {output} if any(map(differs, node.all_input_nodes)))
    if any(_may_notice(node, eager) for node in readers):
        return ()
    for node in filter(differs, output.all_input_nodes):
        record = eager.nodes[node.name]
        if len(record.strides) > 1 or eager.outputs.count(record.results[0]) > 1:
            return ()
        form.append(Candidate(Kind.RESTORE_STRIDES, (node.name,), record.strides[0]))
    return tuple(form)


def _may_notice(node: fx.Node, trace: Trace) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    reads_strides = name != "contiguous" and any(word in name for word in _READ_STRIDES)
    is_unknown = node.op == "call_module" or node.target is autograd_function
    return reads_strides or is_unknown or bool(trace.nodes[node.name].hazard)


def _changed_views(trace: Trace, names: Trace) -> set[frozenset[str]]:
    """For each storage that is changed in place, the nodes of `names` that give a view of it."""
    views: defaultdict[Storage, set[str]] = defaultdict(set)
    for name in names.nodes:
        for storage in trace.nodes[name].results:
            if storage and storage.version:
                views[storage].add(name)
    return set(map(frozenset, views.values()))


def emit_channels_last(node: fx.Node, _: Candidate) -> None:
    call = canonical(node)
    assert call
    input = call.arguments["input"]
    node.replace_input_with(input, call_beside(node, channels_last, input))


def emit_reshape(node: fx.Node, _: Candidate) -> None:
    node.target = str(node.target).replace("view", "reshape")


def emit_old_strides(node: fx.Node, candidate: Candidate) -> None:
    with node.graph.inserting_before(output := node.graph.output_node()):
        output.replace_input_with(node, call_beside(node, with_strides, node, candidate.numbers))


def channels_last(input: Tensor) -> Tensor:
    if input.dim() != 4 or not input.is_cpu or input.dtype == torch.float64:
        return input
    return input.contiguous(memory_format=torch.channels_last)


def with_strides(input: Tensor, stride: tuple[int, ...]) -> Tensor:
    """`input`, dense, with its dimensions in the order of `stride`."""
    order = sorted(range(input.dim()), key=lambda dim: -stride[dim])
    back = sorted(range(len(order)), key=order.__getitem__)
    return input.permute(order).contiguous().permute(back)
