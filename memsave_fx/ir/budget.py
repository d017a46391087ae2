"""A budget as people write it."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from memsave_fx.errors import BudgetError, OptionError
from memsave_fx.ir.units import format_bytes

_TEXT = re.compile(r"([-+]?[\d_]*\.?[\d_]+(?:e[-+]?\d+)?)\s*(%|[kmgt]i?b?|b|bytes?)?")
SLACK = 12 * 1024  # what every plan leaves for the scalars that kernels allocate unseen
_MOST = 10**280  # so that it is still a float in any unit
SPELLINGS = (
    'Give bytes (6e9), a size ("6GiB", "500M"), a share of eager\'s peak (0.25, "25%"), or "min".'
)


@dataclass(frozen=True)
class Budget:
    """Bytes, or a share of eager's peak, or with neither, as little as possible."""

    nbytes: int | None = None
    share: float | None = None
    is_strict: bool = True  # whether a step that cannot meet it is refused
    is_retained: bool = False  # whether backward has been seen to retain the graph
    is_resident: bool = False  # whether it is all that `memory` leaves, even for a probe
    is_streamed: bool = False  # whether weights stream, so that a dispatch mode sees every kernel
    # Whether the weights lie on several devices, each of which sets room aside for its gradients.
    is_split: bool = False
    # If each weight's gradient is freed as it is made: the most bytes that its update takes.
    update: int | None = None

    @classmethod
    def parse(cls, value: Any) -> Budget:
        text = value.strip().lower() if isinstance(value, str) else None
        if text == "min":
            return cls()
        number, unit = value, None
        if text is not None and (match := _TEXT.fullmatch(text)):
            digits, unit = match[1].replace("_", ""), match[2]
            number = (
                int(digits) if digits.isdigit() and len(digits) < 99 else float(digits or "nan")
            )
        if isinstance(number, bool) or not isinstance(number, numbers.Real):
            raise OptionError(f"Cannot read the budget {value!r}. {SPELLINGS}")
        number = cast(float, number)
        if number > _MOST:
            raise OptionError(
                f"The budget is too large to be a size. Leave it out to set no limit. {SPELLINGS}"
            )
        if not number >= 0:
            raise OptionError(f"A budget must be a positive number. {SPELLINGS}")
        if unit == "%":
            return cls(share=float(number) / 100)
        if unit is None and not isinstance(number, numbers.Integral) and number <= 1:
            return cls(share=float(number))
        power = "kmgt".find((unit or "b")[0]) + 1
        return cls(nbytes=round(float(number) * (1024 if "i" in (unit or "") else 1000) ** power))

    def spelled(self) -> int | str:
        if self.share is not None:
            return f"{self.share * 100!r}%"
        return "min" if self.nbytes is None else self.nbytes

    @property
    def is_limit(self) -> bool:
        return self.nbytes is not None or self.share is not None

    def in_bytes(self, eager_peak: int) -> int | None:
        return self.nbytes if self.share is None else int(self.share * eager_peak)


def unit_hint(limit: int) -> str:
    """What to add to the refusal of a budget of `limit` bytes."""
    is_slip = limit < 1024
    return f" A budget of so few bytes may lack its unit or its % sign. {SPELLINGS}" * is_slip


def refusal(
    limit: int, least: int, where: str, shares: Mapping[str, int], note: str = ""
) -> BudgetError:
    """`shares` says what the `least` peak consists of."""
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    held = "; ".join(f"{format_bytes(size)} of {what}" for what, size in ranked if size > 0)
    return BudgetError(
        f"The step does not fit in {format_bytes(limit)}. The smallest budget that it fits is "
        f"{least} bytes ({format_bytes(least)}), which is reached {where}: {held}.{note} "
        f'Raise the budget, pass budget="min", or use a smaller batch.{unit_hint(limit)}',
        least,
    )
