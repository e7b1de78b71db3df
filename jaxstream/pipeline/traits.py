"""What later calls have to know of some rows or batches. Each node passes its parent's on, or edits them."""

import enum
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import under
from jaxstream.order.ramp import Ramp
from jaxstream.sources.source import Source

FILLER_ROWS = "filler rows"
MASKED_ROWS = "masked rows"
MASKED_SLOTS = "masked documents"
OVERLAPS = "the targets that overlapping windows repeat"


def not_for_streams(what: str) -> str:
    """Returns the reason to refuse something that a stream of raw data cannot do."""
    return (
        f"{what} cannot work on a stream, which is shuffled, has no end and counts nothing beforehand; where you need "
        "it, make a corpus with js.prepare, or open the files with js.records"
    )


class Sharing(enum.IntEnum):
    """Which rows may hold the same document or record."""

    NONE = 0
    NEIGHBOURS = 1
    ANY = 2


class Padding(enum.IntEnum):
    """Which rows of a layout have slots with no target."""

    NONE = 0
    LAST_ROW = 1
    ANY = 2


class Reshuffle(NamedTuple):
    """An order that is new in each epoch. It keeps `unit` rows together, and reads best if `stretch` rows stay so."""

    seed: int
    unit: int = 1
    stretch: int = 1


@dataclass(frozen=True, eq=False)
class Timing(ABC):
    """The need of some rows to fall at certain places in the batches. `owner` is the node that laid them out so."""

    owner: Any
    shifted: bool = False
    """Whether the rows have been moved from their positions since."""
    scattered: bool = False
    """Whether they have been moved from their neighbours."""

    @abstractmethod
    def check_sizes(self, sizes: Ramp) -> None:
        """Raises if batches of these sizes would put the rows in other places."""

    @abstractmethod
    def check_unmoved(self) -> None:
        """Refuses the rows if they have been moved in a way that defeats their purpose."""

    @abstractmethod
    def under_seq_len(self, sizes: Ramp, taken: Ramp) -> dict[str, Any]:
        """Returns the fields of the owner to change, for batches of `sizes` that each use up only `taken` rows."""


