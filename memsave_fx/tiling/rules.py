"""The table of the kernels that can run in tiles. A kernel that is not in it ends a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from memsave_fx.compat import private
from memsave_fx.ops.dropout import spread_bits
from memsave_fx.tiling import links
from memsave_fx.tiling.axis import Axis, Flow
from memsave_fx.trace.dataflow import Op, Operand
from memsave_fx.trace.lowering import ELEMENTWISE_LOSSES
from memsave_fx.trace.traits import Trait, traits_of

aten = torch.ops.aten

VIEWS = {aten.view.default, private.reshape_apart.default, private.reshape_alias}
_RESHAPES = {aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}
_RESHAPES |= VIEWS


class Rule(NamedTuple):
    links: links.Links
    # Changes the arguments to suit a tile. It is given them, the flow and the result's shape.
    resize: Callable[[list[Any], Flow, list[int]], None] | None = None
    # The inputs whose numbers backward reads, if it does not read the result's. None for all.
    reads: Callable[[Op], Iterable[Operand]] | None = None
    selects: bool = False  # whether its second result says where in the input its first lies


def rule_for(op: Op) -> Rule | None:
    if not op.is_movable:
        return None
    if op.func in _RESHAPES:
        return _RESHAPE
    rule = RULES.get(op.packet)
    if Trait.ELEMENTWISE in traits_of(op.func):  # as some overloads of `max` and `min` are
        return rule if rule and rule.links is links.broadcast else _ELEMENTWISE
    return rule


def has_rule(op: Op) -> bool:
    rule = rule_for(op)
    return rule is not None and (rule is _RESHAPE or any(rule.links(op)))


def is_reshape(op: Op) -> bool:
    return op.func in _RESHAPES


def takes_statistics(op: Op) -> bool:
    """Whether it is a batch norm that mixes all that is in one channel."""
    return op.func is aten.native_batch_norm.default and op.argument("training")


def flow_through(op: Op, value: Operand, axis: Axis) -> Flow | None:
    """How `op` runs on a tile if `value`, one of its inputs or results, is split along `axis`."""
    rule, operands = rule_for(op), [*op.inputs, *op.results]
    if not rule or not all(v.numel for v in (*op.inputs, op.results[0])):
        return None
    if rule is _RESHAPE:
        first, second = (axis.reshaped(value.shape, other.shape) for other in operands)
        return first and second and Flow((first,), (second,))
    for link in rule.links(op):
        dims = [*link.inputs, *link.results]
        if dims[operands.index(value)] != axis.dim:
            continue
        if link.window and axis.outer * axis.inner > 1:
            return None
        axes = [
            None
            if dim is None
            else axis._replace(dim=dim, rows=operand.shape[dim] // (axis.outer * axis.inner))
            for operand, dim in zip(operands, dims, strict=True)
        ]
        count = len(op.inputs)
        return Flow(tuple(axes[:count]), tuple(axes[count:]), link.is_sum, link.window)
    return None


# What backward reads


def _nothing(op: Op) -> Iterable[Operand]:
    return ()


def _indices(op: Op) -> Iterable[Operand]:
    return (v for v in op.inputs if not (v.dtype.is_floating_point or v.dtype.is_complex))


def _other_factor(op: Op) -> Iterable[Operand]:
    """Of a product, perhaps with a bias."""
    factors = op.inputs[:2] if op.packet is aten.convolution else op.inputs[-2:]
    pairs = zip(factors, factors[::-1], strict=True) if len(factors) == 2 else ()
    return (value for value, other in pairs if other.requires_grad)


def _quotient(op: Op) -> Iterable[Operand]:
    divisor = op.args[1]  # either may be a number
    if not isinstance(divisor, Operand):
        return ()
    return op.inputs if divisor.requires_grad else [divisor]


# The arguments for a tile


def _to_shape(args: list[Any], flow: Flow, shape: list[int]) -> None:
    args[1] = shape


def _to_size_in_space(args: list[Any], flow: Flow, shape: list[int]) -> None:
    args[1] = shape[2:]


def _to_repeats(args: list[Any], flow: Flow, shape: list[int]) -> None:
    if (axis := flow.results[0]) and not flow.inputs[0]:
        args[1][axis.dim] = shape[axis.dim]


def _to_slice(args: list[Any], flow: Flow, shape: list[int]) -> None:
    if flow.window:
        args[2:4] = None, None  # the tile is given only the rows between these


def _to_samples(args: list[Any], flow: Flow, shape: list[int]) -> None:
    args[0], args[3] = args[0].contiguous(), shape[0]


def _to_groups(args: list[Any], flow: Flow, shape: list[int]) -> None:
    if (source := flow.inputs[0]) and source.dim == 1:  # so it is depthwise
        args[8] = shape[1]


def _without_gaps(args: list[Any], flow: Flow, shape: list[int]) -> None:
    """For a kernel that is slow on a tensor with gaps."""
    args[0] = args[0].contiguous(memory_format=private.suggest_memory_format(args[0]))


def _last_side_by_side(args: list[Any], flow: Flow, shape: list[int]) -> None:
    """For a kernel that takes no other layout."""
    args[:3] = [t if t.stride(-1) == 1 else t.contiguous() for t in args[:3]]


def _paired(args: list[Any], flow: Flow, shape: list[int]) -> None:
    args[0] = args[0].contiguous()  # so that each pair lies where a complex number may


def _each(names: str, links: links.Links, *rest: Any, **named: Any) -> dict[Any, Rule]:
    """A kernel that this torch lacks is in no trace, so it needs no rule."""
    packets = (getattr(aten, name, None) for name in names.split())
    return dict.fromkeys(filter(None, packets), Rule(links, *rest, **named))


def _upsampling(name: str, dims: int, reach: int) -> dict[Any, Rule]:
    return _each(f"upsample_{name}", links.upsampling(dims, reach), _to_size_in_space, _nothing)


_ELEMENTWISE = Rule(links.broadcast)
_RESHAPE = Rule(lambda op: (), reads=_nothing)
_ATTENTION = """
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
"""
_ALONG = """
    _softmax _safe_softmax _log_softmax glu logsumexp logcumsumexp cumsum cumprod cummax cummin
    amax amin aminmax argmax argmin any all prod var std var_mean std_mean linalg_vector_norm
    sort kthvalue median scatter scatter_reduce _fft_r2c _fft_c2r _fft_c2c
