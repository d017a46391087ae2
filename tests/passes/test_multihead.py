"""`nn.MultiheadAttention` written out in parts gives eager's very bits, in less memory."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from torch import nn

from tests.helpers import Net, assert_same, image, step, step_peak

WIDTH, HEADS = 32, 4


def is_split(way):
    return any("split_heads" in module.code for module in way.graphs)


def attending(settings=None, width=WIDTH, **arguments):
    def body(self, x):
        x = self.before(x)
        return self.attention(x, x, x, **{"need_weights": False} | arguments)[0]

    attention = nn.MultiheadAttention(width, HEADS, **settings or {})
    for bias in filter(torch.is_tensor, (attention.in_proj_bias, attention.out_proj.bias)):
        nn.init.normal_(bias)
    return Net(body, before=nn.Linear(width, width), attention=attention)


def masks(length, batch, device):
    causal = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
    padding = torch.arange(length, device=device) > torch.arange(batch, device=device)[:, None]
    each = torch.randn(batch * HEADS, length, length, device=device)
    return {
        "none": {},
        "square": {"attn_mask": causal},
        "hint": {"attn_mask": causal, "is_causal": True},
        "for each head": {"attn_mask": each},
        "padding": {"key_padding_mask": padding},
        "hint and padding": {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding},
        "both in floats": {"attn_mask": each, "key_padding_mask": padding * -9.0},
    }


@pytest.mark.parametrize("kind", masks(2, 2, "cpu"))
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_masks_and_dropout(backend, device, kind, dropout):
    model = attending({"dropout": dropout}, **masks(7, 3, device)[kind]).to(device)
    backend.check(model, image(7, 3, WIDTH, device=device))
    assert is_split(backend)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((1, 5), {}), ((5, 1), {"bias": False}), ((1, 1), {}), ((3, 37), {"batch_first": True})],
)
def test_shapes_and_layouts(backend, shape, settings):
    backend.check(attending(settings), image(*shape, WIDTH))
    assert is_split(backend)


@pytest.mark.parametrize("context", [partial(torch.autocast, "cpu"), contextlib.nullcontext])
def test_with_every_part_replayed(backend, replay_everything, context):
    model = attending({"dropout": 0.1}, **masks(9, 2, "cpu")["padding"])
    backend.check(model, image(9, 2, WIDTH), context=context, budget="min")
    assert is_split(backend)
    assert backend.replays("linear")


def test_a_trained_mask_gets_eagers_gradient(backend):
    def body(self, x):
        return self.attention(x, x, x, self.padding, False, self.bias)[0]

    members = {"bias": torch.randn(7, 7), "padding": torch.randn(3, 7)}
    members = {name: nn.Parameter(tensor) for name, tensor in members.items()}
    model = Net(body, attention=nn.MultiheadAttention(WIDTH, HEADS), **members)
    backend.check(model, image(7, 3, WIDTH))


def test_dropout_is_off_in_eval_mode(backend):
    backend.check(attending({"dropout": 0.5}).eval(), image(7, 3, WIDTH))
    assert is_split(backend)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (partial(attending, need_weights=True), (7, 3, WIDTH)),
        (partial(attending, {"add_bias_kv": True}), (7, 3, WIDTH)),
        (partial(attending, {"add_zero_attn": True}), (7, 3, WIDTH)),
        (partial(attending, width=12), (7, 3, 12)),
        (attending, (7, WIDTH)),
    ],
)
def test_other_forms_are_left_whole(backend, model, shape):
    backend.check(model(), image(*shape))
    assert not is_split(backend)


def test_a_decoder_has_only_its_self_attention_split(backend):
    layer = nn.TransformerDecoderLayer(WIDTH, HEADS, 64)
    backend.check(Net(lambda self, x: self.layer(x, x.flip(0)), layer=layer), image(7, 3, WIDTH))
    assert backend.graphs[0].code.count("= memsave_fx_passes_respell_multihead_split_heads(") == 1


def test_batches_of_several_lengths(backend):
    model = attending({"batch_first": True})
    eager, lean = copy.deepcopy(model), backend(model, budget="4MiB")
    for shape in (3, 8), (3, 13), (5, 21):
        inputs = [image(*shape, WIDTH)]
        assert_same(step(lean, model, inputs), step(eager, eager, inputs))
    assert all("split_heads" in module.code for module in backend.graphs)


def test_an_encoder_with_dropout_keeps_its_attention_weights_once(backend):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 6), image(4, 128, WIDTH)
    lean = backend.check(model, x)
    assert step_peak(lean, model, x) < 0.55 * step_peak(model, model, x)
