"""Checking that backward finds what forward had.

Where kernels are deterministic, as on a CPU, a replay must give the very same bits. Elsewhere a
sample of its result is compared up to rounding. A tensor that a replay reads is always compared
exactly, as a write through `.data` or a pointer leaves no other trace.

The host waits for a GPU only until each op has passed once. That stops a program which always
fails before its first update. After that, a failure is raised once the GPU has got that far.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memsave_fx.compat import modes, private
from memsave_fx.devices import kernels
from memsave_fx.errors import MemsaveError
from memsave_fx.ir.guards import sample_size
from memsave_fx.ir.tensors import span

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_UNDER_WAY = 16  # backward passes that the host may be ahead of the device
_COLUMNS = 61  # a prime, so that the rows of a tensor seldom start in the same one


class Claim(NamedTuple):
    """What a tensor was like in the forward pass, which backward must find again."""

    summarize: Callable[[Tensor], Tensor]
    expected: Tensor
    tolerance: float  # as a share of the largest expected value
    subject: str  # the op, with the user's line
    is_input: bool  # of a replay, as opposed to its result

    def check(self, tensor: Tensor) -> None:
        """Compares at once on a CPU, and elsewhere at the end of any backward pass in progress."""
        found = self.summarize(tensor)
        if type(found) is not Tensor or found.is_meta:  # the analysis has no values to compare
            return
        if found.is_cpu or (task := private.backward_pass_id()) < 0:
            if _differ(self.expected, found, self):
                raise MemsaveError(_complaint(self))
            return
        if (pending := _pending.get(task)) is None:
            pending = _pending[task] = _Pending()
            private.after_backward(pending.compare)
        pending.pairs.append((self, found))


def is_deterministic(tensor: Tensor) -> bool:
    """Whether the kernels of its device give the same bits each time."""
    return tensor.is_cpu or torch.are_deterministic_algorithms_enabled()


def on_result(tensor: Tensor, tolerance: float, subject: str, is_whole: bool = False) -> Claim:
    """A claim on a sample; with `is_whole`, on every element if they can be compared exactly."""
    is_exact = is_deterministic(tensor)
    summarize = fingerprint if is_whole and is_exact else sample
    return Claim(summarize, summarize(tensor), 0.0 if is_exact else tolerance, subject, False)


def on_input(tensor: Tensor, subject: str, is_whole: bool = True) -> Claim:
    summarize = fingerprint if is_whole else sample
    return Claim(summarize, summarize(tensor), 0.0, subject, True)


def on_copy(copy: Tensor, subject: str) -> Claim:
    """That an input has the very bits of its `copy`."""
    kind = _INTEGERS[copy.element_size()]

    def differs(tensor: Tensor) -> Tensor:
        return (tensor.detach().view(kind) != copy.view(kind)).any().view(1)

    return Claim(differs, copy.new_zeros(1, dtype=torch.bool), 0.0, subject, True)


def sample(tensor: Tensor) -> Tensor:
    """A copy of a few evenly spread elements."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    count, step, start = _spread(tensor.shape, tensor.stride())
    return torch.as_strided_copy(tensor, count, step, tensor.storage_offset() + start)


