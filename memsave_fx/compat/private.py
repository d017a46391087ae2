"""The private torch names that the package uses, so that a new release breaks only `compat`."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
import torch.fx
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as no_transforms
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    is_fake,
)
from torch.amp.autocast_mode import _enter_autocast as enter_autocast
from torch.amp.autocast_mode import _exit_autocast as exit_autocast
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "NormBase",
    "TorchDispatchMode",
    "dispatch_modes",
    "enter_autocast",
    "exit_autocast",
    "is_fake",
    "no_dispatch_modes",
    "no_transforms",
    "pytree",
    "suggest_memory_format",
]

F = TypeVar("F", bound=Callable[..., Any])
_META = torch.device("meta")
layout_of = Tensor.layout.__get__  # type: ignore[attr-defined]  # a fake tensor's own is slow
NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
"""What a fake tensor raises for an op that cannot run without real values."""

set_grad_enabled = torch._C._set_grad_enabled
dispatch_mode_count = torch._C._len_torch_dispatch_stack
native_functional = torch._C._nn
no_torch_function = torch._C.DisableTorchFunction
no_torch_function_override = torch._C._disabled_torch_function_impl
new_wrapper: Any = Tensor._make_wrapper_subclass
batch_norm_with_statistics = torch.ops.aten._batch_norm_impl_index
math_attention = torch.ops.aten._scaled_dot_product_attention_math
reshape_apart = torch.ops.aten._unsafe_view
log_softmax_backward = torch.ops.aten._log_softmax_backward_data
grouped_mm = torch.ops.aten._grouped_mm.default
cudnn_rnn = torch.ops.aten._cudnn_rnn.default
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
read_scalar = torch.ops.aten._local_scalar_dense.default
ADAPTIVE_AVG_POOL_BACKWARD = {
    2: torch.ops.aten._adaptive_avg_pool2d_backward,
    3: torch.ops.aten._adaptive_avg_pool3d_backward,
}


def never_compiled(function: F, below: str = "SKIP") -> F:
    """For code that autograd calls. Dynamo would trace it, if backward runs in compiled code."""
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction.SKIP, getattr(frames._FrameAction, below)
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*actions))
    return function


def passed_through(function: F) -> F:
    """Dynamo leaves `function` alone, but compiles what it calls."""
    return never_compiled(function, below="DEFAULT")


class Function(torch.autograd.Function):
    """The base of our autograd functions."""

    def __init_subclass__(cls) -> None:
        never_compiled(cls.backward)


class QuickMode(TorchDispatchMode):
    """A mode that torch does not wrap to keep Dynamo out. Mark its dispatch `never_compiled`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class ThreadMode(TorchDispatchMode):
    """A mode for run time. Torch's own also sets flags for the whole process, with no lock."""

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def no_mode(mode: ThreadMode | None) -> Iterator[None]:
    """Leaves `mode` for a block, if it is the innermost one."""
    count = dispatch_mode_count()
    if mode is None or not count or torch._C._get_dispatch_stack_at(count - 1) is not mode:
        yield
        return
    mode.__exit__()
    try:
        yield
    finally:
        mode.__enter__()


@contextlib.contextmanager
def as_outside_kernels() -> Iterator[None]:
    """For a mode that makes tensors to keep. In its dispatch, views would share no version."""
    versions = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with torch.inference_mode(False), torch.no_grad(), versions:
        yield


def current_stream_id() -> int:
    """Of the current GPU, or 0 if none is in use."""
    if not torch.cuda.is_initialized():
        return 0
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


# Autograd


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is in effect."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def transform_level() -> int | None:
    """Tells apart the `torch.func` transforms that are nested in each other."""
    return torch._C._functorch.maybe_current_level()


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` stands for a batch of tensors, as under `is_grads_batched=True`."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def can_mutate(tensor: Tensor) -> bool:
    """Whether autograd allows an in-place op on `tensor`, which requires a gradient."""
    if tensor._base is None:
        return not tensor.is_leaf
    autograd = torch._C._autograd
    plain_view = autograd._get_creation_meta(tensor) == autograd.CreationMeta.DEFAULT
    return plain_view and not tensor._base.is_leaf


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_autograd_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, or inference mode."""
    return not torch._C._is_fwd_grad_enabled()


def next_sequence_number() -> int:
    """The number that the next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


running_node = torch._C._current_autograd_node


def running_sequence_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def keeps_graph() -> bool:
    """Whether the backward pass in progress, if any, leaves the graph fit for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


backward_pass_id = torch._C._current_graph_task_id  # below zero outside backward
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def backward_situation() -> tuple[int, ...] | None:
    """Changes with the backward pass, and with this thread's grad mode, autocast or transform."""
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    task = backward_pass_id()
    return None if task < 0 else (task, torch.is_grad_enabled(), *[k.raw_repr() for k in keys])


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` at the end of the backward pass in progress, which raises what it does."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_names(node: Any) -> set[str]:
    return {name.removeprefix("_raw_saved_") for name in _saved_names(type(node))}  # type: ignore[arg-type]


