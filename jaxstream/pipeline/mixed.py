"""Weighted mixtures of rows, or of batches step by step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces, under
from jaxstream.order.arrays import groups, matches
from jaxstream.order.mixture import MixtureOrder
from jaxstream.order.ramp import Ramp
from jaxstream.order.streammixture import StreamMixtureOrder
from jaxstream.pipeline.agreement import check_agree, check_rows_agree, mismatch_of
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, ParentSpan, Places, Specs, distinct
from jaxstream.pipeline.traits import Timing, Traits, joined
from jaxstream.pipeline.visits import orders
from jaxstream.sources.fields import Spec
from jaxstream.storage.pool import each

_AT_ONCE = 8  # Sources that are planned side by side. Each holds the blocks that it is loading.
_SOURCE_ID = {"source_id": Spec((), np.dtype(np.int32))}


@dataclass(frozen=True, eq=False, repr=False)
class Mixed(Node):
    """When a finite mixture is repeated, its finite sources start a new epoch and its endless ones carry on.

    The schedule's keys are positions, or if `sizes` is given, steps of batches of those sizes.
    """

    names: tuple[str, ...]
    schedule: Mapping[int, list[Fraction]]
    stop: str
    seed: int | None
    sizes: Ramp | None
    streams: int | None

    def __post_init__(self) -> None:
        if not self.parent.traits.batched:
            check_rows_agree(self.sources, "source")
            return
        used = {name: source for name, source in self.sources.items() if source.end}
        specs = {name: source.specs() for name, source in used.items()}
        # Buckets and schedules give a source several shapes, and those need not be the same ones in every source.
        varied = any(source.traits.bucketed or len(specs[name]) > 1 for name, source in used.items())
        check_agree({name: listed[0] for name, listed in specs.items()}, shapes=not varied, what="source")

    @property
    def sources(self) -> dict[str, Node]:
        return dict(zip(self.names, self.parents, strict=True))

    @cached_property
    def order(self) -> MixtureOrder | StreamMixtureOrder:
        schedule = dict(self.schedule)
        if self.sizes is not None:
            schedule = {self.sizes.position(step): weights for step, weights in schedule.items()}
        if self.streams is not None:
            _check_periods(list(self.schedule), list(schedule), self.streams)
            return StreamMixtureOrder(schedule, self.streams, self.seed or 0)
        return MixtureOrder([source.size for source in self.parents], schedule, self.stop, self.seed)

    @cached_property
    def _totals(self) -> list[int]:
        """How many positions of each source an epoch takes."""
        return self.order.totals.tolist()

    @cached_property
    def size(self) -> int | None:
        return self.order.length

    def specs(self, within: range | None = None) -> Specs:
        if not self.parent.traits.batched:
            return distinct(spec | _SOURCE_ID for source in self.parents if source.end for spec in source.specs())
        if within is None:
            used = (source for source, total in zip(self.parents, self._totals, strict=True) if total)
            listed = [spec for source in used for spec in source.specs()]
        else:
            listed = super().specs(within)
        return distinct(
            {**spec, "source_id": Spec(next(iter(spec.values())).shape[:1], np.dtype(np.int32))} for spec in listed
        )

    def plan(self, places: Places) -> Pieces:
        numbers, ranks = self.order.at(places.position)

        def planned(group: tuple[int, Array]) -> tuple[Array, Pieces]:
            number, members = group
            source = self.parents[number]
            inner = places[members].moved(ranks[members])
            if self.size is not None and source.size is None:  # An endless source runs on through the epochs.
                position = inner.position + inner.order_epoch * self._totals[number]
                zeros = np.zeros_like(position)
                inner = replace(inner, position=position, epoch=zeros, order_epoch=zeros)
            return members, _labelled(source.plan(inner), self.names[number], number)

        return Pieces.interleave(each(planned, groups(numbers), concurrent=self._fetches_to_plan, most=_AT_ONCE))

    @cached_property
    def _fetches_to_plan(self) -> bool:
        """Whether planning a source waits for its blocks from a store, so that the sources are planned side by side."""
        corpora = (corpus for source in self.parents if not source.traits.raw for corpus in source.traits.corpora)
        return self.streams is not None and any(corpus.tape.remote for corpus in corpora)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        parts = []
        for number, span in enumerate(self._spans(*self.order.bounds(start, stop))):
            inner = source[len(span.name) + 1 :]
            if under(span.name, inner) != source or inner not in span.parent.traits.layouts:
                continue
            if self.size is None or span.parent.size is not None:
                hits = span.parent.look_up(query, inner, epochs, span.start, span.stop)
            else:
                hits = _in_endless_source(span, self._totals[number], query, inner, epochs)
            parts.append(hits.at(self.order.position(number, hits.position)))
        return Hits.join(parts)

    def history(self, count: int) -> Any:
        epochs, rest = self.in_epochs(count - 1)
        sources: dict[str, dict[str, Any]] = {}
        spans = self._spans(*self.order.bounds(0, rest + 1))
        for number, (span, total) in enumerate(zip(spans, self._totals, strict=True)):
            if span.stop or (epochs and total):
                reached = min(epochs * (span.parent.size or total) + span.stop, LIMIT)
                sources[span.name] = {"source_id": number, "of": span.parent.history(reached)}
                if epochs:
                    sources[span.name]["length"] = span.parent.size
        if list(sources) == [self.names[0]] and not epochs:  # So a run on one source can become a mixture later.
            return sources[self.names[0]]["of"]
        periods = self.order.history(count, list(self.names))
        return {"mixture": periods, "seed": self.seed, "sources": sources, **self.wrapped(count)}

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        """By streams, the spans have the right lengths, but each stream's own ends lie a few turns to either side."""
        return self._spans(self.order.counts(start), self.order.counts(stop))

    def _spans(self, starts: Array, stops: Array) -> list[ParentSpan]:
        listed = zip(self.parents, starts.tolist(), stops.tolist(), self.names, strict=True)
        return [ParentSpan(source, start, stop, name=name, interrupts=True) for source, start, stop, name in listed]

    @cached_property
    def traits(self) -> Traits:
        used = [
            source.traits if total == self.end else source.traits.scattered()
            for source, total in zip(self.parents, self._totals, strict=True)
            if total
        ]
        whole = joined([source.traits for source in self.parents], used, self.names)
        scheduled = self.sizes is not None and len(self.schedule) > 1
        return replace(
            whole,
            source_ids=frozenset(pair for pair in enumerate(self.names) if self._totals[pair[0]]),
            never_read=whole.never_read or _never_read(self),
            filler={**self.parent.traits.filler, "source_id": -1},
            mismatch="" if whole.batched else whole.mismatch or mismatch_of(self.sources, "source"),
            streams=self.streams or 1,
            timings=(*whole.timings, _ScheduledSteps(self)) if scheduled else whole.timings,
        )

    def __repr__(self) -> str:
        more = ", ..." if len(self.names) > 8 else ""
        streams = f", streams={self.streams}" if self.streams else ""
        return f"mix({', '.join(self.names[:8])}{more}{streams})"


