# Hessian backpropagation and a Newton step, on a 784-512-256-128-10 sigmoid network.
model: {kind: zoo, name: sigmoid_mlp}
batch_size: 128
strategy: {kind: hbp, newton: true, alpha: auto}
