"""Tracing may lose an optimisation, and nothing else."""

import contextlib
import copy
import functools
import logging
import math
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memsave_fx
from memsave_fx.capture.handlers import _lines_in
from memsave_fx.meter import peak_bytes
from memsave_fx.runtime import runner
from tests.helpers import assert_same
from tests.loops import programs
from tests.models import language_model
from tests.steps import mlp


@pytest.fixture(params=["step", "backend"])
def lean(request):
    """Takes a function that returns a loss, and gives one that also runs backward."""

    def through_backend(function, **options):
        compiled = torch.compile(function, backend="memsave", options=options)
        return lambda *args: compiled(*args).backward()

    return memsave_fx.step if request.param == "step" else through_backend


def eager(function):
    return lambda *args: function(*args).backward()


def outcome(wrap, body, sizes=(8, 8, 8), between=lambda model: None):
    """`body` takes a model, a list that it may add to, and an input."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    model, notes = mlp(2, 16), []
    train = wrap(lambda x: body(model, notes, x).square().sum())
    for size in sizes:
        train(torch.randn(size, 16, requires_grad=True))
        between(model)
    draws = torch.rand(1), np.random.rand(), random.random()
    return [w.grad for w in model.parameters()], model.state_dict(), notes, draws


def left_to_eager(is_left=True):
    warns = pytest.warns(UserWarning, match="memsave cannot see into a function")
    return warns if is_left else contextlib.nullcontext()


def check(lean, body, **how):
    assert_same(outcome(lean, body, **how), outcome(eager, body, **how))


@pytest.mark.parametrize(
    "name",
    [
        *("numpy_draws", "python_draws", "cached_draw", "asks_if_traced", "kernel_error_caught"),
        *("tracer_error", "counting_checkpoint", "penalty", "detached_penalty", "tensor_hook"),
        *("raises", "cached_number", "reversed_gradient"),
    ],
)
@pytest.mark.parametrize("way", ["step", pytest.param("backend", marks=pytest.mark.slow)])
def test_what_dynamo_would_change(name, way, tmp_path, graphs):
    program = programs.Program(
        0, ["plain", name, "plain"], [], "sgd", 1, None, None, [8, 12, 8], way, True, "none", False
    )
    with left_to_eager(name in ("kernel_error_caught", "tracer_error")):
        assert_same(programs.run(program, tmp_path)[0], programs.run(program)[0])
    assert graphs


def test_the_backends_first_trace_is_held_to_eager_too(lean, graphs):
    check(lean, lambda model, _, x: model(x * torch.from_numpy(np.random.rand(16)).float()))
    assert graphs


def test_a_constant_from_numpy_needs_no_break(graphs):
    check(memsave_fx.step, lambda model, _, x: model(x / np.sqrt(16)), sizes=[8])
    assert len(graphs) == 1


def test_a_tensor_of_numpys_constant_has_its_dtype(graphs):
    check(memsave_fx.step, lambda model, _, x: model(x) * torch.tensor([np.log(3.0)]), sizes=[8])
    assert graphs


def test_a_generator_that_has_not_started_is_advanced(lean):
    def run(wrap):
        numbers = (lambda: (yield from (1, 2, 3)))()
        return outcome(wrap, lambda model, _, x: model(x) * next(numbers))

    assert_same(run(lean), run(eager))


@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_a_lazy_module_draws_its_weights_in_eagers_order(budget, graphs):
    def run(is_lean):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(), nn.LazyLinear(8), nn.LazyLinear(8))
        optimizer, loss = torch.optim.Adam(model.parameters()), lambda x: model(x).sum()
        train = memsave_fx.step(loss, optimizer=optimizer, budget=budget)
        for x in torch.ones(2, 4, 8):
            train(x) if is_lean else (loss(x).backward(), optimizer.step(), optimizer.zero_grad())
        return model.state_dict(), [*optimizer.state.values()]

    assert_same(run(True), run(False))
    assert len(graphs) == 1


def test_a_warning_shows_a_tensor_as_it_was(lean, log):
    def body(model, _, x):
        total = torch.zeros(())
        logging.getLogger("memsave_fx.user").warning("at %s", total)
        return model(x) * total.add_(1)

    outcome(lean, body, sizes=[8])
    assert "at tensor(0.)" in log


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except RuntimeError:
        pass


class Forgiving:
    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        return kind is not None


@pytest.mark.parametrize("manager", [forgiving, Forgiving])
def test_a_context_manager_may_catch_a_kernels_error(manager, lean):
    def body(model, _, x):
        with manager():
            x = x * torch.linalg.cholesky(-torch.ones(1, 1))
        return model(x)

    with left_to_eager():
        check(lean, body)


def test_a_reentrant_checkpoint_runs_without_gradients(lean):
    def body(model, _, x):
        return checkpoint(lambda x: model(x) * (1 + torch.is_grad_enabled()), x, use_reentrant=True)

    check(lean, body)


def test_an_unused_output_of_a_function_may_get_no_gradient(lean):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 1, x * 2

        @staticmethod
        def backward(ctx, first, second):
            return first if second is None else first * 3

    check(lean, lambda model, _, x: Pair.apply(model(x))[0])


def test_a_library_model_keeps_its_eager_algorithm(graphs):
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(hidden_size=8, num_hidden_layers=1, vocab_size=16)
    model, tokens = transformers.MambaForCausalLM(config), torch.randint(16, (2, 4))
    twin = copy.deepcopy(model)
    memsave_fx.step(lambda: model(tokens, labels=tokens).loss, skip="tile")()
    twin(tokens, labels=tokens).loss.backward()
    assert_same(*([w.grad for w in m.parameters()] for m in (model, twin)))
    assert graphs and not any("associative_scan" in graph.code for graph in graphs)


def test_a_backend_that_is_wrapped_warns():
    wrapped = functools.partial(torch._dynamo.lookup_backend("memsave"))
    with pytest.warns(UserWarning, match="called through another function"):
        torch.compile(lambda x: x + 1, backend=wrapped)(torch.ones(1))


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_that_is_added_later(lean, is_global, graphs):
    def halve(module, args, output):
        return output * 0.5 if isinstance(module, nn.Tanh) else None

    def run(wrap):
        with contextlib.ExitStack() as hooks:
            everywhere = nn.modules.module.register_module_forward_hook
            add = lambda m: (everywhere if is_global else m[1].register_forward_hook)(halve)
            body = lambda model, _, x: model(x)
            return outcome(wrap, body, between=lambda m: hooks.enter_context(add(m)))

    assert_same(run(lean), run(eager))
    assert graphs


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.x**2 * grad


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.result = x.exp()
        return ctx.result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.result


class Nested(torch.autograd.Function):
    """Its backward is a function with a backward of its own."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * detached(*ctx.saved_tensors)


