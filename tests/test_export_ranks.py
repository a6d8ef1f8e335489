"""Exports of sharded state, and what they take in memory and in reads."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import shardstate as ss
from shardstate.testing import assert_equal
from tests.exports import read_export, trained
from tests.peak import bytes_read, peak_growth
from tests.ranks import threads


def train_and_export(path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 2))
    fully_shard(model)
    state = {"model": model, "optim": (optimizer := torch.optim.AdamW(model.parameters()))}
    model(torch.randn(4, 5) + dist.get_rank()).sum().backward()
    optimizer.step()
    ss.export(state, path, select="model", max_shard_size=100)
    ss.export(state, path / "optim.bin", select="optim")
    return ss.gather({"model": dict(model.state_dict()), "optim": optimizer.state_dict()})


def test_fsdp2_weights_and_optimizer(ranks, tmp_path):
    whole = ranks(3, train_and_export, tmp_path)[0]
    assert_equal(read_export(tmp_path), dict(sorted(whole["model"].items())))
    assert_equal(torch.load(tmp_path / "optim.bin"), whole["optim"])


def test_pipeline_stages_each_give_their_layers(tmp_path):
    def stage(group):
        tree = {"model": {f"{group.rank}.w": torch.full((2,), group.rank)}, "step": group.rank}
        select = ["model", "!model/1.*"]
        ss.export(tree, tmp_path, select=select, rename={"*/2.w": "*/last"}, group=group)

    threads(3, stage)
    assert_equal(read_export(tmp_path), {"0.w": torch.tensor([0, 0]), "last": torch.tensor([2, 2])})


@pytest.mark.parametrize("live", [True, False])
def test_what_differs_by_rank(tmp_path, live):
    models = [trained()["model"] for _ in range(2)]
    models[1][1].running_mean += 1

    def export(group, **options):
        tree = {"m": models[group.rank], "own": ss.PerRank(torch.full((3,), 7 + group.rank))}
        if not live:
            ss.save(tmp_path / "source", tree, group=group)
        ss.export(tree if live else tmp_path / "source", tmp_path / "out", group=group, **options)

    with pytest.raises(ss.MismatchError, match="own: each rank has its own"):
        threads(2, export)
    with pytest.warns(UserWarning, match="m/1.running_mean: these buffers differ"):
        threads(2, lambda group: export(group, per_rank="skip"))
    expected = {f"m.{name}": value for name, value in sorted(models[0].state_dict().items())}
    assert_equal(read_export(tmp_path / "out"), expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        threads(2, lambda group: export(group, per_rank="first"))
    assert_equal(read_export(tmp_path / "out"), expected | {"own": torch.full((3,), 7)})


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("parameters", "replicas of a parameter or a shard differ, so nothing was exported"),
        ("options", "would export different things"),
        ("sources", "source is 'a tree' on rank 0, but 'a path' on rank 1"),
        ("select", "would export different things"),
        ("argument", "dtype is 'int8'"),
        ("storage", "Cannot create"),
        ("gap", "w: in this array"),
    ],
)
def test_a_failure_raises_on_every_rank(tmp_path, case, message):
    (tmp_path / "file").touch()

    def export(group):
        odd = case if group.rank else None
        tree = {"w": ss.Piece(torch.ones(2), (4 + (case == "gap"),), (2 * group.rank,))}
        if case == "parameters":
            tree = {"w": torch.nn.Parameter(torch.ones(2) * group.rank)}
        tree["b"], select = torch.ones(1), "w" if odd == "select" else None
        source = tmp_path if odd == "sources" else tree
        dtype = {"options": "float16", "argument": "int8"}.get(odd)
        path = tmp_path / ("file" if case == "storage" else "out")
        ss.export(source, path, select=select, dtype=dtype, group=group, timeout=30)

    for error in threads(2, export, return_exceptions=True):
        assert isinstance(error, ss.Error) and message in str(error)
    assert os.listdir(tmp_path) == ["file"]


MIB = 1 << 20
SHAPE = (8192, 4096)
"""128 MiB in one leaf."""


def columns(rank, scale):
    local = torch.arange(1024.0).add(1024 * rank).mul(scale).expand(SHAPE[0], 1024)
    return ss.Piece(local, SHAPE, (0, 1024 * rank))


def measure_export(source, path, **options):
    ss.export({"warm": torch.ones(1)}, path.with_suffix(".bin"), dtype="float16")
    before = bytes_read()
    _, peak = peak_growth(lambda: ss.export(source, path, **options))
    return peak, bytes_read() - before


def test_merging_shards_needs_little_memory_and_reads_no_moments(ranks, tmp_path):
    def save(group):
        weights = {name: columns(group.rank, scale) for name, scale in (("a", 1), ("b", 2))}
        moments = {f"{n}": columns(group.rank, 3 + n) for n in range(4)}
        ss.save(tmp_path / "source", {"model": weights, "optim": moments}, group=group)

    threads(4, save)
    for format in ("safetensors", "bin", "shardstate"):
        out = tmp_path / format
        [(peak, read)] = ranks(
            1, measure_export, tmp_path / "source", out, select="model", format=format
        )
        assert peak < 64 * MIB
        assert 256 * MIB <= read < 260 * MIB
        found = ss.load(out) if format == "shardstate" else read_export(out)
        assert torch.equal(found["a"], torch.arange(4096.0).expand(SHAPE))
        assert torch.equal(found["b"], 2 * found["a"])
        for file in out.iterdir():
            file.unlink()
    for file in (tmp_path / "source").iterdir():
        file.unlink()


def measure_live_export(path):
    half = torch.full((SHAPE[0] * 2, SHAPE[1] // 2), dist.get_rank(), dtype=torch.float32)
    tree = {"w": ss.Piece(half, (SHAPE[0] * 2, SHAPE[1]), (0, half.shape[1] * dist.get_rank()))}
    return measure_export(tree, path)[0]


def test_no_rank_gathers_a_whole_leaf(ranks, tmp_path):
    assert max(ranks(2, measure_live_export, tmp_path / "w.safetensors")) < 128 * MIB
    [found] = read_export(tmp_path / "w.safetensors").values()
    assert torch.equal(found, (torch.arange(SHAPE[1]) // 2048).float().expand(found.shape))
    (tmp_path / "w.safetensors").unlink()
