"""Where the pieces of a whole array lie: their boxes, and the ranks that hold each."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardstate.layout.box import Box, Shape, dense_strides

Ints: TypeAlias = NDArray[np.int64]
Runs: TypeAlias = tuple[tuple[int, int], ...]
"""The sizes of the cells along one dim, as (size, how many in a row)."""

_INDEXED_PIECES = 256


class Owners:
    """For each piece, the ranks that hold it. ``counts`` says how many; the default is one."""

    __slots__ = ("_hash", "_key", "counts", "ranks", "replicas", "starts")

    def __init__(self, ranks: ArrayLike, counts: ArrayLike | None = None) -> None:
        self.ranks: Ints = np.asarray(ranks, np.int64).ravel()
        self.counts: Ints = (
            np.ones_like(self.ranks) if counts is None else np.asarray(counts, np.int64)
        )
        self.starts: Ints = np.cumsum(self.counts) - self.counts
        self.replicas = int(self.counts.max(initial=1))
        self._key = (self.ranks.tobytes(), self.counts.tobytes())
        self._hash = hash(self._key)

    @staticmethod
    def group(pieces: Ints, ranks: Ints, count: int) -> Owners:
        """The owners of ``count`` pieces, where ``ranks[i]`` holds ``pieces[i]``."""
        return Owners(ranks[np.lexsort((ranks, pieces))], np.bincount(pieces, minlength=count))

    def of(self, piece: int) -> Ints:
        return self.ranks[self.starts[piece] : self.starts[piece] + self.counts[piece]]

    def take(self, pieces: Ints) -> Owners:
        return Owners(
            self.ranks[spans(self.starts[pieces], self.counts[pieces])], self.counts[pieces]
        )

    def replica(self, number: int | Ints) -> Ints:
        """One holder of each piece, for each number. From 0 to ``replicas``, all get a turn."""
        turns = np.multiply.outer(number % self.replicas, self.counts)
        ranks: Ints = self.ranks[self.starts + turns // self.replicas]
        return ranks

    def __len__(self) -> int:
        return len(self.counts)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Owners) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash


def spans(starts: Ints, counts: Ints) -> Ints:
    """``range(start, start + count)`` for each pair, joined."""
    joined: Ints = np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)
    return joined


def to_runs(sizes: Ints) -> Runs:
    firsts = np.flatnonzero(np.diff(sizes, prepend=-1))
    counts = np.diff(firsts, append=len(sizes))
    return tuple(zip(sizes[firsts].tolist(), counts.tolist(), strict=True))


def from_runs(runs: Runs) -> Ints:
    sizes, counts = zip(*runs, strict=True)
    return np.repeat(np.array(sizes, np.int64), counts)


@functools.lru_cache(maxsize=1024)
def _run_starts(runs: Runs) -> tuple[list[int], list[int]]:
    """The first element, and the first cell, of each run."""
    elements = itertools.accumulate((size * count for size, count in runs), initial=0)
    return list(elements), list(itertools.accumulate((count for _, count in runs), initial=0))


def _cells_between(runs: Runs, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and stop of each cell that has elements in ``start:stop``."""
    elements, cells = _run_starts(runs)
    while start < stop:
        run = bisect.bisect_right(elements, start) - 1
        size = runs[run][0]
        index = (start - elements[run]) // size
        start = elements[run] + (index + 1) * size
        yield cells[run] + index, start - size, start


def _cell(runs: Runs, number: int) -> tuple[int, int]:
    """The start and stop of a cell."""
    elements, cells = _run_starts(runs)
    run = bisect.bisect_right(cells, number) - 1
    start = elements[run] + (number - cells[run]) * runs[run][0]
    return start, start + runs[run][0]


