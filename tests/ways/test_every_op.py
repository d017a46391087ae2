"""Every op and module of torch's own samples, in training mode, with all that it saves replayed.

The quick tests take the ops that draw, or save what they have yet to fill. The rest are slow.
"""

import copy
import warnings
from itertools import islice

import pytest
import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.helpers import assert_same, fresh, loss_of

QUICK = """
    nn_functional_rrelu nn_functional_instance_norm nn_functional_batch_norm nn_functional_dropout
    nn_functional_alpha_dropout nn_functional_fractional_max_pool2d nn_functional_embedding_bag
    nn_functional_logsigmoid nn_functional_nll_loss nn_functional_multilabel_margin_loss
    nn_functional_scaled_dot_product_attention normal nn_LSTM nn_GRU nn_InstanceNorm1d
    nn_TransformerEncoderLayer
"""
# Eager itself refuses these, on dense copies of their inputs or with our loss.
UNFIT = ("sparse_sampled_addmm", "sparse_mm_reduce", "as_strided_partial_views", "to_sparse")
UNFIT += ("svd_lowrank", "pca_lowrank")
OTHER_FORMULA = ("masked_fill", "prod", "masked_prod")  # in backward, under any dispatch mode


def cases(infos):
    return [
        pytest.param(i, id=i.formatted_name, marks=[pytest.mark.slow] * is_slow)
        for i in infos
        for is_slow in [i.formatted_name not in QUICK.split()]
    ]


class Opaque(nn.Module):
    def __init__(self, call, sample):
        super().__init__()
        self.call, self.sample = call, lambda: sample

    def forward(self, *tensors):
        supply = iter(tensors if tensors[0].dim() >= 0 else ())
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(supply), self.sample())
        outputs = tree_leaves(self.call(*args, **kwargs))
        return [t.abs() if t.is_complex() else t for t in outputs if torch.is_tensor(t)][:3]


class Between(nn.Module):
    """Cheap ops on both sides, so that the inputs and the results of `op` are replayed too."""

    def __init__(self, op, count):
        super().__init__()
        self.op, self.count = op, count

    def forward(self, *tensors):
        outputs = self.op(*(tensor.clone() for tensor in tensors))
        return [outputs[i] * outputs[i] for i in range(self.count)]


def results(run, model, inputs):
    inputs = fresh(inputs)
    torch.manual_seed(1)
    outputs = run(*inputs)
    if torch.is_tensor(loss := loss_of(outputs)):
        loss.backward()
    leaves = *inputs, *model.parameters()
    return outputs, [t.grad for t in leaves], [*model.buffers()], torch.rand(3)


def check(way, call, args, kwargs, is_exact=True):
    """Whether anything was replayed."""
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    if not inputs or any(t.layout != torch.strided or 0 in t.stride() for t in inputs):
        return False
    op = Opaque(call, (args, kwargs))
    model = Between(op, len(op(*(tensor.clone() for tensor in fresh(inputs)))))
    eager = Between(Opaque(copy.deepcopy(call), (args, kwargs)), model.count)
    try:
        expected = results(eager, eager, inputs)
    except RuntimeError:  # eager has no backward for this sample
        return False
    way.graphs.clear()
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("always", "memsave left part")  # an op that needs values
        found = results(way(model, *inputs, budget="min"), model, inputs)
    assert not (way.recomputed and any(str(w.message).startswith("memsave") for w in said))
    (assert_same if is_exact else torch.testing.assert_close)(found, expected)
    return bool(way.recomputed)


def spread(samples, count):
    samples = list(islice(samples, 100))
    return samples[:: 1 + len(samples) // count]


@pytest.fixture(params=["planned", "evicting"])
def replaying(request):
    if request.param == "evicting":
        return request.getfixturevalue("evict_everything")
    request.getfixturevalue("replay_everything")
    return request.getfixturevalue("rewrite")


@pytest.mark.parametrize(
    "info", cases(op for op in op_db if op.supports_autograd and op.formatted_name not in UNFIT)
)
def test_op(replaying, info):
    if torch.float32 not in info.supported_backward_dtypes("cpu"):
        pytest.skip("has no float32 gradient")
    # Random ops come wrapped in a call that seeds the generator.
    name = info.name.removeprefix("nn.functional.")
    is_seeded = "wrapper_set_seed" in getattr(getattr(info.op, "__code__", None), "co_names", ())
    home = nn.functional if name != info.name else torch
    call = getattr(home, name, info.op) if is_seeded else info.op
    samples = spread(info.sample_inputs("cpu", torch.float32, requires_grad=True), 6)
    is_exact = replaying.name != "evicting" or info.formatted_name not in OTHER_FORMULA
    replayed = [check(replaying, call, (s.input, *s.args), s.kwargs, is_exact) for s in samples]
    assert any(replayed) or info.formatted_name not in QUICK


@pytest.mark.parametrize("info", cases(m for m in module_db if not m.is_lazy))
def test_module(replaying, info):
    if replaying.name == "evicting" and info.module_cls in (nn.RNN, nn.GRU):
        pytest.skip("with nothing kept, each step in time would replay all those before it")
    replayed = []
    for sample in spread(info.module_inputs_func(info, "cpu", torch.float32, True, True), 3):
        made, called = sample.constructor_input, sample.forward_input
        layer = info.module_cls(*made.args, **made.kwargs).float().train()
        replayed.append(check(replaying, layer, called.args, called.kwargs))
    assert any(replayed) or info.formatted_name not in QUICK