def result_layout(node: Any, index: int) -> tuple[list[int], torch.dtype]:
    """Of a result of the op that made `node`."""
    found = node._input_metadata[index]
    return [] if found.is_nested_tensor else found.shape, found.dtype


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def backward_roots() -> list[Any]:
    """The nodes from which the backward passes in progress began, on whichever thread."""
    code = torch.autograd.graph._engine_run_backward.__code__
    # A variable that held this very frame would keep the callers' tensors alive in a cycle.
    roots = [
        root
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
        if frame.f_code is code
        for root in frame.f_locals.get("t_outputs", ())
    ]
    return [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]


def saved_by(node: Any) -> Iterator[tuple[str, Any, Tensor]]:
    """What `node` still has and no hooks have taken: a name, the record and the tensor."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            found = getattr(node, name)
        except RuntimeError:  # backward has freed them
            continue
        for saved in found if type(found) is tuple else (found,):
            if saved is not None and saved.unpack_hook is None and saved.data is not None:
                yield name, saved, saved.data


def code_of_backward(node: Any) -> Iterator[str]:
    """The modules whose Python runs in the backward of `node`, in a function or in a hook."""
    if function := getattr(node, "_forward_cls", None):
        yield function.__module__
    elif type(node).__name__ == "CppFunction":  # an extension's
        yield ""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        with contextlib.suppress(RuntimeError):  # backward has freed them
            found = getattr(node, name)
            for saved in found if type(found) is tuple else (found,):
                if saved is not None and (hook := saved.unpack_hook) is not None:
                    yield getattr(hook, "__module__", None) or ""


def homes_of_hooks(node: Any) -> list[str]:
    """The modules of the hooks on `node` itself. Only the handle of another hook leads to them."""
    homes = []
    for register in (node.register_prehook, node.register_hook):
        handle = register(print)
        hooks = handle.hooks_dict_ref()
        handle.remove()
        homes += [getattr(hook, "__module__", None) or "" for hook in hooks.values()]
    return homes


def traced_code() -> list[CodeType]:
    """All that Dynamo has run through for the graph that it is making."""
    return torch._guards.TracingContext.get_traced_code() or []


def collect_profile(is_on: bool) -> None:
    """Pauses or resumes the host's side of torch's running profiler."""
    torch.autograd._toggle_collection_dynamic(is_on, {torch.profiler.ProfilerActivity.CPU})


def has_leaf_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: Any) -> bool:
    home = sys.modules["torch.optim.optimizer"]
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any((*own, home._global_optimizer_pre_hooks, home._global_optimizer_post_hooks))


def is_unchanged(node: Any, name: str) -> bool:
    """Whether autograd is known to accept the version of what `node` saved under `name`."""
    try:
        return getattr(node, name.removeprefix("_raw"), None) is not None
    except RuntimeError:
        return False


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_transform_target(target: object) -> bool:
    """Whether Dynamo emits `target` to enter or leave a `torch.func` transform."""
    module = getattr(target, "__module__", None) or ""
    return "functorch" in module or module == "torch.autograd.forward_ad"


# Operators and storages


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def tensors_on(tensor: Tensor) -> int:
    """How many tensors lie on the storage of `tensor`, in Python or in C++."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


@cache
def may_write_unseen(op: Any) -> bool:
    """Whether `op` is not aten's, and may change its arguments, perhaps after it has returned."""
    is_custom = type(op) is torch._ops.OpOverload and op.namespace != "aten"
    return is_custom and (op.namespace == "c10d" or op._schema.is_mutable)


def is_overload(op: object) -> bool:
    return type(op) is torch._ops.OpOverload


def is_aten(op: object) -> bool:
    return type(op) is torch._ops.OpOverload and op.namespace == "aten"


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


