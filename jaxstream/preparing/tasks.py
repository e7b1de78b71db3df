"""The unit of `prepare`'s work: some extents of input in, shards and a receipt out."""

import functools
import json
import pickle
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle

from jaxstream.corpus.kept import KeptWriter, file_names
from jaxstream.corpus.shardwriter import Chunk, write_shards
from jaxstream.preparing.documents import Recipe, Tally
from jaxstream.sources.text.inputs import Extent, read_records
from jaxstream.storage.folder import SCRATCH, Folder
from jaxstream.tokenizing.encoding import Tokenizer

Receipt = dict[str, Any]


@dataclass(frozen=True)
class Preparation:
    """What all the tasks of a run share. `key` names the inputs and the options."""

    folder: Folder
    key: str
    tokenizer: Tokenizer
    recipe: Recipe
    max_lines: int | None

    def _receipt_name(self, task: int) -> str:
        return f"{SCRATCH}done-{self.key}-{task}"

    def receipt(self, task: int, names: set[str]) -> Receipt | None:
        """What an earlier run left of this task, if it finished it and its files are among `names`."""
        if self._receipt_name(task) not in names:
            return None
        try:
            receipt = json.loads(self.folder.read(self._receipt_name(task)) or b"")
            files = {file["name"] for shard in receipt["shards"] for file in shard["files"].values()}
            files |= file_names(receipt["kept"])
        except (ValueError, KeyError, TypeError):
            return None
        return receipt if files <= names else None

    def run(self, task: int, extents: list[Extent], tick: Callable[[int], Any] | None = None) -> Receipt:
        """Running a task twice, even at once, writes the same bytes under the same names.

        `tick` is told about how many more bytes are done.
        """
        tally, kept = Tally(), KeptWriter(self.folder, task, self.recipe.keep)

        def chunks() -> Iterator[Chunk]:
            for records in read_records(extents, self.recipe.fields, self.max_lines, self.tokenizer.batch_bytes):
                chunk, values = self.recipe.encode(self.tokenizer, records, tally)
                kept.add(values)
                yield chunk
                if tick is not None:
                    tick(records.size)

        shards = list(write_shards(self.folder, task, chunks(), self.recipe.eos_id))
        kept.flush()
        receipt = {"shards": shards, "kept": kept.parts, **vars(tally)}
        self.folder.write(self._receipt_name(task), text := json.dumps(receipt).encode())
        return json.loads(text)  # As a run that resumes would read it.

    def packed(self) -> bytes:
        return zlib.compress(cloudpickle.dumps(self), 1)


@functools.lru_cache(maxsize=1)
def _unpacked(preparation: bytes) -> Preparation:
    return pickle.loads(zlib.decompress(preparation))


def run_packed(preparation: bytes, task: int, extents: list[Extent], one_thread: bool) -> Receipt:
    """What a worker runs. The preparation travels as bytes, so any executor can carry a lambda. It is built once."""
    unpacked = _unpacked(preparation)
    if one_thread:
        unpacked.tokenizer.use_one_thread()
    return unpacked.run(task, extents)


def group_into_tasks(extents: list[Extent], size: int) -> list[list[Extent]]:
    """Runs of extents of about `size` bytes. They depend on the inputs alone, never on the number of workers."""
    tasks: list[list[Extent]] = []
    held = size
    for extent in extents:
        if held + extent.size // 2 >= size:
            tasks.append([])
            held = 0
        tasks[-1].append(extent)
        held += extent.size
    return tasks
