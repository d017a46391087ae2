"""Two real processes, over gloo on the loopback interface."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def start(*args):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, args)], cwd=ROOT, env=LOOPBACK, **output
    )


@pytest.mark.parametrize(
    "cases",
    [
        "ddp_by_buckets",
        pytest.param("fsdp_whole collectives", marks=pytest.mark.slow),
        pytest.param("no_sync fsdp_minimum", marks=pytest.mark.slow),
        pytest.param("ddp_round_the_backend ddp_round_rewrite", marks=pytest.mark.slow),
        pytest.param(
            "ddp_in_step fsdp_in_step loss_of_ddp ddp_driven_by_the_function",
            marks=pytest.mark.slow,
        ),
        pytest.param("trainer_on_ddp trainer_on_fsdp logits_that_are_read", marks=pytest.mark.slow),
    ],
)
def test_workers(cases, tmp_path):
    workers = [start("tests.distributed.worker", tmp_path / "s", i, *cases.split()) for i in (0, 1)]
    try:
        printed = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    print(*printed)
    assert [re.findall(r"(\w+) passed", text) for text in printed] == [cases.split()] * 2


@pytest.mark.slow
def test_example():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"
    launch = "torch.distributed.run", "--nproc-per-node=2", *address
    printed = start(*launch, "examples/distributed.py", "--layers=2", "--budget=70%").communicate()[
        0
    ]
    assert printed.count("difference 0.0e+00") == 2, printed
