# One AdamW step of distilgpt2. Only its config is downloaded: the weights are random.
name: distilgpt2-128
model: {kind: hf, id: distilbert/distilgpt2, task: causal-lm, seq_len: 128}
batch_size: 4
optimizer: adamw
steps: 3
