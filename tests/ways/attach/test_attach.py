"""`attach`, with the real libraries."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import transformers

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.models import language_model
from tests.ways.attach import runs

slow = pytest.mark.slow
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def others_are_slow(*names):
    return [pytest.param(name, marks=[slow] * (index > 0)) for index, name in enumerate(names)]


@pytest.mark.parametrize("name", others_are_slow("own_loss", "plain", "sft", "dpo", "grpo"))
def test_a_trainer_trains_the_same_in_far_less_than_with_its_checkpoints(name, tmp_path, graphs):
    make = getattr(runs, name)
    most, expected = runs.train(make(tmp_path, gradient_accumulation_steps=2))
    trainer = make(tmp_path, gradient_accumulation_steps=2)
    assert memsave_fx.attach(trainer) is trainer
    peak, found = runs.train(trainer)
    torch.testing.assert_close(found, expected, **CLOSE)
    assert peak <= 0.4 * most
    assert graphs


@slow
@pytest.mark.parametrize("name", ["plain", "sft", "dpo"])
def test_a_budget_holds_at_every_length_in_mixed_precision(name, tmp_path, log):
    settings = {"spread": 5, "steps": 5, "bf16": True}
    _, (expected, _) = runs.train(getattr(runs, name)(tmp_path, **settings))
    trainer = memsave_fx.attach(getattr(runs, name)(tmp_path, **settings), budget="8MiB")
    peak, (found, _) = runs.train(trainer)
    assert peak <= 8 * 2**20
    losses = ([step["loss"] for step in logged] for logged in (found, expected))
    torch.testing.assert_close(*losses, rtol=1e-2, atol=0)
    traced = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    runs.train(trainer)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == traced


def test_a_lightning_module(graphs):
    eager, lean = runs.Lit(), memsave_fx.attach(runs.Lit())
    expected, found = (runs.fit(m, gradient_clip_val=0.1).callback_metrics for m in (eager, lean))
    assert found.keys() == {"loss", "twice", "held_out"}
    torch.testing.assert_close((found, lean.state_dict()), (expected, eager.state_dict()), **CLOSE)
    assert lean.peaks[-1] <= 0.4 * eager.peaks[-1]
    assert len(graphs) == 2  # one for each step, and none for validation
    assert "log" not in vars(lean)


def test_lightning_logs_the_value_that_it_was_given(graphs):
    class Adding(runs.Lit):
        def training_step(self, *args, **kwargs):
            loss = super().training_step(*args, **kwargs)
            part = loss.detach() * 1
            self.log("part", part)
            part += 1
            self.log("echo", self.trainer.callback_metrics["part"])
            return loss

    modules = Adding(), memsave_fx.attach(Adding())
    torch.testing.assert_close(*(runs.fit(m).callback_metrics for m in modules))
    assert graphs


class Skipping(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return {"loss": self.layer(batch).sum()} if batch_idx else None


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_itself_and_a_batch_may_be_skipped(clone):
    module = memsave_fx.attach(memsave_fx.attach(Skipping()), budget="1MiB")
    twin = clone(module)
    assert twin.training_step(torch.ones(4), 0) is None
    twin.training_step(torch.ones(4), 1)["loss"].backward()
    assert twin.layer.weight.grad is not None
    assert module.layer.weight.grad is None
    assert twin.training_step.options.budget.nbytes == 2**20
    assert twin.training_step.__wrapped__.__func__ is Skipping.training_step
    assert "validation_step" not in vars(module)
    assert "training_step" not in vars(Skipping())


def test_evaluation_is_tiled_unless_the_logits_are_asked_for(tmp_path):
    eager, lean = runs.plain(tmp_path), memsave_fx.attach(runs.plain(tmp_path), budget="6MiB")
    assert lean.evaluate()["eval_loss"] == pytest.approx(eager.evaluate()["eval_loss"], rel=1e-5)
    assert peak_bytes(lean.evaluate) <= 6 * 2**20 < peak_bytes(eager.evaluate)
    found, expected = (each.predict(each.eval_dataset).predictions for each in (lean, eager))
    torch.testing.assert_close(found, expected)


@slow
def test_a_checkpoint_loads_without_memsave(tmp_path):
    runs.train(memsave_fx.attach(runs.plain(tmp_path, save_strategy="steps", save_steps=2)))
    program = """
import sys; sys.modules["memsave_fx"] = None
import torch, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
for name in "training_args.bin", "optimizer.pt":
    torch.load(f"{sys.argv[1]}/{name}", weights_only=False)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "checkpoint-2"], check=True)


def test_anything_else_is_refused():
    manual = Skipping()
    manual.automatic_optimization = False
    for given in torch.nn.Linear(1, 1), transformers.Trainer, None:
        with pytest.raises(memsave_fx.MemsaveError, match=r"SFTTrainer.*LightningModule"):
            memsave_fx.attach(given)
    with pytest.raises(memsave_fx.MemsaveError, match="manual_backward"):
        memsave_fx.attach(manual)
    with pytest.raises(memsave_fx.MemsaveError, match="Unknown option"):
        memsave_fx.attach(module := Skipping(), budgte=1)
    assert "training_step" not in vars(module)


RECIPES = re.findall(
    "```python\n(.*?)```",
    (Path(__file__).parents[3] / "docs/fine-tuning.md").read_text(),
    re.DOTALL,
)


@slow
@pytest.mark.parametrize("code", RECIPES)
def test_the_recipes_in_the_manual(code, tmp_path, graphs):
    name = next((n for n in ("sft", "dpo", "grpo") if f"{n.upper()}Trainer" in code), "plain")
    made, module = getattr(runs, name)(tmp_path), runs.Lit()
    model = module.model if "lightning" in code else language_model(lora=name == "dpo")
    batches = torch.utils.data.DataLoader(torch.tensor(runs.tokens(8, 64)), 4)
    names = {"model": model, "module": module, "args": made.args, "dataset": made.train_dataset}
    names |= {"collator": made.data_collator, "tokenizer": runs.tokenizer(), "batches": batches}
    names |= {"reward": getattr(made, "reward_funcs", None), "memsave_fx": memsave_fx}
    names |= {"optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    names |= {"transformers": transformers, "trl": runs.trl, "accelerate": accelerate}
    names |= {"lightning": lightning, "folder": tmp_path}
    before = copy.deepcopy(model.state_dict())
    exec(code, names)
    after = model.state_dict()
    assert any(not torch.equal(before[name], after[name]) for name in before)
    assert graphs
