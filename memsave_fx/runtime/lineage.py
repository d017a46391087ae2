"""How each storage of a running step was made, so that the tape can let go of it unplanned.

Evicting a value builds the same slots and replays that a plan would, from single kernels. What a
replay makes is a value again, and may be evicted again, which is how checkpoints nest.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from memsave_fx.compat import private
from memsave_fx.devices import checks
from memsave_fx.devices.context import Context
from memsave_fx.errors import MemsaveError
from memsave_fx.ir import source
from memsave_fx.ir.tensors import storage_id
from memsave_fx.planner.evict import Chain
from memsave_fx.runtime.replay import Call, Placement, Replay, Slot

_MAX_MISSING = 500  # kernels that one eviction may add to the replays


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class LiveValue:
    """One version of a storage."""

    nbytes: int
    device: torch.device
    is_external: bool
    counted: int = 0  # the bytes that the ledger has charged for it
    raw: weakref.ref[UntypedStorage] | None = None  # to the storage, while that has this version
    kept: UntypedStorage | None = None  # if it is an origin that replays can rely on
    maker: KernelCall | None = None
    port: int = 0  # among the results of its maker
    holds: list[weakref.ref[Hold]] = field(default_factory=list)
    touched: int = 0  # when it was last made or read
    cost: float | None = None  # of evicting it, when that was last found to be high
    unset: int = 0  # the bytes that no kernel was seen to write
    is_checked: bool = True
    is_written: bool = False
    is_spared: bool = False  # whether it is gone, though eager would still have it
    is_weight: bool = False
    is_between: bool = False  # whether it is no graph's own, such as a result or a gradient
    is_foreign: bool = False  # whether code outside torch may write to it at any time
    snapshot: LiveValue | None = None  # the latest copy that was taken for that reason
    audit: int | None = None  # its fingerprint, if it is watched for such writes
    fingerprint: checks.Claim | None = None  # from when the caller's own code began to run

    def storage(self) -> Any:
        """None once it has been freed, overwritten, or shrunk as FSDP shrinks its weights."""
        raw = self.raw() if self.raw else None
        return raw if raw is not None and raw.nbytes() >= self.nbytes else None

    def tensor(self, place: Placement | None = None) -> Tensor:
        """On its storage, which must be there. By default, all of its bytes."""
        shape, stride, offset, dtype = place or ((self.nbytes,), (1,), 0, torch.uint8)
        storage = self.storage()
        # A rehearsal on fake tensors may meet a real one, such as a constant of a library's.
        is_stray = storage.device.type != "meta" and private.active_fake_mode()
        with private.no_dispatch_modes() if is_stray else contextlib.nullcontext():
            empty = torch.empty(0, dtype=dtype, device=self.device)
            return empty.set_(storage, offset, shape, stride)

    def full_holds(self) -> list[Hold]:
        holds = [hold for reference in self.holds if (hold := reference())]
        self.holds = [*map(weakref.ref, holds)] if len(holds) < len(self.holds) else self.holds
        return [hold for hold in holds if hold.tensor is not None]

    def is_idle(self, holds: list[Hold]) -> bool:
        """Whether its storage would go if `holds`, its full ones, let go."""
        if not self._drop_originals(holds):
            return False
        tensors: Any = [hold.tensor for hold in holds]
        owners = {id(t): t for tensor in tensors for t in (tensor, private.base_of(tensor))}
        is_unchanged = all(private.version(h.tensor) == h.version for h in holds)  # type: ignore[arg-type]
        return bool(holds) and is_unchanged and private.tensors_on(tensors[0]) == len(owners)

    def _drop_originals(self, holds: list[Hold]) -> bool:
        """Unless someone else has one of them too, or one has been given another storage."""
        saving = [hold for hold in holds if hold.original is not None]
        if moved := [hold for hold in saving if hold.follow_original()]:
            self.holds = [reference for reference in self.holds if reference() not in moved]
            return False
        references = [weakref.ref(hold.original) for hold in saving]
        for hold in saving:
            hold.original = None
        for hold, reference in zip(saving, references, strict=True):
            hold.original = reference()
        return all(hold.original is None for hold in saving)


class Hold(Slot):
    """The slot of an autograd node, or else of a replay in `chain`."""

    __slots__ = ("chain", "on_read", "original", "value", "writes")

    def __init__(
        self,
        value: LiveValue,
        tensor: Tensor | None,
        on_read: Callable[[Hold], Tensor],
        chain: Chain | None = None,
        writes: bool = False,
    ) -> None:
        super().__init__(tensor)
        self.value, self.on_read, self.chain, self.writes = value, on_read, chain, writes
        # The very tensor that autograd saved, while others have it. `.data = ...` shows only there.
        self.original: Tensor | None = None
        value.holds.append(weakref.ref(self))

    def follow_original(self) -> bool:
        """Takes any new storage that the original has been given, and says whether it has one."""
        if self.original is None or self.tensor is None:
            return False
        with private.no_subclass_overrides():
            if storage_id(self.original) == storage_id(self.tensor):
                return False
            self.tensor = self.original.detach()
        self.original = None
        return True

    @private.never_compiled
    def read(self) -> Tensor:
        return self.on_read(self)

    def take(self) -> Tensor:
        """Another tensor on the storage, so that it counts as in use while the reader has that."""
        self.follow_original()
        tensor, value = super().read(), self.value
        if self.chain and value.raw and value.storage() is None:
            raise MemsaveError(
                "A tensor that a replay needs was freed or resized after the forward pass. "
                "Name the module that reads it in `exclude`."
            )
        is_stray = private.active_fake_mode() and not private.is_fake(tensor)  # in a rehearsal
        if self.chain and value.fingerprint and not is_stray:
            fingerprint, value.fingerprint = value.fingerprint, None
            fingerprint.check(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
        return tensor


class _Site(NamedTuple):
    """What a replay asks of its site."""

    writes: tuple[int, ...]
    needs_grad: bool = False
    inner: tuple[int, ...] = ()


_site = cache(_Site)


class KernelCall:
    """One call of a kernel, with values in the place of its tensors."""

    __slots__ = (
        *("arguments", "chain", "context", "depth", "forecast", "func", "index", "inputs"),
        *("line", "pending", "results", "site"),
    )
    shortcut = None

    def __init__(
        self, func: Any, arguments: Any, inputs: list[tuple[LiveValue, Placement]], writes: Any
    ) -> None:
        self.func, self.arguments, self.inputs, self.site = func, arguments, inputs, _site(writes)
        self.results: dict[int, tuple[weakref.ref[LiveValue], Placement]] = {}  # by port
        self.depth = 0  # of the kernels that lead to it, where a tape counts them
        self.pending: weakref.ref[Replay] | None = None

    index: int
    context: Context
    forecast: Any
    line: source.Line | None
    chain: Chain  # once it is pending

    @property
    def subject(self) -> str:
        return f"{self.forecast.kernel.name}{source.at(self.line)}"

    def replay(self) -> Any:
        """The one that waits to run, if any does."""
        return self.pending and self.pending()


class _Remake(Replay):
    """It runs once. Its results stay, even if the graph is retained, until they are evicted."""

    __slots__ = ("__weakref__",)

    def run(self, is_final: bool) -> None:
        if self.readers:
            super().run(is_final=True)
            self.readers, self.inputs = {}, []


class Eviction(NamedTuple):
    """What it takes to let go of a value."""

    value: LiveValue
    holds: list[Hold]
    missing: list[KernelCall]  # the kernels that would have to be replayed besides those that are
    joined: set[Chain]  # the chains of replays that it would link

    @classmethod
    def of(cls, value: LiveValue) -> Eviction | None:
        """None if that would free nothing, or if it could not be made again."""
        if not value.maker or value.unset or not value.is_idle(holds := value.full_holds()):
            return None
        missing, joined = dict[KernelCall, None](), {h.chain.root() for h in holds if h.chain}
        pending, pinned = [value], 0
        while pending:
            if (maker := pending.pop().maker) is None or len(missing) > _MAX_MISSING:
                return None
            if maker.replay():
                joined.add(maker.chain.root())
            elif maker not in missing:
                missing[maker] = None
                for given, _ in maker.inputs:
                    if given.storage() is None:
                        pending.append(given)
                    elif not (given.maker or given.kept or given.full_holds()):
                        pinned += given.nbytes  # which could never be evicted in its turn
        return cls(value, holds, [*missing], joined) if pinned < value.nbytes else None

    def reads(self) -> list[LiveValue]:
        """The values that it takes as they are now: its own, and those its replays start from."""
        given = (value for missed in self.missing for value, _ in missed.inputs)
        return [self.value, *(value for value in given if value.storage() is not None)]

    def carry_out(
        self,
        on_read: Callable[[Hold], Tensor],
        rerun: Callable[[KernelCall], Callable[..., Any]],
        tolerance: float,
    ) -> None:
        chain = Chain(sum(missed.forecast.time for missed in self.missing), 0)
        for other in self.joined:
            other.parent, chain.cost = chain, chain.cost + other.cost
        replays = []  # which keeps each alive until a later one holds it
        for missed in sorted(self.missing, key=lambda missed: missed.index):
            inputs: list[Any] = []
            for position, (given, place) in enumerate(missed.inputs):
                tensor = None if given.storage() is None else given.tensor(place)
                inputs.append(Hold(given, tensor, on_read, chain, position in missed.site.writes))
                if tensor is None:
                    given.maker.replay().promise(inputs[-1], (False, given.port), place)  # type: ignore[union-attr]
            call = Call(missed, rerun(missed), missed.arguments, [], missed.context)
            call.placements = {(False, port): place for port, (_, place) in missed.results.items()}
            replays.append(_Remake(call, inputs, None))
            missed.pending, missed.chain = weakref.ref(replays[-1]), chain
        value: Any = self.value
        for hold in self.holds:
            allowed = tolerance if value.is_checked else None
            value.maker.replay().serve(hold, (False, value.port), allowed, is_whole=True)
