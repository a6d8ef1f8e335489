"""Jobs whose only back end is NCCL, under its strict stand-in."""

import contextlib
import os
import signal
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import shardstate as ss
from shardstate import engine
from tests.simulated_cuda import needs_compiler
from tests.strict_nccl import job, nccl_outcomes, nccl_ranks

pytestmark = needs_compiler


def tree():
    """Equal on all ranks. Only the first leaf is large, and the others split unevenly."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(768, 1024), (5, 7), (2, 3), (301, 40)]
    return [torch.randn(shape, generator=generator) for shape in shapes]


def world_mesh():
    return ss.Mesh({"x": dist.get_world_size()})


def own_gpu():
    return torch.device("cuda", dist.get_rank())


def check(found, expected, device=None):
    for one, other in zip(found, expected, strict=True):
        assert device is None or one.device == device
        assert torch.equal(one.cpu(), other)


def calls():
    """Since the last time."""
    made = dict(job.cost.calls)
    job.cost.calls.clear()
    return made


def be_strict():
    rank, peer = dist.get_rank(), 1 - dist.get_rank()
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2) + torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device="cuda:0"), group=dist.new_group())

    work = dist.all_reduce(total := torch.ones(1, device="cuda"), async_op=True)
    assert total.item() == 1
    work.wait()
    assert total.item() == 2 and not job.cost.connections

    rows = torch.tensor([[1], [2]], device="cuda") * rank
    verb = dist.isend if rank else dist.irecv
    tagged = zip(rows, (rank, peer), strict=True)
    dist.batch_isend_irecv([dist.P2POp(verb, row, peer, tag=tag) for row, tag in tagged])[0].wait()
    assert rows.tolist() == [[1], [2]] and len(job.cost.connections) == 1


def test_the_stand_in_is_strict():
    nccl_ranks(2, be_strict)


def move_host_tensors():
    rows = ss.shard(tree(), world_mesh(), ss.P("x"))
    columns = ss.shard(rows, world_mesh(), ss.P(None, "x"))
    check(ss.gather(columns), tree())
    check([leaf.full_tensor() for leaf in columns], tree())
    some = ss.shard(rows, ss.Mesh({"x": 2}, ranks=[1, 2]), ss.P("x"))
    check(ss.gather(some), tree())
    assert job.cost.communicators == 0


@pytest.mark.parametrize("setup", ["nothing", pytest.param("device_id", marks=pytest.mark.heavy)])
def test_host_tensors_move_and_compute_without_nccl(setup):
    nccl_ranks(3, move_host_tensors, setup=setup)


def pieces(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = torch.arange(size * 4.0).view(size, 4)
    return [ss.Piece(whole[rank : rank + 1].to(device), whole.shape, (rank, 0))], [whole]


def move_without_set_device():
    held, whole = pieces("cuda:0")
    check(ss.gather(held), whole, torch.device("cuda:0"))
    assert job.cost.communicators == 0
    held, whole = pieces(own_gpu())
    check(ss.gather(held), whole, own_gpu())
    assert calls() == {"all_gather": 1} and torch.cuda.current_device() == 0


@pytest.mark.heavy
def test_a_move_uses_the_tensors_gpu_and_ranks_may_share_one():
    nccl_ranks(2, move_without_set_device, setup="nothing")


def gather_and_scatter():
    rank, size = dist.get_rank(), dist.get_world_size()
    leaves = [leaf.requires_grad_() for leaf in tree()]
    rows = ss.shard(leaves, world_mesh(), ss.P("x"), device="cuda")
    assert job.cost.communicators == 0

    with mock.patch.object(engine, "unpack", wraps=engine.unpack) as unpack:
        check(ss.gather(rows[:1], bucket_bytes=4096), leaves[:1], own_gpu())
    assert calls() == {"all_gather": 1} and not unpack.called

    whole = ss.gather(rows, bucket_bytes=1 << 14)
    check(whole, leaves, own_gpu())
    assert set(calls()) == {"all_gather"}
    sum((leaf * leaf.detach() * 2**rank).sum() for leaf in whole[1:]).backward()
    assert set(calls()) == {"reduce_scatter"} and rows[0].grad is None
    for row, leaf in zip(rows[1:], leaves[1:], strict=True):
        torch.testing.assert_close(row.grad.full_tensor().cpu(), leaf * (2**size - 1) / size)

    # The sum of these is beyond float16, and their mean is not.
    half = ss.shard(torch.ones(7).half().requires_grad_(), world_mesh(), ss.P("x"), device="cuda")
    ss.gather(half).backward(torch.full((7,), 60000.0, device="cuda").half())
    assert half.grad.full_tensor().tolist() == [60000] * 7

    calls()
    first = [leaf.detach().to("meta" if rank else "cuda") for leaf in leaves[1:]]
    copies = ss.shard(first, world_mesh(), ss.P())
    assert calls() == {"broadcast": 1} and not job.cost.connections
    check([leaf.to_local() for leaf in copies], leaves[1:], own_gpu())

    # Only a large move that is no collective, and ends on a GPU, connects pairs of ranks.
    check(ss.gather(ss.shard(rows[1:], world_mesh(), ss.P(None, "x"))), leaves[1:])
    on_first = ss.gather(rows, 0, device="cpu")
    check(on_first or [], [] if rank else leaves)
    assert not job.cost.connections
    wide = ss.shard(
        [big := torch.cat([leaves[0].detach()] * 2)], world_mesh(), ss.P("x"), device="cuda"
    )
    check(ss.gather(ss.shard(wide, world_mesh(), ss.P(None, "x"), bucket_bytes=1 << 20)), [big])
    assert len(job.cost.connections) == size - 1


def test_gathers_use_collectives_and_connect_no_pairs():
    nccl_ranks(3, gather_and_scatter)


def resume(path):
    ss.save(path / "ckpt", tree())
    for spec in ss.P(), ss.P(None, "x"):
        blank = [torch.zeros_like(leaf) for leaf in tree()]
        state = ss.shard(blank, world_mesh(), spec, device="cuda")
        ss.load_into(path / "ckpt", state, cooperative=True)
        cut = (lambda t: t.chunk(3, 1)[dist.get_rank()]) if spec != ss.P() else (lambda t: t)
        check([leaf.to_local() for leaf in state], list(map(cut, tree())), own_gpu())
    model = ss.init(lambda: torch.nn.Linear(8, 8), world_mesh(), ss.fsdp(), device="cuda")
    assert model.weight.to_local().device == own_gpu()
    assert job.cost.communicators == 0

    dist.all_reduce(torch.ones(1, device="cuda"))
    replicas = [torch.zeros_like(leaf, device="cuda") for leaf in tree()]
    ss.load_into(path / "ckpt", replicas, cooperative=True)
    check(replicas, tree(), own_gpu())
    assert set(calls()) == {"all_reduce", "all_gather"}

    ss.export(named := dict(zip("abcd", state, strict=True)), path / "w.safetensors")
    exported = safetensors.torch.load_file(path / "w.safetensors")
    check([exported[name] for name in "abcd"], tree())
    assert not ss.diff(state, path / "ckpt")
    doubled = ss.shard(ss.lazy(named)["d"].t() * 2, world_mesh(), ss.P(None, "x"), device="cuda")
    assert torch.equal(doubled.full_tensor().cpu(), tree()[3].t() * 2)
    assert ss.diff(named | {"d": named["d"] + 1}, path / "w.safetensors")
    assert (job.cost.communicators, job.cost.connections) == (1, set())


@pytest.mark.heavy
def test_loads_init_export_diff_and_lazy_tensors_leave_no_device_memory(tmp_path):
    nccl_ranks(3, resume, tmp_path)


def fail_in_a_move(device):
    rank, big = dist.get_rank(), [torch.cat(tree()[:1] * 2)[1:]]
    rows = ss.shard(big, world_mesh(), ss.P("x"), device=device)
    moves = [
        lambda: ss.gather(rows, bucket_bytes=1 << 20, timeout=600),
        lambda: ss.shard(rows, world_mesh(), ss.P(None, "x"), bucket_bytes=1 << 19, timeout=600),
    ]
    full = torch.OutOfMemoryError("CUDA out of memory")

    def empty(*size, real=torch.empty, **options):
        if options.get("dtype") is torch.uint8 and size[0] and device == "cuda":
            raise full
        return real(*size, **options)

    faults = [(engine, "pack", mock.Mock(side_effect=full))]
    faults += [(torch, "empty", empty)] * (device == "cuda")
    for move in moves:
        for fault in faults:
            broken = mock.patch.object(*fault) if rank == 1 else contextlib.nullcontext()
            with broken, pytest.raises(type(full) if rank == 1 else ss.RankError, match="memory"):
                move()
            # No kernel or message is left waiting, and the group still works.
            check([rows[0].full_tensor()], big)
        check(ss.gather(move()), big)


@pytest.mark.heavy
def test_a_failure_in_a_move_raises_on_all_ranks_and_the_group_lives_on():
    nccl_ranks(3, fail_in_a_move, "cuda")


def test_so_it_does_over_gloo(ranks):
    ranks(3, fail_in_a_move, "cpu", timeout=60)


def freeze_in_a_move():
    held, _ = pieces("cuda")
    ss.gather(held)
    if dist.get_rank():
        with mock.patch.object(engine, "pack", lambda *_: os.kill(os.getpid(), signal.SIGSTOP)):
            ss.gather(held, timeout=3)
    with pytest.raises(ss.RankError, match="no heartbeat from rank 1"):
        ss.gather(held, device="cpu", timeout=3)
    assert dist.group.WORLD.aborted.is_set()


@pytest.mark.heavy
def test_a_lost_rank_is_named_and_the_others_gpus_are_freed():
    first, _ = nccl_outcomes(2, freeze_in_a_move)
    assert first.ok, first.traceback


def save_on_split_groups(path):
    dist.new_group([0])
    groups = [init_device_mesh("cuda", (2, 2)).get_group(0) for _ in range(2)]
    dist.all_gather_into_tensor(
        torch.ones(2, device="cuda"), torch.ones(1, device="cuda"), groups[0]
    )
    for number, group in enumerate(groups * 2):
        folder = path / f"{dist.get_rank() % 2}"
        ss.save(folder, {"n": number}, group=group, timeout=20)
        assert ss.load(folder, group=group, timeout=20) == {"n": number}
    return groups[0].group_name


@pytest.mark.heavy
def test_members_of_a_split_group_find_each_other_though_they_name_it_differently(tmp_path):
    names = nccl_ranks(4, save_on_split_groups, tmp_path, setup="device_id")
    assert (names[0] != names[2]) == (torch.__version__ < "2.14")  # From then on they agree.


def init_for_fsdp2():
    def make():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))

    model = ss.init(make, world_mesh(), ss.fsdp(), seed=0, wrap=fully_shard)
    assert {it.device for it in (*model.parameters(), *model.buffers())} == {own_gpu()}
    model(torch.randn(3, 4)).sum().backward()


@pytest.mark.heavy
def test_init_follows_the_device_of_wrap():
    nccl_ranks(2, init_for_fsdp2, setup="nothing")


def load_into_an_offloaded_meta_model(path):
    torch.manual_seed(0)
    ss.save(path, saved := torch.nn.Linear(6, 4))
    mesh, x = init_device_mesh("cuda", (2,)), torch.ones(1, 6)

    def loaded(**options):
        model = torch.nn.Linear(6, 4, device="meta")
        fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
        return ss.load_into(path, model, **options)

    model = loaded(device="cpu")
    rows = [it.chunk(2)[dist.get_rank()] for it in saved.parameters()]
    check([it.to_local() for it in model.parameters()], rows, torch.device("cpu"))
    check([model(x.to(own_gpu()))], [saved(x)], own_gpu())
    with pytest.raises(RuntimeError, match="materialized on CPU"):
        loaded()(x.to(own_gpu()))


def test_an_offloaded_meta_model_is_allocated_on_the_cpu_if_that_is_asked_for(tmp_path):
    nccl_ranks(2, load_into_an_offloaded_meta_model, tmp_path)
