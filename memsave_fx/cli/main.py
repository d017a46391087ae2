"""The command's entry, and `memsave-fx explain`: what it works out, and how it says so."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import psutil
import torch
from tabulate import tabulate

from memsave_fx.cli import script
from memsave_fx.cli.arguments import parse
from memsave_fx.cli.models import find_factory
from memsave_fx.cli.training import Setup, Training
from memsave_fx.errors import MemsaveError, OptionError
from memsave_fx.explain.depth import Stack
from memsave_fx.explain.report import Report
from memsave_fx.explain.run import largest_batch
from memsave_fx.ir import source
from memsave_fx.ir.budget import Budget
from memsave_fx.ir.units import format_bytes
from memsave_fx.runtime.progress import doing
from memsave_fx.trace.probe import light_probes, measure_workspaces
from memsave_fx.ways.backend import memsave
from memsave_fx.ways.rewrite import rewrite

_SAFE_SHARE = 0.7  # of the memory, as a CPU's process that runs out is killed without a word


def main(argv: Sequence[str] | None = None) -> int:
    try:
        flags, options = parse(argv)
        if flags.command == "explain":
            return _explain(flags, options)
        run = script.prepare(flags)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        where = source.at(source.line_of_error(error))
        message = str(error) if isinstance(error, MemsaveError) else source.summary(error) + where
        print("memsave-fx:", " ".join(message.split()), file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    return run()  # whose errors are the script's own


def _explain(flags: Namespace, options: dict[str, Any]) -> int:
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the report's notes have what matters
        report, found = _work_out(flags, options)
    text = json.dumps(report.to_dict() | found) if flags.json else _as_text(report, found)
    print(text, flush=True)
    return 0


def _work_out(flags: Namespace, options: dict[str, Any]) -> tuple[Report, dict[str, Any]]:
    """The report, and what else the flags ask for, by its key in the JSON."""
    with doing("Building the model"):
        given = {field.name: getattr(flags, field.name) for field in fields(Setup)[1:]}
        training = Training(Setup(find_factory(flags.model), **given), is_real=False)
        with stack.cut_to(1) if (stack := Stack.of(training.model)) else contextlib.nullcontext():
            training.eager_step()
    found: dict[str, Any] = {}
    with contextlib.nullcontext() if flags.measure else light_probes():
        if flags.largest_batch:
            largest = _largest(training.at, training.batch, "batch", flags.capture, options)
            found["largest_batch"] = largest
            # The given size is only where the search starts, so it need not fit.
            training = training.at(min(training.batch, largest["memsave"] or 1))
        if flags.longest_context:
            at, start = training.at_context, training.context
            found["longest_context"] = longest = _largest(
                at, start, "context", flags.capture, options
            )
            training = at(min(start, longest["memsave"] or 1))
            found["context"] = training.context
        with doing("Planning"):
            report = training.explain(capture=flags.capture, **options)
    found |= {"batch": training.batch, "held": training.held_bytes()}
    if flags.measure:
        found["measured"] = _measure(training, report, flags.capture, options)
    if flags.graph:
        found["graph"] = report.code
    if flags.plot:
        report.plot(flags.plot)
    return report, found


def _largest(
    at: Callable[[int], Training], start: int, what: str, capture: str, options: dict[str, Any]
) -> dict[str, int]:
    """The most that one size of the inputs may be within the budget, in eager and with memsave."""

    def eager(size: int) -> int:
        with doing(f"Trying a {what} of {size} in eager"):
            step = at(size).eager_step()
        if step.stopped:
            raise MemsaveError(f"The search for a {what} needs a whole step. {step.stopped}")
        return measure_workspaces([step], budget)[0].peak

    def least(size: int) -> int:
        with doing(f"Trying a {what} of {size} with memsave"):
            leanest = {**options, "budget": "min", "verbose": False}
            report = at(size).explain(capture=capture, **leanest)
        return max(report.peak, report.budget or 0)

    budget = Budget.parse(options["budget"]).nbytes or 0
    peaks = {"eager": eager, "memsave": least}
    return {name: largest_batch(peak, budget, start) for name, peak in peaks.items()}


def _measure(
    planned: Training, report: Report, capture: str, options: dict[str, Any]
) -> dict[str, int | None]:
    """Eager's peak is None where this machine could not hold it."""
    held, device = planned.held_bytes(), planned.setup.device
    total = psutil.virtual_memory().total
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    room = total - held["weights"] - held["inputs"]
    if report.peak > room:
        raise MemsaveError(
            f"--measure needs {format_bytes(total - room + report.peak)}, and {device} has "
            f"{format_bytes(total)}. Give a lower --budget, or leave it out."
        )
    with doing("Measuring a step with memsave"):
        training = Training(planned.setup, is_real=True)
        if capture == "rewrite":
            peak = training.measure(rewrite(training.model, **options))
        else:
            peak = training.measure(torch.compile(training.model, backend=memsave, options=options))
    with doing("Measuring a step in eager"):
        fits = report.eager_peak < _SAFE_SHARE * room
        return {"eager_peak": training.measure(training.model) if fits else None, "peak": peak}


def _as_text(report: Report, found: dict[str, Any]) -> str:
    if report.fit:
        return "\n\n".join(filter(None, (str(report), found.get("graph"))))
    weights, trained, inputs = map(format_bytes, (held := found["held"]).values())
    total = format_bytes(report.peak + held["weights"] + held["inputs"] + 2 * held["trained"])
    parts = [
        f"These figures are for one step. With the weights and Adam's state it holds {total}. For "
        "a verdict on that, give --memory or --gpu.",
        found.get("graph"),
        str(report),
        f"Beside the peak: {weights} of weights and {inputs} of inputs. {trained} of the weights "
        "are trained, and Adam's state would be twice that.",
    ]
    if measured := found.get("measured"):
        rows = [
            (name, format_bytes(getattr(report, key)), format_bytes(peak) if peak else "too large")
            for name, (key, peak) in zip(("eager", "memsave"), measured.items(), strict=True)
        ]
        headers = "peak", "predicted", "measured"
        parts.append(tabulate(rows, headers, colalign=("left", "right", "right")))
    if largest := found.get("largest_batch"):
        parts.append(
            f"The largest batch within {format_bytes(report.budget or 0)} is {largest['eager']} in "
            f"eager and {largest['memsave']} with memsave. The figures above are for a batch of "
            f"{found['batch']}."
        )
    if longest := found.get("longest_context"):
        parts.append(
            f"The longest context within {format_bytes(report.budget or 0)} is {longest['eager']} "
            f"tokens in eager and {longest['memsave']} with memsave. The figures above are for "
            f"{found['context']}."
        )
    return "\n\n".join(filter(None, parts))
