"""Keeping a capture's tensors safe from later edits: by a copy, or by noticing the edits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardstate import engine
from shardstate.adapters import torch_private
from shardstate.adapters.dtensors import Shard, is_dtensor
from shardstate.adapters.shards import PLAIN, dtype_name
from shardstate.agree.agreement import Capture
from shardstate.agree.describe import CapturedLeaf, Role
from shardstate.agree.local_arrays import LocalArrays
from shardstate.engine.cuda import streams
from shardstate.engine.cuda.routes import direct_bytes
from shardstate.engine.packer import Packer, lasting_memory
from shardstate.engine.windows import HOST
from shardstate.errors import InvalidError, StorageError
from shardstate.layout.box import Shape
from shardstate.layout.piece import Piece
from shardstate.layout.pieces import Grid, Owners
from shardstate.plan.catalog import Catalog, Form
from shardstate.plan.streams import round_up
from shardstate.plan.transfers import Views, plan_transfers
from shardstate.trees.paths import listing, show

_CACHE_LINE_BYTES = 64

_NOT_COPIED = "Pass copy=False only for state that is never edited in place."
_NOT_AWAITED = "With overlap=True, call wait_for_copy() on the save's future before any such edit."


class Staging:
    """Host memory for a copy of a rank's tensors, and the plan to fill it. Both are reused."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pinned = False
        self._fitted: object = None
        self._packers: dict[bool, Packer] = {}
        self._tensors: list[torch.Tensor] | None = None

    def fit(self, buffers: engine.Buffers, late: NDArray[np.bool_]) -> None:
        """Get ready to `fill` from these tensors, of which some are to be copied ``late``."""
        fields = buffers.fields
        place = np.where(buffers.indirect, HOST, buffers.gpu)
        gpu = int(buffers.gpu.max(initial=HOST))
        to_pin = gpu != HOST and not self._pinned
        fitted = fields.kinds, fields.kind_of.tobytes(), place.tobytes(), late.tobytes()
        if not to_pin and fitted == self._fitted:
            return
        self._fitted, self._tensors, self._packers = None, None, {}
        shapes, dtypes, strides = map(fields.each, ("shape", "dtype", "strides"))
        self._shapes, self._dtypes, self._permuted = list(shapes), dtypes, {}
        large = np.zeros(len(shapes), bool)
        for i in np.flatnonzero(place != HOST).tolist():
            tensor = buffers.tensors[i]
            large[i] = tensor.nbytes >= direct_bytes()
            # As with channels_last. It goes over the bus as it lies, and the writer reorders it.
            if large[i] and not tensor.is_contiguous() and _is_dense(tensor):
                self._permuted[i] = strides[i]
                shapes[i], strides[i] = (tensor.numel(),), (1,)
        catalog = _catalog(shapes, dtypes)
        self._nbytes = catalog.nbytes()
        # A device's small tensors lie together, so that they come over in one copy.
        order = np.lexsort((large, place, late))
        padded = round_up(self._nbytes, _CACHE_LINE_BYTES)[order]
        self._positions, total = np.empty_like(padded), int(padded.sum())
        self._positions[order] = np.cumsum(padded) - padded
        whole = Views(list(range(len(shapes))), [None] * len(shapes), strides)
        transfers = plan_transfers(catalog, whole)
        copies = transfers.at(self._positions[transfers.array])
        copies = copies[np.argsort(copies.position, kind="stable")]
        if total > len(self.memory) or to_pin:
            self._forget()  # The old memory goes first, so that the two are never held at once.
            self.memory, self._pinned = _allocate(total, gpu), gpu != HOST
        window = engine.StreamWindow(self.memory, 0, total)
        for when in (False, True):
            if len(rows := copies[late[copies.buffer] == when]):
                self._packers[when] = Packer(rows, window)
        self._fitted = fitted

    def has(self, *, late: bool) -> bool:
        return late in self._packers

    @contextlib.contextmanager
    def filling(
        self, buffers: engine.Buffers, progress: engine.Progress, *, late: bool
    ) -> Iterator[None]:
        """Copy the tensors that are ``late``, or the others. Devices do so while the block runs."""
        packer = self._packers.get(late)
        try:
            with packer.packing(buffers, progress) if packer else contextlib.nullcontext():
                yield
        except BaseException:
            if self._pinned:  # A copy that is still queued could land on the next snapshot.
                self._forget()
            raise

    def tensors(self) -> list[torch.Tensor]:
        """The copy of each tensor."""
        if self._tensors is None:
            places = self._positions.tolist(), self._nbytes.tolist()
            tensors = [
                self.memory[at : at + nbytes].view(dtype).view(shape)
                for at, nbytes, dtype, shape in zip(
                    *places, self._dtypes, self._shapes, strict=True
                )
            ]
            for i, strides in self._permuted.items():
                tensors[i] = tensors[i].as_strided(self._shapes[i], strides)
            self._tensors = tensors
        return self._tensors


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a run of memory, in some order of the dims."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


def _catalog(shapes: Sequence[Shape], dtypes: Sequence[torch.dtype]) -> Catalog:
    owner = Owners([0])
    forms = {
        (shape, dtype): Form(tuple(shape), dtype_name(dtype, ()), Grid.whole(shape, owner))
        for shape, dtype in set(zip(shapes, dtypes, strict=True))
    }
    numbers = {kind: number for number, kind in enumerate(forms)}
    form_of = np.array([numbers[kind] for kind in zip(shapes, dtypes, strict=True)], np.int64)
    return Catalog(list(forms.values()), form_of)


