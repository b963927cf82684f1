"""A Ray Train job on two workers, in a Ray of its own. Usage: ray_train.py OUT RAY_FOLDER"""

import os
import sys
import time
from pathlib import Path

import ray
import ray.train.torch
import torch
from torch import nn


def loop(config):
    out, rank = Path(config["out"]), ray.train.get_context().get_world_rank()
    (out / f"pid-{rank}").write_text(str(os.getpid()))
    model = ray.train.torch.prepare_model(nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with (out / f"losses-{rank}").open("w", buffering=1) as losses:
        while True:
            time.sleep(0.03)
            loss = model(torch.randn(4, 32)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(loss.item(), file=losses)


if __name__ == "__main__":
    ray.init(
        address="local",
        num_cpus=2,
        object_store_memory=80 << 20,
        include_dashboard=False,
        _temp_dir=sys.argv[2],
    )
    ray.train.torch.TorchTrainer(
        loop,
        train_loop_config={"out": sys.argv[1]},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=f"{sys.argv[1]}/results"),
    ).fit()
