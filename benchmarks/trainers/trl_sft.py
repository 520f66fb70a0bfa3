"""TRL's SFTTrainer on distilgpt2's own weights, with texts of many lengths."""

import random

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

random.seed(0)
words = ["memory", "peaks", "in", "the", "backward", "pass", "of", "a", "step"]
texts = [" ".join(random.choices(words, k=random.randint(8, 40))) for _ in range(500)]
settings = SFTConfig("out", per_device_train_batch_size=2, use_cpu=True, bf16=False, report_to=[])
SFTTrainer(
    "distilbert/distilgpt2", settings, train_dataset=Dataset.from_dict({"text": texts})
).train()
