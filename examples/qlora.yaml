# QLoRA with a chunked loss, where docs/guides/fine-tuning.md ends.
model: {kind: hf, id: HuggingFaceTB/SmolLM2-135M, seq_len: 256}
batch_size: 1
optimizer: adamw
precision: bf16
lora: 16
strategy: {kind: checkpoint, policy: blocks}
quantize: nf4
chunked_loss: true
