"""The records of a tar archive from its start, with no index. The archive may be compressed."""

from collections.abc import Iterator
from typing import Any

from jaxstream import rules
from jaxstream.checks import LIMIT
from jaxstream.sources.tables.block import Fields, RecordBlock, batched, numbered
from jaxstream.sources.tables.table import FileTable
from jaxstream.sources.tarmembers import KEY, Member, TarFault, is_hidden, members_of_archive
from jaxstream.sources.text.lines import MAX_DOCUMENT, opened
from jaxstream.storage.files import DataError
from jaxstream.storage.kinds import clutter_among

_REMEMBERED = 1 << 16  # The most keys of one file that are kept, to see whether their members lie apart.


class TarInOrder(FileTable):
    def read(self, fields: Fields) -> Iterator[RecordBlock]:
        first = 0
        try:
            for records, size in batched(self._records()):
                yield RecordBlock.of(records, fields, numbered(self.name, "record", first), size)
                first += len(records)
        except TarFault as fault:
            raise DataError(
                f"{self.name} is truncated or damaged, or is no tar archive: at byte {fault.byte}, {fault}"
            ) from None

    def _records(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Yields each record with its size."""
        record: dict[str, Any] = {}
        size = 0
        seen: dict[str, frozenset[str]] = {}
        for member, data in self._members():
            if record and member.key != record[KEY]:
                self._check_whole(record, seen)
                yield record, size
                record = {}
                size = 0
            if member.field in record:
                raise TarFault(member.start, f"the key {member.key!r} has the member {member.field!r} twice")
            record |= {KEY: member.key, member.field: data}
            size += member.stop - member.start
        if record:
            self._check_whole(record, seen)
            yield record, size

    def _members(self) -> Iterator[tuple[Member, bytes]]:
        """Yields the members that belong to records, with their bytes."""
        with opened(self.file) as stream:

            def read(start: int, count: int) -> bytes:
                stream.seek(start)
                return stream.read(count)

            for member in members_of_archive(read, LIMIT, whole=True):
                if not member.field:
                    self._check_bare(member.key)
                    continue
                data = read(member.data, member.size) if member.size <= MAX_DOCUMENT else b""
                if len(data) < member.size:
                    raise TarFault(member.start, f"the member {member.key!r} lacks some of its {member.size} bytes")
                yield member, data

    def _check_bare(self, path: str) -> None:
        if not is_hidden(path) and path not in clutter_among([path, "a.data"]):
            rules.refuse(
                "skipped-files",
                f"{path!r} in {self.name} has no extension or is no plain file, so it is in no record; pack it again "
                "under a name such as KEY.FIELD",
            )

    def _check_whole(self, record: dict[str, Any], seen: dict[str, frozenset[str]]) -> None:
        """Refuses a record that has the key of an earlier one and none of its members."""
        key = record[KEY]
        members = frozenset(record) - {KEY}
        if key in seen and members.isdisjoint(seen[key]):
            rules.refuse(
                "half-records",
                f"the members of the key {key!r} in {self.name} lie apart, so each part would be a record. Pack each "
                "key's members together, as `tar --sort=name` does",
            )
        if len(seen) < _REMEMBERED:
            seen[key] = members
