"""Every way in takes the same options, and refuses the same mistakes."""

import pytest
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
