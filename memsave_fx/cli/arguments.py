"""The flags, and the checks that need no model."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

import torch

from memsave_fx.cli.inputs import Input, parse_dtype
from memsave_fx.cli.models import SPELLINGS
from memsave_fx.cli.trained import KINDS
from memsave_fx.devices.speeds import gpu_named
from memsave_fx.errors import OptionError
from memsave_fx.explain.plot import check_path
from memsave_fx.explain.run import optimizer_named
from memsave_fx.options import NAMES, OPTIONS, Options

_OF_A_RUN = ("memory", "gpu", "optimizer", "frozen_bits")
_EXAMPLE = "memsave-fx explain torchvision:resnet101 --input 64,3,224,224 --budget 6GiB"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message[0].upper()}{message[1:].rstrip('.')}. See {self.prog} --help.")


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, Any]]:
    """The flags, and the library's options among them."""
    flags = _parser().parse_args(argv)
    if flags.command == "run":
        return flags, {}
    options = {name: getattr(flags, name, None) for name in OPTIONS}
    budget = Options.parse(options).budget
    flags.is_run = any(getattr(flags, name) is not None for name in _OF_A_RUN)
    if flags.is_run and flags.measure:
        raise OptionError("--measure runs one step, so leave out the flags of the whole run.")
    if flags.lora is not None and flags.lora < 1:
        raise OptionError("--lora takes the rank of the adapters, such as 16.")
    if flags.is_run:
        options |= {"gpu": flags.gpu, "frozen_bits": flags.frozen_bits}
        options["optimizer"] = optimizer_named(flags.optimizer or "adamw")
        flags.largest_batch = flags.longest_context = False  # which the verdict has anyway
    elif (flags.largest_batch or flags.longest_context) and not (budget and budget.nbytes):
        flag = "--largest-batch" if flags.largest_batch else "--longest-context"
        raise OptionError(f"{flag} needs a size to fit, such as --budget 6GiB.")
    if flags.plot:
        check_path(flags.plot)
    return flags, options


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="memsave-fx", description="Train a PyTorch model in less memory.")
    parser.add_argument("--version", action="version", version=version("memsave-fx"))
    summary = "Predict the peak memory of a training step, in eager and with memsave."
    commands = parser.add_subparsers(dest="command", required=True)
    _add_run(commands)
    explain = commands.add_parser(
        "explain", help=summary, description=summary, epilog=f"Example: {_EXAMPLE}"
    )
    words: dict[str, Any] = {"action": "extend", "type": lambda text: text.split(",")}
    add = explain.add_argument_group("the step").add_argument
    add("model", help=SPELLINGS)
    add(
        "--input",
        dest="inputs",
        action="extend",
        nargs="+",
        required=True,
        type=_told(Input.parse),
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="such as 64,3,224,224 or input_ids=4x512:int64; one for each argument",
    )
    add("--freeze", **words, default=[], help=f"{', '.join(KINDS)}, or a path or a glob")
    add("--train", **words, default=[], help="the exceptions to --freeze")
    add("--input-grad", action="store_true", help="floating-point inputs get a gradient too")
    add("--eval", dest="is_eval", action="store_true", help="put the model in eval mode")
    add("--dtype", type=_told(_floating), help="of the weights and floating-point inputs")
    add("--autocast", type=_told(_floating), metavar="DTYPE", help="run under autocast")
    add("--device", type=_told(_device), default="auto", help="cpu or cuda (default: a GPU if any)")
    add("--lora", type=int, metavar="RANK", help="train only adapters on the linear layers")

    add = explain.add_argument_group("the whole run, for a verdict").add_argument
    add("--memory", metavar="SIZE", help="of the process or the card, such as 24GB, or auto")
    add("--gpu", type=_told(_card), metavar="CARD", help='such as "RTX 4090" or "A100 80GB"')
    add("--optimizer", help="adamw (the default), sgd, sgd-momentum, or another of torch.optim")
    add("--frozen-bits", "--bits", type=int, choices=(4, 8), help="of frozen linear layers")
    add("--offload", metavar="PLACE", help="cpu, or a directory")

    add = explain.add_argument_group("memsave's options").add_argument
    add("--budget", help="such as 6GiB, 25%% or min")
    add("--only", **words, metavar="NAMES", help=f"of: {', '.join(NAMES)}")
    add("--skip", **words, metavar="NAMES", help="as for --only")
    add("--exclude", **words, metavar="PATHS", help="modules to leave untouched")
    add("--compiler", help="eager or inductor")
    add("--inductor-mode", metavar="MODE", help="Inductor's mode")
    add("--capture", choices=("backend", "rewrite"), default="backend", help="the way in")
    add("--verbose", action="store_true", help="print each graph and its report as it is planned")

    add = explain.add_argument_group("what to show").add_argument
    add("--graph", action="store_true", help="the rewritten graph")
    add("--plot", metavar="FILE", help="draw memory over the step")
    add("--json", action="store_true", help="everything as one JSON object")
    add("--measure", action="store_true", help="also run real steps, with random weights")
    add("--largest-batch", action="store_true", help="the largest first size that fits --budget")
    add("--longest-context", action="store_true", help="likewise for the second size")
    return parser


def _add_run(commands: Any) -> None:
    summary = "Run a training script in less memory, with no change to it."
    example = "Example: memsave-fx run --memory 8GiB train.py --epochs 3"
    run = commands.add_parser(
        "run", help=summary, description=summary, epilog=example, allow_abbrev=False
    )
    add = run.add_argument
    add("--memory", metavar="SIZE", help="of the process or the card (default: all that is free)")
    add("--budget", metavar="SIZE", help="of one step, such as 6GiB, 25%% or min")
    add("--offload", metavar="PLACE", help="cpu, or a directory")
    add("--no-strict", dest="strict", action="store_false", help="go on if the limit cannot be met")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its own flags")
    add("script", nargs=argparse.REMAINDER, help="a file, and its own flags")


def _told(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """`read`, with errors whose words argparse passes on."""

    def telling(text: str) -> Any:
        try:
            return read(text)
        except OptionError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return telling


def _card(text: str) -> str:
    gpu_named(text)
    return text


def _floating(text: str) -> torch.dtype:
    if not (dtype := parse_dtype(text)).is_floating_point:
        raise OptionError(f"{text} is no floating-point type. For an input, write SHAPE:{text}.")
    return dtype


def _device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = {"auto": gpus[0] if gpus else "cpu", "cuda": "cuda:0"}.get(text, text)
    if name not in ("cpu", *gpus):
        raise OptionError(f"There is no {text} here. Use one of: {', '.join(('cpu', *gpus))}.")
    return torch.device(name)
