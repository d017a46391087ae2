"""How the peak grows with the context, on a thin Llama with LoRA, beside gradient checkpointing.

    python -m benchmarks.context --plot docs/context.png

The padded row ends in a quarter of padding, so eager makes a mask of length by length. It is left
out where that would take over `--most` bytes.
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import torch
import transformers
from tabulate import tabulate

import memsave_fx
from benchmarks.tuning import lora
from memsave_fx.meter import peak_bytes

LENGTHS = [2000 * 2**power for power in range(6)]
WORDS = 4000
MASK_BYTES = 5  # for each pair of positions: a bool, and the float that attention makes of it
STYLES = {
    "checkpointing": ("0.3", "-"),
    "checkpointing, padded": ("0.3", "--"),
    "memsave": ("tab:blue", "-"),
    "memsave, padded": ("tab:blue", "--"),
}


def peak(length: int, is_padded: bool, is_lean: bool) -> int:
    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=1, vocab_size=WORDS, max_position_embeddings=length, use_cache=False,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).train()
    model.gradient_checkpointing_enable()
    model, tokens = lora(model), torch.randint(WORDS, (1, length))
    mask = torch.arange(length)[None] < (0.75 if is_padded else 1) * length

    def loss() -> torch.Tensor:
        return model(input_ids=tokens, attention_mask=mask, labels=tokens).loss

    if not is_lean:
        return peak_bytes(lambda: loss().backward())
    torch.compiler.reset()
    return peak_bytes(memsave_fx.step(loss))


def draw(peaks: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6, 4), layout="constrained")).add_subplot()
    for name, row in peaks.items():
        colour, line = STYLES[name]
        axes.loglog(list(row), list(row.values()), f"o{line}", color=colour, label=name)
    axes.set(xlabel="tokens", ylabel="peak (MiB)")
    axes.set_xticks(LENGTHS, [f"{length:,}" for length in LENGTHS])
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--most", type=float, default=6e9)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    peaks: dict[str, dict[int, float]] = {name: {} for name in STYLES}
    for length in args.lengths:
        for name, row in peaks.items():
            is_padded, is_lean = name.endswith("padded"), name.startswith("memsave")
            if is_lean or not is_padded or MASK_BYTES * length**2 <= args.most:
                row[length] = peak(length, is_padded, is_lean) / 2**20
    rows = [[name, *map(row.get, args.lengths)] for name, row in peaks.items()]
    print(tabulate(rows, ["peak (MiB)", *args.lengths], "github", floatfmt=".0f"))
    if args.plot:
        draw(peaks, args.plot)


if __name__ == "__main__":
    main()