detached = programs.Detached.apply


class Scaled(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor * math.pi, None


class Annealed(Scaled):
    @staticmethod
    def backward(ctx, grad):
        return grad * Annealed.strength, None


@pytest.mark.parametrize("kind", [Scaled, Annealed])
def test_a_backward_is_captured_unless_it_reads_what_may_change(kind, graphs):
    def body(model, _, x):
        Annealed.strength = 1.0
        output = kind.apply(model(x), model[0].in_features)
        Annealed.strength = 0.5
        return output

    check(memsave_fx.step, body, sizes=[8])
    assert any("autograd_function" in graph.code for graph in graphs) == (kind is Scaled)


@pytest.mark.parametrize("kind", [programs.Swish, Cube, Exp, Nested])
def test_second_derivatives_of_an_autograd_function(kind, graphs):
    def body(model, _, x):
        (slope,) = torch.autograd.grad(kind.apply(model(x)).sum(), x, create_graph=True)
        return slope

    with left_to_eager(kind is Exp):
        check(memsave_fx.step, body, sizes=[8])
    is_captured = any("autograd_function" in graph.code for graph in graphs)
    assert is_captured == (kind in (programs.Swish, Cube))


def test_a_backward_sees_a_later_change_to_a_list_that_the_step_made(lean):
    def body(model, _, x):
        output = programs.Reversed.apply(model(x), strength := [1.0])
        strength[0] = 0.5
        return output

    check(lean, body, sizes=[8])


def test_a_checkpoint_that_puts_state_back_is_captured(graphs):
    class Flag:
        def __init__(self):
            self.value = None

    def flagged(model, x):
        flag.value = [x]
        x = model(flag.value[0])
        flag.value = None
        return x

    flag = Flag()
    check(memsave_fx.step, lambda m, _, x: checkpoint(flagged, m, x, use_reentrant=False))
    assert len(graphs) == 3


def test_a_checkpoint_that_adds_to_a_list_does_so_twice(lean):
    def body(model, notes, x):
        return checkpoint(lambda x: (notes.append(1), model(x))[1], x, use_reentrant=False)

    check(lean, body)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_runs_to_its_end_and_needs_a_gradient_to_come_in(graphs):
    def counted(model, x):
        x = model(x)
        model.count.add_(1)
        return x + 1

    def body(model, _, x):
        unreached = checkpoint(model[0], x.detach(), use_reentrant=True)
        return unreached + checkpoint(functools.partial(counted, model), x, use_reentrant=True)

    def run(wrap):
        model = mlp(2, 16)
        model.register_buffer("count", torch.zeros(()))
        wrap(lambda x: body(model, None, x).sum())(torch.ones(8, 16, requires_grad=True))
        return model.count, [weight.grad for weight in model.parameters()]

    torch.manual_seed(0)
    found = run(memsave_fx.step)
    torch.manual_seed(0)
    assert_same(found, run(eager))
    assert any("user_checkpoint" in graph.code for graph in graphs)


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        torch._dynamo.graph_break()
        return result


def test_a_subclass_that_breaks_the_graph(lean):
    check(lean, lambda model, _, x: model(x.as_subclass(Tagged)).square().mean(0))


def test_a_trace_that_fails_leaves_its_code_under_the_budget(remade, log):
    model = mlp(16)
    loss_of = lambda x: programs.tracer_error(None, model, x).square().mean()
    budget = peak_bytes(lambda: loss_of(torch.randn(1000, 64)).backward()) // 2
    train = memsave_fx.step(loss_of, budget=budget)
    for rows in (990, 1000, 980, 970):
        x = torch.randn(rows, 64)
        model.zero_grad()
        assert peak_bytes(functools.partial(train, x)) <= budget
    assert remade
    assert any("`tracer_error`" in line and "runs as in eager" in line for line in log)


def test_a_fault_in_planning_loses_only_the_savings(monkeypatch, remade):
    def broken(*_):
        raise IndexError("a fault")

    monkeypatch.setattr(runner, "plan_graph", broken)
    model, x = mlp(16), torch.randn(1024, 64)
    twin = copy.deepcopy(model)
    budget = peak_bytes(lambda: twin(x).sum().backward()) // 2
    with pytest.warns(UserWarning, match="leaves a graph.*IndexError: a fault"):
        assert peak_bytes(memsave_fx.step(lambda: model(x).sum(), budget=budget)) <= budget
    assert_same(*([w.grad for w in m.parameters()] for m in (model, twin)))
    assert remade


def test_a_mistake_is_eagers_error_and_the_next_call_is_rewritten(lean, graphs):
    model = mlp(2)
    train = lean(lambda x: model(x).sum())
    with pytest.raises(RuntimeError, match=r"^(addmm: )?mat1 and mat2 shapes cannot be multiplied"):
        train(torch.ones(8, 3))
    graphs.clear()
    train(torch.ones(8, 64))
    assert len(graphs) == 1


def test_a_function_is_traced_again_after_several_mistakes(graphs, capfd):
    model = mlp(2)
    train = memsave_fx.step(lambda x: model(x).sum())
    with pytest.warns(UserWarning, match=r"`<lambda>` at .*test_as_eager.py:\d+ runs as in eager"):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="mat1 and mat2"):
                train(torch.ones(8, 3))
    graphs.clear()
    for _ in range(8):
        train(torch.ones(8, 64))
    assert graphs
    assert "failed while attempting" not in capfd.readouterr().err


