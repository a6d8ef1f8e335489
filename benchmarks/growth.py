"""How time and memory grow at ten times the leaves, the bytes, the boxes and the ranks.

python -m benchmarks.growth [leaves] [bytes] [boxes] [ranks]

Every loaded value is checked. "bytes" needs 5 GB of memory, and as much room in --disk.
"""

import itertools
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import shardstate as ss
from benchmarks.common import machine, parser_for, table
from benchmarks.scale import measured, size
from shardstate.testing import World
from tests.crowd import Load, Save
from tests.peak import peak_growth
from tests.scale import Pipeline

MOST_GROWTH = 12


def cost(call, repeats=1):
    """The least CPU time of all threads, and the growth of the resident set in the first call."""

    def timed():
        start = time.process_time()
        call()
        return time.process_time() - start

    # This also hands freed memory back, which only the smaller size would otherwise get to reuse.
    seconds, nbytes = zip(*(peak_growth(timed) for _ in range(repeats)), strict=True)
    return min(seconds), nbytes[0]


def leaves(path, times, repeats):
    """20,000 leaves of 256 bytes, ten to a dict."""
    values = torch.arange(20_000 * times * 64, dtype=torch.int32).view(-1, 10, 64)
    tree = {f"b{i}": {f"w{j}": w.clone() for j, w in enumerate(b)} for i, b in enumerate(values)}

    def check(loaded):
        found = torch.stack([leaf for block in loaded.values() for leaf in block.values()])
        assert list(loaded) == list(tree) and torch.equal(found.view_as(values), values)

    costs = {"save": cost(lambda: ss.save(path, tree), repeats)}
    torch._foreach_zero_([leaf for block in tree.values() for leaf in block.values()])
    costs["`load_into`"] = cost(lambda: ss.load_into(path, tree), repeats)
    check(tree)
    costs["`load`"] = cost(lambda: ss.load(path), repeats)
    check(ss.load(path))
    return {f"20,000 leaves: {name}": it for name, it in costs.items()}


def one_leaf(path, times, repeats):
    """At ten times, over 2**32 elements. It is saved in one order, and loaded in the other."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = (
        torch.randint(256, (n,), dtype=torch.uint8, generator=generator)
        for n in (110_001 * times, 4_000)
    )
    memory = torch.add(rows[:, None], columns).view(-1)
    orders = {
        "contiguous": (memory.view(len(rows), -1), rows, columns),
        "transposed": (memory.view(len(columns), -1).T, columns, rows),
    }
    costs = {}
    for saved, loaded in itertools.permutations(orders):
        source, (target, outer, inner) = orders[saved][0], orders[loaded]
        costs[f"save, {saved}"] = cost(lambda source=source: ss.save(path, source))
        memory.zero_()
        costs[f"`load_into`, {loaded}"] = cost(lambda target=target: ss.load_into(path, target))
        found = memory.view(len(outer), -1).split(step := -(-(1 << 20) // len(inner)))
        for block, part in zip(found, outer.split(step), strict=True):
            assert np.array_equal(block.numpy(), (part[:, None] + inner).numpy())
        for blob in path.iterdir():
            blob.unlink()
    return {f"One leaf of 0.44 GB: {name}": it for name, it in costs.items()}


def bricks(whole, ranks, dim):
    """Each rank's `Piece`: strips along ``dim``, each cut at random and dealt out at random."""
    random, side = np.random.default_rng(dim), len(whole)
    boxes = [[] for _ in range(ranks)]
    for strip in range(0, side, 16):
        cuts = np.sort(random.choice(np.arange(1, side), side // 16 - 1, replace=False)).tolist()
        for start, stop in itertools.pairwise([0, *cuts, side]):
            box = (start, strip), (stop - start, 16)
            boxes[random.integers(ranks)].append([pair[:: 1 - 2 * dim] for pair in box])
    return [
        ss.Piece.from_boxes(
            torch.cat(
                [whole[r : r + height, c : c + width] for (r, c), (height, width) in own], dim
            ),
            whole.shape,
            own,
            dim=dim,
        )
        for own in boxes
    ]


def boxes(path, times, repeats):
    """Four ranks, as threads, save upright bricks. Three load bricks that lie flat."""
    # On several cores, threads spend more time handing over the interpreter than planning.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    side = 16 * round(math.sqrt(1600 * times))
    whole = torch.arange(side * side, dtype=torch.int32).view(side, side)
    saved, wanted, expected = bricks(whole, 4, 0), bricks(0 * whole, 3, 1), bricks(whole, 3, 1)
    costs = {
        "save": cost(lambda: World(4).save(path, saved), repeats),
        "`load_into`": cost(lambda: World(3).load_into(path, wanted), repeats),
    }
    assert all(torch.equal(a.local, b.local) for a, b in zip(wanted, expected, strict=True))
    return {f"1,600 irregular boxes: {name}": it for name, it in costs.items()}


def ranks(path, times, repeats):
    """The simulation of `benchmarks.scale`, with tensors so small that only planning counts."""
    saving, loading = (Pipeline(n, fsdp * times, 8, shrink=16) for n, fsdp in ((16, 13), (8, 19)))
    costs = measured(
        Save(saving, path, [loading.tree(it) for it in (0, loading.ranks - 1)]), repeats
    )
    costs += measured(Load(loading, path), repeats)
    names = itertools.product(("save", "load"), ("rank 0", "another"))
    return {
        f"1,664 ranks, simulated: {verb}, {who}": (it.cpu_seconds, it.memory_bytes)
        for (verb, who), it in zip(names, costs, strict=True)
    }


def run(work, directory, times, repeats):
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        ss.save(path := Path(folder, "checkpoint"), torch.ones(1))
        ss.load(path)
        return work(path, times, repeats)


def main():
    parts = {"leaves": leaves, "bytes": one_leaf, "boxes": boxes, "ranks": ranks}
    parser = parser_for(__doc__, parts, repeats=2)
    parser.add_argument("--tmpfs", default="/dev/shm", help="for all but the large leaf")
    parser.add_argument("--disk", default=".", help="for the large leaf")
    args = parser.parse_args()
    rows, worst = [], 0
    for name in args.parts:
        directory, sizes = args.disk if name == "bytes" else args.tmpfs, []
        for times in (1, 10):
            # A process of its own, so that no memory is left over from other work.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                sizes.append(pool.submit(run, parts[name], directory, times, args.repeats).result())
        for work, (seconds, nbytes) in sizes[0].items():
            more_seconds, more_bytes = sizes[1][work]
            growth = more_seconds / seconds, more_bytes / max(nbytes, 1)
            worst = max(worst, *growth)
            cpu = f"{seconds:.2f} s", f"{more_seconds:.2f} s", f"{growth[0]:.1f}x"
            rows.append([work, *cpu, size(nbytes), size(more_bytes), f"{growth[1]:.1f}x"])
    print(machine(), end="\n\n")
    print(table(["Work", "CPU", "At 10x", "Growth", "Memory", "At 10x", "Growth"], rows))
    print(f"\nThe most growth is {worst:.1f}x, and the target is at most {MOST_GROWTH}x.")


if __name__ == "__main__":
    main()
