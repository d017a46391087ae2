"""Comparing a training step with eager PyTorch's."""

import contextlib
import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import memsave_fx
from memsave_fx.ir.graph import Graph
from memsave_fx.meter import peak_bytes
from memsave_fx.trace.observe import observe


class Net(nn.Module):
    """A model from a function of `self` and one input, and the members that it uses."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)


def frozen(module):
    return module.requires_grad_(False)


def frozen_cnn():
    return frozen(
        nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
            nn.LeakyReLU(0.1),
            nn.AvgPool2d(2),
            nn.Conv2d(8, 4, 1),
        ).eval()
    )


def image(*shape, **options):
    return torch.randn(shape or (4, 3, 19, 21), requires_grad=True, **options)


def assert_same(found, expected):
    """The same bits, and None in the same places."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def fresh(inputs):
    def again(tensor):
        twin = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        return twin.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, again, inputs)


def loss_of(output):
    """Weighs every element differently, without drawing random numbers."""
    tensors = [t for t in tree_leaves(output) if torch.is_tensor(t) and t.requires_grad]
    tensors = [torch.view_as_real(t) if t.is_complex() else t for t in tensors]
    ramps = [torch.arange(t.numel(), device=t.device).view(t.shape).sin() for t in tensors]
    return sum((t * ramp).sum() for t, ramp in zip(tensors, ramps, strict=True))


def step(run, model, inputs, context=contextlib.nullcontext):
    """Everything that a user could see of one training step."""
    inputs = fresh(inputs)
    model.zero_grad()
    torch.manual_seed(1)
    with context():
        output = run(*inputs)
    loss_of(output).backward()
    return {
        "output": output,
        "input gradients": [t.grad for t in tree_leaves(inputs) if torch.is_tensor(t)],
        "gradients": {name: p.grad for name, p in model.named_parameters()},
        "buffers": {name: b.clone() for name, b in model.named_buffers()},
        "next draw": torch.rand(3, device=tree_leaves(output)[0].device),
    }


def step_peak(run, model, *inputs):
    def work():
        run(*inputs).sum().backward()

    def clear():
        model.zero_grad()
        for tensor in inputs:
            tensor.grad = None

    clear()
    peak = peak_bytes(work, inputs[0].device)
    assert peak > 0
    clear()
    return peak


def trace_of(model, *inputs):
    traced = torch.fx.symbolic_trace(model)
    return observe(Graph(traced, traced.graph), inputs).trace


def products(run, x):
    """How many convolutions and matrix products one step runs."""
    with torch.profiler.profile() as trace:
        run(x).sum().backward()
    return sum(e.name in ("aten::convolution", "aten::mm", "aten::addmm") for e in trace.events())


def saved_bytes(function, *ignored):
    """The bytes that `function` saves for backward, leaving out the storages of `ignored`."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = function()
    for tensor in ignored:
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    del output
    return sum(sizes.values())


def swaps_in(graph):
    sites = vars(graph.owning_module)
    targets = (getattr(sites.get(node.target), "function", node.target) for node in graph.nodes)
    return [t.__name__ for t in targets if getattr(t, "__module__", "") == "memsave_fx.ops"]


class WayIn:
    def __init__(self, name, graphs):
        self.name, self.graphs = name, graphs

    def __call__(self, model, *inputs, **options):
        if self.name == "backend":
            return torch.compile(model, backend="memsave", options=options or None)
        return memsave_fx.rewrite(model, inputs, **options)

    @property
    def swaps(self):
        assert self.graphs, "no rewritten graph ran"
        return {name for module in self.graphs for name in swaps_in(module.graph)}

    @property
    def recomputed(self):
        """The names of the sites that the graphs which ran will replay."""
        targets = (node.target for module in self.graphs for node in module.graph.nodes)
        return {t for t in targets if isinstance(t, str) and t.startswith("recompute_")}

    def replays(self, word):
        return any(word in name for name in self.recomputed)

    def check(self, model, *inputs, swaps=(), context=contextlib.nullcontext, **options):
        """Asserts that two steps are eager's, bit for bit, and that `swaps` were made."""
        eager, lean = copy.deepcopy(model), self(model, *inputs, **options)
        for _ in range(2):
            assert_same(step(lean, model, inputs, context), step(eager, eager, inputs, context))
        assert self.swaps >= set(swaps)
        return lean


class Evicting:
    """A way in by which the evicting tape does all the replaying."""

    name = "evicting"

    def __init__(self, recomputed):
        self.graphs = self.recomputed = recomputed

    def __call__(self, model, *inputs, is_captured=False, **options):
        def with_loss(*inputs):
            output = model(*inputs)
            return torch.compiler.disable(loss_of)(output) + torch.zeros(
                ()
            ).requires_grad_(), output

        function = with_loss if is_captured else torch.compiler.disable(with_loss)
        run = memsave_fx.step(function, backward=False, **options)
        return lambda *inputs: run(*inputs)[1]
