"""`explain`."""

import copy
import gc
import json
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import memsave_fx
from memsave_fx import MemsaveError, explain
from memsave_fx.meter import peak_bytes
from tests import models
from tests.helpers import Net, assert_same, frozen, frozen_cnn, image, step_peak


@pytest.fixture(params=["backend", "rewrite"])
def capture(request):
    return request.param


def mlp(width=256):
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    return frozen(nn.Sequential(*layers, nn.Linear(width, 1)))


def test_predicts_the_measured_peaks(way):
    model, x = mlp(), image(512, 256)
    report = explain(model, (x,), capture=way.name)
    with torch.no_grad():
        floor = peak_bytes(lambda: model(x))
    measured = step_peak(model, model, x), step_peak(way(model, x), model, x), floor
    assert (report.eager_peak, report.peak, report.no_grad_peak) == pytest.approx(
        measured, rel=0.03
    )
    assert report.no_grad_peak < report.peak < 0.6 * report.eager_peak


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn, self.act, self.head = frozen_cnn(), nn.ReLU(), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.head(self.act(self.cnn(x)))


def test_says_what_became_of_each_storage_and_where_it_is_made(capture):
    report = explain(Model(), (image(),), capture=capture, skip="pad", exclude="cnn.5")
    rows = {row.module: row for row in reversed(report.storages)}
    assert (rows["cnn.0"].action, rows["cnn.0"].bytes) == ("dropped", 4 * 8 * 19 * 21 * 4)
    assert rows["cnn.1"].action == "compressed"
    assert (rows["act"].action, rows["act"].reason) == ("kept", "conv2d in head needs its values")
    assert rows["act"].source == f"{__file__}:{Model.forward.__code__.co_firstlineno + 1}"
    assert "the rule `pad` is off" in str(report)
    assert "is excluded" in str(report)
    sizes = [row.bytes for row in report.storages]
    assert sizes == sorted(sizes, reverse=True)


def test_to_dict_is_json_with_these_keys(capture):
    data = explain(Model(), image(), capture=capture).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert data.keys() >= {"eager_peak", "peak", "no_grad_peak", "storages", "notes", "stopped"}
    assert data["storages"][0].keys() >= {
        *("bytes", "shape", "dtype", "module", "source", "op", "action", "reason")
    }


def test_model_too_big_to_train(capture):
    with torch.device("meta"):
        model, x = mlp(2**17), image(2**20, 2**17)
    report = explain(model, (x,), capture=capture)
    assert report.eager_peak > 2**41 > report.peak
    assert "TiB" in str(report)


def test_runs_nothing_real_and_changes_nothing(capture):
    model, calls = nn.Sequential(nn.Dropout(), Model()).train(), []
    model[1].act.register_forward_hook(lambda *_: calls.append(1))
    x = image(1, 3, 512, 512).expand(64, -1, -1, -1)
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert peak_bytes(lambda: explain(model, (x,), capture=capture)) < 2**20
    assert_same((model.state_dict(), torch.get_rng_state()), (state, stream))
    assert calls == []
    assert model[1].head.weight.grad is None


def test_loss_fn_counts_and_its_parameters_get_no_gradient(capture):
    model, x, head = mlp(), image(512, 256), nn.Linear(1, 4096)
    loss_fn = lambda y: F.cross_entropy(head(y), torch.zeros(512, dtype=torch.long))
    report = explain(model, (x,), loss_fn=loss_fn, capture=capture)
    assert report.eager_peak == pytest.approx(
        peak_bytes(lambda: loss_fn(model(x)).backward()), 0.03
    )
    head.zero_grad()
    explain(model, (x,), loss_fn=loss_fn, capture=capture)
    assert head.weight.grad is None


def branch(_, x):
    return x * 2 if x.sum() > 0 else x


BRANCH = f"test_explain.py:{branch.__code__.co_firstlineno + 1}"


def test_reports_as_far_as_a_branch_on_a_value():
    model = Net(lambda m, x: m.b(m.a(x)), a=frozen_cnn(), b=Net(branch))
    report = explain(model, (image(),))
    assert BRANCH in report.stopped
    assert BRANCH in str(report)
    assert any(row.module == "a.0" and row.action == "dropped" for row in report.storages)
    assert 0 < report.peak < report.eager_peak


