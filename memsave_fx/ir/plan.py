"""Candidates, which passes offer, and plans, which the planner makes of them and JSON can hold."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memsave_fx.ir.trace import Storage


class Kind(enum.StrEnum):
    """What a candidate does. Those before `SWAP` only respell nodes, to prepare for others."""

    OPEN = enum.auto()  # puts the nodes of the user's checkpoint in its place
    SPLIT_MULTIHEAD = enum.auto()  # into its two products and the attention between them
    SPLIT_ATTENTION = enum.auto()
    UNBIND = enum.auto()
    DROP = enum.auto()
    CHANNELS_LAST = enum.auto()
    RESHAPE = enum.auto()  # in place of a view, which the new layout may not allow
    RESTORE_STRIDES = enum.auto()
    DEFER_STATISTICS = enum.auto()
    SPLIT_NORM = enum.auto()  # into its statistics, and a scale and a shift
    REMAKE = enum.auto()  # a large tensor, for a reader that needs other tiles of it
    SINK = enum.auto()  # moves nodes down to the last of them
    SWAP = enum.auto()
    TILE = enum.auto()
    FUSE = enum.auto()
    PIECES = enum.auto()  # of a recurrent layer, along time
    PICKS = enum.auto()  # from one tensor, which then share a gradient
    TIE = enum.auto()  # an embedding to the other use of its weight


class Candidate(NamedTuple):
    """Another way to run some nodes."""

    kind: Kind
    nodes: tuple[str, ...]
    numbers: tuple[int, ...] = ()  # such as the strides to restore, or the elements in a tile
    nbytes: int = 0  # that these nodes no longer keep, or that no longer exist whole
    modes: tuple[tuple[tuple[int, str], ...], ...] = ()  # that each moved node takes along


Form = tuple[Candidate, ...]
"""The candidates that are applied to a graph, in order."""


def only_respells(form: Form) -> bool:
    return not any(
        c.kind in (Kind.SWAP, Kind.TILE, Kind.FUSE, Kind.PIECES, Kind.PICKS) for c in form
    )


def opens_checkpoints(form: Form) -> bool:
    return bool(form) and form[0].kind is Kind.OPEN


class Swap(NamedTuple):
    """A swap, with the storages that its node would let go of and the bytes it would keep."""

    node: str
    releases: frozenset[Storage]
    added: int


@dataclass(frozen=True)
class Candidates:
    """All that the passes offer for one spelling of a graph."""

    respellings: Form = ()
    swaps: Sequence[Swap] = ()
    regions: Callable[[int], Form] = lambda level: ()  # by how tightly they are tiled
    refusals: Mapping[str, str] = field(default_factory=dict)  # why a node is not swapped
    is_fused: bool = False
    obstacle: str | None = None  # why there can be no replays and no regions
    notes: tuple[str, ...] = ()
    opened: Candidates | None = None  # for the graph with the user's checkpoints opened

    def of(self, form: Form) -> Candidates:
        """Those on which `form` builds."""
        return self.opened if self.opened and opens_checkpoints(form) else self


class Source(NamedTuple):
    """The replay that makes a tensor again."""

    site: int
    replay: int
    is_inner: bool  # whether it is a tensor that the site saves, and not one that it returns
    port: int  # which of those
    skew: int  # how far the reader's version is ahead of the port's, as through `.data`
    can_keep: bool  # false if the graph goes on to overwrite the tensor
    tolerance: float | None = None  # for the check of a sample; None for no check


class Replay(NamedTuple):
    """One more run of a site."""

    sources: tuple[Source | None, ...]  # for each tensor; None for one that is kept
    stop: int | None  # it has made all that is wanted once it has saved so many tensors


class Site(NamedTuple):
    """A node that is replayed, or lets go of what it saves, or both.

    Its tensors are those among its arguments, and then those of its module.
    """

    node: str
    replays: tuple[Replay, ...]
    releases: tuple[Source | None, ...]  # for each tensor that it saves; None for one that is kept
    results: tuple[int, ...]  # the ports that some source names
    inner: tuple[int, ...]
    writes: tuple[int, ...]
    unused: tuple[int, ...]
    # The user may write to these unseen. Replays read a copy, or check a fingerprint.
    copied: tuple[int, ...]
    watched: tuple[int, ...]
    memo: tuple[int, ...] | None  # the saved tensors from which a shortcut starts
    is_random: bool
    is_switched: bool  # whether it runs under other settings than the graph starts with
    needs_grad: bool  # whether autograd must record a replay, for it to do the same
    released_bytes: int


class Footprint(NamedTuple):
    """What a graph takes under a plan, in bytes."""

    peak: int  # with what the caller is taken to hold, the reserve for the loss, and the checks
    own_peak: int  # without those
    retained_peak: int  # as `peak`, under `retain_graph=True`
    time: int  # of the whole step, in nanoseconds
    # For a step of several graphs:
    forward: int
    kept: int  # when forward is over
    backward: int
    outputs: tuple[int, ...] = ()  # 0 for one that the graph does not make
    saved_outputs: int = 0  # the part of those that `kept` counts
    saved_inputs: int = 0  # the activations that it is given and keeps, which `kept` leaves out
    writes_outside: bool = False  # whether it changes a tensor that was there before it
    output_grads: int = 0  # what the gradients of its outputs add to `backward`

    @property
    def kept_inside(self) -> int:
        return self.kept - self.saved_outputs

    def relative_to(self, recorded: Footprint) -> Footprint:
        """For a step that was recorded under another plan. The inputs and outputs that only this
        one keeps are not among the bytes between the graphs, so they count as its own."""
        inputs = max(0, self.saved_inputs - recorded.saved_inputs)
        return self._replace(
            kept=self.kept + inputs,
            backward=self.backward + inputs,
            saved_outputs=min(self.saved_outputs, recorded.saved_outputs),
        )


NO_FOOTPRINT = Footprint(0, 0, 0, 0, 0, 0, 0)


class Leftover(NamedTuple):
    """A storage that a plan keeps from the forward pass."""

    nbytes: int
    node: str  # that makes it
    subject: str  # its op, module and line
    remedy: str  # what would free it, or why nothing would


class Plan(NamedTuple):
    candidates: Form = ()
    sites: tuple[Site, ...] = ()
    footprint: Footprint | None = None  # None if the graph could not be planned
    eager: Footprint | None = None  # its `own_peak` and `kept` at least
    budget: int | None = None  # in bytes, if the plan is for a whole step
    notes: tuple[str, ...] = ()
    warning: str | None = None
    advice: str | None = None  # on how the user's code could let it save more
    is_provisional: bool = False  # whether another try might give a better one
    uses_inductor: bool = False
    kernels: int = 0  # that the step runs, without its replays
    largest: Leftover | None = None
    minimum: int | None = None  # the budget that it needs, if it misses one that is not strict

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> Plan:
        """`data` is what `json.loads` makes of `json.dumps(plan)`."""
        plan = cls(*_tuples(data))
        return plan._replace(
            candidates=tuple(Candidate(Kind(row[0]), *row[1:]) for row in plan.candidates),
            sites=tuple(_site(Site(*row)) for row in plan.sites),
            footprint=plan.footprint and Footprint(*plan.footprint),
            eager=plan.eager and Footprint(*plan.eager),
            largest=plan.largest and Leftover(*plan.largest),
        )


def _tuples(data: Any) -> Any:
    return tuple([_tuples(item) if type(item) is list else item for item in data])


def _site(site: Site) -> Site:
    def sources(rows: Sequence[Any]) -> tuple[Source | None, ...]:
        return tuple(row and Source(*row) for row in rows)

    replays = tuple(Replay(sources(rows), stop) for rows, stop in site.replays)
    return site._replace(replays=replays, releases=sources(site.releases))
