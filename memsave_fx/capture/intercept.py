"""Recording what reaches no proxy: ops on real tensors, factories and autograd functions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from memsave_fx.capture.proxy import Proxy
from memsave_fx.compat import private
from memsave_fx.compat.patching import wrapped

# A trace is redone when any of these changes on a tensor of the model, so it may use the answers.
_METADATA = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "stride", "is_contiguous"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "requires_grad"),
    *("device", "is_cuda", "is_cpu", "is_meta", "layout", "is_sparse", "is_nested", "__hash__"),
}


class TensorOps(TorchFunctionMode):
    """Left to fx, `self.count += 1` and `torch.randn(3)` would run once, while tracing."""

    def __init__(self, tracer: Any) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        if func is private.set_grad_enabled:
            tracer.create_proxy("call_function", func, args, {})
            return func(*args)
        is_property = func.__name__ in ("__get__", "__set__")
        name = func.__self__.__name__ if is_property else func.__name__
        on_tensor = bool(args) and isinstance(args[0], Tensor)
        if func.__name__ == "__set__" or (is_property and name in ("grad", "grad_fn")):
            tracer.refuse(f"uses `.{name}` of a tensor")
        if on_tensor and name in _METADATA:
            tracer.create_arg(args[0])  # which refuses a tensor that no guard would watch
            return func(*args, **kwargs)
        if is_property:
            return getattr(tracer.proxy(tracer.create_arg(args[0])), name)
        leaves = private.pytree.tree_leaves((args, kwargs))
        has_tensors = any(isinstance(leaf, Tensor | Proxy) for leaf in leaves)
        if not has_tensors and not _makes_tensor(func, args, kwargs):
            return func(*args, **kwargs)
        if on_tensor and torch.overrides.is_tensor_method_or_property(func):
            result = tracer.create_proxy("call_method", name, args, kwargs)
        else:
            result = tracer.create_proxy("call_function", func, args, kwargs)
        if on_tensor and _is_inplace(name):
            tracer.check_mutable(args[0])
            return args[0]  # so that `self.count += 1` stores the buffer, not a proxy
        return result


def _is_inplace(name: str) -> bool:
    if name.startswith("__"):
        return name == "__setitem__" or name in vars(Proxy)
    return name.endswith("_")


def _makes_tensor(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    with private.FakeTensorMode():
        return isinstance(func(*args, **kwargs), Tensor)


def _user_functions(base: type[Function] = Function) -> Iterator[type[Function]]:
    for kind in base.__subclasses__():
        if kind.__module__.partition(".")[0] not in ("torch", "memsave_fx"):
            yield kind
        yield from _user_functions(kind)


@functools.lru_cache(maxsize=256)
def _applier(kind: type[Function]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        return kind.apply(*args, **kwargs)

    apply.__name__ = apply.__qualname__ = f"apply_{kind.__name__}"
    apply.__module__ = kind.__module__
    return apply


@contextlib.contextmanager
def autograd_functions(tracer: Any) -> Iterator[None]:
    """Records the user's autograd functions whole. Tracing into one would lose its backward."""

    def shadow(kind: type[Function], name: str, own: Any, traced: Callable[..., Any]) -> Any:
        @functools.wraps(own)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (traced if tracer.is_on_its_thread() else own)(*args, **kwargs)

        return wrapped(kind, name, lambda _: staticmethod(either))

    def record(kind: type[Function], takes_ctx: bool, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.record_whole(_applier(kind), args[takes_ctx:], kwargs)

    kinds = {kind: (kind.forward, kind.setup_context) for kind in _user_functions()}
    with contextlib.ExitStack() as stack:
        for kind, (forward, setup) in kinds.items():
            takes_ctx = setup is Function.setup_context
            recorder = functools.partial(record, kind, takes_ctx)
            stack.enter_context(shadow(kind, "forward", forward, recorder))
            if not takes_ctx:
                stack.enter_context(shadow(kind, "setup_context", setup, lambda *_: None))
        yield


def check_rank(input: Tensor, ranks: tuple[int, ...]) -> None:
    if input.dim() not in ranks:
        expected = " or ".join(f"{rank}D" for rank in ranks)
        raise ValueError(f"expected {expected} input (got {input.dim()}D input)")


check_rank.is_check = True  # type: ignore[attr-defined]  # so that a region may take it in


@contextlib.contextmanager
def rank_check(tracer: Any, module: nn.Module) -> Iterator[None]:
    """Moves a norm layer's check of its input's rank, its only branch, into the graph."""
    if not isinstance(module, private.NormBase):
        yield
        return
    with private.no_torch_function():
        ranks = tuple(rank for rank in range(1, 9) if private.accepts_rank(module, rank))

    def check(input: Proxy) -> None:
        tracer.create_proxy("call_function", check_rank, (input, ranks), {})

    with wrapped(module, private.RANK_CHECK, lambda _: check):
        yield
