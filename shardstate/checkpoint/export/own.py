"""Converting a checkpoint to our format: the selected tree, with each array in one piece."""

from __future__ import annotations

from typing import Any

import numpy as np

from shardstate import engine
from shardstate.checkpoint.export.arguments import Arguments
from shardstate.checkpoint.export.contents import converted, is_count
from shardstate.checkpoint.export.payload import Item, Payloads, Watch
from shardstate.checkpoint.export.publish import Exported, clear_unfinished
from shardstate.checkpoint.export.rules import may_be_optimizer
from shardstate.checkpoint.export.sources import Source
from shardstate.checkpoint.windows import Array
from shardstate.formats.own import commit, write
from shardstate.formats.own.append import BlobAppender
from shardstate.formats.own.manifest import Manifest
from shardstate.layout.pieces import Grid, Owners
from shardstate.plan.catalog import Catalog, Form
from shardstate.plan.copies import ALIGN_BYTES
from shardstate.plan.streams import PieceTable
from shardstate.tree.nodes import COMPOSITES, Node
from shardstate.tree.paths import Keys
from shardstate.tree.structure import ByRank, Value

_WRITER = Owners([0])


def convert(
    source: Source, arguments: Arguments, progress: engine.Progress, watch: Watch
) -> Exported:
    tree, items, catalog = _renumbered(source, arguments.dtype)
    nbytes = catalog.nbytes()
    filled = np.flatnonzero(nbytes)
    table = PieceTable.packed(filled, np.zeros_like(filled), nbytes[filled])
    payloads = Payloads(source, table.stream_bytes, progress, watch)
    with commit.Draft(arguments.folder, progress) as draft:
        save_id = draft.open()
        clear_unfinished(arguments.folder, progress)
        with BlobAppender(arguments.folder, save_id, table, source.window_bytes, progress) as blobs:
            payloads.write(items, blobs.append, ALIGN_BYTES)
        saves = [write.blob_list(save_id, [blobs.receipts])]
        draft.commit(Manifest(source.world_size, tree, catalog, saves, source.metadata))
    return Exported([], len(items), int(nbytes.sum()), [*source.notes, *payloads.notes])


def _renumbered(source: Source, dtype: str | None) -> tuple[Any, list[Item], Catalog]:
    """The tree, with only the arrays that are left in it."""
    numbers: dict[tuple[int, str], int] = {}
    items: list[Item] = []
    forms: list[Form] = []

    def visit(tree: Any, path: Keys, in_optimizer: bool, exact: bool) -> Any:
        if type(tree) is ByRank:
            return tree.with_children([visit(c, path, in_optimizer, exact) for c in tree.children])
        if type(tree) is Node:
            inside = in_optimizer or may_be_optimizer(tree), exact or tree.kind in COMPOSITES
            pairs = zip(tree.keys, tree.children, strict=True)
            return tree.with_children([visit(child, (*path, key), *inside) for key, child in pairs])
        if type(tree) is Value:
            source.decode(tree.code)  # It may stand for a pickled object that cannot be read.
            return tree
        shape, stored, _, numpy = source.catalog[tree]
        new = converted(
            stored, dtype, exact or bool(numpy) or (in_optimizer and is_count(path, shape))
        )
        if numbers.setdefault((tree, new), len(items)) == len(items):
            items.append(Item(path, Array(tree, shape, stored), new))
            forms.append(Form(shape, new, Grid.whole(shape, _WRITER), numpy))
        return numbers[tree, new]

    return visit(*source.selection, exact=False), items, Catalog.of(forms)
