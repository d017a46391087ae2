"""One of two processes. It asserts for itself; `test_distributed.py` starts both."""

import contextlib
import copy
import os
import sys
import warnings
from functools import partial, wraps

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import memsave_fx
from memsave_fx.meter import peak_bytes
from memsave_fx.runtime.runner import Runner
from tests.helpers import Net, assert_same

EXACT = {"skip": "tile"}  # which would round differently
graphs = []


def blocks():
    def block():
        layers = nn.Sequential(
            nn.LayerNorm(128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)
        )
        return Net(lambda self, x: x + self.layers(x), layers=layers)

    torch.manual_seed(0)
    model = nn.Sequential(*(block() for _ in range(8)), nn.Linear(128, 1))
    torch.manual_seed(dist.get_rank())
    return model, torch.randn(1024, 128)


def compiled(model, **options):
    torch.compiler.reset()
    graphs.clear()
    return torch.compile(model, backend="memsave", options={**EXACT, **options})


def third_step(run, x):
    """Its peak, and its gradients."""
    for _ in range(3):
        run.zero_grad()
        peak = peak_bytes(lambda: run(x).square().mean().backward())
    return peak, gradients(run)


def gradients(run):
    grads = [p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad for p in run.parameters()]
    return [grad.clone() for grad in grads]


def assert_ranks_agree():
    assert any("recompute" in graph.code for graph in graphs)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, [graph.code for graph in graphs])
    assert everyone[0] == everyone[1]


def check(wrap, compile_wrapped):
    model, x = blocks()
    most, expected = third_step(wrap(copy.deepcopy(model)), x)
    for budget in (None, int(0.4 * most)):
        peak, found = third_step(compile_wrapped(copy.deepcopy(model), budget=budget), x)
        assert_same(found, expected)
        assert peak <= (budget or 0.8 * most), (peak, budget, most)
        assert_ranks_agree()


def ddp(model):
    # Dynamo does not start a graph in torch's own `Sequential`, so it would not split by buckets.
    whole = Net(lambda self, x: self.model(x), model=model)
    return DistributedDataParallel(whole, bucket_cap_mb=1)


def fsdp(model):
    for block in model[:-1]:
        fully_shard(block)
    return fully_shard(model)


def ddp_by_buckets():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "memsave")
        check(ddp, lambda model, **options: compiled(ddp(model), **options))
    assert len(set(graphs)) > 2


def ddp_round_the_backend():
    check(ddp, lambda model, **options: ddp(compiled(model, **options)))


def ddp_round_rewrite():
    def wrap(model, **options):
        graphs.clear()
        return ddp(memsave_fx.rewrite(model, **EXACT, **options))

    check(ddp, wrap)


def fsdp_whole():
    check(fsdp, lambda model, **options: compiled(fsdp(model), **options))


def fsdp_minimum():
    model, x = blocks()
    x = x[:128]  # so that the gathered weights are a large share
    try:
        third_step(compiled(fsdp(copy.deepcopy(model)), budget=1), x)
    except memsave_fx.BudgetError as error:
        least = error.minimum
    peak, _ = third_step(compiled(fsdp(model), budget=least), x)
    assert 0.7 * least < peak <= least, (peak, least)


def check_step(wrap, share, gathered=0):
    model, x = blocks()
    most, expected = third_step(wrap(copy.deepcopy(model)), x)
    model = wrap(model)
    torch.compiler.reset()
    lean = memsave_fx.step(lambda: model(x).square().mean(), budget=int(share * most), **EXACT)
    for turn in range(3):
        model.zero_grad()
        peak = peak_bytes(lean)
        # DDP makes its buckets in two steps.
        assert peak <= share * most + gathered or turn < 2, (peak, most)
        assert_same(gradients(model), expected)


def ddp_in_step():
    check_step(ddp, 0.4)


def loss_of_ddp():
    """The wrapper does not part the head from its loss, however it is called."""
    from tests.models import language_model

    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(6000, (4, 128))
    for unused in False, True:
        results = []
        for wrap in lambda loss: lambda: loss().backward(), memsave_fx.step:
            inner = language_model()
            inner.spare = nn.Parameter(torch.ones(1), requires_grad=unused)
            model = DistributedDataParallel(inner, find_unused_parameters=unused)
            train = wrap(lambda model=model: model(input_ids=tokens, labels=tokens).loss)
            for _ in range(2):
                with model.no_sync():
                    train()
                peak = peak_bytes(train)
            results.append((peak, [weight.grad for weight in model.parameters()]))
        (most, expected), (peak, found) = results
        torch.testing.assert_close(found, expected)
        assert peak < 0.25 * most, (peak, most)


