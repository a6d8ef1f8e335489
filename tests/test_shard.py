"""shard and gather on real ranks."""

import collections
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._python_dispatch import return_and_correct_aliasing

import shardstate as ss
from shardstate.testing import assert_equal
from tests.meshes import device_mesh, distribute
from tests.ranks import spawn

DATA = {n: ss.Mesh({"data": n}) for n in (1, 2, 3, 4)}
Pair = collections.namedtuple("Pair", "a b")


def numbers(*shape, dtype=torch.float32):
    return torch.arange(int(np.prod(shape))).view(shape).to(dtype)


def traffic(call):
    """The result, and the sizes of the messages that this rank sent in each round."""
    rounds, real = [], dist.batch_isend_irecv

    def record(operations):
        rounds.append([op.tensor.nbytes for op in operations if op.op is dist.isend])
        return real(operations)

    with mock.patch.object(dist, "batch_isend_irecv", record):
        return call(), rounds


def whole_trees():
    tied = numbers(5, 3)
    tree = {
        "embed": tied,
        "head": tied,
        "pair": Pair(numbers(7, dtype=torch.float8_e4m3fn), numbers(2, 2, dtype=torch.int16)),
        "param": torch.nn.Parameter(numbers(1, 4)),
        "scalar": torch.tensor(2.5),
        "empty": numbers(0, 3),
        "conj": (numbers(4, 2) * 1j).conj(),
        "other": [7, None, np.arange(3), torch.eye(2).to_sparse()],
        "own": ss.PerRank(numbers(dist.get_rank() + 1)),
    }
    sharded, rounds = traffic(lambda: ss.shard(tree, DATA[3], ss.fsdp()))
    assert rounds == []
    assert sharded["embed"] is sharded["head"]
    assert sharded["embed"].placements == (Shard(0),)
    assert sharded["scalar"].placements == (Replicate(),)
    assert isinstance(sharded["param"], torch.nn.Parameter) and sharded["param"].requires_grad
    assert_equal(sharded["embed"].to_local(), tied.chunk(3)[dist.get_rank()])
    assert sharded["embed"].to_local().untyped_storage().nbytes() <= 24

    whole = ss.gather(sharded)
    assert whole["embed"] is whole["head"]
    assert_equal(whole, tree)
    whole["scalar"].zero_()
    assert sharded["scalar"].to_local() == 2.5


def test_whole_trees_go_there_and_back(ranks):
    ranks(3, whole_trees)


def trainer_to_sampler():
    rank, whole = dist.get_rank(), {"w": numbers(9, 6), "b": numbers(6)}
    trainer = ss.shard(
        whole, ss.Mesh({"data": 2, "model": 2}), {"w": ss.P("data", "model"), "b": ss.P()}
    )
    mesh = ss.Mesh({"model": 2}, ranks=[1, 3])
    sampler = ss.shard(trainer, mesh, {"w": ss.P(None, "model"), "b": ss.P("model")})
    if rank in (1, 3):
        assert_equal(sampler["w"].to_local(), whole["w"].chunk(2, 1)[rank // 2])
        assert_equal(sampler["w"].full_tensor(), whole["w"])
    else:
        assert sampler["w"].to_local().numel() == 0
    assert_equal(ss.gather(sampler), whole)
    assert_equal(ss.gather(sampler, to=2), whole if rank == 2 else None)
    again = ss.shard(trainer, ss.Mesh({"model": 2}, ranks=[1, 3]), ss.P())
    assert again["w"].device_mesh is sampler["w"].device_mesh


def test_a_trainer_on_four_ranks_feeds_a_sampler_on_two(ranks):
    ranks(4, trainer_to_sampler)


def from_one_rank():
    whole = {"w": numbers(5, 2), "v": numbers(4)}
    given = [whole, {k: v.to("meta") for k, v in whole.items()}, ss.abstract(whole)]
    sharded = ss.shard(given[(dist.get_rank() + 1) % 3], DATA[3], ss.P("data"))
    assert_equal(sharded, ss.shard(whole, DATA[3], ss.P("data")))


def test_ranks_without_data_get_it_from_one_that_has(ranks):
    ranks(3, from_one_rank)


def rounds_and_bytes():
    rank = dist.get_rank()
    small = ss.shard([numbers(8, 8) + n for n in range(500)], DATA[2], ss.P("data"))
    whole, rounds = traffic(lambda: ss.gather(small))
    assert rounds == [[500 * 128]]
    assert_equal(traffic(lambda: ss.gather(small, bucket_bytes=0)), (whole, [[128]] * 500))
    _, rounds = traffic(lambda: ss.gather(small, bucket_bytes=16_000))
    assert rounds == [[16_000]] * 4
    # Half of each rank's rows are already in its columns.
    _, rounds = traffic(lambda: ss.shard(small, DATA[2], ss.P(None, "data")))
    assert rounds == [[500 * 64]]
    assert traffic(lambda: ss.shard(small, DATA[2], ss.P("data")))[1] == []
    _, rounds = traffic(lambda: ss.gather(small, to=1))
    assert rounds == [[] if rank else [500 * 128]]

    big = {"rows": numbers(1500, 1000), "turned": numbers(1000, 1501).t(), "tail": numbers(3)}
    for spec in (
        ss.P("data"),
        {"rows": ss.P(None, "data"), "turned": ss.P("data"), "tail": ss.P()},
    ):
        sharded = ss.shard(big, DATA[2], spec)
        whole, rounds = traffic(lambda: ss.gather(sharded, bucket_bytes=2 << 20))  # noqa: B023
        assert_equal(whole, big)
        assert len(rounds) == 3 and max(map(sum, rounds)) <= 2 << 20


def test_rounds_follow_bytes_and_only_what_changes_rank_travels(ranks):
    ranks(2, rounds_and_bytes)


def mixed_meshes():
    mesh = device_mesh(ss.Mesh({"data": 2, "model": 2}))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8))
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    weight = ss.shard(model[0].weight, mesh["model"], ss.P("model"))
    assert weight.device_mesh is mesh["model"] or weight.device_mesh == mesh["model"]
    model[0].weight = weight
    fully_shard(model, mesh=mesh["data"])
    assert "_StridedShard" in [type(p).__name__ for p in model[0].weight.placements]
    assert_equal(dict(ss.gather(model)), expected)
    assert_equal(dict(ss.gather(ss.shard(model, DATA[3], ss.fsdp()))), expected)

    # Each half of the world has its own values, and gathers them in its own group.
    own = numbers(4) + 10 * mesh["data"].get_local_rank()
    group = mesh["model"].get_group()
    halves = ss.shard(own, mesh["model"], ss.P("model"), group=group)
    assert_equal(ss.gather(halves, group=group), own)
    assert_equal(ss.gather(halves), halves.full_tensor())
    with pytest.raises(ss.Error, match="only the whole world can make"):
        ss.shard(own, ss.Mesh({"new": 2}, ranks=mesh["model"].mesh), ss.P("new"), group=group)