def new_fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # ours is quicker, and torch's holds on to storages among arguments
    return mode


def active_fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def mark_as_parameter(fake: Any) -> None:
    fake._is_param = True


def is_plain_fake(fake: Any) -> bool:
    return layout_of(fake) is torch.strided and not (fake.dtype.is_complex or fake.is_nested)


def fake_layout(kind: Any, fake: Any) -> Any:
    return tuple.__new__(kind, (fake.shape, fake.stride(), fake.dtype, fake.fake_device))


def _wrap(mode: Any, meta: Tensor, device: torch.device) -> Any:
    """`FakeTensor(mode, meta, device)` takes five times as long as copying a blank one's state."""
    blanks = vars(mode).setdefault("_memsave_blanks", {})
    if device not in blanks:
        blanks[device] = {**vars(FakeTensor(mode, meta, device)), "fake_mode": None}
    fake: Any = Tensor._make_subclass(
        FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
    )
    torch._C._set_throw_on_mutable_data_ptr(fake)
    vars(fake).update(blanks[device], fake_mode=mode)
    return fake


def fake_empty(mode: Any, shape: Any, stride: Any, dtype: Any, device: Any) -> FakeTensor:
    """`torch.empty_strided` in `mode`, without its Python dispatch."""
    with torch._C._DisableTorchDispatch():
        return _wrap(mode, torch.empty_strided(shape, stride, dtype=dtype, device=_META), device)


def _meta_view(base: Tensor, offset: Any, shape: Any, stride: Any, dtype: Any) -> Tensor:
    meta = torch.empty(0, dtype=dtype, device=_META)
    return meta.set_(base.untyped_storage(), offset, shape, stride)


def fake_view(base: Any, offset: int, shape: Any, stride: Any, dtype: Any) -> FakeTensor:
    with torch._C._DisableTorchDispatch():
        return _wrap(
            base.fake_mode, _meta_view(base, offset, shape, stride, dtype), base.fake_device
        )


def run_on_meta(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`func`, with a meta tensor on the storage of the fake tensor that is its first argument."""
    fake = args[0]
    with torch._C._DisableTorchDispatch():
        meta = _meta_view(fake, fake.storage_offset(), fake.shape, fake.stride(), fake.dtype)
        return func(meta, *args[1:], **kwargs)


def allocations(work: Callable[[], Any], on_gpu: bool) -> list[int]:
    """The sizes that this thread allocates, and frees, during `work`, whose result stays alive."""
    autograd, profiler = torch.autograd, torch._C._profiler
    flags = False, True, False, False, False  # only memory
    config = autograd.ProfilerConfig(
        autograd.ProfilerState.CPU, *flags, profiler._ExperimentalConfig()
    )
    autograd._enable_profiler_legacy(config)  # unlike Kineto, it belongs to one thread
    try:
        result = work()
    finally:
        threads = autograd._disable_profiler_legacy()
    del result
    events = (event for events in threads for event in events if event.kind() == "memory_alloc")
    return [event.cuda_memory_usage() if on_gpu else event.cpu_memory_usage() for event in events]


is_profiling = torch._C._autograd._profiler_enabled


# Settings

AUTOCAST_DEVICES = tuple(torch._C._autocast_supported_devices())
_VMAP_MODE: Any = torch._C._parse_dispatch_key("VmapMode")  # as under `is_grads_batched=True`
_SWITCHES = """
    mkldnn_enabled mkldnn_deterministic cudnn_enabled cudnn_deterministic cudnn_benchmark
    nnpack_enabled sdp_priority_order math_sdp_allow_fp16_bf16_reduction
    cublas_allow_fp16_accumulation
"""
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")


def _switch(getter: str, setter: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    get, put = getattr(torch._C, getter), getattr(torch._C, setter)
    return (lambda: tuple(get())) if isinstance(get(), list) else get, put


def _set_precision(backend: str, op: str, value: str) -> None:
    """By inheriting it where that will do, so that the user's wider switches go on working."""
    torch._C._set_fp32_precision_setter(backend, op, "none")
    if torch._C._get_fp32_precision_getter(backend, op) != value:
        torch._C._set_fp32_precision_setter(backend, op, value)


def _set_deterministic(mode: bool) -> None:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


def _forbid_hooks(message: str | None) -> None:
    if message is None:
        torch._C._autograd._saved_tensors_hooks_enable()
    else:
        torch._C._autograd._saved_tensors_hooks_disable(message, False)


why_hooks_are_forbidden = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message

SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    *(_switch(f"_get_{name}", f"_set_{name}") for name in _SWITCHES.split()),
    *(_switch(f"_get_{k}_sdp_enabled", f"_set_sdp_use_{k}") for k in _ATTENTION_KERNELS),
    *(
        (partial(torch._C._get_fp32_precision_getter, *key), partial(_set_precision, *key))
        for key in itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn"))
    ),
    (torch.are_deterministic_algorithms_enabled, _set_deterministic),
    (why_hooks_are_forbidden, _forbid_hooks),
    (
        partial(torch._C._dispatch_tls_is_dispatch_key_included, _VMAP_MODE),
        partial(torch._C._dispatch_tls_set_dispatch_key_included, _VMAP_MODE),
    ),
)
"""How to read and how to set each switch that torch has no plain pair of functions for."""


