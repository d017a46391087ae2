"""Inductor. It takes seconds to import, so each function imports what it needs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.fx

from memsave_fx.compat.private.fakes import FakeTensorMode, fake_empty


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def inductor_modes() -> tuple[str, ...]:
    from torch._inductor import list_mode_options

    return tuple(list_mode_options())


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def inductor(module: torch.fx.GraphModule, layouts: Iterable[Any], mode: str | None) -> Any:
    from torch._inductor import compile, list_mode_options
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    options = list_mode_options(mode or "default") | {
        # A CUDA graph writes each run over the last, and one kernel serves many layers.
        "triton.cudagraphs": False,
        # A norm's output reads five tensors, but four are tiny: storing it would cost a pass.
        "realize_reads_threshold": 5,
    }
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())  # without which the cache on disk is skipped
    inputs: list[Any] = [fake_empty(fake_mode, *layout) for layout in layouts]
    with torch.no_grad():
        return compile(copy.deepcopy(module), inputs, options)
