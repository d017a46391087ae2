"""The tape for a step that has no plan. It follows every kernel, and evicts as memory runs short.

This is Dynamic Tensor Rematerialization (Kirisame et al., 2021), on the tensors that autograd has
saved. It needs to know nothing of the code, so loops, branches, custom functions and gradients of
gradients are all alike to it.
"""

from __future__ import annotations

import contextlib
import heapq
import math
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped
from memsave_fx.devices.context import Context
from memsave_fx.ir import source
from memsave_fx.ir.guards import RANDOM_STATE, sample_size, tolerance_for
from memsave_fx.ir.tensors import (
    has_own_kernels,
    is_dense,
    is_plain,
    is_weight,
    storage_id,
    tensors_in,
    with_tensors,
    without_tensors,
)
from memsave_fx.ir.trace import Kernel
from memsave_fx.planner.online_limit import OnlineLimit
from memsave_fx.runtime.ledger import Ledger
from memsave_fx.runtime.lineage import Eviction, Hold, KernelCall, LiveValue
from memsave_fx.runtime.replay import placement
from memsave_fx.trace import saves
from memsave_fx.trace.forecast import Forecast, Forecasts, settle
from memsave_fx.trace.traits import Trait, traits_of, written_tensors

aten = torch.ops.aten
_FETCH = "fetch from the offload store"
_SAVE_THEIR_RESULT = {
    getattr(aten, f"{name}_").default for name in ("relu", "leaky_relu", "elu", "sigmoid", "tanh")
}
_TINY = 2048  # bytes. To evict a storage of this size would save little more than its check.
_CHAIN_WEIGHT = 0.5  # how much it counts to join a long chain of replays
_LONG_REPLAY = 32  # kernels
_RANKINGS = 8  # the values are ranked anew this often while a limit's worth of bytes is evicted


class Store(Protocol):
    """Where activations can be offloaded to."""

    speed: float  # in bytes a nanosecond

    def spill(self) -> Callable[[Tensor], Callable[[], Tensor]]: ...


