"""Running a graph on fake tensors, to see which node makes and which holds each storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx import _torch, modes, source
from memsave_fx.analysis.fake import pretend
from memsave_fx.analysis.recorder import Recorder, storage_id, tensors_in
from memsave_fx.plan.step import FOREVER, Key, Step


def observe(
    module: fx.GraphModule, inputs: Sequence[Any], loss_fn: Callable[[Any], Any] = lambda x: x
) -> Step:
    """A step of `module`, as far as it can be followed. Nothing real is run or changed."""
    recorder = Recorder()
    if any(_torch.is_transform_target(node.target) for node in module.graph.nodes):
        recorder.step.stopped = "A graph that contains a `torch.func` transform is left as it is."
        return recorder.step
    try:
        with pretend((module, loss_fn), list(inputs)) as fakes:
            return recorder.run(lambda: _Observer(module, recorder).forward(fakes, loss_fn))
    except Exception as error:
        recorder.stop(error)
        return recorder.step


class _Unseen(torch.autograd.Function):
    """A module that cannot run on fake tensors, at its most likely and its least helpful."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        output = torch.empty_like(inputs[0])
        ctx.save_for_backward(output, *inputs)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[1:]))


class _Observer(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, recorder: Recorder) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._recorder, self._step = recorder, recorder.step
        self._cast_users: defaultdict[int, set[str]] = defaultdict(set)

    def forward(self, inputs: list[Any], loss_fn: Callable[[Any], Any]) -> Any:
        nodes, output = iter(self.graph.nodes), None
        with torch.autograd.graph.saved_tensors_hooks(self._on_save, lambda tensor: tensor):
            self.env, self.args_iter = {}, iter(inputs)
            for node in nodes:
                try:
                    output = self.env[node] = self._observe(node)
                except Exception as error:
                    self._recorder.stop(error, source.origin(node).line)
                    # Whatever is still to be used may yet be saved, so it counts as kept.
                    return list(self.env.values())
                if node.op != "output":
                    output = None
                    unused = () if node.users else (node,)
                    for dead in (*self.user_to_last_uses.get(node, ()), *unused):
                        del self.env[dead]
        self.env = {}
        self._step.shared_casts.update(*(s for s in self._cast_users.values() if len(s) > 1))
        self._recorder.begin(None)
        return loss_fn(output)

    def _on_save(self, tensor: Tensor) -> Tensor:
        storage = self._recorder.storage_of(tensor)
        if storage is not None and self._recorder.node is not None:
            storage.holders.append(self._recorder.node)
        return tensor.detach()  # an output that held its own node would never be freed

    def _observe(self, node: fx.Node) -> Any:
        recorder, first = self._recorder, len(self._step.storages)
        recorder.begin(node.name)
        if modes.is_any_autocast() and node.op.startswith("call"):
            for tensor in tensors_in([self.env[used] for used in node.all_input_nodes]):
                if tensor.requires_grad and tensor.is_leaf and node.target not in _METADATA:
                    self._cast_users[id(tensor)].add(node.name)
        value = self.run_node(node)
        for index, tensor in enumerate(tensors_in(value)):
            storage = recorder.storage_of(tensor)
            if storage is None and node.op == "placeholder" and _is_activation(tensor):
                storage = recorder.track(tensor)
                storage.is_input = True
            if storage is not None:
                storage.key = storage.key or Key(node.name, index)
                storage.is_output |= node.op == "output"
        counts: defaultdict[int, int] = defaultdict(int)
        for storage in self._step.storages[first:]:
            if storage.key is None and storage.freed == FOREVER:
                counts[storage.nbytes] += 1
                storage.key = Key(node.name, None, (storage.nbytes, counts[storage.nbytes]))
        self._step.observed.add(node.name)
        return value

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
        return _Unseen.apply(*tensors_in((args, kwargs)))


_METADATA = (getattr, "size", "dim")


def _is_activation(tensor: Tensor) -> bool:
    return not tensor.is_leaf and storage_id(tensor) is not None
