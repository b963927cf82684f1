"""A Lightning job on two ranks. Usage: lit.py OUT STRATEGY [--orch-profiler]"""

import os
import sys
import time
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

OUT = Path(sys.argv[1])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def on_train_start(self):
        (OUT / f"pid-{self.global_rank}").write_text(str(os.getpid()))

    def training_step(self, batch):
        time.sleep(0.03)
        loss = nn.functional.mse_loss(self.layer(batch), batch)
        with (OUT / f"losses-{self.global_rank}").open("a") as losses:
            print(loss.item(), file=losses)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    profiler = None
    if "--orch-profiler" in sys.argv:
        from orch_agent.lightning import OrchProfiler

        profiler = OrchProfiler()
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=sys.argv[2],
        max_epochs=-1,
        profiler=profiler,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Model(), DataLoader(torch.randn(20_000, 32), batch_size=4))