class EvictingTape(private.ThreadMode, private.QuickMode):
    def __init__(
        self,
        limit: OnlineLimit,
        forecasts: Forecasts,
        is_pinned: Callable[[], bool] | None,
        store: Store | None,
        is_audited: bool,
    ) -> None:
        """`is_pinned` says whether the code that is running may not be replayed."""
        super().__init__()
        self.limit = limit
        self.ledger = Ledger(is_audited)
        self.is_closed = False  # it then lets every kernel pass
        self.is_higher_order = False  # whether the forward pass has differentiated something
        self.roots: list[Any] = []  # nodes, and weak references to tensors, not yet walked from
        self.on_evict: Callable[[Any, str | None], None] | None = None  # a tensor, and any replay
        self._is_forward = True
        self._is_replaying = self._has_lineage = False
        self._reserved = 0  # for losses outside the step
        # Earlier steps fitted with room to spare. Up to their peak, no kernel need be noted.
        is_roomy = 2 * limit.learned.eager < (limit.budget.nbytes or 0)
        self._unnoted_below = limit.learned.eager if is_roomy else 0
        self._unmeasured: dict[Forecast, int] = {}  # with the most that was held as each began
        self._forecasts = forecasts
        self._is_pinned = is_pinned
        self._lock = threading.RLock()
        self._mark = object()  # of the nodes whose saves have been taken over
        self._clock = 0
        self._tolerance = 0.0
        self._context: Context | None = None
        self._stream = private.current_stream_id()
        self._spill = store.spill() if store else None
        self._speed = store.speed if store else 0.0
        self._ranked: list[tuple[float, int, weakref.ref[LiveValue]]] = []
        self.evicted = self._evicted_at_ranking = 0  # bytes

    @private.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if any(map(has_own_kernels, types)):
            return NotImplemented  # a subclass comes back as kernels on plain tensors
        # In backward, torch would call the override of a saved subclass for our call of the kernel.
        with private.no_subclass_overrides():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.detach.default and self._is_forward and not private.is_fake(args[0]):
            self.ledger.note_if_weight(args[0])
        if _is_free(func) or self.is_closed or private.is_compiling_here():
            return func(*args, **kwargs)
        with self._lock:
            if self._is_replaying:
                return func(*args, **kwargs)
            return self._run(func, args, kwargs, self._forecasts.of(func, args, kwargs))

    def run_as_kernel(
        self, owner: object, kind: Hashable, function: Callable[..., Any], tensors: Sequence[Any]
    ) -> Any:
        """For a `function` that has no effect but its results, such as a loop over tiles.

        Its own kernels are not followed, and it is replayed whole.
        """
        if self.is_closed or self._is_replaying or not all(map(is_plain, tensors_in(tensors))):
            return function(*tensors)

        def room_for(need: int) -> int:
            self._free(need)
            return self.limit.target - self.ledger.held

        with self._lock, private.no_mode(self), private.no_subclass_overrides():
            forecast = self._forecasts.of_function(owner, kind, function, tensors, room_for)
            return self._run(_unfollowed, (function, *tensors), {}, forecast)

    def _run(self, func: Any, args: Any, kwargs: Any, forecast: Forecast) -> Any:
        ledger = self.ledger
        tensors, is_opaque = list[Tensor](), private.may_write_unseen(func)
        if self._is_forward:
            arguments = without_tensors(args, tensors), without_tensors(kwargs, tensors)
            self.is_higher_order |= private.backward_pass_id() >= 0 and torch.is_grad_enabled()
        elif is_opaque or not forecast.is_plain or func is aten.lift_fresh.default:
            tensors = tensors_in((args, kwargs))
        if kwargs.get("generator") is not None:
            ledger.can_undo = False
        written = tensors if is_opaque else written_tensors(func, args, kwargs)
        call = None
        is_noted = self._is_forward and (self._has_lineage or ledger.held >= self._unnoted_below)
        if is_noted and forecast.is_plain and not is_opaque:
            self._has_lineage = True
            call = self._noted(func, arguments, tensors, written, forecast)
        changed = {key: t for t in written if (key := storage_id(t)) is not None}
        versions = [(tensor, ledger.before_write(tensor)) for tensor in changed.values()]
        self._before_kernel(func, tensors, forecast)
        self._make_room(forecast)
        self.limit.work += forecast.time
        if forecast.device.is_gpu:  # which a step's arguments need not show
            self.limit.device = forecast.device
        if call and (draws := call.context.draws):
            result = draws.noting(func)(*args, **kwargs)
            ledger.add_bytes(RANDOM_STATE)
        else:
            result = func(*args, **kwargs)

        results, made = tensors_in(result), list[tuple[int, Tensor, LiveValue]]()
        for port, tensor in enumerate(results):
            if (key := storage_id(tensor)) is None or key in ledger.values:
                continue
            if private.is_zero_tensor(tensor):
                continue
            if call or func is aten.lift_fresh.default or key not in map(storage_id, tensors):
                made.append((port, tensor, self._add_result(tensor)))
        for port, (tensor, value) in enumerate(versions, len(results)):
            is_resized = value.nbytes != (nbytes := tensor.untyped_storage().nbytes())
            value.nbytes = nbytes
            ledger.add(tensor, value)
            value.raw = None if is_opaque else value.raw  # a collective may still be writing
            if not (value.is_external or value.is_foreign or is_resized):
                made.append((port, tensor, value))
        if call:
            self._credit(call, made)
        # A backward pass has gradients on only under `create_graph`.
        if torch.is_grad_enabled() and (
            not self._is_forward or any(tensor.requires_grad for tensor in tensors)
        ):
            self.roots += map(weakref.ref, results)
        if func in _SAVE_THEIR_RESULT and self._is_forward:
            self._catch_hidden_save(args[0])
        self.limit.note(ledger.held)
        return result

    def _catch_hidden_save(self, tensor: Tensor) -> None:
        """Call it once `tensor` is changed in place, by a kernel whose result autograd saves next.

        For a view, autograd wraps that node in one which shows no saves. So a hook takes this one.
        """
        is_saved = torch.is_grad_enabled() and tensor.requires_grad and is_plain(tensor)
        is_hooked = private.saved_tensor_hooks() or private.why_hooks_are_forbidden()
        if not is_saved or is_hooked or private.is_transformed():
            return
        if private.base_of(tensor) is tensor:
            return

        def pack(saved: Tensor) -> Hold:
            private.pop_saved_tensor_hooks()
            with private.no_subclass_overrides():
                return Hold(self.ledger.present(saved), saved.detach(), self._read)

        private.push_saved_tensor_hooks(private.never_compiled(pack), Hold.read)

    def _noted(
        self, func: Any, arguments: Any, tensors: list[Tensor], written: Any, forecast: Forecast
    ) -> KernelCall | None:
        """None for a kernel that is not to be replayed."""
        values, traits = self._values_of(tensors, forecast), traits_of(func)
        is_unset, fills = Trait.UNSET in traits, Trait.FILLS in traits
        for value in () if is_unset else values[fills:]:
            if value.unset:  # so some code that is no kernel of torch's may have filled it
                value.maker, value.unset = None, 0
        writes = _written_positions(func, arguments, tensors) if written else ()
        if (
            len({values[position] for position in writes}) < len(writes)
            or func is aten.lift_fresh.default
            or self._stream != private.current_stream_id()
            or (self._is_pinned and self._is_pinned())
        ):
            return None
        inputs = [] if is_unset else list(zip(values, map(placement, tensors), strict=True))
        call, kernel = KernelCall(func, arguments, inputs, writes), forecast.kernel
        if self._context is None or (kernel.is_heavy and not self._context.is_current()):
            self._context = Context(tensors)
        call.context = Context(tensors, is_random=True) if kernel.is_random else self._context
        call.index = self._clock = self._clock + 1
        call.forecast, call.line = forecast, source.user_line(sys._getframe(1))
        return call

    def _values_of(self, tensors: list[Tensor], forecast: Forecast) -> list[LiveValue]:
        """What a replay of a kernel would read in the place of its `tensors`."""
        return [self.ledger.kept(self.ledger.value_of(tensor)) for tensor in tensors]

    def _credit(self, call: KernelCall, made: list[tuple[int, Tensor, LiveValue]]) -> None:
        traits = traits_of(call.func)
        # Where sums in no fixed order cancel, only rounding is left, and no tolerance would do.
        is_checked = all(value.is_checked for value, _ in call.inputs)
        for port, tensor, value in made if all(is_plain(t) for _, t, _ in made) else ():
            value.maker, value.port, value.touched = call, port, self._clock
            call.results[port] = weakref.ref(value), placement(tensor)
            self._tolerance = max(self._tolerance, tolerance_for(str(tensor.dtype)[6:]))
            is_scratch = port > 0 and Trait.SCRATCH in traits
            value.is_checked = is_checked and not (is_scratch or call.forecast.is_noisy)
            if Trait.UNSET in traits:  # which reads no value of its arguments
                kind = {"dtype": tensor.dtype, "device": tensor.device}
                call.func, call.arguments = (
                    torch.empty_strided,
                    ((tensor.shape, tensor.stride()), kind),
                )
                value.unset = value.nbytes
            elif Trait.FILLS in traits and call.inputs:
                value.unset = max(0, call.inputs[0][0].unset - tensor.nbytes)
            # Foreign code most often fills a constant. On a CPU, looking takes no wait.
            is_suspect = self.ledger.is_audited or (Trait.CONSTANT in traits and tensor.is_cpu)
            if is_suspect and not value.unset:
                self.ledger.audit(value)

    @property
    def has_evicted(self) -> bool:
        return self.evicted > 0

    def _before_kernel(self, func: Any, tensors: list[Tensor], forecast: Forecast) -> None:
        """For a subclass."""

    def _add_result(self, tensor: Tensor) -> LiveValue:
        return self.ledger.add(tensor)

    def measure_workspaces(self) -> None:
        """After the step, as only then is there room to probe the kernels that were new."""
        limit = self.limit
        # Probes take time, so only for those that could have set the peak, with a wide margin.
        due = [
            f
            for f, at in self._unmeasured.items()
            if at + 2 * (f.need + f.workspace_margin) > limit.peak
        ]
        settle(due, max(1, limit.target - self.ledger.held))
        for forecast in due:
            limit.note(self._unmeasured[forecast] + forecast.need, forecast.kernel.name)

    def close(self) -> None:
        self.is_closed = True
        self.roots.clear()
        self.ledger.close()

    # Evicting

    def _make_room(self, forecast: Forecast) -> None:
        ledger = self.ledger
        self._free(forecast.need + forecast.workspace_margin)
        if forecast.workspace_margin:
            self._unmeasured[forecast] = max(ledger.held, self._unmeasured.get(forecast, 0))
        self.limit.note(ledger.held + forecast.need, forecast.kernel.name)

    def _free(self, need: int) -> None:
        """Evicts until `need` more bytes fit, or nothing more can go."""
        need += self._reserved
        if self.ledger.held + need <= (limit := self.limit.target):
            return
        is_ranked = (self.evicted - self._evicted_at_ranking) * _RANKINGS > limit
        with private.as_outside_kernels(), private.no_subclass_overrides():
            if is_ranked:
                self._rank()
            while self.ledger.held + need > limit:
                if not self._ranked and not is_ranked:
                    is_ranked = True
                    self._rank()
                if not self._ranked:
                    return
                is_ranked &= not self._evict_next()

    def _rank(self) -> None:
        self._take_over_saves()
        held = [value for value in list(self.ledger.values.values()) if value.holds]
        costs = ((value, value.cost or self._cost_now(value)) for value in held)
        self._ranked = [
            (self._score(value, cost), number, weakref.ref(value))
            for number, (value, cost) in enumerate(costs)
            if cost is not None
        ]
        heapq.heapify(self._ranked)
        self._evicted_at_ranking = self.evicted

    def _cost_now(self, value: LiveValue) -> float | None:
        """That of a long replay is remembered until its turn comes, as it takes long to find."""
        if not value.is_idle(value.full_holds()):
            return None
        if not (eviction := self._eviction(value)):
            value.cost = math.inf if value.maker else None
            return value.cost
        cost = self._cost(eviction)
        value.cost = cost if len(eviction.missing) > _LONG_REPLAY else None
        return cost

    def _eviction(self, value: LiveValue) -> Eviction | None:
        """By a replay, or by offloading if that is quicker."""
        found = Eviction.of(value)
        if not self._spill or value.is_external or not value.is_idle(holds := value.full_holds()):
            return found
        time = int(2 * value.nbytes / self._speed)
        if found and self._cost(found) <= time + self.limit.device.replay:
            return found
        fetch = KernelCall(None, ((), {}), [], ())
        fetch.index, fetch.line = value.maker.index if value.maker else 0, None
        fetch.context = Context([])
        fetch.forecast = Forecast(Kernel(_FETCH), value.nbytes, 0, time, True)
        fetch.results[0] = weakref.ref(value), ((value.nbytes,), (1,), 0, torch.uint8)  # type: ignore[assignment]
        return Eviction(value, holds, [fetch], {hold.chain.root() for hold in holds if hold.chain})

    def _cost(self, eviction: Eviction) -> float:
        cost = sum(call.forecast.time + self.limit.device.replay for call in eviction.missing)
        return cost + _CHAIN_WEIGHT * sum(chain.cost for chain in eviction.joined)

    def _score(self, value: LiveValue, cost: float) -> float:
        """What is cheap to make for its size, and has lain unread for long, goes first."""
        return (cost + 1) / max(value.nbytes, 1) / (1 + self._clock - value.touched) ** 0.5

    def _evict_next(self) -> bool:
        _, number, reference = heapq.heappop(self._ranked)
        if not (value := reference()) or not (eviction := self._eviction(value)):
            return False
        score, value.cost = self._score(value, self._cost(eviction)), None
        if self._ranked and score > 1.1 * self._ranked[0][0]:
            heapq.heappush(self._ranked, (score, number, reference))  # a neighbour has gone since
            return False
        return self._evict(eviction)

    def _evict(self, eviction: Eviction) -> bool:
        """False if a value that it relies on turns out to have been changed unseen."""
        value = eviction.value
        if not all(map(self.ledger.is_intact, eviction.reads())):
            return False
        if self._spill and eviction.missing and (fetch := eviction.missing[0]).func is None:
            fetch.func, value.maker, value.port = self._spill(value.tensor()), fetch, 0
            value.kept, value.unset = None, 0
        if not value.is_spared and not all(hold.chain for hold in eviction.holds):
            value.is_spared = True
            self.limit.spared += value.nbytes
            self.ledger.between += value.nbytes if value.is_between else 0
            if self.on_evict and value.maker:
                self.on_evict(eviction.holds[0].tensor, value.maker.forecast.kernel.name)
        self.ledger.add_bytes(self.limit.device.rounded(8 * sample_size(value.nbytes // 4)))
        self.evicted += value.nbytes
        self.limit.largest_evicted = max(self.limit.largest_evicted, value.nbytes)
        eviction.carry_out(self._read, lambda m: partial(self._rerun, m), self._tolerance)
        return True

    def _take_over_saves(self) -> None:
        """Puts holds in the place of what new nodes have saved. Overrides must be switched off.

        Hooks that were in place from the start would see every save, but `torch.func` refuses to
        run under them, and a step that fits would pay for them.
        """
        values, roots, self.roots = self.ledger.values, self.roots, []

        def is_wanted(tensor: Tensor) -> bool:
            """Even one that cannot be made again, to know that replays may start from it."""
            value = values.get(private.storage_id(tensor)) if is_plain(tensor) else None
            return value is not None and not value.is_external and value.nbytes > _TINY

        found = (root() if isinstance(root, weakref.ref) else root for root in roots)
        starts = [private.base_of(x).grad_fn if isinstance(x, Tensor) else x for x in found]
        for node in list(saves.walk(starts, self._mark)):
            for name, saved, tensor in private.saved_by(node):
                if not is_wanted(tensor):
                    continue
                # Autograd checks no version under hooks, so one that fails its check is left to it.
                value = values[private.storage_id(tensor)]
                is_valid = not private.version(tensor) or private.is_unchanged(node, name)
                if is_valid and (hold := self._hold(node, name, tensor, value)):
                    hold.original = tensor
                    saved.register_hooks(partial(_handed_over, [hold]), Hold.read)

    def _hold(self, node: Node, name: str, tensor: Tensor, value: LiveValue) -> Hold | None:
        """For what `node` has saved under `name`. None leaves that to autograd."""
        if type(tensor) is not Tensor and not private.is_fake(tensor) and is_users(node):
            return None  # whose backward expects the subclass
        return Hold(value, tensor.detach(), self._read)

    def unseen_bytes(self, roots: list[Node | None]) -> int:
        """Of the activations that the graph from `roots` has saved, unseen by this tape."""
        saved = (t for node in saves.walk(roots) for _, _, t in private.saved_by(node))
        sizes = {
            key: tensor.untyped_storage().nbytes()
            for tensor in filter(is_plain, saved)
            if (key := private.storage_id(tensor)) not in self.ledger.values
            and tensor.dim()  # a Python number is saved as a tensor that no kernel sees
            and not is_weight(tensor)
        }
        return sum(sizes.values())

    # Replaying

    def _read(self, hold: Hold) -> Tensor:
        with self._lock:
            was_replaying, self._is_replaying = self._is_replaying, True
            try:
                tensor, value = hold.take(), hold.value
                value.touched = self._clock = self._clock + 1
                if hold.writes:
                    is_alone = value.full_holds() == [hold] and value.is_idle([hold])
                    hold.is_shared = not (value.maker and is_alone)
                alias = tensor.detach()
                if hold.writes and hold.is_shared:
                    self._free(value.nbytes)  # for the copy that the replay will write to
                elif hold.writes:
                    value.raw, value.holds = None, [r for r in value.holds if r() is not hold]
                return alias
            finally:
                self._is_replaying = was_replaying

    def _rerun(self, call: KernelCall, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in((args, kwargs)) if call.site.writes else []
        written = [tensors[position] for position in call.site.writes]
        for tensor in written:
            self.ledger.add(tensor)
        self._make_room(call.forecast)
        result = call.func(*args, **kwargs)
        call.pending = None
        call.chain.root().cost -= call.forecast.time
        self.limit.note_replay(call.forecast.time)
        for port, tensor in enumerate((*tensors_in(result), *written)):
            value = call.results[port][0]() if port in call.results else None
            if value and value.storage() is None and value.maker is call:
                self.ledger.add(tensor, value).touched = self._clock
                if value.is_spared:
                    self.limit.spared -= value.nbytes
                    self.ledger.between -= value.nbytes if value.is_between else 0
                value.is_spared, value.fingerprint, value.audit = False, None, None
            elif private.storage_id(tensor) not in self.ledger.values:
                self.ledger.add(tensor)
        return result


def is_followed() -> bool:
    """Whether an evicting tape is at work on this thread."""
    active = private.dispatch_modes() if private.dispatch_mode_count() else ()
    return any(isinstance(mode, EvictingTape) and not mode.is_closed for mode in active)


@contextlib.contextmanager
def noting_exposure() -> Iterator[None]:
    """Tells this thread's tape of each tensor whose memory is handed to NumPy, Triton or others."""

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        @private.never_compiled
        def expose(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            for mode in private.dispatch_modes():
                if isinstance(mode, EvictingTape):
                    with private.no_mode(mode), private.no_torch_function(), torch.no_grad():
                        if is_dense(tensor) and not is_weight(tensor):
                            mode.ledger.expose(tensor)
            return method(tensor, *args, **kwargs)

        return expose

    with contextlib.ExitStack() as stack:
        for name in ("numpy", "data_ptr", "__dlpack__"):
            stack.enter_context(wrapped(Tensor, name, noting))
        yield


def _unfollowed(function: Callable[..., Any], *tensors: Any) -> Any:
    top = private.innermost_mode()
    with private.no_mode(top if isinstance(top, EvictingTape) else None):
        return function(*tensors)


def _handed_over(holds: list[Hold], _: Tensor) -> Hold:
    return holds.pop()


def is_users(node: Node) -> bool:
    """Whether its backward runs Python that is not ours."""
    return any(not home.startswith("memsave_fx.") for home in private.code_of_backward(node))


def _written_positions(func: Any, arguments: Any, tensors: list[Tensor]) -> tuple[int, ...]:
    """One tensor may be both read and written, as in `torch.mul(a, b, out=b)`."""
    if len(set(map(id, tensors))) < len(tensors):
        tensors = [tensor.detach() for tensor in tensors]
    ids = list(map(id, tensors))
    written = written_tensors(func, *with_tensors(arguments, iter(tensors)))
    return tuple(ids.index(id(tensor)) for tensor in written)


@cache
def _is_free(func: Any) -> bool:
    """Whether it allocates nothing and changes no value."""
    is_view = Trait.VIEW in traits_of(func) and func is not aten.lift_fresh.default
    return is_view or getattr(func, "namespace", "") in ("prim", "profiler")
