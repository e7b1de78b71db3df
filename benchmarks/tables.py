"""Rows of Parquet files, beside Arrow by hand."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxstream as js
from benchmarks.harness import Result, compare, seconds, take_turns

GROUP = 65_536
GROUPS = 16
STREAMS = 4
LONGEST = 50
BY_HAND = "Arrow by hand"


def clicks(folder: Path) -> Path:
    """A million rows of numbers, strings and histories of 0 to 50 items."""
    path = folder / "clicks.parquet"
    if not path.exists():
        rng = np.random.default_rng(0)
        count = GROUP * GROUPS
        offsets = np.r_[0, np.cumsum(rng.integers(0, LONGEST + 1, count))].astype(np.int32)
        columns = {
            "user": rng.integers(0, 10**9, count),
            "item": rng.integers(0, 10**6, count, np.int32),
            "score": rng.random(count, np.float32),
            "query": [f"query number {number}" for number in rng.integers(0, 10**9, count).tolist()],
            "history": pa.ListArray.from_arrays(offsets, rng.integers(0, 10**6, offsets[-1], np.int32)),
        }
        pq.write_table(pa.table(columns), path, row_group_size=GROUP)
    return path


def by_hand(path: Path, columns: list[str], size: int, keep: np.ndarray | None = None) -> Iterator[dict[str, Any]]:
    """One epoch. It reads `STREAMS` row groups at a time, on Arrow's threads, and shuffles their rows together."""
    rng = np.random.default_rng(0)
    file = pq.ParquetFile(path)
    for groups in rng.permutation(GROUPS).reshape(-1, STREAMS):
        table = file.read_row_groups(groups.tolist(), columns).combine_chunks()
        rows = len(table) if keep is None else np.flatnonzero(keep.reshape(GROUPS, GROUP)[groups])
        order = rng.permutation(rows)
        for start in range(0, len(order), size):
            taken = table.take(order[start : start + size])
            batch = {name: taken[name].to_numpy() for name in columns if name != "history"}
            if "history" in columns:
                lists = taken["history"].chunk(0)
                lengths = batch["history_lengths"] = lists.value_lengths().to_numpy()
                padded = batch["history"] = np.zeros((len(lists), LONGEST), np.int32)
                padded[np.arange(LONGEST) < lengths[:, None]] = lists.flatten().to_numpy()
            yield batch


def ours(path: Path, columns: list[str], size: int, keep: np.ndarray | None = None) -> js.Batches:
    """One epoch, from a newly opened file, so that every row group is decoded."""
    rows = js.records(path, columns=columns)
    rows = rows if keep is None else rows.filter(keep)
    pad = {"history": LONGEST} if "history" in columns else None
    return rows.shuffle_blocks(0, streams=STREAMS).batch(size, pad=pad)


def _epoch(batches: Callable[..., Iterable[Any]], *arguments: Any) -> float:
    return seconds(lambda: sum(1 for _ in batches(*arguments)))


def _race(rounds: int, *arguments: Any) -> dict[str, list[float]]:
    contenders = {"ours": partial(_epoch, ours, *arguments), BY_HAND: partial(_epoch, by_hand, *arguments)}
    return take_turns(contenders, min(rounds, 5))


def _rates(samples: dict[str, list[float]], rows: int) -> dict[str, list[float]]:
    return {name: [rows / each for each in times] for name, times in samples.items()}


def tables(folder: Path, rounds: int) -> Iterator[Result]:
    path = clicks(folder)
    for size in (65_536, 1024):
        times = _race(rounds, path, ["user", "score", "history"], size)
        scale = 1e3 * size / (GROUP * GROUPS)
        yield compare(f"{size:,} rows with a list column, padded", times, "ours", BY_HAND, "ms", scale, "<= 1.5")
    for (kind, more), size in itertools.product([("numbers", []), ("numbers and strings", ["query"])], (65_536, 1024)):
        rates = _rates(_race(rounds, path, ["user", "item", "score", *more], size), GROUP * GROUPS)
        yield compare(f"{size:,} rows of {kind}", rates, "ours", BY_HAND, "M rows/s", 1e-6, ">= 0.9" if more else "")


def _is_high(columns: dict[str, np.ndarray]) -> np.ndarray:
    return columns["score"] > 0.5


def filters(folder: Path, rounds: int) -> Iterator[Result]:
    path = clicks(folder)

    def pass_by_hand() -> np.ndarray:
        return pq.read_table(path, columns=["score"])["score"].to_numpy() > 0.5

    def filtering() -> float:
        rows = js.records(path)
        return seconds(lambda: rows.filter(_is_high, columns=["score"]))

    def first_filtering() -> float:
        with tempfile.TemporaryDirectory(dir=folder) as cache, mock.patch.dict(os.environ, JAXSTREAM_CACHE=cache):
            return filtering()

    filtering()
    by_arrow = partial(seconds, pass_by_hand)
    times = take_turns({"first": first_filtering, "cached": filtering, BY_HAND: by_arrow}, min(rounds, 5))
    for which in ("first", "cached"):
        yield compare(f"filtering a million rows, {which}", times, which, BY_HAND, "ms", 1e3)
    columns = ["user", "item", "score", "query"]
    for share in (0.9, 0.1):
        keep = np.random.default_rng(0).random(GROUP * GROUPS) < share
        rates = _rates(_race(rounds, path, columns, 1024, keep), int(keep.sum()))
        yield compare(f"1,024 rows of a random {share:.0%} of a table", rates, "ours", BY_HAND, "M rows/s", 1e-6)
