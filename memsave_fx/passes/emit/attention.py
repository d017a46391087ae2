"""Writing attention out in parts, each of which a rule or a plan can reach alone."""

from __future__ import annotations

import operator
from functools import partial

import torch
import torch.nn.functional as F
from torch import fx

from memsave_fx.ir.calls import bound_arguments
from memsave_fx.ir.graph import COMMENT
from memsave_fx.ir.plan import Candidate
from memsave_fx.ops.attention import (
    as_sequence,
    attention_weights,
    join_heads,
    one_mask,
    split_heads,
)
from memsave_fx.passes.emit.recurrent import call_beside

_ATTENTION = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def split_at_dropout(node: fx.Node, _: Candidate) -> None:
    given = dict(zip(_ATTENTION, node.args, strict=False)) | node.kwargs
    rest = given.get("attn_mask"), given.get("is_causal", False), given.get("scale")
    weights = call_beside(node, attention_weights, given["query"], given["key"], *rest)
    dropped = call_beside(node, F.dropout, weights, given["dropout_p"])
    node.target, node.args, node.kwargs = torch.matmul, (dropped, given["value"]), {}


def split_multihead(node: fx.Node, _: Candidate) -> None:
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
    node.target, node.args, node.kwargs = as_sequence, (rows, length), {}