def test_names_an_opaque_module_and_its_line():
    x = image(4, 3, 67, 69)  # whose activations outweigh any workspace that was measured earlier
    report = explain(nn.Sequential(Net(branch), frozen_cnn()), (x,), capture="rewrite")
    assert any("`0` is left whole" in note and BRANCH in note for note in report.notes)
    assert report.peak < report.eager_peak


def test_storages_outside_every_graph_are_listed():
    hidden = torch.compiler.disable(lambda x: (x * 2).sin())
    report = explain(Net(lambda m, x: m.cnn(hidden(x)), cnn=frozen_cnn()), (image(),))
    assert any("outside" in row.reason and row.shape == (4, 3, 19, 21) for row in report.storages)


def test_hooks_run_when_the_model_depends_on_them():
    features = {}
    model = Net(lambda m, x: m.cnn(x).sum() + features["act"].sum(), cnn=frozen_cnn())
    model.cnn[5].register_forward_hook(lambda m, args, output: features.update(act=output))
    assert explain(model, (image(),)).stopped is None
    assert features == {}


def test_does_not_use_up_the_models_recompiles(backend):
    model = Net(lambda m, x: m.op(x * 2) * 2, op=nn.ReLU())
    for batch in range(1, 11):
        assert explain(model, (image(batch, 64),)).storages[0].action == "compressed"
    backend.check(model, image(), swaps={"relu_bitmask"})


@pytest.mark.slow
def test_language_model_with_a_graph_break_and_its_own_loss():
    config = transformers.GPT2Config(
        n_layer=2, n_embd=64, n_head=2, vocab_size=999, use_cache=False
    )
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(99, (4, 128))
    report = explain(model, (), {"input_ids": tokens, "labels": tokens})
    measured = peak_bytes(lambda: model(input_ids=tokens, labels=tokens).loss.backward())
    assert report.stopped is None
    assert report.eager_peak == pytest.approx(measured, rel=0.1)
    assert any(row.module.startswith("transformer.h.1") for row in report.storages)


def test_unknown_capture():
    with pytest.raises(MemsaveError, match="backend, rewrite"):
        explain(Model(), (image(),), capture="export")


def test_plot_shows_both_curves_and_the_budget(capture, tmp_path):
    model, x = models.chain()
    report = explain(model, (x,), capture=capture, budget="60%")
    eager, lean, budget = report.plot(tmp_path / "memory.png").axes[0].lines
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")
    assert max(lean.get_ydata()) <= budget.get_ydata()[0] == report.budget / 2**20
    assert max(eager.get_ydata()) == report.eager_peak / 2**20


def test_says_what_to_do_about_an_lstm():
    model = Net(lambda m, x: m.lstm(x.relu())[0].tanh() * 2, lstm=nn.LSTM(8, 8))
    assert "LSTM in `lstm`" in str(explain(model, (image(40, 5, 8),)))


def test_transformers_checkpointing_is_captured():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, use_cache=False)
    model = transformers.GPT2Model(config)
    model.gradient_checkpointing_enable()
    report = explain(model, (torch.ones(2, 4).long(),))
    assert not any("Dynamo" in note for note in report.notes)
    assert report.peak <= report.eager_peak


def test_says_what_to_do_about_the_recompile_limit():
    class Scaled(nn.Linear):
        def forward(self, x, name):
            return super().forward(x) * len(name)

    model, x = Scaled(21, 2), image()
    train = memsave_fx.step(lambda name: model(x, name).sum())
    with torch._dynamo.config.patch(recompile_limit=2):
        for length in range(3):
            train("a" * length)
            assert ("TORCH_LOGS=recompiles" in str(train.report)) == (length == 2)


@pytest.mark.slow
def test_prediction_does_not_wait_for_the_garbage_collector(request):
    """Compiling a T5 leaves a cycle that holds its logits, which a step drops before backward."""
    sizes = {"d_model": 128, "d_kv": 16, "d_ff": 512, "num_layers": 1, "vocab_size": 2000}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    model, tokens = transformers.T5ForConditionalGeneration(config), torch.randint(200, (2, 32))
    batch, lean = {"input_ids": tokens, "labels": tokens}, torch.compile(model, backend="memsave")
    lean(**batch).loss.backward()
    model.zero_grad()
    measured = peak_bytes(lambda: lean(**batch).loss.backward())
    model.zero_grad()
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(100, 1, 10**9)  # objects soon grow old, and old ones are never collected
    assert explain(model, (), batch).peak == pytest.approx(measured, rel=0.03)
