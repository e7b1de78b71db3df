"""What the index cache keeps of a table: where its documents start, its loss mask, and any ids that were decoded.

The values are, for each block, its decoded ids and its loss mask, each padded to 8 bytes; then where each document
starts and the last one ends; then a `BlockEntry` for each block; then a `_Trailer`.
"""

from collections.abc import Callable, Collection
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.columns.labels import IdRows, LabelColumns, candidates, is_list_of, usual_names
from jaxstream.perprocess import PerProcess
from jaxstream.sources.scanning import Progress, unwatched
from jaxstream.sources.tables.arrowtypes import arrow, is_json
from jaxstream.sources.tables.arrowvalues import edges_of, flat_numbers, json_values, unwrapped
from jaxstream.sources.tables.block import Fields
from jaxstream.sources.tables.paths import splits
from jaxstream.sources.tables.table import Table
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError
from jaxstream.storage.indexcache import Integers

Labels = str | Literal[False] | None
"""The argument `labels` of `open_tokens`."""

NO_LOSS_MASK = -1
_VERSION = "token column 2"


class BlockEntry(NamedTuple):
    """One block. Its ids start at byte `ids` of the table's own file if `in_place`, or else of the kept values."""

    in_place: int
    ids: int
    dtype: int  # The code of NumPy's character for it.
    loss_mask: int  # The byte at which its loss mask starts, or NO_LOSS_MASK if all its tokens are trained on.
    tokens: int


class _Trailer(NamedTuple):
    documents: int
    blocks: int
    used: int  # A bit for each of the usual columns of labels that hides some token,
    ignored: int  # and for each that does not line up with the ids.


class DecodedTable:
    """The kept values of one table, which `key` names. Each page of them is checked, and made again if it is damaged.

    If the table is a file of a data set, `shown` are the columns that the data set has not removed.

    Attributes:
        small: Whether all the values are checked at their first use and then stay mapped, which makes reading faster.
        entries: The table's blocks. This and the attributes below are set by `load`.
        starts: Which of the values say where the documents start.
        used: The usual columns of labels that hide some token.
        ignored: Those that do not line up with the ids.
    """

    small = False

    def __init__(
        self, table: Table, key: str, column: str, labels: Labels, shown: Collection[str] | None, store: Store
    ) -> None:
        self.table = table
        self._key = f"{_VERSION} {key} {column!r} {labels!r} {shown}"
        self._column = column
        self._labels = labels
        self._shown = shown
        self._store = store
        self._progress: Progress = unwatched
        self._values: PerProcess[Integers] = PerProcess()

    @property
    def values(self) -> Integers:
        return self._values.get(lambda: Integers(self._key, self._write, self._store))

    def load(self, progress: Progress) -> None:
        """Makes the values, unless the cache has them."""
        self._progress = progress
        try:
            values = self.values
        finally:
            self._progress = unwatched
        stop = len(values) - len(_Trailer._fields)
        trailer = _Trailer(*values[stop:].tolist())
        start = stop - trailer.blocks * len(BlockEntry._fields)
        self.entries = [BlockEntry(*row) for row in values[start:stop].reshape(-1, len(BlockEntry._fields)).tolist()]
        self.starts = range(start - trailer.documents - 1, start)
        names = usual_names(self._column)
        self.used = {name for bit, name in enumerate(names) if trailer.used & (1 << bit)}
        self.ignored = {name for bit, name in enumerate(names) if trailer.ignored & (1 << bit)}

    def _label_columns(self, table: Table) -> LabelColumns:
        if self._labels is not None:
            return LabelColumns([self._labels] if self._labels else [], named=True)

        def has(name: str) -> bool:
            removed = self._shown is not None and {name, *(key for key, _ in splits(name))}.isdisjoint(self._shown)
            return not removed and table.has_field(name)

        return LabelColumns(candidates(self._column, has), named=False)

    def _write(self, out: BinaryIO) -> None:
        table = self.table
        labels = self._label_columns(table)
        required = (self._column, self._labels) if self._labels else (self._column,)
        starts = [np.zeros(1, np.int64)]
        entries = []
        documents = 0
        for block in table.arrow_blocks(Fields(required, tuple(labels.names)), self._progress):
            columns = {name: _one_array(values) for name, values in block.columns.items()}
            rows, place = self._id_rows(columns[self._column], documents, block.place)
            dtype = rows.ids.dtype if place is not None or rows.ids.itemsize < 8 else np.dtype("<i4")
            at = _append(out, rows.ids.astype(dtype, copy=False)) if place is None else place
            trained = labels.trained(columns, rows)
            loss_mask = NO_LOSS_MASK if trained is None else _append(out, trained)
            entries.append(BlockEntry(place is not None, at, ord(dtype.char), loss_mask, len(rows.ids)))
            starts.append(starts[-1][-1] + rows.edges[1:])
            documents += len(rows.edges) - 1
        bits = [_bits(usual_names(self._column), names) for names in (labels.used, labels.ignored)]
        for part in (np.concatenate(starts), entries, _Trailer(documents, len(entries), *bits)):
            _append(out, np.asarray(part, "<i8"))

    def _id_rows(self, lists: Any, first: int, place_of: Callable[[Any], int | None]) -> tuple[IdRows, int | None]:
        """Returns a block's ids, and the byte of the file at which they start, if they can be read there."""
        pa = arrow()
        name = self.table.name
        if not is_list_of(lists.type, pa.types.is_integer):
            hint = "; to tokenize text, use prepare" if "string" in str(lists.type) else ""
            raise DataError(
                f"column {self._column!r} of {name} is {lists.type}, not a list of integers in each row{hint}"
            )
        values = lists.flatten()
        values = values.cast(pa.int32()) if values.type == pa.null() else values
        ids = flat_numbers(values)
        rows = IdRows(ids, edges_of(lists), lambda row: f"row {first + row} of {name}")
        if lists.null_count:
            row = int(flat_numbers(lists.is_null()).argmax())
            raise DataError(f"{rows.where(row)} has a null for {self._column!r}; filter such rows out")
        if values.null_count:
            row = int(rows.rows_with(flat_numbers(values.is_null())).argmax())
            raise DataError(f"{rows.where(row)} has a null among its {self._column!r}; filter such rows out")
        place = place_of(values.buffers()[1]) if len(ids) else None
        if place is not None:
            return rows, place + values.offset * ids.itemsize
        faults = (ids < 0) | (ids > MAX_ID)
        if faults.any():
            where = rows.where(int(rows.rows_with(faults).argmax()))
            raise DataError(f"{where} holds the id {ids[faults.argmax()]}; ids must be from 0 to {MAX_ID}")
        return rows, None


def _one_array(values: Any) -> Any:
    """Returns a chunked array as one, in which JSON is parsed if it holds lists of one type."""
    array = unwrapped(values.chunk(0) if values.num_chunks == 1 else values.combine_chunks())
    if not is_json(array.type):
        return array
    try:
        return arrow().array(json_values(array))
    except (ValueError, TypeError, OverflowError):
        return array


def _bits(names: list[str], chosen: Collection[str]) -> int:
    return sum(1 << bit for bit, name in enumerate(names) if name in chosen)


def _append(out: BinaryIO, array: Array) -> int:
    at = out.tell()
    out.write(array.reshape(-1).view(np.uint8).data)
    out.write(bytes(-array.nbytes % 8))
    return at
