"""Loads in which each stored byte is read by one rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardstate as ss
from shardstate import engine
from shardstate.testing import World, assert_equal
from tests.peak import peak_growth
from tests.ranks import spawn


def state():
    generator = torch.Generator().manual_seed(0)
    shapes = [(3001, 768), (768, 768), *[(32, 32)] * 300]
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, tree = tmp_path_factory.mktemp("rows"), state()
    World(4).save(path, World(4).scatter(tree, ss.abstract(tree, ss.Mesh({"x": 4}), ss.P("x"))))
    return path


def bytes_read(call):
    with mock.patch.object(engine, "read", wraps=engine.read) as read:
        result = call()
    return result, sum(int((c.args[2][:, 1] - c.args[2][:, 0]).sum()) for c in read.mock_calls)


def load_as(path, spec, cooperative):
    tree, mesh = state(), ss.Mesh({"x": 3})
    like = None if spec is None else ss.abstract(tree, mesh, spec)
    loaded, nbytes = bytes_read(lambda: ss.load(path, like, cooperative=cooperative))
    assert_equal(loaded, tree if spec is None else ss.shard(tree, mesh, spec))
    return nbytes


@pytest.mark.parametrize("spec", [None, ss.P(), ss.P(None, "x"), ss.P("x")], ids=repr)
def test_storage_is_read_once(ranks, saved, spec):
    stored = ss.inspect(saved).nbytes
    together, alone = (ranks(3, load_as, saved, spec, mode) for mode in (True, False))
    assert stored <= sum(together) <= 1.02 * stored
    assert max(together) <= 1.15 * stored / 3
    assert sum(alone) > (1.04 if spec == ss.P("x") else 2.9) * stored


def in_place_with_options(path):
    rank, tree = dist.get_rank(), state()
    # Each rank wants its own leaves, in its own dtype.
    target = {
        0: torch.zeros(768, 3001, dtype=[torch.bfloat16, torch.float32, torch.float64][rank]).t()
    }
    target |= {1: torch.zeros(768, 768)} if rank else {}
    target |= {2: ss.Piece(torch.zeros(8, 32), (32, 32), (4 * rank, 0))}
    versions = target[0]._version
    ss.load_into(path, target, select=["0", "1", "2"], cast=True, cooperative=True)
    assert_equal(target[0], tree[0].to(target[0].dtype))
    assert_equal(target.get(1, tree[1]), tree[1])
    assert_equal(target[2].local, tree[2][4 * rank :][:8])
    assert target[0]._version > versions


def test_ranks_may_want_different_leaves_dtypes_and_overlapping_parts(ranks, saved):
    ranks(3, in_place_with_options, saved)


def damaged(path):
    with pytest.raises(ss.CorruptError, match=r"\.blob.*undefined"):
        ss.load_into(path, [torch.zeros(1000, 1000)], cooperative=True, timeout=30)
    with pytest.raises(ss.MismatchError, match="cooperative is False on rank 0, but True"):
        ss.load(path, cooperative=dist.get_rank() > 0)


def test_damage_that_one_rank_reads_raises_on_all(ranks, tmp_path):
    ss.save(tmp_path, [torch.ones(1000, 1000)])
    [blob] = tmp_path.glob("*.blob")
    data = bytearray(blob.read_bytes())
    data[3_900_000] ^= 1
    blob.write_bytes(data)
    ranks(3, damaged, tmp_path)


def one_huge_leaf(path):
    target = torch.ones(8192, 12288)
    _, growth = peak_growth(lambda: ss.load_into(path, [target], cooperative=True))
    return growth, bool((target == torch.arange(8192.0)[:, None]).all())


def test_memory_is_bounded(tmp_path):
    ss.save(tmp_path, [torch.arange(8192.0)[:, None].expand(8192, 12288)])
    for outcome in spawn(2, one_huge_leaf, tmp_path, timeout=120):
        assert outcome.ok, outcome.traceback
        growth, equal = outcome.value
        assert equal and growth < 128 << 20
