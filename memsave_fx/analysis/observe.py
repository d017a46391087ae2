"""Running a graph on fake tensors, to see which node makes and which holds each storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx.analysis.effects import watch_effects
from memsave_fx.analysis.fake import pretend
from memsave_fx.analysis.recorder import Recorder
from memsave_fx.analysis.traits import Trait
from memsave_fx.compat import modes, private
from memsave_fx.ir import source
from memsave_fx.ir.trace import FOREVER, Key, Node, Save, Step, Storage
from memsave_fx.ops.common import is_dense
from memsave_fx.ops.context import tensors_of
from memsave_fx.ops.tensors import storage_id, tensors_in


def observe(
    module: fx.GraphModule, inputs: Sequence[Any], loss_fn: Callable[[Any], Any] = lambda x: x
) -> Step:
    """A step of `module`, as far as it can be followed. Nothing real is run or changed."""
    recorder = Recorder()
    if any(private.is_transform_target(node.target) for node in module.graph.nodes):
        recorder.step.stopped = "A graph that contains a `torch.func` transform is left as it is."
        return recorder.step
    try:
        with pretend((module, loss_fn), list(inputs)) as fakes:
            return recorder.run(lambda: _Observer(module, recorder).forward(fakes, loss_fn))
    except Exception as error:
        recorder.stop(error)
        return recorder.step


class _Unseen(private.Function):
    """A module that cannot run on fake tensors, at its most likely and its least helpful."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        output = torch.empty_like(inputs[0])
        ctx.save_for_backward(output, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[1:]))


class _Saved:
    """Stands in autograd's place for a saved tensor, and notes when it is read and let go."""

    def __init__(self, tensor: Tensor, storage: Storage | None, save: Save, step: Step) -> None:
        self._tensor = tensor.detach()  # an output that held its own node would never be freed
        self._storage, self._save, self._step = storage, save, step

    def read(self) -> Tensor:
        save = self._save
        if save.first_read is None:
            save.first_read = self._step.now + 1
            is_changed = self._storage and self._storage.version != save.version
            if is_changed and save.holder and private.version(self._tensor) == save.counter:
                self._step.overwritten.add(save.holder)
        return self._tensor

    def __del__(self) -> None:
        self._save.released = self._step.now


