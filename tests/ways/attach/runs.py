"""Short runs of the real trainers, on a small language model."""

import lightning
import torch
import torch.nn.functional as F
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

from memsave_fx.meter import peak_bytes
from tests.models import language_model

WORDS = 6000


def tokenizer():
    inner = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w3"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def tokens(count, length, spread=0):
    seeded = torch.Generator().manual_seed(length)
    lengths = [length - spread * (index % 7) for index in range(count)]
    return [torch.randint(4, WORDS, (n,), generator=seeded).tolist() for n in lengths]


def texts(count, length, spread=0):
    return [" ".join(f"w{i}" for i in row) + " " for row in tokens(count, length, spread)]


def arguments(folder, steps=2, **more):
    return {
        "output_dir": str(folder),
        "max_steps": steps,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_checkpointing": True,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        **more,
    }


def plain(folder, kind=transformers.Trainer, model=None, spread=0, **more):
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    data = [{"input_ids": row} for row in tokens(32, 128, spread)]
    settings = transformers.TrainingArguments(**arguments(folder, **more))
    return kind(model or language_model(), settings, collator, data, data[:8])


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        logits = outputs.logits[:, :-1].flatten(0, 1)
        loss = F.cross_entropy(logits, labels[:, 1:].flatten(), label_smoothing=0.1)
        return (loss, outputs) if return_outputs else loss


def own_loss(folder, **more):
    return plain(folder, OwnLoss, **more)


def sft(folder, spread=0, **more):
    data = Dataset.from_dict({"text": texts(32, 127, spread)})
    settings = trl.SFTConfig(**arguments(folder, **more))
    return trl.SFTTrainer(language_model(), settings, None, data, data, tokenizer())


def dpo(folder, spread=0, **more):
    columns = {"prompt": 16, "chosen": 80, "rejected": 70}
    data = Dataset.from_dict({name: texts(32, n, spread * (n > 16)) for name, n in columns.items()})
    settings = trl.DPOConfig(**arguments(folder, **more))
    return trl.DPOTrainer(
        language_model(lora=True), args=settings, train_dataset=data, processing_class=tokenizer()
    )


def grpo(folder, spread=0, **more):
    def reward(completions, **_):
        return [float(text.count("1")) for text in completions]

    data = Dataset.from_dict({"prompt": texts(32, 100, spread)})
    settings = trl.GRPOConfig(
        **arguments(folder, **more), num_generations=2, max_completion_length=8
    )
    return trl.GRPOTrainer(language_model(), reward, settings, data, processing_class=tokenizer())


def train(trainer):
    """The peak of the last step, and what a user would see of the run."""
    peaks, training_step = [], trainer.training_step

    def metered(*args, **kwargs):
        losses = []
        peaks.append(peak_bytes(lambda: losses.append(training_step(*args, **kwargs))))
        return losses[0]

    trainer.training_step = metered
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    logged = [{name: v for name, v in log.items() if "time" not in name} for log in logs]
    return peaks[-1], (logged, dict(trainer.model.named_parameters()))


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.peaks = language_model(), []
        self.model.gradient_checkpointing_enable()

    def training_step(self, batch, batch_idx):
        outputs = self.model(input_ids=batch, labels=batch)
        self.log("loss", outputs.loss)
        self.log_dict({"twice": 2 * outputs.loss}, prog_bar=True)
        return outputs.loss

    def validation_step(self, batch):
        self.log("held_out", self.model(input_ids=batch, labels=batch).loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def optimizer_step(self, *args, **kwargs):
        step = super().optimizer_step
        self.peaks.append(peak_bytes(lambda: step(*args, **kwargs)))


def fit(module, steps=2, **more):
    batches = torch.utils.data.DataLoader(torch.tensor(tokens(32, 128)), 4)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=steps, logger=False, enable_checkpointing=False,
        enable_progress_bar=False, enable_model_summary=False, limit_val_batches=1,
        val_check_interval=steps, **more,
    )  # fmt: skip
    trainer.fit(module, batches, batches)
    return trainer
