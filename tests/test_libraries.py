"""Other people's models, as their libraries ship them. They need the `libraries` extra."""

import pytest
import torch

from benchmarks import libraries


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "name", "most"),
    [
        ("torch_geometric", "gat", 0.30),
        ("neuralop", "fno", 0.72),
        ("monai", "segresnet", 0.85),  # a workspace that differs between CPUs sets its peak
        ("torchdiffeq", "odeint", 1.001),
    ],
)
def test_they_train_as_in_eager_in_less_memory_and_without_noise(library, name, most):
    pytest.importorskip(library)
    eager, lean = (libraries.train(libraries.PROGRAMS[name], way) for way in ("eager", "step"))
    torch.testing.assert_close(lean["results"], eager["results"], rtol=1e-3, atol=1e-5)
    assert lean["peak"] <= most * eager["peak"]
    assert lean["texts"] <= eager["texts"]
