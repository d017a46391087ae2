"""One form for the function, method and in-place spellings of an op.

Modules need none of their own, as both ways in trace through them. A node is read in this form but
not rewritten into it, so whatever no rule takes runs exactly as the user spelled it.
"""

from __future__ import annotations

import inspect
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from memsave_fx.compat import private
from memsave_fx.ir import source


@dataclass(frozen=True)
class Call:
    """A node as a call of `torch.nn.functional.<op>`, with the arguments that were given."""

    node: fx.Node
    op: str
    arguments: dict[str, Any]


class _Spelling(NamedTuple):
    op: str
    parameters: tuple[str, ...]
    implied: dict[str, Any]


_SIGNATURES = {
    "relu": "inplace",
    "relu6": "inplace",
    "leaky_relu": "negative_slope inplace",
    "hardtanh": "min_val max_val inplace",
    "clamp": "min max",
    "dropout": "p training inplace",
    "linear": "weight bias",
    "batch_norm": "running_mean running_var weight bias training momentum eps",
    "group_norm": "num_groups weight bias eps",
    "instance_norm": "running_mean running_var weight bias use_input_stats momentum eps",
    "pad": "pad mode value",
    "rfft": "n dim norm",
    "rfft2": "s dim norm",
    "rfftn": "s dim norm",
} | {
    f"{op}{dims}d": parameters
    for dims in (1, 2, 3)
    for op, parameters in {
        "conv": "weight bias stride padding dilation groups",
        "conv_transpose": "weight bias stride padding output_padding groups dilation",
        "max_pool": "kernel_size stride padding dilation ceil_mode return_indices",
        "avg_pool": "kernel_size stride padding ceil_mode count_include_pad divisor_override",
        "adaptive_avg_pool": "output_size",
    }.items()
}
_ALIASES = {
    "clip": ("clamp", "min max"),
    "clamp_min": ("clamp", "min"),
    "clamp_max": ("clamp", "max"),
}
# Where the functions in `torch` and `torch.ops.aten` differ from those in `F`.
_NATIVE_SIGNATURES = {
    "batch_norm": "weight bias running_mean running_var training momentum eps cudnn_enabled",
    "group_norm": "num_groups weight bias eps cudnn_enabled",
    "instance_norm": "weight bias running_mean running_var use_input_stats momentum eps "
    "cudnn_enabled",
}
_KEYWORDS = {"self": "input", "train": "training"}


def _spellings() -> dict[Any, _Spelling]:
    table: dict[Any, _Spelling] = {}
    names = {op: (op, parameters) for op, parameters in _SIGNATURES.items()} | _ALIASES
    for name, (op, signature) in names.items():
        for spelled, implied in ((name, {}), (f"{name}_", {"inplace": True})):
            native = _NATIVE_SIGNATURES.get(op, signature)
            packet = getattr(torch.ops.aten, spelled, None)
            for target, parameters in (
                (getattr(F, spelled, None), signature),
                (getattr(torch.fft, spelled, None), signature),
                (getattr(torch, spelled, None), native),
                (getattr(private.native_functional, spelled, None), native),
                (getattr(torch.Tensor, spelled, None), native),
                (spelled if hasattr(torch.Tensor, spelled) else None, native),
                (packet, native),
                (getattr(packet, "default", None), native),
            ):
                if target is not None:
                    table[target] = _Spelling(op, ("input", *parameters.split()), implied)
    return table


_SPELLINGS = _spellings()


def canonical(node: fx.Node, args: Any = None, kwargs: Any = None) -> Call | None:
    """`node`, or a call of it with these arguments; None if it is no op that a pass knows."""
    if node.op not in ("call_function", "call_method") or node.target not in _SPELLINGS:
        return None
    op, parameters, implied = _SPELLINGS[node.target]
    args, kwargs = (node.args, node.kwargs) if args is None else (args, kwargs)
    arguments = dict(zip(parameters, args, strict=False))
    arguments |= {_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    if len(arguments) != len(args) + len(kwargs) or arguments.keys() - set(parameters):
        return None
    if arguments.pop("cudnn_enabled", torch.backends.cudnn.enabled) != torch.backends.cudnn.enabled:
        return None
    return Call(node, op, arguments | implied)


def picked(node: fx.Node) -> tuple[int, int] | None:
    """The dimension and the index, if `node` is such as `x[3]` or `x[:, 3, :]`."""
    if node.target is not operator.getitem:
        return None
    index = node.args[1] if type(node.args[1]) is tuple else (node.args[1],)
    found = [(dim, item) for dim, item in enumerate(index) if item != slice(None)]
    return found[0] if len(found) == 1 and type(found[0][1]) is int and found[0][1] >= 0 else None  # type: ignore[return-value]


def op_name(node: fx.Node) -> str:
    if call := canonical(node):
        return call.op
    return (
        "module" if node.op == "call_module" else getattr(node.target, "__name__", str(node.target))
    )


def describe(node: fx.Node) -> str:
    """Such as "relu in layer1.0 at model.py:12", for messages."""
    path, line = source.origin(node)
    return f"{op_name(node)}{f' in {path}' if path else ''}{source.at(line)}"


def bound_arguments(node: fx.Node) -> dict[str, Any]:
    """Every argument by name, for a node that calls a function written in Python."""
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    bound.apply_defaults()
    return bound.arguments


def embedding_arguments(node: fx.Node) -> tuple[fx.Node, fx.Node, int | None] | None:
    """The indices, the weight and the padding of an embedding that has no other setting."""
    if node.target is not F.embedding:
        return None
    given = bound_arguments(node)
    if given["max_norm"] is not None or given["scale_grad_by_freq"] or given["sparse"]:
        return None
    return given["input"], given["weight"], given["padding_idx"]
