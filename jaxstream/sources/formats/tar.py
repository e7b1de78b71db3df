"""WebDataset's tar shards. Neighbouring members that share a key are one record."""

from array import array
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.sources.formats import Format
from jaxstream.sources.scanning import Progress
from jaxstream.sources.source import Options
from jaxstream.sources.spans import Spans, buffer_for
from jaxstream.sources.tarinorder import TarInOrder
from jaxstream.sources.tarmembers import KEY, Member, TarFault, is_hidden, members_in, members_of_archive
from jaxstream.storage.files import DataError, File
from jaxstream.storage.kinds import clutter_among

_COMPARED = 64  # Different sets of members under one key that are compared with each other.
_BARE_KEPT = 64


class _Shape(NamedTuple):
    """A set of members, with the number and the key of a record that has it."""

    fields: list[str]
    record: int
    key: str


class _TarPass:
    """What a pass has found in one file so far. It takes 24 bytes a record."""

    def __init__(self) -> None:
        self.starts = array("q")
        self.stop = 0
        self.key: str | None = None  # Of the record that is being read.
        self.shapes: list[_Shape] = []
        self.bare: dict[str, str] = {}  # Some members with no extension, by the last parts of their names.
        self._fields: dict[str, None] = {}
        self._numbers: dict[frozenset[str], int] = {}
        self._shape_of = array("q")
        self._hashes = array("q")

    def add(self, member: Member) -> bool:
        """Returns whether the member starts a record."""
        if not member.field:
            if len(self.bare) < _BARE_KEPT and not is_hidden(member.key):
                self.bare.setdefault(member.key.rpartition("/")[2], member.key)
            return False
        starts_record = member.key != self.key
        if starts_record:
            self.end_record()
            self.key = member.key
            self.starts.append(member.start)
        if member.field in self._fields:
            raise TarFault(member.start, f"the key {self.key!r} has the member {member.field!r} twice")
        self._fields[member.field] = None
        self.stop = member.stop
        return starts_record

    def end_record(self) -> None:
        if self.key is not None:
            number = self._numbers.setdefault(frozenset(self._fields), len(self.shapes))
            if number == len(self.shapes):
                self.shapes.append(_Shape(list(self._fields), len(self.starts) - 1, self.key))
            self._shape_of.append(number)
            self._hashes.append(hash(self.key))
            self._fields.clear()

    def halves(self) -> list[int]:
        """Returns two records that have one key and no member in common, or none if there are no such."""
        hashes = np.array(self._hashes)
        _, which, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        repeated = np.flatnonzero(counts[which] > 1).tolist() if len(self.shapes) > 1 else []
        shapes = (_Shape(self.shapes[self._shape_of[n]].fields, n, str(self._hashes[n])) for n in repeated)
        return [shape.record for shape in _halves_among(list(shapes))]


def _halves_among(shapes: list[_Shape]) -> list[_Shape]:
    """Returns two with one key and no member in common, if there are such. Records that reuse a key share one."""
    by_key: dict[str, dict[frozenset[str], _Shape]] = {}
    for shape in shapes:
        by_key.setdefault(shape.key, {}).setdefault(frozenset(shape.fields), shape)
    for distinct in by_key.values():
        for one, other in combinations(list(distinct)[:_COMPARED], 2):
            if one.isdisjoint(other):
                return [distinct[one], distinct[other]]
    return []


class Tar(Spans):
    """Every record has the members in `columns`, or else all that any has. `fills` stands in for one that is absent."""

    KIND = "a tar archive"
    SCAN_VERSION = 2

    def __init__(self, files: list[File], options: Options) -> None:
        super().__init__(files, options)
        shapes = [
            _Shape(fields, self.firsts.item(number) + record, key)
            for number, about in enumerate(self.about)
            for fields, record, key in about["shapes"]
        ]
        present = list(dict.fromkeys(field for shape in shapes for field in shape.fields))
        self._fields = [field for field in options.chosen([*present, KEY], "the archive") if field != KEY]
        self._check_members(shapes)
        self._refuse_half_records(shapes)
        if options.columns is None:
            self._refuse_bare_members()

    def _check_members(self, shapes: list[_Shape]) -> None:
        for fields, index, key in shapes:
            lacking = [field for field in self._fields if field not in fields and field not in self.options.fills]
            if lacking:
                raise DataError(
                    f"{self.describe(index)}, with the key {key!r}, lacks the member {lacking[0]!r}; it has {fields}. "
                    f"Name the members to read in columns=, or say what stands in, as in fill_nulls={{{lacking[0]!r}: "
                    "b''}. If its members lie apart, pack them again with `tar --sort=name`"
                )

    def _refuse_bare_members(self) -> None:
        """A member with no extension is in no record. Unless it is a README or the like, it may have been data."""
        for file, about in zip(self.files, self.about, strict=True):
            clutter = clutter_among([*about["bare"], *(f"a.{field}" for field in self._fields)])
            passed = [name for name in about["bare"] if name not in clutter]
            if passed:
                rules.refuse(
                    "skipped-files",
                    f"{passed[0]!r} in {file.url} has no extension or is no plain file, so it is in no record; "
                    "name the members to read in columns=, or pack it again under a name such as KEY.FIELD",
                )

    def _refuse_half_records(self, shapes: list[_Shape]) -> None:
        """Each file's pass has looked at all of its keys. Between files, only the first of each shape are compared."""
        halves = [
            _Shape(fields, self.firsts.item(number) + record, key)
            for number, about in enumerate(self.about)
            for fields, record, key in about["halves"]
        ]
        halves = halves or _halves_among(shapes)
        if halves:
            one, other = halves[:2]
            rules.refuse(
                "half-records",
                f"the members of the key {one.key!r} lie apart, so each part would be a record: {one.fields} in "
                f"{self.describe(one.record)}, and {other.fields} in {self.describe(other.record)}. Pack each key's "
                "members together, as `tar --sort=name` does",
            )

    def scan(self, file: File, progress: Progress) -> tuple[Array, dict[str, Any]]:
        """Notes the first record with each set of members, two that are halves of one, and members in no record."""
        found = _TarPass()
        with file.open(buffer_for(file)) as stream:

            def read(start: int, count: int) -> bytes:
                stream.seek(start)
                return stream.read(count)

            try:
                for member in members_of_archive(read, file.size, whole=True):
                    if found.add(member):
                        progress(member.start)
            except TarFault as fault:
                near = "" if found.key is None else f" (the last key read is {found.key!r})"
                raise self.broken(file, max(len(found.starts) - 1, 0), fault.byte, f"{fault}{near}") from None
        found.end_record()
        about: dict[str, Any] = {"shapes": found.shapes, "halves": [], "bare": list(found.bare.values())}
        for record in found.halves():
            stop = found.starts[record + 1] if record + 1 < len(found.starts) else found.stop
            members = members_in(memoryview(file.read(found.starts[record], stop)))
            about["halves"].append(_Shape(list(members), record, next(iter(members.values())).key))
        return np.append(found.starts, found.stop), about

    def decode(self, data: memoryview, index: int) -> dict[str, Any]:
        members = members_in(data)
        fills = self.options.fills
        if not members or any(field not in members and field not in fills for field in self._fields):
            raise ValueError("its members are not those that were indexed")
        record: dict[str, Any] = {KEY: next(iter(members.values())).key}
        for field in self._fields:
            member = members.get(field)
            record[field] = bytes(data[member.data : member.data + member.size]) if member else fills[field]
        return record


FORMATS = [Format("tar", r"\.(tar(\.(gz|bz2|xz|zstd?|lz4))?|tgz)$", open_records=Tar, in_order=TarInOrder)]
