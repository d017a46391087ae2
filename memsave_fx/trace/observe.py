"""Tracing a graph under the recorder, to see which node makes and which holds each storage."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from memsave_fx.compat import modes, private
from memsave_fx.devices.context import tensors_of
from memsave_fx.devices.speeds import CPU
from memsave_fx.ir import source
from memsave_fx.ir.calls import describe
from memsave_fx.ir.device import Device
from memsave_fx.ir.graph import Graph
from memsave_fx.ir.tensors import is_plain, tensors_in, with_tensors, without_tensors
from memsave_fx.ir.trace import FOREVER, Key, Node, Save, Storage, Trace
from memsave_fx.ops.common import Computed
from memsave_fx.options import Options
from memsave_fx.trace import effects
from memsave_fx.trace.dataflow import Dataflow, Op, Operand
from memsave_fx.trace.fake import pretend
from memsave_fx.trace.recorder import Recorder
from memsave_fx.trace.traits import Trait

MAX_NODES = 50_000
_METADATA = (getattr, "size", "dim")


class Call(NamedTuple):
    """What it takes to run one node again, alone."""

    arguments: Any  # without their tensors
    tensors: Sequence[Operand]
    settings: tuple[Any, ...]
    is_for_result: bool  # as opposed to, say, a switch of mode

    @contextlib.contextmanager
    def stand_ins(self, module: nn.Module | None = None) -> Iterator[tuple[Any, Any]]:
        """Yields fake arguments, under the node's settings, with `module` filled with fakes."""

        def stand_in(value: Operand) -> Tensor:
            fake = private.fake_empty(private.active_fake_mode(), *value.layout)
            return Computed.apply(fake.requires_grad_()) if value.requires_grad else fake

        with pretend(module, ()), modes.Switched(modes.switches_to(self.settings)):
            fakes = {value: stand_in(value) for value in self.tensors}
            yield with_tensors(self.arguments, map(fakes.get, self.tensors))


@dataclass(frozen=True)
class Traced:
    """A graph with its trace, and on request its kernels, by the position of their node."""

    graph: Graph
    trace: Trace
    ops: Sequence[Op] = ()
    calls: dict[str, Call] = field(default_factory=dict)  # of the nodes with plain arguments


def observe(
    graph: Graph,
    inputs: Sequence[Any],
    options: Options = Options(),  # noqa: B008
    device: Device = CPU,
    *,
    with_dataflow: bool = False,
) -> Traced:
    """A step of `graph`, as far as it can be followed. Nothing real is run or changed."""
    recorder, nodes = Recorder(device), graph.body.nodes
    if budget := options.budget:
        recorder.update = budget.update
        recorder.in_place.has_other_mode = budget.is_streamed
    if len(nodes) > MAX_NODES:
        recorder.step.stopped = (
            f"The graph has {len(nodes):,} nodes, and at most {MAX_NODES:,} can be planned. "
            "Compile the model's blocks one by one."
        )
    elif any(map(private.is_transform_target, {node.target for node in nodes})):
        recorder.step.stopped = "A graph that contains a `torch.func` transform is left as it is."
    if recorder.step.stopped:
        return Traced(graph, recorder.step)
    observer = _Observer(graph, recorder, options)
    dataflow = recorder.dataflow = Dataflow(recorder.storage_of) if with_dataflow else None
    try:
        with pretend((graph.model, graph.extras), list(inputs)) as fakes:
            recorder.run(lambda: observer.forward(fakes))
    except Exception as error:
        recorder.stop(error)
    return Traced(graph, recorder.step, dataflow.finish() if dataflow else (), observer.calls)


