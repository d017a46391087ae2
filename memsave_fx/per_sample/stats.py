"""Statistics of per-sample gradients, gathered a tile at a time."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stats:
    """In float32 at least. The dicts go by parameter name."""

    norms: Tensor  # of each sample's gradient, over all parameters
    mean: dict[str, Tensor]
    variance: dict[str, Tensor]  # over the batch, as a population
    clipped_sum: dict[str, Tensor] | None


class Tally:
    def __init__(self, weights: dict[str, Tensor], batch: int, tile: int, clip: float | None):
        def each(*rows: int) -> dict[str, Tensor]:
            return {n: w.new_zeros((*rows, *w.shape), dtype=_wide(w)) for n, w in weights.items()}

        self._clip, self._rows = clip, each(tile)
        self._mean, self._squares = each(), each()
        self._clipped = None if clip is None else each()
        widest = max(self._mean.values(), key=lambda tensor: tensor.real.itemsize)
        self._norms = widest.real.new_empty(batch)

    def rows(self, tile: slice) -> dict[str, Tensor]:
        """Where to write the gradients of `tile`. Tiles must come in order."""
        return {name: rows[: tile.stop - tile.start] for name, rows in self._rows.items()}

    def add(self, tile: slice) -> None:
        seen, count = tile.start, tile.stop - tile.start
        norms = self._norms[tile]
        flat = {name: rows.view(count, -1) for name, rows in self.rows(tile).items()}
        parts = [torch.linalg.vector_norm(rows, dim=1).to(norms) for rows in flat.values()]
        torch.linalg.vector_norm(torch.stack(parts), dim=0, out=norms)
        scales = None if self._clip is None else (self._clip / norms).clamp(max=1)
        for name, rows in flat.items():
            if self._clipped and scales is not None:
                self._clipped[name].view(-1).addmv_(rows.t(), scales.to(rows))
            # Deviations from the tile's own mean, so that a large mean cancels nothing.
            mean, squares = self._mean[name].view(-1), self._squares[name].view(-1)
            own = rows.mean(0)
            squares += rows.sub_(own).mul_(rows.conj()).sum(0)
            shift = own.sub_(mean)
            mean.add_(shift, alpha=count / tile.stop)
            squares.addcmul_(shift, shift.conj(), value=seen * count / tile.stop)

    def result(self) -> Stats:
        variance = {n: squares.div_(len(self._norms)).real for n, squares in self._squares.items()}
        return Stats(self._norms, self._mean, variance, self._clipped)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
