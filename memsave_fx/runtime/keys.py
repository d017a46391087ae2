"""The one key of a call: all that a plan depends on."""

from __future__ import annotations

import platform
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from memsave_fx.compat import modes, private
from memsave_fx.devices import kernels
from memsave_fx.ir.graph import NUMBER, Graph
from memsave_fx.ir.source import origin
from memsave_fx.ir.tensors import exact_kind_of, is_dense, is_foreign, storage_id, tensors_in
from memsave_fx.trace.effects import is_known_code
from memsave_fx.trace.fake import is_activation


def situation() -> Hashable:
    """What a call depends on besides its arguments."""
    is_hooked = private.saved_tensor_hooks() is not None
    return modes.settings(), private.default_device(), torch.get_num_threads(), is_hooked


def kind_of(value: Any) -> Any:
    """All about an input but its sizes."""
    if not isinstance(value, Tensor):
        return type(value)
    kind = value.dtype, value.device, value.requires_grad, is_activation(value)
    if not is_dense(value):
        return kind
    if value.dtype == torch.float64 and value.is_cpu and not value.dim():
        # One of Dynamo's floats, such as dropout's `p`.
        number = None if private.is_fake(value) else value.item()
        return kind, number == 0, number == 1
    if value.is_contiguous():
        return kind, is_foreign(value), value.dim()
    return kind, is_foreign(value), tuple(sorted(range(value.dim()), key=value.stride))


def sizes_of(inputs: Sequence[Any]) -> tuple[int, ...]:
    sizes: list[int] = []
    for value in inputs:
        if isinstance(value, Tensor) and not value.is_nested:
            sizes += value.shape
        elif type(value) is int:
            sizes.append(value)
    return tuple(sizes)


def structure(body: fx.Graph) -> list[tuple[Any, ...]]:
    """The nodes of a graph, without the values of the numbers that only scale a tensor."""
    rows = []
    for node in body.nodes:
        args: Any = node.args
        if NUMBER not in node.meta and getattr(node.target, "__name__", "") in _ARITHMETIC:
            args = [type(item).__name__ if type(item) in (int, float) else item for item in args]
        rows.append(
            (node.name, node.op, node.target, repr((args, node.kwargs)), origin(node).module)
        )
    return rows


_ARITHMETIC = {f"{way}{name}" for name in ("add", "sub", "mul", "truediv") for way in ("", "i")}


class _Unknown(Exception):
    """The graph has something that another process might define otherwise."""


def stored_key(graph: Graph, inputs: Sequence[Any], *settings: Any) -> str | None:
    """The key as text that means the same in every process; None if there is no such text."""
    storages: dict[int | None, int] = {}

    def value(item: Any) -> Any:
        if isinstance(item, fx.GraphModule):
            return nodes(Graph(item, item.graph))
        if not isinstance(item, Tensor) or not is_dense(item):
            raise _Unknown
        alias = storages.setdefault(storage_id(item), len(storages))
        return kind_of(item), exact_kind_of(item), item.untyped_storage().nbytes(), alias

    def nodes(graph: Graph) -> list[Any]:
        rows = []
        for node, (name, op, target, *rest) in zip(
            graph.body.nodes, structure(graph.body), strict=True
        ):
            is_custom = getattr(target, "__module__", "").startswith(private.OPERATORS_HOME)
            is_custom &= not private.is_aten(getattr(target, "default", target))
            if (
                op == "call_module"
                or is_custom
                or (op.startswith("call") and not is_known_code(node))
            ):
                raise _Unknown
            if op == "call_function":
                target = [
                    getattr(target, n, "") for n in ("__module__", "__qualname__", "__name__")
                ]
            fetched = value(graph.fetch(target)) if op == "get_attr" else node.meta.get(NUMBER)
            rows.append((name, op, target, fetched, *rest))
        return rows

    try:
        pairs = zip(graph.body.find_nodes(op="placeholder"), inputs, strict=True)
        given = [
            value(item) if type(item) is not int else node.meta.get(NUMBER) or item
            for node, item in pairs
        ]
        has_triton = any(map(kernels.are_for, tensors_in(inputs)))
        machine = platform.machine(), torch.backends.cpu.get_cpu_capability(), has_triton
        return repr((nodes(graph), given, machine, settings))
    except _Unknown:
        return None
