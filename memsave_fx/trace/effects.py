"""Whether a node can be run a second time unseen, and how."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from memsave_fx import ops
from memsave_fx.compat import private
from memsave_fx.devices.context import tensors_of
from memsave_fx.ir.calls import Call, canonical
from memsave_fx.ir.source import origin
from memsave_fx.ir.tensors import is_plain, tensors_in
from memsave_fx.ir.trace import Node
from memsave_fx.ops.shortcuts import SHORTCUTS
from memsave_fx.options import Options
from memsave_fx.trace.dry_run import without_effects
from memsave_fx.trace.snapshot import RandomState, Snapshot, unwatched_name

_PURE_PACKAGES = ("torch", "_operator", "builtins", "math")
_OUR_OPS = tuple(f"memsave_fx.{n}" for n in ("ops", "capture", "passes.respell", "tiling.sink"))
_NUMBERS = (bool, int, float, complex, slice, type(None), torch.dtype, torch.device)
_CONSTANTS = (*_NUMBERS, str, type(...), fx.GraphModule, torch.layout, torch.memory_format)
_TENSOR_NAMES = ("input", "weight", "bias", "running_mean", "running_var")


def has_plain_arguments(*values: Any) -> bool:
    """Whether the tape can take the tensors out of `values`, and put others in."""
    for value in values:
        if isinstance(value, Tensor):
            is_fit = is_plain(value)
        elif type(value) in (tuple, torch.Size, list, immutable_list):
            is_fit = has_plain_arguments(*value)
        elif type(value) in (dict, immutable_dict):
            is_fit = has_plain_arguments(*value.values())
        else:
            is_fit = isinstance(value, _CONSTANTS)
        if not is_fit:
            return False
    return True


def is_known_code(node: fx.Node) -> bool:
    """Whether a function or a method is torch's own or ours, and so runs nothing but kernels."""
    if node.op == "call_method":
        return "hook" not in str(node.target) and node.target not in ("backward", "retain_grad")
    home = getattr(node.target, "__module__", None) or "torch"
    has_effects = home.startswith(("torch.utils", "torch.distributed"))
    if has_effects or private.is_higher_order(node.target):
        return False
    return home.partition(".")[0] in _PURE_PACKAGES or home.startswith(_OUR_OPS)


class OnlyKernels(nn.Module):
    """A module of ours that does nothing but run nodes in which no hazard was found."""


@contextlib.contextmanager
def watching(module: nn.Module, record: Node) -> Iterator[bool]:
    """Sets `record.hazard` if `module`, which runs in the block, is not safe to run again.

    Gives False if the block must not run it even once, as that could not be undone.
    """
    if isinstance(module, OnlyKernels):  # to watch calls would make tracing five times as slow
        yield True
        return
    state, streams = Snapshot(module), RandomState()
    names = (unwatched_name(part, state) for part in module.modules())
    effects = [f"reads `{name}`, which may change unseen" for name in names if name]
    with without_effects(effects.append):
        yield not effects
    if state.has_hooks():
        record.hazard = "has hooks"
    elif not has_plain_arguments(*tensors_of(module)):
        record.hazard = "has a weight that is no plain tensor"
    elif state.changes() or streams.has_moved():
        record.hazard = "changes Python state"
    elif effects:
        record.hazard = effects[0]


def why_pinned(node: fx.Node, options: Options) -> str | None:
    if not node.op.startswith("call"):
        return None
    if "recompute" not in options.enabled:
        return "is not recomputed, as `recompute` is off"
    if options.excludes(origin(node).module):
        return "is excluded"
    is_checkpoint = "checkpoint" in getattr(node.target, "__name__", "")
    return "is the model's own checkpoint" if is_checkpoint else None


def shortcut_call(node: fx.Node) -> Call | None:
    """`node` as a call of an op in `SHORTCUTS`, if it is one."""
    if node.target is ops.dropout_bitmask:
        names = ("input", "p", "training", "inplace")
        return Call(node, "dropout", dict(zip(names, node.args, strict=False)) | node.kwargs)
    call = canonical(node)
    has_shortcut = call and call.op in SHORTCUTS.keys() - {"dropout"}
    return call if call and has_shortcut and call.arguments.get("training") is True else None


def unused_by_shortcut(node: fx.Node, record: Node) -> tuple[int, ...] | None:
    """None if the node has no shortcut."""
    if not (call := shortcut_call(node)) or (call.op == "dropout" and record.writes):
        return None
    tensors = [name for name, value in call.arguments.items() if name in _TENSOR_NAMES and value]
    return tuple(index for index, name in enumerate(tensors) if name.startswith("running"))


def is_for_result(node: fx.Node, value: Any) -> bool:
    """Whether `node`, which gave `value`, does nothing else. One that does may switch a mode."""
    if isinstance(value, Tensor) or getattr(node.target, "is_check", False):
        return node.target not in ("requires_grad_", "detach_")
    leaves = private.pytree.tree_leaves(tuple(value) if isinstance(value, tuple) else value)
    is_read = bool(node.users) or node.target in (getattr, "size", "dim")
    return (is_read or bool(tensors_in(value))) and all(
        isinstance(leaf, (Tensor, torch.finfo, *_NUMBERS)) for leaf in leaves
    )
