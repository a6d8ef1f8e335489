"""The benchmark runs, and its check of values can fail. Nothing here is about speed."""

import gc
import json
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import main
from benchmarks.common import Timing, take_turns
from benchmarks.suite import field, peers, rows
from benchmarks.suite.work import WrongValues, heap_frozen

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def run(tmp_path, monkeypatch):
    # Or each contest would begin by collecting all that the other tests have imported.
    monkeypatch.setattr(gc, "unfreeze", lambda: None)

    def run(*arguments):
        tiny = ["--scale", "0.0005", "--repeats", "1", "--out", tmp_path / "out"]
        main(list(map(str, [*arguments, *tiny, "--disk", tmp_path, "--tmpfs", tmp_path])))

    return run


@pytest.mark.heavy
def test_a_run_leaves_only_results_from_which_it_can_be_redrawn(run, tmp_path, capsys):
    run("small")
    printed, plot = capsys.readouterr().out, (tmp_path / "out.svg").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.json", "out.svg"]
    results = json.loads((tmp_path / "out.json").read_text())
    families = set(map(field.family, results["contests"]["small"]["warm"]))
    assert families >= {"shardstate", "raw", "DCP", "safetensors", "torch.save"}
    assert families - {"raw"} <= set(ElementTree.fromstring(plot).itertext())
    assert ("Orbax" in families) != ("orbax-checkpoint ABSENT" in printed)

    (tmp_path / "out.svg").unlink()
    run("--redraw", tmp_path / "out.json")
    assert (tmp_path / "out.svg").read_text() == plot
    summary = printed[printed.index("| Work") :]
    assert "6x safetensors: " in summary and summary in capsys.readouterr().out


@pytest.mark.heavy
def test_the_contests_of_many_leaves_judge_all_their_rows(run, capsys):
    run("small_stall", "lists")
    summary = capsys.readouterr().out.partition("| Work")[2]
    assert summary.count("a loop of copy_: ") == 1 and summary.count("fastest: ") == 12
    assert "not measured" not in summary


@pytest.mark.heavy
def test_the_casts_are_judged_by_their_targets(run, capsys):
    run("cast", "export", "--contenders", "shardstate", "safetensors")
    printed = capsys.readouterr().out
    assert printed.count("fastest: ") == 3 and "our load with no cast: " in printed
    assert "not measured" not in printed


@pytest.mark.heavy
def test_loads_of_an_export_are_timed_and_their_bytes_counted(run, tmp_path, capsys):
    run("again")
    figures = json.loads((tmp_path / "out.json").read_text())["contests"]["again"]
    assert set(figures) == {"first", "first.device", "again", "again.device"}
    assert set(figures["again"]) == {"shardstate", "safetensors", "safetensors, pread"}
    assert "not measured" not in capsys.readouterr().out


class LoadsNothing(peers.Shardstate):
    def load_into(self, folder, state):
        pass


class ReturnsNothing(peers.Shardstate):
    def load(self, folder, like):
        pass


class FlipsOneBit(peers.Shardstate):
    def load(self, folder, like):
        loaded = super().load(folder, like)
        loaded["leaf9"].numpy().view("u1")[-4] ^= 1
        return loaded


class LoadsAnotherLeaf(peers.Shardstate):
    def load_leaf(self, folder, name, like):
        return super().load_leaf(folder, "leaf0", like)


@pytest.mark.parametrize(
    ("cheat", "leaf"),
    [
        (LoadsNothing, "leaf0"),
        (ReturnsNothing, "leaf0"),
        (FlipsOneBit, "leaf9"),
        (LoadsAnotherLeaf, "leaf5"),
    ],
)
@pytest.mark.heavy
def test_wrong_values_stop_the_run(run, tmp_path, monkeypatch, cheat, leaf):
    monkeypatch.setitem(field.CONTENDERS, "DCP", ("torch", cheat))
    monkeypatch.delitem(field.CONTENDERS, "DCP, tuned")
    monkeypatch.delitem(field.CONTENDERS, "DCP, safetensors")
    with pytest.raises(WrongValues, match=f"DCP loaded wrong values for {leaf}"):
        run("small", "--contenders", "dcp")
    assert list(tmp_path.iterdir()) == []


def test_targets_are_judged_beside_the_best():
    times = {"raw, direct": 1, "raw, buffered": 4, "DCP": 6, "DCP, tuned": 5, "Orbax": 3}
    found, ours = {name: Timing([it]) for name, it in times.items()}, Timing([1, 2, 9])
    assert rows.over_limit(1.5).judge(ours, found) == ("2.00x", False)
    assert rows.FASTEST.judge(ours, found) == ("1.50x", True)
    verdicts = [target.judge(ours, found) for target in rows.over_dcp(3)]
    assert verdicts == [("3.00x", True), ("2.50x", False)]
    assert rows.FASTEST.judge(ours, {}) is None


@pytest.mark.parametrize("least", [1, 2])
def test_turns_change_their_order_and_the_first_counts_only_alone(least):
    calls = []

    def turn(name):
        calls.append(name)
        return {"turn": calls.count(name)}

    with heap_frozen():
        figures = take_turns(turn, "abc", 3, patience={"c": 0}, least=least)
    assert figures == {"turn": {"a": [2, 3, 4], "b": [2, 3, 4], "c": [least]}}
    assert set([name for name in calls if name != "c"][::2]) == {"a", "b"}