def test_fsdp_over_tensor_parallelism_and_subgroups(ranks):
    ranks(4, mixed_meshes)


class Scaled(torch.Tensor):
    """Small ints, with a scale for each row and one for all."""

    def __new__(cls, codes, rows, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, rows, scale):
        self.codes, self.rows, self.scale = codes, rows, scale

    def __tensor_flatten__(self):
        return ["codes", "rows", "scale"], "context"

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        assert context == "context" and size == inner["codes"].shape
        return Scaled(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        same = Scaled(args[0].codes, args[0].rows, args[0].scale)
        return return_and_correct_aliasing(func, args, kwargs or {}, same)


def subclasses():
    whole = Scaled(numbers(6, 4, dtype=torch.int8), numbers(6, 1), torch.tensor(0.5))
    rows = ss.shard({"q": whole}, DATA[2], ss.P("data"))
    assert_equal(rows["q"]._local_tensor.rows, whole.rows.chunk(2)[dist.get_rank()])
    columns = ss.shard(rows, DATA[2], ss.P(None, "data"))
    assert_equal(columns["q"]._local_tensor.rows, whole.rows)
    assert_equal(ss.gather(columns), {"q": whole})
    blocks = Scaled(whole.codes, numbers(3, 1), whole.scale)
    with pytest.raises(TypeError, match=r"q/rows: cannot tell how to split"):
        ss.shard({"q": blocks}, DATA[2], ss.P("data"))


def test_tensor_subclasses_move_by_their_parts(ranks):
    ranks(2, subclasses)


def _partial():
    return DTensor.from_local(numbers(2), device_mesh(DATA[2]), [Partial()])


W = numbers(4, 2)
MISTAKES = {
    r"a/w: spec uses axis 'dta'": lambda r: ss.shard({"a": {"w": W}}, DATA[2], ss.P("dta")),
    r"w: spec uses axis 'dta'": lambda r: ss.shard({"w": W}, DATA[2], ss.P(["data", "dta"][r])),
    r"w: spec .* has 3 dims": lambda r: ss.shard({"w": W}, DATA[2], ss.P("data", None, None)),
    r"w: Mesh.* more ranks than the 2": lambda r: ss.shard({"w": W}, DATA[3], ss.P("data")),
    r"v: nothing to move on rank 0, but float32\[4, 2\]": lambda r: ss.shard(
        dict.fromkeys("wv"[: r + 1], W), DATA[2], ss.P("data")
    ),
    r"w: float32\[4, 2\] .* rank 0, but float32\[3, 2\]": lambda r: ss.shard(
        {"w": W[r:]}, DATA[2], ss.P("data")
    ),
    r"w: float32.* but float16": lambda r: ss.shard({"w": [W, W.half()][r]}, DATA[2], ss.P()),
    r"w: .*P\('data'\).* but .*P\(\)": lambda r: ss.shard(
        {"w": W}, DATA[2], [ss.P("data"), ss.P()][r]
    ),
    r"w: .* on rank 0, but .*ranks=\[1\]": lambda r: ss.shard(
        {"w": W}, ss.Mesh({"data": 1}, ranks=[r]), ss.P()
    ),
    r"w \(ranks 0 and 1\): the ranks' copies differ": lambda r: ss.shard(
        {"w": W + r}, DATA[2], ss.P("data")
    ),
    r"w: .* no rank holds .* use init": lambda r: ss.shard({"w": W.to("meta")}, DATA[2], ss.P()),
    r"w: this DTensor is Partial": lambda r: ss.gather({"w": _partial()}),
    r"w: .* no rank holds element \[2, 0\]": lambda r: ss.gather(
        {"w": ss.Piece(W[:1], (4, 2), (r, 0))}
    ),
    r"w: .* overlap": lambda r: ss.gather({"w": ss.Piece(W[:3], (4, 2), (r, 0))}),
    r"w: float32\[4, 2\] on rank 0, but nothing to move": lambda r: ss.gather(
        {"w": [distribute(W, {"data": 2}, Shard(0)), W][r]}
    ),
    r"w: .* for rank 0 on rank 0, but .* for rank 1": lambda r: ss.gather(
        {"w": distribute(W, {"data": 2}, Shard(0))}, to=r
    ),
    r"to is 2, which is not one of the 2 ranks": lambda r: ss.gather({}, to=2),
    r"bucket_bytes is '1MB'": lambda r: ss.gather({}, bucket_bytes="1MB"),
    r"bucket_bytes differs by rank": lambda r: ss.gather({}, bucket_bytes=r),
    r"Cannot use the device 'gpu'": lambda r: ss.gather({}, device="gpu"),
    r"reduce is 'avg'": lambda r: ss.gather({}, reduce="avg"),
    r"replicas is 'error' on rank 0, but 'trust'": lambda r: ss.shard(
        {"w": W}, DATA[2], ss.P(), replicas=["error", "trust"][r]
    ),
    r"replicas is 'keep'": lambda r: ss.shard({}, DATA[2], ss.P(), replicas="keep"),
}


def make_mistake(message):
    def attempt():
        with pytest.raises(ss.Error, match=message):
            MISTAKES[message](dist.get_rank())

    assert traffic(attempt)[1] == []


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_raises_on_every_rank_before_any_data_moves(ranks, message):
    ranks(2, make_mistake, message)


def dict_orders():
    items = [("a", numbers(4)), (7, numbers(4) + 10), ("7", numbers(4) + 20)]
    tree = dict(items[:: 1 - 2 * dist.get_rank()])
    assert_equal(ss.gather(ss.shard(tree, DATA[2], ss.P("data"))), tree)
    trusted = ss.shard(numbers(2) + dist.get_rank(), DATA[2], ss.P("data"), replicas="trust")
    assert trusted.full_tensor().tolist() == [0, 2]


def test_dict_order_may_differ_by_rank_and_copies_may_be_trusted(ranks):
    ranks(2, dict_orders)


def one_stays_away():
    sharded = ss.shard(numbers(4), DATA[2], ss.P("data"))
    if dist.get_rank() == 0:
        ss.gather(sharded, timeout=2)


def test_a_rank_that_never_calls_is_named():
    error = spawn(2, one_stays_away)[0].error
    assert isinstance(error, ss.RankError) and error.ranks == (1,)


def test_one_process_needs_no_group():
    tree = {"w": numbers(3, 2), "step": 1}
    sharded = ss.shard(tree, DATA[1], ss.P("data"))
    assert_equal(ss.gather(sharded, device="cpu"), tree)
    assert sharded["w"].data_ptr() != tree["w"].data_ptr()


def dropped_results():
    params = ss.shard({"w": numbers(4).requires_grad_()}, DATA[2], ss.P("data"))
    gc.disable()
    try:
        results = [ss.gather(params), ss.shard(params, DATA[2], ss.P())]
        references = [weakref.ref(result["w"]) for result in results]
        del results
        return [reference() is None for reference in references]
    finally:
        gc.enable()


def test_results_are_freed_without_the_cycle_collector(ranks):
    assert ranks(2, dropped_results) == [[True, True]] * 2


@pytest.mark.parametrize("call", [ss.gather, ss.memory, lambda x: ss.gathered(x).__enter__()])
def test_iterators_are_refused_and_not_passed_over(call):
    for tree in (torch.nn.Linear(1, 1).parameters(), {"w": W}.values()):
        with pytest.raises(TypeError, match=r"cannot look inside .* write list"):
            call(tree)
