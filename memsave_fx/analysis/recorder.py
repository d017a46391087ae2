"""Following every allocation of one forward and backward pass."""

from __future__ import annotations

import bisect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from memsave_fx.analysis.cost import as_adjusted, describe_kernel
from memsave_fx.analysis.kernels import run_kernel
from memsave_fx.analysis.traits import Trait, traits_of, written_tensors
from memsave_fx.compat import modes, private
from memsave_fx.errors import BudgetError
from memsave_fx.ir import source
from memsave_fx.ir.trace import Step, Storage
from memsave_fx.ops.tensors import storage_id, tensors_in

_CUDA_ROUNDING = 512
_REPEAT = torch.ops.aten.repeat_interleave.Tensor
BRANCHES = "the model branches on a tensor's value"
_MAX_GUESSES = 1000  # ends a loop that waits for a value


class NeedsValue(RuntimeError):
    """The step depends on the values in a tensor, which a fake tensor does not have."""


class _UnknownLoss(private.Function):
    """Sends a dense gradient to every output."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.layouts = [(t.shape, t.dtype, t.device) for t in outputs]
        return outputs[0].new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty(s, dtype=dtype, device=device) for s, dtype, device in ctx.layouts)


class Recorder(private.TorchDispatchMode):
    """Writes a `Step`. Enter it under fake tensors."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self) -> None:
        super().__init__()
        self.step = Step()
        self.node: str | None = None
        self.branch: bool | None = False  # the way that a branch on a value goes; None stops it
        self._live: dict[int | None, tuple[Storage, weakref.ref[Any]]] = {}
        self._sequence_numbers: list[int] = []
        self._sequence_nodes: list[str | None] = []
        self._guesses = 0
        self.written: dict[int | None, Storage | None] = {}  # what `node` changed, by id
        self.is_plain = True  # whether it ran only aten kernels, and none on made-up values
        self.traits = Trait(0)  # of all its kernels together

    def begin(self, node: str | None) -> None:
        """Charges to `node` the kernels from now on, and the backward of what they record."""
        self.node, self._guesses, self.written, self.is_plain = node, 0, {}, True
        self.traits = Trait(0)
        self._sequence_numbers.append(private.next_sequence_number())
        self._sequence_nodes.append(node)

    def storage_of(self, tensor: Tensor) -> Storage | None:
        found = self._live.get(storage_id(tensor))
        return found and found[0]

    def track(self, tensor: Tensor) -> Storage:
        raw, key = tensor.untyped_storage(), storage_id(tensor)
        dtype = str(tensor.dtype).removeprefix("torch.")
        unit = _CUDA_ROUNDING if tensor.is_cuda else 1
        self.step.granule = max(self.step.granule, unit)
        nbytes = -(-raw.nbytes() // unit) * unit
        storage = Storage(nbytes, tuple(tensor.shape), dtype, born=self.step.now)

        def on_free(_: object) -> None:
            storage.freed = self.step.now
            del self._live[key]

        self._live[key] = storage, weakref.ref(raw, on_free)
        self.step.storages.append(storage)
        return storage

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device if type(args[0]) is private.FakeTensor else func(*args)
        try:
            result, kernel = run_kernel(func, args, kwargs)
        except private.NEEDS_VALUES as error:
            if not private.is_aten(func):
                raise NeedsValue(f"`{func}` cannot run on fake tensors") from error
            result = self._guess(func, args, kwargs)
            kernel = describe_kernel(func, args, kwargs, result, None)
        self.step.working.append(self._node_at_work())
        self.step.kernels.append(as_adjusted(kernel))
        traits = traits_of(func) if private.is_aten(func) else Trait(0)
        self.traits |= traits
        if not private.is_aten(func):
            self.is_plain = False
        else:
            for tensor in written_tensors(func, args, kwargs):
                storage = self.written[storage_id(tensor)] = self.storage_of(tensor)
                if storage:
                    storage.last_write, storage.copy_of = self.step.now, None
                    storage.may_be_unset = False
        made = list(tensors_in(result))
        if any(storage_id(tensor) not in self._live for tensor in made):
            given = {None, *map(storage_id, tensors_in((*args, *kwargs.values())))}
            for index, tensor in enumerate(made):
                if (key := storage_id(tensor)) not in given and key not in self._live:
                    storage = self.track(tensor)
                    storage.may_be_unset = bool(traits & (Trait.SCRATCH if index else Trait.UNSET))
                    if Trait.COPY in traits and isinstance(args[0], Tensor):
                        storage.copy_of = self.storage_of(args[0])
        return result

    def _node_at_work(self) -> str | None:
        if (number := private.running_sequence_number()) is not None and self._sequence_numbers:
            index = bisect.bisect_right(self._sequence_numbers, number) - 1
            if index >= 0 and self.step.now >= self.step.forward_end:
                self.node = self._sequence_nodes[index] or self.node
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

        like: Any = next(tensors_in(args))
        with private.no_dispatch_modes():
            real_args, real_kwargs = private.pytree.tree_map_only(Tensor, made_up, (args, kwargs))
            real = func(*real_args, **real_kwargs)
        return private.pytree.tree_map_only(
            Tensor, lambda tensor: like.new_empty(tensor.shape, dtype=tensor.dtype), real
        )

    def run(self, forward: Callable[[], Any]) -> Step:
        """Records `forward`, and a backward pass from every result that has a gradient."""
        leaves: list[Tensor] = []
        try:
            with self, modes.restored():
                results = forward()
                self.begin(None)
                with torch.enable_grad():
                    roots = _roots(results)
                    self.step.loss_input_bytes = sum(
                        root.numel() * max(4, root.element_size()) for root in roots if root.dim()
                    )
                    loss = _UnknownLoss.apply(*roots) if roots else None
                self.step.forward_end = self.step.now
                del results, roots
                if loss is not None:
                    leaves = _backward(loss)
        except BudgetError:
            raise
        except Exception as error:
            self.stop(error)
        self._live.clear()
        for leaf in leaves:
            leaf.grad = None
        return self.step

    def stop(self, error: Exception, line: source.Line | None = None) -> None:
        why = str(error) if isinstance(error, NeedsValue) else source.summary(error)
        where = source.at(line or source.line_of_error(error))
        self.step.stopped = self.step.stopped or f"The analysis stopped{where}: {why}."
        self.step.has_failed |= not isinstance(error, NeedsValue)
        self.step.forward_end = min(self.step.forward_end, self.step.now)


def unknown_loss(results: Any) -> Tensor:
    """A scalar whose backward allocates what the analysis takes any loss to."""
    return _UnknownLoss.apply(*_roots(results))


def _roots(results: Any) -> list[Tensor]:
    """The results from which backward starts: all but those that a scalar among them is made of."""
    roots = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
    scalars = [root.grad_fn for root in roots if root.dim() == 0]
    upstream = _ancestors(scalars) if len(scalars) < len(roots) else set()
    return [root for root in roots if root.dim() == 0 or root.grad_fn not in upstream]


def _ancestors(pending: list[Any]) -> set[Any]:
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += (edge for edge, _ in node.next_functions)
    return seen


def _backward(loss: Tensor) -> list[Tensor]:
    """Returns the leaves that got a gradient."""
    leaves = [node.variable for node in _ancestors([loss.grad_fn]) if hasattr(node, "variable")]
    # A real tensor that slipped in must not get a fake gradient. But a reentrant checkpoint
    # refuses `inputs`, so they are named only when that is needed.
    fakes = [leaf for leaf in leaves if private.is_fake(leaf)]
    modes.set_autocast_state(tuple(a._replace(enabled=False) for a in modes.autocast_state()))
    if fakes:
        # On this thread, which holds the lock for planning and the context of the analysis.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(loss, inputs=None if len(fakes) == len(leaves) else fakes)
    return fakes
