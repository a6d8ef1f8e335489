"""What a save in the background costs a run, and what deduplication writes.

python -m benchmarks.long_run [--dir FOLDER] [--repeats N] [PART ...]
"""

import re
import shutil
import tempfile
from pathlib import Path

import torch

import shardstate as ss
from benchmarks.common import (
    Timing,
    gpt2_shapes,
    machine,
    module_of,
    parser_for,
    random_state,
    table,
    take_turns,
    timed,
    with_adam,
)
from shardstate.testing import Ranks, assert_equal


def no_copy(root, state, repeats):
    """The stall with copy=False."""
    timing = Timing()
    for _ in range(repeats + 1):
        seconds, future = timed(lambda: ss.save_async(root / "ckpt", state, copy=False))
        timing.seconds.append(seconds)
        shutil.rmtree(future.result().path)
    return f"The stall with copy=False: {Timing(timing.seconds[1:])} s"


def busy(root, state, repeats):
    """The background's time while the caller sleeps, and while it runs pure Python."""

    def spin(future):
        while not future.done():
            sum(n * n for n in range(2000))

    def turn(name):
        future = ss.save_async(root / "ckpt", state)
        if name != "idle":
            spin(future)
        saved = future.result()
        shutil.rmtree(saved.path)
        return {"write": saved.seconds - saved.stall_seconds}

    writes = take_turns(turn, ["idle", "a Python loop"], repeats)["write"]
    timings = {name: Timing(seconds) for name, seconds in writes.items()}
    idle = timings["idle"].median
    rows = [[name, it, f"{it.median / idle:.2f}x"] for name, it in timings.items()]
    return table(["the caller runs", "write, s", "over idle"], rows)


def memory(root, state, repeats):
    resident = []
    with ss.Checkpointer(root / "run", keep_last=1) as checkpointer:
        for step in range(30):
            checkpointer.save(step, state).result()
            status = Path("/proc/self/status").read_text()
            resident.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) >> 10)
    shutil.rmtree(root / "run")
    shown = {save: resident[save - 1] for save in (1, 2, 10, 20, 30)}
    return f"Resident MiB after each of 30 saves: {shown}; at most {max(resident)}"


def deduplicate(root, _, repeats):
    state = {
        "frozen": random_state(dict.fromkeys(range(100), (1250000,))),
        "trained": random_state(dict.fromkeys(range(100), (12500,))),
    }
    with ss.Checkpointer(root / "run", deduplicate=True) as checkpointer:
        saves = []
        for step in range(10):
            torch._foreach_add_(list(state["trained"].values()), 1)
            saves.append(checkpointer.save(step, state).result())
        files = [path for path in (root / "run").rglob("*") if path.is_file()]
        on_disk = sum(path.stat().st_size for path in files)
        checkpointer.delete(0)
        for step in checkpointer.steps():
            ss.verify(checkpointer.path(step))
        assert_equal(ss.load(checkpointer.path(9)), state)
    shutil.rmtree(root / "run")
    later = Timing([it.seconds for it in saves[1:]])
    return (
        f"500 MB frozen and 5 MB trained, 10 steps: {on_disk / 1e6:.1f} MB in all. The first save "
        f"took {saves[0].seconds:.2f} s, and later ones {later} s. With the first step deleted, "
        "the other nine verify."
    )


def _calls_that_do_not_save(root):
    checkpointer = ss.Checkpointer(root, every_seconds=3600)
    return [timed(lambda step=step: checkpointer.save(step, {}))[0] for step in range(20)]


def vote(root, _, repeats):
    with Ranks(2) as ranks:
        seconds = ranks.run(_calls_that_do_not_save, root)[0]
    return f"A call that only votes, on 2 ranks: {Timing(seconds[1:])} s"


def main():
    parts = {part.__name__: part for part in (no_copy, busy, memory, deduplicate, vote)}
    parser = parser_for(__doc__, parts)
    parser.add_argument("--dir", default=".", help="a folder on the storage to measure")
    args = parser.parse_args()
    print(machine(), "Medians, with the least and the most.", sep="\n")
    state = with_adam(module_of(random_state(gpt2_shapes())))
    with tempfile.TemporaryDirectory(dir=args.dir, prefix="benchmark-") as root:
        for name in args.parts:
            print(f"\n{parts[name](Path(root), state, args.repeats)}", flush=True)


if __name__ == "__main__":
    main()
