"""`mix`: weighted mixtures of rows, or of batches step by step."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeVar, cast

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces, under
from jaxstream.order.arrays import groups, matches
from jaxstream.order.mixture import MixtureOrder
from jaxstream.order.ramp import Ramp
from jaxstream.order.shares import exact_weight, normalised
from jaxstream.pipeline.advice import warn_of_tokenizers
from jaxstream.pipeline.agreement import check_agree, check_rows_agree
from jaxstream.pipeline.batches import Batches
from jaxstream.pipeline.definition import node_of
from jaxstream.pipeline.node import Hits, Node, Places, Query, Usage, distinct, scaled
from jaxstream.pipeline.rows import Rows
from jaxstream.sources.fields import Spec

MAX_SOURCES = 4096
_SOURCE_ID = {"source_id": Spec((), np.dtype(np.int32))}

Weights = Mapping[str, float]
Kind = TypeVar("Kind", Rows, Batches)

log = logging.getLogger("jaxstream")


def mix(
    sources: Mapping[str, Kind],
    weights: Weights,
    *,
    stop: str = "first",
    seed: int | None = None,
    schedule: Mapping[int, Weights] | None = None,
    batch_size: int | Mapping[int, int] | None = None,
) -> Kind:
    """Interleaves several sources in the proportions that their weights give.

    Each source is read in its own order, with no gap or repeat, so shuffle and repeat the sources before you mix them.
    Without a `seed`, the count from each source is always within 2 of its exact share. Mixing rows puts several sources
    in each batch, and mixing batches takes each whole step from one source.

    Args:
        sources: A dict from names to rows, or from names to batches, of at most 4,096. They must agree in their fields
            and dtypes. Add new sources at the end, so that `source_id` keeps its meaning.
        weights: A dict from those names to numbers, of which only the ratios matter. They count rows, or steps if the
            sources are batches.
        stop: `"first"` ends the mixture when a source would run out, and `"all"` goes on with the others.
        seed: Without one the pattern is regular, so a source can keep landing on the same host. A seed shuffles the
            pattern within blocks of 4,096, and the bound of 2 then holds at the ends of blocks.
        schedule: Later weights, as `{first step: weights}`. A source that a stage leaves out weighs 0 there.
        batch_size: A `schedule` over rows needs this to turn its steps into rows. Give the `size` that `batch` will
            get, or 1 for a schedule that counts rows.

    Returns:
        Rows or batches, as the sources are, with one more field. `source_id` is the place of each row's source in
            `sources`. The filler rows that `batch` adds afterwards have -1.

    Examples:
        >>> web, code = (js.records({"x": np.arange(100)}).repeat() for _ in range(2))
        >>> rows = js.mix({"web": web, "code": code}, {"web": 3, "code": 1})
        >>> rows.batch(8)[0]["source_id"].tolist()
        [0, 1, 0, 0, 0, 1, 0, 0]
    """
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) and name for name in sources):
        raise TypeError("sources must be a dict from names to rows, or from names to batches")
    checks.integer("the number of sources", len(sources), 1, MAX_SOURCES)
    first = next(iter(sources))
    kind = Batches if isinstance(sources[first], Batches) else Rows
    for name, source in sources.items():
        if not isinstance(source, Rows | Batches):
            raise TypeError(f"source {name!r} is a {type(source).__name__}, not rows or batches")
        if not isinstance(source, kind):
            raise TypeError(f"sources {first!r} and {name!r} must both be rows or both be batches")
        node = node_of(source)
        if any("source_id" in spec for spec in node.specs) and not any(isinstance(n, Mixed) for n in node.walk()):
            raise ValueError(f"source {name!r} has a field 'source_id', the name that mix gives its own; rename it")
    if not isinstance(schedule := schedule or {}, Mapping):
        raise TypeError(f"schedule must be a dict, as in {{first step: weights}}, not {schedule!r:.60}")
    stages = {0: weights} | {checks.integer("a later stage's first step", step, 1): schedule[step] for step in schedule}
    shares = {step: _shares(sources, stage) for step, stage in stages.items()}
    for name in sources:
        if not any(name in stage for stage in stages.values()):
            raise ValueError(f"source {name!r} has no weight; give it one, or 0 to leave it out")
    stop = checks.choice("stop", stop, ("first", "all"))
    seed = None if seed is None else checks.random_seed(seed)
    if kind is Batches and batch_size is not None:
        raise ValueError("batch_size is for mixtures of rows; these sources are batched already")
    if kind is Rows and schedule and batch_size is None:
        raise ValueError("a schedule's stages are steps, so mix() needs the batch_size; pass 1 to count in rows")
    sizes = None if batch_size is None or batch_size == 1 else Ramp(batch_size)
    nodes = {name: node_of(source) for name, source in sources.items()}
    mixed = Mixed(nodes, shares, stop, seed, sizes, batched=kind is Batches)
    warn_of_tokenizers(nodes, "source")
    return cast(Kind, kind(mixed))


def _shares(sources: Mapping[str, Rows | Batches], weights: Weights) -> list[Fraction]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict keyed by the sources' names, not {weights!r:.60}")
    for name in weights:
        if name not in sources:
            raise ValueError(f"there is a weight for {name!r}, which is not among the sources {list(sources)}")
    exact = {name: exact_weight(f"the weight of source {name!r}", weights.get(name, 0)) for name in sources}
    for name, source in sources.items():
        if exact[name] and not source:
            raise ValueError(f"source {name!r} is empty, but its weight is {weights[name]}")
    return normalised(list(exact.values()))


class Mixed(Node):
    """When a finite mixture is repeated, its finite sources start a new epoch and its endless ones carry on.

    The schedule's keys are positions, or if `sizes` is given, steps of batches of those sizes.
    """

    def __init__(
        self,
        sources: Mapping[str, Node],
        schedule: dict[int, list[Fraction]],
        stop: str,
        seed: int | None,
        sizes: Ramp | None,
        batched: bool,
    ) -> None:
        self.names, self.parents, self._seed, self._batched = list(sources), list(sources.values()), seed, batched
        self._schedule, self._stop, self._sizes = schedule, stop, sizes
        self._stage_rows = {} if sizes is None else {step: sizes.position(step) for step in schedule}
        schedule = {self._stage_rows.get(key, key): weights for key, weights in schedule.items()}
        self._order = MixtureOrder([source.size for source in self.parents], schedule, stop, seed)
        self.size = self._order.length
        if not batched:
            check_rows_agree(sources, "source")
            return
        specs = {name: source.specs for name, source in sources.items() if source.end}
        # Bucketed sources have several shapes each, and theirs need not be the same ones.
        fixed = all(len(listed) == 1 for listed in specs.values())
        check_agree({name: listed[0] for name, listed in specs.items()}, shapes=fixed)

    @property
    def specs(self) -> list[dict[str, Spec]]:
        if not self._batched:
            return distinct(spec | _SOURCE_ID for source in self.parents if source.end for spec in source.specs)
        return distinct(
            {**spec, "source_id": Spec(next(iter(spec.values())).shape[:1], np.dtype(np.int32))}
            for source, total in zip(self.parents, self._order.totals, strict=True)
            if total
            for spec in source.specs
        )

    @property
    def filler(self) -> Mapping[str, Any]:
        return {**self.parent.filler, "source_id": -1}

    def shift(self, number: int) -> int | None:
        return 0 if self._order.totals[number] in (0, self.end) else None

    def drawn(self, start: int, stop: int) -> list[tuple[Node, int, int]]:
        low, high = (self._order.counts(position).tolist() for position in (start, stop))
        return list(zip(self.parents, low, high, strict=True))

    def source_ids(self) -> set[tuple[int, str]]:
        return set(enumerate(self.names))

    def retimed(self, sizes: Ramp, taken: Ramp) -> Node:
        parents, timing = [source.retimed(sizes, taken) for source in self.parents], self._sizes
        if any(taken.position(step) != row for step, row in self._stage_rows.items()):
            self._check_stages(sizes)
            timing = taken
        return self if timing is self._sizes and parents == self.parents else self._with(parents, timing)

    def _with(self, parents: Sequence[Node], sizes: Ramp | None) -> Node:
        sources = dict(zip(self.names, parents, strict=True))
        return Mixed(sources, self._schedule, self._stop, self._seed, sizes, self._batched)

    def check_shapes(self) -> None:
        super().check_shapes()
        check_rows_agree(dict(zip(self.names, self.parents, strict=True)), "source", batching=True)

    def check_batch(self, sizes: Ramp) -> None:
        for source, total in zip(self.parents, self._order.totals, strict=True):
            if total:
                source.check_batch(sizes)
        self._check_stages(sizes)

    def warn_if_moved(self, shifted: bool = False, scattered: bool = False) -> None:
        if any(self._stage_rows) and (shifted or scattered):
            log.warning(
                "the schedule of %r counts its own rows, which are then moved, so its stages do not begin at the steps "
                "that it names; split, shuffle and mix the sources first, and give the schedule to the last mixture",
                self,
            )
        super().warn_if_moved(shifted, scattered)

    def _check_stages(self, sizes: Ramp) -> None:
        for step, row in self._stage_rows.items():
            if sizes.position(step) != row:
                raise ValueError(
                    f"the mixture's batch_size puts step {step} at row {row}, but batches of {sizes} put it at row "
                    f"{sizes.position(step)}; give mix() and batch() the same size, or give mix() batch_size=1 and "
                    "a schedule that counts rows"
                )

    def plan(self, places: Places) -> Pieces:
        numbers, ranks = self._order.at(places.position)
        parts = []
        for number, members in groups(numbers):
            source, inner = self.parents[number], places[members].moved(ranks[members])
            if self.size is not None and source.size is None:
                inner = Places.first_epoch(
                    inner.position + inner.order_epoch * self._order.totals[number], inner.choice
                )
            parts.append((members, _labelled(source.plan(inner), self.names[number], number)))
        return Pieces.interleave(parts)

    def history(self, count: int) -> Any:
        epochs, rest = self.in_epochs(count - 1)
        counts = self._order.counts(rest + 1).tolist()
        sources: dict[str, dict[str, Any]] = {}
        for number, (name, source) in enumerate(zip(self.names, self.parents, strict=True)):
            total = int(self._order.totals[number])
            if counts[number] or (epochs and total):
                reached = min(epochs * (source.size or total) + counts[number], LIMIT)
                sources[name] = {"source_id": number, "of": source.history(reached)}
                sources[name].update({"length": source.size} if epochs else {})
        if list(sources) == self.names[:1] and not epochs:  # So a run on one source can become a mixture later.
            return sources[self.names[0]]["of"]
        stages = self._order.history(count, self.names)
        return {"mixture": stages, "seed": self._seed, "sources": sources, **self.wrapped(count)}

    def usage(self, count: int) -> Usage:
        epochs, rest = self.in_epochs(count)
        usage: Usage = Counter()
        parts = zip(
            self.names, self.parents, self._order.totals.tolist(), self._order.counts(rest).tolist(), strict=True
        )
        for name, source, total, last in parts:
            drawn = source.usage(last) + (scaled(source.usage(total), epochs) if epochs else Counter())
            usage.update({(under(name, inner), leaf): rows for (inner, leaf), rows in drawn.items()})
        return usage

    def layouts(self) -> dict[str, list[Any]]:
        pairs = zip(self.names, self.parents, strict=True)
        return {under(name, inner): leaves for name, source in pairs for inner, leaves in source.layouts().items()}

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        parts = []
        for number, (name, node) in enumerate(zip(self.names, self.parents, strict=True)):
            if source != name and not source.startswith(f"{name}/"):
                continue
            inner = source[len(name) + 1 :]
            if inner not in node.layouts():
                continue
            low, high = (int(self._order.counts(position)[number]) for position in (start, stop))
            if self.size is None or node.size is not None:
                hits = node.look_up(query, inner, epochs, low, high)
            else:  # An endless source runs on through the mixture's epochs.
                total = int(self._order.totals[number])
                span = int(epochs.min()) * total + low, int(epochs.max()) * total + high
                hits = node.look_up(query, inner, np.zeros(1, np.int64), *span)
                by_epoch = np.argsort(epochs)
                which, turn = matches(epochs[by_epoch], hits.position // max(total, 1))
                hits = hits.where(which)._replace(turn=by_epoch[turn], position=hits.position[which] % max(total, 1))
            parts.append(hits._replace(position=self._order.position(number, hits.position)))
        return Hits.join(parts)

    def __repr__(self) -> str:
        return f"mix({', '.join(self.names[:8])}{', ...' if len(self.names) > 8 else ''})"


def _labelled(pieces: Pieces, name: str, number: int) -> Pieces:
    """The pieces, as those of that source of a mixture. A batch's filler rows are its source's too."""
    tracks = tuple(replace(track, name=under(name, track.name), source_id=number) for track in pieces.tracks)
    return replace(pieces, tracks=tracks).reframed(
        lambda frame: replace(frame, spec=frame.spec | _SOURCE_ID, filler={**frame.filler, "source_id": number})
    )
