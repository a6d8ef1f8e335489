"""gather and shard on two gloo ranks, beside DTensor's full_tensor and redistribute per leaf.

python -m benchmarks.move [--repeats N] [WORKLOAD ...]
"""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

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

WORKLOADS = {
    "gpt2": gpt2_shapes(),
    "small": {f"leaf{n}": (32, 32) for n in range(5000)},
    "tiny": {f"leaf{n}": (32, 32) for n in range(5)},
}


def contest(workload, repeats):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("x",))
    whole = random_state(WORKLOADS[workload])
    rows = ss.shard(whole, mesh, ss.P("x"))
    # Matrices go from rows to columns. A vector has only rows.
    matrices = {name: leaf for name, leaf in rows.items() if leaf.ndim == 2}
    rank = mesh.get_rank()

    def check(name, result):
        for key, leaf in result.items():
            if name.endswith(("gather", "full_tensor")):
                assert torch.equal(leaf, whole[key]), (name, key)
            else:
                assert torch.equal(leaf.to_local(), whole[key].chunk(2, 1)[rank]), (name, key)

    calls = {
        "gather": lambda: ss.gather(rows),
        "full_tensor": lambda: {name: leaf.full_tensor() for name, leaf in rows.items()},
        "shard": lambda: ss.shard(matrices, mesh, ss.P(None, "x")),
        "redistribute": lambda: {n: x.redistribute(mesh, [Shard(1)]) for n, x in matrices.items()},
    }
    timings = interleave(calls, repeats, check)
    return [
        [workload, ours, str(timings[ours]), theirs, str(timings[theirs]), f"{ratio:.1f}x"]
        for ours, theirs in (("gather", "full_tensor"), ("shard", "redistribute"))
        for ratio in [timings[theirs].median / timings[ours].median]
    ]


def main():
    args, rows = parser_for(__doc__, WORKLOADS, ["gpt2", "small"]).parse_args(), []
    for workload in args.parts:
        rows += on_ranks(2, contest, workload, args.repeats)[0]
    print(machine(), "Seconds on the slower rank: medians, with the least and the most.", sep="\n")
    print(table(["workload", "ours", "seconds", "per leaf", "seconds", "speed-up"], rows))


if __name__ == "__main__":
    main()
