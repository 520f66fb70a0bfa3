# A small GPT from the zoo, in mixed precision. It needs no extra and no network.
model: {kind: zoo, name: gpt, args: {layers: 2, seq_len: 64}}
batch_size: 8
accumulate: 2
precision: amp-bf16
optimizer: {kind: adamw, lr: 3e-4, implementation: fused}
memory_limit: 2GiB
labels: {team: docs}
