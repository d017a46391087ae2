"""A backward pass that the caller runs, after a loss of their own and perhaps further calls.

No block of ours is round that pass. So a hook on each result notices it, and if the step has to be
followed, each of its nodes enters the tape by itself.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.autograd.graph import Node

from memsave_fx.compat import private
from memsave_fx.errors import BudgetError
from memsave_fx.ir.tensors import replace_tensors
from memsave_fx.ir.units import format_bytes
from memsave_fx.planner.choose import UNSURE
from memsave_fx.planner.simulate import LOSS_TENSORS
from memsave_fx.runtime.evicting import is_followed
from memsave_fx.runtime.follower import Follower
from memsave_fx.trace.loss import loss_input_bytes, roots_of


class _Owner:
    """Only the hooks on one call's results hold it, so it goes with that call's graph."""

    def __init__(self, scope: object) -> None:
        self.scope = scope


@dataclass
class _Call:
    owner: weakref.ref[_Owner]
    reserve: int  # for its loss, until backward has been through that
    is_reached: bool = False


class CallersBackward:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._calls: list[_Call] = []
        self._thread = threading.get_ident()

    def may_be_joined(self) -> bool:
        """Whether another call now is part of this step.

        A loop that never runs backward leaves ever more calls whose graphs are gone.
        """
        alive = sum(call.owner() is not None for call in self._calls)
        is_waiting = self._follower.is_in_forward and self._thread == threading.get_ident()
        return is_waiting and 0 < len(self._calls) <= 2 * alive

    def add_call(self, result: object, scope: object, has_loss: bool) -> None:
        """The graph of `result` keeps `scope` alive."""
        follower, tape = self._follower, self._follower.tape
        for call in self._calls:
            if call.owner() is None:
                self._release(call)
        results: list[Tensor] = []
        replace_tensors(result, lambda tensor: results.append(tensor) or tensor)  # type: ignore[func-returns-value]
        # A view that is changed in place gets a new node, which leads to that of its base.
        found = {t.grad_fn for tensor in results for t in (tensor, private.base_of(tensor))}
        nodes = [node for node in found if node and follower.owns(node)]
        nodes = nodes or _nodes_of(tape.loose_tensors())
        if not nodes and not self._calls:
            follower.close()
        elif has_loss or follower.whole:
            self._wait_at(nodes, scope, 0)
        else:
            self._wait_at(nodes, scope, loss_input_bytes(roots_of(results)))

    def _wait_at(self, nodes: list[Node], scope: object, loss_input: int) -> None:
        """Leaves room for a loss on `loss_input` bytes, until backward reaches one of `nodes`."""
        follower, tape = self._follower, self._follower.tape
        owner = _Owner(scope)
        call = _Call(weakref.ref(owner), LOSS_TENSORS * loss_input)
        self._calls.append(call)
        if (excess := tape.reserve(call.reserve)) and not tape.has_planned_graphs:
            follower.state.warn(UNSURE, UNSURE.format(format_bytes(excess)))
        tape.pause(nodes)
        for node in nodes:
            node.register_prehook(partial(self._reach_result, call, owner))

    def _release(self, call: _Call) -> None:
        self._follower.tape.reserve(-call.reserve)
        call.reserve = 0

    @private.never_compiled
    def _reach_result(self, call: _Call, owner: _Owner, grads: Sequence[Tensor | None]) -> None:
        follower, tape = self._follower, self._follower.tape
        root: Node = private.running_node()
        if tape.is_closed or not follower.end_forward(root):
            follower.note_pass()
            follower.close()
            return
        if tape.record.task != private.backward_pass_id():
            private.after_backward(partial(self._end_pass, owner))
        follower.note_pass()
        call.is_reached = True
        self._release(call)
        tape.note_gradients(grads)
        for node in follower.add_nodes(root):
            if node.next_functions and node is not root:  # a leaf's node outlives the step
                node.register_prehook(self._enter_tape)
        self._enter_tape(grads)

    @private.never_compiled
    def _enter_tape(self, _: object) -> None:
        tape = self._follower.tape
        if not tape.is_closed and not is_followed():
            tape.__enter__()  # autograd puts the modes back after each node

    @private.never_compiled
    def _end_pass(self, owner: _Owner) -> None:
        follower = self._follower
        # Plans take backward to free what a call keeps before it reaches the calls before that.
        reached = [call.is_reached for call in self._calls if call.is_reached or call.owner()]
        try:
            # One of several calls may never get a backward, so none is refused.
            follower.judge(
                is_in_order=reached == sorted(reached),
                may_refuse=lambda: len(self._calls) == 1 and follower.undo.covers_backward(),
            )
        except BudgetError as error:
            follower.close()
            raise follower.limits.reworded(error) from None
        if not private.keeps_graph():
            follower.close()
        if gradients := follower.tape.loose_tensors():  # which will be differentiated in turn
            self._wait_at(_nodes_of(gradients), owner.scope, max(g.nbytes for g in gradients))


def _nodes_of(tensors: list[Tensor]) -> list[Node]:
    return [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
