"""Hugging Face's Trainer on a small GPT-2, with accumulation and evaluation."""

import random

from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
shape = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 5000, "n_positions": 64}
model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **shape))
rows = [[random.randrange(5000) for _ in range(64)] for _ in range(4000)]
data = [{"input_ids": row, "labels": row} for row in rows]
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=10,
    logging_steps=5,
    use_cpu=True,
    report_to=[],
)
Trainer(model, arguments, train_dataset=data, eval_dataset=data[:32]).train()
