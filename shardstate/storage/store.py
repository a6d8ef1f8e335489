"""Requests to a store that fsspec can reach. Each is retried a bounded number of times."""

from __future__ import annotations

import errno
import io
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from shardstate.errors import StorageError
from shardstate.options import setting
from shardstate.storage.base import Bytes, storage_error
from shardstate.storage.flight import pulse

_T = TypeVar("_T")

FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 16.0
_DOWN_FOR_S = 5.0

_WRITABLE = {"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory"}
"""Where an object is replaced all at once, which is what commits a save."""

_jitter = random.SystemRandom()  # The global generator's state may be part of the checkpoint.


class Stat(NamedTuple):
    size: int
    version: str | None = None
    """Changes whenever the content does. None if the store has no conditional requests."""


class Parts(Protocol):
    """An object that is sent in parts, and does not exist until it is finished."""

    in_order: bool
    """Whether each part must wait for the one before."""

    def send(self, number: int, data: memoryview) -> None: ...
    def finish(self) -> None: ...
    def abort(self) -> None: ...


def connections() -> int:
    return setting("SHARDSTATE_CONNECTIONS", 256) or 8


class Store:
    """Any fsspec file system. A *key* is a path as that file system spells it."""

    def __init__(self, fs: Any, scheme: str) -> None:
        self.fs, self._scheme = fs, scheme
        self.connections = connections()
        self._attempts = setting("SHARDSTATE_ATTEMPTS", 100) or 8
        self._down_until = 0.0

    def url(self, key: str) -> str:
        return key if "://" in key else f"{self._scheme}://{key.lstrip('/')}"

    def check_writable(self, key: str) -> None:
        if self._scheme not in _WRITABLE:
            raise StorageError(
                f"Cannot write to {self.url(key)!r}: {self._scheme}:// is not known to replace a "
                "file all at once, so a failed save could destroy what is there. Save to a local "
                f"path or to one of {', '.join(sorted(_WRITABLE))}, and copy the files."
            )

    @property
    def is_down(self) -> bool:
        """Whether a request has only just run out of attempts."""
        return time.monotonic() < self._down_until

    def call(self, verb: str, key: str, request: Callable[[], _T], *, retry: bool = True) -> _T:
        for attempt in itertools.count(1):
            try:
                result = request()
            except Exception as error:
                number, cause, passing = self.diagnose(error)
                if not (passing and retry):
                    raise storage_error(verb, self.url(key), number, cause) from error
                # Cleaning up after an outage must not sit through it again for each request.
                if attempt == self._attempts or (attempt == 1 and self.is_down):
                    self._down_until = time.monotonic() + _DOWN_FOR_S
                    cause += f" (attempt {attempt}). Check the endpoint and the network"
                    raise storage_error(verb, self.url(key), errno.EAGAIN, cause) from error
            else:
                self._down_until = 0.0
                return result
            pause = min(FIRST_PAUSE_S * 2 ** (attempt - 1), _LONGEST_PAUSE_S)
            pulse().sleep(pause * _jitter.uniform(0.5, 1))
        raise AssertionError

    def diagnose(self, error: Exception) -> tuple[int, str, bool]:
        """An errno, the cause in words, and whether trying again may help."""
        kinds = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES}
        number = next((n for kind, n in kinds.items() if isinstance(error, kind)), errno.EIO)
        cause = f"{type(error).__name__}: {error}".rstrip(":. ")
        return number, cause, isinstance(error, ConnectionError | TimeoutError)

    def stat(self, key: str) -> Stat:
        """Like every request for a file that is not there, this may fail with ``ENOENT``."""

        def request() -> Stat:
            self.fs.invalidate_cache()
            info = self.fs.info(key)
            if info["type"] == "directory":
                raise FileNotFoundError(key)
            if info.get("size") is None:
                raise OSError("the store does not tell its size")
            return Stat(info["size"])

        return self.call("open", key, request)

    def listing(self, key: str) -> Iterator[tuple[str, int | None]]:
        """The names just below a key, each with its size, or None for a subfolder."""

        def request() -> Any:
            self.fs.invalidate_cache()
            return self.fs.ls(key, detail=True)

        for entry in self.call("list", key, request):
            parent, _, name = entry["name"].rstrip("/").rpartition("/")
            if name and parent.strip("/") == key.strip("/"):
                yield name, None if entry["type"] == "directory" else entry["size"] or 0

    def get(self, key: str) -> bytes:
        return self.call("read", key, lambda: bytes(self.fs.cat_file(key)))

    def get_into(self, key: str, version: str | None, position: int, memory: memoryview) -> int:
        """Fails with ``ESTALE`` if the store can tell that the file has another version now."""

        def request() -> int:
            data = self.fs.cat_file(key, start=position, end=position + len(memory))
            if len(data) > len(memory):
                raise OSError("the store sent other bytes than the range that was asked for")
            memory[: len(data)] = data
            return len(data)

        return self.call("read", key, request)

    def put(self, key: str, data: Bytes) -> None:
        self.call("write", key, lambda: self.fs.pipe_file(key, bytes(data)))

    def put_over(self, key: str, data: Bytes, old: Stat | None) -> bool:
        """`put`, unless the store can tell that ``old`` is not what is there. Says if it did."""
        self.put(key, data)
        return True

    def begin(self, key: str, part_bytes: int) -> Parts:
        if self._scheme == "memory":
            return _Joined(self, key)
        file = self.call("create", key, lambda: self.fs.open(key, "wb", block_size=part_bytes))
        return _Streamed(self, key, file)

    def delete(self, key: str) -> None:
        self.call("delete", key, lambda: self.fs.rm_file(key))

    def delete_together(self, keys: Sequence[str]) -> Sequence[str]:
        """Delete what can be deleted in bulk, and return the other keys."""
        return keys

    def abort_uploads(self, key: str, chosen: Callable[[str], bool]) -> None:
        """Drop the unfinished uploads to the chosen names below a key, if they can be listed."""


class _Streamed:
    """An fsspec file, which sends each block when it is full and publishes them when closed."""

    in_order = True

    def __init__(self, store: Store, key: str, file: Any) -> None:
        self._store, self._key, self._file = store, key, file

    def send(self, number: int, data: memoryview) -> None:
        self._store.call("write", self._key, lambda: self._file.write(data), retry=False)

    def finish(self) -> None:
        self._store.call("write", self._key, self._file.close, retry=False)

    def abort(self) -> None:
        try:
            self._store.call("abort the upload of", self._key, self._file.discard, retry=False)
        finally:
            # Or else the garbage collector would close it, and so publish what it has.
            self._file.closed = True


class _Joined:
    """For the memory store, whose files can be seen as soon as they are opened."""

    in_order = True

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key, self._data = store, key, io.BytesIO()

    def send(self, number: int, data: memoryview) -> None:
        self._data.write(data)

    def finish(self) -> None:
        self._store.put(self._key, self._data.getvalue())

    def abort(self) -> None:
        return
