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
    """A sequence of examples, any of which is computed when it is asked for.

    Rows come from `windows`, `packed`, `padded`, `records`, `sequences`, `mix` and `concat`; do not call this class
    yourself. Each method returns new rows and leaves these as they are. The usual chain is `shuffle`, `repeat` and
    then `batch`.

    `rows[i]` gives one row, `len(rows)` counts them unless they are endless, and a `for` loop goes through them in
    order. A negative index is an error.

    Examples:
        >>> rows = js.records({"x": np.arange(10)})
        >>> len(rows), int(rows[3]["x"])
        (10, 3)
        >>> rows.shuffle(seed=0).repeat().batch(4)[1_000_000]["x"].shape
        (4,)
    """

    def _epoch_size(self, action: str) -> int:
        if self._node.size is None:
            raise ValueError(f"cannot {action} endless rows; {action} them before repeat()")
        return self._node.size

    def shuffle(self, seed: int) -> "Rows":
        """Returns the same rows in a random order, which is new in each epoch of a later `repeat`.

        The shuffle covers all the rows, and keeps no buffer or table, so it costs the same for any number of them. The
        rows must be finite, so shuffle before an endless `repeat`.

        Args:
            seed: Decides the order. It is an integer from 0 to 2**64 - 1, and must be the same on every host.

        Examples:
            >>> rows = js.records(range(5)).shuffle(seed=0)
            >>> list(rows.repeat(2))
            [1, 2, 0, 3, 4, 3, 1, 0, 2, 4]
        """
        return self.sample(RandomSampler(self._epoch_size("shuffle"), seed=seed))

    def shuffle_blocks(self, seed: int, *, streams: int, block: int | None = None) -> "Rows":
        """Returns the same rows in a random order that keeps neighbours together, so that it needs few reads.

        Use this in place of `shuffle` for object stores, Parquet files and `packed(block=)`. The rows are cut into
        blocks, and the blocks are shuffled, anew in each epoch. Then several streams take turns to give a row, each
        going through its own blocks one after another.

        Args:
            seed: Decides the order.
            streams: How many blocks are being read at any time. If it is the global batch size, each row of a batch
                nearly always comes from another block, so that a host fetches little but its own blocks.
            block: The number of neighbouring rows in a block. By default a block is a row group of a Parquet file
                (which is then shuffled inside too), a block of `packed(block=)`, or otherwise 256 rows.

        Examples:
            >>> list(js.records(range(8)).shuffle_blocks(seed=0, streams=2, block=4))
            [3, 7, 4, 0, 5, 1, 6, 2]
        """
        size = self._epoch_size("shuffle")
        if block is None and (own := self._node.block_starts) is not None:
            return self.sample(WholeBlockShuffle(size, seed=seed, streams=streams, block=own.step, first=own.start))
        if block is None and (edges := self._node.group_edges) is not None:
            return self.sample(GroupShuffle(size, seed=seed, streams=streams, edges=edges))
        block = 256 if block is None else checks.integer("block", block, 1)
        return self.sample(BlockShuffle(size, seed=seed, streams=streams, block=block))

    def sample(self, sampler: Any) -> "Rows":
        """Returns the rows that a sampler picks, in its order. Each epoch of a later `repeat` is the sampler's next.

        Args:
            sampler: A `Sampler` over as many records as there are rows here, or anything that `Sampler.wrap` takes.

        Examples:
            >>> rows = js.records(["a", "b", "c"])
            >>> list(rows.sample(js.SubsetSampler(3, indices=[2, 0])))
            ['c', 'a']
        """
        size = self._epoch_size("sample")
        sampler = sampler if isinstance(sampler, Sampler) else Sampler.wrap(sampler, size)
        if sampler.num_records != size:
            raise ValueError(f"the sampler draws from {sampler.num_records} records, but there are {size} rows")
        return Rows(Sampled(self._node, sampler))

    def repeat(self, epochs: float | None = None) -> "Rows":
        """Returns these rows several times over. Any shuffle or `random_map` before it is new in each epoch.

        When the result is batched, a batch may hold the end of one epoch and the start of the next. To end each epoch
        with a batch of its own, repeat the batches instead.

        Args:
            epochs: How many times, by default without end. It may be a fraction: 2.5 is two epochs and the first half
                of the third, to the nearest row.

        Examples:
            >>> list(js.records(range(4)).repeat(1.5))
            [0, 1, 2, 3, 0, 1]
        """
        return Rows(self._repeated(epochs))

    def split(self, weights: Iterable[float]) -> list["Rows"]:
        """Cuts the rows into contiguous parts, such as one for training and one for validation.

        Each part holds the same rows in every epoch. So a shuffle before the split only decides which rows a part gets,
        and each part needs a shuffle of its own. A document may run over several rows of tokens, so to hold documents
        out, use `Corpus.split` instead.

        Args:
            weights: The relative sizes of the parts, such as `[9, 1]`.

        Returns:
            A list of rows, with one entry for each weight.

        Examples:
            >>> train, held_out = js.records(range(8)).split([3, 1])
            >>> len(train), list(held_out)
            (6, [6, 7])
        """
        if not isinstance(weights, Iterable):
            raise TypeError(f"split takes a weight for each part, such as [9, 1], not {weights!r}")
        spans = split_ranges(self._epoch_size("split"), weights)
        if sum(map(bool, spans)) > 1:
            warn_of_straddling(self._node)
        return [Rows(Split(self._node, span)) for span in spans]

    def map(self, fn: Callable[[Any], Any], *, on_error: str = "raise") -> "Rows":
        """Returns rows that each hold the result of a function, such as one that decodes an image.

        The function runs whenever a row is read, and only on the host that needs the row. `batch` also calls it on the
        first row, to learn the shapes. To run it in parallel, give the `Loader` `threads` or `workers`.

        Args:
            fn: Takes a row and returns the new one. The result must depend on the row alone, and must have the same
                fields, shapes and dtypes every time, except in the `lengths` of `bucketed`. It may edit its argument.
            on_error: With `"raise"`, an error in `fn` is raised at its step. With `"mask"`, it is logged, and the row
                becomes a filler row of its batch. A failed read is raised all the same, and so is an error once `fn`
                has failed on 90% of its recent rows.

        Examples:
            >>> rows = js.records({"x": np.arange(3)}).map(lambda row: {"y": 10 * row["x"]})
            >>> rows.batch(3)[0]["y"].tolist()
            [0, 10, 20]
        """
        return Rows(Mapped(self._node, fn, None, on_error))

    def random_map(
        self, fn: Callable[[Any, np.random.Generator], Any], seed: int, *, on_error: str = "raise"
    ) -> "Rows":
        """Works as `map` does, for a function that needs random numbers, such as one that crops an image.

        Each row gets its own generator, which depends only on the seed, the epoch and the row's position. So a restart
        draws the same numbers, on any number of hosts.

        Args:
            fn: Takes a row and a `numpy.random.Generator`, and returns the new row. It must draw from no other
                generator, and the rules of `map` apply.
            seed: Decides the numbers. Give each `random_map` of a chain another, or they will draw alike.
            on_error: `"raise"` or `"mask"`, as in `map`.

        Examples:
            >>> noisy = js.records([0.0, 1.0]).random_map(lambda x, rng: x + rng.normal(), seed=0).repeat()
            >>> noisy[0] == noisy[0], noisy[0] == noisy[2]
            (True, False)
        """
        return Rows(Mapped(self._node, fn, checks.random_seed(seed), on_error))

    def batch(
        self,
        size: int | Mapping[int, int],
        *,
        seq_len: int | Mapping[int, int] | None = None,
        drop_remainder: bool = False,
        mask_field: str = "mask",
    ) -> Batches:
        """Groups consecutive rows into batches, one for each training step.

        Every batch has its full size. If the rows run out, filler rows complete the last one, so that a jitted step
        sees no new shape. For records and for the results of `map`, this call reads the first row, to learn the shapes.

        Args:
            size: The number of rows in a batch, over all hosts together. A dict, `{first step: size}`, changes it
                during the run.
            seq_len: A shorter length for windows or packed documents, or a dict, `{first step: length}`. Define the
                rows at the longest length. A step takes whole rows and cuts each into equal parts, so the tokens come
                in one order whatever the schedule. Each length must divide the rows' own, and `size` counts the parts.
            drop_remainder: Whether to leave out a last batch that would need filler rows.
            mask_field: The name of the boolean field that is true in real rows and false in filler rows. Change it if
                the rows have a `mask` of their own.

        Returns:
            Batches with the rows' fields, each with a new first axis, and with the field `mask_field`.

        Examples:
            >>> js.records({"x": np.arange(1, 4)}).batch(2)[1]
            {'x': array([3, 0]), 'mask': array([ True, False])}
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
