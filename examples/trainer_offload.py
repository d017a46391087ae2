"""Fine-tunes a pretrained model with and without a limit on the memory of the whole process.

With LoRA the frozen weights stream from their file. With --full the gradients and the optimizer's
state are offloaded. Each run has a process of its own.
"""

import argparse
import inspect
import resource
import subprocess
import sys
import tempfile
import textwrap

import peft
import psutil
import transformers

import memsave_fx


def train(args: argparse.Namespace, folder: str) -> None:
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [inspect.getdoc(member) for member in vars(textwrap).values() if callable(member)]
    data = [tokenizer(text * 8, truncation=True, max_length=64) for text in texts if text]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    settings = transformers.TrainingArguments(
        folder,
        max_steps=args.steps,
        per_device_train_batch_size=1,
        gradient_checkpointing=True,
        learning_rate=1e-4 if args.full else 1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    before = psutil.Process().memory_info().rss
    # In the dtype of its file, a weight is mapped, and takes no memory until it is read.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    model.config.use_cache = False
    if not args.full:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    trainer = transformers.Trainer(model, settings, collator, data)
    trainer.remove_callback(transformers.PrinterCallback)
    if args.run == "memsave":
        memsave_fx.attach(trainer, memory=before + args.mebibytes * 2**20, offload=folder)
    trainer.train()
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before  # as Linux counts it
    curve = " ".join(f"{log['loss']:.4f}" for log in trainer.state.log_history if "loss" in log)
    print(f"{args.run:8} grew by {peak / 2**20:5.0f} MiB    losses {curve}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--full", action="store_true", help="train all the weights")
    parser.add_argument("--mebibytes", type=int, help="by which the process may grow")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--run", choices=("eager", "memsave"), help="only this one")
    args = parser.parse_args()
    args.mebibytes = args.mebibytes or (1500 if args.full else 650)
    if args.run:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            train(args, folder)
        return
    for run in ("eager", "memsave"):
        subprocess.run([sys.executable, *sys.argv, "--run", run], check=True)


if __name__ == "__main__":
    main()
