"""Running one node of a traced graph again, by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from memsave_fx.compat import modes, private
from memsave_fx.ir.tensors import with_tensors
from memsave_fx.ops.common import Computed
from memsave_fx.trace.dataflow import Operand
from memsave_fx.trace.fake import pretend
from memsave_fx.trace.observe import Call


@contextlib.contextmanager
def stand_ins(call: Call, module: Any = None) -> Iterator[tuple[Any, Any]]:
    """Yields fake arguments for `call`, under its settings, with `module` filled with fakes."""

    def stand_in(value: Operand) -> Tensor:
        fake = private.fake_empty(private.active_fake_mode(), *value.layout)
        return Computed.apply(fake.requires_grad_()) if value.requires_grad else fake

    with pretend(module, ()), modes.Switched(modes.switches_to(call.settings)):
        fakes = {value: stand_in(value) for value in call.tensors}
        yield with_tensors(call.arguments, map(fakes.get, call.tensors))
