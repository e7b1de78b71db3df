"""Any iterable of records as the input of `prepare`. It is read once, and only a few tasks' records are held."""

import io
import itertools
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import cloudpickle

from jaxstream.order.arrays import digest
from jaxstream.preparing.inputs import SMALLEST_TASK, Inputs
from jaxstream.preparing.tasks import Task
from jaxstream.sources.tables.block import Fields, RecordBlock, batched, numbered
from jaxstream.sources.tables.table import Table

_NAME = "the input"

# These iterators lost some of their records to a `prepare` that failed. Most kinds allow no weak reference.
_half_read: list[Iterator[Any]] = []


def paths_or_records(inputs: Any) -> Any:
    """Returns an iterator of all the records that `inputs` gives, or else its paths, which are never an iterator."""
    if isinstance(inputs, str | os.PathLike):
        return inputs
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns") or not isinstance(inputs, Iterable):
        raise TypeError(
            f"inputs is a {type(inputs).__name__}; give paths, one split of a data set, or an iterable with a dict for "
            "each record, such as a DataFrame's to_dict('records')"
        )
    if any(inputs is iterator for iterator in _half_read):
        raise ValueError("an earlier prepare failed after it had read a part of this iterator; make the iterator again")
    items = iter(inputs)
    first = list(itertools.islice(items, 1))
    if not first:
        raise ValueError("inputs gives no path and no record; if it is an iterator that has been read, make it again")
    if not isinstance(first[0], str | os.PathLike):
        records = itertools.chain(first, items)
        # Arrow gives a nested object every key that any row has, so a null there is a key that this row never had.
        is_from_arrow = type(inputs).__module__.startswith("datasets.") and getattr(inputs, "features", None)
        return map(_without_nested_nulls, records) if is_from_arrow else records
    if isinstance(first[0], str) and ("\n" in first[0] or len(first[0]) > 4096):
        raise TypeError("inputs gives texts, and a string is taken for a path; give each as {'text': text}")
    return [*first, *items] if items is inputs else inputs


def note_failure(inputs: Any) -> None:
    """Remembers that `prepare` has failed on these inputs, if they cannot be read from their start again."""
    if isinstance(inputs, Iterator):
        _half_read.append(inputs)


def _without_nested_nulls(record: Mapping[str, Any]) -> dict[str, Any]:
    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(inner) for key, inner in value.items() if inner is not None}
        return list(map(cleaned, value)) if isinstance(value, list) else value

    return {name: cleaned(value) for name, value in record.items()}


class _Pickled(Table):
    """Some records that travel to a worker with their task. The first of them has the number `first`."""

    def __init__(self, data: bytes, first: int) -> None:
        super().__init__(_NAME, len(data))
        self._data = data
        self._first = first

    def _records(self) -> Iterator[tuple[Any, int]]:
        stream = io.BytesIO(self._data)
        while stream.tell() < self.size:
            start = stream.tell()
            yield pickle.load(stream), stream.tell() - start

    def read(self, fields: Fields) -> Iterator[RecordBlock]:
        first = self._first
        for records, size in batched(self._records()):
            yield RecordBlock.of(records, fields, numbered(_NAME, "record", first), size)
            first += len(records)


class IterableInputs(Inputs):
    """The records of an iterator. They are known by their content, so only once they have all been read."""

    def __init__(self, records: Iterator[Any], shard_bytes: int | None, max_lines: int | None) -> None:
        self.shard_bytes = shard_bytes or SMALLEST_TASK
        self._hash = ""
        self._tasks = self._cut(itertools.islice(records, max_lines))

    def tasks(self) -> Iterator[Task]:
        return self._tasks

    def identity(self) -> str:
        for _ in self._tasks:
            pass
        return self._hash

    def tasks_at_once(self, workers: int) -> int:
        return 2 * workers

    def _cut(self, records: Iterator[Any]) -> Iterator[Task]:
        first = 0
        for number in itertools.count():
            data, count = self._pickled(records, first)
            if not count:
                return
            content = digest(data)
            self._hash = digest(self._hash, content)
            yield Task(number, [_Pickled(data, first)], content)
            first += count

    def _pickled(self, records: Iterator[Any], first: int) -> tuple[bytes, int]:
        """Returns the next task's records, and their number. Each is pickled as it comes, as a dict may be reused."""
        stream = io.BytesIO()
        pickler = cloudpickle.Pickler(stream, protocol=5)
        pickler.fast = True  # With no memo, equal records give equal bytes, whichever of their objects are shared.
        count = 0
        for record in records:
            if not isinstance(record, Mapping):
                raise TypeError(f"record {first + count} of inputs is {record!r:.60}; each must be a dict")
            pickler.dump(record if type(record) is dict else dict(record))
            count += 1
            if stream.tell() >= self.shard_bytes:
                break
        return stream.getvalue(), count
