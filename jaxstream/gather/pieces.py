"""The table that a definition makes of some steps: what goes where. It holds integers, and no data."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Protocol, cast

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.stretches import HeldTokens
from jaxstream.corpus.tokens import Tokens
from jaxstream.order.arrays import offsets_of
from jaxstream.sources.fields import Spec
from jaxstream.sources.source import Source

ROLES = {
    **dict.fromkeys(("inputs", "targets"), np.dtype(np.int32)),
    "weights": np.dtype(np.float32),
    **dict.fromkeys(("segment_ids", "positions"), np.dtype(np.int32)),
}
"""What the gather can make of tokens, each [rows, width]. It can also give each row's `record` and `length`."""

TAPE = -1
"""The `record` of a piece that is a stretch of the corpus's tokens, whose documents have not been looked up."""

DATA = 0
"""The status of an entry that puts a record, or some of one, into its row."""
FILLER = 1
"""The status of an entry that says that its row is not real: it got no document, or is masked whole."""
MASKED = 2
"""The status of an entry that takes its slots out of the loss."""


class Extra(Protocol):
    """Fields that are computed from a row's tokens."""

    def spec(self, width: int) -> dict[str, Spec]: ...

    def __call__(self, pieces: "Pieces", arrays: dict[str, Array]) -> dict[str, Array]:
        """`arrays` has every role, and `pieces.row` indexes them."""


@dataclass(frozen=True)
class TokenFields:
    """How pieces of tokens become fields. A piece is a sequence: `bos_id` if set, its tokens, and `eos_id` if set.

    Its first `slots` values are inputs, and all but its first are targets. `names` pairs each role that is wanted
    with its field's name. If `width` is None, each step's `BatchForm` gives it.
    """

    width: int | None
    pad_id: int
    names: tuple[tuple[str, str], ...] = tuple(zip(ROLES, ROLES, strict=True))
    bos_id: int | None = None
    eos_id: int | None = None
    extras: tuple[Extra, ...] = ()

    def spec(self, width: int) -> dict[str, Spec]:
        scalar = Spec((), np.dtype(np.int32))
        spec = {name: Spec((width,), ROLES[role]) if role in ROLES else scalar for role, name in self.names}
        return spec | {name: each for extra in self.extras for name, each in extra.spec(width).items()}

    @property
    def shift(self) -> int:
        """How many of a piece's first tokens are not targets. After a `bos_id`, every token is one."""
        return int(self.bos_id is None)

    @property
    def filler(self) -> dict[str, int]:
        values = {"inputs": self.pad_id, "targets": self.pad_id, "record": -1}
        return {name: values[role] for role, name in self.names if role in values}


@dataclass(frozen=True, eq=False)
class SourceUse:
    """One use of a source, which says what becomes of its pieces. With no `token_fields`, each is a whole record.

    `name` and `source_id` are the source's in a mixture. If `continuous`, documents start inside pieces too, and
    each starts a segment. If there are `held_tokens`, they are read in place of the source's files.
    """

    source: Source
    token_fields: TokenFields | None = None
    continuous: bool = False
    inner: "Pieces | Callable[[Array], Iterable[Pieces]] | None" = None
    """If the records are a function's results, the table from whose place i record i was made.

    Where that table would be large, this is a function that yields the parts of it for some records.
    """
    shares_rows: bool = False
    """Whether a row holds other documents too, so that each is masked by its own slots."""
    shows_masks: Callable[[], bool] = lambda: True
    """Returns whether the rows show which of their slots are masked. A function's results may not."""
    held_tokens: HeldTokens | None = None
    name: str = ""
    source_id: int = -1

    @property
    def corpus(self) -> Tokens | None:
        """The source, if its pieces are tokens."""
        return None if self.token_fields is None else cast(Tokens, self.source)


