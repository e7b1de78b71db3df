"""Records that have been read, in the form that suits their source: as columns, or one by one.

Whoever asked for them takes either form as stacked arrays, for a batch, or as single records, for a function.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec, as_field, members_of, stack, unstack

Call = Callable[[], Any]
"""Makes one record, from data that has been read already. Any thread may run it."""

Namer = Callable[[int], str]
"""Says which record is in a row, for an error message."""


class Stacked(NamedTuple):
    """An array for each field, with a row for each record.

    If reading has shown that some records are not data, `status` has each one's, as a table of pieces does.
    """

    arrays: dict[str, Array]
    status: Array | None = None


class Loaded(ABC):
    """Some records of a source, in the order in which they were asked for. They are the caller's to change."""

    columnar = False
    """Whether they were read as whole columns, so that many records cost little more than their bytes."""

    @abstractmethod
    def items(self) -> list[Any]:
        """Returns each record as a user's function gets it."""

    def calls(self) -> list[Call]:
        """Returns a call for each record, which gives it. Users' functions run only in these calls."""
        return [partial(_itself, item) for item in self.items()]

    def stacked(self, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        """Returns an array for each of those `fields`, with a row for each record. A record has all of `spec`."""
        return Stacked(stack(self.items(), spec, fields, name))


def _itself(item: Any) -> Any:
    return item


@dataclass
class Items(Loaded):
    """Records of any structure, one by one."""

    records: list[Any]

    def items(self) -> list[Any]:
        return self.records


@dataclass
class Columns(Loaded):
    """New arrays with a row for each record. If `lone`, a record is not a dict but its one field's value."""

    arrays: dict[str, Array]
    lone: bool = False
    status: Array | None = None

    columnar = True

    def items(self) -> list[Any]:
        records = unstack(self.arrays)
        return [record["data"] for record in records] if self.lone else records

    def stacked(self, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        return Stacked({field: array for field, array in self.flat().items() if field in fields}, self.status)

    def flat(self) -> dict[str, Array]:
        """Returns the arrays, with one for each member in place of any of a compound type."""
        arrays = {}
        for name, array in self.arrays.items():
            if array.dtype.names is None:
                arrays[name] = array
            else:
                members = members_of(array, "" if self.lone else f"{name}/")
                arrays.update({field: as_field(member.copy()) for field, member in members.items()})
        return arrays
