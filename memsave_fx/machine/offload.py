"""Where `offload` puts tensors: in the host's memory, or in files that have no name."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices.copies import Courier
from memsave_fx.devices.memory import drop_pages, shared_maps
from memsave_fx.devices.pages import Span
from memsave_fx.errors import MemsaveError

_FILE_BYTES = 2**28  # that one mapped file holds, unless a tensor needs more
_ZEROS = 2**20  # bytes that are written at a time
_HOST_SPEED, _DISK_SPEED = 20.0, 1.0  # in bytes a nanosecond


class OffloadStore:
    def __init__(self, place: str) -> None:
        """`place` is "cpu" or a directory."""
        self._place = place
        self.speed = _HOST_SPEED if place == "cpu" else _DISK_SPEED
        self.has_state = False  # whether an optimizer's has ever been put here
        self._map: Any = None
        self._used = 0
        self._courier = Courier(overlaps=place == "cpu")

    def in_flight(self, largest: int) -> int:
        """The most bytes that copies hold on the device, for tensors of up to `largest`."""
        return self._courier.in_flight(largest)

    @contextlib.contextmanager
    def _writing(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MemsaveError(
                f"Cannot offload {nbytes} more bytes to {self._place}: {error.strerror}. "
                "Free some space there, or give `offload` another directory."
            ) from error

    def _new_file(self) -> IO[bytes]:
        """Only its owner may read it, and it is gone with the process, however that ends."""
        os.makedirs(self._place, mode=0o700, exist_ok=True)
        return tempfile.TemporaryFile(dir=self._place, buffering=0)

    def like(self, tensor: Tensor, home: torch.device | None = None) -> Tensor:
        """An empty host tensor in the store. `home` is the device that its values will go to."""
        layout = tensor.shape, torch.empty_like(tensor, device="meta").stride()
        if self._place == "cpu":
            is_pinned = (home or tensor.device).type == "cuda"
            return torch.empty_strided(
                *layout, dtype=tensor.dtype, device="cpu", pin_memory=is_pinned
            )
        size = -(-max(tensor.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        if self._map is None or self._used + size > len(self._map):
            length = max(size, min(_FILE_BYTES, 2 * len(self._map or ())))
            with self._writing(length), self._new_file() as file:
                _reserve(file, length)
                self._map, self._used = mmap.mmap(file.fileno(), length), 0
            shared_maps.add(self._map)
        count = max(1, tensor.numel())
        flat = torch.frombuffer(self._map, dtype=tensor.dtype, count=count, offset=self._used)
        storage: Any = flat.untyped_storage()
        storage.drop_pages = partial(drop_pages, self._map, self._used, size)
        self._used += size
        return flat.new_empty(0).set_(storage, 0, *layout)

    def mapped_copy(self, tensor: Tensor) -> Tensor:
        """Of a tensor that fills its storage. As in a checkpoint's map, a write stays private."""
        data = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        with self._writing(len(data)), self._new_file() as file:
            _write(file, data)
            path = f"/dev/fd/{file.fileno()}"
            storage: Any = torch.UntypedStorage.from_file(path, False, len(data))
        return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())

    def holds(self, tensor: Tensor, device: torch.device) -> bool:
        """Whether `tensor`, which belongs on `device`, is in the store."""
        return tensor.device != device or _is_mapped(tensor)

    def put(self, tensor: Tensor, place: Tensor | None = None) -> Tensor:
        """Copies it to `place`, or to a new one, and takes that out of resident memory.

        Until `settle` is called, read the place only by `fetch`, and leave `tensor` as it is.
        """
        place = self.like(tensor) if place is None else place
        if place is not tensor:
            self.open(place)
            self._courier.send(tensor, place)
        if _is_mapped(place):
            place.untyped_storage().drop_pages()  # type: ignore[attr-defined]
        return place

    def open(self, place: Tensor) -> None:
        """Makes a place in a file resident, for code that is about to write all of it."""
        if _is_mapped(place):
            Span.of(place.untyped_storage()).fetch(for_writing=True)

    def fetch(self, place: Tensor, device: torch.device) -> Tensor:
        """A copy on `device`."""
        return self._courier.fetch(place, device)

    def settle(self) -> None:
        """Waits for all copies. The places are then ordinary tensors, to read and to write."""
        self._courier.settle()

    def spill(self) -> Callable[[Tensor], Callable[[], Tensor]]:
        """For the activations of one step. It takes bytes, and returns a way to get them again."""
        files: list[IO[bytes]] = []

        def write(data: Tensor) -> Callable[[], Tensor]:
            device, size = data.device, len(data)
            if private.is_fake(data):  # as in a rehearsal
                return partial(torch.empty, size, dtype=torch.uint8, device=device)
            with private.no_dispatch_modes():
                if self._place == "cpu":
                    # On the step's own stream, as the budget needs these bytes back at once.
                    return partial(self.like(data).copy_(data).to, device, non_blocking=True)
                host = data.cpu()
            with self._writing(size):
                files.extend([] if files else [self._new_file()])
                start = files[0].seek(0, os.SEEK_END)
                _write(files[0], host)
            return partial(_read, files[0], start, size, device)

        return write


def _is_mapped(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "drop_pages")


def _bytes_of(data: Tensor) -> memoryview:
    return memoryview((ctypes.c_ubyte * len(data)).from_address(data.data_ptr()))


def _write(file: IO[bytes], data: Tensor) -> None:
    left = _bytes_of(data)
    while left:
        left = left[file.write(left) :]


def _reserve(file: IO[bytes], length: int) -> None:
    """Takes the space now. A write through a map would crash the process on a full disk."""
    zeros = memoryview(bytes(_ZEROS))
    while length:
        length -= file.write(zeros[:length])


def _read(file: Any, start: int, size: int, device: torch.device) -> Tensor:
    """The tape's lock keeps other threads from moving the file's position."""
    left = _bytes_of(data := torch.empty(size, dtype=torch.uint8, device="cpu"))
    file.seek(start)
    while left:
        left = left[file.readinto(left) or len(left) :]
    return data.to(device)