class _Unseen(private.Function):
    """Stands for a module that cannot run on fakes: a result like its input, and all saved."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        output = torch.empty_like(inputs[0])
        ctx.save_for_backward(output, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[1:]))


def call_opaque(
    recorder: Recorder,
    record: Node,
    module: nn.Module,
    call: Callable[..., Any],
    args: Any,
    kwargs: Any,
    name: str,
) -> Any:
    """Gets past a `call` of `module` even if it wants real tensors, or may not run at all."""
    failure = "it has state that could not be put back"
    usual = recorder.branch
    with effects.watching(module, record) as may_run:
        # One of the two ways is often an assertion that fails.
        for recorder.branch in (False, True) if may_run else ():
            try:
                return call(*args, **kwargs)
            except Exception as error:
                failure = source.summary(error) + source.at(source.line_of_error(error))
            finally:
                recorder.branch = usual
    recorder.step.notes.append(
        f"`{name}` cannot run on fake tensors ({failure}). "
        "Its output is assumed to be like its input."
    )
    recorder.is_plain = False
    return _Unseen.apply(*tensors_in((args, kwargs)))


@dataclass(eq=False, repr=False)
class _Saved:
    """Stands in autograd's place for a saved tensor, and notes when it is read and let go."""

    _tensor: Tensor
    _storage: Storage | None
    _save: Save
    _trace: Trace

    def read(self) -> Tensor:
        save = self._save
        if save.first_read is None:
            save.first_read = self._trace.now + 1
            is_changed = self._storage and self._storage.version != save.version
            holder = self._trace.nodes.get(save.holder)
            if holder and is_changed and private.version(self._tensor) == save.counter:
                holder.is_overwritten = True
        return self._tensor

    def __del__(self) -> None:
        self._save.released = self._trace.now


