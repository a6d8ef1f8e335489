"""The contests in one process. Each returns ``{figure: {contender: [value, ...]}}``."""

import torch

from benchmarks.common import gpt2_shapes, random_state
from benchmarks.suite.field import CONTENDERS, is_peer
from benchmarks.suite.limits import Raw, accepts_direct_io
from benchmarks.suite.many_ranks import on_ranks
from benchmarks.suite.work import Work, empty_folder, set_cache

EVERYBODY = ["shardstate", "raw, buffered", *filter(is_peer, CONTENDERS)]
SMALL_LEAF = "h.6.ln_1.weight"


def gpt2_with_adam(scale):
    shapes = gpt2_shapes(scale)
    for name, shape in list(shapes.items()):
        shapes |= {f"{name}.exp_avg": shape, f"{name}.exp_avg_sq": shape, f"{name}.step": ()}
    return random_state(shapes)


def disk(settings):
    state = random_state(gpt2_shapes(settings.scale))
    return _save_and_load(settings, settings.disk, state, _on_disk(settings), ["cold", "warm"])


def tmpfs(settings):
    state = gpt2_with_adam(settings.scale)
    return _save_and_load(settings, settings.tmpfs, state, EVERYBODY, ["into", "new"], SMALL_LEAF)


def small(settings):
    leaves = max(round(20_000 * settings.scale), 1)
    state = random_state({f"leaf{n}": (1024,) for n in range(leaves)})
    # These two would write and sync a file or more for each leaf.
    unfit = ("TorchSnapshot, unbatched", "Orbax, no OCDBT")
    names = [name for name in _on_disk(settings) if name not in unfit]
    leaf = f"leaf{leaves // 2}"
    return _save_and_load(settings, settings.disk, state, names, ["warm", "new"], leaf)


def _on_disk(settings):
    with empty_folder(settings.disk / "trial") as folder:
        direct = accepts_direct_io(folder)
    return EVERYBODY[:2] + ["raw, direct"] * direct + EVERYBODY[2:]


def _save_and_load(settings, root, tree, names, loads, leaf=None):
    """A load is ``cold``, ``warm`` or just ``into`` the tree; or it makes ``new`` tensors."""
    work = Work(tree)

    def turn(name, contender):
        state, figures = work.state_for(contender), {}

        def measure(what, verb, *args):
            found, result = work.measure(lambda: verb(folder, *args))
            figures.update({what: found["seconds"], f"{what}.memory": found["bytes"] / 2**20})
            return result

        with empty_folder(root / "checkpoint") as folder:
            measure("save", contender.save, state)
            for how in loads:
                if how in ("cold", "warm"):
                    set_cache(folder, warm=how == "warm")
                if how == "new":
                    work.check(name, measure(how, contender.load, state))
                else:
                    work.wipe(contender)
                    measure(how, contender.load_into, state)
                    work.check(name)
            if leaf and hasattr(contender, "load_leaf"):
                loaded = measure("leaf", contender.load_leaf, leaf, torch.zeros_like(tree[leaf]))
                work.check(name, {leaf: loaded}, [leaf])
        return figures

    return settings.contest(turn, names)


def stall(settings):
    # TorchSnapshot needs a store, and a rank comes with one on loopback.
    return on_ranks(1, _stall, settings)


def _stall(settings):
    """The time until the state may be edited. It is then, and the old values must load."""
    work = Work(gpt2_with_adam(settings.scale))
    tensors, copies = list(work.tensors.values()), list(work.copies.values())

    def turn(name, contender):
        if isinstance(contender, Raw):
            work.wipe(contender)
            found, _ = work.measure(lambda: torch._foreach_copy_(copies, tensors))
        else:
            with empty_folder(settings.tmpfs / "checkpoint") as folder:
                found, wait = work.measure(lambda: contender.save_async(folder, work.tree))
                work.wipe(contender)
                wait()
                contender.load_into(folder, work.tree)
        work.check(name)
        return {"stall": found["seconds"]}

    names = ["shardstate", "raw, buffered", "DCP", "DCP, tuned", "torch-checkpointing"]
    figures = settings.contest(turn, [*names, "TorchSnapshot, unbatched", "Orbax"])
    return {
        figure: {name.replace("buffered", "a copy"): it for name, it in by_name.items()}
        for figure, by_name in figures.items()
    }
