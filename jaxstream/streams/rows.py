"""From positions to the pieces of a stream's rows. Position p is row p // S of stream p % S."""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces
from jaxstream.order.arrays import digest, groups
from jaxstream.perprocess import per_process
from jaxstream.saved.bookmarks import STREAM_ORDER
from jaxstream.storage.pool import each
from jaxstream.storage.recording import identity
from jaxstream.streams.blocks import BLOCK_ROWS, BlockMaker, LayOut, StreamBlock
from jaxstream.streams.bookmarks import Bookmarks
from jaxstream.streams.data import StreamData
from jaxstream.streams.reader import Counting, StreamReader

log = logging.getLogger("jaxstream")

_noting: ContextVar[list[tuple["StreamRows", Array]] | None] = ContextVar("jaxstream's noted positions", default=None)


@contextlib.contextmanager
def noting() -> Iterator[list[tuple["StreamRows", Array]]]:
    """Gives a list of the positions that plans ask of streams meanwhile. Those plans read nothing and get no pieces."""
    noted: list[tuple[StreamRows, Array]] = []
    token = _noting.set(noted)
    try:
        yield noted
    finally:
        _noting.reset(token)


class StreamRows:
    """One layout of a stream. `options` describe `lay_out`, whose rows hold `width` tokens or bytes."""

    def __init__(self, data: StreamData, lay_out: LayOut, width: int, options: Mapping[str, Any]) -> None:
        self.data = data
        self.options = options
        self.probe = lay_out(data.probe)
        self.new_maker = partial(BlockMaker, data, lay_out, width, rules.allowed())
        self._warned: set[str] = set()
        parts = [*data.maker.identities(), identity(data.units.files), repr(self.history(None)), *data.units.read_as]
        self.bookmarks = Bookmarks(None if None in parts else digest(*map(str, parts)), data.units.store)

    def history(self, files: Any) -> dict[str, Any]:
        """Returns all that decides the rows, with `files` for the files."""
        data = self.data
        return {
            **self.options,
            "stream order": STREAM_ORDER,
            "stream seed": data.seed,
            "streams": data.streams,
            "data": files,
            "probe of the files, filter, functions and tokenizer": data.probe_digest,
        }

    @cached_property
    def key(self) -> str:
        """The name of these rows among the bookmarks of a checkpoint."""
        return digest(json.dumps(self.history(self.data.units.fingerprint), sort_keys=True))

    @per_process
    def _readers(self) -> dict[int, StreamReader]:
        return {}

    def plan(self, positions: Array) -> Pieces:
        noted = _noting.get()
        if noted is not None:
            noted.append((self, positions))
            return Pieces.join([])
        rows, streams = np.divmod(positions, self.data.streams)
        ready = []
        lacking = []
        for stream, places in groups(streams):
            if stream not in self._readers:
                self._readers[stream] = StreamReader(stream, self.new_maker(), self.bookmarks, self._report)
            reader = self._readers[stream]
            block = reader.block
            if block is not None and block.holds(rows[places].min()) and block.holds(rows[places].max()):
                ready.append(block.rows(rows[places], places))
                reader.look_ahead(int(rows[places].max()))
            else:
                lacking.append((reader, places))
        with contextlib.closing(Counting(self._warn_of_counting)) as counting:
            made = each(lambda pair: pair[0].pieces(rows[pair[1]], pair[1], counting), lacking, concurrent=True)
        return Pieces.join([*ready, *(pieces for parts in made for pieces in parts)])

    def count_to(self, stream: int, row: int) -> None:
        """Sees that there is a bookmark for this row's block, without disturbing whatever is being read."""
        if row - self.bookmarks.before(stream, row).rows >= BLOCK_ROWS:
            StreamReader(stream, self.new_maker(), self.bookmarks, self._report).reach(row, Counting(None))

    def _warn_once(self, kind: str, message: str, *values: Any) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(message, *values, extra={"once": True})

    def _warn_of_counting(self) -> None:
        self._warn_once(
            "counting",
            "%s has no bookmark near this step, so its earlier rows are read again to count them. To keep bookmarks, "
            "resume with set_state or through Orbax, and on several hosts give Store(index_dir=) a folder that they "
            "all share",
            self.data.name,
        )

    def _report(self, block: StreamBlock) -> None:
        """Says once that an option has cost something. Nobody knows how much it costs in all."""
        if block.lost.get("targets lost"):
            message = "overlong=%r loses targets of %s; to keep them, raise the length"
            self._warn_once("lost", message, self.options["overlong"], self.data.name)
        if block.lost.get("documents merged"):
            message = "max_segments=%d merges documents of %s into their rows' last segments; raise it to part them"
            self._warn_once("merged", message, self.options["max_segments"], self.data.name)
