"""Streams documents into the shards of our own format."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.formats.native import HEADER, npy_header
from jaxstream.order.arrays import digest
from jaxstream.storage.files import HEAD
from jaxstream.storage.folder import Folder
from jaxstream.storage.pool import Pool

SHARD_TOKENS = 2**28
_SLICE = 1 << 22
_LARGE = 1 << 20  # A file of this many values is worth a thread, which waits for the disk while it is hashed.


@dataclass(frozen=True)
class Chunk:
    """Whole documents, end to end. The ids are already known to be from 0 to MAX_ID."""

    tokens: Array
    lengths: Array
    loss_mask: Array | None = None

    def cut(self, documents: int) -> tuple["Chunk", "Chunk"]:
        """Returns the first `documents` documents, and the rest."""
        at = int(self.lengths[:documents].sum())
        loss_mask = self.loss_mask
        return (
            Chunk(self.tokens[:at], self.lengths[:documents], None if loss_mask is None else loss_mask[:at]),
            Chunk(self.tokens[at:], self.lengths[documents:], None if loss_mask is None else loss_mask[at:]),
        )


class _GrowingFile:
    """A .npy vector that grows at its end, under a scratch name until it is published."""

    def __init__(self, folder: Folder, dtype: Any, cleanup: ExitStack) -> None:
        self._folder = folder
        self._cleanup = cleanup
        self._start(np.dtype(dtype))

    def _start(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.count = 0
        self._path = self._folder.scratch()
        self._cleanup.callback(self._path.unlink, missing_ok=True)
        self._stream = self._cleanup.enter_context(open(self._path, "w+b"))  # noqa: SIM115
        self._stream.seek(HEADER)

    def append(self, values: Array) -> None:
        for start in range(0, len(values), _SLICE):
            self._stream.write(np.ascontiguousarray(values[start : start + _SLICE], self.dtype).data)
        self.count += len(values)

    def widen(self, dtype: np.dtype) -> None:
        """Copies the values so far into a new file of a wider type."""
        narrow = self.dtype
        stream = self._stream
        path = self._path
        self._start(dtype)
        stream.seek(HEADER)
        for data in iter(partial(stream.read, _SLICE), b""):
            self.append(np.frombuffer(data, narrow))
        stream.close()
        path.unlink()

    def publish(self, label: str, kind: str) -> dict[str, str]:
        """The content's hash is in the name, so a new corpus never writes over a file of the old one."""
        with self._stream as stream:
            stream.seek(0)
            stream.write(npy_header(self.dtype, self.count))
            stream.seek(0)
            head = digest(stream.read(HEAD))
            stream.seek(0)
            flush = partial(self._folder.flush, self._path)
            flushing = Pool(1).submit(flush, "the disk") if self.count >= _LARGE else None
            whole = hashlib.file_digest(stream, "sha256").hexdigest()
            if flushing:
                flushing.result()
        name = f"{label}-{whole[:12]}.{kind}.npy"
        self._folder.publish(self._path, name)
        return {"name": name, "head": head, "sha256": whole}


class _ShardWriter:
    def __init__(self, folder: Folder, has_loss_mask: bool, eos_id: int | None, cleanup: ExitStack) -> None:
        self.tokens = _GrowingFile(folder, "u1", cleanup)
        self._offsets = _GrowingFile(folder, "<i8", cleanup)
        self._offsets.append(np.zeros(1, np.int64))
        self._loss_mask = _GrowingFile(folder, "u1", cleanup) if has_loss_mask else None
        self._eos_id = eos_id
        self._delimited = eos_id is not None

    def add(self, chunk: Chunk) -> None:
        tokens = chunk.tokens
        ends = np.cumsum(chunk.lengths)
        needed = np.min_scalar_type(int(tokens.max(initial=0)))
        if needed.itemsize > self.tokens.dtype.itemsize:
            self.tokens.widen(needed)
        if self._delimited:  # Then windows can find documents in their own tokens, with no index to fetch.
            found = sum(np.count_nonzero(tokens[i : i + _SLICE] == self._eos_id) for i in range(0, len(tokens), _SLICE))
            self._delimited = bool(
                found == len(ends) and chunk.lengths.all() and (tokens[ends - 1] == self._eos_id).all()
            )
        self._offsets.append(ends + self.tokens.count)
        self.tokens.append(tokens)
        if self._loss_mask is not None and chunk.loss_mask is not None:
            self._loss_mask.append(chunk.loss_mask)

    def publish(self, label: str) -> dict[str, Any]:
        parts = {"tokens": self.tokens, "offsets": self._offsets, "mask": self._loss_mask}
        return {
            "tokens": self.tokens.count,
            "documents": self._offsets.count - 1,
            "dtype": self.tokens.dtype.name,
            "delimited": self._delimited,
            "files": {kind: part.publish(label, kind) for kind, part in parts.items() if part is not None},
        }


def write_shards(
    folder: Folder, task: int, chunks: Iterable[Chunk], eos_id: int | None, shard_tokens: int = SHARD_TOKENS
) -> Iterator[dict[str, Any]]:
    """Yields the manifest entry of each shard. One ends with the document that takes it to `shard_tokens`."""
    source = (chunk for chunk in chunks if len(chunk.lengths))
    chunk = next(source, None)
    for part in itertools.count():
        if chunk is None:
            return
        with ExitStack() as cleanup:
            writer = _ShardWriter(folder, chunk.loss_mask is not None, eos_id, cleanup)
            while chunk is not None and writer.tokens.count < shard_tokens:
                room = shard_tokens - writer.tokens.count
                fits, rest = chunk.cut(int(np.searchsorted(np.cumsum(chunk.lengths), room)) + 1)
                writer.add(fits)
                chunk = rest if len(rest.lengths) else next(source, None)
            entry = writer.publish(f"{task:05d}-{part:03d}")
        yield entry
