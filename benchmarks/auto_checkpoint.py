"""Train under real trainers with and without `auto_checkpoint`, and compare weights and peaks.

    pip install accelerate datasets lightning peft trl
    python -m benchmarks.auto_checkpoint [CASE ...]

Each case trains twice: plainly, and under a budget of 60% of that run's largest step. Batches grow,
and gradients add up over two passes. It fails if the results differ or a peak is over the budget.
"""

import argparse
import os
import random
import tempfile
import warnings
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn

import gradcost
from benchmarks import yardstick

SHARE, VOCAB, BATCHES = 0.6, 200, 12


class Peaks(list):
    """The second epoch's peaks, with the gradients that a pass finds. The first epoch plans."""

    passes = 0

    def around(self, model, run):
        self.passes += 1
        if self.passes <= BATCHES:
            return run()
        results = []
        held_bytes = sum(p.grad.nbytes for p in model.parameters() if p.grad is not None)
        self.append(held_bytes + yardstick.step_peak_bytes(lambda: results.append(run())))
        return results[0]


def rows():
    lengths = [length for length in range(52, 64 + 1, 4) for _ in range(BATCHES)]
    return [[random.randrange(2, VOCAB) for _ in range(length)] for length in lengths]


def language_model():
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"n_layer": 4, "n_embd": 32, "n_head": 32, "n_positions": 64, "vocab_size": VOCAB}
    config = AutoConfig.for_model("gpt2", **shape, bos_token_id=1, eos_token_id=1)
    return AutoModelForCausalLM.from_config(config)


def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCAB)}, "0"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def settings(folder, **changes):
    return {
        "output_dir": folder, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2,
        "num_train_epochs": 2, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 4,
        "logging_steps": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False,
        "gradient_checkpointing": False, "train_sampling_strategy": "sequential",
    } | changes  # fmt: skip


def run_trainer(trainer, block, peaks):
    from transformers import PrinterCallback

    trainer.remove_callback(PrinterCallback)
    step = trainer.training_step
    trainer.training_step = lambda *args: peaks.around(trainer.model, partial(step, *args))
    with block(trainer.model) as auto:
        trainer.train()
    names = ("loss", "eval_loss", "num_tokens", "entropy", "grad_norm")
    logs = [[row.get(name) for name in names] for row in trainer.state.log_history]
    return trainer.model, logs, auto


def hugging_face(folder, block, peaks, **changes):
    from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

    data = [{"input_ids": row} for row in rows()]
    trainer = Trainer(
        language_model(),
        TrainingArguments(**settings(folder, **changes)),
        DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        train_dataset=data,
        eval_dataset=data[:8],
    )
    return run_trainer(trainer, block, peaks)


def trl(folder, block, peaks, lora=False):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    data = Dataset.from_dict({"input_ids": rows()})
    trainer = SFTTrainer(
        language_model(),
        SFTConfig(**settings(folder)),
        train_dataset=data,
        eval_dataset=data.select(range(8)),
        processing_class=tokenizer(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True) if lora else None,
    )
    return run_trainer(trainer, block, peaks)


def lightning(folder, block, peaks, precision="32-true"):
    from lightning import LightningModule, Trainer

    class Autoencoder(LightningModule):
        def __init__(self):
            super().__init__()
            layers = [
                [nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.1)]
                for _ in range(8)
            ]
            self.encoder = nn.Sequential(*(nn.Sequential(*layer) for layer in layers))
            self.decoder = nn.Linear(32, 32)

        def training_step(self, batch, batch_idx):
            loss = nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)
            self.log("loss", loss, on_epoch=True, batch_size=len(batch))
            return loss

        def validation_step(self, batch):
            error = nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)
            self.log("error", error, batch_size=len(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Autoencoder()
    batches = [torch.randn(400 + 10 * index, 32) for index in range(BATCHES)]
    trainer = Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, precision=precision,
        default_root_dir=folder, logger=False, enable_progress_bar=False,
        enable_model_summary=False,
    )  # fmt: skip
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    run = loop.run
    loop.run = lambda *args: peaks.around(model, partial(run, *args))
    loader = partial(torch.utils.data.DataLoader, batch_size=None)
    with block(model) as auto:
        trainer.fit(model, loader(batches), loader(batches[:2]))
    return model, {name: value.item() for name, value in trainer.callback_metrics.items()}, auto


def loop(folder, block, peaks):
    model = language_model().train()
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    data = rows()

    def one_pass(tokens):
        logits = model(tokens, use_cache=False).logits
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
        return loss.item()

    with block(model) as auto:
        for index in [*range(BATCHES)] * 2:
            tokens = torch.tensor(data[4 * index : 4 * index + 4])
            losses.append(peaks.around(model, partial(one_pass, tokens)))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
    return model, losses, auto


CASES = {
    "loop": loop,
    "trainer": hugging_face,
    "trainer-bf16": partial(hugging_face, bf16=True),
    "trl": trl,
    "trl-lora": partial(trl, lora=True),
    "lightning": lightning,
    "lightning-bf16": partial(lightning, precision="bf16-mixed"),
}


def train(case, block):
    random.seed(0)
    torch.manual_seed(0)
    peaks = Peaks()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, logs, auto = case(folder, block, peaks)
    said = [str(w.message) for w in caught if w.category is gradcost.BudgetWarning]
    return [*model.state_dict().values(), torch.get_rng_state()], logs, max(peaks), auto, said


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    names, has_failed = parser.parse_args().cases or CASES, False
    print(f"{'case':16}{'plain':>10}{'budget':>10}{'peak':>10}  plannings  warnings  bit-identical")
    for name in names:
        tensors, logs, plain_bytes, _, _ = train(CASES[name], lambda model: nullcontext())
        budget = int(SHARE * plain_bytes)
        block = partial(gradcost.auto_checkpoint, step_budget=budget)
        own_tensors, own_logs, peak_bytes, auto, said = train(CASES[name], block)
        is_same = all(map(torch.equal, tensors, own_tensors)) and logs == own_logs
        sizes = "".join(f"{size:10}" for size in (plain_bytes, budget, peak_bytes))
        print(f"{name:16}{sizes}{auto.plannings:11}{len(said):10}  {is_same}", *said, sep="\n  ")
        has_failed |= not is_same or peak_bytes > budget
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
