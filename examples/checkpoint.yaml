# The zoo's small GPT, in 40% of the memory that its plain step takes.
model: {kind: zoo, name: gpt}
optimizer: adamw
strategy: {kind: checkpoint, step_budget: 40%}
