"""Walking the autograd graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any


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
