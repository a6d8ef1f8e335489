"""Meshes of ranks, and specs that split a tensor's dims over their axes."""

from __future__ import annotations

import functools
import hashlib
import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardstate.errors import InvalidError, UnsupportedError

Dim: TypeAlias = str | tuple[str, ...] | None

MAX_RANKS = 1 << 24


class Mesh:
    """Ranks arranged on named axes. A plain value: it needs no process group.

    ``ranks`` lists the global ranks in row-major order; the default is 0, 1, 2, ...

    >>> mesh = Mesh({"data": 2, "model": 2}, ranks=[4, 5, 6, 7])
    >>> mesh.size, mesh.shape["model"], mesh.coordinate(6)
    (4, 2, (1, 0))
    """

    __slots__ = ("_axes", "_device_mesh", "_key", "_ranks")

    def __init__(self, axes: Mapping[str, int], *, ranks: ArrayLike | None = None) -> None:
        if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
            raise UnsupportedError(
                f"A mesh takes a dict from axis name to size, such as {{'data': 4}}, not {axes!r}."
            )
        for name, size in axes.items():
            if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1:
                raise InvalidError(f"Mesh axis {name!r} has size {size!r}. Give an int from 1 up.")
        self._axes = {name: operator.index(size) for name, size in axes.items()}
        size = math.prod(self._axes.values())
        if not axes or size > MAX_RANKS:
            raise InvalidError(f"A mesh needs an axis and at most {MAX_RANKS} ranks, not {axes}.")
        try:
            flat = np.arange(size) if ranks is None else np.asarray(ranks).ravel()
        except ValueError:
            flat = np.array(ranks, object)
        if ranks is not None and not (
            flat.dtype.kind in "iu"
            and len(np.unique(flat)) == len(flat) == size
            and 0 <= flat.min() <= flat.max() < MAX_RANKS
        ):
            raise InvalidError(
                f"Mesh {self._axes} needs {size} different ranks, each an int from 0 up, "
                f"but got {np.array2string(flat, threshold=16)}."
            )
        self._ranks = flat.astype(np.int64).reshape(tuple(self._axes.values()))
        self._ranks.flags.writeable = False
        # Meshes are compared for every leaf, which must not take longer with more ranks.
        self._key = (tuple(self._axes.items()), hashlib.sha256(self._ranks.tobytes()).digest())
        self._device_mesh: Any = None

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis."""
        return dict(self._axes)

    @property
    def axis_names(self) -> tuple[str, ...]:
        return tuple(self._axes)

    @property
    def size(self) -> int:
        return self._ranks.size

    @property
    def ranks(self) -> NDArray[np.int64]:
        """The global ranks, with a dim for each axis."""
        return self._ranks

    def coordinate(self, rank: int) -> tuple[int, ...] | None:
        """Where ``rank`` lies on each axis, or None if it is not in the mesh."""
        found = np.argwhere(self._ranks == rank)
        return tuple(found[0].tolist()) if len(found) else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is the plain value, without the process groups of a DeviceMesh.
        return functools.partial(Mesh, ranks=self._ranks.tolist()), (self._axes,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        flat = self._ranks.ravel()
        if np.array_equal(flat, np.arange(self.size)):
            return f"Mesh({self._axes})"
        return f"Mesh({self._axes}, ranks={np.array2string(flat, separator=', ', threshold=16)})"


def as_mesh(mesh: Any) -> Mesh:
    """A `Mesh` for a `Mesh` or a ``DeviceMesh``. It remembers the latter, to build DTensors on."""
    if isinstance(mesh, Mesh):
        return mesh
    if not hasattr(mesh, "mesh_dim_names"):
        raise UnsupportedError(f"Expected a Mesh or a DeviceMesh, not {mesh!r}.")
    ranks = mesh.mesh.numpy()
    names = mesh.mesh_dim_names or [f"axis{i}" for i in range(ranks.ndim)]
    new = Mesh(dict(zip(names, ranks.shape, strict=True)), ranks=ranks)
    new._device_mesh = mesh
    return new


class P:
    """How a tensor is split: for each dim an axis, a tuple of axes (major first) or None.

    Dims left out at the end are not split, so ``P()`` is a replica on every rank.

    >>> P("data", None) == P("data")
    True
    """

    __slots__ = ("_axes", "_dims")

    def __init__(self, *dims: Dim) -> None:
        for dim in dims:
            axes = dim if isinstance(dim, tuple | list) else () if dim is None else (dim,)
            if not all(isinstance(axis, str) for axis in axes):
                raise UnsupportedError(
                    f"P takes an axis name, a tuple of names or None for each dim, not {dim!r}."
                )
        self._dims = tuple(tuple(dim) if isinstance(dim, list) else dim for dim in dims)
        split = [(dim,) if isinstance(dim, str) else dim or () for dim in self._dims]
        while split and not split[-1]:
            split.pop()
        self._axes = tuple(split)
        """The axes of each dim, up to the last dim that is split."""
        used = [axis for axes in self._axes for axis in axes]
        if len(set(used)) < len(used):
            raise InvalidError(f"{self} uses an axis twice. Each axis can split only one dim.")

    def __iter__(self) -> Iterator[Dim]:
        return iter(self._dims)

    def __len__(self) -> int:
        return len(self._dims)

    def __getitem__(self, dim: int) -> Dim:
        return self._dims[dim]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, P) and self._axes == other._axes

    def __hash__(self) -> int:
        return hash(self._axes)

    def __repr__(self) -> str:
        return f"P({', '.join(map(repr, self._dims))})"
