"""`explain` on a Transformers `Trainer`, and what `attach` makes of its arguments."""

import pytest
import torch
import transformers

import memsave_fx
from tests.helpers import assert_same
from tests.models import language_model
from tests.ways.attach import runs

slow = pytest.mark.slow


@pytest.mark.parametrize("name", ["plain", "sft"])
@slow
def test_a_verdict_before_training_and_measured_figures_after(name, tmp_path):
    trainer = memsave_fx.attach(getattr(runs, name)(tmp_path, optim="adamw_torch", steps=4))
    stream, was_checkpointed = torch.get_rng_state(), trainer.model.is_gradient_checkpointing
    before = memsave_fx.explain(trainer, memory="1TiB")
    assert_same(torch.get_rng_state(), stream)
    assert trainer.model.is_gradient_checkpointing == was_checkpointed
    assert str(before).startswith("Yes") and before.measured_peak is None
    trained = sum(w.nbytes for w in trainer.model.parameters() if w.requires_grad)
    assert before.fit.eager.optimizer == 2 * trained
    assert before.fit.longest_context["memsave"] > before.fit.longest_context["eager"]
    assert before.curves[0].gradients == pytest.approx(trained, rel=0.01)
    assert all(weight.grad is None for weight in trainer.model.parameters())
    assert not any(getattr(trainer, "_metrics", {}).values())
    trainer.train()
    after = memsave_fx.explain(trainer)
    assert "Measured" in str(after)
    if name == "plain":  # a step of several graphs is measured only under a budget
        assert after.measured_peak == pytest.approx(before.peak, rel=0.15)


@slow
def test_a_verdict_counts_streaming_when_there_is_a_place(tmp_path):
    model = language_model(lora=True, hidden_size=512, intermediate_size=2048, num_hidden_layers=3)
    trainer = runs.plain(tmp_path, model=model)
    limit = memsave_fx.explain(trainer).fit.memsave.total - 2**28
    without, streamed = (
        memsave_fx.explain(trainer, memory=limit, offload=place, skip="tile").fit
        for place in (None, tmp_path)
    )
    assert "stream the frozen weights" in streamed.means
    assert streamed.memsave.weights < 0.6 * without.memsave.weights


def test_the_trainers_compiler_becomes_ours(tmp_path):
    trainer = runs.plain(tmp_path)
    trainer.args.torch_compile, trainer.args.torch_compile_backend = True, "inductor"
    assert memsave_fx.attach(trainer).compute_loss.options.compiler == "inductor"
    trainer.args.torch_compile_backend = "tvm"
    with pytest.raises(memsave_fx.MemsaveError, match="torch_compile_backend"):
        memsave_fx.attach(trainer)


@slow
def test_torch_compile_trains_with_inductor_in_little_memory(tmp_path, graphs):
    from accelerate.state import AcceleratorState

    most, expected = runs.train(runs.plain(tmp_path))
    try:
        peak, found = runs.train(memsave_fx.attach(runs.plain(tmp_path, torch_compile=True)))
    finally:
        AcceleratorState._reset_state(True)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert peak <= 0.4 * most
    assert any("fused" in graph.code for graph in graphs)


@pytest.mark.parametrize(("package", "release"), [(transformers, "4.57.6"), (runs.trl, "0.24.0")])
def test_an_old_release_is_refused_with_one_that_works(package, release, tmp_path, monkeypatch):
    trainer = runs.sft(tmp_path)
    monkeypatch.setattr(f"{package.__name__}.__version__", release)
    with pytest.raises(memsave_fx.MemsaveError, match=f"{release}.*is tested"):
        memsave_fx.attach(trainer)
    assert "compute_loss" not in vars(trainer)


def test_a_limit_is_refused_if_the_trainer_has_lost_a_method(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_save_checkpoint")
    with pytest.raises(memsave_fx.MemsaveError, match="_save_checkpoint"):
        memsave_fx.attach(runs.plain(tmp_path), budget="1GiB")
