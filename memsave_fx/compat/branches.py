"""Taking eager's side of a branch on an attention mask, without breaking the graph.

Transformers looks at the mask and the positions to see whether attention needs a mask at all. If
not, eager passes `is_causal=True`, and nothing of length by length exists. A graph break there
would part the model's head from its loss. So the condition is worked out from the real inputs, and
a guard works it out again at each call. If the answer changes, Dynamo traces the other side.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx.compat import private

with contextlib.suppress(ImportError):  # which `features.check` reports
    from torch._dynamo import guards, variables
    from torch._subclasses.fake_tensor import unset_fake_temporarily

_MODULES = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")
_ASK_IF_TRACED = ("is_tracing", "is_torchdynamo_compiling")
_TESTS = ("IF_TRUE", "IF_FALSE", "IF_TRUE_OR_POP", "IF_FALSE_OR_POP", "UNARY_NOT")


class _NotFromInputs(Exception):
    """The condition depends on more than sizes and on inputs that need no gradient."""


def _builds_masks(tx: Any) -> bool:
    return tx.f_globals.get("__name__") in _MODULES


def call(inline: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Wraps the tracing of a call, to tell the code for masks that it is not traced."""
    if _builds_masks(tx) and function.fn.__name__ in _ASK_IF_TRACED:
        return variables.ConstantVariable.create(False)
    return inline(function, tx, args, kwargs)


def step(run: Callable[[Any], bool], tx: Any) -> bool:
    """Wraps the tracing of one instruction."""
    is_test = (
        _builds_masks(tx)
        and tx.instruction_pointer is not None
        and tx.instructions[tx.instruction_pointer].opname.endswith(_TESTS)
    )
    if is_test and isinstance(tx.stack[-1], variables.TensorVariable):
        try:
            answer = _guarded_answer(tx, tx.stack[-1].as_proxy().node)
        except _NotFromInputs:
            return run(tx)  # which breaks the graph
        tx.stack[-1] = variables.ConstantVariable.create(answer)
    return run(tx)


def _guarded_answer(tx: Any, node: fx.Node) -> bool:
    condition = _Condition(node, tx.output.shape_env)
    with unset_fake_temporarily(), _OnlyPureKernels():
        answer = condition(*condition.examples)
    arguments = ", ".join(source.name for source in condition.sources)
    code = [f"___condition({arguments}) is {answer}"]
    names = {**guards._get_closure_vars(), "___condition": condition.unseen}

    def build_guard(builder: Any, _: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(code, code, names)

    if condition.sources:
        guards.install_guard(condition.sources[0].make_guard(build_guard))
    condition.examples.clear()
    return answer


class _Condition:
    """The nodes that lead to one truth value, as a function of the frame's tensors and sizes."""

    def __init__(self, node: fx.Node, shapes: Any) -> None:
        self.sources: list[Any] = []  # where Dynamo finds each argument
        self.examples: list[Any] = []
        self._shapes, self._graph = shapes, fx.Graph()
        self._copies: dict[Any, fx.Node] = {}
        self._graph.output(self._copy(node))
        self._function = fx.GraphModule({}, self._graph).forward
        self._copies.clear()
        self._shapes = None

    def __call__(self, *arguments: Any) -> bool:
        return bool(self._function(*arguments))

    def unseen(self, *arguments: Any) -> bool:
        """For the guard, whose kernels are no part of the step."""
        with private.no_dispatch_modes():
            return self(*arguments)

    def _copy(self, node: fx.Node) -> Any:
        example = node.meta.get("example_value")
        if isinstance(example, torch.SymInt):
            return self._size(example.node.expr)
        if node not in self._copies:
            if isinstance(example, Tensor) and (example.requires_grad or private.version(example)):
                raise _NotFromInputs
            if node.op in ("call_function", "call_method"):
                args, kwargs = fx.map_arg((node.args, node.kwargs), self._copy)
                self._copies[node] = self._graph.create_node(node.op, node.target, args, kwargs)
            elif (given := node.meta.get("grapharg")) and type(given.example) is Tensor:
                self._copies[node] = self._argument(given.source, given.example)
            else:
                raise _NotFromInputs
        return self._copies[node]

    def _size(self, formula: Any) -> fx.Node:
        symbols = list(formula.free_symbols)
        for symbol in symbols:
            if not (sources := self._shapes.var_to_sources.get(symbol)):
                raise _NotFromInputs
            if symbol not in self._copies:
                self._copies[symbol] = self._argument(
                    sources[0], self._shapes.backed_var_to_val[symbol]
                )

        def size(*values: int) -> int:
            return int(formula.xreplace(dict(zip(symbols, values, strict=True))))

        return self._graph.call_function(size, tuple(self._copies[symbol] for symbol in symbols))

    def _argument(self, source: Any, example: Any) -> fx.Node:
        self.sources.append(source)
        self.examples.append(example if isinstance(example, Tensor) else int(example))
        return self._graph.placeholder(f"argument_{len(self.sources)}")


class _OnlyPureKernels(private.TorchDispatchMode):
    """The guard runs these kernels once more than eager does, which must not show."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not private.is_aten(func) or torch.Tag.nondeterministic_seeded in func.tags:
            raise _NotFromInputs
        return func(*args, **kwargs or {})
