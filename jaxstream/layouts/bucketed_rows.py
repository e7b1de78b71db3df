"""Buckets of any rows with ragged fields. They are planned from stated lengths, without reading the rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.gather.gather import Gather
from jaxstream.gather.pieces import Pieces, Track
from jaxstream.gather.records import Call
from jaxstream.layouts.base import without_none
from jaxstream.layouts.derived import Derived, pinned
from jaxstream.layouts.parts.buckets import BucketOptions, Buckets, Lengths
from jaxstream.order.arrays import digest, groups, matches
from jaxstream.pipeline.batch import batch_spec
from jaxstream.pipeline.map import Mapped, Results
from jaxstream.pipeline.node import Census, Hits, Node, Places, Query
from jaxstream.samplers.sampler import NoInverse
from jaxstream.sources.fields import Spec, as_array, from_first, leaves_like, spec_of
from jaxstream.storage.buffers import new_array

MAX_FIELDS = 32
_COUNT = Spec((), np.dtype(np.int32))
_CANDIDATES = 8192  # Widths that are tried as boundaries. Audio has far more distinct lengths than text.
_AT_ONCE = 256  # Steps that `find` looks through at a time.


def _stated(lengths: Any, count: int) -> Array:
    if not isinstance(lengths, Mapping) or not lengths:
        raise TypeError('buckets of rows need each ragged field\'s lengths, as in lengths={"audio": frames}')
    checks.integer("the number of ragged fields", len(lengths), 1, MAX_FIELDS)
    stated = [checks.indices(f"the lengths of {name!r}", each, 2**31, ValueError) for name, each in lengths.items()]
    for name, values in zip(lengths, stated, strict=True):
        if values.shape != (count,):
            raise ValueError(
                f"the lengths of {name!r} have the shape {values.shape}; give one for each of {count} rows"
            )
    return np.stack(stated)


def _paddings(pad_id: Any, ragged: dict[str, Spec]) -> dict[str, Any]:
    if pad_id is None:
        raise ValueError("pad_id=None takes a corpus's own, and rows have none; give the id")
    if not isinstance(pad_id, Mapping):
        pad_id = {name: checks.pad_id(pad_id) * (spec.dtype.kind in "iu") for name, spec in ragged.items()}
    paddings = {}
    for name, value in pad_id.items():
        dtype = ragged[checks.choice("a field in pad_id", name, ragged)].dtype
        if dtype.kind in "iu":
            fits = np.iinfo(dtype)
            value = checks.integer(f"the padding of {name!r}, a field of {dtype},", value, fits.min, fits.max)
        if value:
            paddings[name] = np.array(value, dtype).item()
    return paddings


class BucketedRows(Derived):
    """Its places are steps, not rows. `lengths` is [ragged fields, rows]."""

    def __init__(self, rows: Node, lengths: Any, options: BucketOptions, pad_id: Any) -> None:
        super().__init__(rows, "bucketed")
        self.lengths = _stated(lengths, checks.integer("the number of rows", rows.end, 0, checks.MAX_ID))
        self.fields: list[str] = list(lengths)
        self.reading = Mapped(rows, bucketed, None)
        self.spec = self._row_spec() if rows.end else {name: Spec((0,), np.dtype(float)) for name in self.fields}
        self.paddings = _paddings(pad_id, {name: self.spec[name] for name in self.fields})
        weights = np.array([math.prod(self.spec[name].shape[1:]) for name in self.fields])
        stated = Lengths(self.fields, self.lengths, np.ones(rows.end, np.int64), weights)
        self.buckets = buckets = Buckets(options, stated, budgeted=1, candidates=_CANDIDATES)
        self._ranked = np.argsort(buckets.bucket << 31 | self.lengths[0], kind="stable").astype(np.int32)
        self.size = buckets.size
        kept = buckets.cut(self.lengths).sum(axis=1)
        self._held = int(kept[0])
        lost = zip(self.fields, self.lengths.sum(axis=1) - kept, strict=True)
        buckets.warn_of_loss(" and ".join(f"{count} entries of {name!r}" for name, count in lost))
        self.shapes = [
            (size, self._padded_spec(dict(zip(self.fields, widths, strict=True))))
            for size, widths in zip(buckets.order.sizes.tolist(), buckets.widths.tolist(), strict=True)
        ]

    def _row_spec(self) -> dict[str, Spec]:
        full = np.flatnonzero((self.lengths > 0).all(axis=0))  # An empty list does not show its dtype.
        tried = full if len(full) else np.arange(self.parent.end)

        def row(number: int) -> Any:
            return Gather(self.rows_at(tried[number : number + 1], np.zeros(1, np.int64)), 1).items(np.arange(1))[0]

        spec = spec_of(from_first(len(tried), row))
        for name in self.fields:
            if name not in spec:
                raise ValueError(f"there are lengths for {name!r}, but the rows have the fields {list(spec)}")
            if not spec[name].shape or spec[name].dtype.hasobject:
                raise TypeError(
                    f"field {name!r} is not an array of numbers, so it cannot be padded; decode it with map"
                )
        for name in ("index", "mask", *(f"{name}_lengths" for name in self.fields)):
            if name in spec:
                raise ValueError(f"the rows have a field {name!r}, the name that bucketed gives its own; rename it")
        return spec

    def _padded_spec(self, widths: dict[str, int]) -> dict[str, Spec]:
        padded = {
            name: Spec((width, *self.spec[name].shape[1:]), self.spec[name].dtype) for name, width in widths.items()
        }
        return {**self.spec, **padded, **{f"{name}_lengths": _COUNT for name in widths}, "index": _COUNT}

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [batch_spec(size, spec) for size, spec in self.shapes]

    @property
    def filler(self) -> Mapping[str, Any]:
        return {**self.parent.filler, **self.paddings, "index": -1}

    def _records(self, ranks: Array, bucket: Array) -> tuple[Array, Array, Array]:
        positions = self._ranked[ranks].astype(np.int64)
        return self.lengths[0][positions], positions, bucket

    def plan(self, places: Places) -> Pieces:
        frames, step, chosen, (_, positions, bucket) = self.buckets.rows(
            places, self.shapes, self.filler, self._records
        )
        # Draws have no epochs, but a record that comes again should not be augmented as before.
        epochs = places.epoch if self.size is not None else places.position // self.buckets.order.steps
        tables = []
        for number, members in groups(bucket):
            rows = _PaddedRows(self, number, pinned(positions[members], epochs[step[members]]))
            track, records = Track(rows, inner=rows.gather.pieces), np.arange(len(members))
            tables.append(Pieces.of(track, place=step[members], row=chosen[members], record=records))
        return replace(Pieces.join(tables), frames=frames)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        below = self.rows_with(query, source)
        below = below.where(np.argsort(below.position))
        if self.size is not None:
            ranks = np.flatnonzero(np.isin(self._ranked, below.position))
            turns, steps = self.buckets.steps_with(ranks, epochs, start, stop)
        elif query.may_scan:
            query.scanned, steps = True, range(start, stop)
            turns = np.broadcast_to(0, len(steps))  # What is endless has one epoch.
        else:
            raise NoInverse
        found = []
        for first in range(0, len(steps), _AT_ONCE):
            turn, some = turns[first : first + _AT_ONCE], np.array(steps[first : first + _AT_ONCE])
            places = Places(some, epochs[turn], epochs[turn])
            _, step, row, (_, positions, _) = self.buckets.rows(places, self.shapes, {}, self._records)
            at, hit = matches(below.position, positions)
            found.append(Hits(turn[step[at]], some[step[at]], below.document[hit], row[at]))
        return Hits.join(found)

    @cached_property
    def _digests(self) -> dict[str, str]:
        return dict(zip(self.fields, map(digest, self.lengths), strict=True))

    def history(self, count: int) -> dict[str, Any]:
        history = {
            "batches": "bucketed rows",
            "lengths": [list(entry) for entry in self._digests.items()],
            **self.buckets.history(),
            "pad_id": {name: str(value) for name, value in self.paddings.items()} or None,
            "of": self.history_below(count),
        }
        return without_none(history)

    @cached_property
    def _histogram(self) -> tuple[Array, Array]:
        return np.unique(self.lengths[0], return_counts=True)

    def census(self) -> Census:
        buckets = self.buckets
        lost, slots, widths = self.lost_below() | buckets.lost, int(buckets.slots[0]), buckets.widths[:, 0].tolist()
        return Census("bucketed", buckets.order.steps, self._held, slots, lost, self._histogram, widths)

    def __repr__(self) -> str:
        return f"bucketed({self.parent!r}, lengths={self.fields}, {self.buckets!r})"


def bucketed(row: Any) -> Any:
    """Rows are read through a `map` of this, so that they have its threads, masks and checks. Messages name it."""
    return row


class _PaddedRows(Results):
    """A source whose record i is the row at places[i], padded to one bucket's shape."""

    def __init__(self, layout: BucketedRows, bucket: int, places: Places) -> None:
        super().__init__(layout.reading, places)
        self._layout, self._spec, self._positions = layout, layout.shapes[bucket][1], places.position

    @property
    def spec(self) -> dict[str, Spec]:
        return self._spec

    def _apply(self, place: int, row: Call) -> Any:
        layout, position, name = self._layout, self._positions[place], partial(self.gather.describe, place)
        leaves = leaves_like(super()._apply(place, row), layout.spec)
        if leaves.keys() != layout.spec.keys():
            raise ValueError(f"{name()} has the fields {list(leaves)}, but the first record has {list(layout.spec)}")
        for field, stated in zip(layout.fields, layout.lengths[:, position].tolist(), strict=True):
            array = _checked(leaves[field], field, stated, self._spec[field], name)
            leaves[field] = padded = new_array(*self._spec[field])
            if length := min(len(array), len(padded)):
                padded[:length] = array[:length]
            padded[length:], leaves[f"{field}_lengths"] = layout.paddings.get(field, 0), np.int32(length)
        return {**leaves, "index": np.int32(position)}


def _checked(value: Any, field: str, stated: int, spec: Spec, record: Callable[[], str]) -> Array:
    array = as_array(value, field, record)
    if array.shape != (0,) and (not array.ndim or (array.shape[1:], array.dtype) != (spec.shape[1:], spec.dtype)):
        raise ValueError(
            f"field {field!r} of {record()} is {array.dtype}{list(array.shape)}, but the first record's is "
            f"{spec.dtype}[{', '.join(map(str, ('n', *spec.shape[1:])))}]; only the first axis may be ragged"
        )
    if len(array) > stated:
        raise ValueError(
            f"field {field!r} of {record()} has the length {len(array)}, but its stated length is {stated}; "
            "give lengths in the order of the rows, and as they are after any map"
        )
    return array
