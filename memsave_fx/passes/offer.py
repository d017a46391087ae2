"""Running the passes. Each offers candidates, and none decides."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import torch

from memsave_fx.compat import private
from memsave_fx.fusion.inductor import check_toolchain
from memsave_fx.fusion.search import offer_groups
from memsave_fx.ir.device import Device
from memsave_fx.ir.plan import Candidates, Form
from memsave_fx.options import Options
from memsave_fx.passes.respell import (
    attention,
    checkpoints,
    layout,
    multihead,
    norms,
    picks,
    recurrent,
    statistics,
    tied,
    unbind,
    unread,
)
from memsave_fx.passes.swap import offer_swaps
from memsave_fx.tiling.remake import offer_masks, offer_remakes
from memsave_fx.tiling.search import Tiler
from memsave_fx.tiling.sink import offer_sinks
from memsave_fx.tiling.survey import Survey
from memsave_fx.trace.observe import Traced


def offer(
    trace_of: Callable[[Form], Traced], options: Options, device: Device, is_last: bool = True
) -> Iterator[Candidates]:
    """For each spelling of the graph, the fastest first. The last is without Inductor."""
    opening: Form = ()
    while torch.is_grad_enabled() and (more := checkpoints.offer(trace_of(opening), options)):
        opening += more  # which may lay bare the checkpoints that were nested in these
    closed = _spellings(trace_of, options, device, is_last, ())
    if not opening or trace_of(opening).trace.stopped:
        return closed
    opened = list(_spellings(trace_of, options, device, is_last, opening))
    return (replace(each, opened=opened[0 if each.is_fused else -1]) for each in closed)


def _spellings(
    trace_of: Callable[[Form], Traced], options: Options, device: Device, is_last: bool, start: Form
) -> Iterator[Candidates]:
    start += multihead.offer(trace_of(start), options)  # which the other respellings build on
    eager = trace_of(start)
    obstacle = _hooks_in_the_way()
    notes: tuple[str, ...] = ()
    always = attention.offer(eager, options) + unbind.offer(eager, options)
    always += unread.offer(eager, options) + tied.offer(eager, options)

    def candidates(respellings: Form, is_fused: bool) -> Candidates:
        traced = trace_of(respellings)
        survey = cache(lambda: Survey(traced, options))

        @cache
        def tiler_after(edits: Form) -> Tiler | None:
            edited = trace_of(respellings + edits)
            if edits and edited.trace.stopped:
                return None
            surveyed = Survey(edited, options) if edits else survey()
            return Tiler(surveyed, device, options.budget is not None, is_last)

        @cache
        def moves() -> Form:
            """Moving or repeating nodes changes the order of sums, so it is only for tiles."""
            found: Form = ()
            for offer_edits in (offer_masks, offer_sinks, offer_remakes):
                before = tiler_after(found)
                more = offer_edits(before.survey) if before else ()
                if more and (tiler := tiler_after(found + more)):
                    found += more if _inside(more, tiler.offer(0)) else ()
            return found

        @cache
        def with_norms(earlier: Form, offer_edits: Callable[[Traced, Options], Form]) -> Form:
            """Only tight levels pay for the traces that show which norms can be tiled."""
            found = earlier + offer_edits(trace_of(respellings + moves() + earlier), options)
            return found if tiler_after(moves() + found) else earlier

        @cache
        def regions(level: int) -> Form:
            if not level or "tile" not in options.enabled:
                return offer_groups(survey(), ()) if is_fused else ()
            deferred = with_norms((), statistics.offer) if level > 1 else ()
            deferred = with_norms(deferred, norms.offer) if level > 2 else deferred
            tiler = tiler_after(moves() + deferred)
            assert tiler
            found = tiler.offer(level - 1)
            found += offer_groups(tiler.survey, found) if is_fused else ()
            pieces = (
                recurrent.offer(traced, options, 4 ** min(level - 1, 3), found) if level > 1 else ()
            )
            pieces += picks.offer(tiler.survey.traced, options, found)
            return moves() + _inside(deferred, found) + pieces + found

        swaps, refusals = offer_swaps(traced, options, device)
        return Candidates(respellings, swaps, regions, refusals, is_fused, obstacle, notes)

    if options.compiler == "inductor" and (reason := eager.trace.stopped or obstacle):
        notes = (f"A graph runs without Inductor. {reason}",)
    elif options.compiler == "inductor":
        if any(v.device.type == "cpu" and v.shape for op in eager.ops for v in op.inputs):
            check_toolchain()
        # A change of layout takes copies, which may lift the peak.
        turned = layout.offer(eager, options, lambda form: trace_of(start + form))
        for edits in dict.fromkeys((turned, ())):
            respellings = start + edits + statistics.offer(eager, options) + always
            yield candidates(respellings, is_fused=True)
    yield candidates(start + always, is_fused=False)


def _inside(edits: Form, regions: Form) -> Form:
    """Those that touch a node of one of `regions`."""
    names = {name for region in regions for name in region.nodes}
    return tuple(edit for edit in edits if not names.isdisjoint(edit.nodes))


def _hooks_in_the_way() -> str | None:
    if private.why_hooks_are_forbidden() is not None:
        return "Saved-tensor hooks, which replays need, are disabled."
    if private.saved_tensor_hooks() is None:
        return None
    return "A checkpoint or saved-tensor hooks round the model decide what it keeps."
