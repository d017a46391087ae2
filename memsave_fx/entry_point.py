"""What Dynamo imports when it is first asked for `backend="memsave"`."""

from __future__ import annotations

import contextlib
from typing import Any

from memsave_fx.backend import memsave
from memsave_fx.compat import frames
from memsave_fx.errors import OptionError
from memsave_fx.gate import Gate
from memsave_fx.options import Options


def _gate_for(settings: dict[str, Any]) -> Gate | None:
    with contextlib.suppress(OptionError):  # which the backend raises, at the first call
        return Gate(Options.parse(settings.get("options") or {}))
    return None


frames.guard_every_compile(memsave, _gate_for)
