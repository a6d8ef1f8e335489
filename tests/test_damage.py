"""Damaged files, and manifests that lie, are refused with an error that names them."""

import os
import pickle
import re
import tracemalloc

import msgpack
import pytest
import torch

import shardstate as ss
from shardstate import engine
from shardstate.testing import assert_equal
from tests import files
from tests.files import MANIFEST
from tests.ranks import threads


def load_into(path):
    ss.load_into(path, files.whole(9))


def assert_refused(path, *words, calls=(ss.load, load_into, ss.verify)):
    for call in calls:
        with pytest.raises(ss.CorruptError) as caught:
            call(path)
        message = str(caught.value)
        assert all(re.search(word, message) for word in words), message
        if call is load_into and ".blob" in message:
            assert "undefined" in message


def flip(file, offset, bit=0):
    with open(file, "r+b") as opened:
        [byte] = os.pread(opened.fileno(), 1, offset)
        os.pwrite(opened.fileno(), bytes([byte ^ 1 << bit]), offset)


@pytest.fixture
def path(tmp_path):
    files.save_parts(tmp_path / "ckpt")
    return tmp_path / "ckpt"


def words_for(file):
    return [file.name] if file.name == MANIFEST else [file.name, "rows", "flat"]


def test_a_flipped_bit_in_any_byte(path):
    for file in path.iterdir():
        for offset in range(file.stat().st_size):
            flip(file, offset, offset % 8)
            assert_refused(path, *words_for(file))
            flip(file, offset, offset % 8)
    assert_equal(ss.load(path), files.whole())


def test_a_file_cut_at_any_length_or_grown(path):
    for file in path.iterdir():
        data = file.read_bytes()
        for changed in [*(data[:size] for size in range(len(data))), data + b"\0", data * 2]:
            file.write_bytes(changed)
            assert_refused(path, *words_for(file))
        file.write_bytes(data)


@pytest.mark.parametrize("stand_in", [None, os.mkdir, os.mkfifo, lambda p: os.symlink("gone", p)])
@pytest.mark.parametrize("number", range(3))
def test_a_missing_file(path, number, stand_in):
    (file := sorted(path.iterdir())[number]).unlink()
    if stand_in:
        stand_in(file)
    assert_refused(path, "missing", *words_for(file))


@pytest.mark.parametrize("same_values", [False, True])
def test_swapped_blobs_of_one_size(tmp_path, same_values):
    def save(group):
        local = torch.full((4,), 1.0 if same_values else float(group.rank))
        ss.save(tmp_path, {"w": ss.Piece(local, (8,), (4 * group.rank,))}, group=group)

    threads(2, save)
    first, second = files.blobs(tmp_path)
    a, b = first.read_bytes(), second.read_bytes()
    assert len(a) == len(b)
    first.write_bytes(b), second.write_bytes(a)
    assert_refused(tmp_path, first.name, "another blob", "affects w", calls=(ss.load, ss.verify))


def test_a_file_from_another_save(path, tmp_path):
    files.save_parts(other := tmp_path / "other", version=1)
    ours = files.blobs(path)[1]
    ours.write_bytes(files.blobs(other)[1].read_bytes())
    assert_refused(path, *words_for(ours))
    (other / MANIFEST).write_bytes((path / MANIFEST).read_bytes())
    assert_refused(other, MANIFEST, "missing")


@pytest.mark.parametrize("engine_name", ["native", "reference"])
def test_a_partial_read_checks_the_blocks_that_it_reads(tmp_path, monkeypatch, engine_name):
    monkeypatch.setenv("SHARDSTATE_ENGINE", engine_name)
    w = torch.arange(6 * 1024.0).view(6, 1024)  # A block for each row.
    with files.small_blobs():
        ss.save(tmp_path, {"a": torch.ones(1024), "w": w})
    # The second blob holds rows 1 and 2, so this is the last element of row 2.
    flip(damaged := files.blobs(tmp_path)[1], 8191)

    def read(row, column, dtype=torch.float32):
        target = {"w": ss.Piece(torch.empty(1, 2, dtype=dtype), w.shape, (row, column))}
        return ss.load_into(tmp_path, target, select="w", cast=True)["w"].local

    for row in (0, 1, 3, 5):
        assert_equal(read(row, 7), w[row : row + 1, 7:9])
    for dtype in (torch.float32, torch.float64):
        with pytest.raises(
            ss.CorruptError, match=rf"{damaged.name}.*4,096.*affects w\..*undefined"
        ):
            read(2, 0, dtype)
    calls = ss.load, ss.verify
    assert_refused(tmp_path, damaged.name, r"affects w\.", calls=calls)
    damaged.unlink()
    assert_refused(tmp_path, damaged.name, r"affects w\.", calls=calls)


