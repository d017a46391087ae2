"""A language model's head and loss, without ever holding the logits."""

import argparse

import torch
import torch.nn.functional as F
from meter import print_peak
from torch import Tensor, nn


class LanguageModel(nn.Module):
    def __init__(self, words: int, width: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.block = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.size(1))
        logits = self.head(self.block(self.embed(tokens), mask, is_causal=True))
        guesses, targets = logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
        return F.cross_entropy(guesses.float(), targets, label_smoothing=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=32_000, help="the size of the vocabulary")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()
    model, tokens = LanguageModel(args.words), torch.randint(args.words, (args.batch, args.length))

    print(f"the logits alone would take {tokens.numel() * args.words * 4 / 2**20:.0f} MiB")
    for name, run in {"eager": model, "memsave": torch.compile(model, backend="memsave")}.items():
        model.zero_grad()
        print_peak(name, lambda run=run: run(tokens).backward())


if __name__ == "__main__":
    main()
