"""Whether running a node a second time could show, apart from the tensors that it writes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.immutable_collections import immutable_dict, immutable_list

from memsave_fx.analysis.snapshot import RandomState, Snapshot
from memsave_fx.compat import private
from memsave_fx.ir.trace import Node
from memsave_fx.ops.common import is_dense
from memsave_fx.ops.context import tensors_of

_PURE_PACKAGES = ("torch", "_operator", "builtins", "math")
_OUR_OPS = ("memsave_fx.ops", "memsave_fx.frontend")
_PLAIN: tuple[type, ...] = (
    bool,
    int,
    float,
    complex,
    str,
    slice,
    type(None),
    type(...),
    fx.GraphModule,
)
_PLAIN += (torch.dtype, torch.device, torch.layout, torch.memory_format)


def _is_plain(value: Any) -> bool:
    """Whether the tape can take the tensors out of `value`, and put others in."""
    if isinstance(value, Tensor):
        return is_dense(value) and not value.is_complex() and not value.is_neg()
    if type(value) in (tuple, torch.Size, list, immutable_list):
        return all(map(_is_plain, value))
    if type(value) in (dict, immutable_dict):
        return all(map(_is_plain, value.values()))
    return isinstance(value, _PLAIN)


def _is_torchs_own(node: fx.Node) -> bool:
    if node.op == "call_method":
        return "hook" not in str(node.target) and node.target not in ("backward", "retain_grad")
    if private.is_higher_order(node.target):
        return False
    home = getattr(node.target, "__module__", None) or "torch"
    if home.startswith(("torch.utils", "torch.distributed")):
        return False
    return home.partition(".")[0] in _PURE_PACKAGES or home.startswith(_OUR_OPS)


@contextlib.contextmanager
def watch_effects(node: fx.Node, root: Any, args: Any, kwargs: Any, record: Node) -> Iterator[None]:
    """Sets `record.hazard` if the node, which runs in the block, is not safe to run again."""
    if not _is_plain((args, kwargs)):
        record.hazard = "has an argument that is neither a plain tensor nor a constant"
    elif node.op == "call_function" or node.op == "call_method":
        record.hazard = None if _is_torchs_own(node) else "runs code whose effects are unknown"
    if node.op != "call_module":
        yield
        return
    module = operator.attrgetter(str(node.target))(root)
    state, streams = Snapshot(module), RandomState()
    yield
    if state.has_hooks():
        record.hazard = "has hooks"
    elif not _is_plain(tensors_of(module)):
        record.hazard = "has a weight that is no plain tensor"
    elif state.changes() or streams.has_moved():
        record.hazard = "changes Python state"