def test_damage_that_one_rank_reads_raises_on_all(path):
    flip(damaged := files.blobs(path)[1], 0)

    def load(group):
        ss.load_into(path, files.part(9, group.rank, 2), group=group)

    errors = threads(2, load, return_exceptions=True)
    for error in errors:
        assert isinstance(error, ss.CorruptError)
        assert damaged.name in str(error) and str(error).count("undefined") == 1
    assert errors[0].ranks == (1,)


def test_a_read_error_names_the_file(path):
    def fail(_, verb, name):
        if verb == "read" and name != MANIFEST:
            raise OSError(5, "Input/output error")

    with (
        files.FileSystem(fail),
        pytest.raises(OSError, match=r"\.blob.*Input.*undefined") as caught,
    ):
        load_into(path)
    assert isinstance(caught.value, ss.Error)


def test_a_save_during_a_read_is_told_from_damage(path):
    saves = [lambda: ss.save(path, files.whole(1))]

    def overwrite(_, verb, name):
        if verb == "open" and name.endswith(".blob") and saves:
            saves.pop()()

    with files.FileSystem(overwrite), pytest.raises(ss.CorruptError, match=r"replaced.*Try again"):
        ss.load(path)
    assert_equal(ss.load(path), files.whole(1))


class _Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_never_unpickled(path, tmp_path):
    for payload in ({"a": 1}, _Trap(tmp_path / "sprung")):
        (path / MANIFEST).write_bytes(pickle.dumps(payload))
        assert_refused(path, MANIFEST, "not a shardstate manifest")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("where", ["tree", "metadata"])
def test_what_would_need_a_pickle_is_refused_at_save(path, where):
    arguments = {"tree": {}, where: {"config": _Trap(path)}}
    with pytest.raises(ss.Error, match="config: cannot store" if where == "tree" else "metadata"):
        ss.save(path, **arguments)
    assert_equal(ss.load(path), files.whole())


def test_a_class_that_a_file_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    ss.save(tmp_path, {})
    member = ["value", ["enum", "planted.Color", 2]]
    tree = ["record", ["a"], [member], {"class": "planted.Config"}]
    files.seal(tmp_path, files.fields_of(tmp_path) | {"tree": tree})
    assert ss.load(tmp_path) == {"a": 2}


def test_a_git_lfs_pointer_is_recognised(path):
    (path / MANIFEST).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(path, "git lfs pull")


def nested(depth, leaf, wrap):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def one_array(shape, layout, dtype="uint8", numpy=None, **more):
    return {
        "tree": 0,
        "arrays": [0],
        "forms": [[shape, dtype, numpy, layout]],
        "ranks": [[0]],
        **more,
    }


def whole_array(*shape, **more):
    return one_array(list(shape), ["grid", 0, [[[size, 1]] for size in shape]], **more)


def value(code):
    return {"tree": ["value", code], "arrays": []}


def by_rank(world_size, ranks, child, reason="declared"):
    return {"tree": ["by_rank", reason, world_size, [0], [child]], "ranks": [ranks], "arrays": []}


