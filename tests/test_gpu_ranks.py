"""Jobs whose only back end is real NCCL. The same tests on gloo keep them sound without a GPU.

NCCL refuses two ranks on one GPU of one host. So if GPUs are too few, each rank claims a host of
its own, and they talk over loopback. NVIDIA does not support that: if it fails, those tests skip.
"""

import contextlib
import functools
import os
import re
import socket

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardstate as ss
from shardstate import zero
from shardstate.testing import assert_equal
from shardstate.testing.gloo import Processes
from shardstate.testing.pickling import pack_job
from tests.ranks import LOOPBACK, host_store
from tests.simulated_cuda import needs_gpu
from tests.test_docs import examples
from tests.test_nccl_docs import each_page, run_page

JOBS = [
    pytest.param(("cpu", 2), id="gloo-2", marks=pytest.mark.heavy),
    *(pytest.param(("cuda", size), id=f"nccl-{size}", marks=needs_gpu) for size in (1, 2)),
]


def connect(kind):
    """Replace the gloo world that the ranks start in, and try it with torch's calls alone."""
    rank, size, device = dist.get_rank(), dist.get_world_size(), None
    if kind == "cuda":
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
        if size > torch.cuda.device_count():
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket")
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    store = None if rank else host_store(socket.create_server((LOOPBACK, 0)))
    port = [None if rank else store.port]
    dist.broadcast_object_list(port)
    dist.barrier()
    dist.destroy_process_group()
    store = dist.TCPStore(LOOPBACK, port[0]) if rank else store
    backend = "nccl" if device else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=device)
    dist.all_reduce(total := torch.ones(1, device=kind))
    assert total.item() == size


class Job(contextlib.ExitStack):
    """Ranks that serve one test after another, and are started again after a failure."""

    def __init__(self, kind, size):
        super().__init__()
        self.kind, self.size, self._processes, self._refusal = kind, size, None, None

    def _failure(self, fn, *args):
        seconds = 120 if self.kind == "cpu" else 40
        outcomes = self._processes.run(pack_job(fn, (self.kind, *args), {}), seconds, 2)
        if all(outcome.ok for outcome in outcomes):
            return None
        self.close()
        self._processes = None
        return "\n".join(outcome.traceback or str(outcome) for outcome in outcomes)

    def run(self, fn, *args):
        if not (self._processes or self._refusal):
            self._processes = self.enter_context(contextlib.closing(Processes(self.size)))
            self._refusal = self._failure(connect)
        if self._refusal and self.kind == "cuda" and self.size > torch.cuda.device_count():
            pytest.skip(f"NCCL would not run {self.size} ranks on one GPU: {self._refusal}")
        failure = self._refusal or self._failure(fn, *args)
        assert not failure, failure


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    with Job(*request.param) as job:
        yield job


@pytest.fixture
def run(job, request):
    if job.kind == "cuda":  # For benchmarks/gpu.py, which says what has run.
        request.node.user_properties += [
            ("nccl_ranks", job.size),
            ("gpus", torch.cuda.device_count()),
        ]
    return job.run


def model_on(device, seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(33, 65), nn.Tanh(), nn.Linear(65, 7)).to(device)


def batch(device, step):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    return torch.randn(8, 33, generator=generator).to(device)


def loss_of(model, inputs):
    return model(inputs).float().square().mean()


def moves(device, path):
    mesh = ss.Mesh({"x": dist.get_world_size()})
    tree = [param.detach() for param in model_on(device, 0).parameters() if param.ndim == 2]
    rows = ss.shard(tree, mesh, ss.P("x"))
    columns = ss.shard(rows, mesh, ss.P(None, "x"))
    assert_equal([leaf.full_tensor() for leaf in columns], tree)
    assert_equal(ss.gather(columns), tree)
    ss.save(path, rows)
    for like in (columns, tree):
        assert_equal(ss.load(path, ss.abstract(like), cooperative=True), like)


def test_shard_gather_and_cooperative_loads(run, tmp_path):
    run(moves, tmp_path)


def fsdp2(device, path):
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def build(seed):
        model = fully_shard(model_on(device, seed), mesh=mesh)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=True)}

    def train(state, step):
        loss_of(state["model"], batch(device, step)).backward()
        state["optim"].step()
        state["optim"].zero_grad()
        return {name: it.full_tensor().cpu() for name, it in state["model"].state_dict().items()}

    saved = train(unbroken := build(0), 0)
    future = ss.save_async(path / "ckpt", unbroken)
    expected = train(unbroken, 1)
    future.result()
    ss.load_into(path / "ckpt", fresh := build(1))
    ss.export(fresh["model"], path / "model.safetensors", dtype="bfloat16")
    assert_equal(train(fresh, 1), expected)
    exported = load_file(path / "model.safetensors")
    assert_equal(
        {name: exported[name] for name in saved}, {n: it.bfloat16() for n, it in saved.items()}
    )


def test_fsdp2_resumes_and_exports(run, tmp_path):
    run(fsdp2, tmp_path)


def zero_stage(device, path, stage, offload, optimizer):
    def build(seed):
        # The model starts on the host, as one that is too large for a GPU must.
        return zero.init(
            model_on("cpu", seed),
            lambda model: optimizer(model.parameters(), lr=1e-2),
            stage=stage,
            dtype=torch.bfloat16,
            max_grad_norm=1.0,
            offload=offload,
        )

    def train(state, step):
        state, _ = zero.step(state, loss_of, batch(device, step))
        return state

    ss.save(path, unbroken := train(build(0), 0))
    resumed = train(ss.load_into(path, build(1)), 1)
    unbroken = train(unbroken, 1)
    assert resumed["step"] == 2
    assert_equal(*(ss.gather(state["model"], device="cpu") for state in (resumed, unbroken)))


@pytest.mark.parametrize(
    ("stage", "offload", "optimizer"),
    [*((stage, False, "AdamW") for stage in range(4)), (2, True, "Adafactor"), (3, True, "AdamW")],
)
def test_zero_resumes(run, stage, offload, optimizer, tmp_path):
    run(zero_stage, tmp_path, stage, offload, getattr(torch.optim, optimizer))


@pytest.fixture(scope="module")
def nccl_jobs():
    """``nccl_jobs(n, fn, *args)`` runs ``fn(*args)`` on ``n`` ranks."""
    with contextlib.ExitStack() as stack:
        job_of = functools.cache(lambda size: stack.enter_context(Job("cuda", size)))
        yield lambda size, fn, *args: job_of(size).run(lambda _: fn(*args))


@needs_gpu
@each_page
def test_the_examples_in_the_docs(page, nccl_jobs, tmp_path, monkeypatch):
    for library in re.findall(r"^(?:from|import) (\w+)", "".join(examples(page)), re.MULTILINE):
        pytest.importorskip(library)
    run_page(page, nccl_jobs, tmp_path, monkeypatch)
