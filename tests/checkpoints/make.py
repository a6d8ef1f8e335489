"""Write the golden checkpoints that are missing: ``python -m tests.checkpoints.make``.

One that exists is never written again, since its worth is that an earlier release wrote it. To
cover a new feature of the format, add a checkpoint.
"""

import random
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardstate as ss
from shardstate.testing import Ranks
from tests import files
from tests.checkpoints import contents


def single(path):
    tree = {"builtins": contents.builtins(), "classes": contents.classes()}
    tree["selected"] = {"kept": 1, "left out": 2}
    ss.save(path, tree, select="!selected/left out", metadata=contents.METADATA)


def ranks(path):
    rank, whole = dist.get_rank(), contents.shared()
    mesh = init_device_mesh("cpu", (2, 2))
    placements = {
        "grid": (Shard(0), Shard(1)),
        "empty_cells": (Shard(0), Shard(0)),
        "replicated": (Replicate(), Replicate()),
    }
    tree = {
        name: distribute_tensor(whole[name], mesh, placed, src_data_rank=None)
        for name, placed in placements.items()
    }
    start, stop = [0, 4, 8, 13, 15][rank : rank + 2]
    tree["flat"] = ss.Piece.from_flat(whole["flat"].flatten()[start:stop], (5, 3), start)
    boxes = [(0, 4, 0, 2), (0, 1, 2, 4), (1, 4, 2, 3), (1, 4, 3, 4)]
    top, bottom, left, right = boxes[rank]
    tree["boxes"] = ss.Piece(whole["boxes"][top:bottom, left:right], (4, 4), (top, left))

    tree |= contents.own(rank)
    tree["loader"] = ss.PerRank(tree["loader"])
    tree["norm"] = torch.nn.BatchNorm1d(2)
    tree["norm"].load_state_dict(contents.norm(rank))
    seeds = contents.seeds(rank)
    torch.manual_seed(seeds["torch"])
    np.random.seed(seeds["numpy"])
    random.seed(seeds["python"])
    tree["rng"] = ss.RNGState()
    tree["meter"] = contents.Meter(contents.meter(rank))
    if rank >= 2:
        tree |= contents.last_stage(rank)
        tree["stage"]["position"] = ss.PerRank(tree["stage"]["position"])
    with files.small_blobs(4096), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*differ")
        ss.save(path, tree)


def run(path):
    mesh = init_device_mesh("cpu", (2,))
    state = contents.objects(lambda model: fully_shard(model, mesh=mesh))
    model, optimizer = state["model"], state["optim"]

    def split(tensor):
        if not tensor.ndim:
            return tensor
        return distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)

    with ss.Checkpointer(path, deduplicate=True) as checkpointer:
        for step, metric in contents.METRICS.items():
            values = contents.training(step)
            model.load_state_dict({name: split(it) for name, it in values["model"].items()})
            for name, slots in values["optim"]["state"].items():
                optimizer.state[model.get_parameter(name)] = {k: split(v) for k, v in slots.items()}
            [options] = values["optim"]["param_groups"]
            optimizer.param_groups[0] |= {k: v for k, v in options.items() if k != "params"}
            state["sched"].load_state_dict(values["sched"])
            state["sampler"].bit_generator.state = values["sampler"]
            state["step"] = step
            checkpointer.save(step, state, metric=metric)
        checkpointer.make_self_contained(4)


def zero(path):
    model = torch.nn.Linear(2, 2, bias=False)
    model.load_state_dict({"weight": contents.WEIGHTS[0]})
    state = ss.zero.init(model, contents.sgd, stage=2, loss_scale=4.0)
    state, _ = ss.zero.step(state, contents.summed, contents.BATCHES[0])
    state, _ = ss.zero.step(state, contents.summed, contents.BATCHES[1], update=False)
    ss.save(path, state)


if __name__ == "__main__":
    for write, size in (single, 1), (ranks, 4), (run, 2), (zero, 2):
        if not (path := contents.FOLDER / write.__name__).exists():
            with Ranks(size) as processes:
                processes.run(write, path)
            print(f"Wrote {path}")
