"""The paths that the steps of one model have taken, and the plans chosen for their graphs.

Paths that begin alike share their first forks, since a graph's plan is chosen before anyone knows
how the step will go on. They make a tree, which gets plans for all of its paths or for none.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from memsave_fx.ir.budget import SLACK
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.plan import NO_FOOTPRINT, Footprint, Plan
from memsave_fx.planner import share
from memsave_fx.planner.share import Between
from memsave_fx.runtime.record import Visit
from memsave_fx.runtime.runner import Plans

_MOST_PATHS = 16  # in one tree. With more, every step is followed.
_HEADROOM = 1 / 4  # of the limit. It is left free at each graph break, for a path that is new.
_SCALARS = SLACK // 8  # bytes. A plan's replays may keep a few that a followed step lets go of.
_TOLERANCE = 1.05  # for "min", how far plans may lie above the peak of a step that is followed


@dataclass(eq=False)
class Fork:
    """One stage, as it is reached by one sequence of stages."""

    graph: Plans | None = None
    forward: Between = field(default_factory=Between)
    choice: int = 0
    peak: int = 0  # the highest of the paths through it
    next: dict[Hashable, Fork] = field(default_factory=dict)
    path: Path | None = None  # that ends here

    @property
    def plan(self) -> Plan:
        assert self.graph
        return self.graph.choices()[self.choice]

    def footprints(self) -> list[Footprint]:
        if not (self.graph and (followed := self.graph.plans[0].footprint)):
            return [NO_FOOTPRINT]
        return [
            plan.footprint.relative_to(followed) for plan in self.graph.choices() if plan.footprint
        ]


@dataclass(eq=False)
class Path:
    backward: list[Between]  # for each stage
    limit: int | None  # None for as little as possible
    followed_peak: int
    is_retained: bool  # whether backward retains the graph
    may_go_on: bool  # whether its last graph may be followed by others in another step
    kernels: int
    forks: list[Fork] = field(default_factory=list)
    is_first_record: bool = True
    peak: int = 0  # under the chosen plans
    measured_peak: int | None = None

    def stages(self) -> list[share.Stage]:
        stages = [
            share.Stage(fork.footprints(), fork.forward, backward)
            for fork, backward in zip(self.forks, self.backward, strict=True)
        ]
        stages[-1] = stages[-1]._replace(may_branch=self.may_go_on and len(stages) > 1)
        return stages

    @property
    def retained_peak(self) -> int:
        """A bound for when backward frees nothing that was kept."""
        return self.peak + sum(fork.footprints()[fork.choice].kept_inside for fork in self.forks)

    def choose(self, chosen: dict[Fork, int]) -> bool:
        """Adds its forks to `chosen`, if it has plans that fit beside those chosen already."""
        stages = self.stages()
        if not all(stage.choices for stage in stages):
            return False
        if self.limit is None:
            limit = share.least_peak(stages)
            headrooms = [0] if limit <= _TOLERANCE * self.followed_peak else []
        else:
            # A graph that is retained adds what all the stages keep, which is at most as much.
            limit = self.limit // 2 if self.is_retained else self.limit
            largest = max(min(choice.backward for choice in stage.choices) for stage in stages)
            most = max(largest, int(_HEADROOM * limit))
            headrooms = [most * quarters // 4 for quarters in range(4, -1, -1)]
        fixed = {index: chosen[fork] for index, fork in enumerate(self.forks) if fork in chosen}
        for headroom in headrooms:
            if choices := share.quickest(stages, limit, headroom, fixed):
                chosen.update(zip(self.forks, choices, strict=True))
                self.peak = share.peak_of(stages, choices)
                return True
        return False


class _Tree:
    def __init__(self) -> None:
        self.root = Fork()
        self.paths: list[Path] = []
        self.is_planned: bool | None = False  # None until the plans have been chosen anew

    def settle(self) -> None:
        paths = self.paths
        forks = [fork for path in paths for fork in path.forks]
        lean = {fork: 0 for fork in forks if sum(fork in path.forks for path in paths) > 1}
        self.is_planned = False
        attempts = [(paths, {}), (paths[::-1], {}), (paths, lean)] if lean else [(paths, {})]
        for order, chosen in attempts:
            if all(path.choose(chosen) for path in order):
                self.is_planned = True
                for fork, choice in chosen.items():
                    fork.choice = choice
                    fork.peak = max(path.peak for path in paths if fork in path.forks)
                return


class Paths:
    def __init__(self) -> None:
        self._trees = LRU[_Tree](64)

    def first(self, kind: Hashable, visit: Visit) -> Fork | None:
        """Where a step of this `kind` begins, if it has plans. It may take a while to make them."""
        tree = self._trees.get((kind, visit.key), _Tree)
        if tree.is_planned is None:
            tree.settle()
        return within(tree.root, visit) if tree.is_planned else None

    def add(self, kind: Hashable, visits: Sequence[Visit], new: Path) -> None:
        """Takes the record of a step. Where its path is known, the larger of each size counts."""
        tree = self._trees.get((kind, visits[0].key), _Tree)
        if len(tree.paths) > _MOST_PATHS:
            return
        forks = [tree.root]
        for visit in visits[1:]:
            forks.append(forks[-1].next.setdefault(visit.key, Fork()))
        before = _inputs_of_choice(tree)
        old = forks[-1].path
        # The first record has wide margins for workspace, so it is dropped if it rules plans out.
        is_dropped = old and old.is_first_record and tree.is_planned is False
        for fork, visit in zip(forks, visits, strict=True):
            fork.graph = visit.graph
            is_alone = is_dropped and len(tree.paths) == 1
            fork.forward = visit.forward if is_alone else fork.forward.merged(visit.forward)
        if old:
            tree.paths.remove(old)
            new.is_first_record = False
        if old and not is_dropped:
            new.backward = list(map(Between.merged, old.backward, new.backward))
            new.is_retained |= old.is_retained
            new.followed_peak = max(old.followed_peak, new.followed_peak)
        new.forks = forks
        forks[-1].path = new
        tree.paths.append(new)
        if len(tree.paths) > _MOST_PATHS:
            tree.is_planned = False
        elif tree.is_planned or before != _inputs_of_choice(tree):
            tree.is_planned = None


def within(fork: Fork | None, visit: Visit, allowed: int = 0) -> Fork | None:
    """`fork`, unless `visit` has held more than its record and the `allowed` bytes."""
    excess = map(int.__sub__, visit.forward, fork.forward) if fork else ()
    return fork if all(size <= _SCALARS + allowed for size in excess) else None


def _inputs_of_choice(tree: _Tree) -> set[Hashable]:
    return {
        (path.limit, path.is_retained, *path.backward, *((f, f.forward) for f in path.forks))
        for path in tree.paths
    }
