"""`Rows`: the one type that every row transformation takes and gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.gather.gather import Gather
from jaxstream.order.ramp import Ramp
from jaxstream.order.shares import split_ranges
from jaxstream.pipeline.advice import warn_of_straddling
from jaxstream.pipeline.batch import Batched
from jaxstream.pipeline.batches import Batches
from jaxstream.pipeline.definition import Definition
from jaxstream.pipeline.lengths import Shortened
from jaxstream.pipeline.map import Mapped
from jaxstream.pipeline.maskfield import marked
from jaxstream.pipeline.node import Places
from jaxstream.pipeline.sample import Sampled, Split
from jaxstream.samplers.blocks import BlockShuffle, GroupShuffle, WholeBlockShuffle
from jaxstream.samplers.plain import RandomSampler
from jaxstream.samplers.sampler import Sampler


class Rows(Definition):
    """A sequence of rows, any of which is computed on demand: `rows[i]`, `len(rows)`. Methods return new rows."""

    def _epoch_size(self, action: str) -> int:
        if self._node.size is None:
            raise ValueError(f"cannot {action} endless rows; {action} them before repeat()")
        return self._node.size

    def shuffle(self, seed: int) -> "Rows":
        """A uniform shuffle, new in each epoch of a later `repeat`. O(1) time and memory a row."""
        return self.sample(RandomSampler(self._epoch_size("shuffle"), seed=seed))

    def shuffle_blocks(self, seed: int, *, streams: int, block: int | None = None) -> "Rows":
        """A shuffle that needs few requests: `streams` readers take turns, each going through shuffled blocks.

        With `streams` equal to the global batch size, a batch draws on that many blocks, and a host fetches only
        its own. A block is `block` neighbouring rows: by default 256, a row group of a Parquet file, or a
        block of `packed(block=)`.
        """
        size, edges = self._epoch_size("shuffle"), self._node.group_edges
        if block is None and isinstance(edges, range):
            return self.sample(WholeBlockShuffle(size, seed=seed, streams=streams, block=edges.step, first=edges.start))
        if block is None and edges is not None:
            return self.sample(GroupShuffle(size, seed=seed, streams=streams, edges=edges))
        block = 256 if block is None else checks.integer("block", block, 1)
        return self.sample(BlockShuffle(size, seed=seed, streams=streams, block=block))

    def sample(self, sampler: Any) -> "Rows":
        """The rows that a sampler picks, in its order. Takes anything that `Sampler.wrap` does, too."""
        size = self._epoch_size("sample")
        sampler = sampler if isinstance(sampler, Sampler) else Sampler.wrap(sampler, size)
        if sampler.num_records != size:
            raise ValueError(f"the sampler draws from {sampler.num_records} records, but there are {size} rows")
        return Rows(Sampled(self._node, sampler))

    def repeat(self, epochs: float | None = None) -> "Rows":
        """These rows `epochs` times over, or without end. 2.5 is two epochs and the first half of the third."""
        return Rows(self._repeated(epochs))

    def split(self, weights: Iterable[float]) -> list["Rows"]:
        """Views of contiguous parts, one per weight. Each holds the same rows in every epoch.

        Rows of tokens share documents, so to hold documents out, split the corpus instead.
        """
        spans = split_ranges(self._epoch_size("split"), weights)
        if sum(map(bool, spans)) > 1:
            warn_of_straddling(self._node)
        return [Rows(Split(self._node, span)) for span in spans]

    def map(self, fn: Callable[[Any], Any], *, on_error: str = "raise") -> "Rows":
        """`fn(row)` for each row. It must be a pure function, and give the same shapes and dtypes every time.

        With `on_error="mask"`, a row on which it raises is logged, and is a filler row in its batch.
        """
        return Rows(Mapped(self._node, fn, None, on_error))

    def random_map(
        self, fn: Callable[[Any, np.random.Generator], Any], seed: int, *, on_error: str = "raise"
    ) -> "Rows":
        """As `map`, but `fn(row, rng)`, with a generator that depends only on `seed`, epoch and position."""
        return Rows(Mapped(self._node, fn, checks.random_seed(seed), on_error))

    def batch(
        self,
        size: int | Mapping[int, int],
        *,
        seq_len: int | Mapping[int, int] | None = None,
        drop_remainder: bool = False,
        mask_field: str = "mask",
    ) -> Batches:
        """Global batches of `size` rows, or of {first step: size}.

        Filler rows complete the last batch, unless `drop_remainder` leaves it out. `seq_len`, a length or {first
        step: length}, is for windows and packed rows that are defined at the longest length. A step then takes whole
        rows and cuts each into equal parts, so the tokens come in one order whatever the schedule. `mask_field`
        names the field that is false in filler rows.

        >>> rows = js.windows(js.write_tokens(folder / "nine", [range(9)]), 4)
        >>> [batch["targets"].tolist() for batch in rows.batch({0: 2, 1: 1}, seq_len={0: 2, 1: 4})]
        [[[1, 2], [3, 4]], [[5, 6, 7, 8]]]
        """
        sizes, drop = Ramp(size), checks.flag("drop_remainder", drop_remainder)
        if seq_len is None:
            return Batches(marked(self._node, lambda rows: Batched(rows, sizes, drop), mask_field))
        lengths = Ramp(seq_len, "seq_len")
        return Batches(marked(self._node, lambda rows: Shortened(rows, sizes, lengths, drop), mask_field))

    def _gather(self, first: int, count: int) -> Gather:
        return Gather(self._node.plan(Places.first_epoch(np.arange(first, first + count))), count)

    def __getitem__(self, index: int) -> Any:
        return self._gather(checks.position("row", index, self._node.size), 1).items(np.arange(1))[0]

    def __iter__(self) -> Iterator[Any]:
        for first in range(0, self._node.end, 256):
            gather = self._gather(first, count := min(256, self._node.end - first))
            for place in np.arange(count)[:, None]:
                yield from gather.items(place)
