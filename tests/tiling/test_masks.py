"""A mask of attention that is made tile by tile."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.models import language_model

LENGTH = 2048
PAIRS = LENGTH**2


def compare(model, loss, **options):
    """The peaks in eager and with memsave, once their gradients are seen to agree."""
    eager = copy.deepcopy(model)
    most = peak_bytes(lambda: loss(eager).backward())
    train = memsave_fx.step(lambda: loss(model), **options)
    train(), model.zero_grad()
    peak = peak_bytes(train)
    gradients = ([weight.grad for weight in each.parameters()] for each in (model, eager))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
    return most, peak


MASKS = {
    "causal": lambda row, column: column <= row,
    "window": lambda row, column: (column <= row) & (column > row - 100),
    "blind rows": lambda row, column: (column <= row) & (row > 700),
    "additive": lambda row, column: torch.where(column <= row, (column - row) / 64, -torch.inf),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_layers_share_is_never_whole(name):
    def loss(layers):
        positions = torch.arange(LENGTH)
        mask, hidden = MASKS[name](positions[:, None], positions), x
        for layer in layers:
            hidden = hidden + F.scaled_dot_product_attention(*layer(hidden).chunk(3, -1), mask)
        return hidden.square().mean()

    x = torch.randn(1, 1, LENGTH, 64)
    most, peak = compare(nn.ModuleList(nn.Linear(64, 192) for _ in range(2)), loss)
    assert peak < 4 * PAIRS < most  # as attention takes its mask in floats


def test_a_mask_that_changes_between_layers_is_not_made_anew():
    def loss(layers):
        positions = torch.arange(LENGTH)
        mask, hidden = positions[:, None] >= positions, x
        for layer in layers:
            hidden = hidden + F.scaled_dot_product_attention(*layer(hidden).chunk(3, -1), mask)
            mask[:, :50] = True
        return hidden.square().mean()

    x = torch.randn(1, 1, LENGTH, 64)
    compare(nn.ModuleList(nn.Linear(64, 192) for _ in range(2)), loss)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["padded", "packed", "window", "none"])
def test_a_language_model_holds_nothing_of_length_by_length(kind):
    length = 4 * LENGTH
    family, more = ("Mistral", {"sliding_window": 64}) if kind == "window" else ("Llama", {})
    model = language_model(family, words=100, max_position_embeddings=length, **more)
    model.gradient_checkpointing_enable()
    positions, tokens = torch.arange(length)[None], torch.randint(100, (1, length))
    given = {"padded": {"attention_mask": (positions < 5000).long()}}
    given["packed"] = {"position_ids": positions % 3000}
    _, peak = compare(model, lambda m: m(tokens, labels=tokens, **given.get(kind, {})).loss)
    assert peak < length**2
