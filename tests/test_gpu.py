"""CUDA tensors through the engine and through checkpoints, on real and on simulated devices."""

import threading

import numpy as np
import pytest
import torch

import shardstate as ss
from shardstate import engine
from shardstate.checkpoint.background import writer_for
from shardstate.engine import Buffers, Progress, StreamWindow, windows
from shardstate.engine.cuda.link_trial import links_for
from shardstate.plan.copies import BLOCK_BYTES
from shardstate.testing import assert_equal
from tests.engine_jobs import noise, whole
from tests.holding import held_writer
from tests.simulated_cuda import KINDS, devices, needs_gpu


@pytest.fixture(params=KINDS)
def gpus(request, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 4 * BLOCK_BYTES)
    with devices(request.param) as gpus:
        yield gpus


def tree_on(first, second, make=noise):
    def tensor(dtype, *shape, device=first):
        return make(int(np.prod(shape)) * dtype.itemsize).view(dtype).view(shape).to(device)

    return {
        "large": tensor(torch.float32, 300, 70),
        "host": tensor(torch.int64, 999, device="cpu"),
        "transposed": tensor(torch.bfloat16, 131, 67, device=second).T,
        "columns": tensor(torch.float16, 50, 41)[:, 3:30],
        "fp8": tensor(torch.float8_e4m3fn, 1001, device=second),
        "bool": (make(77) > 127).to(first),
        "conjugate": make(500).float().view(torch.complex64).to(first).conj(),
        "scalar": tensor(torch.float64),
        "empty": torch.zeros(0, 3, device=first),
        "small": [tensor(torch.int16, n, device=[first, second][n % 2]) for n in range(1, 40)],
    }


def on_host(tree):
    return ss.unflatten({path: leaf.cpu() for path, leaf in ss.flatten(tree).items()}, tree)


def zeros(nbytes):
    return torch.zeros(nbytes, dtype=torch.uint8)


@needs_gpu
@pytest.mark.filterwarnings("error:shardstate c")
def test_the_kernels_pass_their_trial_on_every_device():
    for gpu in range(torch.cuda.device_count()):
        with torch.cuda.device(gpu):
            assert ss.backends()["cuda"] == "native"
        assert gpu in links_for(np.array([gpu]))


def test_a_tree_on_gpus_saves_as_it_would_from_the_host(gpus, tmp_path):
    ss.save(tmp_path / "ckpt", tree_on(*gpus))
    assert_equal(ss.load(tmp_path / "ckpt"), tree_on("cpu", "cpu"))


def test_a_snapshot_is_complete_when_save_async_returns(gpus, tmp_path):
    tree = tree_on(*gpus)
    writer_for(None).release()
    future = ss.save_async(tmp_path, tree)
    tree["large"].zero_()
    torch.cuda.synchronize()
    assert_equal(ss.load(future.result().path), tree_on("cpu", "cpu"))
    writer_for(None).release()


@needs_gpu
@pytest.mark.filterwarnings("error:shardstate c")
def test_overlapped_saves_pin_the_states_size_and_keep_device_memory_level(tmp_path):
    tree = {"w": torch.randn(3 << 20).cuda(), "small": [torch.randn(n).cuda() for n in (5, 6)]}
    writer_for(None).release()
    reserved = set()
    with ss.Checkpointer(tmp_path, overlap=True, keep_last=1) as checkpointer:
        for step in range(40):
            path = checkpointer.save(step, tree).result().path
            reserved.add(torch.cuda.memory_reserved())
        memory = writer_for(None).staging.memory
        assert memory.is_pinned() and len(memory) < 1.02 * tree["w"].nbytes
    assert len(reserved) == 1
    assert_equal(ss.load(path), on_host(tree))


