"""One budget for a step that graph breaks have cut into several graphs.

Later graphs are unknown until the earlier ones have run. So a step that takes a new path runs each
with a lean plan, and its scope notes what passes between them. The next step shares the budget.
"""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ir.budget import RETAINED, Budget
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.trace import FOREVER
from memsave_fx.ir.units import format_bytes
from memsave_fx.ops.tensors import storage_id, tensors_in
from memsave_fx.planner.share import Step, Visit
from memsave_fx.runtime.recent import Recent

UNSEEN = (
    "memsave cannot see all that this model keeps for backward: some of it runs outside the graphs "
    "that Dynamo captured. The budget covers those graphs and the tensors that pass between them. "
    "memsave_fx.explain() lists what is kept outside."
)
_MOST_PATHS = 16  # from one first graph. Any further path keeps its lean plans.


@dataclass(eq=False)
class _Fork:
    """One graph, as it is reached by one sequence of graphs."""

    choice: int = 0  # of its plans
    next: dict[Any, _Fork] = field(default_factory=dict)


@dataclass(eq=False)
class _Path:
    forks: list[_Fork]
    step: Step
    limit: int


@dataclass(eq=False)
class _Tree:
    """The paths that steps have taken from one first graph."""

    root: _Fork = field(default_factory=_Fork)
    paths: dict[_Fork, _Path] = field(default_factory=dict)  # by their last fork
    is_settled: bool = True

    def settle(self, is_retained: bool) -> None:
        """Chooses plans under which every path fits, though they share their first graphs."""
        paths, self.is_settled = list(self.paths.values()), True
        forks = [fork for path in paths for fork in path.forks]
        lean = {fork: 0 for fork in forks if sum(fork in path.forks for path in paths) > 1}
        for order, chosen in ((paths, {}), (paths[::-1], {}), (paths, lean)):
            if all([_choose(path, chosen, is_retained) for path in order]):  # noqa: C419
                break
        for fork in forks:
            fork.choice = chosen.get(fork, 0)


