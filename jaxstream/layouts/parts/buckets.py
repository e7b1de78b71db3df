"""What both layouts of `bucketed` share: their shapes, and which record is in each row of a step."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.gather.pieces import Frame
from jaxstream.layouts.base import MAX_SEQ_LEN
from jaxstream.order.arrays import offsets_of, spread, stable_order
from jaxstream.order.buckets import BucketOrder
from jaxstream.order.ramp import MAX_BATCH
from jaxstream.order.shapes import MAX_SHAPES, first_fit, least_padded, tightened
from jaxstream.pipeline.batch import chosen_rows
from jaxstream.pipeline.node import Hits, Places
from jaxstream.sources.fields import Spec

log = logging.getLogger("jaxstream")


@dataclass(frozen=True)
class BucketOptions:
    """Those arguments of `bucketed` that apply to any records."""

    batch_size: int | None
    tokens_per_batch: int | None
    boundaries: Sequence[Any] | None
    num_buckets: int
    multiple_of: int
    seed: int | None
    replacement: bool
    overlong: str
    sort: bool

    def __post_init__(self) -> None:
        if (self.batch_size is None) == (self.tokens_per_batch is None):
            raise ValueError("give either batch_size or tokens_per_batch")
        if checks.flag("replacement", self.replacement) and self.seed is None:
            raise ValueError("replacement=True draws at random, so it needs a seed")
        checks.choice("overlong", self.overlong, ("error", "truncate", "drop", "keep"))
        if self.boundaries is None and self.overlong != "error":
            raise ValueError(
                f"overlong={self.overlong!r} needs boundaries: without them the last bucket fits every record"
            )
        checks.flag("sort", self.sort)

    def size_for(self, width: int) -> int:
        """The batch size of a bucket that is so wide."""
        multiple_of = checks.integer("multiple_of", self.multiple_of, 1)
        if self.batch_size is not None:
            size = checks.integer("batch_size", self.batch_size, 1, MAX_BATCH)
            if size % multiple_of:
                raise ValueError(f"batch_size {size} is not a multiple of multiple_of, {multiple_of}")
            return size
        budget = checks.integer("tokens_per_batch", self.tokens_per_batch, 1, 2**31)
        if budget < width * multiple_of:
            raise ValueError(
                f"tokens_per_batch {budget} cannot hold {multiple_of} row(s) of the bucket {width} wide; "
                f"raise it to {width * multiple_of}, or use narrower boundaries"
            )
        return budget // width // multiple_of * multiple_of


class Lengths(NamedTuple):
    """There are counts[i] records whose fields have the lengths values[:, i]. A field's padding costs its weight."""

    fields: Sequence[str]
    values: Array
    counts: Array
    weights: Array


def _given_shapes(boundaries: Sequence[Any], fields: Sequence[str]) -> Array:
    """[shapes, fields], or [shapes, 1] if only the first field's widths are given."""
    if not isinstance(boundaries, Iterable):
        raise TypeError(f"boundaries must be a list of widths, such as [{boundaries}]; for a count, pass num_buckets")
    listed = list(boundaries)
    if len(fields) == 1 or not any(map(np.ndim, listed)):
        widths = [checks.integer("a boundary", width, 1, MAX_SEQ_LEN) for width in listed]
        if not widths or widths != sorted(set(widths)):
            raise ValueError(f"boundaries must be one or more widths that rise, not {widths}")
        return np.array(widths)[:, None]
    checks.integer("the number of boundaries", len(listed), 1, MAX_SHAPES)
    for shape in listed:
        if np.shape(shape) != (len(fields),):
            raise ValueError(f"the boundary {shape!r} must have a width for each of {', '.join(fields)}")
    return np.array([[checks.integer("a boundary", width, 1, MAX_SEQ_LEN) for width in shape] for shape in listed])


def _plain(shapes: Array) -> Any:
    """As `boundaries` are given: a width for each shape, or a tuple of them."""
    return [shape[0] if len(shape) == 1 else tuple(shape) for shape in shapes.tolist()]


def _too_long(lengths: Lengths, over: Array, shapes: Array) -> ValueError:
    count, longest = lengths.counts[over].sum(), _plain(lengths.values[: shapes.shape[1], over].max(axis=1)[None])[0]
    return ValueError(
        f"{count} records are longer than the last boundary, {_plain(shapes)[-1]} (the longest needs {longest}); "
        "raise it, or pass overlong='truncate', 'drop' or 'keep'"
    )


