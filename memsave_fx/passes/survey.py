"""Tracing the kernels of a whole graph, and finding the nodes that no region may contain."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx.analysis.calls import Trace, trace_module
from memsave_fx.analysis.dataflow import Op, Tracer
from memsave_fx.analysis.fake import pretend
from memsave_fx.analysis.observe import FakeInterpreter
from memsave_fx.analysis.recorder import Recorder
from memsave_fx.compat import modes, private
from memsave_fx.frontend.functions import autograd_function
from memsave_fx.frontend.intercept import check_rank
from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.source import origin
from memsave_fx.ir.trace import Step, Storage
from memsave_fx.ops.tensors import tensors_in
from memsave_fx.options import Options
from memsave_fx.runtime.tape import checked_saves

_DATA = (Tensor, bool, int, float, torch.dtype, torch.device, torch.finfo, slice, type(None))


@dataclass
class Survey:
    """By the position of a node in its graph."""

    nodes: Sequence[fx.Node]
    step: Step
    ops: dict[int, list[Op]] = field(default_factory=dict)  # lacks those that end a region
    modules: dict[int, Trace] = field(default_factory=dict)  # opaque ones that only run kernels

    @cached_property
    def _last_writes(self) -> dict[Storage | None, int]:
        records = enumerate(self.step.nodes[node.name] for node in self.nodes)
        return {record.reads[i][0]: position for position, record in records for i in record.writes}

    def is_changed_later(self, window: range, makers: Collection[int]) -> bool:
        """Whether the graph goes on to change what `window` reads and `makers` did not make."""
        records = {position: self.step.nodes[self.nodes[position].name] for position in window}
        own = {storage for position in makers for storage in records[position].made}
        held = {storage for record in records.values() for storage, _ in record.reads} - own
        return any(self._last_writes.get(storage, -1) >= window.stop for storage in held)


def stays_outside(node: fx.Node) -> bool:
    """Whether `node` only fetches an input, so that a region may run past it but not take it in."""
    is_number = node.target == "item" and node.all_input_nodes[0].op == "placeholder"
    return node.op in ("placeholder", "get_attr") or is_number


def survey(module: BoundGraph, inputs: Sequence[Any], step: Step, options: Options) -> Survey:
    """`step` is the observed step of `module`."""
    found = Survey(list(module.graph.nodes), step)
    with pretend(module, list(inputs)) as fakes, Recorder() as recorder, modes.restored():
        surveyor = _Surveyor(module, recorder, found, options)
        surveyor.run(*fakes)
        for op in surveyor.tracer.finish():
            found.ops.get(op.position, []).append(op)
    found.ops = {at: ops for at, ops in found.ops.items() if all(op.is_movable for op in ops)}
    return found


class _Surveyor(FakeInterpreter):
    def __init__(self, module: BoundGraph, recorder: Recorder, found: Survey, options: Options):
        super().__init__(module, recorder)
        self.tracer, self._found, self._options = Tracer(), found, options
        self.tracer.position = -1

    def run_node(self, node: fx.Node) -> Any:
        tracer, found = self.tracer, self._found
        tracer.position += 1
        self._recorder.begin(node.name)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        for tensor in tensors_in((args, kwargs)):
            tracer.read(tensor)
        is_excluded = self._options.excludes(origin(node).module)
        if stays_outside(node):
            found.ops[tracer.position] = []
        elif node.op == "call_module" and not is_excluded:
            trace = trace_module(self.fetch_attr(str(node.target)), args, kwargs)
            if trace and node.name not in found.step.overwritten:
                found.modules[tracer.position] = trace
        elif node.op != "output" and not is_excluded and self._is_traceable(node):
            with tracer, checked_saves(tracer.note_saved):
                value = super().run_node(node)
            if _is_all_that_it_does(node, value):
                found.ops[tracer.position] = []
            return value
        return super().run_node(node)

    def _is_traceable(self, node: fx.Node) -> bool:
        step = self._found.step
        is_odd = step.nodes[node.name].hazard or node.name in step.overwritten
        return not is_odd and node.target is not autograd_function


def _is_all_that_it_does(node: fx.Node, value: Any) -> bool:
    """Whether `node` is there for its result. One that is not may switch a mode."""
    if node.target is check_rank or isinstance(value, Tensor):
        return node.target not in ("requires_grad_", "detach_")
    leaves = private.pytree.tree_leaves(tuple(value) if isinstance(value, tuple) else value)
    is_read = bool(node.users) or node.target in (getattr, "size", "dim")
    return (is_read or any(True for _ in tensors_in(value))) and all(
        isinstance(leaf, _DATA) for leaf in leaves
    )
