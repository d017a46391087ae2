"""What a model's weights will add to resident memory, and whether the frozen ones stream."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from memsave_fx.compat import private
from memsave_fx.devices.pages import Pages, is_mapped
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.machine.streaming import WeightStream, parts_of

_ROOM_TO_STAY = 1 / 4  # of the frozen weights. With less, streaming costs less than recomputing.


class Residency:
    """For the weights of one step, under `memory`."""

    def __init__(self, store: OffloadStore | None) -> None:
        self.stream = WeightStream(store)
        self.is_streamed = False
        self._may_stream = store is not None
        self._frozen: list[Tensor] = []
        self._unread: list[Pages] = []

    def begin(self, modules: Sequence[nn.Module], is_first: bool) -> None:
        """Call it before each step, as weights may have been frozen, loaded or replaced."""
        if not (is_first or self._may_stream):
            self._unread = []
            return
        owners = {w: m for m in modules for w in (*m.parameters(False), *m.buffers(False))}
        made = [weight for weight in owners if not nn.parameter.is_lazy(weight)]
        # A buffer may be written, and a frozen weight with a gradient may be updated.
        is_frozen = {w: isinstance(w, nn.Parameter) and not _is_trained(w) for w in made}
        self._frozen = [weight for weight in made if is_frozen[weight]]
        if self.is_streamed:
            self.stream.take(self._frozen)
        # A step reads only some rows of a frozen table.
        read = (w for w in made if not (is_frozen[w] and isinstance(owners[w], nn.Embedding)))
        staying = [w for w in read if is_first and not (self.is_streamed and is_frozen[w])]
        with private.no_subclass_overrides():
            storages = (part.untyped_storage() for part in parts_of(staying))
            self._unread = [*{Pages.of(storage) for storage in storages if is_mapped(storage)}]

    def coming(self) -> int:
        """In bytes. A weight that is mapped from a file is not resident until it is read."""
        return self.stream.coming + sum(pages.absent_bytes() for pages in self._unread)

    @property
    def may_start(self) -> bool:
        return self._may_stream and not self.is_streamed and bool(self._frozen)

    def is_short_of(self, room: int) -> bool:
        """Whether so much `room` beside the frozen weights is too little for them to stay."""
        with private.no_subclass_overrides():
            return room < _ROOM_TO_STAY * sum(part.nbytes for part in parts_of(self._frozen))

    def start_streaming(self) -> bool:
        """Says whether that has made any room."""
        if not self.may_start:
            return False
        self.is_streamed = True
        self.stream.take(self._frozen)
        self._unread = [*set(self._unread).difference(self.stream.pages.values())]
        return True


def _is_trained(weight: Tensor) -> bool:
    return weight.requires_grad or weight.grad is not None
