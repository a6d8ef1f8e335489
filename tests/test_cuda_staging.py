"""What staging costs on simulated devices, in waits, copies and memory, and how it fails."""

import contextlib
import gc
import itertools
import math
import mmap
import os
import threading
from unittest import mock

import numpy as np
import pytest
import torch

import shardstate as ss
from shardstate import engine
from shardstate.agree.agreement import Capture
from shardstate.agree.describe import Description
from shardstate.checkpoint import background
from shardstate.checkpoint.snapshot import Snapshot, Staging
from shardstate.checkpoint.write import write_checkpoint
from shardstate.engine import Buffers, Progress, Segment, native, packer, windows
from shardstate.engine.cuda import driver
from shardstate.testing import assert_equal
from tests.engine_jobs import bits, load, noise, save, whole
from tests.holding import held_writer
from tests.simulated_cuda import needs_compiler, simulated

pytestmark = needs_compiler

WINDOW_BYTES = 1 << 16


@pytest.fixture
def world():
    background.writer_for(None).release()
    with simulated() as world:
        yield world
    background.writer_for(None).release()


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", WINDOW_BYTES)


@pytest.fixture
def fd(tmp_path):
    with open(tmp_path / "blob", "w+b") as file:
        yield file.fileno()


def saved_async(world, path, state, **options):
    with held_writer(lambda: world):  # Each thread has to enter the simulation.
        future = ss.save_async(path, state, **options)
    return future.result().path


def snapshot_of(tree, staging):
    """The copy of each leaf."""
    capture = Capture(tree, None, "keep", None)
    with Snapshot(capture, staging, overlap=False).use(Progress()):
        return capture.local.tensors


def calls_of(module, name):
    return mock.patch.object(module, name, side_effect=getattr(module, name))


def gpt2_with_adam(world, width, vocabulary, positions, fused):
    """Only the ends of each tensor are written, so the rest takes no memory."""
    norm = [(width,)] * 2
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    weights = [[shape, shape[1:]] for shape in linears]
    block = [*norm, *weights[0], *weights[1], *norm, *weights[2], *weights[3]]
    shapes, made = [(vocabulary, width), (positions, width), *block * 12, *norm], []

    def new(shape, on_device=True):
        made.append(array := np.zeros(shape, np.float32))
        array.flat[[0, -1]] = len(made)
        tensor = torch.from_numpy(array)
        return world.adopt(tensor, 0) if on_device else tensor

    model = torch.nn.ParameterList(map(new, shapes))
    optimizer = torch.optim.Adam(model.parameters())
    for param, shape in zip(model, shapes, strict=True):
        slots = {"step": new((), fused), "exp_avg": new(shape), "exp_avg_sq": new(shape)}
        optimizer.state[param] = slots
    return {"model": model, "optim": optimizer}, made, sum(map(math.prod, shapes))


@pytest.mark.parametrize(
    ("sizes", "fused"),
    [
        ((64, 5000, 64), False),
        pytest.param((768, 50257, 1024), False, marks=pytest.mark.heavy),
        pytest.param((768, 50257, 1024), True, marks=pytest.mark.heavy),
    ],
)
def test_a_snapshot_of_gpt2_waits_once_and_copies_each_byte_once(world, sizes, fused):
    state, arrays, parameters = gpt2_with_adam(world, *sizes, fused)
    assert sizes[0] != 768 or parameters == 124_439_808
    nbytes, on_host = sum(array.nbytes for array in arrays), 0 if fused else 148 * 4
    world.waits = 0
    copies = snapshot_of(state, Staging())
    assert (world.waits, world.bytes_on_host) == (1, on_host)
    assert 0 <= world.bytes_to_host - (nbytes - on_host) <= 64 * len(arrays)
    assert nbytes <= world.pinned_bytes <= 1.02 * nbytes
    # One launch and its table, one copy of all the small tensors, and one for each large one.
    assert world.launches == ["shardstate_copy"]
    assert len(world.driver.copies) == 2 + sum(array.nbytes >= 1 << 20 for array in arrays)
    copies = sorted((it.numpy() for it in copies), key=lambda it: it.flat[0])
    assert all(np.array_equal(*pair) for pair in zip(copies, arrays, strict=True))


