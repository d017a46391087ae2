"""Fine-tunes a model with LoRA under the Transformers Trainer, with and without memsave."""

import argparse
import inspect
import subprocess
import sys
import tempfile
import textwrap

import peft
import torch
import transformers

import memsave_fx
from memsave_fx.meter import peak_bytes

LOAD = """
import sys
sys.modules["memsave_fx"] = None  # so that importing it would fail
import peft
model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])
assert any(p.any() for name, p in model.named_parameters() if "lora_B" in name)
"""


class MeteredTrainer(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        losses, step = [], super().training_step
        peak = peak_bytes(lambda: losses.append(step(*args, **kwargs)), self.args.device)
        self.peaks.append(peak)
        return losses[0]


def train(args: argparse.Namespace, folder: str, is_lean: bool) -> tuple[list[float], int]:
    """The loss curve and the highest peak."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [inspect.getdoc(member) for member in vars(textwrap).values() if callable(member)] * 8
    data = [tokenizer(text, truncation=True, max_length=args.length) for text in texts if text]
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, use_cache=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    settings = transformers.TrainingArguments(
        folder,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = MeteredTrainer(model, settings, collator, data)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.peaks = []
    if is_lean:
        memsave_fx.attach(trainer)  # the only difference
    trainer.train()
    trainer.save_model()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log], max(trainer.peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=160, help="the most tokens in a text")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("eager", "memsave"):
            losses, peak = train(args, folder, name == "memsave")
            curve = " ".join(f"{loss:.4f}" for loss in losses)
            print(f"{name:8} peak {peak / 2**20:5.0f} MiB    losses {curve}")
        subprocess.run([sys.executable, "-c", LOAD, folder], check=True)
    print("the checkpoint loads without memsave_fx")


if __name__ == "__main__":
    main()
