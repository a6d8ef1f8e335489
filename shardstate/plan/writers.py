"""Choosing one writer for each piece, so that replicas share the work evenly."""

from __future__ import annotations

import functools
import math

import numpy as np

from shardstate.layout.dtypes import ITEMSIZE
from shardstate.layout.pieces import Owners
from shardstate.plan.catalog import Catalog, Form
from shardstate.plan.copies import Ints

MIN_SPLIT_BYTES = 256 << 10
"""A piece is not cut into parts smaller than this merely to even out the writers."""
_FEW_WRITERS = 4
"""More replicas than this share the work only if each gets `MIN_SPLIT_BYTES`.

Otherwise every reader would open a blob for each of an optimizer's step counts.
"""


def assign_writers(held: Catalog) -> Catalog:
    """The same arrays, laid out so that each piece has one owner, who holds it in ``held``.

    Arrays with the same owners are laid end to end, and that line is cut into as many equal
    lengths as there are replicas to write it. So the result grows as arrays + ranks.
    """
    groups: dict[Owners, int] = {}
    group_of_form = [
        groups.setdefault(form.layout.owners, len(groups))
        if form.layout.owners.replicas > 1
        else -1
        for form in held.forms
    ]
    if not groups:
        return held
    group_of = np.array(group_of_form)[held.form_of]
    order = np.argsort(group_of, kind="stable")
    bounds = np.searchsorted(group_of[order], np.arange(len(groups) + 1))
    nbytes, forms = held.nbytes(), held.to_list()
    for owners, group in groups.items():
        arrays = order[bounds[group] : bounds[group + 1]]
        # Many small groups would otherwise all pick the same replica.
        shared = _share([forms[a] for a in arrays.tolist()], nbytes[arrays], owners, turn=group)
        for array, form in zip(arrays.tolist(), shared, strict=True):
            forms[array] = form
    return Catalog.of(forms)


def _share(forms: list[Form], nbytes: Ints, owners: Owners, turn: int) -> list[Form]:
    worthwhile = int(nbytes.sum()) // (len(owners) * MIN_SPLIT_BYTES)
    replicas = min(owners.replicas, max(worthwhile, _FEW_WRITERS))

    @functools.cache
    def writers(replica: int) -> Owners:
        return Owners(owners.replica(replica + turn))

    @functools.cache
    def whole(form: Form, replica: int) -> Form:
        return form._replace(layout=form.layout.with_owners(writers(replica)))

    def divided(form: Form, begin: float, end: float) -> Form:
        size = form.layout.largest()
        least = MIN_SPLIT_BYTES / (math.prod(size) * ITEMSIZE[form.dtype])
        step = max(1, math.ceil(least * (end - begin)))
        fractions = (np.arange(math.ceil(begin), end, step) - begin) / (end - begin)
        fractions = fractions[(least <= fractions) & (fractions <= 1 - least)]
        if not len(fractions):
            return whole(form, int((begin + end) / 2))
        edges = begin + np.concatenate([[0], fractions, [1]]) * (end - begin)
        middles = ((edges[:-1] + edges[1:]) / 2).astype(np.int64)
        # Cuts along an early dim keep the parts contiguous, if it is long enough to cut evenly.
        long = (dim for dim, n in enumerate(size) if n >= 8 * len(middles))
        dim = next(long, size.index(max(size)))
        ranks = owners.replica(middles + turn)
        return form._replace(layout=form.layout.subdivide(dim, fractions, ranks))

    # On this scale, replica r writes what lies between r and r + 1.
    points = np.append(0, np.cumsum(nbytes)) * (replicas / max(int(nbytes.sum()), 1))
    crosses = (np.floor(points[:-1]) + 1 < points[1:]) & (nbytes >= 2 * MIN_SPLIT_BYTES)
    return [
        divided(form, begin, end) if cut else whole(form, min(int((begin + end) / 2), replicas - 1))
        for form, cut, begin, end in zip(
            forms, crosses.tolist(), points[:-1].tolist(), points[1:].tolist(), strict=True
        )
    ]


def bytes_per_rank(stored: Catalog, world_size: int) -> Ints:
    """What each rank writes."""
    by_owners: dict[Owners, Ints] = {}
    counts = np.bincount(stored.form_of, minlength=len(stored.forms)).tolist()
    for (_, dtype, layout, _), count in zip(stored.forms, counts, strict=True):
        nbytes = layout.numels() * (ITEMSIZE[dtype] * count)
        by_owners[layout.owners] = nbytes + by_owners.get(layout.owners, 0)
    total = np.zeros(world_size, np.int64)
    for owners, nbytes in by_owners.items():
        np.add.at(total, owners.ranks, nbytes)
    return total
