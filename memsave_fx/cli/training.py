"""The training step that a command line describes, on fake tensors or on real ones."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.cli.inputs import Input
from memsave_fx.cli.models import Factory
from memsave_fx.cli.trained import add_adapters, set_trained
from memsave_fx.errors import OptionError
from memsave_fx.explain.rehearsal import Subject
from memsave_fx.explain.report import Report
from memsave_fx.ir.trace import Trace
from memsave_fx.meter import peak_bytes
from memsave_fx.trace.fake import fill_with_fakes
from memsave_fx.trace.loss import roots_of, unknown_loss
from memsave_fx.ways.explain import explain, own_loss

Call = tuple[tuple[Tensor, ...], dict[str, Tensor]]
_PREDICTS_TOKENS = ("ForCausalLM", "ForMaskedLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Setup:
    factory: Factory
    inputs: Sequence[Input]
    device: torch.device
    dtype: torch.dtype | None
    autocast: torch.dtype | None
    freeze: Sequence[str]
    train: Sequence[str]
    is_eval: bool
    input_grad: bool
    lora: int | None = None


class Training:
    def __init__(self, setup: Setup, is_real: bool) -> None:
        self.setup, self._is_real = setup, is_real
        self.model = model = self._build()
        model.train(not setup.is_eval)
        if setup.dtype:
            model.to(setup.dtype)
        if setup.lora:
            add_adapters(model, setup.lora)
        set_trained(model, setup.freeze, setup.train)
        is_meta = any(weight.is_meta for weight in model.parameters())
        fill_with_fakes(model, setup.device) if is_meta and not is_real else model.to(setup.device)

    @property
    def batch(self) -> int:
        return self.setup.inputs[0].shape[0]

    def at(self, batch: int) -> Training:
        """The same model, with `batch` as the first size of the inputs that share one."""
        return self._resized(0, batch)

    @property
    def context(self) -> int:
        if len(shape := self.setup.inputs[0].shape) < 2:
            raise OptionError("--longest-context needs rows of tokens, such as --input 1x2048.")
        return shape[1]

    def at_context(self, length: int) -> Training:
        """Likewise for the second size."""
        return self._resized(1, length)

    def _resized(self, dim: int, size: int) -> Training:
        def resized(shape: tuple[int, ...]) -> tuple[int, ...]:
            is_shared = shape[dim : dim + 1] == self.setup.inputs[0].shape[dim : dim + 1]
            return (*shape[:dim], size, *shape[dim + 1 :]) if is_shared else shape

        inputs = [replace(each, shape=resized(each.shape)) for each in self.setup.inputs]
        twin = copy.copy(self)
        twin.setup = replace(self.setup, inputs=inputs)
        return twin

    def _build(self) -> nn.Module:
        model = None
        if not self._is_real:
            # Some factories read the tensors that they make, and so need real ones.
            with contextlib.suppress(RuntimeError, TypeError), torch.device("meta"):
                model = self.setup.factory()
        if model is None:
            model = self.setup.factory()
        if not isinstance(model, nn.Module):
            raise OptionError(f"The factory returned {type(model).__name__}, not a module.")
        return model

    def call(self) -> Call:
        setup, model = self.setup, self.model
        is_frozen = not any(weight.requires_grad for weight in model.parameters())
        names = list(inspect.signature(model.forward).parameters)
        args, kwargs = list[Tensor](), dict[str, Tensor]()
        device = setup.device if self._is_real else "meta"
        for given in setup.inputs:
            name = given.name or "".join(names[len(args) :][:1])
            is_index = name.endswith(("_ids", "labels", "attention_mask"))
            dtype = given.dtype or (torch.int64 if is_index else self._float())
            make = torch.randn if dtype.is_floating_point else torch.ones
            tensor = make(given.shape, dtype=dtype, device=device)
            tensor.requires_grad_(dtype.is_floating_point and (setup.input_grad or is_frozen))
            args.append(tensor) if given.name is None else kwargs.update({name: tensor})
        tensors = dict(zip(names, args, strict=False)) | kwargs
        if is_frozen and not any(tensor.requires_grad for tensor in (*args, *kwargs.values())):
            raise OptionError("Nothing needs a gradient. Freeze less, or add --train.")
        if type(model).__name__.endswith(_PREDICTS_TOKENS) and "input_ids" in tensors:
            kwargs.setdefault("labels", tensors["input_ids"])
        fill_with_fakes([args, kwargs], setup.device)
        return tuple(args), kwargs

    def _float(self) -> torch.dtype:
        dtypes = (weight.dtype for weight in self.model.parameters() if weight.is_floating_point())
        return self.setup.dtype or next(dtypes, torch.get_default_dtype())

    def _autocast(self) -> torch.autocast:
        dtype = self.setup.autocast
        return torch.autocast(self.setup.device.type, dtype, enabled=dtype is not None)

    def explain(self, **options: Any) -> Report:
        with self._autocast():
            return explain(self.model, *self.call(), **options)

    def eager_step(self) -> Trace:
        """Eager's trace, on fake tensors. It raises if the model cannot take the inputs."""
        with self._autocast():
            step = Subject(self.model, *self.call(), own_loss).eager()
        if step.has_failed:
            raise OptionError(f"{step.stopped} Does --input fit the model?")
        return step

    def measure(self, run: Callable[..., Any]) -> int:
        """The peak of a second step, as the first one also plans."""
        args, kwargs = self.call()

        def step() -> None:
            with self._autocast():
                loss = unknown_loss(roots_of(own_loss(run(*args, **kwargs))))
            loss.backward()

        def clear() -> None:
            for leaf in (*self.model.parameters(), *args, *kwargs.values()):
                leaf.grad = None

        step()
        clear()
        peak = peak_bytes(step, self.setup.device)
        clear()
        return peak

    def held_bytes(self) -> dict[str, int]:
        """What is there before the step, and so lies outside its peak."""
        args, kwargs = self.call()
        weights = [*self.model.parameters(), *self.model.buffers()]
        groups = {
            "weights": weights,
            "trained": [weight for weight in weights if weight.requires_grad],
            "inputs": [*args, *kwargs.values()],
        }
        return {name: sum(t.nbytes for t in tensors) for name, tensors in groups.items()}