@dataclass(frozen=True, eq=False)
class Traits:
    # Where the data comes from.
    layouts: Mapping[str, Sequence[Any]]
    """The layouts below, by their sources' names in mixtures. Outside one, the name is empty."""
    sources: Sequence[Source] = ()
    """What the layout reads, if only one is below. If there are several sources, they are parallel."""
    corpora: Sequence[Tokens] = ()
    """Those of `sources` that hold tokens."""
    all_tokens: bool = False
    """Whether every layout below reads tokens."""
    source_ids: frozenset[tuple[int, str]] = frozenset()
    """Each value of the field `source_id`, with the name of the source that it stands for."""
    raw: tuple[Any, ...] = ()
    """The `StreamRows` below, if streams of raw data are read."""
    jumps: tuple[int, ...] = ()
    """If there are such streams, the steps at which a row of the batch may go on in another place of them."""
    one_hosts: bool = False
    """Whether the rows are one host's share of a larger order."""
    lost: Mapping[str, int] = field(default_factory=dict)
    """Counts of what each epoch leaves out, each under the words that describe it."""
    never_read: str = ""
    """If every epoch leaves out the same rows of a source, a sentence that says so."""

    # The fields.
    filler: Mapping[str, Any] = field(default_factory=dict)
    """What filler rows hold, in the fields where that is not zero."""
    mask_field: str = "mask"
    """The field of a batch that marks its real rows."""
    weights: frozenset[str] = frozenset()
    """The fields of weights that the layouts make, whether or not they have been kept."""
    marks: frozenset[str] = frozenset()
    """The fields that show which slots count: those weights, or what a function has made of them."""
    segmented: bool = False
    """Whether a row may hold several documents, so that masking one leaves the row real."""
    padding: Padding = Padding.NONE
    """Which rows of the layout have padding, if only one is below."""
    hidden: frozenset[str] = frozenset()
    """What the batches hold that must not count in a loss: some of `FILLER_ROWS` and the three constants after it."""
    mismatch: str = ""
    """If rows of several shapes have been joined, the error that batching them gives."""

    # The order.
    batched: bool = False
    bucketed: bool = False
    block_starts: range | None = None
    """If the rows are made in blocks of one size, where those start. Rows may come before the first."""
    block_edges: Array | None = None
    """If they are read in blocks of any sizes: 0, and then where each block ends."""
    streams: int | None = None
    """If positions this far apart are read together, their distance. A mixture that is not by streams has 1."""
    reshuffle: Reshuffle | None = None
    timings: tuple[Timing, ...] = ()
    sharing: Sharing = Sharing.NONE
    repeat_tests: tuple[Callable[[], bool], ...] = ()
    """If one of these returns true, `sharing` is really `ANY`. They take some work, so only a split calls them."""

    # Users' functions.
    functions: tuple[Callable[..., Any], ...] = ()
    """Those that the rows have been through."""
    random: bool = False
    """Whether one of them draws random numbers."""
    seeds: frozenset[int] = frozenset()
    """The seeds of those whose generators are keyed by these same positions."""

    def has_own_marks(self) -> bool:
        """Returns whether a function has made a field other than the weights that shows which slots count."""
        return bool(self.marks - self.weights)

    def edges(self, end: int) -> Array | None:
        """Returns the edges of the blocks, of whichever kind they are, for `end` rows."""
        starts = self.block_starts
        if starts is None:
            return self.block_edges
        return np.union1d(np.arange(starts.start, starts.stop, starts.step), [0, end])

    def shifted(self, offset: int) -> "Traits":
        """Returns the traits of these rows when all their positions change by `offset`."""
        moved = replace(self, block_starts=None, block_edges=None)
        if not offset:
            return moved
        return replace(moved, timings=tuple(replace(each, shifted=True) for each in self.timings), seeds=frozenset())

    def scattered(self) -> "Traits":
        """Returns the traits of these rows when they are moved from their neighbours."""
        timings = tuple(replace(each, scattered=True) for each in self.timings)
        return replace(self.shifted(1), streams=None, timings=timings)


def joined(parts: Sequence[Traits], used: Sequence[Traits], names: Sequence[str]) -> Traits:
    """Returns the traits of rows or batches that come from several named `parts`, of which only the `used` give any."""
    layouts: dict[str, list[Any]] = {}
    for name, part in zip(names, parts, strict=True):
        for inner, found in part.layouts.items():
            layouts.setdefault(under(name, inner), []).extend(found)
    used = used or parts[:1]
    lost: Counter[str] = Counter()
    for part in used:
        lost.update(part.lost)
    return Traits(
        layouts={name: list(dict.fromkeys(found)) for name, found in layouts.items()},
        all_tokens=all(part.all_tokens for part in parts),
        source_ids=frozenset().union(*(part.source_ids for part in used)),
        raw=tuple(dict.fromkeys(rows for part in parts for rows in part.raw)),
        one_hosts=any(part.one_hosts for part in parts),
        lost=lost,
        never_read=max(part.never_read for part in used),
        filler=used[0].filler,
        mask_field=used[0].mask_field,
        weights=frozenset().union(*(part.weights for part in used)),
        marks=frozenset.intersection(*(part.marks for part in used)),
        segmented=any(part.segmented for part in used),
        hidden=frozenset().union(*(part.hidden for part in used)),
        mismatch=max(part.mismatch for part in used),
        batched=used[0].batched,
        streams=used[-1].streams,
        bucketed=any(part.bucketed for part in used),
        reshuffle=max(filter(None, (part.reshuffle for part in used)), key=lambda each: each.stretch, default=None),
        timings=tuple(timing for part in used for timing in part.timings),
        sharing=max(part.sharing for part in used),
        repeat_tests=tuple(dict.fromkeys(test for part in used for test in part.repeat_tests)),
        functions=tuple({id(fn): fn for part in used for fn in part.functions}.values()),
        random=any(part.random for part in used),
        seeds=frozenset().union(*(part.seeds for part in used)),
    )
