"""What the index cache keeps of one table: where its documents end, its loss mask, and any ids that had to be decoded.

The values are, for each batch, its decoded ids and its mask, each padded to 8 bytes; then every document's end; then
a row for each batch (see `BatchEntry`); then `_TRAILER`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.columns.batches import RecordBatches
from jaxstream.sources.scanning import Progress, unwatched
from jaxstream.sources.tables import arrow, is_list, located, values_at
from jaxstream.storage import maps
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError, File
from jaxstream.storage.indexcache import Integers

UNTRAINED = -100
_VERSION, _ATTENTION = "token column 1", "attention_mask"
_TRAILER = ("documents", "batches", "padded")

Opener = Callable[[Sequence[str], Progress], RecordBatches]


class BatchEntry(NamedTuple):
    """One batch. Its ids start at byte `ids` of the table's own file if `in_place`, and otherwise of the kept one."""

    in_place: int
    ids: int
    dtype: int  # The code of NumPy's character for it.
    mask: int
    tokens: int
    documents: int


class Cached(File):
    """The kept values as a file, under the table's name. Each block is checked, and made again if it is damaged.

    If `small`, all are checked at the first read, and then mapped, which makes reading faster.
    """

    small = False

    def __init__(self, url: str, key: str, opener: Opener, column: str, labels: str | None, store: Store) -> None:
        super().__init__(url, 0, key)
        self._key, self._store = f"{_VERSION} {key} {column!r} {labels!r}", store
        self._opener, self._column, self._labels = opener, column, labels
        self._progress: Progress = unwatched

    def load(self, progress: Progress) -> list[BatchEntry]:
        """Makes the values if need be. Then `documents`, `ends` (a byte) and `padded` are known."""
        self._progress = progress
        try:
            self.size = 8 * (stop := len(self._values))
        finally:
            self._progress = unwatched
        self.documents, batches, self.padded = self._values[(stop := stop - len(_TRAILER)) :].tolist()
        table = self._values[(start := stop - batches * len(BatchEntry._fields)) : stop]
        self.ends = 8 * (start - self.documents)
        return [BatchEntry(*row) for row in table.reshape(-1, len(BatchEntry._fields)).tolist()]

    @cached_property
    def _values(self) -> Integers:
        return Integers(self._key, self._write, self._store)

    def _write(self, out: BinaryIO) -> None:
        ends, table, padded, rows, tokens = [np.empty(0, np.int64)], [], False, 0, 0
        try:
            source = self._opener([self._column, *([self._labels] if self._labels else [_ATTENTION])], self._progress)
            paths = [self._path(source.schema, name) for name in (self._column, self._labels) if name is not None]
            for batch in filter(len, source.batches):
                batch = arrow().table(batch)
                values, offsets = self._lists(batch, paths[0], rows)
                ids = values.to_numpy()
                place = source.place(values.buffers()[1]) if len(ids) else None
                at, dtype = (place or 0) + values.offset * ids.itemsize, ids.dtype
                if place is None:
                    self._check_range(ids, offsets, rows)
                    dtype = dtype if ids.itemsize < 8 else np.dtype("<i4")
                    at = _append(out, ids.astype(dtype, copy=False))
                mask = _append(out, self._trained(batch, paths[1], ids, offsets, rows)) if self._labels else 0
                padded |= not (rows or self._labels) and _has_padding(batch)
                table.append(BatchEntry(place is not None, at, ord(dtype.char), mask, len(ids), len(batch)))
                ends.append(tokens + offsets[1:])
                rows, tokens = rows + len(batch), tokens + len(ids)
        except (ValueError, OSError, arrow().ArrowException) as error:
            if isinstance(error, DataError | PermissionError) or getattr(error, "errno", None):
                raise
            raise DataError(
                f"cannot read {self.url} from row {rows}: {error}. If it is truncated or damaged, copy it again"
            ) from error
        for part in (np.concatenate(ends), table, [rows, len(table), padded]):
            _append(out, np.asarray(part, "<i8"))

    def _path(self, schema: Any, name: str) -> list[str]:
        if not (found := located(schema, name)):
            raise DataError(f"{self.url} has no column {name!r}; it has {schema.names}")
        path, kind = found
        if not (is_list(kind) and arrow().types.is_integer(kind.value_type)):
            hint = "; to tokenize text, use prepare" if "string" in str(kind) else ""
            raise DataError(f"column {name!r} of {self.url} is {kind}, not a list of integers in each row{hint}")
        return path

    def _lists(self, batch: Any, path: list[str], rows: int) -> tuple[Any, Array]:
        """A column's values end to end, and where each row starts among them."""
        lists, name = values_at(batch, path), ".".join(path)
        lists.validate(full=True)
        if lists.null_count:
            row = rows + lists.is_null().index(True).as_py()
            raise DataError(f"row {row} of {self.url} has a null for {name!r}; filter such rows out")
        offsets = np.append(0, lists.value_lengths().to_numpy().cumsum(dtype=np.int64))
        if (values := lists.flatten()).null_count:
            nulls = values.is_null().to_numpy(zero_copy_only=False)
            self._check(nulls, offsets, rows, lambda _: f"has a null among its {name!r}; filter such rows out")
        return values, offsets

    def _trained(self, batch: Any, path: list[str], ids: Array, offsets: Array, rows: int) -> Array:
        values, own = self._lists(batch, path, rows)
        if len(uneven := np.flatnonzero(own != offsets)):
            row = uneven[0] - 1
            raise DataError(
                f"row {rows + row} of {self.url} has {np.diff(offsets)[row]} ids and {np.diff(own)[row]} labels, and "
                "needs a label for each id. If the labels are a translation, open them as a corpus of their own"
            )
        labels = values.to_numpy()
        trained = labels != UNTRAINED
        self._check(
            trained & (labels != ids),
            offsets,
            rows,
            lambda i: (
                f"has the label {labels[i]} for the id {ids[i]}. A label must be its token's id, or {UNTRAINED}: "
                "give labels that are not shifted, since jaxstream makes the targets"
            ),
        )
        return trained

    def _check_range(self, ids: Array, offsets: Array, rows: int) -> None:
        faults = (ids < 0) | (ids > MAX_ID)
        self._check(faults, offsets, rows, lambda i: f"holds the id {ids[i]}; ids must be from 0 to {MAX_ID}")

    def _check(self, faults: Array, offsets: Array, rows: int, what: Callable[[int], str]) -> None:
        if faults.any():
            first = int(faults.argmax())
            raise DataError(f"row {rows + offsets.searchsorted(first, 'right') - 1} of {self.url} {what(first)}")

    def _stat(self) -> tuple[int, str]:
        return self.size, str(self.version)

    def _read(self, start: int, stop: int) -> bytes:
        return self._values[start // 8 : -(-stop // 8)].view(np.uint8)[start % 8 :][: stop - start].tobytes()

    def open(self, buffer: int = 1 << 16) -> BinaryIO:
        raise OSError(f"what is kept of {self.url} is read by range")

    @cached_property
    def _map(self) -> maps.Map:
        return _Held(self._values[:])

    def mapped(self) -> maps.Map | None:
        return self._map if self.small else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("_values", "_map")}


class _Held(maps.Map):
    """Memory that an array keeps mapped."""

    def __init__(self, values: Array) -> None:
        self._values, self.address = values, values.ctypes.data
        self.__array_interface__ = values.view(np.uint8).__array_interface__


def _append(out: BinaryIO, array: Array) -> int:
    at = out.tell()
    out.write(array.reshape(-1).view(np.uint8).data)
    out.write(bytes(-array.nbytes % 8))
    return at


def _has_padding(batch: Any) -> bool:
    if _ATTENTION not in batch.column_names or not is_list(batch[_ATTENTION].type):
        return False
    return bool((values_at(batch, [_ATTENTION]).flatten().to_numpy(zero_copy_only=False) == 0).any())
