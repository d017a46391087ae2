"""The update of a Transformers `Trainer`, under a limit."""

import subprocess
import sys

import pytest
import transformers

import memsave_fx
from memsave_fx.machine.driven import DrivenUpdater
from memsave_fx.machine.order import Gradients, Order
from tests.helpers import assert_same
from tests.models import language_model
from tests.ways.attach import runs

ADAM = {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "warmup_steps": 1, "steps": 3}


@pytest.fixture
def leanest(monkeypatch):
    """Takes the last order whatever the room, and lists the order of each update."""
    orders, fit, step = [], DrivenUpdater.fit, DrivenUpdater.step
    monkeypatch.setattr(DrivenUpdater, "fit", lambda self, _: fit(self, lambda _: 0))
    monkeypatch.setattr(
        DrivenUpdater, "step", lambda self, own: (orders.append(self.order), step(self, own))[1]
    )
    return orders


def outcome(trainer, **resume):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(**resume)
    logs = [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "loss" in log]
    return logs, trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]


def attached(trainer, folder=None, **options):
    return memsave_fx.attach(trainer, budget="1GiB", offload=folder, skip="tile", **options)


@pytest.mark.parametrize(
    ("settings", "offloads", "gradients"),
    [
        ({}, True, Gradients.OFFLOADED),
        ({"max_grad_norm": 0}, False, Gradients.USED),
        ({"gradient_checkpointing": False, "max_grad_norm": 0.1}, False, Gradients.MEASURED),
        # An epoch of eight batches ends with an update from only two.
        ({"gradient_accumulation_steps": 3, "max_grad_norm": 0.1}, True, Gradients.OFFLOADED),
    ],
)
def test_each_order_gives_the_trainers_bits(settings, offloads, gradients, leanest, tmp_path):
    expected = outcome(runs.plain(tmp_path, **ADAM, **settings))
    trainer = attached(runs.plain(tmp_path, **ADAM, **settings), tmp_path if offloads else None)
    assert_same(outcome(trainer), expected)
    assert leanest == [Order(gradients, offloads)] * 3
    assert "backward" not in vars(trainer.accelerator)


@pytest.mark.slow
def test_gradients_are_offloaded_in_a_step_of_several_graphs(leanest, tmp_path):
    expected = outcome(runs.sft(tmp_path, **ADAM, max_grad_norm=0))
    found = outcome(attached(runs.sft(tmp_path, **ADAM, max_grad_norm=0), tmp_path))
    assert_same(found, expected)
    assert leanest == [Order(Gradients.USED, True)] * 3


class Halving(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, *_, model, **__):
        model.lm_head.weight.grad /= 2

    def on_optimizer_step(self, *_, model, **__):
        self.seen.append(model.lm_head.weight.grad.clone())


def test_a_callback_sees_the_gradients_while_state_is_offloaded(leanest, tmp_path):
    found = []
    for wrap in lambda trainer: trainer, lambda trainer: attached(trainer, tmp_path):
        trainer = wrap(runs.plain(tmp_path, **ADAM))
        trainer.add_callback(callback := Halving())
        found.append((outcome(trainer), callback.seen))
    assert_same(*found)
    assert leanest == [Order(Gradients.KEPT, True)] * 3


class Meddling(transformers.TrainerCallback):
    def on_step_end(self, args, *_, **__):
        args.max_grad_norm /= 4

    def on_substep_end(self, args, state, *_, optimizer, **__):
        if state.global_step == 2:
            optimizer.optimizer.register_step_pre_hook(lambda *_: None)


def test_a_callback_may_change_the_clipping_or_hook_the_optimizer(leanest, tmp_path):
    found = []
    for wrap in lambda trainer: trainer, lambda trainer: attached(trainer, tmp_path):
        trainer = wrap(runs.plain(tmp_path, **ADAM | {"steps": 4}, gradient_accumulation_steps=2))
        trainer.add_callback(Meddling())
        found.append(outcome(trainer))
    assert_same(*found)
    assert leanest[:2] == [Order(Gradients.OFFLOADED, True)] * 2


