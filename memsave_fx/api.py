"""`rewrite` and `explain`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn

from memsave_fx.compat import private
from memsave_fx.devices.speeds import gpu_named
from memsave_fx.errors import OptionError
from memsave_fx.frontend import symbolic
from memsave_fx.frontend.symbolic import Arguments
from memsave_fx.module import RewrittenModule, original
from memsave_fx.options import Options
from memsave_fx.rehearsal import explain_compiled
from memsave_fx.report import Report
from memsave_fx.report.graph import report_on
from memsave_fx.runner import Runner
from memsave_fx.whole_step import Step, explain_step

_CAPTURES = ("backend", "rewrite", "step")


def rewrite(
    model: nn.Module,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> fx.GraphModule:
    """Returns a module that trains like `model`, on the same parameters, in less memory.

    Only the shapes of the examples are used. Without examples, the graph shows the swaps that its
    structure suggests until the first call settles them.

    Raises:
        CaptureError: if the `forward` of `model` itself cannot be traced faithfully.
    """
    lean = RewrittenModule(original(model), Options.parse(options))
    if example_args is None and example_kwargs is None:
        lean._rewriter.suggest()
    else:
        with torch.enable_grad():
            lean._rewriter.prepare(
                Arguments(*_call(lean._rewriter.model, example_args, example_kwargs))
            )
    return lean


def explain(
    model: Callable[..., Any],
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: Callable[[Any], Tensor] | None = None,
    capture: str = "backend",
    gpu: str | None = None,
    **options: Any,
) -> Report:
    """Predicts the peaks of one training step, and says what becomes of each kept storage.

    The step runs on fake tensors, so the model may be too big to train, or on the meta device.

    Args:
        loss_fn: Takes the model's output and returns the loss. By default the loss is the output's
            `loss` if it has one; otherwise every output gets a gradient.
        capture: The way in to explain: `"backend"`, `"rewrite"`, or `"step"`, which is implied
            for a function that `step` has wrapped.
        gpu: A card to plan for, such as `"H100"`, which need not be present.
    """
    if capture not in _CAPTURES:
        raise OptionError(
            f"Unknown `capture`: {capture!r}. The valid ones are: {', '.join(_CAPTURES)}."
        )
    if isinstance(step := getattr(model, "__func__", model), Step):
        model = step.function if step is model else MethodType(step.function, model.__self__)  # type: ignore[attr-defined]
        capture, options = "step", step.options.to_dict() | options
    parsed, device = Options.parse(options), None if gpu is None else gpu_named(gpu)
    if loss_fn is not None and not callable(loss_fn):
        raise OptionError(f"`loss_fn` must be a function of the model's output, not {loss_fn!r}.")
    if capture == "rewrite" or isinstance(private.uncompiled(model), nn.Module):
        model = original(model)
        parsed.for_model(model)
    elif not callable(model := private.uncompiled(model)):
        raise OptionError(f"Expected a module or a function, not {type(model).__name__}.")
    args, kwargs = _call(model, example_args, example_kwargs)
    if capture == "step":
        if loss_fn is not None:
            raise OptionError("A step returns its own loss, so leave `loss_fn` out.")
        return explain_step(model, args, kwargs, parsed, device)
    with torch.enable_grad():
        if capture == "backend":
            return explain_compiled(model, args, kwargs, loss_fn or own_loss, parsed, device)
        arguments, module = Arguments(args, kwargs), original(model)
        graph = symbolic.capture(module, arguments, parsed).graph
        runner = Runner(graph, parsed.for_model(module), explains=True, device=device)
        found = runner.plans_for(arguments.inputs)
        assert found.planned
        plan, inputs = found.plans[0], arguments.inputs
        return report_on(
            found.planned, plan, runner.module(plan), inputs, found.device, "", loss_fn or own_loss
        )


def own_loss(output: Any) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) else output


def _call(model: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = () if args is None else (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise OptionError(
            "`example_args` must be a tuple of the model's positional arguments, and "
            "`example_kwargs` a dict of its keyword arguments."
        )
    args, kwargs = tuple(args), dict(kwargs or {})
    try:
        inspect.signature(getattr(model, "forward", model)).bind(*args, **kwargs)
    except TypeError as error:
        raise OptionError(f"The examples do not fit the model's arguments: {error}.") from None
    except ValueError:
        pass  # a built-in function has no signature to check
    return args, kwargs
