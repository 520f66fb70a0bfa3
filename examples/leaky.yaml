# Your own code. The service runs it only with --allow-code.
model: {kind: python, factory: "examples/leaky.py:build", args: {width: 256}}
batch_size: 64
