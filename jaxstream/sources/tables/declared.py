"""The fields of tables that declare their columns' types, such as Parquet files. Each field keeps its type."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec
from jaxstream.sources.listarray import ListArray
from jaxstream.sources.ragged import Ragged
from jaxstream.sources.scanning import Progress, unwatched
from jaxstream.sources.source import Options
from jaxstream.sources.tables.arrowtable import ArrowTable
from jaxstream.sources.tables.arrowtypes import arrow, cell_of, is_json, is_list, joined, plain, type_at
from jaxstream.sources.tables.arrowvalues import edges_of, flat_numbers, numbers_of, typed_values, unwrapped, values_at
from jaxstream.sources.tables.columns import Column, Strings
from jaxstream.sources.tables.groups import GroupBlocks, Offer, common_columns, group_array, has_nulls, surveyed
from jaxstream.sources.tables.paths import Name
from jaxstream.sources.tables.table import Group, groups_of
from jaxstream.storage import job
from jaxstream.storage.files import DataError
from jaxstream.storage.pool import each
from jaxstream.storage.recording import recorded

_SHORT_STRING = 256  # Longer ones cost little more as objects than as bytes, and a batch can then share them.


@dataclass(frozen=True)
class DeclaredField:
    """A column as records give it. `fill`, unless it is None, stands for each null."""

    name: str
    kind: Any
    fill: Any = None

    def __post_init__(self) -> None:
        if self.fill is not None:
            self._typed_fill  # noqa: B018  A fill that does not fit is refused now, and not at the first null.

    @cached_property
    def spec(self) -> Spec:
        shape, dtype = cell_of(self.kind) or ((), np.dtype(object))
        order = getattr(self.kind, "permutation", None) or range(len(shape))
        return Spec(tuple(shape[axis] for axis in order), dtype)

    @property
    def nested(self) -> bool:
        """Whether its values are lists or dicts, whose shapes only a record can tell."""
        return self.spec.dtype.hasobject and (self.kind.num_fields > 0 or is_json(self.kind))

    @property
    def holds_lists(self) -> bool:
        """Whether its values are lists of any lengths, whose elements are numbers or arrays of one shape."""
        return self.nested and is_list(self.kind) and cell_of(self.kind.value_type) is not None

    @cached_property
    def _typed_fill(self) -> Any:
        """The fill in the column's own type, if that is one of NumPy's."""
        shape, dtype = self.spec
        if not dtype.hasobject:
            typed = _converted(self.fill, dtype)
            if typed is None or typed.shape not in ((), shape):
                raise ValueError(
                    f"fill_nulls has {self.fill!r} for column {self.name!r}, which holds {dtype}{list(shape) or ''}; "
                    "give a value that it can hold"
                )
            return typed
        element = cell_of(self.kind.value_type) if is_list(self.kind) else None
        typed = None if element is None else _converted(self.fill, element.dtype)
        return self.fill if typed is None else typed.view(ListArray)

    def array(self, values: Any, where: str) -> Array:
        """Returns a chunked array's values, a row for each. `where` says where they are from, for an error."""
        with self._reading(where):
            parts = [self._chunk(chunk, where) for chunk in values.chunks]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def column(self, values: Any, where: str) -> Column:
        """Returns a copy of what `array` does, but as values and offsets where the column can be held so."""
        with self._reading(where):
            compact = self.lists(values) if self.holds_lists else self._strings(values)
        if compact is not None:
            return compact
        array = self.array(values, where)
        # A view would keep alive all that was read with it, or lie in a file that may change.
        return array if array.flags.owndata else array.copy()

    def lists(self, values: Any) -> Ragged | None:
        """Returns a copy of a chunked array of lists, or None if a null is left among them or their elements."""
        element = plain(self.kind.value_type)
        parts = []
        for chunk in map(unwrapped, values.chunks):
            if not is_list(chunk.type):
                return None
            flat, nulls = numbers_of(chunk.flatten(), element)
            if nulls is not None:
                return None
            edges = edges_of(chunk)
            part = Ragged(flat, edges[:-1], np.diff(edges).astype(np.int32))
            filled = self._with_fill(part, flat_numbers(chunk.is_null())) if chunk.null_count else part
            if filled is None:
                return None
            parts.append(filled)
        return Ragged.joined(parts)

    def _with_fill(self, lists: Ragged, nulls: Array) -> Ragged | None:
        """Returns the lists with the fill in each of these rows, or None if there is no fill that is such a list."""
        fill = self._typed_fill if self.fill is not None else None
        if not isinstance(fill, np.ndarray) or not fill.ndim:
            return None
        if not len(fill):
            return lists
        if fill.shape[1:] != lists.values.shape[1:]:
            return None
        starts = np.where(nulls, len(lists.values), lists.starts)
        return Ragged(np.concatenate([lists.values, fill]), starts, np.where(nulls, len(fill), lists.lengths))

    def _strings(self, values: Any) -> Strings | None:
        """Returns a copy of a chunked array of short strings with no nulls, and None for any other."""
        pa = arrow()
        if values.type not in (pa.string(), pa.large_string()) or values.null_count:
            return None
        if not 0 < values.nbytes < min(_SHORT_STRING * len(values), 2**31):
            return None
        return Strings(values.chunk(0) if values.num_chunks == 1 else values.combine_chunks())

    @contextlib.contextmanager
    def _reading(self, where: str) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except (ValueError, OverflowError) as error:
            raise DataError(f"cannot read column {self.name!r} in {where}: {error}") from error

    def _chunk(self, values: Any, where: str) -> Array:
        dtype = self.spec.dtype
        if dtype.hasobject:
            listed = typed_values(values, self.kind)
            if self.fill is not None:
                listed = [self._typed_fill if value is None else value for value in listed]
            return np.fromiter(listed, object, len(listed))
        array, nulls = numbers_of(values, self.kind)
        if nulls is None:
            return array
        if self.fill is None and dtype.kind not in "mM":
            raise has_nulls(self.name, where, dtype)
        return np.where(nulls, np.array("NaT", dtype) if self.fill is None else self._typed_fill, array)