# Each gives new fields for the manifest or, under "save", for its list of blobs.
LIES = {
    "version 0": {"version": 0},
    "version as text": {"version": "1"},
    "no ranks": {"world_size": 0},
    "huge world": {"world_size": 2**40},
    "other blocks": {"block_bytes": 512},
    "array larger than the blobs": whole_array(2**40),
    "size past 64 bits": whole_array(2**40, 2**40),
    "huge empty array": whole_array(0, 2**55, 2**55),
    "negative size": whole_array(-1),
    "too many dims": whole_array(*[1] * 1000),
    "too many dims for numpy": whole_array(*[0] * 65, numpy="'|u1'"),
    "numpy text that is no Unicode": value(["numpy", "'<U1'", b"\xff" * 4]),
    "unknown dtype": whole_array(1, dtype="object"),
    "numpy objects": whole_array(1, 8, numpy="'|O'"),
    "numpy of another size": whole_array(1, numpy="'<f8'"),
    "numpy dtype as code": whole_array(1, numpy="__import__('os')"),
    "grid short of its shape": one_array([4], ["grid", 0, [[[3, 1]]]]),
    "huge grid": one_array([0], ["grid", 0, [[[0, 2**50]]]]),
    "box outside": one_array([4], ["boxes", 0, [0], [5]]),
    "gap": one_array([4], ["boxes", 0, [0], [3]]),
    "overlap": one_array([4], ["boxes", 0, [0, 1], [2, 4]], ranks=[[0, 1]]),
    "flat pieces short of their shape": one_array([4], ["flat", 0, [3]]),
    "flat piece without a rank": one_array([4], ["flat", 0, [2, 2]]),
    "empty flat piece": one_array([4], ["flat", 0, [0, 4]], ranks=[[0, 1]]),
    "flat piece that is no box": one_array([2, 2], ["flat", 0, [3, 1]], ranks=[[0, 1]]),
    "unknown layout": one_array([4], ["spiral", 0]),
    "missing list of ranks": one_array([4], ["grid", 7, [[[4, 1]]]]),
    "more pieces than rows": one_array([64], ["grid", 0, [[[1, 64]]]], ranks=[[0] * 64]),
    "writer without blobs": whole_array(4, ranks=[[5]]),
    "piece of another size": whole_array(4),
    "leaf without an array": {"tree": 99},
    "negative leaf": {"tree": -1},
    "array without a leaf": {"tree": 0},
    "array without a form": {"arrays": [0, 99]},
    "deep tree": {
        "tree": nested(150, ["value", 1], lambda it: ["list", None, [it], {}]),
        "arrays": [],
    },
    "deep value": value(nested(400, 1, lambda it: ["tuple", it])),
    "unknown tag": value(["eval", "1"]),
    "huge bytearray": value(["bytearray", 2**40]),
    "extension type": value(msgpack.ExtType(1, b"")),
    "repeated key": {"tree": ["dict", ["a", "a"], [0, 1], {}]},
    "unknown kind": {"tree": ["module", ["a", "b"], [0, 1], {}]},
    "rank outside its world": by_rank(2, [2], ["value", 1]) | {"forms": []},
    "huge per-rank world": by_rank(2**60, [0], ["value", 1]) | {"forms": []},
    "per-rank array without rows": whole_array(4)
    | {"tree": ["by_rank", "rng", 2, [1], [0]], "ranks": [[0], [0, 1]]},
    "no saves": {"saves": []},
    "blob outside the directory": {"save": {"id": "../" + "0" * 29}},
    "absolute blob": {"save": {"id": "/" + "0" * 31}},
    "folder without references": {"save": {"folder": "other"}},
    "blobs out of order": {"save": {"rank": [1, 0]}},
    "short column": {"save": {"rows": [1]}},
    "huge payload": {"save": {"payload_bytes": [2**50, 2**50]}},
    "payload past 64 bits": {"save": {"payload_bytes": [2**63, 2**63]}},
    "huge table": {"save": {"rows": [2**31 - 1] * 2}},
    "huge array in huge blobs": whole_array(2**50) | {"save": {"payload_bytes": [2**50] * 2}},
    "huge numpy array in huge blobs": whole_array(2**50, numpy="'|u1'")
    | {"save": {"payload_bytes": [2**50] * 2}},
    "a hundred million pieces in huge blobs": one_array([10**4], ["grid", 0, [[[1, 10**4]]]])
    | {"ranks": [[0] * 10**4], "arrays": [0] * 10**4, "tree": ["list", None, [*range(10**4)], {}]}
    | {"save": {"payload_bytes": [2**40] * 2, "rows": [2**30] * 2}},
}


@pytest.fixture
def no_native_reads(monkeypatch):
    monkeypatch.setattr(engine, "read", lambda *_: pytest.fail("the engine saw it"))


@pytest.mark.usefixtures("no_native_reads")
@pytest.mark.parametrize("lie", LIES)
def test_a_manifest_that_lies(path, lie):
    fields = files.fields_of(path) | LIES[lie]
    for save in fields["saves"]:
        save.update(fields.pop("save", {}))
    files.seal(path, fields)
    assert_refused(path, MANIFEST, calls=(ss.load, ss.verify))


@pytest.mark.parametrize(
    "body",
    [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\xdd\x00\x07\x00\x00" * 100_000, b"\xc1"],
    ids=["deep", "long", "deep and long", "reserved byte"],
)
def test_messagepack_that_lies_takes_no_memory(path, body):
    files.seal_bytes(path, b"\x82\xa6format\xaashardstate\xa4tree" + body)
    tracemalloc.start()
    try:
        assert_refused(path, MANIFEST, calls=[ss.inspect])
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_huge_manifest_is_not_read(path):
    os.truncate(path / MANIFEST, 2**30 + 1)
    assert_refused(path, MANIFEST, "over the limit")


@pytest.mark.usefixtures("no_native_reads")
@pytest.mark.parametrize("column", range(4), ids=["array", "piece", "position", "size"])
@pytest.mark.parametrize("number", [-16, 7, 4096, 2**62, 2**63 - 16])
def test_a_piece_table_that_lies(path, column, number):
    with files.forged_table(path) as table:
        table[column, -1] = number
    assert_refused(path, files.blobs(path)[0].name)


@pytest.mark.parametrize("newer", [{"version": 2, "tree": "new"}, {"features": ["zstd"]}])
def test_a_newer_checkpoint_is_refused_but_not_called_corrupt(path, newer):
    files.seal(path, files.fields_of(path) | newer)
    for call in (ss.inspect, ss.load, ss.verify):
        with pytest.raises(ss.Error, match=r"(version 2|zstd).*Upgrade") as caught:
            call(path)
        assert not isinstance(caught.value, ss.CorruptError)