def test_fullgraph_still_refuses_a_break():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: print(x), backend="memsave", fullgraph=True)(torch.ones(1))


def test_other_backends_are_traced_as_before():
    asks = lambda x: x + torch.compiler.is_compiling()
    assert torch.compile(asks, backend="memsave")(torch.zeros(())) == 0
    assert torch.compile(asks, backend="eager")(torch.zeros(())) == 1


@pytest.mark.parametrize(
    ("handler", "may_recover"),
    [
        ("except RuntimeError: pass", True),
        ("except: pass", True),
        ("except (KeyError, torch.OutOfMemoryError): pass", True),
        ("except Exception:\n  if a: return\n  raise", True),
        ("except Exception:\n  a()\n  raise", False),
        ("except (KeyError, AttributeError): pass", False),
        ("finally: pass", False),
    ],
)
def test_which_handlers_may_recover_from_a_kernel(handler, may_recover):
    assert _lines_in(f"try:\n  a()\n{handler}") == ({2} if may_recover else set())
    assert _lines_in("with contextlib.suppress(Exception):\n  a()") == {2}


def attention_calls(run):
    with torch.profiler.profile(record_shapes=True) as seen:
        run()
    events = (e for e in seen.events() if e.name == "aten::scaled_dot_product_attention")
    return {(tuple(e.input_shapes[1]), tuple(e.input_shapes[3])) for e in events}