@dataclass(frozen=True, slots=True)
class Grid:
    """A regular layout: cuts along each dim. Its pieces are the cells, in row-major order."""

    runs: tuple[Runs, ...]
    owners: Owners

    @staticmethod
    def whole(shape: Shape, owners: Owners) -> Grid:
        return Grid(tuple([((size, 1),) for size in shape]), owners)

    @property
    def cells(self) -> Shape:
        """How many cells there are along each dim."""
        return tuple(sum(count for _, count in runs) for runs in self.runs)

    def box(self, piece: int) -> Box:
        indices = np.unravel_index(piece, self.cells) if self.runs else ()
        cells = list(map(_cell, self.runs, map(int, indices)))
        return Box(tuple(start for start, _ in cells), tuple(stop for _, stop in cells))

    def numels(self) -> Ints:
        sizes = map(from_runs, self.runs)
        return functools.reduce(np.multiply.outer, sizes, np.ones(1, np.int64)).ravel()

    def touching(self, box: Box) -> Iterator[tuple[int, Box]]:
        """The pieces that have elements in ``box``, with their numbers."""
        if len(self.owners) == 1:
            if box.numel:
                yield 0, Box.whole([runs[0][0] for runs in self.runs])
            return
        cells = self.cells
        for found in itertools.product(*map(_cells_between, self.runs, box.start, box.stop)):
            indices, start, stop = zip(*found, strict=True)
            number = 0
            for index, count in zip(indices, cells, strict=True):
                number = number * count + index
            yield number, Box(start, stop)

    def with_owners(self, owners: Owners) -> Grid:
        return Grid(self.runs, owners)

    def largest(self) -> Shape:
        """The greatest size of any piece in each dim."""
        return tuple(max(runs)[0] for runs in self.runs)

    def subdivide(self, dim: int, fractions: NDArray[np.float64], ranks: Ints) -> Grid:
        """Cut every piece at ``fractions`` of ``dim``; part i of piece j goes to ranks[i, j]."""
        sizes = np.diff(_cut(from_runs(self.runs[dim]), fractions)).ravel()
        owners = np.moveaxis(ranks.reshape(-1, *self.cells), 0, dim + 1)
        return Grid((*self.runs[:dim], to_runs(sizes), *self.runs[dim + 1 :]), Owners(owners))

    def __str__(self) -> str:
        return "whole" if len(self.owners) == 1 else "x".join(map(str, self.cells)) + " grid"


def _cut(sizes: Ints, fractions: NDArray[np.float64]) -> Ints:
    """For each size, the points from 0 to that size that cut it at ``fractions``."""
    inner = np.rint(np.multiply.outer(sizes, fractions)).astype(np.int64)
    return np.column_stack([np.zeros_like(sizes), inner, sizes])


