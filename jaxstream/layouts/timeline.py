"""Where a series of records breaks: at a new group, or at a gap in time."""

import datetime
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxstream.checks import Array


def gap_of(max_gap: Any) -> Any:
    """Returns `max_gap` as a number or a `numpy.timedelta64`."""
    if isinstance(max_gap, datetime.timedelta):  # That of pandas is one, with nanoseconds besides.
        max_gap = getattr(max_gap, "to_timedelta64", lambda: np.timedelta64(max_gap))()
    if isinstance(max_gap, bool) or not isinstance(max_gap, int | float | np.integer | np.floating):
        raise TypeError(f"max_gap must be a number or a timedelta, not {max_gap!r}")
    if not np.isfinite(max_gap) or max_gap < max_gap * 0:
        raise ValueError(f"max_gap is {max_gap}; it must be at least 0, and finite")
    return max_gap


def breaks(chunks: Iterable[tuple[Array | None, Array | None]], max_gap: Any) -> Iterator[Array]:
    """Yields the records that start a new run, given all the records' (times, groups), a part at a time."""
    first = 0
    last_time = None
    last_group = None
    for times, groups in chunks:
        # Each part but the first begins with the record before it.
        if times is not None:
            times = _after(last_time, _as_times(times, first + (last_time is not None)))
            last_time = times[-1:]
        if groups is not None:
            groups = _after(last_group, groups)
            last_group = groups[-1:]
            broken = np.asarray(groups[1:] != groups[:-1], bool)
        if times is not None:
            broken = np.zeros(len(times) - 1, bool) if groups is None else broken
            _check_order(times, broken, first)
            if max_gap is not None:
                broken |= _gaps(times, max_gap)
        yield first + 1 + np.flatnonzero(broken)
        first += len(broken)


def _after(last: Array | None, values: Array) -> Array:
    return values if last is None else np.concatenate([last, values])


def _as_time(value: Any) -> Any:
    for exact in ("to_datetime64", "to_timedelta64"):  # Those of pandas, which have nanoseconds.
        if hasattr(value, exact):
            return getattr(value, exact)()
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date):
        return np.datetime64(value)
    return np.timedelta64(value) if isinstance(value, datetime.timedelta) else value


def _as_times(values: Array, first: int) -> Array:
    times = values
    if values.dtype.hasobject:
        missing = np.equal(values, np.array(None))
        times = values if missing.any() else np.array([_as_time(value) for value in values.tolist()])
    if times.dtype.kind in "iufMm":
        missing = ~np.isfinite(times)
    elif not (times.dtype.hasobject and missing.any()):
        raise TypeError(
            f"times must be integers, floats or datetimes, not such as {values[:1].tolist()[0]!r:.60}; "
            "convert them, and give the array as time="
        )
    if missing.any():
        raise ValueError(f"record {first + missing.argmax()} has no time; leave such records out, or fill it in")
    return times


def _check_order(times: Array, broken: Array, first: int) -> None:
    falls = (times[1:] < times[:-1]) & ~broken
    if falls.any():
        at = int(falls.argmax())
        raise ValueError(
            f"record {first + at + 1} has the time {times[at + 1]}, which is before the {times[at]} of the record "
            "before it; sort the records by group and then by time, or tell the series apart with group="
        )


def _scale(dtype: np.dtype) -> str:
    """Returns words for the kind of value. Two values can be compared if those are the same."""
    unit = np.datetime_data(dtype)[0] if dtype.kind in "Mm" else "generic"
    if unit in ("Y", "M"):
        return "a timedelta in months or years, such as np.timedelta64(1, 'M')"
    return "a number" if unit == "generic" else "a timedelta, such as np.timedelta64(5, 's')"


def _gaps(times: Array, max_gap: Any) -> Array:
    if _scale(times.dtype) != _scale(np.asarray(max_gap).dtype):
        raise TypeError(f"the times are {times.dtype}, so max_gap must be {_scale(times.dtype)}, not {max_gap!r}")
    if times.dtype.kind in "iu":
        return np.diff(times.astype(np.uint64)) > max_gap  # Unsigned, a rise is exact however large it is.
    if times.dtype.kind in "Mm":
        return np.diff(times) > max_gap
    # 0.4 - 0.3 is a little over 0.1, so what the times' rounding can explain is no gap.
    rounding = 2 * np.spacing(np.maximum(abs(times[1:]), abs(times[:-1]))).astype(np.float64)
    return np.diff(times.astype(np.float64)) > float(max_gap) + np.minimum(rounding, float(max_gap) / 4)
