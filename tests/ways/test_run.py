"""Finding the training steps of code that knows nothing of memsave."""

import copy
import gc
import pickle
import weakref

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from memsave_fx import BudgetError
from memsave_fx.options import Options
from memsave_fx.ways.run import finding_steps
from tests.helpers import assert_same
from tests.steps import eagerly, mlp, outcome
from tests.ways.attach import runs

AUTO = Options.parse({"memory": "auto", "strict": False})


def gan(steps=3):
    """Returns the weights."""
    torch.manual_seed(0)
    generator, critic = mlp(5, 64, nn.GELU), nn.Sequential(mlp(5, 64, nn.GELU), nn.Linear(64, 1))
    optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
    for _ in range(steps):
        real, fake = torch.randn(1024, 64), generator(torch.randn(1024, 64))
        optimizers[1].zero_grad()
        (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[0].step()
    return generator.state_dict(), critic.state_dict()


def test_several_models_and_optimizers_share_one_limit(graphs):
    results = []
    eager, _ = outcome(nn.Identity(), lambda: (results.append(gan()), torch.ones(()))[1])
    with finding_steps(Options.parse({"budget": eager * 3 // 4})):
        peak, _ = outcome(nn.Identity(), lambda: (results.append(gan()), torch.ones(()))[1])
    assert_same(*results)
    assert graphs and peak < 0.85 * eager


def test_evaluation_copies_and_keys_are_left_as_they_are(graphs):
    model, x = mlp(3), torch.randn(8, 64)
    keys, attributes = list(model.state_dict()), set(vars(model))
    with finding_steps(AUTO):
        with torch.no_grad():
            model(x)
        assert not graphs
        model(x).sum().backward()
        assert graphs
        twin = copy.deepcopy(model)
        twin(x).sum().backward()
        assert b"memsave" not in pickle.dumps(model)
        assert_same(torch.jit.trace(model, x)(x), model(x))
        assert (list(model.state_dict()), set(vars(model))) == (keys, attributes)
        gone = weakref.ref(twin)
        del twin
        gc.collect()
        assert gone() is None
    graphs.clear()
    model(x).sum().backward()
    assert not graphs


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: checkpoint(model, x, use_reentrant=True),
        lambda model, x: torch.compile(model, backend="eager")(x),
        lambda model, x: torch.func.vmap(model)(x),
    ],
    ids=["checkpoint", "reentrant", "compiled", "vmap"],
)
def test_what_the_script_wraps_a_model_in_stays_in_charge(call, graphs):
    model, x = mlp(3, 64, nn.GELU), torch.randn(512, 64, requires_grad=True)
    train = eagerly(model, lambda model: call(model, x).sum())
    _, expected = outcome(model, train)
    with finding_steps(AUTO):
        assert_same(outcome(model, train)[1], expected)
    assert not graphs


@pytest.mark.parametrize(
    "call",
    [lambda model, x: model.forward(x), lambda model, x: checkpoint(model, x, use_reentrant=False)],
    ids=["method", "checkpoint"],
)
def test_a_limit_that_reaches_no_step_is_told(call):
    model, backward = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.Tensor.backward
    with finding_steps(Options.parse({"budget": "1MiB"})):
        with pytest.warns(UserWarning, match="no training step") as told:
            call(model, torch.randn(4, 8)).sum().backward()
        assert torch.Tensor.backward is backward
    assert told[0].filename == __file__ and model[0].weight.grad is not None


def test_data_parallel_on_one_device_has_the_limit():
    model = nn.DataParallel(mlp(3))
    with finding_steps(Options.parse({"budget": 1})), pytest.raises(BudgetError):
        model(torch.randn(64, 64))


@pytest.mark.filterwarnings("error:The .grad attribute")
def test_weights_that_are_computed_get_their_gradients():
    model, x = mlp(2), torch.randn(8, 64)

    def loss(model):
        weights = {name: weight * 2 for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, weights, x).sum()

    _, expected = outcome(model, eagerly(model, loss))
    with finding_steps(AUTO):
        assert_same(outcome(model, eagerly(model, loss))[1], expected)


def test_a_transformers_trainer_is_attached_to_while_it_trains(tmp_path, loops):
    eager, trainer = runs.plain(tmp_path), runs.plain(tmp_path)
    trainer.model.load_state_dict(eager.model.state_dict())
    expected = eager.train().training_loss
    with finding_steps(Options()):
        assert trainer.train().training_loss == pytest.approx(expected)
    assert loops and "compute_loss" not in vars(trainer)


class Lit(lightning.LightningModule):
    def __init__(self, is_automatic):
        super().__init__()
        self.automatic_optimization, self.layers = is_automatic, mlp(3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, x):
        loss = self.layers(x).square().mean()
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        self.optimizers().step()
        return None


@pytest.mark.parametrize("is_automatic", [True, False])
def test_lightning_is_found_with_either_kind_of_optimization(is_automatic, graphs):
    def fit():
        torch.manual_seed(0)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
        trainer.fit(model=(module := Lit(is_automatic)), train_dataloaders=torch.randn(2, 8, 64))
        assert "training_step" not in vars(module)
        return module.state_dict()

    expected = fit()
    with finding_steps(AUTO):
        assert_same(fit(), expected)
    assert graphs
