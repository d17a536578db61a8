"""Train a compiled model under DistributedDataParallel, in two processes on this machine.

    python examples/train_distributed.py

Compile the module and then wrap it. The optimizer's step is compiled too. Each process also trains
an eager copy on the same batches, and checks after every step that the averaged gradients are the
same. At the end it checks that both processes have the same weights.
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
    optimizers = [torch.optim.SGD(each.parameters(), 0.05, momentum=0.5) for each in rivals]
    updates = [optimizers[0].step, minidynamo.compile(optimizers[1].step, fullgraph=True)]

    torch.manual_seed(rank)
    for step in range(STEPS):
        x = torch.randn(32, 16)
        gradients = []
        for rival, optimizer, update in zip(rivals, optimizers, updates, strict=True):
            optimizer.zero_grad()
            prediction = rival(x)
            loss = F.mse_loss(prediction, x[:, :1].abs())
            loss.backward()
            gradients.append([each.grad for each in rival.parameters()])
            update()
        torch.testing.assert_close(gradients[1], gradients[0])
        if rank == 0:
            print(f"step {step}: loss {loss.item():.4f}, by way of {prediction.grad_fn.name()}")

    weights = nn.utils.parameters_to_vector(compiled.parameters()).detach()
    torch.testing.assert_close(weights, nn.utils.parameters_to_vector(model.parameters()))
    everyones = [torch.empty_like(weights) for _ in range(PROCESSES)]
    distributed.all_gather(everyones, weights)
    torch.testing.assert_close(everyones, [weights] * PROCESSES, rtol=0, atol=0)
    if rank == 0:
        print(minidynamo.stats())
    distributed.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.spawn(work, (Path(folder, "store").as_uri(),), nprocs=PROCESSES)
    print("The gradients were eager's at every step, and the processes ended with equal weights.")


if __name__ == "__main__":
    main()
