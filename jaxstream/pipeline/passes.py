"""One pass over some fields of all the rows, which makes a value of each row. What it finds in files is cached."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.gather.calls import RowFailed
from jaxstream.gather.gather import Gather
from jaxstream.gather.origins import origins_of
from jaxstream.gather.pieces import Pieces
from jaxstream.order.arrays import digest, groups
from jaxstream.pipeline.layout import pinned
from jaxstream.pipeline.node import Node, Places, leaves
from jaxstream.pipeline.visits import visits
from jaxstream.sources.fields import from_first, holds_fields, leaves_of
from jaxstream.sources.loaded import Items
from jaxstream.sources.scanning import key_of
from jaxstream.sources.source import Source
from jaxstream.storage.client import Store
from jaxstream.storage.footprint import footprint
from jaxstream.storage.indexcache import cached_bytes
from jaxstream.storage.pool import each
from jaxstream.tokenizing.identity import function_identity

ONE_BY_ONE = 64
"""How many rows are read at a time where each is decoded whole."""

_ROWS_AT_ONCE = 1 << 16
_BYTES_AT_ONCE = 32 << 20
_VERSION = "pass over rows 1"

FieldValues = dict[str, Array]


def fields_of_rows(rows: Node) -> list[str]:
    """Returns the names of the rows' fields, even where some field is too uneven to have a shape."""
    try:
        return list(rows.specs()[0])
    except rules.Refused:
        raise
    except ValueError:
        first = from_first(rows.end, lambda at: _gather(rows, np.array([at])).items(np.arange(1))[0])
        return list(leaves_of(first, holds_fields))


def _gather(rows: Node, positions: Array) -> Gather:
    return Gather(rows.plan(Places.first_epoch(positions)), len(positions))


class FieldPass:
    """Reads the fields `names` of finite rows. A table decodes no other columns, and each of its groups once."""

    def __init__(self, rows: Node, names: Sequence[str]) -> None:
        self._rows = rows
        self._names = names
        self._narrowed: Callable[[Source], Source] = cache(lambda source: source.narrowed(names))
        self._columnar = False  # Whether the last rows were read as whole columns.

    def some_positions(self, count: int) -> Array:
        """Returns up to `count` positions that lie together in their source, to try something on."""
        return _stored_order(self._rows, min(self._rows.end, _ROWS_AT_ONCE))[:count]

    def read(self, positions: Array, epoch: int = 0) -> tuple[Array, FieldValues]:
        """Returns which of these rows a function under `on_error="mask"` has not failed on, and their fields."""
        pieces = self._rows.plan(pinned(positions, np.full(len(positions), epoch)))
        if all(use.inner is None and use.corpus is None for use in pieces.uses):
            return np.arange(len(positions)), self._of_sources(pieces)
        self._columnar = False
        records = {}
        for at, call in enumerate(Gather(pieces, len(positions)).calls(np.arange(len(positions)))):
            try:
                records[at] = call()
            except RowFailed:
                continue  # The failure is reported when its batch is read.
        return np.array(list(records), np.int64), Items(list(records.values())).values(self._names)

    def _of_sources(self, pieces: Pieces) -> FieldValues:
        """Returns the fields of pieces that are each a record of some source, as it is."""
        parts = []
        places = []
        self._columnar = True
        for number, members in groups(pieces.use):
            use = pieces.uses[number]
            reading = self._narrowed(use.source).reading(pieces.record[members])
            reading.fetch(0, len(members))
            labels = {"source_id": np.full(len(members), use.source_id, np.int32)} if use.source_id >= 0 else {}
            own = [name for name in self._names if name not in labels]
            loaded = reading.records(slice(0, len(members)), own)
            self._columnar &= loaded.columnar
            parts.append(loaded.values(own) | labels)
            places.append(pieces.place[members])
        order = np.argsort(np.concatenate(places), kind="stable") if len(parts) > 1 else slice(None)
        return {name: _joined([part[name] for part in parts])[order] for name in self._names}

    def _parts(self) -> Iterator[tuple[Array, FieldValues]]:
        """Yields the positions of all the rows that can be read, with their fields, a bounded part at a time."""
        from tqdm import tqdm

        order = _stored_order(self._rows, self._rows.end)
        done = 0
        count = ONE_BY_ONE
        with tqdm(desc="reading rows", total=len(order), unit_scale=True, delay=1, mininterval=0.5) as bar:
            while done < len(order):
                positions = order[done : done + count]
                read, values = self.read(positions)
                if len(read):
                    yield positions[read], values
                done += len(positions)
                bar.update(len(positions))
                affordable = _BYTES_AT_ONCE * len(positions) // footprint(values)
                count = max(min(affordable, 32 * count, _ROWS_AT_ONCE if self._columnar else ONE_BY_ONE), 1)

    def results(self, function: Callable[[FieldValues], Array], failed: Any, purpose: str | None) -> Array:
        """Returns what the function makes of each row's fields, and `failed` for a row that cannot be made.

        `purpose` tells this function from any other. With None, the result is not kept.
        """

        def found() -> Array:
            out = np.full(self._rows.end, failed)
            for positions, values in self._parts():
                out[positions] = function(values)
            return out

        stored = None if purpose is None else _stored_as(self._rows)
        if stored is None:
            return found()
        key, store = stored
        kept = cached_bytes(f"{_VERSION} {purpose} {list(self._names)} {key}", lambda: _saved(found()), store)
        return np.load(io.BytesIO(kept), allow_pickle=False)


def _saved(array: Array) -> bytes:
    out = io.BytesIO()
    np.save(out, array, allow_pickle=False)
    return out.getvalue()


def _joined(parts: list[Array]) -> Array:
    """Returns the rows of several sources' arrays, as an array of objects if their shapes differ."""
    if len({part.shape[1:] for part in parts}) > 1:
        return np.fromiter((row for part in parts for row in part), object, sum(map(len, parts)))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _stored_order(rows: Node, count: int) -> Array:
    """Returns the first `count` positions, in the order of the tables' rows if a shuffle has taken them out of it."""
    positions = np.arange(count)
    ends = (visit for visit in visits(rows, 0, rows.end) if not visit.node.parents)
    if not any(visit.scattered and visit.node.traits.block_edges is not None for visit in ends):
        return positions
    numbers: dict[Source, int] = {}
    keys = np.zeros((2, count), np.int64)
    for first in range(0, count, _ROWS_AT_ONCE):
        pieces = rows.plan(Places.first_epoch(positions[first : first + _ROWS_AT_ONCE]))
        for origins in origins_of(pieces):
            at = first + pieces.place[origins.piece]
            keys[0, at] = origins.document
            keys[1, at] = numbers.setdefault(origins.source, len(numbers))
    return np.lexsort(keys)


def _stored_as(rows: Node) -> tuple[str, Store] | None:
    """Returns a hash of the definition, its functions and its files as they are now, with the store of those.

    It is None if one of them cannot be known again, as an array in memory cannot without a pass of its own.
    """
    functions = [function_identity(function, with_files=True) for function in rows.traits.functions]
    versions = []
    for source in (source for leaf in leaves(rows) for source in leaf.traits.sources):
        if None in functions or source.record_files is None:
            return None
        files, options = source.record_files
        versions += [type(source).__name__, repr(options.columns), repr(options.fills)]
        # The fingerprint in the history would not do, since it takes only samples of each file.
        versions += each(key_of, files, concurrent=any(file.remote for file in files))
    history = json.dumps(rows.history(rows.end), default=attrgetter("fingerprint"))
    return digest(history, repr(rows), str(functions), str(sorted(rules.allowed())), *versions), options.store
