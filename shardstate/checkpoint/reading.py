"""Filling tensors from an open checkpoint, and comparing two of its arrays."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import torch

from shardstate import engine
from shardstate.checkpoint.cooperative import Fills
from shardstate.engine.progress import Progress
from shardstate.errors import MismatchError, NotFoundError
from shardstate.formats.opener import open_checkpoint
from shardstate.formats.own.commit import appears
from shardstate.layout.box import Box, flat_boxes
from shardstate.layout.dtypes import ITEMSIZE
from shardstate.live.bits import same_bits
from shardstate.live.fit.arrays import Equal
from shardstate.live.fit.base import Ref, Row, Stored
from shardstate.live.held import Held, views_of
from shardstate.live.team import Team
from shardstate.storage import Folder, PathLike, StorageOptions, open_folder
from shardstate.tree import structure
from shardstate.tree.paths import listing
from shardstate.tree.structure import Value

_COMPARE_BYTES = 16 << 20


class Reading:
    """A checkpoint of any format."""

    def __init__(
        self, path: PathLike | Folder, progress: Progress, storage_options: StorageOptions = None
    ) -> None:
        opened = open_checkpoint(path, storage_options, progress)
        self.path, self.manifest, self.folder, self.notes = opened
        self.reader, self._progress = opened.reader(progress), progress
        catalog = self.manifest._catalog
        forms = [Stored(form.shape, form.dtype, form.numpy) for form in catalog.forms]
        self.stored = [forms[form] for form in catalog.form_of.tolist()]

    def fill(self, fills: Fills) -> None:
        views, tensors = views_of(
            (*ref, held) if isinstance(ref, Row) else (ref, None, held) for ref, held in fills
        )
        names = [self.stored[array].dtype for array in views.arrays]
        dtypes = {name: getattr(torch, name) for name in set(names)}
        casts = {i: dtypes[n] for i, n in enumerate(names) if dtypes[n] is not tensors[i].dtype}
        self._progress.advance()
        self.reader.read(views, engine.Buffers(tensors, casts))

    def verify(self) -> None:
        """Check every value, and every byte that the format has a check for."""
        manifest = self.manifest
        manifest._decode(manifest._metadata)
        for _, leaf in structure.leaves(manifest._tree):
            if type(leaf) is Value:
                manifest._decode(leaf.code)
        self.reader.verify()

    def are_equal(self, pairs: Sequence[Equal]) -> list[bool]:
        """Compare pairs of stored arrays bit for bit, a bounded number of bytes at a time."""
        same = [True] * len(pairs)
        for batch in self._batches(pairs):
            fills: list[tuple[Ref, Held]] = []
            for at, box, name in batch:
                both = torch.empty(2, *box.size, dtype=getattr(torch, name), device="cpu")
                helds = [Held(pairs[at].held.shape, name, [box], [t], t) for t in both]
                fills += zip((pairs[at].first, pairs[at].second), helds, strict=True)
            self.fill(fills)
            read = [held.local for _, held in fills]
            for (at, _, _), first, second in zip(batch, read[::2], read[1::2], strict=True):
                same[at] &= same_bits(first, second)
        return same

    def _batches(self, pairs: Sequence[Equal]) -> Iterator[list[tuple[int, Box, str]]]:
        batch: list[tuple[int, Box, str]] = []
        nbytes = 0
        for at, (first, _, held, _, _) in enumerate(pairs):
            name = self.stored[first.array if isinstance(first, Row) else first].dtype
            for box in held.boxes:
                for part in _parts(box or Box.whole(held.shape), _COMPARE_BYTES // ITEMSIZE[name]):
                    if nbytes + part.numel * ITEMSIZE[name] > _COMPARE_BYTES:
                        yield batch
                        batch, nbytes = [], 0
                    batch.append((at, part, name))
                    nbytes += part.numel * ITEMSIZE[name]
        if batch:
            yield batch


def open_together(path: PathLike, storage_options: StorageOptions, team: Team) -> Reading:
    """Collective. A checkpoint is missing only if it is so for every rank.

    Callers start afresh on a `FileNotFoundError`, and would then overwrite a run that is there.
    """
    found: Reading | NotFoundError = NotFoundError()

    def look() -> bool:
        nonlocal found
        try:
            found = Reading(path, team.progress, storage_options)
        except NotFoundError as error:
            found = error
        return isinstance(found, Reading)

    [seen] = team.share(bytes([look()]))
    if len(seen) > 1:
        folder = open_folder(path, storage_options)
        is_seen = isinstance(found, Reading) or appears(folder, team.progress, look)
        [seen] = team.share(bytes([is_seen]))
        if len(seen) > 1:
            blind, seeing = (listing(map(str, dict(seen)[key])) for key in (b"\0", b"\1"))
            raise MismatchError(
                f"Ranks {seeing} see a checkpoint, but ranks {blind} see none ({folder.path!r} "
                "here). Pass the same path on all ranks, on a file system that they share, or "
                "pass group=ss.LOCAL."
            )
    if isinstance(found, NotFoundError):
        raise found
    return found


def _parts(box: Box, most_elements: int) -> Iterator[Box]:
    for start in range(0, box.numel, most_elements):
        for part in flat_boxes(box.size, start, min(start + most_elements, box.numel)):
            yield Box.at(list(map(operator.add, box.start, part.start)), part.size)