class _ScheduledSteps(Timing):
    """The periods of a mixture of rows must begin at the steps that its schedule names."""

    def _misplaced(self, sizes: Ramp) -> list[int]:
        return [step for step in self.owner.schedule if sizes.position(step) != self.owner.sizes.position(step)]

    def check_sizes(self, sizes: Ramp) -> None:
        for step in self._misplaced(sizes):
            raise ValueError(
                f"the mixture's batch_size puts step {step} at row {self.owner.sizes.position(step)}, but batches of "
                f"{sizes} put it at row {sizes.position(step)}; give mix() and batch() the same size, or give mix() "
                "batch_size=1 and a schedule that counts rows"
            )

    def check_unmoved(self) -> None:
        if self.shifted or self.scattered:
            rules.refuse(
                "moved-rows",
                f"the schedule of {self.owner!r} counts its own rows, which are then moved, so its periods do not "
                "begin at the steps that it names; split, shuffle and mix the sources first, and give the schedule to "
                "the last mixture",
            )

    def under_seq_len(self, sizes: Ramp, taken: Ramp) -> dict[str, Any]:
        if not self._misplaced(taken):
            return {}
        self.check_sizes(sizes)
        return {"sizes": taken}


def _check_periods(steps: list[int], positions: list[int], streams: int) -> None:
    for step, position in zip(steps, positions, strict=True):
        if position % streams:
            raise ValueError(
                f"the period at {step} would begin at row {position}, which is not a multiple of the {streams} "
                "streams; begin it where all the streams have had as many turns"
            )


def _labelled(pieces: Pieces, name: str, number: int) -> Pieces:
    """Returns the pieces as those of that source of a mixture. A batch's filler rows are its source's too."""
    uses = tuple(replace(use, name=under(name, use.name), source_id=number) for use in pieces.uses)
    return replace(pieces, uses=uses).with_forms(
        lambda form: replace(form, spec=form.spec | _SOURCE_ID, filler={**form.filler, "source_id": number})
    )


def _in_endless_source(span: ParentSpan, total: int, query: Query, source: str, epochs: Array) -> Hits:
    """Looks in an endless source, of which each epoch of a finite mixture takes the next `total` positions."""
    start = int(epochs.min()) * total + span.start
    stop = int(epochs.max()) * total + span.stop
    hits = span.parent.look_up(query, source, np.zeros(1, np.int64), start, stop)
    epoch, position = np.divmod(hits.position, max(total, 1))
    by_epoch = np.argsort(epochs)
    which, found = matches(epochs[by_epoch], epoch)
    return hits.where(which)._replace(epoch_index=by_epoch[found], position=position[which])


def _never_read(mixture: Mixed) -> str:
    """Returns a sentence on a source of which the mixture ends too soon to read the same rows in every epoch."""
    if mixture.size is None or mixture.stop == "all":
        return ""
    last_weights = mixture.order.weights[-1]
    for span, weight in zip(mixture.spans(0, mixture.size), last_weights, strict=True):
        ends = f"{mixture!r} ends after {mixture.size} {'steps' if span.parent.traits.batched else 'rows'}"
        if weight and not span.stop:
            return f"{ends}, before source {span.name!r} has a turn"
        if weight and span.parent.size is not None:
            whole = _reach(span.parent, span.parent.size)
            read = _reach(span.parent, span.stop)
            # The rounding of the shares may leave out a row or two of a large source.
            if whole - read > min(whole // 50, 2):
                return f"{ends}, so every epoch would read only the same {read} of the {whole} in source {span.name!r}"
    return ""


def _reach(source: Node, count: int) -> int:
    """Returns how far the first `count` positions go into the orders below that are the same in every epoch."""
    stops: dict[Node, int] = {}
    for visit in orders(source, count):
        if visit.node.traits.reshuffle is None:
            stops[visit.node] = max(visit.stop, stops.get(visit.node, 0))
    return sum(stops.values())
