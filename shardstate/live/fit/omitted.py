"""Tied names that a checkpoint leaves out, as safetensors files and their conversions do.

Loading stays strict: the name's tensor is filled from the checkpoint, under its other name.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shardstate.layout.abstract import Abstract
from shardstate.live.held import ARRAYS
from shardstate.live.ties import Ties
from shardstate.tree.nodes import MAPPINGS, Node
from shardstate.tree.paths import Keys

if TYPE_CHECKING:
    from shardstate.live.fit.trees import Fit


def with_tied_names(fit: Fit, target: Node, stored: Node, path: Keys) -> Node:
    """``stored``, with each name that it lacks and that the target ties to a name beside it."""
    if stored.keys == target.keys or stored.kind not in MAPPINGS:
        return stored
    ours = dict(zip(target.keys, target.children, strict=True))
    items = dict(zip(stored.keys, stored.children, strict=True))
    absent = [
        key
        for key, leaf in ours.items()
        if key not in items and isinstance(leaf, ARRAYS) and fit.is_selected((*path, key))
    ]
    if not absent:
        return stored
    ties: Ties[Any] = Ties()
    abstract: dict[object, Any] = {}
    for key in (*(key for key, child in items.items() if type(child) is int), *absent):
        if type(leaf := ours.get(key)) is Abstract:
            first = abstract.setdefault(leaf._tie, key) if leaf._tie else key
        elif isinstance(leaf, ARRAYS):
            first = ties.first(fit.arrays.hold(leaf, (*path, key)), key)
        else:
            continue
        if first in items:
            items.setdefault(key, items[first])
    return stored.with_items(list(items), list(items.values()))
