"""Goes through a stream's units, and gives its documents or records one by one. It can begin at any of them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.hashing import keyed
from jaxstream.preparing.specials import Spelled
from jaxstream.sources.tables.block import Fields, RecordBlock
from jaxstream.storage import job
from jaxstream.storage.files import DataError
from jaxstream.streams.making import Maker
from jaxstream.streams.units import Units

RECORDS_IN_A_UNIT = 10**10
"""A record's number is its unit's times this, plus its offset in the unit."""

MOST_BARREN = 1 << 30
"""A stream gives up when it has read this many bytes without a document."""

_FIRST_SLICE = 1 << 13  # In bytes. Slices then double, so that little is tokenized beyond what is needed.
_ENOUGH_TO_JUDGE = 16  # So many documents show whether special tokens are rare.
_TURNS = 32  # A stream that has read so many times as many units as there are has surely met each of them.


class Document(NamedTuple):
    """What the record at this `offset` in the unit at this `place` gave. `number` is the same in every epoch."""

    place: int
    offset: int
    number: int
    value: Any
    weight: int


class Walk:
    """Reads the units at `place`, `place + stride` and so on, from the record at `offset` in the first.

    `next` is the document that `take` would give first. At most about `slice_bytes` are tokenized at a time.
    """

    def __init__(
        self, units: Units, maker: Maker, seed: int, place: int, offset: int, *, stride: int, slice_bytes: int
    ) -> None:
        self._tally = _Watched()
        slices = _slices(units, maker, place, offset, stride, slice_bytes)
        patience = units.count * (2 if stride == 1 else _TURNS) * stride
        self._units = units.count
        self._documents = _documents(slices, maker, seed, units, patience, self._tally)
        self.next = next(self._documents)

    def take(self, weight: int, places: int | None = None) -> list[Document]:
        """Returns the next documents of one epoch, as many as fit in that weight, and at least one.

        If `places` is given, they are less than so many places apart.
        """
        first = self.next.place
        end = (first // self._units + 1) * self._units
        if places is not None:
            end = min(end, first + places)
        taken = [self.next]
        weight -= self.next.weight
        for document in self._documents:
            weight -= document.weight
            if weight < 0 or document.place >= end:
                self.next = document
                break
            taken.append(document)
        return taken

    def check_special_tokens(self) -> None:
        """Raises if there have been enough documents, and most of them spell special tokens, as `prepare` does."""
        if self._tally.documents >= _ENOUGH_TO_JUDGE:
            self._tally.spelled.check_rare(self._tally.documents)


class _Watched:
    def __init__(self) -> None:
        self.documents = 0
        self.spelled = Spelled()


class _Slice(NamedTuple):
    """Some records of the unit at a place, from `offset` on. Each unit begins with one that has None."""

    place: int
    unit: int
    offset: int
    records: RecordBlock | None


def _slices(units: Units, maker: Maker, place: int, skipped: int, stride: int, most: int) -> Iterator[_Slice]:
    size = _FIRST_SLICE
    while True:
        unit = units.at(place)
        yield _Slice(place, unit, 0, None)
        first = 0
        for block in units.table(unit).blocks(maker.fields):
            job.current.get().check()
            count = len(block)
            start = max(skipped - first, 0)
            while start < count:
                stop = min(start + max(size * count // max(block.size, 1), 1), count)
                some = block if stop - start == count else block.take(range(start, stop))
                yield _Slice(place, unit, first + start, replace(some, size=block.size * (stop - start) // count))
                size = min(2 * size, max(most, _FIRST_SLICE))
                start = stop
            first += count
        place += stride
        skipped = 0


def _documents(
    slices: Iterator[_Slice], maker: Maker, seed: int, units: Units, patience: int, tally: _Watched
) -> Iterator[Document]:
    """It gives up after `patience` places without a document, or after `MOST_BARREN` bytes."""
    fruitful = None
    barren = 0
    for place, unit, offset, records in slices:
        job.current.get().check()
        fruitful = place if fruitful is None else fruitful
        if place - fruitful > patience or barren > MOST_BARREN:
            raise _barren(maker, barren, units.url(unit))
        if records is None:
            continue
        first = unit * RECORDS_IN_A_UNIT + offset

        def keys(numbers: list[int], first: int = first, epoch: int = place // units.count) -> Array:
            return keyed(seed, "stream random map", epoch, first + np.array(numbers, np.int64))

        made = maker.make(records, keys)
        tally.documents += len(made.numbers)
        tally.spelled += made.spelled
        barren += records.size
        if made.numbers:
            fruitful = place
            barren = 0
        for number, value, weight in zip(made.numbers, made.values, made.weights, strict=True):
            yield Document(place, offset + number, first + number, value, weight)


def _barren(maker: Maker, read: int, url: str) -> DataError:
    cause = "where passes none of the records" if maker.where else "there is no record to use"
    extent = f"{MOST_BARREN >> 20:,} MiB that a stream has read in a row" if read > MOST_BARREN else "files"
    return DataError(
        f"{cause} in the {extent} (the last file read is {url}); list only files with records that you want, or use "
        "js.prepare"
    )


def where_is(units: Units, fields: Fields, number: int) -> str:
    """Returns the file and the line or row of a record, for which it reads the record's unit again."""
    unit, offset = divmod(number, RECORDS_IN_A_UNIT)
    for block in units.table(unit).blocks(fields):
        if offset < len(block):
            return block.where(offset).removesuffix(",")
        offset -= len(block)
    raise DataError(f"{units.url(unit)} has changed since it was read")
