"""Arrow columns as the fields of records: which there are, of what type, and their values."""

import importlib.util
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.sources.fields import Spec
from jaxstream.storage.files import DataError

_TENSOR = "arrow.fixed_shape_tensor"

log = logging.getLogger("jaxstream")


def arrow() -> Any:
    return checks.extra("pyarrow", "parquet")


def is_list(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_tensor(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == _TENSOR


def _plain(kind: Any) -> Any:
    """The type without what depends on the writer's encoding, or on which libraries this process has imported."""
    pa = arrow()
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if hasattr(kind, "storage_type") and is_list(kind.storage_type) and not _is_tensor(kind):
        return kind.storage_type
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    return pa.binary() if kind in (pa.large_binary(), pa.binary_view()) else kind


def joined(one: Any, other: Any) -> Any:
    """The type that holds the values of both, if they differ only in width or nullability. Otherwise None."""
    pa, one, other = arrow(), _plain(one), _plain(other)
    if pa.null() in (one, other) or one == other:
        return other if one == pa.null() else one
    if is_list(one) and is_list(other):
        inner, sizes = joined(one.value_type, other.value_type), {getattr(k, "list_size", -1) for k in (one, other)}
        return None if inner is None else pa.list_(inner, sizes.pop() if len(sizes) == 1 else -1)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        if {field.name for field in one} != {field.name for field in other}:
            return None
        fields = {field.name: joined(field.type, other.field(field.name).type) for field in one}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    if pa.types.is_map(one) and pa.types.is_map(other):
        key, item = joined(one.key_type, other.key_type), joined(one.item_type, other.item_type)
        return None if key is None or item is None else pa.map_(key, item)
    if _is_tensor(one) and _is_tensor(other) and (one.shape, one.permutation) == (other.shape, other.permutation):
        inner = joined(one.value_type, other.value_type)
        return None if inner is None else pa.fixed_shape_tensor(inner, one.shape, permutation=one.permutation)
    for family, kinds in ((pa.types.is_integer, "iu"), (pa.types.is_floating, "f")):
        if family(one) and family(other):
            wider = np.result_type(one.to_pandas_dtype(), other.to_pandas_dtype())
            return pa.from_numpy_dtype(wider) if wider.kind in kinds else None
    families = (pa.types.is_timestamp, pa.types.is_duration, pa.types.is_time, pa.types.is_decimal)
    if any(is_a(one) and is_a(other) for is_a in families) and getattr(one, "tz", 0) == getattr(other, "tz", 0):
        schemas = [pa.schema({"": kind}) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def _cell(kind: Any) -> Spec | None:
    """The shape, as stored, and the dtype of a column's values, if they are numbers of a fixed shape."""
    types = arrow().types
    if _is_tensor(kind) or types.is_fixed_size_list(kind):
        inner = _cell(kind.value_type)
        return inner and Spec((*(kind.shape if _is_tensor(kind) else [kind.list_size]), *inner.shape), inner.dtype)
    numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return Spec((), np.dtype(kind.to_pandas_dtype())) if numeric else None


def located(schema: Any, name: str) -> tuple[list[str], Any] | None:
    """The way to a column, or to a struct's member named as `a.b` or `a/b`, and its type. None if there is none."""
    fields = list(schema)
    for field in fields:
        if field.name == name:
            return [name], field.type
    for field in fields:
        inside = name.startswith((f"{field.name}.", f"{field.name}/")) and arrow().types.is_struct(field.type)
        if inside and (found := located(field.type, name[len(field.name) + 1 :])):
            return [field.name, *found[0]], found[1]
    return None


def values_at(table: Any, path: Sequence[str]) -> Any:
    """The array that `located` found the way to. A member of a null struct is null."""
    values = table[path[0]]
    values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    for name in path[1:]:
        values = values.flatten()[values.type.get_field_index(name)]
    return values


@dataclass(frozen=True)
class Field:
    """A column as records give it. `fill`, unless it is None, stands for each null."""

    name: str
    kind: Any
    fill: Any = None

    def __post_init__(self) -> None:
        if self.fill is None or self._cell is None:
            return
        given, (shape, dtype) = np.asarray(self.fill), self.spec
        with np.errstate(all="ignore"):
            fits = given.dtype.kind in "biuf" and given.shape in ((), shape)
            if fits and dtype.kind == "f":
                fits = (np.isfinite(given.astype(dtype)) == np.isfinite(given)).all()
            elif fits:
                fits = given.astype(dtype).tolist() == given.tolist()
        if not fits:
            raise ValueError(
                f"fill_nulls has {self.fill!r} for column {self.name!r}, which holds {dtype}{list(shape) or ''}; "
                "give a value that it can hold"
            )

    @cached_property
    def _cell(self) -> Spec | None:
        return _cell(self.kind)

    @cached_property
    def spec(self) -> Spec:
        shape, dtype = self._cell or ((), np.dtype(object))
        order = getattr(self.kind, "permutation", None) or range(len(shape))
        return Spec(tuple(shape[axis] for axis in order), dtype)

    @property
    def nested(self) -> bool:
        """Whether its values are lists or dicts, whose shapes only a record can tell."""
        return self._cell is None and self.kind.num_fields > 0

    def array(self, values: Any, where: str) -> Array:
        """An Arrow array's values, a row for each. `where` says where they are from, for an error."""
        if self._cell is None:
            listed = python_values(values)
            return np.fromiter((self.fill if value is None else value for value in listed), object, len(listed))
        if values.null_count == len(values) and self.fill is not None:
            return np.full((len(values), *self.spec.shape), self.fill, self.spec.dtype)
        values, nulls = getattr(values, "storage", values), np.zeros(len(values), bool)
        while True:
            if values.null_count:
                nulls |= values.is_null().to_numpy(zero_copy_only=False)
            if not is_list(values.type):
                break
            size = values.type.list_size
            values, nulls = values.values.slice(values.offset * size, len(values) * size), nulls.repeat(size)
        if nulls.any() and self.fill is None:
            raise DataError(
                f"column {self.name!r} has nulls in {where}; say what stands for them, as in "
                f"fill_nulls={{{self.name!r}: {'np.nan' if self.spec.dtype.kind == 'f' else 0}}}"
            )
        if values.null_count:
            values = values.cast(arrow().from_numpy_dtype(self.spec.dtype)).fill_null(self.spec.dtype.type(0))
        array = self._shaped(values.to_numpy(zero_copy_only=False).astype(self.spec.dtype, copy=False))
        return np.where(self._shaped(nulls), np.asarray(self.fill).astype(array.dtype), array) if nulls.any() else array

    def _shaped(self, flat: Array) -> Array:
        assert self._cell is not None
        rows, order = flat.reshape(-1, *self._cell.shape), getattr(self.kind, "permutation", None)
        return rows.transpose(0, *(axis + 1 for axis in order)) if order else rows


def python_values(values: Any) -> list[Any]:
    """As `to_pylist` gives them, but a time with nanoseconds that its Python type would lose comes as NumPy's."""
    pa, kind = arrow(), values.type
    if kind != (plain := _plain(kind)) and hasattr(values, "storage"):
        values, kind = values.storage, plain
    if "[ns" not in str(kind):
        return values.to_pylist()
    valid = values.is_valid().to_pylist()
    if pa.types.is_struct(kind):
        members = zip(*map(python_values, values.flatten()), strict=True)
        whole: Any = (dict(zip((field.name for field in kind), row, strict=True)) for row in members)
    elif is_list(kind):
        flat, lengths = python_values(values.flatten()), values.value_lengths().fill_null(0).to_numpy()
        whole = (flat[start:stop] for start, stop in pairwise([0, *lengths.cumsum().tolist()]))
    elif pa.types.is_temporal(kind) and (pa.types.is_time(kind) or not _has_pandas()):
        exact = np.datetime64 if pa.types.is_timestamp(kind) else np.timedelta64
        counts = values.view(pa.int64()).fill_null(0).to_pylist()
        whole = (exact(n, "ns") if n % 1000 else value.as_py() for n, value in zip(counts, values, strict=True))
    else:
        return values.to_pylist()
    return [value if there else None for value, there in zip(whole, valid, strict=True)]


def _has_pandas() -> bool:
    try:
        return importlib.util.find_spec("pandas") is not None
    except ImportError:
        return False


def common_fields(
    schemas: Sequence[tuple[str, Any]], columns: Sequence[str] | None, fills: Mapping[str, Any]
) -> dict[str, Field]:
    """The fields of records from files with these names and schemas, whichever file comes first.

    They are `columns`, or else the columns that every file has, and those of which `fills` says what stands in.
    """
    distinct = {
        tuple(zip(schema.names, map(str, schema.types), strict=True)): (u, schema) for u, schema in schemas[::-1]
    }
    order = {url: place for place, (url, _) in enumerate(schemas)}
    schemas = sorted(distinct.values(), key=lambda entry: order[entry[0]])
    names = list(dict.fromkeys(columns or (name for _, schema in schemas for name in schema.names)))
    if strangers := [name for name in fills if name not in names]:
        raise ValueError(f"fill_nulls names {strangers[0]!r}, which is not among the columns that are read, {names}")
    fields, left_out = {}, {}
    for name in names:
        found = [(url, located(schema, name), schema) for url, schema in schemas]
        kinds = [(url, place[1]) for url, place, _ in found if place]
        lacking = next(((url, schema.names) for url, place, schema in found if not place), None)
        if not lacking or (kinds and name in fills):
            fields[name] = Field(name, _widest(name, kinds), fills.get(name))
        elif columns:
            remedy = f". Other files have it: say what stands in, as in fill_nulls={{{name!r}: 0}}" if kinds else ""
            raise DataError(f"{lacking[0]} has no column {name!r}; it has {lacking[1]}{remedy}")
        else:
            left_out[name] = lacking[0]
    if left_out:
        name, url = next(iter(left_out.items()))
        if not fields:
            raise DataError(f"no column is in every file: {url} lacks {name!r}; open each kind of file apart")
        log.warning(
            "the columns %s are left out, because some files lack them, as %r lacks %r. To read one, say what stands "
            "in, as in fill_nulls={%r: 0}; to do without them, name the others in columns=",
            *(list(left_out), url, name, name),
        )
    return fields


def _widest(name: str, kinds: list[tuple[str, Any]]) -> Any:
    witness, widest = kinds[0][0], _plain(kinds[0][1])
    for url, kind in kinds:
        if (wider := joined(widest, kind)) is None:
            raise DataError(
                f"column {name!r} is {kind} in {url} but {widest} in {witness}; files may differ in a column's "
                "width, not in its kind. Leave it out with columns=, or open each kind of file apart and mix them"
            )
        witness, widest = witness if wider == widest else url, wider
    return widest
