"""Walking the autograd graph, and taking over what its nodes have saved.

Hooks that were in place from the start would see every save, but `torch.func` refuses to run under
them, and a step that fits would pay for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from memsave_fx.compat import private


def walk(roots: Iterable[Any], mark: object = None) -> Iterator[Any]:
    """The nodes that `roots` lead to. With a `mark`, only those that no walk has given it."""
    pending, seen = list(roots), set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if mark is not None and (edges := node.next_functions):
            if mark in node.metadata:
                continue
            node.metadata[mark] = None
        yield node
        pending += (edge for edge, _ in (node.next_functions if mark is None else edges))


def take_over(
    node: Any,
    is_wanted: Callable[[Tensor], bool],
    is_written: Callable[[Tensor], bool],
    hooks: tuple[Callable[..., Any], Callable[..., Any]],
) -> None:
    """Puts `hooks` on the wanted tensors that `node` has saved, unless they have hooks already.

    Autograd checks no version under hooks. So a tensor that fails its check is left to fail it.
    """
    for name, saved, tensor in private.saved_by(node):
        if is_wanted(tensor) and (not is_written(tensor) or private.is_unchanged(node, name)):
            saved.register_hooks(*hooks)