"""

RULES: dict[Any, Rule] = {
    **dict.fromkeys(ELEMENTWISE_LOSSES, _ELEMENTWISE),  # which a trace has only unreduced
    **_each("add sub neg clone _to_copy", links.broadcast, reads=_nothing),
    **_each("where masked_fill", links.broadcast, reads=_indices),
    **_each("mul", links.broadcast, reads=_other_factor),
    **_each("div", links.broadcast, reads=_quotient),
    **_each("expand", links.broadcast, _to_shape, _nothing),
    **_each("repeat", links.repeat, _to_repeats, _nothing),
    **_each("permute transpose t", links.permute, reads=_nothing),
    **_each("select split split_with_sizes unbind cat flip roll", links.along, reads=_nothing),
    **_each("slice", links.sliced, _to_slice, _nothing),
    **_each("stack", links.stack, reads=_nothing),
    **_each("view_as_real", links.complex_parts, reads=_nothing),
    **_each("view_as_complex", links.complex_parts, _paired, _nothing),
    **_each(_ALONG, links.along),
    **_each("max min topk", links.along, selects=True),
    **_each("sum", links.total, reads=_nothing),
    **_each("index", links.index, reads=_indices),
    **_each("index_select", links.index_select, reads=_indices),
    **_each("gather", links.gather, reads=_indices),
    **_each("scatter_add", links.scatter_add, reads=_indices),
    **_each("index_add", links.index_add, reads=_indices),
    **_each("index_put", links.index_put, reads=_indices),
    **_each("embedding", links.embedding, reads=_indices),
    **_each("mm addmm bmm baddbmm", links.product, reads=_other_factor),
    **_each("_cdist_forward _euclidean_dist", links.distances),
    **_each(_ATTENTION, links.attention, _last_side_by_side),
    **_each("nll_loss_forward nll_loss2d_forward", links.nll_loss),
    **_each("native_group_norm", links.batch, _to_samples),
    **_each("cudnn_batch_norm", links.batch),
    **_each("native_batch_norm", links.batch_norm, _without_gaps),
    **_each(
        "native_layer_norm _fused_rms_norm",
        links.leading(lambda op: len(op.argument("normalized_shape"))),
    ),
    **_each("convolution", links.convolution, _to_groups, _other_factor),
    **_each("max_pool2d_with_indices avg_pool2d", links.pool(2)),
    **_each("max_pool3d_with_indices avg_pool3d", links.pool(3)),
    **_each("_adaptive_avg_pool2d", links.leading(lambda _: 2)),
    **_each("_adaptive_avg_pool3d", links.leading(lambda _: 3)),
    **_each("constant_pad_nd", links.pad, reads=_nothing),
    **_each("reflection_pad1d reflection_pad2d reflection_pad3d", links.pad),
    **_each("replication_pad1d replication_pad2d replication_pad3d", links.pad),
    **_each("pixel_shuffle pixel_unshuffle", links.shuffle, reads=_nothing),
    **_upsampling("nearest1d", 1, reach=0),
    **_upsampling("nearest2d", 2, reach=0),
    **_upsampling("nearest3d", 3, reach=0),
    **_upsampling("linear1d", 1, reach=1),
    **_upsampling("bilinear2d", 2, reach=1),
    **_upsampling("trilinear3d", 3, reach=1),
    **_upsampling("bicubic2d", 2, reach=2),
    spread_bits: Rule(links.leading(lambda _: 1)),
}
