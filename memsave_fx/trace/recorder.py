"""The one recorder: it follows every kernel and every allocation of code on fake tensors."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import modes, private
from memsave_fx.devices.speeds import CPU
from memsave_fx.errors import BudgetError
from memsave_fx.ir import source
from memsave_fx.ir.device import Device
from memsave_fx.ir.tensors import is_foreign, storage_id, tensors_in
from memsave_fx.ir.trace import Kernel, Storage, Trace
from memsave_fx.trace.cost import adjustments, describe_kernel
from memsave_fx.trace.dataflow import Dataflow
from memsave_fx.trace.in_place import InPlaceKernels
from memsave_fx.trace.kernels import run_kernel
from memsave_fx.trace.loss import backward_from, loss_input_bytes, roots_of, unknown_loss
from memsave_fx.trace.tracker import StorageTracker
from memsave_fx.trace.traits import Trait, traits_of, written_tensors

_DEVICE = torch.ops.prim.device.default
_REPEAT = torch.ops.aten.repeat_interleave.Tensor
BRANCHES = "the model branches on a tensor's value"
_MAX_GUESSES = 1000  # ends a loop that waits for a value


class NeedsValue(RuntimeError):
    """The step depends on the values in a tensor, which a fake tensor does not have."""


class Recorder(private.QuickMode):
    """A dispatch mode that writes a `Trace` of the code that it runs on fake tensors."""

    def __init__(self, device: Device = CPU) -> None:
        super().__init__()
        self.step = Trace()  # so far
        self.dataflow: Dataflow | None = None  # is told of each kernel, while it is set
        self.node: str | None = None
        self.update: int | None = None  # as in `Budget`
        self.branch: bool | None = False  # the way that a branch on a value goes; None stops it
        self._device = device
        self._live = StorageTracker(self._on_free)
        self.in_place = InPlaceKernels()
        self._overwrites: dict[Storage, Storage] = {}  # the result that may take each one's memory
        self._sequence_numbers: list[int] = []
        self._sequence_nodes: list[str | None] = []
        self.begin(None)

    def begin(self, node: str | None) -> None:
        """Charges to `node` the kernels from now on, and the backward of what they record."""
        self.node = node
        self._guesses = 0
        self.written: dict[Storage, None] = {}
        self.traits: set[Trait] = set()  # of each of its kernels
        self.is_plain = True  # whether it ran only known kernels, and none on made-up values
        self._sequence_numbers.append(private.next_sequence_number())
        self._sequence_nodes.append(node)

    def storage_of(self, tensor: Tensor) -> Storage | None:
        """None if `tensor` is not strided. A storage that no kernel has made counts as external."""
        key = storage_id(tensor)
        if (storage := self._live.records.get(key)) or key is None:
            return storage
        storage = self._track(tensor)
        storage.is_external = True
        storage.is_input = not tensor.is_leaf
        storage.is_foreign = is_foreign(tensor)
        return storage

    def _track(self, tensor: Tensor) -> Storage:
        nbytes = self._device.rounded(tensor.untyped_storage().nbytes())
        storage = Storage(nbytes, tuple(tensor.shape), str(tensor.dtype)[6:], born=self.step.now)
        self._live.track(tensor, storage)
        self.step.storages.append(storage)
        return storage

    def _on_free(self, storage: Storage) -> None:
        storage.freed = self.step.now
        result = self._overwrites.pop(storage, None)
        if result and result.born == storage.freed:  # so it had no other owner
            result.born = storage.born
            storage.nbytes = 0

    def _note_overwrite(self, target: Tensor, result: Tensor) -> None:
        old, new = self.storage_of(target), self.storage_of(result)
        assert old and new
        # An unset tensor stands for the result of unseen code, such as the loss, which may hold it.
        if old.born > self.step.forward_end and old.nbytes == new.nbytes and not old.may_be_unset:
            self._overwrites[old] = new

    def on_allocation(self, storage: Storage) -> None:
        """Called for each storage that a kernel makes."""

    def run_kernel(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Kernel]:
        try:
            return run_kernel(func, args, kwargs)
        except private.NEEDS_VALUES as error:
            if not private.is_aten(func):
                raise NeedsValue(f"`{func}` cannot run on fake tensors") from error
            result = self._guess(func, args, kwargs)
            return result, describe_kernel(func, args, kwargs, result)

    @private.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is _DEVICE:
            return args[0].fake_device if type(args[0]) is private.FakeTensor else func(*args)
        kwargs = kwargs or {}
        step, traits = self.step, traits_of(func)
        result, kernel = self.run_kernel(func, args, kwargs)
        for change in adjustments.get():
            kernel = change(kernel)
        step.working.append(self._node_at_work() if step.now >= step.forward_end else self.node)
        step.kernels.append(kernel)
        self.traits.add(traits)
        self.is_plain &= Trait.KNOWN in traits
        for tensor in written_tensors(func, args, kwargs):
            if storage := self.storage_of(tensor):
                self.written[storage] = None
                storage.last_write = step.now
                storage.copy_of = None
                storage.may_be_unset = False
        self._note_results(result, traits, args, kwargs)
        if self.in_place.may_overwrite(func, args, result):
            self._note_overwrite(args[0], result)
        if self.dataflow:
            self.dataflow.note(func, args, kwargs, result, kernel)
        return result

    def _note_results(self, result: Any, traits: Trait, args: Any, kwargs: Any) -> None:
        for index, tensor in enumerate(tensors_in(result)):
            if (key := storage_id(tensor)) is None or key in self._live.records:
                continue
            if key in map(storage_id, tensors_in((*args, *kwargs.values()))):
                continue  # a view of what was there before
            storage = self._track(tensor)
            storage.may_be_unset = (Trait.SCRATCH if index else Trait.UNSET) in traits
            if Trait.COPY in traits and isinstance(args[0], Tensor):
                storage.copy_of = self.storage_of(args[0])
            self.on_allocation(storage)

    def _node_at_work(self) -> str | None:
        if (number := private.running_sequence_number()) is not None:
            index = bisect.bisect_right(self._sequence_numbers, number) - 1
            self.node = self._sequence_nodes[max(index, 0)] or self.node
        return self.node

    def _guess(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result for made-up values: masks that select everything, and indices of zero."""
        self._guesses += 1
        self.is_plain = False
        returns_bool = private.schema(func).returns[0].type == torch.BoolType.get()
        is_branch = returns_bool or (func is private.read_scalar and args[0].dtype == torch.bool)
        if self._guesses > _MAX_GUESSES or (is_branch and self.branch is None):
            raise NeedsValue(BRANCHES)
        where = source.at(source.line_of_stack(sys._getframe(1), Recorder.run.__code__))
        note = f"The figures rest on made-up values for a tensor that is read{where}."
        if note not in self.step.notes:
            self.step.notes.append(note)
        if is_branch:
            return self.branch
        if func is private.read_scalar:
            return 1.0 if args[0].is_floating_point() else 1

        def made_up(fake: Tensor) -> Tensor:
            is_index = fake.dtype in (torch.int32, torch.int64) and func is not _REPEAT
            value = torch.full((), not is_index, dtype=fake.dtype, device="cpu")
            return value.expand(fake.shape)

        like: Any = tensors_in(args)[0]
        with private.no_dispatch_modes():
            real_args, real_kwargs = private.pytree.tree_map_only(Tensor, made_up, (args, kwargs))
            real = func(*real_args, **real_kwargs)
        return private.pytree.tree_map_only(
            Tensor, lambda tensor: like.new_empty(tensor.shape, dtype=tensor.dtype), real
        )

    def run(self, forward: Callable[[], Any]) -> Trace:
        """Records `forward`, and a backward pass from every result that has a gradient."""
        leaves: list[Tensor] = []
        try:
            with self, modes.restored():
                roots = roots_of(forward())
                self.begin(None)
                self.dataflow = None
                self.step.loss_input_bytes = loss_input_bytes(roots)
                loss = unknown_loss(roots) if roots else None
                self.step.forward_end = self.step.now
                roots = [root for root in roots if not root.dim()]  # as whoever has a loss holds it
                if loss is not None:
                    loss.grad_fn.register_hook(self._note_output_grads)  # type: ignore[union-attr]
                    with self.in_place.watching(loss, self):
                        leaves = backward_from(loss, self.update)
        except BudgetError:
            raise
        except Exception as error:
            self.stop(error)
        self.close()
        for leaf in leaves:
            leaf.grad = None
        return self.step

    @private.never_compiled
    def _note_output_grads(self, gradients: Any, _: object) -> None:
        self.step.output_grads = list(map(self.storage_of, gradients))

    def close(self) -> None:
        """Stops following the storages, which then count as never freed."""
        self._live.clear()
        self.dataflow = None

    def stop(self, error: Exception, line: source.Line | None = None) -> None:
        why = str(error) if isinstance(error, NeedsValue) else source.summary(error)
        where = source.at(line or source.line_of_error(error))
        self.step.stopped = (
            self.step.stopped or f"The analysis stopped{where}: {why.removesuffix('.')}."
        )
        self.step.has_failed |= not isinstance(error, NeedsValue)
        self.step.forward_end = min(self.step.forward_end, self.step.now)