def awkward(first, second):
    def tensor(*shape, device=first):
        return noise(4 * math.prod(shape)).view(torch.int32).view(shape).to(device)

    return {
        "channels_last": tensor(8, 5, 7, 16).permute(0, 3, 1, 2),
        "transposed": tensor(300, 70, device=second).T,
        "columns": tensor(400, 90)[:, 3:80],
        "expanded": tensor(1, 70).expand(50, 70),
        "large": tensor(3, 9001, device=second)[1],
        "conjugate": tensor(4000).float().view(torch.complex64).conj(),
        "small": [tensor(n, 3, device=[first, second, "cpu"][n % 3]).T for n in range(1, 99)],
        "empty": torch.zeros(0, 3, device=first),
    }


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"copy": False}])
def test_tensors_of_any_strides_on_two_devices(world, small_windows, tmp_path, options):
    state = awkward("cuda:0", "cuda:1") | {"own": ss.PerRank(torch.arange(9).to("cuda:1"))}
    path = saved_async(world, tmp_path, state, **options)
    assert_equal(ss.load(path, select="!own"), awkward("cpu", "cpu"))
    assert ss.load(path)["own"].value.tolist() == list(range(9))


def test_a_large_tensor_in_channels_last_needs_no_kernel(world, small_windows):
    values = awkward("cpu", "cpu")["channels_last"]
    [copy] = snapshot_of([values.to("cuda:0")], Staging())
    assert torch.equal(copy, values) and not copy.is_contiguous()
    assert (world.launches, world.driver.copies) == ([], [values.nbytes])


def test_the_tree_is_encoded_while_the_device_copies(world):
    capture = Capture({"w": noise(1 << 20).to("cuda:0"), "step": 1}, None, "keep", None)
    world.waits, seen = 0, []
    with mock.patch.object(
        Description, "pack", lambda _: seen.append((list(world.driver.copies), world.waits))
    ):
        Snapshot(capture, Staging(), overlap=False)
    assert seen == [([1 << 20], 0)]


@pytest.mark.parametrize(
    ("options", "while_copying", "while_writing"),
    [({}, False, False), ({"overlap": True}, True, False), ({"copy": False}, True, True)],
)
def test_when_the_writer_could_fail_a_graph_capture(
    world, tmp_path, options, while_copying, while_writing
):
    state, seen = awkward("cuda:0", "cuda:1"), []

    def look():
        seen.append((world.waits, len(world.launches), world.bytes_to_host, world.pinned_bytes))

    def write(*args):
        look()
        return write_checkpoint(*args)

    with mock.patch("shardstate.checkpoint.save.write_checkpoint", write):
        with held_writer(lambda: world):
            future = ss.save_async(tmp_path, state, **options)
            look()
        future.result()
    look()
    assert [a != b for a, b in itertools.pairwise(seen)] == [while_copying, while_writing]


def test_a_plan_is_reused_until_a_tensor_moves(world):
    state, staging = [noise(n).to("cuda:0") for n in (100, 200)], Staging()
    with calls_of(packer, "plan_routes") as planned:
        for _ in range(3):
            snapshot_of(state, staging)
        assert planned.call_count == 1
        state[0] = torch.ones(100, dtype=torch.uint8).to("cuda:0")
        assert snapshot_of(state, staging)[0].tolist() == [1] * 100
        state[1] = torch.ones(200, dtype=torch.uint8).to("cuda:1")
        assert snapshot_of(state, staging)[1].tolist() == [1] * 200


@pytest.mark.parametrize("options", [{"overlap": True}, {"copy": False}])
def test_forty_saves_keep_reserved_device_memory_level(world, tmp_path, options):
    state, reserved = [noise(n).to("cuda:0") for n in (100, 200)], []
    for _ in range(40):
        saved_async(world, tmp_path, state, **options)
        reserved.append(torch.cuda.memory_reserved(0))
    assert reserved == reserved[:1] * 40