def _allocate(nbytes: int, gpu: int) -> torch.Tensor:
    try:
        return lasting_memory(nbytes, gpu)
    except OSError as error:
        raise StorageError(
            f"There is no memory for a copy of this rank's {nbytes:,} bytes ({error.strerror}), so "
            "nothing was saved. Use save or blocking=True, which copy nothing."
        ) from error


class Snapshot:
    """Made on the caller's thread, which may go on at once. The writer's thread then enters `use`.

    Without ``staging``, nothing is copied. With ``overlap``, the tensors that a forward and a
    backward pass leave alone are copied only in `use`.
    """

    def __init__(self, capture: Capture, staging: Staging | None, overlap: bool) -> None:
        self._local, self._staging = capture.local, staging
        local, sources, capture.sources = capture.local, capture.sources, []
        late = np.full(len(local), staging is None)
        if staging and overlap:
            late[:] = _left_alone(local, sources)
            sources = [
                it for it in sources if _is_steady(it) and (it.held is None or late[it.held])
            ]
        self._versions = _Versions(sources, _NOT_AWAITED if staging else _NOT_COPIED)
        late, tensors = np.repeat(late, local.counts), local.tensors
        if late.any():
            # An alias keeps the memory even if the leaf is given other memory, as by `.data = `.
            each = zip(tensors, local.boxes, late.tolist(), strict=True)
            local.replace([t.data if is_late and not box else t for t, box, is_late in each])
        self._late: engine.Buffers | None = None
        """Has the tensors that are still to be copied, if there are some."""
        with self._copying(staging, late) if staging else contextlib.nullcontext():
            capture.detach()
        gpus = {t.get_device() for t in tensors if t.is_cuda} if late.any() else ()
        self._produced = streams.record(gpus)

    @contextlib.contextmanager
    def _copying(self, staging: Staging, late: NDArray[np.bool_]) -> Iterator[None]:
        buffers = engine.Buffers(self._local.tensors, fields=self._local.fields)
        staging.fit(buffers, late)
        if staging.has(late=True):
            self._late = buffers
        with staging.filling(buffers, engine.Progress(), late=False):
            yield
        # Of the caller's tensors, keep only those that are still to be copied.
        self._local.replace([])

    @property
    def is_complete(self) -> bool:
        """Whether the caller is free to edit its tensors."""
        return self._staging is not None and self._late is None

    def check(self) -> None:
        """Raise if a tensor that is still needed has been edited."""
        self._versions.check()

    @contextlib.contextmanager
    def use(self, progress: engine.Progress) -> Iterator[None]:
        """Inside, the capture's local arrays are the data to save."""
        with streams.aside(self._produced, progress):
            # An edit may have freed the memory that is about to be read.
            self.check()
            if self._staging and self._late is not None:
                with self._staging.filling(self._late, progress, late=True):
                    pass
                self.check()
            if self._staging:
                self._late, self._versions = None, _Versions([], "")
                self._local.replace(self._staging.tensors())
            try:
                yield
            finally:
                if self._staging:  # The capture may last until Python next collects cycles.
                    self._local.replace([])


def _is_steady(source: CapturedLeaf) -> bool:
    return source.role in (Role.PLAIN, Role.LOCAL, Role.MUST_AGREE)


def _left_alone(local: LocalArrays, sources: Sequence[CapturedLeaf]) -> NDArray[np.bool_]:
    """All but buffers, random states, `PerRank` values, and what has no version to check."""
    late, owner = ~local.is_numpy, np.repeat(np.arange(len(local)), local.counts)
    late[owner[np.fromiter(map(torch.Tensor.is_inference, local.tensors), bool)]] = False
    for source in sources:
        if source.held is not None and (source.held < 0 or not _is_steady(source)):
            late[source.held] = False
    return late


class _Versions:
    """Autograd's count of each tensor's edits in place."""

    def __init__(self, sources: Sequence[CapturedLeaf], advice: str) -> None:
        self._advice = advice
        self._tensors = list(map(attrgetter("leaf"), sources))
        self._paths = list(map(attrgetter("path"), sources))
        all_plain = set(map(type, self._tensors)) <= set(PLAIN)
        if not all_plain or any(map(torch.Tensor.is_inference, self._tensors)):
            found = [(t, source.path) for source in sources for t in _counted(source.leaf)]
            self._tensors, self._paths = [t for t, _ in found], [path for _, path in found]
        self._before = self._now()

    def _now(self) -> list[int]:
        return list(map(torch_private.version, self._tensors))

    def check(self) -> None:
        if (now := self._now()) != self._before:
            rows = zip(self._paths, self._before, now, strict=True)
            edited = dict.fromkeys(show(path) for path, old, new in rows if old != new)
            raise InvalidError(
                f"{listing(edited)}: edited in place while the save still needed the old values, "
                f"so nothing was saved. {self._advice}"
            )


def _counted(leaf: Any) -> Sequence[torch.Tensor]:
    """The tensors through which a leaf can be edited, less those that have no counter."""
    if type(leaf) in PLAIN:
        return () if leaf.is_inference() else (leaf,)
    if isinstance(leaf, Piece | Shard):
        return _counted(leaf.local)
    if hasattr(leaf, "local_shards"):
        return [tensor for shard in leaf.local_shards() for tensor in _counted(shard.tensor)]
    if not isinstance(leaf, torch.Tensor) or leaf.is_inference():
        return ()
    return (leaf, *_counted(torch_private.local_tensor(leaf))) if is_dtensor(leaf) else (leaf,)
