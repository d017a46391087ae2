"""The passes that offer other spellings of nodes, which let the later ones do more."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from memsave_fx.capture.functions import autograd_function
from memsave_fx.ir.calls import bound_arguments, canonical, embedding_arguments, picked
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Storage, Trace
from memsave_fx.options import Options
from memsave_fx.tiling.search import SMALLEST
from memsave_fx.trace.observe import Traced

_MIN_SLICES = 4
_ALIGNED = 32  # features. Keys and values then start on a cache line, in eager's one tensor too.
_MULTIHEAD_EXTRAS = (
    *("need_weights", "use_separate_proj_weight", "add_zero_attn"),
    *("bias_k", "bias_v", "static_k", "static_v"),
)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_READ_STRIDES = ("stride", "contiguous", "as_strided", "view_as_complex")


def _nodes(traced: Traced, options: Options) -> list[fx.Node]:
    nodes = (node for node in traced.graph.body.nodes if node.name in traced.trace.nodes)
    return [node for node in nodes if not options.excludes(origin(node).module)]


def split_multihead(traced: Traced, options: Options) -> Form:
    """Writes out the self-attention of `nn.MultiheadAttention`, which a graph has as one node.

    Its parts can then be replayed alone, and its backward fills no zeros.
    """

    def is_plain(node: fx.Node) -> bool:
        given, call = bound_arguments(node), traced.calls.get(node.name)
        if not call or not traced.trace.nodes[node.name].saved:
            return False
        if any(given[name] not in (None, False) for name in _MULTIHEAD_EXTRAS):
            return False
        sequence, *others = call.tensors
        return (
            given["query"] is given["key"] is given["value"]
            and len(sequence.shape) == 3
            and sequence.numel > 0
            and sequence.shape[2] % _ALIGNED == 0
            and all(type(given[name]) is bool for name in ("training", "is_causal"))
            and all(value.dtype.is_floating_point for value in others)  # the masks too
        )

    return tuple(
        Candidate(Kind.SPLIT_MULTIHEAD, (node.name,))
        for node in (_nodes(traced, options) if "recompute" in options.enabled else ())
        if node.target is F.multi_head_attention_forward and is_plain(node)
    )


def split_attention(traced: Traced, options: Options) -> Form:
    """Brings the dropout inside attention into the graph, where rules and plans can reach it.

    A CPU has no fused kernel for attention with dropout. It keeps the weights three times over:
    after the softmax, as a float mask, and after the dropout.
    """

    def is_unfused_with_dropout(node: fx.Node) -> bool:
        record = traced.trace.nodes[node.name]
        kernels = {kernel.name for kernel in traced.trace.kernels_of(record)}
        dtypes = {storage and storage.dtype for storage in (record.reads[0][0], *record.results)}
        return (
            {"_safe_softmax", "bernoulli_"} <= kernels  # a GPU's dropout has another kernel
            and dtypes in ({"float32"}, {"float64"})  # half precision is computed in float32
            and not node.kwargs.get("enable_gqa")
        )

    return tuple(
        Candidate(Kind.SPLIT_ATTENTION, (node.name,))
        for node in (_nodes(traced, options) if "dropout" in options.enabled else ())
        if node.target is F.scaled_dot_product_attention and is_unfused_with_dropout(node)
    )


def unbind_loops(traced: Traced, options: Options) -> Form:
    """Takes at once the slices that a loop takes one by one, as in `x[:, t]`.

    The backward of each slice would fill a tensor as large as all of `x`, and add it to the others.
    """
    found = []
    for node in _nodes(traced, options):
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
        if (
            is_alike
            and calls[1].arguments[0][0] is torch.Tensor
            and calls[1].tensors[0].requires_grad
        ):
            found.append(Candidate(Kind.UNBIND, (node.name,), (*dims,)))
    return tuple(found)


def drop_unread(traced: Traced, options: Options) -> Form:
    """Leaves out large elementwise results that nobody reads, which would have to exist whole.

    Accelerate casts all of a model's outputs to float32, even logits that the trainer ignores.
    """
    unread, trace = dict[fx.Node, None](), traced.trace
    for node in reversed(_nodes(traced, options) if "tile" in options.enabled else ()):
        record, call = trace.nodes[node.name], traced.calls.get(node.name)
        is_pure = call and call.is_for_result and not (record.hazard or record.writes)
        is_large = any(s and math.prod(s.shape) > SMALLEST for s in record.results)
        draws = any(kernel.is_random for kernel in trace.kernels_of(record))
        is_idle = node.op.startswith("call") and unread.keys() >= node.users.keys()
        if is_idle and is_pure and is_large and record.is_elementwise and not draws:
            unread[node] = None
    is_worth_it = any(trace.nodes[node.name].made for node in unread)
    return tuple(Candidate(Kind.DROP, (node.name,)) for node in unread) * is_worth_it


def tie_embeddings(traced: Traced, options: Options) -> Form:
    """Routes the second use of a large embedding's weight through the embedding.

    Once a budget has shrunk the rest, the sum of the two gradients would set the peak.
    """
    nodes, found = _nodes(traced, options) if options.budget else [], []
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


def defer_statistics(traced: Traced, options: Options) -> Form:
    """Moves the update of batch norm's running statistics to the end of the graph.

    What is left changes nothing, so it may be fused, tiled and replayed.
    """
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

    nodes = filter(is_deferrable, _nodes(traced, options))
    return tuple(Candidate(Kind.DEFER_STATISTICS, (n.name, *counter_of(n))) for n in nodes)


def to_channels_last(traced: Traced, options: Options, trace_of: Callable[[Form], Traced]) -> Form:
    """Runs a CPU's convolutions channels-last, as Inductor would, unless that could show."""
    form, moved, eager = list[Candidate](), set[fx.Node](), traced.trace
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


def split_recurrent(traced: Traced, options: Options, count: int, taken: Form) -> Form:
    """Offers `count` pieces along time for each recurrent layer that is in no region of `taken`."""
    found, inside = [], {name for region in taken for name in region.nodes}
    for node in _nodes(traced, options):
        args: Any = node.args
        if node.target not in _RECURRENT or node.name in inside or node.kwargs:
            continue
        if not all(type(arg) in (bool, int, float) for arg in args[3:]):  # as for packed sequences
            continue
        layers, dropout, train, is_both_ways, is_turned = args[4:]
        sequence = traced.calls[node.name].tensors[0] if node.name in traced.calls else None
        # cuDNN has a random stream of its own, and wants all the weights of a layer together.
        is_on_cpu = sequence is not None and sequence.device.type == "cpu"
        if sequence and (is_on_cpu or not (is_both_ways or (train and dropout and layers > 1))):
            numbers = min(count, sequence.shape[is_turned]), 1 if is_on_cpu else layers
            found.append(Candidate(Kind.PIECES, (node.name,), numbers))
    return tuple(found)