@dataclass(frozen=True, eq=False)
class BatchForm:
    """What a step gives: `count` chosen rows of a batch of `size`, with the fields in `spec`.

    A row with no piece is filler. It holds `filler` in the fields named there, and zero in the rest.
    """

    size: int
    count: int
    spec: dict[str, Spec]
    filler: Mapping[str, Any]
    mask_field: str = "mask"
    """The field that marks the real rows."""

    @property
    def nbytes(self) -> int:
        """The size of the chosen rows' arrays."""
        return self.count * sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.spec.values())


@dataclass(frozen=True, eq=False)
class Pieces:
    """One entry for each stretch of a record that goes into a row. A row's pieces are listed left to right."""

    uses: tuple[SourceUse, ...]
    forms: list[BatchForm]
    """One for each place, if the places are steps."""
    place: Array
    """Which of the steps that were asked for, or below `batch`, which of the rows."""
    row: Array
    """Which of the step's chosen rows; below `batch`, 0."""
    use: Array
    """Which of the `uses` the piece belongs to."""
    epoch: Array
    record: Array
    """The record or document, or `TAPE`."""
    start: Array
    count: Array
    """The tokens are [start, start + count) of the source."""
    column: Array
    slots: Array
    """The piece takes the columns [column, column + slots)."""
    unscored: Array
    """How many of its first targets weigh 0."""
    status: Array
    """`DATA`, `FILLER` or `MASKED`. The `record` of an entry that masks is the document on whose account it does."""

    @staticmethod
    def of(use: SourceUse, *, place: Array, **columns: Array) -> "Pieces":
        """Returns pieces of one use. The columns that are not given are 0, and `record` is `TAPE`."""
        zeros = np.zeros(len(place), np.int64)
        return Pieces(
            (use,), [], **{**dict.fromkeys(_COLUMNS, zeros), "record": zeros + TAPE, **columns, "place": place}
        )

    @staticmethod
    def join(tables: Sequence["Pieces"]) -> "Pieces":
        """Returns the pieces of all these tables, whose places mean the same, with no forms."""
        firsts = offsets_of([len(table.uses) for table in tables])
        parts = {name: [getattr(table, name) for table in tables] for name in _COLUMNS}
        parts["use"] = [table.use + first for table, first in zip(tables, firsts, strict=False)]
        columns = {name: np.concatenate([np.empty(0, np.int64), *parts[name]]) for name in _COLUMNS}
        return Pieces(tuple(use for table in tables for use in table.uses), [], **columns)

    @staticmethod
    def interleave(parts: Sequence[tuple[Array, "Pieces"]]) -> "Pieces":
        """Returns one table from (places, table) pairs, in each of which the table's place i is places[i]."""
        if len(parts) == 1:
            return parts[0][1]
        forms = {p: form for places, table in parts for p, form in zip(places, table.forms, strict=False)}
        joined = Pieces.join([replace(table, place=places[table.place]) for places, table in parts])
        return replace(joined, forms=[forms[place] for place in range(len(forms))])

    def __len__(self) -> int:
        return len(self.place)

    def __getitem__(self, members: Array | slice) -> "Pieces":
        return Pieces(self.uses, self.forms, *(getattr(self, name)[members] for name in _COLUMNS))

    def with_entries(self, more: Sequence["Pieces"]) -> "Pieces":
        """Returns this table, and then entries that have its uses and places."""
        columns = (np.concatenate([getattr(table, name) for table in (self, *more)]) for name in _COLUMNS)
        return Pieces(self.uses, self.forms, *columns)

    def with_forms(self, change: Callable[[BatchForm], BatchForm]) -> "Pieces":
        """Returns this table with each of its forms changed."""
        changed = {form: change(form) for form in set(self.forms)}
        return replace(self, forms=[changed[form] for form in self.forms]) if changed else self


_COLUMNS = [column.name for column in fields(Pieces) if column.name not in ("uses", "forms")]


def under(name: str, inner: str) -> str:
    """Returns the name of a source inside a nested mixture."""
    return f"{name}/{inner}" if name and inner else name or inner