@needs_gpu
@pytest.mark.parametrize(
    ("options", "mode"),
    [({}, "global"), ({"overlap": True}, "thread_local"), ({"copy": False}, "thread_local")],
)
def test_a_graph_is_captured_during_an_async_save(tmp_path, options, mode):
    tree, graph = tree_on("cuda:0", "cuda:0"), torch.cuda.CUDAGraph()
    count = torch.zeros(1, device="cuda:0").add_(1)
    with held_writer() as released:
        future = ss.save_async(tmp_path, tree, **options)
        with torch.cuda.graph(graph, capture_error_mode=mode):
            count.add_(1)
            released.set()
            path = future.result(60).path
    graph.replay()
    assert count.item() == 2
    assert_equal(ss.load(path), tree_on("cpu", "cpu"))


def test_a_tree_loads_into_gpus(gpus, tmp_path):
    ss.save(tmp_path / "ckpt", tree_on("cpu", "cpu"))
    target = tree_on(*gpus, make=zeros)
    ss.load_into(tmp_path / "ckpt", target)
    assert target["large"].is_cuda
    assert_equal(on_host(target), tree_on("cpu", "cpu"))


def test_a_load_casts_on_the_gpu(gpus, tmp_path):
    values = torch.arange(20_000.0)
    ss.save(tmp_path / "ckpt", {"w": values})
    like = {"w": torch.empty(20_000, dtype=torch.bfloat16, device=gpus[1])}
    loaded = ss.load(tmp_path / "ckpt", like=like, cast=True)["w"]
    assert loaded.device == torch.device(gpus[1])
    assert_equal(loaded.cpu(), values.bfloat16())


def test_work_is_ordered_after_the_callers_own_stream(gpus, tmp_path):
    values = noise(100_000)
    source, tensor = values.to(gpus[0]), zeros(100_000).to(gpus[0])
    bucket, buffers = zeros(100_000).to(gpus[0]), Buffers([tensor])
    copies, end = whole(buffers)
    expected = engine.checksum(end, copies, Buffers([values]), Progress())
    assert engine.backends()["cuda"] == "native"

    def queue_slow_update():
        tensor.zero_()
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        tensor.copy_(source)

    with torch.cuda.stream(torch.cuda.Stream()):
        queue_slow_update()
        ss.save(tmp_path / "ckpt", {"w": tensor})
        queue_slow_update()
        assert np.array_equal(engine.checksum(end, copies, buffers, Progress()), expected)
        queue_slow_update()
        engine.pack(copies, buffers, StreamWindow(bucket, 0, end))
        assert torch.equal(bucket.cpu(), values)
    assert torch.equal(ss.load(tmp_path / "ckpt")["w"], values)


def test_packing_bumps_no_version_and_takes_inference_tensors(gpus):
    buffers = Buffers([noise(100).to(gpus[0])])
    copies, end = whole(buffers)
    for device in (*gpus, "cpu"):
        with torch.inference_mode():
            inference = zeros(end).to(device)
        plain = zeros(end).to(device)
        version = plain._version
        for bucket in (inference, plain):
            engine.pack(copies, buffers, StreamWindow(bucket, 0, end))
            assert torch.equal(bucket.cpu(), noise(100))
        assert plain._version == version


@needs_gpu
def test_a_thread_that_has_never_used_cuda_can_pack():
    buffers, bucket = Buffers([noise(100).cuda()]), zeros(100).cuda()
    arguments = whole(buffers)[0], buffers, StreamWindow(bucket, 0, 100)
    thread = threading.Thread(target=engine.pack, args=arguments)
    thread.start()
    thread.join(60)
    assert torch.equal(bucket.cpu(), noise(100))


@needs_gpu
def test_a_save_and_a_load_take_little_device_memory(tmp_path):
    tree = {"w": torch.randn(8192, 8192, device="cuda").T}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ss.save(tmp_path / "ckpt", tree)
    ss.load_into(tmp_path / "ckpt", tree)
    assert torch.cuda.max_memory_allocated() - before < 2 * windows.WINDOW_BYTES
