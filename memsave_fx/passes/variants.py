"""The forms of one graph among which a plan chooses: untiled, and tiled ever more tightly."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from memsave_fx.analysis.observe import observe
from memsave_fx.emit.regions import outline
from memsave_fx.emit.sites import as_part
from memsave_fx.ir.graph import BoundGraph
from memsave_fx.ir.trace import Step
from memsave_fx.options import Options
from memsave_fx.passes.fuse import find_groups
from memsave_fx.passes.survey import survey
from memsave_fx.passes.tile import SMALLEST, Region, find_regions
from memsave_fx.planner.problem import Part


@dataclass(frozen=True, eq=False)
class Variant:
    module: BoundGraph
    part: Part
    regions: Sequence[Region] = ()


Variants = Callable[[int], Variant]
"""By level. A level that changes nothing gives the very variant of the level before."""


def variants_of(
    plain: Variant, captured: BoundGraph, inputs: Sequence[Any], eager: Step, options: Options
) -> Variants:
    """Each is made when it is first asked for, so the result holds on to `inputs`."""
    made = (storage for storage in eager.storages if storage.key and not storage.is_external)
    tiles = "tile" in options.enabled and any(math.prod(s.shape) > SMALLEST for s in made)
    fuses = options.compiler == "inductor"
    if not tiles and not fuses:
        return lambda level: plain
    surveyed = survey(captured, inputs, eager, options)

    @cache
    def at_level(level: int) -> Variant:
        looser = at_level(level - 1) if level else plain
        regions = find_regions(surveyed, tightness=level - 1) if tiles and level else []
        regions += find_groups(surveyed, regions) if fuses else []
        if regions == [*looser.regions]:
            return looser
        module = outline(plain.module, captured, regions, options)
        step = observe(module, inputs)
        if step.stopped:
            warnings.warn(f"memsave cannot tile or fuse a graph. {step.stopped}", stacklevel=1)
            return looser
        return Variant(module, replace(as_part(module, step, options), keeps_inputs=True), regions)

    return at_level
