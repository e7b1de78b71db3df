"""`columns` and `fill_nulls` for records that are made of dicts and lists."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxstream.sources.fields import detached
from jaxstream.sources.tables.paths import Missing, value_at
from jaxstream.storage.files import DataError


def chosen_of(record: Any, columns: Sequence[Any] | None, fills: Mapping[Any, Any], name: Callable[[], str]) -> Any:
    """Returns those `columns` of a record, or all, with `fills` for nulls. `name()` says which record it is."""
    if not (columns or fills):
        return record
    chosen = {} if columns or not isinstance(record, dict) else dict(record)
    for column in columns or fills:
        value = value_at(record, column)
        if column in fills and isinstance(value, Missing | None):
            value = detached(fills[column])
        elif isinstance(value, Missing):
            raise DataError(
                f"{name()} lacks the key {column!r}; it has {value}. Say what stands in, as in "
                f"fill_nulls={{{column!r}: 0}}"
            )
        chosen[column] = value
    return chosen
