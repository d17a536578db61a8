"""Train a compiled model under DistributedDataParallel, in two processes on this machine.

    python examples/train_distributed.py

Compile the module and then wrap it. Each process also trains an eager copy on the same batches,
and checks after every step that the averaged gradients are the same.
"""

import copy
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import distributed, multiprocessing, nn
from torch.nn.parallel import DistributedDataParallel

import minidynamo

PROCESSES, STEPS = 2, 10


def work(rank: int, meeting_place: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", meeting_place, world_size=PROCESSES, rank=rank)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.SiLU(), nn.Linear(64, 1))
    compiled = minidynamo.compile(copy.deepcopy(model), fullgraph=True)
    rivals = [DistributedDataParallel(each) for each in (model, compiled)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in rivals]

    torch.manual_seed(rank)
    for step in range(STEPS):
        x = torch.randn(32, 16)
        gradients = []
        for rival, optimizer in zip(rivals, optimizers, strict=True):
            optimizer.zero_grad()
            prediction = rival(x)
            loss = F.mse_loss(prediction, x[:, :1].abs())
            loss.backward()
            gradients.append([each.grad for each in rival.parameters()])
            optimizer.step()
        torch.testing.assert_close(gradients[1], gradients[0])
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}, by way of {prediction.grad_fn.name()}")
    distributed.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(work, (Path(folder, "store").as_uri(),), nprocs=PROCESSES)
    print("The gradients were eager's at every step.")


if __name__ == "__main__":
    main()