@pytest.mark.parametrize("options", [{"overlap": True}, {"copy": False}])
def test_the_background_starts_no_context_on_another_device(world, tmp_path, options):
    torch.cuda.set_device(1)
    saved_async(world, tmp_path, [noise(100).to("cuda")], **options)
    assert world.contexts == {1}


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"blocking": True}, {"deduplicate": True}]
)
def test_close_frees_all_pinned_memory(world, tmp_path, options):
    state = {"w": noise(3 << 20).to("cuda:0"), "b": [noise(n).to("cuda:0") for n in (5, 6)]}
    with ss.Checkpointer(tmp_path, **options) as checkpointer:
        with held_writer(lambda: world):
            checkpointer.save(1, state)
        checkpointer.wait()
        assert world.pinned_bytes
    assert not world.pinned_bytes
    with ss.Checkpointer(tmp_path) as checkpointer:
        checkpointer.restore(state)
    assert not world.pinned_bytes


def test_a_larger_snapshot_replaces_the_pinned_memory(world):
    staging = Staging()
    for nbytes in (3 << 20, 5 << 20):
        snapshot_of([noise(nbytes).to("cuda:0")], staging)
        assert nbytes <= world.pinned_bytes <= 1.02 * nbytes


def test_a_load_leaves_no_device_memory_behind(world, small_windows, tmp_path):
    state = awkward("cuda:0", "cuda:0")
    del state["expanded"]
    ss.save(tmp_path, {name: it for name, it in awkward("cpu", "cpu").items() if name in state})
    before = torch.cuda.memory_allocated(0), torch.cuda.memory_reserved(0)
    ss.load_into(tmp_path, state)
    assert (torch.cuda.memory_allocated(0), torch.cuda.memory_reserved(0)) == before


def test_large_leaves_are_saved_and_loaded_with_no_device_memory(world, tmp_path):
    state = [noise(3 << 20).to("cuda:0")]
    before = torch.cuda.memory_reserved(0)
    ss.save(tmp_path, state)
    ss.load_into(tmp_path, state)
    assert torch.cuda.memory_reserved(0) == before and not world.launches


