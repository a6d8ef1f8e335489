"""Writing one rank's blobs from a stream that arrives a window at a time, as a conversion's."""

from __future__ import annotations

import contextlib

import numpy as np
import torch

from shardstate import engine
from shardstate.engine.stream import Checksums
from shardstate.formats.own import names, write
from shardstate.plan.copies import BLOCK_BYTES
from shardstate.plan.streams import PieceTable
from shardstate.storage import Folder, Writer
from shardstate.storage.fetch import block_checksums

_MOST_BLOBS = 64


class BlobAppender(contextlib.ExitStack):
    """One rank's blobs, written from front to back. Each holds a whole number of windows."""

    def __init__(
        self,
        folder: Folder,
        save_id: str,
        table: PieceTable,
        window_bytes: int,
        progress: engine.Progress,
    ) -> None:
        super().__init__()
        self._folder, self._save_id, self._table, self._progress = folder, save_id, table, progress
        size = max(write.MAX_BLOB_BYTES, table.stream_bytes // _MOST_BLOBS + 1)
        self._blob_bytes = size + -size % window_bytes
        self._position = 0
        self._writer: Writer | None = None
        self._checksums: list[Checksums] = []
        self.receipts: list[write.Receipt] = []

    def append(self, window: torch.Tensor) -> None:
        table, part = self._table, len(self.receipts)
        begin = part * self._blob_bytes
        end, name = (
            min(begin + self._blob_bytes, table.stream_bytes),
            names.blob(self._save_id, 0, part),
        )
        # A blob lists the pieces that start in it.
        first, stop = table.position.searchsorted([begin, end]).tolist()
        if self._writer is None:
            nbytes = (end - begin) + 4 * ((end - begin) // BLOCK_BYTES + 1) + 32 * (stop - first)
            writing = self._folder.writing(name, nbytes + len(name), self._progress)
            self._writer = self.enter_context(writing)
        self._checksums.append(block_checksums(window, self._progress))
        self._writer.append(window.numpy().data)
        self._position += len(window)
        if self._position < end:
            return
        trailer = write.trailer_of(name, np.concatenate(self._checksums), table, first, stop)
        self._writer.append(trailer)
        self.close()
        first_array = table.array[first] if first < len(table.array) else table.array[-1] + 1
        receipt = write.Receipt(end - begin, stop - first, int(first_array), write.digest(trailer))
        self.receipts.append(receipt)
        self._writer, self._checksums = None, []
