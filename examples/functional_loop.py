"""A purely functional training loop. Stop it, and run it again on other ranks or another stage.

torchrun --nproc-per-node 2 examples/functional_loop.py CHECKPOINT STAGE STEPS
"""

import contextlib
import sys

import torch
import torch.distributed as dist
import torchopt
from torch import nn

import shardstate as ss
from shardstate import zero


def loss_fn(model, x):
    return nn.functional.mse_loss(model(x), x.sum(1, keepdim=True).sin())


def batch(step):
    rows = torch.randn(48, 4, generator=torch.Generator().manual_seed(step))
    return rows.chunk(dist.get_world_size())[dist.get_rank()]


def main(path, stage, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
    state = zero.init(model, torchopt.adamw(lr=0.02), stage=stage, max_grad_norm=1.0)
    with contextlib.suppress(FileNotFoundError):
        state = ss.load(path, like=state)
    while state["step"] < steps:
        state, metrics = zero.step(state, loss_fn, batch(state["step"]))
        if state["step"] % 10 == 0:
            ss.save(path, state)
            if dist.get_rank() == 0:
                print(f"step {state['step']}: loss {metrics.loss:.6f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    dist.destroy_process_group()
