"""Walking the autograd graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

_EDGES = "memsave_edges"  # a key of a node's `metadata`


def walk(roots: Iterable[Any], mark: object = None) -> Iterator[Any]:
    """The nodes that `roots` lead to. With a `mark`, only those that no walk has given it."""
    pending, seen = list(roots), set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if edges := node.next_functions:
            metadata = node.metadata
            # Torch frees the nodes that Python has seen by recursion, so a deep graph would
            # overflow the stack. Python frees a chain of its own containers in pieces.
            metadata[_EDGES] = edges
            if mark is not None:
                if mark in metadata:
                    continue
                metadata[mark] = None
        yield node
        pending += (edge for edge, _ in edges)
