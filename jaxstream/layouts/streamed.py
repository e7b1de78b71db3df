"""The node that lays a stream of raw data out, with one of the ordinary layouts for each of its blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.corpus.corpus import Corpus
from jaxstream.definitions.definition import node_of
from jaxstream.definitions.rows import Rows
from jaxstream.gather.pieces import Pieces
from jaxstream.inspecting.answers import refuse_prompts
from jaxstream.layouts.base import MeasuredRows
from jaxstream.layouts.recordrows import Records
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import MAX_SEQ_LEN, Census, Leaf
from jaxstream.pipeline.node import Node, Places, Specs
from jaxstream.pipeline.traits import Padding, Reshuffle, Sharing, Timing, Traits, not_for_streams
from jaxstream.sources.tables.arrowtypes import arrow, type_at
from jaxstream.sources.tables.declared import DeclaredField
from jaxstream.streams.blocks import BLOCK_ROWS, RECORD_BYTES
from jaxstream.streams.bookmarks import Bookmark
from jaxstream.streams.held import BlockRecords, BlockTokens
from jaxstream.streams.rows import StreamRows
from jaxstream.streams.stream import Stream, data_of, given_options

_NEED_A_CORPUS = ("stride", "offset_seed", "lanes", "subwords", "block", "documents", "target")


def streamed_tokens(stream: Stream, layout: Callable[..., Rows], seq_len: int, options: dict[str, Any]) -> MeasuredRows:
    """Returns the rows that the public function `layout` makes of each block, with these options."""
    data = data_of(stream)
    if data.made_with is None:
        raise ValueError(f"{stream!r} has no tokenizer; give it one, or read its records with js.records")
    options = given_options(layout, options)
    for name in _NEED_A_CORPUS:
        if name in options:
            raise ValueError(not_for_streams(f"{name}="))
    seq_len = checks.integer("seq_len", seq_len, 1, MAX_SEQ_LEN)
    options = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
    lay_out = partial(_tokens_laid_out, layout, seq_len, options)
    with rules.inherited(stream):
        rows = StreamRows(data, lay_out, seq_len, {"rows": layout.__name__, "seq_len": seq_len, **options})
        if rows.probe.traits.sharing == Sharing.NEIGHBOURS:  # The layout cuts documents wherever a row ends.
            refuse_prompts(rows.probe.traits.corpora[0], layout.__name__, "keep each document whole with js.packed")
        return MeasuredRows(Streamed(rows), {})


def _tokens_laid_out(layout: Callable[..., Rows], seq_len: int, options: dict[str, Any], block: BlockTokens) -> Node:
    return node_of(layout(Corpus(block), seq_len, **options))


def streamed_records(stream: Stream, columns: Sequence[Any] | None, fills: Mapping[Any, Any]) -> "Streamed":
    data = data_of(stream)
    if data.made_with is not None:
        raise ValueError(f"{stream!r} has a tokenizer; lay it out with js.windows or js.packed, or leave that out")
    if not all(isinstance(name, str) for name in (*(columns or ()), *fills)):
        raise ValueError("a stream's records have named fields, so a CSV file needs a header; give names in columns")
    fills = {name: _typed(data.units.table(0), name, fill) for name, fill in fills.items()}
    return Streamed(StreamRows(data, partial(_records_laid_out, columns, fills), RECORD_BYTES, {"rows": "records"}))


def _typed(table: Any, column: Any, fill: Any) -> Any:
    """Returns what stands for a null in the type that the table declares for the column, if it does."""
    keys, kind = type_at(table.schema, column) if table.declares_types else ([], None)
    if not keys:
        return fill
    return DeclaredField(str(column), kind, fill).array(arrow().chunked_array([arrow().nulls(1, kind)]), table.name)[0]


def _records_laid_out(columns: Sequence[Any] | None, fills: Mapping[Any, Any], block: BlockRecords) -> Node:
    return Records(block.with_columns(columns, fills))


class _StreamsInTurn(Timing):
    """A row of the batch must keep to its own streams, or every host would have to read them all."""

    def check_sizes(self, sizes: Ramp) -> None:
        streams = self.owner.rows.data.streams
        for size in sizes.sizes.tolist():
            if streams % size and size % streams:
                fewer = max(count for count in range(1, min(streams, size) + 1) if size % count == 0)
                raise ValueError(
                    f"a step takes {size} rows of {self.owner!r}, which neither divides its {streams} streams nor is "
                    f"a multiple of them; use streams={fewer}, or another batch size"
                )

    def check_unmoved(self) -> None:
        """Only a mixture can move these rows, and that keeps each in its stream."""

    def under_seq_len(self, sizes: Ramp, taken: Ramp) -> dict[str, Any]:
        return {}


@dataclass(frozen=True, eq=False, repr=False)
class Streamed(Leaf):
    """Its fields and most of its traits are those of `rows.probe`, the layout of the stream's first few documents."""

    rows: StreamRows

    @property
    def size(self) -> None:
        return None

    def specs(self, within: range | None = None) -> Specs:
        return self.rows.probe.specs()

    def plan(self, places: Places) -> Pieces:
        return self.rows.plan(places.position)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        query.will_scan()
        raise ValueError(not_for_streams("find"))

    def history(self, count: int) -> dict[str, Any]:
        return self.rows.history(self.rows.data.units)

    @property
    def traits(self) -> Traits:
        data = self.rows.data
        probed = self.rows.probe.traits
        return replace(
            probed,
            layouts={"": [self]},
            raw=(self.rows,),
            lost={},
            padding=Padding.ANY if probed.corpora else Padding.NONE,
            streams=data.streams,
            reshuffle=Reshuffle(data.seed),
            timings=(_StreamsInTurn(self),),
            sharing=Sharing.ANY,
            repeat_tests=(),
        )

    def census(self) -> Census:
        """Estimates an epoch from the first stream's first blocks, by the share of the files that they have read."""
        data = self.rows.data
        maker = self.rows.new_maker()
        block = maker.make(Bookmark(0, 0, 0, 0, 0))
        while block.end.place < 2 * data.streams or block.end.rows < BLOCK_ROWS:
            block = maker.make(block.end)
        size = round(block.end.rows * data.units.count / (block.end.place // data.streams + 0.5))
        kind = f"{self.rows.options['rows']} of a stream (estimated)"
        if data.made_with is None:
            return Census(kind, size)
        width = self.rows.options["seq_len"]
        fill = block.pieces.slots.sum() / max((block.end.rows - block.start.rows) * width, 1)
        return Census(kind, size, round(size * width * fill), size * width)

    def __repr__(self) -> str:
        options = dict(self.rows.options)
        listed = [self.rows.data.name, *([str(options.pop("seq_len"))] if "seq_len" in options else [])]
        name = options.pop("rows")
        return f"{name}({', '.join([*listed, *(f'{key}={value!r}' for key, value in options.items())])})"
