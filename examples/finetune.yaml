# Full fine-tuning, where docs/guides/fine-tuning.md starts.
model: {kind: hf, id: HuggingFaceTB/SmolLM2-135M, seq_len: 256}
batch_size: 1
optimizer: adamw