@pytest.mark.slow
def test_a_training_step_of_the_users_keeps_the_ordinary_order(leanest, tmp_path):
    class Twice(transformers.Trainer):
        def training_step(self, *args):
            return super().training_step(*args) + super().training_step(*args)

    settings = ADAM | {"kind": Twice, "max_grad_norm": 0}
    expected = outcome(runs.plain(tmp_path, **settings))
    assert_same(outcome(attached(runs.plain(tmp_path, **settings))), expected)
    assert leanest == [Order(Gradients.KEPT)] * 3


@pytest.mark.slow
def test_a_step_that_the_user_calls_updates_nothing(leanest, tmp_path):
    trainer = attached(runs.plain(tmp_path, **ADAM, max_grad_norm=0))
    before = [weight.clone() for weight in outcome(trainer)[1].values()]
    trainer.training_step(trainer.model, next(iter(trainer.get_train_dataloader())))
    assert_same([*trainer.model.state_dict().values()], before)
    assert trainer.model.lm_head.weight.grad is not None


def test_a_resumed_run_loads_its_state_into_the_store(leanest, tmp_path):
    def half_frozen(folder):
        model = language_model()
        model.model.embed_tokens.requires_grad_(False)
        return runs.plain(folder, model=model, **ADAM, save_strategy="steps", save_steps=2)

    options = {"memory": "1TiB", "offload": tmp_path, "skip": "tile"}
    expected = outcome(half_frozen(tmp_path / "eager"))
    outcome(memsave_fx.attach(half_frozen(tmp_path / "lean"), **options))
    checkpoint = {"resume_from_checkpoint": str(tmp_path / "lean/checkpoint-2")}
    assert_same(outcome(half_frozen(tmp_path / "other"), **checkpoint), expected)

    class Look(transformers.TrainerCallback):
        def on_train_begin(self, *_, optimizer, **__):
            state = optimizer.state[trainer.model.lm_head.weight]["exp_avg"]
            assert trainer.compute_loss.step.fitter.store.holds(state, state.device)

    trainer = memsave_fx.attach(half_frozen(tmp_path / "other"), **options)
    trainer.add_callback(Look())
    assert_same(outcome(trainer, **checkpoint), expected)


PROGRAM = """
import sys, torch, transformers as hf, memsave_fx, peft
status = lambda name: 1024 * int(open("/proc/self/status").read().split(name + ":")[1].split()[0])
folder, name, allowed, resume = sys.argv[1:]
kinds, base = (hf.LlamaForCausalLM, hf.Trainer), status("VmRSS")
model = kinds[0].from_pretrained(folder + "/model")
if name == "lora":
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
settings = hf.TrainingArguments(folder, max_steps=3, save_steps=2, per_device_train_batch_size=1,
    per_device_eval_batch_size=1, eval_strategy="steps", eval_steps=2, use_cpu=True,
    load_best_model_at_end=True)
data = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (4, 32))]
trainer = kinds[1](model, settings, train_dataset=data, eval_dataset=data)
memsave_fx.attach(trainer, memory=base + int(allowed) * 2**20, offload=folder)
trainer.train(resume_from_checkpoint=resume and folder + "/checkpoint-2" or None)
assert status("VmHWM") - base <= int(allowed) * 2**20, (status("VmHWM") - base) >> 20
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "mebibytes"), [("full", 900), ("lora", 400)])
def test_saving_evaluating_and_resuming_stay_within_resident_memory(name, mebibytes, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    language_model(words=1000, **sizes).save_pretrained(tmp_path / "model")  # 520 MiB
    for resume in "", "yes":
        command = [sys.executable, "-c", PROGRAM, tmp_path, name, str(mebibytes), resume]
        subprocess.run(command, check=True)
