"""Loading the weights of a Transformers `Trainer`'s checkpoint within `memory`."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat.patching import wrapped
from memsave_fx.ir.tensors import Layout, is_plain
from memsave_fx.machine.streaming import WeightStream
from memsave_fx.ways.attach.method import Attached


class LoadWeights(Attached):
    """A checkpoint is mapped, and would be resident beside the weights that it is copied to."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.options.memory is None:
            return self.__wrapped__(*args, **kwargs)
        model = self.owner.model
        with wrapped(model, "load_state_dict", lambda load: partial(_load_streamed, model, load)):
            return self.__wrapped__(*args, **kwargs)


def _load_streamed(
    model: torch.nn.Module, load: Any, state_dict: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """A frozen weight that has its values already is not written, so it can stay in its file."""
    frozen = {name: w for name, w in model.named_parameters() if not w.requires_grad}
    stream, given = WeightStream(), copy.copy(state_dict)
    stream.take([*frozen.values(), *(t for t in given.values() if isinstance(t, Tensor))])
    with stream.running():
        for name in frozen.keys() & given.keys():
            if _has_same_bits(frozen[name], given[name]):
                given[name] = frozen[name]
        return load(given, *args, **kwargs)


def _has_same_bits(old: Tensor, new: Tensor) -> bool:
    is_alike = is_plain(old) and Layout.of(old) == Layout.of(new) and old.is_contiguous()
    return is_alike and torch.equal(*(each.view(-1).view(torch.uint8) for each in (old, new)))
