"""Tensors that the user has sharded by hand."""

import re

import pytest
import torch
import torch.distributed as dist

import shardstate as ss
from shardstate.testing import World, assert_equal


def numbers(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


WHOLE = {
    "rows": numbers(7, 3),
    "qkv": numbers(3, 36),
    "flat": numbers(3, 2, 4),
    "padded": numbers(10, 2),
    "scalar": numbers(),
}


def in_every_form(factor=1):
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = {name: tensor * factor for name, tensor in WHOLE.items()}
    start, stop = 7 * rank // size, 7 * (rank + 1) // size
    width, length, height = 12 // size, 24 // size, -(-10 // size)
    columns = [third + rank * width for third in (0, 12, 24)]
    fused = torch.cat([whole["qkv"][:, c : c + width] for c in columns], 1)
    padded = torch.cat([whole["padded"], torch.zeros(size, 2)])[rank * height :][:height]
    return {
        "rows": ss.Piece(whole["rows"][start:stop], (7, 3), (start, 0)),
        "qkv": ss.Piece.from_boxes(fused, (3, 36), [((0, c), (3, width)) for c in columns], dim=1),
        "flat": ss.Piece.from_flat(whole["flat"].view(size, -1)[rank], (3, 2, 4), rank * length),
        "padded": ss.Piece.from_padded(padded, (10, 2), (rank * height, 0)),
        "scalar": ss.Piece(whole["scalar"], (), ()),
    }


def save_every_form(path):
    ss.save(path, in_every_form())


def load_every_form(path):
    expected = in_every_form()
    for loaded in (
        ss.load(path, like=in_every_form(0)),
        ss.load(path, like=ss.abstract(expected)),
        ss.load_into(path, in_every_form(0)),
    ):
        assert_equal(loaded, expected)
        assert_equal([x.local for x in loaded.values()], [x.local for x in expected.values()])


def test_every_form_of_piece_goes_from_four_ranks_to_three(ranks, tmp_path):
    ranks(4, save_every_form, tmp_path)
    assert_equal(ss.load(tmp_path), WHOLE)
    assert ss.inspect(tmp_path).leaves["qkv"].layout == "1x12 grid"
    ranks(3, load_every_form, tmp_path)


def zero_state(partitions):
    """Parameters of shapes (3, 3) and (5,), and their moments, each in one flat buffer."""
    start = dist.get_rank() * len(partitions["params"])
    return {
        kind: {
            "a": ss.Piece.from_flat(partition, (3, 3), start, padded=True),
            "b": ss.Piece.from_flat(partition, (5,), start - 9, padded=True),
        }
        for kind, partition in partitions.items()
    }


def zero_partitions(length, padding):
    flat = torch.cat([numbers(14), torch.full((length - 14,), padding)])
    own = flat.chunk(dist.get_world_size())[dist.get_rank()]
    return {"params": own.clone(), "moments": -own}


def save_zero(path):
    ss.save(path, zero_state(zero_partitions(16, 99.0)))


def load_zero(path):
    partitions = {"params": torch.zeros(5), "moments": -torch.zeros(5)}
    ss.load_into(path, zero_state(partitions))
    assert_equal(partitions, zero_partitions(15, 0.0))


def test_a_zero_flat_buffer_goes_from_four_ranks_to_three_without_its_padding(ranks, tmp_path):
    ranks(4, save_zero, tmp_path)
    params = {"a": numbers(3, 3), "b": numbers(5) + 9}
    moments = {name: -tensor for name, tensor in params.items()}
    assert_equal(ss.load(tmp_path), {"params": params, "moments": moments})
    assert ss.inspect(tmp_path).nbytes == 2 * 14 * 4
    ranks(3, load_zero, tmp_path)


def test_leaves_of_one_partition_are_tied_only_if_they_are_one_run(tmp_path):
    def state(rank, partition):
        starts = {"a": 0, "b": 2, "c": 4, "d": 6, "tied_to_a": 0}
        return {
            name: ss.Piece.from_flat(partition, (2,), 2 * rank - start, padded=True)
            for name, start in starts.items()
        }

    World(4).save(tmp_path, [state(rank, part) for rank, part in enumerate(numbers(4, 2))])
    loaded = ss.load(tmp_path)
    assert_equal(torch.stack([loaded[name] for name in "abcd"]), numbers(4, 2))
    assert loaded["tied_to_a"] is loaded["a"]


def test_ranks_that_hold_nothing_of_a_leaf_may_leave_it_out(tmp_path):
    halves = [ss.Piece(half, (4,), (2 * n,)) for n, half in enumerate(numbers(2, 2))]
    World(3).save(tmp_path, [{"w": halves[0]}, {}, {"w": halves[1]}])
    assert_equal(ss.load(tmp_path), {"w": numbers(4)})


def test_a_pinwheel_of_boxes_is_a_layout(tmp_path):
    whole = numbers(3, 3)
    boxes = [(0, 1, 0, 2), (0, 2, 2, 3), (2, 3, 1, 3), (1, 3, 0, 1), (1, 2, 1, 2)]
    World(5).save(tmp_path, [ss.Piece(whole[a:b, c:d], (3, 3), (a, c)) for a, b, c, d in boxes])
    assert_equal(ss.load(tmp_path), whole)


def test_a_load_may_fill_boxes_that_repeat_or_leave_gaps(tmp_path):
    ss.save(tmp_path, numbers(6))
    piece = ss.Piece.from_boxes(torch.zeros(5), (6,), [((1,), (2,)), ((1,), (2,)), ((2,), (1,))])
    assert ss.load_into(tmp_path, piece).local.tolist() == [2, 3, 2, 3, 3]


def refuse(path, pieces, message):
    with pytest.raises(ss.MismatchError, match="^layer/w.*" + re.escape(message)):
        ss.save(path, {"layer": {"w": pieces[dist.get_rank()]}})


def rows(start, stop, shape=(6, 2), value=0.0):
    return ss.Piece(torch.full((stop - start, 2), value), shape, (start, 0))


TWICE = ss.Piece.from_boxes(numbers(6, 2), (6, 2), [((3, 0), (3, 2))] * 2)


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        ([rows(0, 2), rows(3, 6)], "no rank holds element [2, 0]"),
        ([rows(0, 0), rows(0, 0)], "no rank holds element [0, 0]"),
        ([rows(1, 3), rows(3, 6)], "no rank holds element [0, 0]"),
        ([rows(0, 4), rows(3, 6)], "[0:4, 0:2] on rank 0 and [3:6, 0:2] on rank 1 overlap"),
        ([rows(0, 3), TWICE], "[3:6, 0:2] on rank 1 and [3:6, 0:2] on rank 1 overlap"),
        ([rows(0, 3), torch.zeros(6, 2)], "[0:3, 0:2] on rank 0 and [0:6, 0:2] on rank 1 overlap"),
        ([rows(0, 6), rows(0, 6, value=1.0)], "(ranks 0 and 1): replicas"),
        ([rows(0, 3), rows(3, 6, (7, 2))], "float32[6, 2] on rank 0; float32[7, 2] on rank 1"),
        ([rows(0, 3), rows(3, 6, value=0)], "float32[6, 2] on rank 0; int64[6, 2] on rank 1"),
        ([rows(0, 6), None], "float32[6, 2] on rank 0; a Python value on rank 1"),
    ],
)
def test_pieces_that_make_no_tensor_are_refused_on_every_rank(ranks, tmp_path, pieces, message):
    ranks(2, refuse, tmp_path, pieces, message)
    assert not list(tmp_path.iterdir())