@lru_cache(maxsize=4096)
def _spread(shape: torch.Size, stride: tuple[int, ...]) -> tuple[tuple[int], tuple[int], int]:
    total, count = shape.numel(), sample_size(shape.numel())
    if total <= 1:
        return (total,), (1,), 0
    if _is_packed(shape, stride):
        step = total // count
        while step > 1 and math.gcd(step, total) > 1:  # or it would stay in one row or column
            step -= 1
        return (count,), (step,), (total - 1 - (count - 1) * step) // 2
    # The gaps of a view may hold anything, so follow its diagonal.
    count = min(count, max(shape))
    steps = ((size - 1) // (count - 1) * step for size, step in zip(shape, stride, strict=True))
    return (count,), (sum(steps),), 0


def _is_packed(shape: torch.Size, stride: tuple[int, ...]) -> bool:
    return span(shape, stride) == shape.numel()


def fingerprint(tensor: Tensor) -> Tensor:
    """Integers that almost any change to `tensor` changes, and that no order of adding does.

    Without a kernel of our own, all the bits are summed in columns that have a weight each, so that
    moving values shows too. The same change to every element may wrap round in those sums, so a
    sample counts as well.
    """
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    if 0 in tensor.stride() and tensor.numel():  # an expanded tensor's elements count once
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        tensor = tensor.as_strided([size if step else 1 for size, step in sizes], tensor.stride())
    if _is_packed(tensor.shape, tensor.stride()):
        tensor = tensor.as_strided((tensor.numel(),), (1,))
    size = tensor.element_size()
    is_aligned = not (tensor.nbytes | tensor.storage_offset() * size) % 8
    is_in_words = is_aligned and tensor.stride() == (1,) and tensor.numel()
    if is_in_words and kernels.are_for(tensor):
        return kernels.digest(tensor.view(torch.int32))
    bits = tensor.view(_INTEGERS[8 if is_in_words else size])
    some = sample(tensor).view(_INTEGERS[min(size, 4)])
    if bits.stride() == (1,):
        body, rest = bits.tensor_split([len(bits) - len(bits) % _COLUMNS])
        sums = torch.cat([body.view(-1, _COLUMNS).sum(0, dtype=bits.dtype), rest])
    else:
        sums = bits.sum(dtype=bits.dtype).view(1)
    return torch.cat([sums, some]).cumsum(0).sum().view(1)


class _Pending:
    """The checks of one backward pass. Autograd holds them, and drops them if the pass fails."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Claim, Tensor]] = []

    @private.never_compiled
    def compare(self) -> None:
        pairs, self.pairs = self.pairs, []
        if modes.is_capturing():  # a CUDA graph cannot wait for values
            return
        by_device: defaultdict[torch.device, list[tuple[Claim, Tensor]]] = defaultdict(list)
        for pair in pairs:
            by_device[pair[1].device].append(pair)
        with _unseen():
            copies = [_Comparison(group) for group in by_device.values()]
        raise_late_failure(waits=len(_under_way) >= _MOST_UNDER_WAY)
        for copy in copies:
            if not _passed.issuperset(claim.subject for claim, _ in pairs):
                copy.wait()
            if copy.has_arrived():
                copy.judge(is_late=False)
            else:
                _under_way.append(copy)


_pending = weakref.WeakValueDictionary[int, _Pending]()
_under_way = deque["_Comparison"]()
_passed = set[str]()  # the subjects that have passed a check


def raise_late_failure(waits: bool = False) -> None:
    """Judges the checks of earlier backward passes: with `waits` all, or else those that are in."""
    while _under_way and not modes.is_capturing() and (waits or _under_way[0].has_arrived()):
        copy = _under_way.popleft()
        copy.wait()
        copy.judge(is_late=True)


atexit.register(raise_late_failure, waits=True)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with private.no_dispatch_modes(), private.no_torch_function(), modes.no_autocast():
        yield


class _Comparison:
    """The checks of one backward pass on one device, which go to the host in one copy."""

    def __init__(self, pairs: list[tuple[Claim, Tensor]]) -> None:
        by_dtype: defaultdict[torch.dtype, list[tuple[Claim, Tensor]]] = defaultdict(list)
        for pair in pairs:
            by_dtype[pair[1].dtype].append(pair)
        dtypes = sorted(by_dtype, key=lambda dtype: -dtype.itemsize)  # which keeps them aligned
        halves = [
            torch.cat(tensors).view(torch.uint8)
            for group in map(by_dtype.__getitem__, dtypes)
            for tensors in ([claim.expected for claim, _ in group], [found for _, found in group])
        ]
        whole, self._arrival = _to_host(torch.cat(halves))
        self._halves = whole.split([len(half) for half in halves])
        for tensor in (t for claim, found in pairs for t in (claim.expected, found) if t.is_cuda):
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        # Without their tensors and their closures, which hold the device's memory.
        self._claims = {
            dtype: [
                (claim._replace(summarize=sample, expected=whole), len(found))
                for claim, found in by_dtype[dtype]
            ]
            for dtype in dtypes
        }

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def wait(self) -> None:
        if not self.has_arrived():
            self._arrival.synchronize()

    def judge(self, is_late: bool) -> None:
        with _unseen():
            failed = self._failures()
        if failed:
            # A changed tensor explains the rest. Otherwise the earliest op is the likeliest cause.
            cause = min(reversed(failed), key=lambda claim: not claim.is_input)
            _passed.difference_update(claim.subject for claim in failed)
            raise MemsaveError(_complaint(cause, is_late))
        _passed.update(claim.subject for own in self._claims.values() for claim, _ in own)

    def _failures(self) -> list[Claim]:
        failed: list[Claim] = []
        halves = iter(self._halves)
        for (dtype, own), expected, found in zip(self._claims.items(), halves, halves, strict=True):
            if not torch.equal(expected, found):
                claims, sizes = zip(*own, strict=True)
                parts = (half.view(dtype).split(sizes) for half in (expected, found))
                failed += (c for c, a, b in zip(claims, *parts, strict=True) if _differ(a, b, c))
        return failed


def _to_host(tensor: Tensor) -> tuple[Tensor, Any]:
    """A copy, and for a GPU the event after which it may be read."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
    return copy, torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None


def _differ(expected: Tensor, found: Tensor, claim: Claim) -> bool:
    if torch.equal(expected, found):
        return False
    if not claim.tolerance:
        return not torch.equal(expected.view(torch.uint8), found.view(torch.uint8))  # as for NaN
    if expected.is_floating_point():
        expected, found = expected.double(), found.double()
        scale = expected.nan_to_num(0, 0, 0).abs().max().item()
        same = torch.isclose(expected, found, 0, claim.tolerance * scale, equal_nan=True)
    else:
        same = expected == found
    # A kernel that rounds otherwise each time can tip the odd value over a threshold.
    return int((~same).sum()) > (len(same) + 12) // 16


def _complaint(claim: Claim, is_late: bool = False) -> str:
    if not claim.is_input:
        cause = "gave other values when it was recomputed"
        fix = "Leave what it depends on as it is until backward is over"
    else:
        cause = "is recomputed from a tensor that was changed after the forward pass"
        fix = (
            "Until backward is over, write to no weight, input or result of an op through `.data` "
            "or NumPy: change a copy"
        )
    harm = "this step are wrong: discard them"
    if is_late:
        harm = "the step before are wrong: go on from a checkpoint if they have been used"
    advice = f"{fix}, or name the module in `exclude`."
    return f"The {claim.subject} {cause}, so the gradients of {harm}. {advice}"