def ddp_driven_by_the_function():
    """It enters `no_sync` and runs a backward pass by itself."""
    results = []
    for wrap in lambda loss: lambda: loss().backward(), memsave_fx.step:
        inner, x = blocks()
        model, seen = ddp(inner), []

        def loss(model=model, seen=seen, x=x[:8]):
            for syncs in False, True:
                with contextlib.nullcontext() if syncs else model.no_sync():
                    part = model(x).sum()
                part.backward()
                seen.append(gradients(model))
            with model.no_sync():
                return model(2 * x).sum()

        train = wrap(loss)
        train(), train()
        results.append((seen, gradients(model)))
    torch.testing.assert_close(*results)


def logits_that_are_read():
    """Under FSDP2, by a `forward` that is patched in."""

    def make(runs):
        trainer = sharded_trainer(runs)
        forward = trainer.model.forward

        @wraps(forward)
        def with_penalty(*args, **kwargs):
            outputs = forward(*args, **kwargs)
            outputs.loss = outputs.loss + (0 if outputs.logits is None else outputs.logits.std())
            return outputs

        trainer.model.forward = with_penalty
        return trainer

    check_attached(make, share=1)


def fsdp_in_step():
    check_step(fsdp, 0.85, gathered=2 * sum(w.nbytes for w in blocks()[0][0].parameters()))


def check_attached(make, share=0.25):
    """The logits alone are over 0.3 of eager's peak."""
    from tests.ways.attach import runs

    results = []
    for attach in (lambda trainer: trainer), memsave_fx.attach:
        graphs.clear()
        peak, (logged, weights) = runs.train(attach(make(runs)))
        local = {name: getattr(w, "to_local", w.detach)() for name, w in weights.items()}
        results.append((peak, (logged, local)))
    (most, expected), (peak, found) = results
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert peak < share * most, (peak, most)
    assert graphs


def trainer_on_ddp():
    def make(runs):
        trainer = runs.plain(FOLDER, steps=3, gradient_accumulation_steps=2, ddp_backend="gloo")
        assert trainer.accelerator.num_processes == 2
        return trainer

    check_attached(make)


def sharded_trainer(runs):
    model = runs.language_model()
    for part in (*model.model.layers, model):
        fully_shard(part)
    trainer = runs.plain(FOLDER, model=model, ddp_backend="gloo", max_grad_norm=0)
    # Accelerate shards only on a GPU, so keep it from wrapping this model in DDP.
    trainer.accelerator.prepare_model = lambda model, *_, **__: model
    return trainer


def trainer_on_fsdp():
    check_attached(sharded_trainer)


def no_sync():
    model, x = blocks()
    results = []
    for run in (ddp(copy.deepcopy(model)), compiled(ddp(model), budget="50%")):
        for _ in range(2):
            with run.no_sync():
                run(x).sum().backward()
            run(x * 2).sum().backward()
        results.append([p.grad for p in run.parameters()])
    assert_same(*results)
    assert_ranks_agree()


def collectives():
    """As in SyncBatchNorm, which needs a GPU."""

    def centred(self, x):
        mean = functional.all_reduce(x.detach().mean(0), "sum", dist.group.WORLD)
        return x - mean

    def scaled(self, x):
        scale = x.detach().abs().amax()
        dist.all_reduce(scale)
        return x / scale

    model, x = blocks()
    layers = (layer for block in model[:4] for layer in (block, Net(centred), Net(scaled)))
    model, results = nn.Sequential(*layers), []
    for wrap in (lambda model, **_: model, compiled, partial(memsave_fx.rewrite, **EXACT)):
        run = wrap(copy.deepcopy(model), budget="min")
        with torch.profiler.profile() as trace:
            run(x).square().mean().backward()
        count = sum(event.name == "gloo:all_reduce" for event in trace.events())
        results.append((count, [p.grad for p in run.parameters()]))
        assert count == 8
    assert_same(results[1:], results[:1] * 2)
    assert_ranks_agree()


if __name__ == "__main__":
    store, rank, *cases = sys.argv[1:]
    FOLDER = f"{store}.{rank}"
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ.update(ranks, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "memsave left")
    run = Runner.run
    Runner.run = lambda self, plan, x: graphs.append(self.module(plan)) or run(self, plan, x)
    dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    for case in cases:
        globals()[case]()
        print(case, "passed", flush=True)
    dist.destroy_process_group()