def layout_settings() -> tuple[Any, ...]:
    """The settings that can change the dtype or the strides of a kernel's results."""
    return torch.get_default_dtype(), torch._C._get_mkldnn_enabled(), torch._C._get_cudnn_enabled()


def default_device() -> torch.device | None:
    """The device of `torch.set_default_device` or `with torch.device(...)`, if one is in effect."""
    if not torch._C._len_torch_function_stack():
        return None
    mode = torch._C._get_function_stack_at(0)
    return mode.device if isinstance(mode, DeviceContext) else None


# Modules

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_TABLES = ("_parameters", "_buffers")
MEMBER_TABLES = (*TENSOR_TABLES, "_modules")
SHARED_TABLES = (*MEMBER_TABLES, "_non_persistent_buffers_set")
GLOBAL_STATE: tuple[tuple[dict[str, Any], tuple[str, ...]], ...] = (
    (vars(nn.modules.module), tuple(f"_global{name}" for name in HOOK_TABLES)),
    (vars(nn.utils.parametrize), ("_cache", "_cache_enabled")),
)
"""The globals of torch that change what calling a module does."""


def hook_tables(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """The tables of every hook that a call of `module` fires, the global ones included."""
    own = [getattr(module, name) for name in HOOK_TABLES]
    return own + [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]


forward_hooks = operator.attrgetter("_forward_hooks")


def has_own_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOK_TABLES)


def call_with_forward(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls `module`, so that its hooks fire and get `module` itself, with another `forward`."""
    own = vars(module).get("forward")

    def put_back() -> None:
        vars(module).pop("forward", None)
        if own is not None:
            vars(module)["forward"] = own

    def once(*args: Any, **kwargs: Any) -> Any:
        put_back()
        return forward(*args, **kwargs)

    vars(module)["forward"] = once
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        put_back()


@contextlib.contextmanager
def replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own, vars(module)["forward"] = vars(module).get("forward"), forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        vars(module).update({"forward": own} if own else {})


def divert_calls(module: nn.Module, to: Callable[..., Any] | None) -> bool:
    """By the means of `module.compile()`, unless they are in use. None ends it."""
    if to is None:
        return bool(vars(module).pop("_compiled_call_impl", None))
    return "_compiled_call_impl" not in vars(module) and not vars(module).update(
        _compiled_call_impl=to
    )


call_undiverted = operator.attrgetter("_call_impl")
RANK_CHECK = "_check_input_dim"


def accepts_rank(norm: NormBase, rank: int) -> bool:
    try:
        norm._check_input_dim(torch.empty([1] * rank, device="meta"))
    except ValueError:
        return False
    return True


def uncompiled(model: Any) -> Any:
    """`model` without the wrapper that `torch.compile` put round it."""
    if isinstance(model, nn.Module):
        return model._modules.get("_orig_mod", model)
    return getattr(model, "_torchdynamo_orig_callable", model)


# fx and Dynamo


def compile_lock() -> Any:
    """Dynamo's own lock. It swaps global state while it compiles, as tracing and analysis do."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def is_compiling_here() -> bool:
    """Whether Dynamo is at work on this thread. Under DDP it runs graphs on fake tensors."""
    return torch._guards.CompileContext.try_get() is not None


def is_fx_tracing() -> bool:
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def autowrap(tracer: torch.fx.Tracer, modules: Iterable[Any]) -> None:
    """Makes `tracer` also look in `modules` for the functions that it records whole."""
    tracer._autowrap_search += modules


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_traced_autograd_function(target: object) -> bool:
    return getattr(target, "__name__", None) == "autograd_function_apply"


def symbols_in(example: Any) -> set[Any]:
    """Those in the sizes of one of Dynamo's example tensors, or in the value of a number."""
    if isinstance(example, Tensor):
        has_strides = layout_of(example) is torch.strided and not example.is_nested
        parts = *example.shape, *(example.stride() if has_strides else ())
        return set().union(*(symbols_in(part) for part in parts if type(part) is not int))
    if isinstance(example, tuple | list):
        return set().union(*map(symbols_in, example))
    return set(example.node.expr.free_symbols) if hasattr(example, "node") else set()


def formulas_of(example: Any) -> tuple[Any, ...]:
    """Of the sizes and then the strides of an example tensor, or of the value of an integer."""
    parts: Any = (*example.shape, *example.stride()) if isinstance(example, Tensor) else [example]
    return tuple(part if type(part) is int else part.node.expr for part in parts)


def size_symbols(graph: torch.fx.Graph) -> set[Any]:
    examples = (node.meta.get("example_value") for node in graph.nodes)
    return symbols_in([item for item in examples if isinstance(item, Tensor | tuple | list)])


def ends_in_graph_break(module: torch.fx.GraphModule) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)


