"""Records from a user's own object."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.fields import detached
from jaxstream.sources.generators import DrawWatch
from jaxstream.sources.hashing import HASHED_RECORDS, content_of, evenly
from jaxstream.sources.loaded import Items, Loaded
from jaxstream.sources.source import Source
from jaxstream.storage import job


class Objects(Source):
    """Anything with `__len__` and `__getitem__`, with `__getitems__` and `prefetch` used where it has them."""

    runs_code = True

    def __init__(self, source: Any, group_edges: Array | None = None) -> None:
        self.group_edges = group_edges
        self._source = source
        self._length = len(source)
        self._draws = DrawWatch(f"the source {type(source).__name__}", [source, source.__getitem__])
        self._tried = False

    def __len__(self) -> int:
        return self._length

    def _one(self, index: int) -> Any:
        job.current.get().check()
        try:
            return detached(self._source[index])
        except Exception as error:
            error.add_note(f"jaxstream was reading record {index}")
            raise

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        if self._tried and not job.current.get().in_worker:
            return Items(self._items(indices.tolist()))
        items = self._draws.run(lambda: self._items(indices.tolist()))
        self._tried = True
        return Items(items)

    def _items(self, wanted: list[int]) -> list[Any]:
        batched = getattr(self._source, "__getitems__", None)
        if batched is None or not wanted:
            return [self._one(index) for index in wanted]
        try:
            items = list(map(detached, batched(wanted)))
        except Exception as error:
            for index in wanted:  # Finds the record at fault, whose own error then takes over.
                self._one(index)
            error.add_note(f"jaxstream was reading records {wanted}")
            raise
        if len(items) != len(wanted):
            raise ValueError(f"the source's __getitems__ gave {len(items)} records for {len(wanted)} indices")
        return items

    def prefetch(self, indices: Array) -> None:
        tell = getattr(self._source, "prefetch", None)
        if callable(tell):
            tell(indices.tolist())

    @cached_property
    def fingerprint(self) -> str:
        """Samples the content of plain containers. Other code may be costly or random, so it is not run."""
        source = self._source
        own = getattr(source, "fingerprint", None)
        if isinstance(own, str):
            return own
        if type(source).__module__ == "datasets.arrow_dataset":
            table = source.with_format("arrow")[evenly(len(self), HASHED_RECORDS).tolist()]
            return digest(*content_of(table.to_pylist()))
        if isinstance(source, list | tuple | range):
            return digest(*content_of([source[i] for i in evenly(len(self), 16 * HASHED_RECORDS).tolist()]))
        if hasattr(source, "__array__"):  # JAX, PyTorch and HDF5 arrays.
            return fingerprint_by_rows(source)
        return "unknown"


def fingerprint_by_rows(array: Any) -> str:
    """Returns a hash of evenly spaced rows, which are read one by one."""
    return digest(*(digest(*content_of(array[i])) for i in evenly(len(array), HASHED_RECORDS).tolist()))
