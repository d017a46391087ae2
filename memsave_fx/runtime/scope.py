"""One budget for a step of several graphs, which graph breaks or several calls have made.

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
from memsave_fx.errors import BudgetError
from memsave_fx.ir.budget import RETAINED, Budget
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.plan import Plan
from memsave_fx.ir.tensors import storage_id, tensors_in
from memsave_fx.ir.trace import FOREVER
from memsave_fx.ir.units import format_bytes
from memsave_fx.planner.share import Step, Visit

UNSEEN = (
    "memsave cannot see all that this model keeps for backward: some of it runs outside the graphs "
    "that Dynamo captured. The budget covers those graphs and the tensors that pass between them. "
    "memsave_fx.explain() lists what is kept outside, and memsave_fx.step() covers all of it."
)
MANY_CALLS = (
    "memsave may go over the budget in this step, as the model is called again before backward. "
    "From the next step on, the calls share the budget. memsave_fx.step() holds it from the first."
)
TOO_LITTLE = "memsave may go over the budget. It can be sure only of {} for this step. {}"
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
        self.trees = LRU[_Tree](64)
        self.has_many_calls = False  # whether a step has been seen to call the model twice
        self._waiting: Callable[[], _Waiting | None] = lambda: None
        self._warned: set[str] = set()

    def warn(self, message: str, kind: str | None = None) -> None:
        """Once for each `kind`, which by default is the message itself."""
        if (kind := kind or message) not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=2)

    def waiting(self) -> _Waiting | None:
        """An earlier call whose graph is still there, and whose backward has not begun."""
        found = self._waiting()
        is_open = found and not found.is_over and (not found.scope or found.scope.is_open)
        return found if is_open else None

    def wait_for(self, output: Any, scope: Scope | None) -> None:
        """`output` is that of the first graph of a step."""
        self._waiting = weakref.ref(waiting := _Waiting(scope))
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(waiting.end)


@dataclass
class _Waiting:
    """Only the autograd graph holds it."""

    scope: Scope | None
    is_over: bool = False

    @private.never_compiled
    def end(self, _: Any) -> None:
        self.is_over = True


@dataclass
class _Output:
    storage: weakref.ref[Any] | None = None
    held_until: int = FOREVER  # the last phase, as in `planner.share`, in which it was alive
    last_reader: int = 0
    is_kept: bool = False  # whether a graph that keeps all its inputs has read it


class Scope:
    """One step. Its owner opens it, runs the graphs through it, and says when forward is over."""

    def __init__(self, shared: SharedBudget, reserves: Callable[[], tuple[int, int]]) -> None:
        """`reserves` gives FSDP's fields of `Step`."""
        self._shared, self._reserves, self._arguments = shared, reserves, set[int | None]()
        self._visits: list[tuple[Any, list[_Output]]] = []
        self._outputs: dict[int | None, _Output] = {}  # those alive, by storage
        self._phase = self._sequence_number = 0
        self._is_forward, self._is_noted, self._has_unseen_tail = True, False, False
        self._tree, self._fork, self._is_unseen = _Tree(), _Fork(), False
        self._weights: list[dict[int, int]] = []  # of each visit, the bytes by id
        self._call_ends: set[int] = set()

    def add_call(self, arguments: Collection[int | None]) -> None:
        """`arguments` are the storages that come in."""
        self._arguments.update(arguments)
        if self._visits:
            self._call_ends.add(len(self._visits) - 1)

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
        self._weights.append(weights := {})
        for tensor in tensors_in(inputs):
            if tensor.grad_fn is None:
                weights[id(tensor)] = tensor.requires_grad * tensor.numel() * tensor.element_size()
                continue
            if output := self._outputs.get(storage_id(tensor)):
                output.last_reader = self._phase
                output.is_kept |= keeps_inputs
            elif storage_id(tensor) not in self._arguments:
                self._is_unseen = True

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
            self._is_unseen = True
        if self._is_unseen:
            self._shared.warn(UNSEEN)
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
        visits, later = list[Visit](), set[int]()
        for index, (graph, own) in reversed(list(enumerate(self._visits))):
            choices, readers = [p.footprint for p in graph.plans], [o.last_reader for o in own]
            repeated = sum(size for key, size in self._weights[index].items() if key in later)
            ends = repeated, index in self._call_ends
            visits.insert(0, Visit(choices, graph.plans[0].eager, held[index], readers, *ends))
            later.update(self._weights[index])
        step = Step(visits, *self._reserves())
        limit, forks = self._limit(step), [self._tree.root]
        for graph, _ in self._visits[1:]:
            forks.append(forks[-1].next.setdefault(graph, _Fork()))
        self._tree.paths[forks[-1]], self._tree.is_settled = _Path(forks, step, limit), False
        return self._tree.paths[forks[-1]]

    def _limit(self, step: Step) -> int:
        budget = self._shared.budget
        try:
            limit, why = step.limit(budget), "That allows for a loss outside the model."
        except BudgetError as error:
            if not self._call_ends:
                raise
            # An earlier call may never get a backward, so nothing is refused on its account.
            limit, why = step.limit(Budget()), str(error)
        if limit > (budget.in_bytes(step.eager_peak) or limit):
            self._shared.warn(TOO_LITTLE.format(format_bytes(limit), why), TOO_LITTLE)
        return limit