class FakeInterpreter(fx.Interpreter):
    """Gets through a graph on fake tensors, even where an opaque module wants real ones."""

    def __init__(self, module: fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._recorder, self._step = recorder, recorder.step

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if target == "register_hook" else super().call_method(target, args, kwargs)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        for branch in (False, True):  # one of the two ways is often an assertion that fails
            self._recorder.branch = branch
            try:
                return module(*args, **kwargs)
            except Exception as error:
                failure = source.summary(error) + source.at(source.line_of_error(error))
            finally:
                self._recorder.branch = False
        self._step.notes.append(
            f"`{target}` cannot run on fake tensors ({failure}). "
            "Its output is assumed to be like its input."
        )
        self._recorder.is_plain = False
        return _Unseen.apply(*tensors_in((args, kwargs)))


class _Observer(FakeInterpreter):
    def __init__(self, module: fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(module, recorder)
        self._cast_users: defaultdict[int, set[str]] = defaultdict(set)
        self._saves: list[tuple[Storage | None, Save]] = []
        self._settings = modes.settings()

    def forward(self, inputs: list[Any], loss_fn: Callable[[Any], Any]) -> Any:
        self.env, self.args_iter = {}, iter(inputs)
        with torch.autograd.graph.saved_tensors_hooks(self._on_save, _Saved.read):
            for node in self.graph.nodes:
                try:
                    self.env[node] = self._observe(node)
                except Exception as error:
                    self._recorder.stop(error, source.origin(node).line)
                    # Whatever is still to be used may yet be saved, so it counts as kept.
                    return list(self.env.values())
                is_unused = not node.users and node.op != "output"
                for dead in (*self.user_to_last_uses.get(node, ()), *[node] * is_unused):
                    self._release(dead)
        self._step.shared_casts.update(*(s for s in self._cast_users.values() if len(s) > 1))
        self._recorder.begin(None)
        return loss_fn(self.env.pop(node))

    def _release(self, node: fx.Node) -> None:
        for tensor in tensors_in(self.env.pop(node)):
            if storage := self._recorder.storage_of(tensor):
                storage.last_use = self._step.now

    def _storage(self, tensor: Tensor) -> Storage | None:
        storage = self._recorder.storage_of(tensor)
        if storage is None and is_dense(tensor):
            storage = self._recorder.track(tensor)
            storage.is_external, storage.is_input = True, not tensor.is_leaf
        return storage

    def _on_save(self, tensor: Tensor) -> _Saved:
        holder, storage = self._recorder.node or "", self._storage(tensor)
        version = storage.version if storage else 0
        save = Save(holder, version, self._step.now + 1, len(self._saves), private.version(tensor))
        self._saves.append((storage, save))
        return _Saved(tensor, storage, save, self._step)

    def _observe(self, node: fx.Node) -> Any:
        step, first = self._step, len(self._step.storages)
        self._recorder.begin(node.name)
        record, self._saves = Node(node.name, step.now + 1), []
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        tensors = list(tensors_in((args, kwargs)))
        if node.op == "call_module":
            tensors += tensors_of(self.fetch_attr(str(node.target)))
        record.reads = [(s, s.version if s else 0) for s in map(self._storage, tensors)]
        record.read_counters = list(map(private.version, tensors))
        record.is_switched = node.op.startswith("call") and modes.settings() != self._settings
        if modes.is_any_autocast() and node.op.startswith("call") and node.target not in _METADATA:
            for tensor in tensors:
                if tensor.requires_grad and tensor.is_leaf:
                    self._cast_users[id(tensor)].add(node.name)

        with watch_effects(node, self.module, args, kwargs, record):
            value = getattr(self, node.op)(node.target, args, kwargs)

        record.end = step.now
        record.results = [self._storage(tensor) for tensor in tensors_in(value)]
        record.strides = [tensor.stride() for tensor in tensors_in(value) if is_dense(tensor)]
        record.made = [storage for storage in step.storages[first:] if not storage.is_external]
        self._note_effects(record, tensors)
        results = *tensors_in(value), *(tensors[position] for position in record.writes)
        record.result_counters = list(map(private.version, results))
        self._name_storages(record, value)
        if node.op == "output":
            step.outputs = [self._storage(tensor) for tensor in tensors_in(value)]
            for storage in filter(None, step.outputs):
                storage.is_output = True
        step.nodes[node.name] = record
        return value

    def _note_effects(self, record: Node, tensors: list[Tensor]) -> None:
        recorder = self._recorder
        written = recorder.written
        record.writes = [i for i, tensor in enumerate(tensors) if storage_id(tensor) in written]
        record.results += [record.reads[position][0] for position in record.writes]
        for storage in set(recorder.written.values()) - set(record.made):
            if storage is None or storage not in record.results:
                record.hazard = record.hazard or "changes a tensor that it was not given"
            if storage is not None:
                storage.version += 1
        if not recorder.is_plain:
            record.hazard = record.hazard or "does what the analysis cannot see"
        visible = {*record.results, *(storage for storage, _ in record.reads)}
        record.saves, record.is_unordered = len(self._saves), Trait.UNORDERED in recorder.traits
        for storage, save in self._saves:
            if storage is None:
                continue
            save.version = storage.version
            storage.saves.append(save)
            if storage not in visible and storage not in record.inner:
                record.inner.append(storage)

    def _name_storages(self, record: Node, value: Any) -> None:
        for index, tensor in enumerate(tensors_in(value)):
            if storage := self._storage(tensor):
                storage.key = storage.key or Key(record.name, index)
        counts: defaultdict[int, int] = defaultdict(int)
        for storage in record.made:
            storage.last_use = min(storage.freed, record.end)
            if storage.key is None and storage.freed == FOREVER:
                counts[storage.nbytes] += 1
                storage.key = Key(record.name, None, (storage.nbytes, counts[storage.nbytes]))


_METADATA = (getattr, "size", "dim")
