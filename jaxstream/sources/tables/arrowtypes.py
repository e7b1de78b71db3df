"""Arrow's types: what NumPy makes of each, which one holds the values of two, and where a field lies in a schema."""

from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.sources.fields import Spec
from jaxstream.sources.tables.paths import Missing, Name, position, resolve


def arrow() -> Any:
    return checks.extra("pyarrow", "parquet")


def readable(schema: Any) -> Any:
    """Returns the schema, or raises ValueError if a name in it is not UTF-8. Arrow finds that only when it is used."""
    _ = schema.names, [str(kind) for kind in schema.types]
    return schema


def is_list(kind: Any) -> bool:
    types = arrow().types
    tests = types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view, types.is_large_list_view
    return any(test(kind) for test in tests)


def is_tensor(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor"


def is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def plain(kind: Any) -> Any:
    """Returns the type without what depends on the writer's encoding, or on which libraries have been imported."""
    pa = arrow()
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return plain(kind.value_type)
    if hasattr(kind, "storage_type") and is_list(kind.storage_type) and not is_tensor(kind):
        return kind.storage_type
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    return pa.binary() if kind in (pa.large_binary(), pa.binary_view()) else kind


def dtype_of(kind: Any) -> np.dtype | None:
    """Returns the NumPy type of a number, a flag or a time. A time of day is the time since midnight."""
    types = arrow().types
    if types.is_boolean(kind):
        return np.dtype(bool)
    if types.is_integer(kind) or types.is_floating(kind):
        letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
        return np.dtype(f"{letter}{kind.byte_width}")
    if types.is_timestamp(kind):
        return np.dtype(f"datetime64[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("datetime64[D]" if types.is_date32(kind) else "datetime64[ms]")
    if types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"timedelta64[{kind.unit}]")
    return None


def cell_of(kind: Any) -> Spec | None:
    """Returns the shape, as it is stored, and the dtype of each value, if the values are arrays of one shape."""
    kind = plain(kind)
    if is_tensor(kind) or arrow().types.is_fixed_size_list(kind):
        inner = cell_of(kind.value_type)
        shape = kind.shape if is_tensor(kind) else [kind.list_size]
        return inner and Spec((*shape, *inner.shape), inner.dtype)
    dtype = dtype_of(kind)
    return None if dtype is None else Spec((), dtype)


def joined(one: Any, other: Any) -> Any:
    """Returns the type that holds the values of both, if they differ only in width or nullability, or else None."""
    pa = arrow()
    one = plain(one)
    other = plain(other)
    if pa.null() in (one, other) or one == other:
        return other if one == pa.null() else one
    if is_list(one) and is_list(other):
        inner = joined(one.value_type, other.value_type)
        sizes = {getattr(kind, "list_size", -1) for kind in (one, other)}
        return None if inner is None else pa.list_(inner, sizes.pop() if len(sizes) == 1 else -1)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        if {field.name for field in one} != {field.name for field in other}:
            return None
        fields = {field.name: joined(field.type, other.field(field.name).type) for field in one}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    if pa.types.is_map(one) and pa.types.is_map(other):
        key = joined(one.key_type, other.key_type)
        item = joined(one.item_type, other.item_type)
        return None if key is None or item is None else pa.map_(key, item)
    if is_tensor(one) and is_tensor(other) and (one.shape, one.permutation) == (other.shape, other.permutation):
        inner = joined(one.value_type, other.value_type)
        return None if inner is None else pa.fixed_shape_tensor(inner, one.shape, permutation=one.permutation)
    for family, letters in ((pa.types.is_integer, "iu"), (pa.types.is_floating, "f")):
        if family(one) and family(other):
            wider = np.result_type(dtype_of(one), dtype_of(other))
            return pa.from_numpy_dtype(wider) if wider.kind in letters else None
    families = pa.types.is_timestamp, pa.types.is_duration, pa.types.is_time, pa.types.is_decimal
    if any(is_a(one) and is_a(other) for is_a in families) and getattr(one, "tz", 0) == getattr(other, "tz", 0):
        schemas = [pa.schema({"": kind}) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def _member(kind: Any, key: str) -> Any:
    """Returns the type of a schema's column, a struct's member or a list's element. JSON may have any member."""
    pa = arrow()
    if isinstance(kind, pa.Schema | pa.StructType):
        places = kind.get_all_field_indices(key)
        return kind.field(places[0]).type if places else Missing(kind)
    kind = plain(kind)
    if is_list(kind) and position(key) is not None:
        return kind.value_type
    return kind if is_json(kind) else Missing(kind)


def type_at(schema: Any, name: Name) -> tuple[list[str], Any]:
    """Returns the keys that lead to a field of a schema, and its type. There are no keys if the schema lacks it."""
    return resolve(schema, str(name), _member)
