"""Records that lie end to end in files with no index. One pass finds their edges, which the index cache keeps."""

import json
from abc import abstractmethod
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, BinaryIO

from jaxstream.checks import Array
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.perprocess import per_process
from jaxstream.sources.hashing import content_of, sampled
from jaxstream.sources.loaded import Items, Loaded
from jaxstream.sources.scanning import Progress, key_of, scan_each, unwatched
from jaxstream.sources.source import BlockSource, Options, check_kind
from jaxstream.storage import job
from jaxstream.storage.files import DataError, File
from jaxstream.storage.indexcache import Integers, cached_bytes
from jaxstream.storage.kinds import kind_of
from jaxstream.storage.pool import each
from jaxstream.storage.ranges import Range, Ranges, merge

_WINDOW = 64 << 20  # Neighbours share a request if they are needed within one such stretch of a plan's bytes.
_UNPACKERS = {"gzip": "gunzip", "zstd": "unzstd", "xz": "unxz", "bz2": "bunzip2", "LZ4": "unlz4", "zlib": "pigz -dz"}


class Spans(BlockSource):
    """A format gives `scan` and `decode`. `about[i]` is what `scan` said of file i, with its count of `records`."""

    KIND: str
    """What such a file is, in the words of `kind_of`."""
    SCAN_VERSION = 1
    """A format raises this when its `scan` comes to say more, so that what was kept of older passes is not used."""
    runs_code = True
    blocks_further = 256

    def __init__(self, files: list[File], options: Options) -> None:
        self.files = files
        self.options = options
        self._remote = any(file.remote for file in files)
        kind = f"record edges {self.SCAN_VERSION} {self.KIND}"
        self._keys = [f"{kind} {key}" for key in each(key_of, files, concurrent=self._remote)]
        self.about: list[dict[str, Any]] = json.loads(
            cached_bytes(f"about {digest(*self._keys)}", self._scan_all, options.store)
        )
        self.firsts = offsets_of([about["records"] for about in self.about])
        len(self._edges)  # The index is made now, and not by each worker.

    @property
    def record_files(self) -> tuple[list[File], Options]:
        return self.files, self.options

    @abstractmethod
    def scan(self, file: File, progress: Progress) -> tuple[Array, dict[str, Any]]:
        """Returns where each record starts and the last ends, and what else to keep, whatever the options."""

    @abstractmethod
    def decode(self, data: memoryview, index: int) -> Any:
        """Returns the record that these bytes hold. Raises ValueError, with the cause, if they are damaged."""

    def _scanned(self, number: int, progress: Progress) -> tuple[dict[str, Any], bytes]:
        """Each file's pass is kept too, so that it serves an interrupted start and any other set of files."""

        def scan() -> bytes:
            edges, about = self.scan(self.files[number], progress)
            return json.dumps({**about, "records": len(edges) - 1}).encode() + b"\n" + edges.astype("<i8").tobytes()

        about, _, edges = cached_bytes(self._keys[number], scan, self.options.store).partition(b"\n")
        return json.loads(about), edges

    def _scan_all(self) -> bytes:
        numbers = range(len(self.files))
        sizes = [file.size for file in self.files]
        return json.dumps(scan_each(lambda *a: self._scanned(*a)[0], numbers, sizes, self._remote)).encode()

    @per_process
    def _edges(self) -> Integers:
        def write(out: BinaryIO) -> None:
            for number in range(len(self.files)):
                out.write(self._scanned(number, unwatched)[1])

        return Integers(f"edges {digest(*self._keys)}", write, self.options.store)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def number_of(self, indices: Any) -> Any:
        """Returns the number of each record's file."""
        return self.firsts.searchsorted(indices, "right") - 1

    def spans(self, indices: Array) -> tuple[Array, Array, Array]:
        """Returns each record's file, first byte and end."""
        numbers = self.number_of(indices)
        return numbers, self._edges[indices + numbers], self._edges[indices + numbers + 1]

    def blocks_of(self, indices: Array) -> tuple[Ranges, Array]:
        merged = merge(*self.spans(indices), window=_WINDOW)
        return Ranges(self.files, merged), merged.of

    def take(self, indices: Array, parts: Iterator[tuple[Range, Array]], fields: Collection[str] | None) -> Loaded:
        _, starts, stops = self.spans(indices)
        job.current.get().bytes_read += int((stops - starts).sum())
        spans = list(zip(indices.tolist(), starts.tolist(), stops.tolist(), strict=True))
        records: list[Any] = [None] * len(indices)
        for (first, data), places in parts:
            view = memoryview(data)
            for place in places.tolist():
                index, start, stop = spans[place]
                records[place] = self._record(view[start - first : stop - first], index)
        return Items(records)

    def _record(self, data: memoryview, index: int) -> Any:
        try:
            return self.decode(data, index)
        except DataError:
            raise
        except ValueError as error:
            raise DataError(
                f"{self.describe(index)} is damaged: {error}. Copy or write the file again, or go on without the "
                f"record: batches.mask_documents([{index}], from_step=0)"
            ) from None

    def describe(self, index: int) -> str:
        number = self.number_of(index)
        return f"record {index - self.firsts[number]} of {self.files[number].url}"

    def file_of(self, index: int) -> str:
        return self.files[self.number_of(index)].url

    @cached_property
    def fingerprint(self) -> str:
        chosen = sorted(map(str, self.options.columns or ()))
        return digest(*sampled(self.files, self.options.store), self.KIND, *chosen, *content_of(self.options.fills))

    def check_kind(self, file: File) -> None:
        """Refuses a file that is compressed as a whole, or is plainly something else."""
        head = file.head()
        kind = "a zlib stream" if head[:2] in (b"x\x01", b"x\x9c", b"x\xda") else kind_of(head) or ""
        for name, command in _UNPACKERS.items():
            if name in kind.split():
                raise DataError(
                    f"{file.url} is compressed as a whole (it is {kind}), so no record after record 0 can be read "
                    f"without all that precede it; decompress it once, with `{command}`"
                )
        check_kind(file, self.KIND)

    def broken(self, file: File, record: int, byte: int, cause: str) -> DataError:
        """Returns the error for a pass that cannot go on."""
        if not byte:
            self.check_kind(file)
        return DataError(
            f"{file.url} is truncated or damaged at record {record} (byte {byte}): {cause}. Copy or write the file "
            "again, or leave it out"
        )


def buffer_for(file: File) -> int:
    """Returns how much a pass over headers reads at once. A request for each would take longer than what is between."""
    return 4 << 20 if file.remote else 8 << 10
