# The gradient's variance and K-FAC's factors, on a small convolutional network.
model: {kind: zoo, name: cifar_3c3d}
batch_size: 32
strategy: {kind: quantities, names: [variance, kfac]}
