"""An input as people type it."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

import torch

from memsave_fx.errors import OptionError

_SPEC = re.compile(
    r"(?:(?P<name>[A-Za-z_]\w*)\s*=)?\s*[(\[]?(?P<sizes>[\d\s,x*\N{MULTIPLICATION SIGN}]+?)[)\]]?"
    r"(?:[\s,:@]+(?P<dtype>(?![xX]\b)[A-Za-z][\w.]*))?",
    re.IGNORECASE,
)
_LONGEST, _MOST_ELEMENTS = 10**8, 10**10
_SHORT = {"fp16": "half", "bf16": "bfloat16", "fp32": "float", "fp64": "double"}


@dataclass(frozen=True)
class Input:
    name: str | None  # None for a positional argument
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @classmethod
    def parse(cls, text: str) -> Input:
        match = _SPEC.fullmatch(text.strip())
        shape = tuple(map(int, re.findall(r"\d+", match["sizes"]))) if match else ()
        if not match or not shape or 0 in shape:
            raise OptionError(
                f"Cannot read the input {text!r}. Give positive sizes, with a name and a dtype if "
                "need be: 64,3,224,224 or 64x3x224x224 or input_ids=4x512:int64."
            )
        if max(shape) > _LONGEST or math.prod(shape) > _MOST_ELEMENTS:
            raise OptionError(
                f"The input {text!r} is too large to plan. No size may be over {_LONGEST:,}, nor "
                f"their product over {_MOST_ELEMENTS:,}. Give the sizes of one batch."
            )
        return cls(match["name"], shape, parse_dtype(match["dtype"]) if match["dtype"] else None)


def parse_dtype(text: str) -> torch.dtype:
    name = text.lower().removeprefix("torch.")
    dtype = vars(torch).get(_SHORT.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise OptionError(f"Unknown dtype: {text!r}. Try float32, bfloat16, float16 or int64.")
    return dtype
