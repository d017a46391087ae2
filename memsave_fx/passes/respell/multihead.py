"""Writes out the self-attention of `nn.MultiheadAttention`, which a graph has as one node.

Its parts can then be replayed alone, and its backward fills no zeros.
"""

import operator
from functools import partial

import torch.nn.functional as F
from torch import Tensor, fx

from memsave_fx.ir.calls import bound_arguments
from memsave_fx.ir.graph import COMMENT
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.options import Options
from memsave_fx.passes.respell import call_beside, nodes_of, retarget
from memsave_fx.trace.observe import Traced

_ALIGNED = 32  # features. Keys and values then start on a cache line, in eager's one tensor too.
_EXTRAS = (
    *("need_weights", "use_separate_proj_weight", "add_zero_attn"),
    *("bias_k", "bias_v", "static_k", "static_v"),
)


def offer(traced: Traced, options: Options) -> Form:
    def is_plain(node: fx.Node) -> bool:
        given, call = bound_arguments(node), traced.calls.get(node.name)
        if not call or not traced.trace.nodes[node.name].saved:
            return False
        if any(given[name] not in (None, False) for name in _EXTRAS):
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
        for node in (nodes_of(traced, options) if "recompute" in options.enabled else ())
        if node.target is F.multi_head_attention_forward and is_plain(node)
    )


def emit(node: fx.Node, _: Candidate) -> None:
    given, call = bound_arguments(node), partial(call_beside, node)
    sequence, count = given["query"], given["num_heads"]
    length = call(len, sequence)  # taken now, so that the sequence need not outlive its product
    packed = call(F.linear, sequence, given["in_proj_weight"], given["in_proj_bias"])
    heads = call(split_heads, packed, count)
    heads.meta[COMMENT] = "spares backward a whole tensor for each of the three"
    query, key, value = (call(operator.getitem, heads, index) for index in range(3))

    mask, padding = given["attn_mask"], given["key_padding_mask"]
    is_causal = given["is_causal"] and padding is None  # torch then takes the hint for the mask
    is_masked = not is_causal and (mask is not None or padding is not None)
    mask = call(one_mask, mask, padding, count) if is_masked else None
    dropout = given["dropout_p"] if given["training"] else 0.0
    attended = call(F.scaled_dot_product_attention, query, key, value, mask, dropout, is_causal)

    rows = call(join_heads, attended)
    rows = call(F.linear, rows, given["out_proj_weight"], given["out_proj_bias"])
    retarget(node, as_sequence, rows, length)


def split_heads(packed: Tensor, count: int) -> tuple[Tensor, ...]:
    """The queries, keys and values, laid out as `nn.MultiheadAttention` has them."""
    parts = packed.unflatten(2, (3, count, -1)).unbind(2)
    return tuple(part.contiguous().permute(1, 2, 0, 3) for part in parts)


def one_mask(mask: Tensor | None, padding: Tensor | None, count: int) -> Tensor | None:
    """The sum of the two float masks of `nn.MultiheadAttention`, for `count` heads."""
    if mask is not None:
        mask = mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (-1, count))
    if padding is None:
        return mask
    padding = padding[:, None, None].expand(-1, count, -1, -1).contiguous()
    return padding if mask is None else mask + padding


def join_heads(heads: Tensor) -> Tensor:
    """A row for each place in each sequence."""
    return heads.permute(2, 0, 1, 3).reshape(-1, heads.size(1) * heads.size(3))


def as_sequence(rows: Tensor, length: int) -> tuple[Tensor, None]:
    """What `nn.MultiheadAttention` returns when its weights are not asked for."""
    return rows.view(length, -1, rows.size(1)), None