class _Observer:
    def __init__(self, graph: Graph, recorder: Recorder, options: Options) -> None:
        self.calls: dict[str, Call] = {}
        self._graph, self._options = graph, options
        self._recorder, self._trace = recorder, recorder.step
        self._values: dict[fx.Node, Any] = {}
        self._cast_users: defaultdict[int, set[str]] = defaultdict(set)
        self._saves: list[tuple[Storage | None, Save]] = []
        self._has_odd_save = False
        self._first_settings = modes.settings()
        self._note_settings()

    def _note_settings(self) -> None:
        self._settings, self._is_autocast = modes.settings(), modes.is_any_autocast()

    def forward(self, inputs: list[Any]) -> Any:
        nodes, values = list(self._graph.body.nodes), self._values
        last_users = {given: node for node in nodes for given in node.all_input_nodes}
        self._inputs = iter(inputs)
        with torch.autograd.graph.saved_tensors_hooks(self._on_save, _Saved.read):
            for position, node in enumerate(nodes):
                if self._recorder.dataflow:
                    self._recorder.dataflow.position = position
                try:
                    values[node] = self._observe(node)
                except Exception as error:
                    self._recorder.stop(error, source.origin(node).line)
                    # Whatever is still to be used may yet be saved, so it counts as kept.
                    return [values.pop(alive) for alive in list(values)]
                for dead in (given for given in node.all_input_nodes if last_users[given] is node):
                    self._release(dead)
                if not node.users and node.op != "output":
                    self._release(node)
        self._trace.shared_casts.update(*(s for s in self._cast_users.values() if len(s) > 1))
        self._recorder.begin(None)
        self._recorder.dataflow = None
        return values.pop(node)

    def _release(self, node: fx.Node) -> None:
        for storage in map(self._recorder.storage_of, tensors_in(self._values.pop(node))):
            if storage:
                storage.last_use = self._trace.now

    def _on_save(self, tensor: Tensor) -> _Saved:
        recorder = self._recorder
        storage = recorder.storage_of(tensor)
        version, counter = storage.version if storage else 0, private.version(tensor)
        save = Save(recorder.node or "", version, self._trace.now + 1, len(self._saves), counter)
        self._saves.append((storage, save))
        self._has_odd_save |= not is_plain(tensor)
        if recorder.dataflow:
            recorder.dataflow.note_saved(tensor)
        # An output that held its own node would never be freed.
        return _Saved(tensor if tensor.is_leaf else tensor.detach(), storage, save, self._trace)

    def _observe(self, node: fx.Node) -> Any:
        trace, recorder = self._trace, self._recorder
        first = len(trace.storages)
        recorder.begin(node.name)
        record = Node(node.name, describe(node), trace.now + 1)
        self._saves = []
        self._has_odd_save = False
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        tensors = list(tensors_in((args, kwargs)))
        given = list(map(recorder.dataflow.read, tensors)) if recorder.dataflow else None
        module = self._graph.fetch(node.target) if node.op == "call_module" else None
        self._note_reads(node, record, tensors := tensors + (tensors_of(module) if module else []))
        is_rebuilt = effects.has_plain_arguments(args, kwargs)

        if module is None:
            value = self._run(node, args, kwargs)
            if node.op.startswith("call") and not effects.is_known_code(node):
                record.hazard = "runs code whose effects are unknown"
        else:
            value = call_opaque(recorder, record, module, module, args, kwargs, str(node.target))
        record.end = trace.now
        record.made = [storage for storage in trace.storages[first:] if not storage.is_external]
        self._note_results(node, record, tensors, results := list(tensors_in(value)))
        if not is_rebuilt:
            record.hazard = "has an argument that is neither a plain tensor nor a constant"
        elif given is not None:
            skeleton = without_tensors((args, kwargs), [])
            is_for_result = effects.is_for_result(node, value)
            self.calls[node.name] = Call(skeleton, given, self._settings, is_for_result)
        record.pinned = effects.why_pinned(node, self._options)
        if self._has_odd_save or not all(map(is_plain, results)):
            record.pinned = record.pinned or "works on tensors that are not plain, such as sparse"
        record.shortcut = None if record.pinned else effects.unused_by_shortcut(node, record)
        if module is not None or not results:  # only such a node can switch a mode
            self._note_settings()
        trace.nodes[node.name] = record
        return value

    def _run(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if node.op == "call_function":
            return target(*args, **kwargs)
        if node.op == "call_method" and target == "register_hook":
            return None
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        if node.op == "get_attr":
            return self._graph.fetch(target)
        return next(self._inputs) if node.op == "placeholder" else args[0]

    def _note_reads(self, node: fx.Node, record: Node, tensors: list[Tensor]) -> None:
        record.reads = [(s, s.version if s else 0) for s in map(self._recorder.storage_of, tensors)]
        record.read_counters = list(map(private.version, tensors))
        record.is_switched = self._settings != self._first_settings
        if self._is_autocast and node.op.startswith("call") and node.target not in _METADATA:
            for tensor in tensors:
                if tensor.requires_grad and tensor.is_leaf:
                    self._cast_users[id(tensor)].add(node.name)

    def _note_results(
        self, node: fx.Node, record: Node, tensors: list[Tensor], results: list[Tensor]
    ) -> None:
        recorder = self._recorder
        record.strides = [tensor.stride() for tensor in results if is_plain(tensor)]
        returned = list(map(recorder.storage_of, results))
        record.writes = [i for i, (s, _) in enumerate(record.reads) if s in recorder.written]
        record.results = returned + [record.reads[position][0] for position in record.writes]
        written = (tensors[position] for position in record.writes)
        record.result_counters = list(map(private.version, (*results, *written)))
        for storage in recorder.written.keys() - record.made:
            storage.version += 1
            if storage not in record.results:
                record.hazard = record.hazard or "changes a tensor that it was not given"
        if not recorder.is_plain:
            record.hazard = record.hazard or "does what the analysis cannot see"
        record.is_unordered = any(Trait.UNORDERED in traits for traits in recorder.traits)
        is_elementwise = all(t & (Trait.ELEMENTWISE | Trait.VIEW) for t in recorder.traits)
        record.is_elementwise = is_elementwise and node.op != "call_module"
        self._note_saves(record)
        self._name_storages(record, returned)
        if node.op == "output":
            self._trace.outputs = returned
            for output in filter(None, returned):
                output.is_output = True

    def _note_saves(self, record: Node) -> None:
        record.saved = [storage for storage, _ in self._saves]
        for storage, save in self._saves:
            if storage is None:
                continue
            save.version = storage.version
            storage.saves.append(save)
            is_known = storage in record.results or storage in record.inner
            if not is_known and all(storage is not read for read, _ in record.reads):
                record.inner.append(storage)

    def _name_storages(self, record: Node, returned: list[Storage | None]) -> None:
        for index, result in enumerate(returned):
            if result:
                result.key = result.key or Key(record.name, index)
        counts: defaultdict[int, int] = defaultdict(int)
        for storage in record.made:
            storage.last_use = min(storage.freed, record.end)
            if storage.key is None and storage.freed == FOREVER:
                counts[storage.nbytes] += 1
                storage.key = Key(record.name, None, (storage.nbytes, counts[storage.nbytes]))