def _converted(value: Any, dtype: np.dtype) -> Array | None:
    """Returns the value as an array of this type, or None if that would make another value of it."""
    try:
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            typed = given.astype(dtype)
    except (ValueError, TypeError, OverflowError):
        return None
    if dtype.kind in "mM":
        return typed
    if given.dtype.kind not in "biuf":
        return None
    fits = (np.isfinite(typed) == np.isfinite(given)).all() if dtype.kind == "f" else typed.tolist() == given.tolist()
    return typed if fits else None


def declared_fields(
    schemas: Sequence[tuple[str, Any]], columns: Sequence[Name] | None, fills: Mapping[Any, Any]
) -> dict[str, DeclaredField]:
    """Returns the fields of records from files with these names and schemas, whichever file comes first."""
    distinct: dict[Any, Offer] = {}
    for url, schema in schemas:
        key = tuple(zip(schema.names, map(str, schema.types), strict=True))
        distinct.setdefault(key, Offer(url, schema.names, partial(_kind, schema)))
    found = common_columns(list(distinct.values()), columns, fills)
    return {str(name): DeclaredField(str(name), _widest(name, found[name]), fills.get(name)) for name in found}


def _kind(schema: Any, name: Name) -> Any:
    keys, kind = type_at(schema, name)
    return kind if keys else None


def _widest(name: Name, kinds: list[tuple[str, Any]]) -> Any:
    witness = kinds[0][0]
    widest = plain(kinds[0][1])
    for url, kind in kinds:
        wider = joined(widest, kind)
        if wider is None:
            raise DataError(
                f"column {name!r} is {kind} in {url} but {widest} in {witness}; files may differ in a column's "
                "width, not in its kind. Leave it out with columns=, or open each kind of file apart and mix them"
            )
        if wider != widest:
            witness = url
            widest = wider
    return widest


class DeclaredGroups(GroupBlocks):
    """The groups of files that are read as `ArrowTable`s."""

    def __init__(self, tables: Sequence[Any], options: Options) -> None:
        files = [table.file for table in tables]
        remote = any(file.remote for file in files)
        read = partial(each, _described, tables, concurrent=remote)
        described = recorded("footers", files, options.store, lambda _: read())
        schemas = [schema for schema, _ in described]
        self.stored = {name for schema in schemas for name in schema.names}
        folder_types = _folder_types([table.folders for table in tables])
        named = []
        for table, schema in zip(tables, schemas, strict=True):
            added = [arrow().field(key, folder_types[key]) for key in table.folders if key not in schema.names]
            named.append((table.name, arrow().schema([*schema, *added]) if added else schema))
        self._fields = declared_fields(named, options.columns, options.fills)
        self.specs = {name: field.spec for name, field in self._fields.items()}
        self.lists = {name for name, field in self._fields.items() if field.holds_lists}
        self.nested = {name for name, field in self._fields.items() if field.nested} - self.lists
        groups = [listed for _, listed in described if listed is not None]
        if len(groups) < len(tables):
            groups = [group_array(found) for found in surveyed(tables, "", _groups, options.store)]
        super().__init__(tables, groups, options)

    def decode(self, part: ArrowTable, count: int) -> Mapping[str, Column]:
        pa = arrow()
        schema = part.schema
        paths = {name: type_at(schema, name)[0] for name in self.specs}
        batches = [batch.rows for batch in part.batches([keys for keys in paths.values() if keys], unwatched)]
        size = sum(rows.nbytes for rows in batches)
        job.current.get().bytes_read += size
        arrays: dict[str, Column] = {}
        for name in self.specs:
            field = self._fields[name]
            if paths[name]:
                chunks = [chunk for rows in batches for chunk in values_at(rows, paths[name]).chunks]
                arrays[name] = field.column(pa.chunked_array(chunks), part.name)
            else:
                value = part.folders.get(name)
                null = pa.chunked_array([pa.nulls(1)])
                one = field.array(null, part.name) if value is None else np.array([value], field.spec.dtype)
                arrays[name] = np.broadcast_to(one, (count, *one.shape[1:]))
        return arrays


def _described(table: ArrowTable) -> tuple[Any, Array | None]:
    """Returns a table's schema and the groups that it lists, which one reading of a footer tells."""
    listed = table.listed_groups()
    return table.schema, None if listed is None else group_array(listed)


def _groups(table: ArrowTable, progress: Progress) -> list[Group]:
    return groups_of((len(batch.rows), batch.stop) for batch in table.batches([], progress))


def _folder_types(folders: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the type of each field that folders give. Integers are int32 where they fit, as pyarrow has them."""
    pa = arrow()
    types = {}
    for key in {key for values in folders for key in values}:
        numbers = [abs(values[key]) for values in folders if isinstance(values.get(key), int)]
        types[key] = pa.string() if not numbers else pa.int32() if max(numbers) < 2**31 else pa.int64()
    return types
