"""`windows`: rows cut from the concatenated documents."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.corpus.stretches import indexed_starts, is_scanned, starts_in
from jaxstream.gather.pieces import Pieces, SourceUse
from jaxstream.inspecting.answers import EPOCHS, check_answers_whole, sampled_rows
from jaxstream.layouts.base import MeasuredRows, TokenLayout, as_arguments, token_fields_for
from jaxstream.layouts.segments import MERGED, merged_by_bound
from jaxstream.layouts.streamed import streamed_tokens
from jaxstream.order.arrays import spread
from jaxstream.order.hashing import below, keyed
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import Census
from jaxstream.pipeline.node import Places
from jaxstream.pipeline.traits import OVERLAPS, Padding, Sharing, Timing, Traits
from jaxstream.samplers.blocks import deal
from jaxstream.storage.pool import each
from jaxstream.streams.stream import Stream
from jaxstream.tokenizing.vocabulary import Vocabulary


def windows(
    corpus: Corpus | Stream,
    seq_len: int,
    *,
    pad_id: int | None = 0,
    stride: int | None = None,
    offset_seed: int | None = None,
    lanes: int | None = None,
    subwords: Vocabulary | None = None,
    max_segments: int | None = None,
    shift: bool = True,
) -> MeasuredRows:
    """Lays the documents end to end, and cuts the result into rows of `seq_len` tokens.

    In an epoch, every token but the very first is a target exactly once, and only the last row has padding. A cut may
    fall anywhere in a document. The rows come in the corpus's order, so shuffle them for training. There is no index
    to build, so the call costs the same for a corpus of any size. A corpus of prompts and answers is refused if a cut
    would part the two; use `packed` or `padded` for that.

    Args:
        corpus: The documents, from `prepare`, `write_tokens` or `open_tokens`, or a `stream` that has a tokenizer.
            The rows of a stream come shuffled and without end, and the last of each of its blocks has padding.
        seq_len: The length of each row.
        pad_id: The id that fills the unused slots. `None` takes the corpus's own.
        stride: How many tokens apart the rows start, by default `seq_len`. With a smaller one the rows overlap, and
            only each row's new targets weigh 1, which suits a sliding evaluation. It cannot go with `offset_seed` or
            `lanes`.
        offset_seed: If given, it seeds an offset by which the cuts move, anew in each epoch. That takes one more row,
            and pads the first row too, but no token is lost.
        lanes: Set this to the batch size, and row r of each step continues row r of the step before, as a model that
            carries state needs. Batch such rows without a shuffle.
        subwords: The corpus's `Vocabulary`, if its words are split with `@@`. It adds the field `subword_weights`, in
            which each piece of a word of m pieces weighs 1/m.
        max_segments: The highest segment id, for a kernel that needs a bound. The documents of a row that come after
            so many share the last segment, and `lost` counts them. No token moves.
        shift: If false, one field `tokens` takes the place of `inputs` and `targets`, and `weights` lines up with it.
            The rows then hold every token once. It is for losses that shift for themselves, and for models like BERT.

    Returns:
        Rows with five fields of `seq_len` values each.

            - `inputs` (int32) holds the tokens, and `targets` (int32) the token that follows each.
            - `weights` (float32) is 1 on each target to train on, and 0 on padding and under a loss mask.
            - `segment_ids` (int32) numbers the row's documents from 1, and is 0 on padding.
            - `positions` (int32) counts from 0 in each segment.

    Examples:
        >>> corpus = js.write_tokens(folder / "tiny", [[1, 2, 3], [4, 5, 6, 7]])
        >>> batch = js.windows(corpus, 4).batch(2)[0]
        >>> batch["targets"].tolist()
        [[2, 3, 4, 5], [6, 7, 0, 0]]
        >>> batch["segment_ids"].tolist()
        [[1, 1, 1, 2], [1, 1, 1, 0]]
    """
    if isinstance(corpus, Stream):
        options: dict[str, Any] = {"pad_id": pad_id, "max_segments": max_segments, "shift": shift}
        options |= {"stride": stride, "offset_seed": offset_seed, "lanes": lanes, "subwords": subwords}
        return streamed_tokens(corpus, windows, seq_len, options)
    max_segments = None if max_segments is None else checks.integer("max_segments", max_segments, 1)
    token_fields = token_fields_for(corpus, seq_len, pad_id, subwords, shift=shift, merge_after=max_segments)
    seq_len = checks.integer("seq_len", seq_len)
    stride = seq_len if stride is None else checks.integer("stride", stride, 1, seq_len)
    offset_seed = None if offset_seed is None else checks.random_seed(offset_seed)
    lanes = None if lanes is None else checks.integer("lanes", lanes, 1, 2**31)
    if stride < seq_len and (offset_seed, lanes) != (None, None):
        raise ValueError("stride makes rows overlap, so it cannot go with offset_seed or lanes")
    layout = Windows(tokens_of(corpus), token_fields, stride, offset_seed, lanes)
    with rules.inherited(corpus):
        epochs = 1 if offset_seed is None else EPOCHS
        check_answers_whole(layout, seq_len, epochs, "windows", "keep each document whole with js.packed or js.padded")
        return MeasuredRows(
            layout, {"documents": 0, "targets": 0} | merged_by_bound(layout.source, layout.merged, max_segments)
        )


class _Lanes(Timing):
    """Each row of a step must continue the same row of the step before."""

    def check_sizes(self, sizes: Ramp) -> None:
        lanes = self.owner.lanes
        if sizes.sizes.tolist() != [lanes]:
            raise ValueError(f"these windows have {lanes} lanes, so the batch size must be that, not {sizes}")

    def check_unmoved(self) -> None:
        if self.scattered:
            rules.refuse(
                "moved-rows",
                f"the rows of {self.owner!r} are shuffled or mixed, so a row no longer continues the one of the step "
                "before; batch lanes as they are, and mix the batches",
            )

    def under_seq_len(self, sizes: Ramp, taken: Ramp) -> dict[str, Any]:
        raise ValueError("seq_len cannot go with lanes: a row would not continue the one of the step before")


@dataclass(frozen=True, eq=False, repr=False)
class Windows(TokenLayout):
    stride: int
    offset_seed: int | None
    lanes: int | None

    @cached_property
    def _targets(self) -> int:
        return max(self.source.count - self.shift, 0)

    @cached_property
    def _moves(self) -> bool:
        """Whether the cuts move from epoch to epoch."""
        return self.offset_seed is not None and min(self.seq_len, self._targets) > 1

    @cached_property
    def size(self) -> int:
        after_the_first = -(-max(self._targets - self.seq_len, 0) // self.stride)
        return min(self._targets, 1) + after_the_first + self._moves

    @property
    def traits(self) -> Traits:
        full = not self._moves and (self.size - 1) * self.stride + self.seq_len == self._targets
        return replace(
            super().traits,
            lost={MERGED: self.merged} if self.merged else {},
            padding=Padding.NONE if full else Padding.LAST_ROW,
            hidden=frozenset([OVERLAPS] if self.stride < self.seq_len and self.size > 1 else []),
            timings=(_Lanes(self),) if self.lanes else (),
            sharing=Sharing.NEIGHBOURS,
        )

    def _offset(self, epochs: Array) -> Array:
        """Returns how far the cuts lie before the multiples of seq_len."""
        assert self.offset_seed is not None
        return 1 + below(keyed(self.offset_seed, "window offset", epochs), self.seq_len - 1)

    def _extent(self, windows: Array, epochs: Array) -> tuple[Array, Array]:
        """Returns each window's first token, and the end of its tokens less the `shift`."""
        if not self._moves:
            return windows * self.stride, np.minimum(windows * self.stride + self.seq_len, self._targets)
        # The offset costs one more row. It is never empty: the last cut leaves it at least one target.
        start = windows * self.seq_len - self._offset(epochs)
        last = np.where(windows == self.size - 1, self._targets, np.minimum(start + self.seq_len, self._targets - 1))
        return np.clip(start, 0, self._targets - 1), last

    def _slots(self, start: Array, last: Array) -> Array:
        """Returns the slots that windows fill. If there is room, the corpus's last token is an input with no target."""
        return np.minimum(last - start + self.shift * (last == self._targets), self.seq_len)

    @cached_property
    def merged(self) -> int:
        """How many documents share a segment with the one before, in the first epoch. Many rows are sampled."""
        if self.merge_after is None or not self.size:
            return 0
        sample = sampled_rows(self.source, self.size, self.seq_len)
        counts = each(self._merged_in, sample, concurrent=self.source.tape.remote)
        return -(-sum(counts) * self.size // sum(map(len, sample)))

    def _merged_in(self, windows: range) -> int:
        start, last = self._extent(np.arange(windows.start, windows.stop), np.zeros(len(windows), np.int64))
        stop = start + self._slots(start, last)
        if is_scanned(self.source):
            starts = starts_in(self.source, int(start[0]), self.source.read(start[:1], stop[-1:] - start[:1]))
        else:
            (starts,) = indexed_starts(self.source, start[:1], stop[-1:])
        starts = np.unique(starts)  # An empty document is no segment.
        segments = 1 + starts.searchsorted(stop) - starts.searchsorted(start, "right")
        assert self.merge_after is not None
        return int((segments - self.merge_after).clip(0).sum())

    def plan(self, places: Places) -> Pieces:
        windows = deal(places.position, self.size, self.lanes) if self.lanes else places.position
        start, last = self._extent(windows, places.order_epoch)
        return Pieces.of(
            SourceUse(self.source, self.token_fields, continuous=True),
            place=np.arange(len(places)),
            epoch=places.epoch,
            start=start,
            count=last - start + self.shift,
            slots=self._slots(start, last),
            unscored=(windows > 0) * (self.seq_len - self.stride),
        )

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        documents = query.documents
        hits = Hits.in_every_epoch(epochs, np.arange(len(documents)), documents)
        begin, end = (edge[hits.position] for edge in self.source.documents.bounds(documents))
        low = np.clip((begin - self.seq_len) // self.stride, 0, self.size)
        high = np.minimum(end // self.stride + 3, self.size)
        which, windows = spread(low, (high - low) * (end > begin))
        first, last = self._extent(windows, epochs[hits.epoch_index[which]])
        held = (first < end[which]) & (last + self.shift > begin[which])
        positions = deal(windows[held], self.size, self.lanes, inverse=True) if self.lanes else windows[held]
        return hits.where(which[held]).at(positions)

    def _options(self) -> dict[str, Any]:
        stride = None if self.stride == self.seq_len else self.stride
        return {"stride": stride, "offset_seed": self.offset_seed, "lanes": self.lanes}

    def history(self, count: int) -> dict[str, Any]:
        return self.described("windows", **self._options())

    def census(self) -> Census:
        return Census("windows", self.size, self._targets, self.size * self.seq_len)

    def __repr__(self) -> str:
        return f"windows({self.source!r}, {self.seq_len}{as_arguments(self._options() | self.field_options)})"
