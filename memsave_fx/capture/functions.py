"""Running a user's `autograd.Function` that Dynamo has turned into two graphs.

Dynamo's own runner holds the saved tensors in a closure. An output among them makes a cycle that no
collector sees, so every step leaks. Here they are saved as the user's function would save them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from memsave_fx.compat import private
from memsave_fx.compat.private import pytree
from memsave_fx.errors import CaptureError


class _Traced(private.Function):
    @staticmethod
    def forward(ctx: Any, graphs: Sequence[fx.GraphModule], marks: Any, *args: Any) -> Any:
        output, values = graphs[0].forward(*args)
        results = output if isinstance(output, tuple | list) else [output]
        ctx.mark_dirty(*(results[index] for index in marks.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(results[i] for i in marks["non_differentiable_idx"]))
        # What the function stored on `ctx` itself is exempt from the check for in-place changes.
        checked = [i for i in marks["saved_for_backward_idx"] if isinstance(values[i], Tensor)]
        ctx.save_for_backward(*(values[index] for index in checked))
        ctx.graph, ctx.checked = graphs[1], checked
        ctx.values = [None if index in checked else value for index, value in enumerate(values)]
        # By these, an update in backward knows that the weights may yet be read.
        ctx.aliases = [value.detach() for value in ctx.values if isinstance(value, Tensor)]
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = dict(zip(ctx.checked, ctx.saved_tensors, strict=True))
        values = (saved.get(index, value) for index, value in enumerate(ctx.values))
        found = ctx.graph.forward(*grads, *values)
        return None, None, *(found if isinstance(found, tuple | list) else [found])


def prepare_graphs(module: fx.GraphModule, call: fx.Node) -> None:
    """Lets backward run in autograd's grad mode, as the user's does, for second derivatives."""
    bodies: Any = call.args[:2]
    forward, backward = (getattr(module, body.target) for body in bodies)
    outputs, values = forward.graph.output_node().args[0]
    checked: Any = call.kwargs["saved_for_backward_idx"]
    stored = (value for index, value in enumerate(values) if index not in checked)
    if set(pytree.tree_leaves(outputs)) & set(stored):
        raise CaptureError("An autograd function stores its own output on `ctx`.")
    for node in backward.graph.find_nodes(op="call_function", target=private.set_grad_enabled):
        backward.graph.erase_node(node)
    backward.recompile()


def autograd_function(
    forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **marks: Any
) -> Any:
    return _Traced.apply((forward, backward), marks, *args)