class Buckets:
    """The shapes in use, as `widths` [buckets, fields], and the `order` of the records, which are ranked by bucket.

    `bucket` has an entry for each of the lengths: `len(widths)` if they are dropped. `over` says which are cut or
    dropped. `tokens_per_batch` counts the widest of the first `budgeted` fields, and at most `candidates` widths are
    tried as boundaries. `size` is the steps in an epoch, or None for endless draws.
    """

    def __init__(self, options: BucketOptions, lengths: Lengths, budgeted: int, candidates: int) -> None:
        values, counts, overlong = lengths.values, lengths.counts, options.overlong
        if options.boundaries is None:
            most = checks.integer("num_buckets", options.num_buckets, 1, 1024 if len(values) == 1 else MAX_SHAPES)
            shapes = least_padded(values, counts, lengths.weights, most, candidates)
        else:
            shapes = _given_shapes(options.boundaries, lengths.fields)
        given = shapes.shape[1]
        bucket = first_fit(values[:given], shapes)
        self.over, self.lost = bucket == len(shapes), dict[str, int]()
        self._overlong, self._asked = overlong, _plain(shapes)
        if self.over.any():
            if overlong == "error":
                raise _too_long(lengths, self.over, shapes)
            if overlong == "keep":
                shapes, self.over = np.vstack([shapes, values[:given, self.over].max(axis=1)]), np.zeros_like(self.over)
            else:
                bucket -= self.over * (overlong == "truncate")
                self.lost[f"records {'dropped' if overlong == 'drop' else 'truncated'}"] = int(counts[self.over].sum())
        shapes = np.maximum(np.hstack([shapes, tightened(values[given:], bucket, len(shapes))]), 1)
        held = np.bincount(bucket, counts, len(shapes) + 1).astype(np.int64)[:-1]
        sizes = np.array([options.size_for(max(shape[:budgeted])) for shape in shapes.tolist()], np.int64)
        used = held > 0
        if options.replacement and not used.any():
            raise ValueError("cannot draw from no records")
        self.widths, self.bucket, self.sort = shapes[used], offsets_of(used)[bucket], bool(options.sort)
        self.boundaries = _plain(self.widths)
        # A bucket's last few records may ride in the next one if that holds them, unless the user chose the widths.
        carry = (self.widths[:-1] <= self.widths[1:]).all(axis=1) & (options.boundaries is None)
        seed = None if options.seed is None else checks.random_seed(options.seed)
        self.order = BucketOrder(held[used], sizes[used], seed, carry, options.replacement)
        self.size = None if options.replacement else self.order.steps

    def warn_of_loss(self, what: object) -> None:
        """`what` says what goes from the records that are cut or dropped."""
        if self.lost:
            log.warning(
                "overlong=%r affects %d records longer than %s, and loses %s; raise the last boundary, or pass "
                "overlong='keep'",
                *(self._overlong, sum(self.lost.values()), self._asked[-1], what),
            )

    def cut(self, lengths: Array) -> Array:
        """What is left of the lengths that these buckets were made for."""
        return np.minimum(lengths, np.vstack([self.widths, np.zeros(len(lengths), np.int64)]).T[:, self.bucket])

    @property
    def slots(self) -> Array:
        """Each field's slots in an epoch."""
        order = self.order
        return (order.counts if order.replacement else order.batches * order.sizes) @ self.widths

    def rows(
        self,
        places: Places,
        shapes: list[tuple[int, dict[str, Spec]]],
        filler: Mapping[str, Any],
        records: Callable[[Array, Array], Sequence[Array]],
    ) -> tuple[list[Frame], Array, Array, Sequence[Array]]:
        """The steps' frames, and for every chosen row that is not filler: its step, its number among the step's
        chosen rows, and what `records(ranks, buckets)` says of it, beginning with the length that it is sorted by."""
        bucket, count, first = self.order.at(places.position, places.order_epoch)
        frames, step, chosen, row = chosen_rows(shapes, bucket, filler, places.choice)
        real = row < count[step]
        step, chosen, row = step[real], chosen[real], row[real]
        # To sort a step's records, all of them are listed, whichever rows are chosen.
        which, within = spread(np.zeros_like(count), count) if self.sort else (step, row)
        bucket = bucket[which]
        found = records(self.order.ranks(bucket, first[which], within, places.order_epoch[which]), bucket)
        if self.sort:
            listed = stable_order((which + 1) * (found[0].max() + 1) - 1 - found[0])[offsets_of(count)[step] + row]
            found = [column[listed] for column in found]
        return frames, step, chosen, found

    def steps_with(self, ranks: Array, epochs: Array, start: int, stop: int) -> Array:
        """[turns, steps]: the steps in [start, stop) of these epochs that hold any of the records."""
        ranks = ranks[ranks < self.order.counts.sum()]  # The rest are dropped.
        due = Hits.in_every_epoch(epochs, ranks, ranks)
        due = due._replace(position=self.order.step_of(due.position, epochs[due.turn])).between(start, stop)
        return np.unique(np.stack([due.turn, due.position]), axis=1)

    def history(self) -> dict[str, Any]:
        shapes = {"boundaries": self.boundaries, "batch sizes": self.order.sizes.tolist()}
        return {**shapes, **self.order.history(), "sort": None if self.sort else False}

    def __repr__(self) -> str:
        return f"boundaries={self.boundaries}" + "".join(f"; {count:,} {what}" for what, count in self.lost.items())
