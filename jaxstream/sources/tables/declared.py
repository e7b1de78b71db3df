"""The fields of tables that declare their columns' types, such as Parquet files. Each field keeps its type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec
from jaxstream.sources.scanning import Progress, unwatched
from jaxstream.sources.source import Options
from jaxstream.sources.tables.arrowtable import ArrowTable
from jaxstream.sources.tables.arrowtypes import arrow, cell_of, is_json, is_list, joined, plain, type_at
from jaxstream.sources.tables.arrowvalues import numbers_of, typed_values, values_at
from jaxstream.sources.tables.groups import GroupBlocks, Offer, common_columns, group_array, has_nulls, surveyed
from jaxstream.sources.tables.paths import Name
from jaxstream.sources.tables.table import Group, groups_of
from jaxstream.storage import job
from jaxstream.storage.files import DataError
from jaxstream.storage.pool import each
from jaxstream.storage.recording import recorded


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
        return self.fill if typed is None else typed

    def array(self, values: Any, where: str) -> Array:
        """Returns a chunked array's values, a row for each. `where` says where they are from, for an error."""
        try:
            parts = [self._chunk(chunk, where) for chunk in values.chunks]
        except DataError:
            raise
        except (ValueError, OverflowError) as error:
            raise DataError(f"cannot read column {self.name!r} in {where}: {error}") from error
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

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
        self.nested = any(field.nested for field in self._fields.values())
        groups = [listed for _, listed in described if listed is not None]
        if len(groups) < len(tables):
            groups = [group_array(found) for found in surveyed(tables, "", _groups, options.store)]
        super().__init__(tables, groups, options)

    def decode(self, part: ArrowTable, count: int) -> dict[str, Array]:
        pa = arrow()
        schema = part.schema
        paths = {name: type_at(schema, name)[0] for name in self._fields}
        batches = [batch.rows for batch in part.batches([keys for keys in paths.values() if keys], unwatched)]
        size = sum(rows.nbytes for rows in batches)
        job.current.get().bytes_read += size
        arrays = {}
        for name, field in self._fields.items():
            if paths[name]:
                chunks = [chunk for rows in batches for chunk in values_at(rows, paths[name]).chunks]
                array = field.array(pa.chunked_array(chunks), part.name)
                # A view would keep alive all that was read with it, or lie in a file that may change.
                arrays[name] = array if array.flags.owndata else array.copy()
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
