"""The unit of `prepare`'s work: some parts of tables go in, and shards and a receipt come out."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.corpus.kept import KeptWriter, file_names
from jaxstream.corpus.shardwriter import Chunk, write_shards
from jaxstream.order.arrays import digest
from jaxstream.preparing.documents import Tokenized, tokenized
from jaxstream.preparing.lineup import joined_hash, left_out_hash
from jaxstream.preparing.recipe import Recipe
from jaxstream.preparing.specials import Spelled
from jaxstream.preparing.watched import WatchedFiles
from jaxstream.sources.tables.block import Fields, RecordBlock
from jaxstream.sources.tables.extents import read_records
from jaxstream.sources.tables.paths import Missing
from jaxstream.sources.tables.table import Table
from jaxstream.storage.addresses import is_remote
from jaxstream.storage.folder import SCRATCH, Folder
from jaxstream.storage.pool import each

Receipt = dict[str, Any]

_ENOUGH = 1000  # A task of so many documents shows by itself that special tokens are not rare.


@dataclass(frozen=True)
class Task:
    """The first `limit` records of some parts of tables. `content` is a hash that changes whenever they do."""

    number: int
    parts: list[Table]
    content: str
    limit: int | None = None

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


class _Counted(Table):
    """Counts the records of another table as they are read."""

    def __init__(self, table: Table) -> None:
        super().__init__(table.name, table.size)
        self._table = table
        self.records = 0

    def read(self, fields: Fields) -> Iterator[RecordBlock]:
        for block in self._table.blocks(fields):
            self.records += len(block)
            yield block


class _Tally:
    """What one task has seen so far."""

    def __init__(self) -> None:
        self.records = 0
        self.documents = 0
        self.trained_tokens = 0
        self.left_out = 0
        self.spelled = Spelled()
        self.lengths: Counter[int] = Counter()
        self.counts: Counter[str] = Counter()
        self.kept_fields: Counter[str] = Counter()  # So many records have each kept field, though it may be null.
        self.kept_values: Counter[str] = Counter()

    def add(self, records: int, made: Tokenized) -> None:
        chunk = made.chunk
        self.left_out = joined_hash(self.left_out, self.records, left_out_hash(records, made.numbers))
        self.records += records
        self.documents += len(chunk.lengths)
        self.trained_tokens += len(chunk.tokens) if chunk.loss_mask is None else int(np.count_nonzero(chunk.loss_mask))
        self.spelled += made.spelled
        self.lengths.update(chunk.lengths.tolist())
        self.counts.update(made.counts)
        for name, values in made.kept.items():
            present = [value for value in values if not isinstance(value, Missing)]
            self.kept_fields[name] += len(present)
            self.kept_values[name] += sum(value is not None for value in present)


class Preparation:
    """What all the tasks of a run share. `key` is a hash of the recipe."""

    def __init__(self, folder: Folder, recipe: Recipe, key: str, watched: WatchedFiles) -> None:
        self.folder = folder
        self.recipe = recipe
        self._receipt_prefix = f"{SCRATCH}done-{key}-"
        self._watched = watched
        self._allowed = rules.allowed()

    def receipt_name(self, task: Task) -> str:
        return f"{self._receipt_prefix}{digest(task.content, *sorted(self._allowed))}-{task.number}"

    def earlier_receipts(self) -> dict[str, Receipt]:
        """Returns by name the receipts that an earlier run with this recipe left, if their files are still there."""
        names = set(self.folder.names())
        own = [name for name in names if name.startswith(self._receipt_prefix)]
        receipts = each(lambda name: self._receipt(name, names), own, concurrent=is_remote(self.folder.url))
        sound = {name: receipt for name, receipt in zip(own, receipts, strict=True) if receipt is not None}
        return self._with_same_files(sound)

    def _with_same_files(self, receipts: dict[str, Receipt]) -> dict[str, Receipt]:
        """Leaves out the tasks that ran with other watched files. One that any task saw change is an output."""
        if not receipts:
            return {}
        inputs = set.intersection(*(set(receipt["watched"]) for receipt in receipts.values()))
        return {
            name: receipt
            for name, receipt in receipts.items()
            if not self._watched.changed({key: receipt["watched"][key] for key in inputs})
        }

    def _receipt(self, name: str, names: set[str]) -> Receipt | None:
        checksum, _, text = (self.folder.read(name) or b"").partition(b"\n")
        if checksum != _checksum(name, text):  # Its counts would go into the manifest, so the task is run again.
            return None
        receipt = json.loads(text)
        files = {file["name"] for shard in receipt["shards"] for file in shard["files"].values()}
        files |= file_names(receipt["kept"])
        return receipt if files <= names else None

    def blocks(self, parts: list[Table], limit: int | None) -> Iterator[RecordBlock]:
        return read_records(parts, self.recipe.fields_to_read, limit, self.recipe.tokenizer.batch_bytes)

    @rules.remembering
    def run(self, task: Task, tick: Callable[[int], Any] | None = None) -> Receipt:
        """Running a task twice, even at once, writes the same bytes under the same names.

        `tick` is told about how many more bytes are done.
        """
        tally = _Tally()
        kept = KeptWriter(self.folder, task.number, self.recipe.kept_names)
        parts = [_Counted(part) for part in task.parts]

        def chunks() -> Iterator[Chunk]:
            for block in self.blocks(list(parts), task.limit):
                made = tokenized(self.recipe, block)
                tally.add(len(block), made)
                kept.add({name: [None if isinstance(v, Missing) else v for v in made.kept[name]] for name in made.kept})
                yield made.chunk
                if tick is not None:
                    tick(block.size)

        shards = list(write_shards(self.folder, task.number, chunks(), self.recipe.tokenizer.eos_id))
        kept.flush()
        if tally.documents >= _ENOUGH:
            tally.spelled.check_rare(tally.documents)
        receipt = {
            **vars(tally),
            "spelled": astuple(tally.spelled),
            "records_of_parts": [part.records for part in parts],
            "shards": shards,
            "kept": kept.parts,
            "watched": self._watched.untouched(),
        }
        text = json.dumps(receipt).encode()
        name = self.receipt_name(task)
        self.folder.write(name, _checksum(name, text) + b"\n" + text)
        return json.loads(text)  # A run that resumes reads it so.


def _checksum(name: str, text: bytes) -> bytes:
    return digest(name, text).encode()