LOCAL = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ss.Piece(LOCAL, (4, 3), (3, 0)), r"\[3:5, 0:3\] lies outside.*from_padded"),
        (lambda: ss.Piece(LOCAL, (4, 3), (0,)), "same number of dims.*from_flat"),
        (lambda: ss.Piece(LOCAL, (4, 3), (-1, 0)), "offset cannot be negative"),
        (lambda: ss.Piece(LOCAL, (4, 3), 0), "offset is an int for each dim"),
        (lambda: ss.Piece(LOCAL, (4.0, 3), (0, 0)), "shape is an int for each dim"),
        (lambda: ss.Piece(LOCAL.numpy(), (4, 3), (0, 0)), "not a ndarray.*from_numpy"),
        (lambda: ss.Piece.from_flat(LOCAL, (4, 3), 0), r"one dim.*view\(-1\)"),
        (lambda: ss.Piece.from_flat(LOCAL[0], (4, 3), 10), "10:13 lie outside.*padded=True"),
        (lambda: ss.Piece.from_flat(LOCAL[0], (4, 3), (1, 0)), "start is an int"),
        (lambda: ss.Piece.from_boxes(LOCAL, (4, 3), [((0, 0), (1, 3))]), "do not make up"),
        (lambda: ss.Piece.from_boxes(LOCAL, (4, 3), [((0, 0), (2, 2))]), "do not make up"),
        (lambda: ss.Piece.from_boxes(LOCAL, (4, 3), [0, 2]), r"\(offset, size\)"),
        (lambda: ss.Piece.from_boxes(LOCAL, (4, 3), [], dim=2), "along dim 2"),
        (lambda: ss.Piece.from_boxes(LOCAL[0], (4,), [((0,), (3,))], dim="0"), "dim is an int"),
        (lambda: ss.Piece.from_padded(LOCAL, (4, 3), (0, 0), (3, 3)), "does not fit"),
    ],
)
def test_a_piece_checks_its_arguments(make, message):
    with pytest.raises(ss.Error, match=message):
        make()


def test_a_local_tensor_that_changed_shape_is_refused(tmp_path):
    piece = ss.Piece(torch.zeros(2), (2,), (0,))
    piece.local = torch.zeros(3)
    with pytest.raises(ss.Error, match=r"w: the local tensor has shape \(3,\)"):
        ss.save(tmp_path, {"w": piece})
