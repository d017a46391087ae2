"""The answer to "will it fit?"."""

from __future__ import annotations

from dataclasses import asdict, astuple, dataclass
from typing import Any

from tabulate import tabulate

from memsave_fx.ir.units import format_bytes

_ROWS = ("weights", "gradients", "optimizer state", "activations", "overhead", "total")


@dataclass(frozen=True)
class Totals:
    """In bytes, at the fullest moment of a run."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    overhead: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class Fit:
    memory: int | None  # None if no limit was given
    place: str  # the limit in words
    is_estimate: bool  # for a card that is not present
    batch: int
    eager: Totals
    memsave: Totals  # with the least extra time that fits; failing that, the leanest
    extra_time: float  # as a share of eager's
    means: tuple[str, ...]  # what memsave does beyond its cheap savings
    largest_batch: dict[str, int]  # in "eager" and with "memsave"; empty with no limit
    remedies: tuple[str, ...]  # if no batch fits
    longest_context: dict[str, int]  # like `largest_batch`, for inputs that are rows of tokens

    @property
    def fits(self) -> bool | None:
        return None if self.memory is None else self.memsave.total <= self.memory

    def to_dict(self) -> dict[str, Any]:
        totals = {name: getattr(self, name) for name in ("eager", "memsave")}
        lists = {"means": list(self.means), "remedies": list(self.remedies), "fits": self.fits}
        return asdict(self) | lists | {n: asdict(t) | {"total": t.total} for n, t in totals.items()}

    def _verdict(self) -> str:
        ours, theirs = format_bytes(self.memsave.total), format_bytes(self.eager.total)
        label = " (an estimate, as that card is not here)" if self.is_estimate else ""
        if self.memory is None:
            return f"It needs {ours} with memsave, and {theirs} in eager."
        if not self.fits:
            ours = self._beside_limit(self.memsave)
            return f"No: it needs {ours} even with memsave, and does not fit {self.place}{label}."
        theirs = self._beside_limit(self.eager)
        if self.eager.total <= self.memory:
            return f"Yes: it fits {self.place} as it is, in {theirs}{label}."
        sizes = f"in {self._beside_limit(self.memsave)}, where eager needs {theirs}"
        return f"Yes, with memsave: it fits {self.place} {sizes}{label}."

    def _beside_limit(self, totals: Totals) -> str:
        """In words that differ from the limit's, however near it is."""
        assert self.memory is not None
        if (size := format_bytes(totals.total)) != format_bytes(self.memory):
            return size
        way = "more" if totals.total > self.memory else "less"
        return f"{format_bytes(abs(self.memory - totals.total))} {way} than the limit"

    def __str__(self) -> str:
        columns = (map(format_bytes, (*astuple(t), t.total)) for t in (self.eager, self.memsave))
        rows = list(zip(_ROWS, *columns, strict=True))
        headers = "estimated" if self.is_estimate else "predicted", "eager", "memsave"
        means = f" It would {' and '.join(self.means)}." if self.means else ""
        lines = [f"Predicted extra time with memsave: {max(0, self.extra_time):.0%}.{means}"]
        if self.largest_batch.get("memsave"):
            lines.append(
                "The largest batch that fits is about {memsave} with memsave, and {eager} in "
                "eager.".format(**self.largest_batch)
            )
        elif self.largest_batch:
            lines += ["No batch fits. What would:", *(f"- {each}" for each in self.remedies)]
        if self.longest_context.get("memsave"):
            lines.append(
                "If memory grows in proportion, this batch has room for {memsave:,} tokens a row "
                "with memsave, and {eager:,} in eager.".format(**self.longest_context)
            )
        table = tabulate(rows, headers, colalign=("left", "right", "right"))
        return "\n\n".join((self._verdict(), table, "\n".join(lines)))