def test_one_native_call_keeps_all_files_busy(world, small_windows, tmp_path, monkeypatch):
    """Each thread's first wait ends only when four threads are waiting, each for its own file."""
    monkeypatch.setenv("SHARDSTATE_THREADS", "4")
    values = noise(16 * WINDOW_BYTES)
    buffers = Buffers([values.to("cuda:0")])
    (copies, end), waiting = whole(buffers), set()
    query, copy, offsets = world.driver.cuEventQuery, world.driver.cuMemcpyAsync, []

    def together(event):
        waiting.add(threading.get_native_id())
        return query(event) if len(waiting) == 4 else 600

    def noted(to, since, *rest):
        offsets.append(min(abs(it - buffers.address[0]) for it in (to, since)))
        copy(to, since, *rest)

    world.driver.cuEventQuery, world.driver.cuMemcpyAsync = together, noted
    with contextlib.ExitStack() as stack, calls_of(native, "run") as run:
        files = [stack.enter_context(open(tmp_path / name, "w+b")) for name in "abcd"]
        segments = [
            Segment(f.fileno(), i * end // 4, (i + 1) * end // 4) for i, f in enumerate(files)
        ]
        checksums = engine.write(segments, copies, buffers, Progress())
        assert sorted(offsets[:4]) == [segment.begin for segment in segments]
        assert b"".join(file.read() for file in files) == bits(values)
        offsets.clear()
        waiting.clear()
        buffers.tensors[0].zero_()
        engine.read(segments, checksums, np.array([[0, end]]), copies, buffers, Progress())
        assert sorted(offsets[:4]) == [segment.begin for segment in segments]
    assert run.call_count == 2 and not world.driver.events
    assert torch.equal(buffers.tensors[0].cpu(), values)


def test_casts_of_several_kinds_take_one_native_call(world, small_windows, fd):
    floats = torch.float32, torch.bfloat16, torch.float16
    pairs = [*itertools.product(floats, floats)] * 2
    saved = [torch.randn(7, 9 + 600 * (i % 4)).to(it) for i, (it, _) in enumerate(pairs)]
    checksums, stored = save(fd, saved), {i: it for i, (it, _) in enumerate(pairs)}
    expected = [it.to(own) for it, (_, own) in zip(saved, pairs, strict=True)]
    tensors = [torch.zeros_like(it).to(f"cuda:{i % 2}") for i, it in enumerate(expected)]
    with calls_of(native, "run") as run:
        load(fd, checksums, tensors, stored)
    assert run.call_count == 1
    assert_equal([it.cpu() for it in tensors], expected)

    copies, end = whole(buffers := Buffers(tensors, stored))
    [written] = engine.write([Segment(fd, 0, end)], copies, buffers, Progress())
    assert np.array_equal(written, engine.checksum(end, copies, buffers, Progress()))
    assert np.array_equal(
        written, engine.checksum(end, copies, Buffers(expected, stored), Progress())
    )


def test_the_replica_check_waits_once_however_many_windows(world, small_windows):
    values = noise(9 * WINDOW_BYTES + 5)
    buffers = Buffers([values.to("cuda:0")])
    copies, end = whole(buffers)
    world.waits = 0
    found = engine.checksum(end, copies, buffers, Progress())
    assert world.waits == 1
    assert np.array_equal(found, engine.block_checksums(values, Progress()))


def test_more_rows_than_the_tables_have_room_for(world, small_windows, fd):
    values = [noise(n).view(1, n) for n in range(1, 60)] * 8
    tensors = [it.to("cuda:0") for it in values]
    assert list(map(bits, snapshot_of(tensors, Staging()))) == list(map(bits, values))
    checksums = save(fd, tensors)
    assert np.array_equal(checksums, save(fd, values))
    for tensor in tensors:
        tensor.zero_()
    load(fd, checksums, tensors)
    assert [bits(it.cpu()) for it in tensors] == list(map(bits, values))


def test_memory_that_cannot_be_pinned_still_serves(world, tmp_path):
    world.driver.refusals["cuMemHostRegister"] = 2
    with pytest.warns(RuntimeWarning, match="could not pin .* bytes .*OUT_OF_MEMORY"):
        saved_async(world, tmp_path / "a", awkward("cuda:0", "cuda:1"))
        ss.save(tmp_path / "b", awkward("cuda:0", "cuda:1"))
    for name in "ab":
        assert_equal(ss.load(tmp_path / name), awkward("cpu", "cpu"))


@pytest.mark.parametrize(
    "name",
    [
        it
        for it in driver.ENTRY_POINTS
        if "Pop" not in it and "Destroy" not in it and "Memset" not in it
    ],
)
def test_an_error_of_the_driver_fails_the_save(world, tmp_path, name):
    state = [noise(n).to("cuda:0") for n in (5, 6)]
    world.driver.refusals[name] = 700
    with pytest.raises(RuntimeError, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        ss.save(tmp_path / "ckpt", state)
    assert not list(tmp_path.rglob("*.*"))


def test_an_interrupted_snapshot_cannot_land_on_the_next(world):
    staging, stuck = Staging(), torch.cuda.Stream()
    old, new = (torch.full((1 << 20,), n, dtype=torch.uint8).to("cuda:0") for n in (1, 2))
    stuck.stuck = True
    with (
        torch.cuda.stream(stuck),
        mock.patch.object(Progress, "advance", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        snapshot_of([old], staging)
    gc.collect()
    engine.release()
    [copy] = snapshot_of([new], staging)
    stuck.drain()  # The simulation objects if the memory is no longer pinned.
    assert copy.unique().tolist() == [2]
    engine.release()
    assert world.pinned_bytes == 1 << 20


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_shares_nor_frees_pinned_memory(world):
    snapshot_of([noise(1 << 20).to("cuda:0")], staging := Staging())
    address, registered = staging.memory.data_ptr(), dict(world.driver.registered)
    if not (child := os.fork()):
        try:
            with open("/proc/self/smaps") as maps:
                spans = [line.split()[0].split("-") for line in maps if "-" in line.split()[0]]
            is_shared = any(int(begin, 16) == address for begin, _ in spans)
            # These may well take the addresses that the pinned memory has in the parent.
            others = [mmap.mmap(-1, size) for size in registered.values()]
            del staging
            engine.release()
            untouched = not any(it[0] for it in others) and world.driver.registered == registered
            os._exit(int(is_shared or not untouched))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("broken", ["cuMemcpyAsync", "cuLaunchKernel", "cuMemsetD8Async"])
def test_torch_stands_in_for_a_link_that_fails_its_trial(tmp_path, broken):
    with simulated(tried=False) as world:
        copy = world.driver.cuMemcpyAsync

        def only_tables(to, since, nbytes, stream):
            return copy(to, since, nbytes, stream) if nbytes < 4096 else 0

        setattr(world.driver, broken, only_tables if broken == "cuMemcpyAsync" else lambda *_: 0)
        with pytest.warns(RuntimeWarning, match="cannot queue its own copies on cuda:0") as warned:
            ss.save(tmp_path, awkward("cuda:0", "cuda:0"))
            [found] = snapshot_of([noise(99).to("cuda:0")], Staging())
        assert len(warned) == 1 and torch.equal(found, noise(99))
    assert_equal(ss.load(tmp_path), awkward("cpu", "cpu"))


@pytest.mark.parametrize("gpu", [0, 1])
def test_cuda_random_state_survives_a_load_before_cuda_starts(tmp_path, gpu):
    def draw():
        return torch.rand(3, generator=torch.cuda.default_generators[gpu])

    with torch.random.fork_rng(devices=[]):
        with simulated():
            torch.manual_seed(0)
            torch.cuda.set_device(gpu)
            draw()
            ss.save(tmp_path, {"rng": ss.RNGState()})
            expected = draw()
        with simulated():
            torch.manual_seed(0)
            assert not torch.cuda.is_initialized()
            ss.load_into(tmp_path, {"rng": ss.RNGState()})
            torch.cuda.set_device(gpu)
            assert torch.equal(draw(), expected)


def draw_on(*gpus):
    return [torch.rand(3, generator=torch.cuda.default_generators[it]).tolist() for it in gpus]


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize("used", [(1,), (0, 1, 1)], ids=["no set_device", "two devices"])
def test_the_random_state_of_each_device_in_use_comes_back(tmp_path, used, has_started):
    with torch.random.fork_rng(devices=[]):
        with simulated():
            torch.manual_seed(0)
            torch.cuda.init()
            draw_on(*used)
            ss.save(tmp_path, {"rng": ss.RNGState()})
            expected = draw_on(0, 1)
        with simulated() as world:
            torch.manual_seed(5)
            if has_started:
                torch.cuda.init()
            ss.load_into(tmp_path, {"rng": ss.RNGState()})
            assert draw_on(0, 1) == expected and not world.contexts


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize("select", [None, "!rng/cuda_devices"], ids=["two devices", "one device"])
def test_the_random_state_follows_a_process_to_another_device(tmp_path, select, has_started):
    with torch.random.fork_rng(devices=[]):
        with simulated():
            torch.cuda.init()
            draw_on(0)
            ss.save(tmp_path, {"rng": ss.RNGState()}, select=select)
            expected = draw_on(0)
        with simulated():
            torch.manual_seed(5)
            if has_started:
                torch.cuda.set_device(1)
            ss.load_into(tmp_path, {"rng": ss.RNGState()})
            assert draw_on(1) == expected


class Sampler:
    def __init__(self, seeds=None, weights=None):
        self.seeds, self.weights = seeds, weights

    def state_dict(self):
        return {"seeds": self.seeds, "weights": self.weights}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_device_leaves_an_objects_generator_state_on_the_host(world, tmp_path):
    seeds = torch.Generator().get_state()
    ss.save(tmp_path, {"sampler": Sampler(seeds, torch.ones(2)), "bytes": seeds.clone()})
    state = ss.load_into(tmp_path, {"sampler": Sampler()}, select="sampler", device="cuda")
    assert state["sampler"].seeds.is_cpu and torch.equal(state["sampler"].seeds, seeds)
    assert state["sampler"].weights.is_cuda
    assert ss.load(tmp_path, device="cuda")["bytes"].is_cuda


@pytest.mark.parametrize(("nbytes", "device"), [(16, "cpu"), (4096, "cuda")])
def test_only_bytes_of_a_generators_size_stay_on_the_host(world, tmp_path, nbytes, device):
    """The first is as large as a CUDA generator's state, and the second may be packed weights."""
    ss.save(tmp_path, Sampler([noise(nbytes)]))
    [found] = ss.load_into(tmp_path, Sampler(), device="cuda").seeds
    assert found.device.type == device and torch.equal(found.cpu(), noise(nbytes))
