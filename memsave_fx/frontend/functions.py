"""Running a user's `autograd.Function` that Dynamo has turned into two graphs.

Dynamo's own runner holds the saved tensors in a closure. An output among them makes a cycle that no
collector sees, so every step leaks. Here they are saved as the user's function would save them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from memsave_fx.compat import private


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
        ctx.values = [
            None if index in checked else value.detach() if isinstance(value, Tensor) else value
            for index, value in enumerate(values)
        ]
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = dict(zip(ctx.checked, ctx.saved_tensors, strict=True))
        values = (saved.get(index, value) for index, value in enumerate(ctx.values))
        found = ctx.graph.forward(*grads, *values)
        return None, None, *(found if isinstance(found, tuple | list) else [found])


def autograd_function(
    forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **marks: Any
) -> Any:
    return _Traced.apply((forward, backward), marks, *args)
