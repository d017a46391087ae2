"""Gives a norm's statistics a pass of their own, so that the rest of it can be tiled in space.

What is left is a scale and a shift for each channel. That pays for a batch of so few samples that
one of them is too large for a tile.
"""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx.compat import private
from memsave_fx.ir.calls import canonical
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.options import Options
from memsave_fx.passes.respell import call_beside, nodes_of, retarget
from memsave_fx.passes.respell.statistics import normalise_batch
from memsave_fx.tiling.search import SMALLEST
from memsave_fx.trace.observe import Traced

_MOST_SAMPLES = 3
_PARTS = 16  # in which the deviations are summed, so that they never exist whole


def offer(traced: Traced, options: Options) -> Form:
    found = []
    for node in nodes_of(traced, options):
        if (given := _arguments(node)) is None or (call := traced.calls.get(node.name)) is None:
            continue
        input, result = call.tensors[0], traced.trace.nodes[node.name].results[0]
        is_large = (
            len(input.shape) > 2 and input.shape[0] <= _MOST_SAMPLES and input.numel > SMALLEST
        )
        is_laid_out_alike = traced.trace.nodes[node.name].strides[:1] == [input.stride]
        if is_large and is_laid_out_alike and result and node.args[:1] == (given["input"],):
            is_widened = result.dtype != str(input.dtype)[6:]  # by autocast
            # The node that will scale and shift, by which a region is known to hold this edit.
            readers = [user.name for user in node.users if user.args[1:] == (0,)]
            names = (node.name, *readers) if node.target is normalise_batch else (node.name,)
            found.append(Candidate(Kind.SPLIT_NORM, names, (is_widened,)))
    return tuple(found)


def _arguments(node: fx.Node) -> dict[str, Any] | None:
    """Those of a norm that takes statistics from its input, and changes nothing."""
    if node.target is normalise_batch:
        return dict(zip(("input", "weight", "bias", "eps"), node.args, strict=True))
    if (call := canonical(node)) is None or call.op not in ("group_norm", "instance_norm"):
        return None
    has_buffers = any(call.arguments.get(name) for name in ("running_mean", "running_var"))
    is_plain = not has_buffers and call.arguments.get("use_input_stats", True) is True
    return call.arguments if is_plain else None


def emit(node: fx.Node, candidate: Candidate) -> None:
    given, is_batch_norm = _arguments(node), node.target is normalise_batch
    assert given
    input, weight, eps = given["input"], given.get("weight"), given.get("eps", 1e-5)
    arguments = input, weight, eps, given.get("num_groups"), is_batch_norm
    if is_batch_norm:  # whose other results stay where they are
        retarget(node, statistics, *arguments)
        parts, (node,) = node, (user for user in node.users if user.args[1:] == (0,))
    else:
        parts = call_beside(node, statistics, *arguments, name="statistics")
    with node.graph.inserting_before(node):
        line = call_beside(node, operator.getitem, parts, 0, name="line")
        item = partial(call_beside, node, operator.getitem, line)
        mean, scale = item(0, name="centre"), item(1, name="scale")
    retarget(
        node, scale_and_shift, input, mean, scale, given.get("bias"), bool(candidate.numbers[0])
    )


def statistics(
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    groups: int | None,
    is_batch_norm: bool,
) -> tuple[tuple[Tensor, Tensor], Tensor, Tensor, int]:
    """The mean and the scale; and then what `normalise_batch` gives beside its output."""
    dims = (0,) * is_batch_norm + tuple(range(2, input.dim()))
    mean, variance = (part.flatten(1) for part in _Moments.apply(input, dims))
    if groups:
        means, variances = (part.unflatten(1, (groups, -1)) for part in (mean, variance))
        shared = means.mean(2, keepdim=True).expand_as(means)
        spread = (variances + (means - shared).square()).mean(2, keepdim=True)
        mean, variance = shared.flatten(1), spread.expand_as(means).flatten(1)
    inverse = (variance + eps).rsqrt()
    scale = inverse if weight is None else inverse * weight
    shape = *scale.shape, *(1,) * (input.dim() - 2)
    count = input.numel() // input.size(1)
    return (mean.view(shape), scale.view(shape)), mean[0].detach(), inverse[0].detach(), count


def scale_and_shift(
    input: Tensor, mean: Tensor, scale: Tensor, bias: Tensor | None, is_widened: bool
) -> Tensor:
    output = (input - mean) * scale
    output = output if bias is None else output + bias.view(mean.shape[1:])
    return output if is_widened else output.to(input.dtype)


class _Moments(private.Function):
    """The mean and the variance over `dims`, in float32 at least."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        parts = input.chunk(_PARTS, max(dims, key=input.size))
        wide = torch.promote_types(input.dtype, torch.float32)
        total = sum(part.sum(dims, keepdim=True, dtype=wide) for part in parts)
        ctx.count = input.numel() // total.numel()  # type: ignore[union-attr]
        mean: Any = total / ctx.count
        squares: Any = sum((part - mean).square_().sum(dims, keepdim=True) for part in parts)
        ctx.save_for_backward(input, mean)
        return mean, squares / ctx.count

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, None]:
        input, mean = ctx.saved_tensors
        slope = 2 * of_variance / ctx.count
        return (input - mean).mul_(slope).add_(of_mean / ctx.count), None
