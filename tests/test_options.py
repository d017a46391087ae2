"""Every way in takes the same options, and refuses the same mistakes."""

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.options import NAMES
from memsave_fx.passes.rules import RULES
from tests.helpers import Net, frozen_cnn, image


def test_every_rule_can_be_named():
    assert {rule.name for rule in RULES} <= set(NAMES)


def test_only(way):
    way.check(frozen_cnn(), image(), only=["batch_norm", "relu"])
    assert way.swaps == {"batch_norm", "leaky_relu_bitmask"}  # the pool holds the ReLU's output


def test_only_nothing(way):
    way.check(frozen_cnn(), image(), only=[])
    assert way.swaps == set()


def test_skip(way):
    way.check(frozen_cnn(), image(), skip="relu", swaps={"batch_norm", "conv2d"})
    assert not any("relu" in name for name in way.swaps)


@pytest.mark.parametrize("exclude", ["body.0", ["body.0.*"], "bo*.[0]", "alias"])
def test_exclude(way, exclude):
    body = nn.Sequential(frozen_cnn(), nn.ReLU6(), nn.Flatten())
    model = Net(lambda m, x: m.parts["body"](x), parts=nn.ModuleDict({"body": body}))
    model.parts["alias"] = body[0]
    exclude = f"parts.{exclude}" if isinstance(exclude, str) else [f"parts.{exclude[0]}"]
    way.check(model, image(), exclude=exclude)
    assert way.swaps == {"hardtanh_bitmask"}


def test_verbose_prints_each_graph_and_its_report_once(way, capsys):
    way.check(frozen_cnn(), image(), verbose=True)
    printed = capsys.readouterr().out
    assert printed.count("def forward") == printed.count("predicted peak") == 1
    assert "relu_bitmask" in printed


MISTAKES = [
    ({"ony": "relu"}, "Unknown option: 'ony'.*only, skip, exclude"),
    ({"only": ["relu", "gelu"]}, "'gelu'.*conv, linear"),
    ({"skip": 3}, "`skip` must be a string or a list"),
    ({"exclude": nn.ReLU()}, "`exclude` must be a string or a list"),
    ({"exclude": "layer9"}, "'layer9', which matches no module"),
    ({"budget": "plenty"}, "Cannot read the budget"),
    ({"verbose": "yes"}, "True or False"),
]


@pytest.mark.parametrize(("options", "message"), MISTAKES)
def test_mistake_is_named_before_anything_runs(way, options, message):
    model = frozen_cnn().train()
    with pytest.raises(memsave_fx.MemsaveError, match=message):
        way(model, image(), **options)(image())
    with pytest.raises(memsave_fx.MemsaveError, match=message):
        memsave_fx.explain(model, (image(),), capture=way.name, **options)
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("text", ["1KiB", ' "1 kib" ', "1024\r"])
@pytest.mark.parametrize("name", ["backend", "rewrite", "step"])
def test_the_environment_gives_a_limit_to_a_way_in_that_has_none(monkeypatch, name, text):
    ways = {
        "backend": lambda **options: torch.compile(model, backend="memsave", options=options),
        "rewrite": lambda **options: memsave_fx.rewrite(model, **options),
        "step": lambda **options: memsave_fx.step(lambda x: model(x).sum(), **options),
    }
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()), torch.randn(64, 64)
    monkeypatch.setenv("MEMSAVE_BUDGET", text)
    monkeypatch.setenv("MEMSAVE_MEMORY", "")
    with pytest.raises(memsave_fx.BudgetError, match=r"1\.0 KiB"):
        ways[name]()(x)
    ways[name](budget="1GiB")(x)
    monkeypatch.setenv("MEMSAVE_STRICT", "0")
    with pytest.warns(UserWarning, match="cannot"):
        ways[name]()(x)


def test_a_mistake_in_the_environment_names_its_variable(monkeypatch):
    monkeypatch.setenv("MEMSAVE_MEMORY", "40%")
    with pytest.raises(memsave_fx.MemsaveError, match="MEMSAVE_MEMORY: Cannot read the memory"):
        memsave_fx.step(print)


def test_step_takes_its_backward_second_and_lists_its_own_arguments():
    losses, weight = [], torch.ones((), requires_grad=True)
    memsave_fx.step(lambda: weight * 2, losses.append)()
    assert losses == [2]
    with pytest.raises(memsave_fx.MemsaveError, match=r"'optimiser'.*optimizer, accumulate, clip"):
        memsave_fx.step(print, optimiser=None)


def test_a_word_is_not_taken_for_a_folder():
    assert memsave_fx.step(print, offload=" False").options.offload is None
    for word in ("cuda", "CUDA:0", "true", "disk"):
        with pytest.raises(memsave_fx.MemsaveError, match=f'write "./{word}"'):
            memsave_fx.step(print, offload=word)