def ends_in_branch(module: torch.fx.GraphModule) -> bool:
    """Whether Dynamo ended this graph at a branch on a tensor's value."""
    reason = getattr(getattr(module, "compile_subgraph_reason", None), "reason", "")
    return "generic_jump" in reason or "Data-dependent branching" in reason


def break_stack(module: torch.fx.GraphModule) -> list[tuple[str, int]]:
    """The files and lines at which Dynamo ended this graph, innermost first; none at a return."""
    stack = getattr(getattr(module, "compile_subgraph_reason", None), "user_stack", [])
    return [(f.filename, f.lineno) for f in reversed(stack)] * ends_in_graph_break(module)


def recompile_limits_hit() -> int:
    reasons = torch._dynamo.utils.counters["unimplemented"]
    return sum(count for why, count in reasons.items() if "recompile limit" in why.lower())


def cache_entries(code: Any) -> int:
    return len(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)) if code else 0


def is_at_recompile_limit(function: Callable[..., Any]) -> bool:
    entries = cache_entries(getattr(function, "__code__", None))
    return entries >= torch._dynamo.config.recompile_limit


def is_dynamo_checkpoint(target: object) -> bool:
    return getattr(target, "__name__", None) == "tag_activation_checkpoint"


def checkpoint_context(body: torch.fx.GraphModule) -> dict[str, Any]:
    """The `context_fn` argument of a user's checkpoint, which Dynamo moves to its body."""
    context_fn = body.meta.get("_checkpoint_context_fn")
    return {} if context_fn is None else {"context_fn": context_fn}


def called_module(frame: FrameType) -> nn.Module | None:
    """The module that `frame` is calling, if it is a frame of `Module.__call__`."""
    if frame.f_code in (nn.Module._wrapped_call_impl.__code__, nn.Module._call_impl.__code__):
        return frame.f_locals["self"]
    return None


def enters_compiled_code(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def capturing_more() -> contextlib.AbstractContextManager[None]:
    """Lets Dynamo put a recurrent layer in a graph, as the one op that it is.

    Nor need it cut a graph at DDP's buckets, since our backward yields each gradient as it is made.
    """
    return torch._dynamo.config.patch(allow_rnn=True, optimize_ddp=False)


# Inductor, which takes seconds to import


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def inductor_modes() -> tuple[str, ...]:
    from torch._inductor import list_mode_options

    return tuple(list_mode_options())


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def inductor(module: torch.fx.GraphModule, layouts: Iterable[Any], mode: str | None) -> Any:
    from torch._inductor import compile, list_mode_options
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    options = list_mode_options(mode or "default") | {
        # A CUDA graph writes each run over the last, and one kernel serves many layers.
        "triton.cudagraphs": False,
        # A norm's output reads five tensors, but four are tiny: storing it would cost a pass.
        "realize_reads_threshold": 5,
    }
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())  # without which the cache on disk is skipped
    inputs: list[Any] = [fake_empty(fake_mode, *layout) for layout in layouts]
    with torch.no_grad():
        return compile(copy.deepcopy(module), inputs, options)
