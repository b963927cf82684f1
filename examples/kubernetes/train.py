"""A small DDP job with something to find: rank 1 reads its batches from a slow disk."""

import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset


class Batches(IterableDataset):
    def __iter__(self):
        while True:
            yield self.read()

    def read(self) -> torch.Tensor:
        time.sleep(0.25 if dist.get_rank() == 1 else 0.01)
        return torch.randn(32, 64)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in DataLoader(Batches(), batch_size=None):
    torch.nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
