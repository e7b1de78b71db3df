"""Streams of raw data. Their names start with `streamed`."""

import json

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import text
from tests.support import documents


def ids_in(text):
    return [int(word) for word in text.split()]


def raw(folder, name="raw"):
    """JSON Lines whose texts spell their ids."""
    listed = documents(150, 30, shortest=1)
    for part in range(3):
        records = ({"text": " ".join(map(str, ids)), "line": n + 1} for n, ids in enumerate(listed[part::3]))
        (folder / f"{name}-{part}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / f"{name}-*.jsonl"


def is_kept(record):
    return record["line"] % 4 > 0


def turned(record, rng):
    words = record["text"].split()
    cut = int(rng.bit_generator.random_raw() % len(words))
    return {"text": " ".join(words[cut:] + words[:cut])}


def streamed(folder, **options):
    return js.stream(raw(folder), tokenizer=ids_in, eos_id=2, seed=1, streams=4, **options)


@kind
def streamed_packed(folder):
    return js.packed(streamed(folder, where=is_kept, random_map=turned), 24, max_segments=3).batch(4)


@kind
def streamed_windows(folder):
    return js.windows(streamed(folder), 8).batch({0: 4, 3: 8}).skip([1, range(5, 9)])


@kind
def streamed_mixture(folder):
    prepared = js.packed(text(folder, 20, eos=2, start=9000), 12).repeat()
    sources = {"raw": js.packed(streamed(folder), 12), "prepared": prepared}
    return js.mix(sources, {"raw": 3, "prepared": 1}, schedule={6: {"raw": 1, "prepared": 1}}, batch_size=4).batch(4)


@kind
def streamed_records(folder):
    return js.records(js.stream(raw(folder), seed=2, streams=8, where=is_kept), columns=["line"]).batch(4)