class Boxes:
    """An irregular layout: a row of ``starts`` and ``stops`` for each piece."""

    __slots__ = ("_hash", "_index", "_key", "owners", "starts", "stops")

    def __init__(self, starts: Ints, stops: Ints, owners: Owners) -> None:
        self.starts, self.stops, self.owners = starts, stops, owners
        self._key = (starts.shape, starts.tobytes(), stops.tobytes(), owners)
        self._hash = hash(self._key)
        self._index: list[tuple[Ints, Ints, Ints]] | None = None

    @staticmethod
    def held(boxes: Sequence[Any] | Ints, ranks: Sequence[int], ndim: int) -> Boxes:
        """The layout in which ``ranks[i]`` holds ``boxes[i]``. Ranks with one box are replicas."""
        corners = np.array(boxes, np.int64).reshape(len(ranks), 2 * ndim)
        rows = np.column_stack([corners, np.array(ranks, np.int64)])
        rows = rows[(corners[:, :ndim] < corners[:, ndim:]).all(axis=1)]
        rows = rows[np.lexsort(rows.T[::-1])]
        # Nothing compares two copies on one rank, so those stay two pieces, which overlap.
        steps = np.diff(rows, axis=0) != 0
        firsts = np.flatnonzero(np.append(True, steps[:, :-1].any(axis=1) | ~steps[:, -1]))
        firsts = firsts[: len(rows)]
        owners = Owners(rows[:, -1], np.diff(firsts, append=len(rows)))
        return Boxes(rows[firsts, :ndim], rows[firsts, ndim:-1], owners)

    @staticmethod
    def flat(shape: Shape, numels: Ints, owners: Owners) -> Boxes:
        """Each piece reaches from the first to the last of the next ``numels[i]`` elements.

        So it holds just those if they are a box, and another number of elements if not.
        """
        strides, sizes = np.array([dense_strides(shape), shape], np.int64)
        ends = np.cumsum(numels)[:, None]
        first, last = ((at // strides) % sizes for at in (ends - numels[:, None], ends - 1))
        return Boxes(first, np.maximum(last + 1, first), owners)

    def is_flat(self, shape: Shape) -> bool:
        """Whether the pieces follow one another in the flattened array."""
        return self == Boxes.flat(shape, self.numels(), self.owners)

    def simplest(self, shape: Shape) -> Layout:
        """The same layout as a grid, if the pieces are the cells of one in row-major order."""
        cuts = [np.append(np.unique(self.starts[:, dim]), size) for dim, size in enumerate(shape)]
        cells = [len(points) - 1 for points in cuts]
        if not len(self.owners) or math.prod(cells) != len(self.owners):
            return self
        index = np.arange(len(self.owners))
        for dim in reversed(range(len(shape))):
            index, cell = np.divmod(index, cells[dim])
            starts, stops = cuts[dim][cell], cuts[dim][cell + 1]
            if starts[0] or (starts != self.starts[:, dim]).any():
                return self
            if (stops != self.stops[:, dim]).any():
                return self
        return Grid(tuple(to_runs(np.diff(points)) for points in cuts), self.owners)

    def box(self, piece: int) -> Box:
        return Box(tuple(self.starts[piece].tolist()), tuple(self.stops[piece].tolist()))

    def numels(self) -> Ints:
        numels: Ints = (self.stops - self.starts).prod(axis=1)
        return numels

    def touching(self, box: Box) -> Iterator[tuple[int, Box]]:
        near = self._near(box)
        for starts, stops, start, stop in zip(self.starts.T, self.stops.T, *box, strict=True):
            near = near[(starts[near] < stop) & (stops[near] > start)]
        for piece in sorted(near.tolist()) if box.numel else ():
            yield piece, self.box(piece)

    def _near(self, box: Box) -> Ints:
        """The pieces that reach into ``box`` along the dim that rules out most, and maybe more."""
        if len(self.owners) < _INDEXED_PIECES or not box.start:
            return np.arange(len(self.owners))
        if self._index is None:
            self._index = [
                (order := np.argsort(starts), starts[order], np.maximum.accumulate(stops[order]))
                for starts, stops in zip(self.starts.T, self.stops.T, strict=True)
            ]
        found = (
            order[reach.searchsorted(start, "right") : starts.searchsorted(stop)]
            for (order, starts, reach), start, stop in zip(self._index, *box, strict=True)
        )
        return min(found, key=len)

    def with_owners(self, owners: Owners) -> Boxes:
        return Boxes(self.starts, self.stops, owners)

    def largest(self) -> Shape:
        return tuple((self.stops - self.starts).max(axis=0).tolist())

    def subdivide(self, dim: int, fractions: NDArray[np.float64], ranks: Ints) -> Boxes:
        points = self.starts[:, [dim]] + _cut(self.stops[:, dim] - self.starts[:, dim], fractions)
        starts, stops = (np.repeat(a, len(ranks), axis=0) for a in (self.starts, self.stops))
        starts[:, dim], stops[:, dim] = points[:, :-1].ravel(), points[:, 1:].ravel()
        filled = starts[:, dim] < stops[:, dim]
        return Boxes(starts[filled], stops[filled], Owners(ranks.T.ravel()[filled]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Boxes) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return f"{len(self.owners)} boxes"


Layout: TypeAlias = Grid | Boxes


def stacked(shape: Shape, owners: Owners) -> Grid:
    """Each owner's own copy of an array, as a row of an array with one more dim."""
    return Grid((((1, len(owners)),), *Grid.whole(shape, owners).runs), owners)