def _choose(path: _Path, chosen: dict[_Fork, int], is_retained: bool) -> bool:
    fixed = {index: chosen[fork] for index, fork in enumerate(path.forks) if fork in chosen}
    limit, choices = path.limit, path.step.quickest(path.limit, fixed)
    tighter = choices if is_retained else None
    while tighter and (excess := path.step.retained_peak(tighter) - path.limit) > 0:
        limit -= max(excess // 2, path.limit // 100 + 1)
        tighter = path.step.quickest(limit, fixed)
    chosen.update(zip(path.forks, tighter or choices or (), strict=False))
    return choices is not None


class SharedBudget:
    """What the steps of one compiled model have shown, and the plans chosen for them."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.limit = budget, 0  # of the latest step, in bytes
        self.trees = Recent[_Tree](64)
        self._has_warned = False

    def warn_of_unseen(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(UNSEEN, stacklevel=2)


@dataclass
class _Output:
    storage: weakref.ref[Any] | None = None
    held_until: int = FOREVER  # the last phase, as in `planner.share`, in which it was alive
    last_reader: int = 0
    is_kept: bool = False  # whether a graph that keeps all its inputs has read it


class Scope:
    """One step. Its owner opens it, runs the graphs through it, and says when forward is over."""

    def __init__(
        self,
        shared: SharedBudget,
        arguments: Collection[int | None],
        reserves: Callable[[], tuple[int, int]],
    ) -> None:
        """`arguments` are the storages that came in. `reserves` gives FSDP's fields of `Step`."""
        self._shared, self._arguments, self._reserves = shared, arguments, reserves
        self._visits: list[tuple[Any, list[_Output]]] = []
        self._outputs: dict[int | None, _Output] = {}  # those alive, by storage
        self._phase = self._sequence_number = 0
        self._is_forward, self._is_noted, self._has_unseen_tail = True, False, False
        self._tree, self._fork = _Tree(), _Fork()

    @property
    def is_open(self) -> bool:
        return self._is_forward

    def run(self, graph: Any, inputs: Sequence[Any], run: Callable[[Plan], Any]) -> Any:
        """`graph` has `plans`, the lean one first, and is the same object whenever they are."""
        if self._visits:
            self._fork = self._fork.next.get(graph) or _Fork()
        else:
            self._tree = self._shared.trees.get(graph, _Tree)
            if not self._tree.is_settled:
                self._tree.settle(self._shared.budget.is_retained)
            self._fork = self._tree.root
        plan, self._phase = graph.plans[self._fork.choice], len(self._visits)
        self._visits.append((graph, outputs := list[_Output]()))
        self._note_inputs(inputs, plan.footprint.keeps_inputs)
        result = run(plan)
        outputs += map(self._watch, tensors_in(result))
        self._sequence_number = private.next_sequence_number()
        return result

    def end_forward(self) -> None:
        is_later = private.next_sequence_number() > self._sequence_number
        self._has_unseen_tail = self._is_forward and is_later

    def _note_inputs(self, inputs: Sequence[Any], keeps_inputs: bool) -> None:
        for tensor in tensors_in(inputs):
            if tensor.grad_fn is None:
                continue
            if output := self._outputs.get(storage_id(tensor)):
                output.last_reader = self._phase
                output.is_kept |= keeps_inputs
            elif storage_id(tensor) not in self._arguments:
                self._shared.warn_of_unseen()

    def _watch(self, tensor: Tensor) -> _Output:
        key, index = storage_id(tensor), self._phase
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(private.never_compiled(lambda _: self._note(index)))
        if key is None or key in self._outputs:
            return _Output(held_until=0)
        output = self._outputs[key] = _Output()

        def on_free(_: object) -> None:
            if self._phase < 2 * len(self._visits) - 1 - index:
                output.held_until = self._phase
            del self._outputs[key]

        output.storage = weakref.ref(tensor.untyped_storage(), on_free)
        return output

    def _note(self, index: int) -> None:
        """Called as the backward of a visit begins. It refuses a budget, but chooses nothing."""
        end = 2 * len(self._visits) - 1
        if self._is_noted or end - index <= self._phase:
            return
        old = self._tree.paths.get(self._fork)
        if old is None and len(self._tree.paths) >= _MOST_PATHS:
            self._is_forward, self._is_noted = False, True
            return
        if old is None:
            gc.collect()  # compiling leaves cycles that hold the tensors of this step
        elif self._has_unseen_tail:  # in the first step, compiling makes nodes too
            self._shared.warn_of_unseen()
        self._is_forward, self._phase = False, end - index
        # Whether the caller holds what a tiled region keeps shows only once that has let go.
        earlier = (output for _, outputs in self._visits[:index] for output in outputs)
        if any(output.is_kept and output.held_until == FOREVER for output in earlier):
            return
        self._is_noted = True
        path = self._update(old, end)
        self._shared.limit = path.limit
        if (
            private.keeps_graph()
            and (budget := self._shared.budget).is_limit
            and not budget.is_retained
        ):
            if (excess := path.step.retained_peak([f.choice for f in path.forks]) - path.limit) > 0:
                warnings.warn(RETAINED.format(format_bytes(excess)), stacklevel=2)
            self._shared.budget, self._tree.is_settled = replace(budget, is_retained=True), False

    def _update(self, old: _Path | None, end: int) -> _Path:
        # What is still alive may be the caller's, so it is taken to stay to the end.
        held = [[min(o.held_until, end) for o in outputs] for _, outputs in self._visits]
        held[-1] = [end] * len(held[-1])  # as for a single graph
        if old:
            known = [visit.held_until for visit in old.step.visits]
            held = [list(map(max, *pair)) for pair in zip(held, known, strict=True)]
            if held == known:
                return old
        visits = [
            Visit(
                [p.footprint for p in g.plans],
                g.plans[0].eager,
                until,
                [o.last_reader for o in own],
            )
            for (g, own), until in zip(self._visits, held, strict=True)
        ]
        step = Step(visits, *self._reserves())
        limit, forks = step.limit(self._shared.budget), [self._tree.root]
        for graph, _ in self._visits[1:]:
            forks.append(forks[-1].next.setdefault(graph, _Fork()))
        self._tree.paths[forks[-1]], self._tree.is_settled = _Path(forks, step, limit), False
        return self._tree.paths[forks[-1]]
