"""PyTorch's own samples, for every op and module that has a rule."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("expecttest")  # which the samples import

from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import memsave_fx
from memsave_fx import ops
from memsave_fx.capture.symbolic import Arguments, capture
from memsave_fx.ir.plan import Candidate, Kind, Plan
from memsave_fx.options import Options
from memsave_fx.passes.rules import RULES, rule_for
from memsave_fx.runtime.module import emit
from tests.helpers import Net, assert_same, fresh, loss_of, step, swaps_in

REPLACEMENTS = {op: new for rule in RULES for op, new in rule.replacements.items()}
REPLACEMENTS["clamp_min"] = lambda x, bound: ops.clamp_bitmask(x, min=bound)
REPLACEMENTS["clamp_max"] = lambda x, bound: ops.clamp_bitmask(x, max=bound)


def op_name(info):
    return info.name.removeprefix("nn.functional.").removeprefix("fft.")


OPS = [i for i in op_db if op_name(i) in REPLACEMENTS and i.variant_test_name != "without_cudnn"]
LAYERS = ("Conv", "Linear", "BatchNorm", "ReLU", "LeakyReLU", "Hardtanh", "MaxPool", "AvgPool")
LAYERS += ("AdaptiveAvgPool", "ReflectionPad", "ReplicationPad", "ZeroPad")
MODULES = [info for info in module_db if info.module_cls.__name__.startswith(LAYERS)]
MODULES = [info for info in MODULES if not info.name.endswith("Loss")]
MOST_SAMPLES = 60


def test_every_replacement_has_samples():
    assert {op_name(info) for info in OPS} >= REPLACEMENTS.keys()


def results(function, sample, trained):
    values = [t.detach().clone() if torch.is_tensor(t) else t for t in (sample.input, *sample.args)]
    kwargs = {k: v.detach().clone() if torch.is_tensor(v) else v for k, v in sample.kwargs.items()}
    tensors = [t for t in (*values, *kwargs.values()) if torch.is_tensor(t)]
    originals = (sample.input, *sample.args, *sample.kwargs.values())
    may_train = [t.requires_grad for t in originals if torch.is_tensor(t)]
    leaves = [t.requires_grad_() for i, t in enumerate(tensors) if may_train[i] and trained(i)]
    if not leaves:
        return None
    torch.manual_seed(0)
    output = function(values[0].clone(), *values[1:], **kwargs)
    loss = loss_of(output)
    first = torch.autograd.grad(loss, leaves, retain_graph=True, allow_unused=True)
    main = output[0] if isinstance(output, tuple) else output
    squares = (main * main.conj()).real.sum()
    again = torch.autograd.grad(squares, leaves, create_graph=True, allow_unused=True)
    penalty = loss_of(again)
    second = torch.is_tensor(penalty) and torch.autograd.grad(penalty, leaves, allow_unused=True)
    return output, first, again, second, tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("info", OPS, ids=lambda info: info.full_name)
def test_op_gives_eagers_bits_in_two_derivatives(info, dtype, device):
    if dtype not in info.supported_backward_dtypes(device):
        pytest.skip("torch does not support it")
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    assert samples
    # These kernels add with atomics on a GPU, so that eager differs from itself.
    is_atomic = device == "cuda" and ("pool" in info.name or "pad" in info.name)
    compare = partial(torch.testing.assert_close, equal_nan=True) if is_atomic else assert_same
    for sample in samples[:: 1 + len(samples) // MOST_SAMPLES]:
        for trained in (lambda i: i == 0, lambda i: i == 1, lambda i: i != 1):
            expected = results(getattr(F, op_name(info), info.op), sample, trained)
            compare(results(REPLACEMENTS[op_name(info)], sample, trained), expected)


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("info", MODULES, ids=lambda info: info.name)
def test_module_trains_as_in_eager_with_every_swap_forced(info, training):
    samples = info.module_inputs_func(info, "cpu", torch.float32, True, training)
    swapped = []
    for sample in samples[:: 1 + len(samples) // 6]:
        made, called = sample.constructor_input, sample.forward_input
        layer = info.module_cls(*made.args, **made.kwargs).train(training).requires_grad_(False)
        model = Net(lambda self, x: self.layer(x * 2), layer=layer)
        inputs = fresh((*called.args, *called.kwargs.values()))
        eager = copy.deepcopy(model)
        lean = memsave_fx.rewrite(model, inputs)
        graph = capture(lean._rewriter.model, Arguments(inputs, {}), lean._rewriter.options).graph
        swaps = (Candidate(Kind.SWAP, (n.name,)) for n in graph.body.nodes if rule_for(n))
        forced = emit(graph, Plan(tuple(swaps)), Options())
        swapped.append(bool(swaps_in(forced.graph)))
        for run in (lean, forced):
            assert_same(step(run, model, inputs), step(eager, eager, inputs))
    assert any(swapped)
