"""DistributedDataParallel with batch norm, for torchrun."""

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
torch.manual_seed(distributed.get_rank())
net = nn.Sequential(nn.Linear(256, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 10))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10_000):
    loss = nn.functional.cross_entropy(model(torch.randn(512, 256)), torch.randint(10, (512,)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    distributed.all_reduce(loss.detach().clone())
