import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.devices.speeds import gpu_named
from tests.helpers import Net


def test_a_model_gets_the_plan_that_suits_the_card():
    """Beside its products, a pass over memory is nearly free on a CPU, and dear on an H100."""

    def body(m, x):
        for layer in m.layers:
            x = sum(range(24), layer(x).sin())
        return x.sum()

    with torch.device("meta"):
        model = Net(body, layers=nn.ModuleList(nn.Linear(1024, 1024) for _ in range(12)))
        x = torch.randn(32768, 1024)
    cpu, gpu = (memsave_fx.explain(model, (x,), gpu=name, skip="tile") for name in (None, "H100"))
    assert cpu.peak < 0.8 * gpu.peak
    assert "recompute_" in cpu.code and "recompute_" not in gpu.code
    assert any("estimate for the H100" in note for note in gpu.notes)


@pytest.mark.parametrize("name", ["A100", "a100", " A100 ", "NVIDIA A100-SXM4-80GB"])
def test_a_card_as_people_spell_it(name):
    assert gpu_named(name).name == "A100"


@pytest.mark.parametrize("name", ["A1000", "", 100])
def test_an_unknown_card_is_refused_with_the_known_ones(name):
    with pytest.raises(memsave_fx.MemsaveError, match=r"Unknown `gpu`.*H100"):
        memsave_fx.explain(nn.ReLU(), (torch.ones(1),), gpu=name)
