"""Which tokens of a column of ids are trained on, by the labels and loss masks in the columns beside it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.tables.arrowtypes import arrow, is_list
from jaxstream.sources.tables.arrowvalues import edges_of, flat_numbers
from jaxstream.storage.files import DataError

UNTRAINED = -100
USUAL = "labels", "completion_mask", "assistant_masks", "attention_mask"
"""The columns that transformers and TRL keep beside `input_ids`."""

_IDS = "input_ids"


def usual_names(column: str) -> list[str]:
    """Returns what the usual columns are called beside this one, as `chosen_labels` is beside `chosen_input_ids`."""
    return [column.replace(_IDS, name) if _IDS in column else name for name in USUAL]


def candidates(column: str, has: Callable[[str], bool]) -> list[str]:
    """Returns those of the usual columns that a table has, unless they belong to other ids."""
    if _IDS not in column and has(_IDS):
        return []
    return [name for name in usual_names(column) if name != column and has(name)]


def is_list_of(kind: Any, *tests: Callable[[Any], bool]) -> bool:
    """Returns whether this is a list whose elements pass one of the tests, or have no type since there are none."""
    return is_list(kind) and any(test(kind.value_type) for test in (*tests, arrow().types.is_null))


class IdRows(NamedTuple):
    """Some rows of ids, end to end. Row i starts at `edges[i]`, and `where(i)` names it."""

    ids: Array
    edges: Array
    where: Callable[[int], str]

    def rows_with(self, flags: Array) -> Array:
        """Returns whether each row has a token whose flag is set."""
        return np.diff(np.flatnonzero(flags).searchsorted(self.edges)) > 0


class _LabelsOfIds:
    """A column of labels or flags, laid against the ids.

    Attributes:
        values: Its value for each token, where its row is as long as that of the ids.
        trained: Whether it has each token trained on.
        misfits: Whether each row fails to line up with the ids.
    """

    def __init__(self, name: str, lists: Any, rows: IdRows) -> None:
        self._name = name
        self._lists = lists
        self._rows = rows
        self._lengths = np.diff(edges_of(lists))
        even = (self._lengths == np.diff(rows.edges)) & flat_numbers(lists.is_valid())
        flat = lists.flatten().cast(arrow().int64(), safe=False)
        own = slice(None) if even.all() else even.repeat(self._lengths)
        compared = slice(None) if even.all() else even.repeat(np.diff(rows.edges))
        self.values = np.full(len(rows.ids), UNTRAINED)
        self.values[compared] = flat_numbers(flat)[own]
        self._nulls = np.zeros(len(rows.ids), bool)
        self._nulls[compared] = flat_numbers(flat.is_null())[own]
        if "mask" in name.lower() and self.values[compared].min(initial=0) >= 0:
            self.trained = self.values != 0
            self._wrong = self._nulls
        else:
            self.trained = self.values != UNTRAINED
            self._wrong = self._nulls | (self.trained & (self.values != rows.ids))
        self._even = even
        self.misfits = ~even | rows.rows_with(self._wrong)

    def is_meant(self) -> bool:
        """Returns whether the column is plainly meant to hide tokens of these ids, though some rows do not line up."""
        hiding = self._rows.rows_with(~self.trained) & ~self.misfits
        if hiding.sum() >= self.misfits.sum():
            return True
        inner = np.ones(len(self.values), bool)  # The tokens that have another after them in their row.
        inner[self._rows.edges[1:][np.diff(self._rows.edges) > 0] - 1] = False
        shifted = (self.values == np.roll(self._rows.ids, -1))[inner & self.trained]
        return bool(self._even.all() and len(shifted) and shifted.all() and not self.trained[inner].all())

    def error(self, remedy: str) -> DataError:
        """Returns the error for the first row that does not line up."""
        row = int(self.misfits.argmax())
        start, stop = self._rows.edges[row : row + 2].tolist()
        if not self._lists[row].is_valid:
            cause = f"has a null for {self._name!r}; filter such rows out"
        elif not self._even[row]:
            cause = (
                f"has {stop - start} ids and {self._lengths[row]} labels in {self._name!r}, and needs a label for "
                "each id. If the labels are a translation, open them as a corpus of their own"
            )
        elif self._nulls[start:stop].any():
            cause = f"has a null among its {self._name!r}; filter such rows out"
        else:
            at = start + int(self._wrong[start:stop].argmax())
            cause = (
                f"has the label {self.values[at]} for the id {self._rows.ids[at]}. A label must be its token's id, or "
                f"{UNTRAINED}: give labels that are not shifted, since jaxstream makes the targets"
            )
        return DataError(f"{self._rows.where(row)} {cause}{remedy}")


class LabelColumns:
    """Follows some columns through one table. One that the user `named` must line up with the ids.

    Any other is `ignored` once it does not line up, as the labels of a translation or of a classifier do not.
    It is `used` once it has hidden a token, and from then on it must line up too.
    """

    def __init__(self, names: Sequence[str], named: bool) -> None:
        self.names = names
        self._named = named
        self.used: set[str] = set()
        self.ignored: set[str] = set()

    def trained(self, columns: dict[Any, Any], rows: IdRows) -> Array | None:
        """Returns whether each token of these rows is trained on, or None if all are."""
        types = arrow().types
        trained = None
        for name in self.names:
            lists = columns.get(name)
            if name in self.ignored or lists is None:
                continue
            if not is_list_of(lists.type, types.is_integer, types.is_boolean):
                if self._named:
                    raise DataError(f"{rows.where(0)} has {lists.type} in {name!r}, not a list of integers")
                self.ignored.add(name)
                continue
            compared = _LabelsOfIds(name, lists, rows)
            if compared.misfits.any():
                if self._named or name in self.used or compared.is_meant():
                    raise compared.error("" if self._named else f". To ignore {name!r}, give labels=False")
                self.ignored.add(name)
            elif not compared.trained.all():
                self.used.add(name)
                trained = compared.trained if trained is None else trained & compared.trained
        return trained
