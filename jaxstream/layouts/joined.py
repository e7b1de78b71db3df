"""The source behind `packed_records`, each of whose records is several rows of another definition, joined."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.calls import Calls, RowFailed
from jaxstream.gather.gather import Gather
from jaxstream.gather.masking import Computed
from jaxstream.gather.pieces import Pieces
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.sources.fields import PLAIN_ARRAYS, Spec, as_array, checked_leaves
from jaxstream.sources.generators import DrawWatch
from jaxstream.sources.loaded import Call, Loaded, Namer
from jaxstream.sources.ragged import ragged_value
from jaxstream.storage import job

_INT32 = np.dtype(np.int32)


def segment_ids_of(name: str) -> str:
    return f"{name}_segment_ids"


@dataclass(frozen=True, eq=False)
class JoinedFields:
    """How up to `most` records become one row. The fields in `size` are joined, and the others are stacked."""

    record_spec: dict[str, Spec]
    size: dict[str, int]
    lengths: dict[str, Array]
    """The stated lengths of the joined fields, in every row below."""
    most: int
    watch: DrawWatch

    @cached_property
    def spec(self) -> dict[str, Spec]:
        spec = {}
        for name, (shape, dtype) in self.record_spec.items():
            if name in self.size:
                spec[name] = Spec((self.size[name], *shape[1:]), dtype)
                spec[segment_ids_of(name)] = Spec((self.size[name],), _INT32)
            else:
                spec[name] = Spec((self.most, *shape), dtype)
        return {**spec, "index": Spec((self.most,), _INT32)}

    def row(self, records: list[Any], positions: Array, name: Namer) -> dict[str, Array]:
        """Returns the row of these records, which are at those positions below. `name(i)` says which record i is."""
        all_leaves = [self._leaves(record, number, name) for number, record in enumerate(records)]
        row = {
            field: np.full(shape, "", dtype) if dtype.hasobject else np.zeros(shape, dtype)
            for field, (shape, dtype) in self.spec.items()
        }
        for field in self.record_spec:
            values = [leaves[field] for leaves in all_leaves]
            if field in self.size:
                lengths = self._join(field, values, row[field], self.lengths[field][positions], name)
                row[segment_ids_of(field)][: lengths.sum()] = np.arange(1, len(records) + 1).repeat(lengths)
            else:
                self._stack(field, values, row[field], name)
        row["index"][: len(records)] = positions
        row["index"][len(records) :] = -1
        return row

    def _leaves(self, record: Any, number: int, name: Namer) -> dict[str, Any]:
        if type(record) is dict and record.keys() == self.record_spec.keys():
            return record
        return checked_leaves(record, self.record_spec, partial(name, number))

    def _join(self, field: str, values: list[Any], out: Array, stated: Array, name: Namer) -> Array:
        """Writes the values end to end, and returns their lengths."""
        inner = out.shape[1:]
        forms = {
            (value.shape[1:], value.dtype, value.ndim) if type(value) in PLAIN_ARRAYS else None for value in values
        }
        if forms != {(inner, out.dtype, out.ndim)}:
            values = [_joinable(value, field, out, partial(name, number)) for number, value in enumerate(values)]
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if (lengths > stated).any():
            number = int((lengths > stated).argmax())
            raise ValueError(
                f"field {field!r} of {name(number)} has the length {lengths[number]}, but its stated length is "
                f"{stated[number]}; give lengths in the order of the rows, and as they are after any map"
            )
        if values:
            np.concatenate(values, out=out[: lengths.sum()])
        return lengths

    def _stack(self, field: str, values: list[Any], out: Array, name: Namer) -> None:
        shape, dtype = self.record_spec[field]
        if not shape and dtype.kind in "biuf" and set(map(type, values)) == {dtype.type}:
            out[: len(values)] = values
            return
        for number, value in enumerate(values):
            array = as_array(value, field, partial(name, number))
            if array.shape != shape or array.dtype != dtype:
                raise ValueError(
                    f"field {field!r} of {name(number)} is {array.dtype}{list(array.shape)}, but the first record's is "
                    f"{dtype}{list(shape)}; if it is ragged, name it in size and in lengths too"
                )
            out[number, ...] = array


def _joinable(value: Any, field: str, out: Array, record: Callable[[], str]) -> Array:
    """Returns a value as an array like `out`, but for its length."""
    array = ragged_value(value, field, Spec(out.shape, out.dtype), record)
    return array if len(array) else out[:0].copy()  # An empty list shows no dtype.


@dataclass(frozen=True, eq=False)
class JoinedRecords(Computed):
    """Record i joins the places [firsts[i], firsts[i + 1]) of the table `below`, which are at those `positions`."""

    fields: JoinedFields
    below: Pieces
    positions: Array
    firsts: Array

    runs_code = True

    @cached_property
    def _gather(self) -> Gather:
        return Gather(self.below, len(self.positions))

    def __len__(self) -> int:
        return len(self.firsts) - 1

    @property
    def spec(self) -> dict[str, Spec]:
        return self.fields.spec

    def prefetch(self, indices: Array) -> None:
        for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):  # A masked row leaves a gap.
            self._gather.fetch(self.firsts[run[0]], self.firsts[run[-1] + 1])

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        return Calls(indices, self._calls, self.fields.watch)

    def _calls(self, indices: Array) -> list[Call]:
        counts = self.firsts[indices + 1] - self.firsts[indices]
        _, places = spread(self.firsts[indices], counts)
        calls = self._gather.calls(places)
        return [partial(self._row, places[low:high], calls[low:high]) for low, high in pairwise(offsets_of(counts))]

    def _row(self, places: Array, calls: list[Call]) -> dict[str, Array]:
        """A record on which a function fails, under `on_error="mask"`, is left out, and the rest of its row stays."""
        reading = job.current.get()
        reading.check()
        records = []
        made = []
        for place, call in zip(places.tolist(), calls, strict=True):
            try:
                records.append(call())
                made.append(place)
            except RowFailed as failure:
                failure.report(failure.error, self._gather.describe(place))
                reading.failed_rows += 1
        return self.fields.row(records, self.positions[made], lambda number: self._gather.describe(made[number]))
