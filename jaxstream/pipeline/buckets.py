"""What both layouts of `bucketed` share: their shapes, and which record is in each row of a step."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.gather.pieces import BatchForm
from jaxstream.order.arrays import offsets_of, spread, stable_order
from jaxstream.order.buckets import BucketOrder
from jaxstream.order.ramp import MAX_BATCH
from jaxstream.order.shapes import MAX_SHAPES, first_fit, least_padded, tightened
from jaxstream.pipeline.batch import ChosenRows, chosen_rows, with_mask
from jaxstream.pipeline.hits import Hits
from jaxstream.pipeline.layout import MAX_SEQ_LEN
from jaxstream.pipeline.node import Places
from jaxstream.pipeline.traits import FILLER_ROWS, Reshuffle, Traits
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
        """Returns the batch size of a bucket that is so wide."""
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
    """Returns the widths as [shapes, fields], or [shapes, 1] if only the first field's widths are given."""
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
    """Returns the shapes as `boundaries` are given: a width for each, or a tuple of widths."""
    return [shape[0] if len(shape) == 1 else tuple(shape) for shape in shapes.tolist()]


def _too_long(lengths: Lengths, over: Array, shapes: Array) -> ValueError:
    count = lengths.counts[over].sum()
    (longest,) = _plain(lengths.values[: shapes.shape[1], over].max(axis=1)[None])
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
        values = lengths.values
        counts = lengths.counts
        overlong = options.overlong
        if options.boundaries is None:
            most = checks.integer("num_buckets", options.num_buckets, 1, 1024 if len(values) == 1 else MAX_SHAPES)
            shapes = least_padded(values, counts, lengths.weights, most, candidates)
        else:
            shapes = _given_shapes(options.boundaries, lengths.fields)
        given = shapes.shape[1]
        bucket = first_fit(values[:given], shapes)
        self.over = bucket == len(shapes)
        self.lost: dict[str, int] = {}
        self._overlong = overlong
        self._asked = _plain(shapes)
        if self.over.any():
            if overlong == "error":
                raise _too_long(lengths, self.over, shapes)
            if overlong == "keep":
                shapes = np.vstack([shapes, values[:given, self.over].max(axis=1)])
                self.over = np.zeros_like(self.over)
            else:
                bucket -= self.over * (overlong == "truncate")
                self.lost[f"records {'dropped' if overlong == 'drop' else 'truncated'}"] = int(counts[self.over].sum())
        shapes = np.maximum(np.hstack([shapes, tightened(values[given:], bucket, len(shapes))]), 1)
        held = np.bincount(bucket, counts, len(shapes) + 1).astype(np.int64)[:-1]
        sizes = np.array([options.size_for(max(shape[:budgeted])) for shape in shapes.tolist()], np.int64)
        used = held > 0
        if options.replacement and not used.any():
            raise ValueError("cannot draw from no records")
        self.widths = shapes[used]
        self.bucket = offsets_of(used)[bucket]
        self.sort = bool(options.sort)
        self.boundaries = _plain(self.widths)
        # A bucket's last few records may ride in the next one if that holds them, unless the user chose the widths.
        carry = (self.widths[:-1] <= self.widths[1:]).all(axis=1) & (options.boundaries is None)
        self._seed = None if options.seed is None else checks.random_seed(options.seed)
        self.order = BucketOrder(held[used], sizes[used], self._seed, carry, options.replacement)
        self.size = None if options.replacement else self.order.steps

    def warn_of_loss(self, what: object) -> None:
        """Logs the loss that `overlong` asked for. `what` says what goes from the records that are cut or dropped."""
        if self.lost:
            log.warning(
                "overlong=%r affects %d records longer than %s, and loses %s; raise the last boundary, or pass "
                "overlong='keep'",
                *(self._overlong, sum(self.lost.values()), self._asked[-1], what),
            )

    def cut(self, lengths: Array) -> Array:
        """Returns what is left of the lengths that these buckets were made for."""
        return np.minimum(lengths, np.vstack([self.widths, np.zeros(len(lengths), np.int64)]).T[:, self.bucket])

    @property
    def slots(self) -> Array:
        """Each field's slots in an epoch."""
        order = self.order
        return (order.counts if order.replacement else order.batches * order.sizes) @ self.widths

    def batch_traits(self, rows: Traits) -> Traits:
        """Returns the traits of these batches, given those of their rows."""
        order = self.order
        has_filler = not order.replacement and order.batches @ order.sizes > order.counts.sum()
        return replace(
            rows,
            lost={**rows.lost, **self.lost},
            hidden=rows.hidden | {FILLER_ROWS} if has_filler else rows.hidden,
            batched=True,
            bucketed=True,
            reshuffle=None if self._seed is None else Reshuffle(self._seed),
            timings=(),
        )

    def rows(
        self, places: Places, forms: Sequence[BatchForm], records: Callable[[Array, Array], Sequence[Array]]
    ) -> tuple[ChosenRows, Sequence[Array]]:
        """Returns the chosen rows that are not filler, and the columns that `records(ranks, buckets)` gives for them.

        The first of those columns is the length that a batch is sorted by. `forms` has one for each bucket.
        """
        bucket, count, first = self.order.at(places.position, places.order_epoch)
        rows = chosen_rows(forms, bucket, places.choice)
        rows = rows.where(rows.row < count[rows.step])
        # To sort a step's records, all of them are listed, whichever rows are chosen.
        step, within = spread(np.zeros_like(count), count) if self.sort else (rows.step, rows.row)
        bucket = bucket[step]
        found = records(self.order.ranks(bucket, first[step], within, places.order_epoch[step]), bucket)
        if self.sort:
            longest_first = stable_order((step + 1) * (found[0].max() + 1) - 1 - found[0])
            listed = longest_first[offsets_of(count)[rows.step] + rows.row]
            found = [column[listed] for column in found]
        return rows, found

    def steps_with(self, ranks: Array, epochs: Array, start: int, stop: int) -> Array:
        """Returns [epoch indices, steps] for the steps in [start, stop) of these epochs that hold the records."""
        ranks = ranks[ranks < self.order.counts.sum()]  # The rest are dropped.
        due = Hits.in_every_epoch(epochs, ranks, ranks)
        due = due.at(self.order.step_of(due.position, epochs[due.epoch_index])).between(start, stop)
        return np.unique(np.stack([due.epoch_index, due.position]), axis=1)

    def history(self) -> dict[str, Any]:
        shapes = {"boundaries": self.boundaries, "batch sizes": self.order.sizes.tolist()}
        return {**shapes, **self.order.history(), "sort": None if self.sort else False}

    def __repr__(self) -> str:
        return f"boundaries={self.boundaries}" + "".join(f"; {count:,} {what}" for what, count in self.lost.items())


def whole_batches(buckets: Buckets, row_specs: Iterable[dict[str, Spec]], filler: Mapping[str, Any]) -> list[BatchForm]:
    """Returns the form of a whole batch of each bucket, given the shape of each one's rows."""
    sizes = buckets.order.sizes.tolist()
    return [BatchForm(size, size, with_mask(spec, "mask"), filler) for size, spec in zip(sizes, row_specs, strict=True)]
