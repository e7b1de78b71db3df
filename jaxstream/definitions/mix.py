"""`mix`: weighted mixtures of rows, or of batches step by step."""

import logging
from collections.abc import Mapping
from fractions import Fraction
from typing import TypeVar, cast

from jaxstream import checks, rules
from jaxstream.definitions.batches import Batches
from jaxstream.definitions.definition import node_of
from jaxstream.definitions.rows import Rows
from jaxstream.inspecting.joining import check_tokenizers
from jaxstream.inspecting.shares import check_shares
from jaxstream.order.ramp import Ramp
from jaxstream.order.shares import exact_weight, normalised
from jaxstream.pipeline.mixed import Mixed
from jaxstream.pipeline.node import Node

MAX_SOURCES = 4096
MAX_STREAMS_TIMES_SOURCES = 2**24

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
    streams: int | None = None,
) -> Kind:
    """Interleaves several sources in the proportions that their weights give.

    Each source is read in its own order, with no gap or repeat, so shuffle and repeat the sources before you mix them.
    Without a `seed`, the count from each source is always within 2 of its exact share. Mixing rows puts several sources
    in each batch, and mixing batches takes each whole step from one source.

    A source goes on from where it had got to, and its share is counted anew in each period of the `schedule`. Put the
    schedule on the last mixture before `batch`, and give a `seed` if its periods are short. A run that began with no
    mixture can become the first source of one. Records may differ in shape until `batch`.

    Args:
        sources: A dict from names to rows, or from names to batches, of at most 4,096. They must agree in their fields,
            dtypes and tokenizers. Add new sources at the end, so that `source_id` keeps its meaning.
        weights: A dict from those names to numbers, of which only the ratios matter. They count rows, or steps if the
            sources are batches.
        stop: `"first"` ends the mixture when a source would run out, and `"all"` goes on with the others.
        seed: Without one the pattern is regular, so a source can keep landing on the same host. A seed shuffles the
            pattern within each 4,096 rows, and the bound of 2 then holds at the end of each.
        schedule: Later weights, as `{first step: weights}`. A source that an entry leaves out weighs 0 in its period.
        batch_size: A `schedule` over rows needs this to turn its steps into rows. Give the `size` that `batch` will
            get, or 1 for a schedule that counts rows.
        streams: For endless rows that are read in blocks: the `streams` of their `shuffle_blocks`, which is best the
            batch size. Each row of a batch then follows one stream of each source, so a host reads only its own blocks.
            Each stream keeps within 4 of the shares, `seed` decides where they round, and a period must begin at a
            multiple of this many rows. If a source reads a `stream`, the default is that stream's.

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
    schedule = schedule or {}
    if not isinstance(schedule, Mapping):
        raise TypeError(f"schedule must be a dict, as in {{first step: weights}}, not {schedule!r:.60}")
    periods = {0: weights} | {checks.integer("a period's first step", step, 1): schedule[step] for step in schedule}
    shares = {step: _shares(sources, period) for step, period in periods.items()}
    for name in sources:
        if not any(name in period for period in periods.values()):
            raise ValueError(f"source {name!r} has no weight; give it one, or 0 to leave it out")
    stop = checks.choice("stop", stop, ("first", "all"))
    seed = None if seed is None else checks.random_seed(seed)
    if kind is Batches and batch_size is not None:
        raise ValueError("batch_size is for mixtures of rows; these sources are batched already")
    if kind is Rows and schedule and batch_size is None:
        raise ValueError("a schedule counts in steps, so mix() needs the batch_size; pass 1 to count in rows")
    sizes = None if batch_size is None or batch_size == 1 else Ramp(batch_size)
    nodes = {name: node_of(source) for name, source in sources.items()}
    with rules.inherited(*sources.values()):
        for name, node in nodes.items():
            has_a_mixture = node.traits.source_ids or "source_id" in node.traits.filler
            if any("source_id" in spec for spec in node.specs()) and not has_a_mixture:
                raise ValueError(f"source {name!r} has a field 'source_id', the name that mix gives its own; rename it")
        if streams is None and kind is Rows:
            streams = next((node.traits.streams for node in nodes.values() if node.traits.raw), None)
        if streams is not None:
            streams = checks.integer("streams", streams, 1, MAX_STREAMS_TIMES_SOURCES // len(nodes))
            _check_streams(nodes, streams)
        mixture = Mixed(tuple(nodes.values()), tuple(nodes), shares, stop, seed, sizes, streams)
        check_tokenizers({name: nodes[name] for _, name in sorted(mixture.traits.source_ids)}, "source")
        check_shares(mixture)
        _advise_streams(mixture)
        return cast(Kind, kind(mixture))


def _check_streams(sources: Mapping[str, Node], streams: int) -> None:
    for name, source in sources.items():
        own = source.traits.streams
        if source.traits.batched:
            raise ValueError("streams is for mixtures of rows; these sources are batched already")
        if source.size is not None:
            raise ValueError(f"source {name!r} ends, and a mixture by streams needs endless ones; repeat() it")
        if own not in (None, streams):
            has = "is a mixture with no streams" if own == 1 and source.traits.source_ids else f"has {own} streams"
            raise ValueError(f"source {name!r} {has}, but the mixture has {streams}; give them all the same streams")


def _advise_streams(mixture: Mixed) -> None:
    """Says so if the rows of sources that are read in streams are about to be dealt to every host."""
    used = [mixture.parents[number] for number, _ in mixture.traits.source_ids]
    counts = {source.traits.streams for source in used} - {None, 1}
    endless = all(source.size is None for source in mixture.parents)
    if counts and endless and len(used) > 1 and mixture.streams is None and not mixture.traits.batched:
        log.warning(
            "the sources of %r are read in blocks, and without streams every host reads every block; for a new run, "
            "give mix() streams=%d, and each source's shuffle_blocks the same",
            mixture,
            max(filter(None, counts)),
        )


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