def test_attention_gets_a_mask_only_where_eager_makes_one(graphs):
    model = language_model(words=50, num_attention_heads=4, num_hidden_layers=1)
    twin, loss = copy.deepcopy(model), lambda m, **batch: m(**batch).loss
    train = memsave_fx.step(functools.partial(loss, model))
    padded, packed = torch.ones(2, 24, dtype=torch.long), torch.arange(24).repeat(2, 1) % 12
    padded[0, :5] = 0
    kinds = [
        {"attention_mask": torch.ones_like(padded)},
        {"attention_mask": padded},
        {"attention_mask": torch.ones(2, 20, dtype=torch.long)},
        {"position_ids": torch.arange(24).repeat(2, 1)},
        {"position_ids": packed},
    ]
    for extra in (*kinds, *kinds):
        tokens = torch.randint(3, 50, next(iter(extra.values())).shape)
        batch = {"input_ids": tokens, "labels": tokens, **extra}
        expected = attention_calls(lambda b=batch: loss(twin, **b).backward())
        graphs.clear()
        train(**batch)
        assert len(graphs) == 1
        assert attention_calls(functools.partial(train, **batch)) == expected
        loss(twin, **batch).backward()
        assert_same(*([w.grad for w in m.parameters()] for m in (model, twin)))


@pytest.mark.slow
def test_a_long_row_takes_no_more_than_its_checkpoints():
    model, tokens = language_model(words=50), torch.randint(50, (1, 4096))
    with warnings.catch_warnings(action="ignore"):
        model.gradient_checkpointing_enable()
    loss = lambda: model(input_ids=tokens, labels=tokens).loss
    most, train = peak_bytes(eager(loss)), memsave_fx.step(loss)
    train()
    model.zero_grad()
    assert peak_bytes(train) <= most


def test_an_exclude_that_matches_nothing_is_named():
    model, calls = nn.ModuleDict({"encoder": mlp(1)}), []
    loss = lambda x: (calls.append(1), model["encoder"](x).sum())[1]
    with pytest.raises(memsave_fx.MemsaveError, match=r"'encodr'.*such as: encoder"):
        memsave_fx.step(loss, exclude="encodr")(torch.ones(64))
    assert not calls
