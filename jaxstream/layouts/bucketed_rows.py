"""Buckets of any rows with ragged fields. They are planned from stated lengths, without reading the rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.gather.pieces import BatchForm, Pieces, SourceUse
from jaxstream.gather.results import Results
from jaxstream.layouts.listedlengths import spec_of_full_row, stated_lengths
from jaxstream.order.arrays import digest, groups, matches
from jaxstream.order.hashing import keyed
from jaxstream.pipeline.batch import batch_spec
from jaxstream.pipeline.buckets import BucketOptions, Buckets, Lengths, whole_batches
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import Census, Derived, finite, pinned, without_none
from jaxstream.pipeline.map import Mapped, unchanged
from jaxstream.pipeline.node import Node, ParentSpan, Places, Specs
from jaxstream.pipeline.traits import Traits
from jaxstream.sources.fields import Spec, checked_leaves
from jaxstream.sources.ragged import LENGTH, ragged_value
from jaxstream.storage.buffers import new_array

MAX_FIELDS = 32
_CANDIDATES = 8192  # Widths that are tried as boundaries. Audio has far more distinct lengths than text.
_AT_ONCE = 256  # Steps that `find` looks through at a time.


def _stated(rows: Node, lengths: Any) -> Array:
    if not isinstance(lengths, Mapping) or not lengths:
        raise TypeError('buckets of rows need each ragged field\'s lengths, as in lengths={"audio": frames}')
    checks.integer("the number of ragged fields", len(lengths), 1, MAX_FIELDS)
    return np.stack([stated_lengths(rows, name, given) for name, given in lengths.items()])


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


def bucketed_rows(rows: Node, lengths: Any, options: BucketOptions, pad_id: Any) -> "BucketedRows":
    count = checks.integer("the number of rows", finite(rows, "bucketed").end, 0, checks.MAX_ID)
    lengths = {lengths: lengths} if isinstance(lengths, str) else lengths
    stated = _stated(rows, lengths)
    fields = list(lengths)
    for timing in rows.traits.scattered().timings:
        timing.check_unmoved()
    reading = unchanged(rows, "bucketed")
    spec = _row_spec(reading, fields, stated) if count else {name: Spec((0,), np.dtype(float)) for name in fields}
    paddings = _paddings(pad_id, {name: spec[name] for name in fields})
    weights = np.array([math.prod(spec[name].shape[1:]) for name in fields])
    measured = Lengths(fields, stated, np.ones(count, np.int64), weights)
    buckets = Buckets(options, measured, budgeted=1, candidates=_CANDIDATES)
    if buckets.lost:
        lost = zip(fields, (stated - buckets.cut(stated)).sum(axis=1), strict=True)
        buckets.warn_of_loss(" and ".join(f"{entries} entries of {name!r}" for name, entries in lost))
    ranked = np.argsort(buckets.bucket << 31 | stated[0], kind="stable").astype(np.int32)
    return BucketedRows((rows,), reading, fields, stated, spec, paddings, buckets, ranked)


def _row_spec(reading: Mapped, fields: list[str], lengths: Array) -> dict[str, Spec]:
    spec = spec_of_full_row(reading, lengths)
    for name in fields:
        if name not in spec:
            raise ValueError(f"there are lengths for {name!r}, but the rows have the fields {list(spec)}")
        if not spec[name].shape and spec[name].dtype.kind in "iu":
            raise TypeError(
                f"field {name!r} holds one number a row, so it cannot be padded; if it counts the entries of another "
                f"field, give lengths={{field: {name!r}}}"
            )
        if not spec[name].shape or spec[name].dtype.hasobject:
            raise TypeError(f"field {name!r} is not an array of numbers, so it cannot be padded; decode it with map")
    for name in ("index", "mask", *(f"{name}_lengths" for name in fields)):
        if name in spec:
            raise ValueError(f"the rows have a field {name!r}, the name that bucketed gives its own; rename it")
    return spec


@dataclass(frozen=True, eq=False, repr=False)
class BucketedRows(Derived):
    """Its positions are steps, not rows."""

    reading: Mapped
    fields: list[str]
    """The names of the ragged fields."""
    lengths: Array
    """Their stated lengths, as [fields, rows]."""
    spec: dict[str, Spec]
    """The shape of one of the rows below."""
    paddings: dict[str, Any]
    buckets: Buckets
    ranked: Array
    """The rows below, by bucket and then by length."""

    @cached_property
    def _filler(self) -> dict[str, Any]:
        return {**self.parent.traits.filler, **self.paddings, "index": -1}

    @cached_property
    def padded_specs(self) -> list[dict[str, Spec]]:
        """The shape of a row in each bucket."""
        specs = []
        for widths in self.buckets.widths.tolist():
            spec = dict(self.spec)
            for name, width in zip(self.fields, widths, strict=True):
                spec[name] = Spec((width, *self.spec[name].shape[1:]), self.spec[name].dtype)
            specs.append({**spec, **{f"{name}_lengths": LENGTH for name in self.fields}, "index": LENGTH})
        return specs

    @cached_property
    def _forms(self) -> list[BatchForm]:
        return whole_batches(self.buckets, self.padded_specs, self._filler)

    @cached_property
    def _digests(self) -> list[list[str]]:
        return [[name, digest(lengths)] for name, lengths in zip(self.fields, self.lengths, strict=True)]

    @cached_property
    def _census(self) -> Census:
        buckets = self.buckets
        held = int(buckets.cut(self.lengths)[0].sum())
        histogram = np.unique(self.lengths[0], return_counts=True)
        widths = buckets.widths[:, 0].tolist()
        return Census("bucketed", buckets.order.steps, held, int(buckets.slots[0]), histogram, widths)

    def _records(self, ranks: Array, bucket: Array) -> tuple[Array, Array, Array]:
        positions = self.ranked[ranks].astype(np.int64)
        return self.lengths[0][positions], positions, bucket

    @cached_property
    def size(self) -> int | None:
        return self.buckets.size

    def specs(self, within: range | None = None) -> Specs:
        return [batch_spec(form.size, form.spec) for form in self._forms]

    def _results(self, spec: dict[str, Spec], places: Places) -> Results:
        pad = partial(self._padded, spec, places.position)
        return Results(self.parent.plan(places), len(places), pad, lambda: spec, self.reading.watch)

    def _padded(self, spec: dict[str, Spec], positions: Array, place: int, row: Any, name: Callable[[], str]) -> Any:
        """Returns the row at positions[place], padded to one bucket's `spec`."""
        position = positions[place]
        leaves = checked_leaves(row, self.spec, name)
        for field, stated in zip(self.fields, self.lengths[:, position].tolist(), strict=True):
            array = ragged_value(leaves[field], field, spec[field], name)
            width = spec[field].shape[0]
            if stated <= width < len(array):  # One that was stated to be longer is being cut as `overlong` says.
                raise ValueError(
                    f"field {field!r} of {name()} has the length {len(array)}, but its stated length is {stated}, "
                    f"and its bucket holds {width}; give lengths in the order of the rows, and add a margin to them "
                    "if a map can make a row longer"
                )
            leaves[field] = padded = new_array(*spec[field])
            length = min(len(array), len(padded))
            if length:
                padded[:length] = array[:length]
            padded[length:] = self.paddings.get(field, 0)
            leaves[f"{field}_lengths"] = np.int32(length)
        return {**leaves, "index": np.int32(position)}

    def plan(self, places: Places) -> Pieces:
        rows, (_, positions, bucket) = self.buckets.rows(places, self._forms, self._records)
        below = pinned(positions, places.epoch[rows.step])
        if self.size is None:  # Draws have no epochs of their own, and a record that comes again is augmented anew.
            steps = places.position[rows.step]
            below = pinned(positions, steps // self.buckets.order.steps)
            below = replace(below, draw=keyed(0, "draws", steps, rows.row))
        tables = []
        for number, members in groups(bucket):
            results = self._results(self.padded_specs[number], below[members])
            columns = {"row": rows.chosen[members], "record": np.arange(len(members)), "status": results.status}
            tables.append(Pieces.of(SourceUse(results, inner=results.rows), place=rows.step[members], **columns))
        return replace(Pieces.join(tables), forms=rows.forms)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        hits = self.rows_with(query, source)
        hits = hits.where(np.argsort(hits.position))
        if self.size is not None:
            ranks = np.flatnonzero(np.isin(self.ranked, hits.position))
            epoch_indices, steps = self.buckets.steps_with(ranks, epochs, start, stop)
        else:
            query.will_scan()
            steps = range(start, stop)
            epoch_indices = np.broadcast_to(0, len(steps))  # What is endless has one epoch.
        found = []
        for first in range(0, len(steps), _AT_ONCE):
            index = epoch_indices[first : first + _AT_ONCE]
            some = np.array(steps[first : first + _AT_ONCE])
            places = Places(some, epochs[index], epochs[index])
            rows, (_, positions, _) = self.buckets.rows(places, self._forms, self._records)
            at, hit = matches(hits.position, positions)
            found.append(Hits(index[rows.step[at]], some[rows.step[at]], hits.document[hit], rows.chosen[at]))
        return Hits.join(found)

    def history(self, count: int) -> dict[str, Any]:
        history = {
            "batches": "bucketed rows",
            "lengths": self._digests,
            **self.buckets.history(),
            "pad_id": {name: str(value) for name, value in self.paddings.items()} or None,
            "of": self.history_below(count, self.buckets.order.steps),
        }
        return without_none(history)

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        times = (stop - start) / max(self.buckets.order.steps, 1)
        return [ParentSpan(self.parent, 0, self.parent.end if times else 0, times, scattered=True)]

    @property
    def traits(self) -> Traits:
        return self.buckets.batch_traits(replace(self.traits_below({}), filler=self._filler, mismatch=""))

    def census(self) -> Census:
        return self._census

    def __repr__(self) -> str:
        return f"bucketed({self.parent!r}, lengths={self.fields}, {self.buckets!r})"
