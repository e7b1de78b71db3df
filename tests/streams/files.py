"""Raw files in which each record says which one it is, and ways to see what a stream has read and given."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxstream as js

EOS = 2
FIRST = 10
"""Record n's first id is this plus n, and its others are less than this."""


def ids_in(text):
    return [int(word) for word in text.split()]


def records(count, longest=40, seed=0):
    chance = random.Random(seed)
    bodies = ([chance.randrange(3, FIRST) for _ in range(chance.randint(0, longest))] for _ in range(count))
    return [{"text": " ".join(map(str, [FIRST + n, *body])), "n": n} for n, body in enumerate(bodies)]


def as_csv(listed):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(listed[0]))
    writer.writeheader()
    writer.writerows(listed)
    return out.getvalue()


def save(path, listed):
    if path.suffix == ".parquet":
        return pq.write_table(pa.Table.from_pylist(listed), path, row_group_size=7)
    if path.suffix == ".arrow":
        table = pa.Table.from_pylist(listed)
        with pa.ipc.new_stream(path, table.schema) as out:
            return out.write_table(table, 7)
    kind = path.suffixes[0]
    text = {
        ".txt": lambda: "".join(record["text"] + "\n" for record in listed),
        ".jsonl": lambda: "".join(json.dumps(record) + "\n" for record in listed),
        ".json": lambda: json.dumps(listed, indent=1),
        ".csv": lambda: as_csv(listed),
    }[kind]()
    pack = {".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}.get(path.suffix, bytes)
    return path.write_bytes(pack(text.encode()))


def spread(folder, listed, ending=".jsonl", files=4):
    """Saves the records in turn in so many files, and returns their folder."""
    folder = folder / "raw"
    folder.mkdir(exist_ok=True)
    for part in range(files):
        save(folder / f"{part}{ending}", listed[part::files])
    return folder


def streamed(path, streams=4, seed=0, tokenizer=ids_in, **options):
    return js.stream(path, tokenizer=tokenizer, eos_id=EOS, seed=seed, streams=streams, **options)


def segments(batch, row):
    """The tokens of each piece of a packed row."""
    ids = batch["segment_ids"][row]
    masks = (ids == segment for segment in range(1, ids.max() + 1))
    return [[*batch["inputs"][row][mask].tolist(), batch["targets"][row][mask].tolist()[-1]] for mask in masks]


def by_epoch(batches, epochs, row_of=segments):
    """What `row_of` finds in the rows of each of the first epochs. Row r of a batch must follow one stream."""
    found = [[] for _ in range(epochs)]
    for step, batch in enumerate(batches):
        origins = batches.explain(step)
        if all(origin.epoch >= epochs for origin in origins):
            return found
        for origin in origins:
            if origin.epoch < epochs:
                found[origin.epoch] += row_of(batch, origin.row)


def first_batches(batches, count):
    return [{name: np.asarray(array).tolist() for name, array in batch.items()} for batch in islice(batches, count)]


class Logged:
    """A tokenizer that notes each text's first id in a file, with the process that tokenized it."""

    def __init__(self, path):
        self.path = str(path)
        open(path, "a").close()

    def __call__(self, text):
        ids = ids_in(text)
        with open(self.path, "a") as log:
            log.write(f"{os.getpid()} {ids[0]}\n")
        return ids

    def taken(self):
        """Counts each (process, first id) since the last call."""
        with open(self.path, "r+") as log:
            lines = log.read().splitlines()
            log.truncate(0)
        return Counter(tuple(map(int, line.split())) for line in lines)
