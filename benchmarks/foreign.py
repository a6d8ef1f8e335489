"""Load a checkpoint that DCP wrote on 2 ranks, with shardstate and with DCP.

python -m benchmarks.foreign [--dir FOLDER] [--repeats N] [WORKLOAD ...]
"""

import tempfile
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardstate as ss
from benchmarks.common import (
    gpt2_shapes,
    interleave,
    machine,
    on_ranks,
    parser_for,
    random_state,
    table,
)

WORKLOADS = {"gpt2": gpt2_shapes(), "small": {f"leaf{n}": (32, 32) for n in range(2000)}}


def laid_out(workload):
    state = random_state(WORKLOADS[workload])
    ranks = dist.get_world_size()
    return ss.shard(state, ss.Mesh({"x": ranks}), ss.P("x")) if ranks > 1 else state


def contest(folder, workload, repeats, save):
    warnings.simplefilter("ignore")
    state = laid_out(workload)
    if save:
        dcp.save(state, checkpoint_id=folder)
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    ours, theirs = ([getattr(t, "_local_tensor", t) for t in d.values()] for d in (target, state))

    def check(name, result):
        assert all(map(torch.equal, ours, theirs)), f"{name} loaded other values"
        torch._foreach_zero_(ours)

    calls = {
        "shardstate": lambda: ss.load_into(folder, target),
        "DCP": lambda: dcp.load(target, checkpoint_id=folder),
    }
    ours_took, theirs_took = interleave(calls, repeats, check).values()
    ratio = theirs_took.median / ours_took.median
    return [workload, dist.get_world_size(), str(ours_took), str(theirs_took), f"{ratio:.1f}x"]


def main():
    parser = parser_for(__doc__, WORKLOADS)
    parser.add_argument("--dir", help="where to write; by default the temporary folder")
    args, rows = parser.parse_args(), []
    for workload in args.parts:
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            for ranks in (2, 1):
                rows.append(on_ranks(ranks, contest, folder, workload, args.repeats, ranks == 2)[0])
    print(machine(), "Seconds on the slower rank: medians, with the least and the most.", sep="\n")
    print(table(["workload", "ranks that load", "shardstate", "DCP", "speed-up"], rows))


if __name__ == "__main__":
    main()
