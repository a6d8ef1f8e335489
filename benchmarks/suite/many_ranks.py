"""The contests on several gloo ranks, all on tmpfs. A time is that of the slowest rank."""

import dataclasses

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common import gpt2_shapes, module_of, on_ranks, random_state, with_adam
from benchmarks.suite.field import CONTENDERS
from benchmarks.suite.limits import Raw, checksum_pass
from benchmarks.suite.work import Work, empty_folder

_RESHARDERS = ["shardstate", "shardstate, cooperative", "DCP", "DCP, tuned", "DCP, safetensors"]


def _mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def _total(count):
    dist.all_reduce(count := torch.tensor(count))
    return count.item()


def rows(settings):
    return _reshard(settings, 0)


def columns(settings):
    return _reshard(settings, 1)


def _reshard(settings, dim):
    """GPT-2's weights are saved by rows on 4 ranks, and loaded on 3 with matrices cut at `dim`."""
    with empty_folder(settings.tmpfs / "reshard") as root:
        on_ranks(4, _save_rows, settings, root)
        return on_ranks(3, _load_recut, settings, root, dim)[0]


def _gpt2_cut(scale, dim):
    mesh, state = _mesh(), {}
    for name, tensor in random_state(gpt2_shapes(scale)).items():
        cut = [Shard(min(dim, tensor.ndim - 1))]
        state[name] = distribute_tensor(tensor, mesh, cut, src_data_rank=None).clone()
    return state


def _save_rows(settings, root):
    state = _gpt2_cut(settings.scale, 0)
    for name in _RESHARDERS:
        if name in settings.contenders:
            CONTENDERS[name][1]().save(root / name, state)


def _load_recut(settings, root, dim):
    work = Work(_gpt2_cut(settings.scale, dim))
    needed = _total(work.nbytes)
    if (name := "raw, buffered") in settings.contenders:
        (root / name).mkdir(exist_ok=True)
        Raw().save(root / name, work.buffer)

    def turn(name, contender):
        work.wipe(contender)
        found, _ = work.measure(lambda: contender.load_into(root / name, work.state_for(contender)))
        work.check(name)
        # Less than is needed means that the files were mapped, and so there is no count.
        read = _total(found["read"]) / needed
        return {"load": found["seconds"], **({"load.read": read} if read >= 1 else {})}

    return settings.contest(turn, [*_RESHARDERS, "raw, buffered"])


def _saves(settings, work):
    """A turn that times a save, and checks it by loading."""

    def turn(name, contender):
        state = work.state_for(contender)
        with empty_folder(settings.tmpfs / "checkpoint") as folder:
            found, _ = work.measure(lambda: contender.save(folder, state))
            work.wipe(contender)
            contender.load_into(folder, state)
        work.check(name)
        return {"save": found["seconds"]}

    return turn


def fsdp(settings):
    return on_ranks(4, _fsdp, settings)[0]


def _fsdp(settings):
    model, mesh = module_of(random_state(gpt2_shapes(settings.scale))), _mesh()
    for module in (*model.h.children(), model):
        fully_shard(module, mesh=mesh)
    turn = _saves(settings, Work(with_adam(model)))
    return settings.contest(turn, ["shardstate", "raw, buffered", "DCP", "DCP, tuned"])


def replicas(settings):
    return on_ranks(2, _replicas, settings)[0]


def _replicas(settings):
    """Comparing costs what a save takes over one that trusts, in the same round."""
    model = DistributedDataParallel(module_of(random_state(gpt2_shapes(settings.scale))))
    work = Work({"model": model})
    save, one_pass = _saves(settings, work), checksum_pass(work.buffer)

    def turn(name, contender):
        if isinstance(contender, Raw):
            return {"compare": work.measure(one_pass)[0]["seconds"]}
        return save(name, contender)

    # A small difference of two times needs many rounds.
    settings = dataclasses.replace(settings, repeats=3 * settings.repeats)
    figures = settings.contest(turn, ["shardstate", "shardstate, trust", "raw, buffered"])
    saves, compare = figures.get("save", {}), {}
    if len(saves) == 2:
        compare["shardstate"] = [keep - trust for keep, trust in zip(*saves.values(), strict=True)]
    if "compare" in figures:
        compare["raw, one checksum pass"] = figures["compare"]["raw, buffered"]
    return {"save": saves, "compare": compare}
