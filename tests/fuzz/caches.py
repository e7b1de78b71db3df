"""What jaxstream keeps only to save time. No damage to it may change a result or raise an error."""

import asyncio
import functools
import json
import shutil
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa

import jaxstream as js
from tests.fuzz import damage
from tests.fuzz.case import UNREADABLE, plainly
from tests.fuzz.tables import LABELLED, RECORDS, TEXT_FILES, json_lines, parquet_file
from tests.fuzz.tokens import EOS, TOKENS, damage_cache, files_in, packed
from tests.support import one_device, plain, state_after

TABLE = pa.Table.from_pylist(RECORDS)


def _in_a_store(case, files):
    fsspec.filesystem("memory").store.clear()
    fsspec.filesystem("memory").pipe({f"{case.folder}/{name}": data for name, data in files.items()})
    return f"memory://{case.folder}"


def _check_index_cache(case, define):
    """The state has the fingerprint, whose samples are cached too."""

    def read():
        batches = define()
        return [plain(batch) for batch in batches], state_after(batches, 1)

    right = read()
    damage_cache(case)
    case.expect(read, [], right)


def group_cache(case):
    """Where the groups of a table's rows lie, and the types of its columns."""
    name = case.random.choice(["a.csv", "a.json"])
    case.write({name: TEXT_FILES[name][0]})
    _check_index_cache(case, lambda: js.records(case.folder / name).shuffle_blocks(0, streams=2).batch(4))


def footer_cache(case):
    """The footers and the counts of rows of Parquet files in a store."""
    folder = _in_a_store(case, {f"{part}.parquet": parquet_file(TABLE[part:]) for part in range(3)})
    _check_index_cache(case, lambda: js.records(folder).batch(12))


def header_cache(case):
    """What opening reads of token files in a store."""
    header = packed("i", [20240520, 1, len(TOKENS)]).ljust(1024, b"\0")
    folder = _in_a_store(case, {f"{part}.bin": header + packed("H", np.roll(TOKENS, part)) for part in range(3)})
    _check_index_cache(case, lambda: js.windows(js.open_tokens(folder, bos_id=EOS), 8).batch(4))


def _is_kept(columns):
    return columns["id"] % 3 > 0


def filter_cache(case):
    case.write({"a.parquet": parquet_file(TABLE)})
    _check_index_cache(case, lambda: js.records(case.folder / "a.parquet").filter(_is_kept, columns=["id"]).batch(4))


def length_cache(case):
    def define():
        rows = js.records(case.folder / "a.parquet", columns=["ids"])
        return js.bucketed(rows, lengths={"ids": "ids"}, batch_size=4, num_buckets=2)

    case.write({"a.parquet": parquet_file(pa.Table.from_pylist(LABELLED))})
    _check_index_cache(case, define)


def column_cache(case):
    """The ids, masks and offsets that were decoded from a column."""

    @js.allow("cut-answers")
    def define():
        return js.packed(js.open_tokens(case.folder / "a.jsonl", column="ids"), 8).batch(4)

    case.write({"a.jsonl": json_lines(LABELLED)})
    _check_index_cache(case, define)


def shared_index(case):
    """The copies in a bucket, from which a host with an empty cache starts."""

    def read():
        corpus = js.open_tokens(case.folder / "a.bin", dtype="uint16", eos_id=EOS, store=js.Store(index_dir=bucket))
        return [plain(batch) for batch in js.packed(corpus, 8).batch(4)]

    bucket = _in_a_store(case, {})
    case.write({"a.bin": packed("H", TOKENS)})
    right = read()
    shutil.rmtree(case.folder / ".cache")
    copies = fsspec.filesystem("memory").cat(f"{case.folder}/*")
    assert copies
    contents = sorted(copies.values())
    for name, data in sorted(copies.items(), key=lambda copy: copy[1]):
        damaged = case.damaged(data, damage.anywhere, lambda random, _: random.choice(contents))
        fsspec.filesystem("memory").pipe(name, damaged)
    case.expect(read, [], right)


def _damage_files(case, paths, *ways):
    """Any of them may also get another's bytes."""
    assert paths
    paths = sorted(paths, key=Path.read_bytes)
    contents = [path.read_bytes() for path in paths]
    for path, data in zip(paths, contents, strict=True):
        path.write_bytes(case.damaged(data, *ways, lambda random, _: random.choice(contents)))


def page_cache(case):
    def read():
        corpus = js.open_tokens(folder, dtype="uint16", eos_id=EOS, store=js.Store(cache_dir=case.folder / "pages"))
        return [document.tolist() for document in corpus]

    folder = _in_a_store(case, {f"{part}.bin": packed("H", TOKENS[part:]) for part in range(3)})
    right = read()
    _damage_files(case, list(case.folder.glob("pages/*/*/*")), damage.anywhere)
    case.expect(read, [], right)


# Bookmarks

STEP = 12  # Each stream is then past the blocks that are too small to keep a bookmark for.


def _streamed(case):
    if not (case.folder / "a.txt").exists():
        case.write({"a.txt": TEXT_FILES["a.txt"][0] * 8})
    return js.windows(js.stream(case.folder / "a.txt", tokenizer="bytes", seed=0, streams=2), 4).batch(16)


def _run(case):
    """Returns the state at STEP, and that step's batch."""
    with js.Loader(_streamed(case), one_device(), prefetch=0, start_step=STEP - 1) as loader:
        next(loader)
        return loader.get_state(), plain(next(loader))


def bookmark_cache(case):
    _, right = _run(case)
    _damage_files(case, list(case.folder.glob(".cache/*.bookmarks")), *damage.JSON)
    case.expect(lambda: plain(_streamed(case)[STEP]), [], right)


def _after(case, restore):
    shutil.rmtree(case.folder / ".cache")
    with js.Loader(_streamed(case), one_device(), prefetch=0) as loader:
        restore(loader)
        return plain(next(loader))


def bookmarks_in_a_state(case):
    state, right = _run(case)
    assert all(layout["marks"] for layout in state["bookmarks"]["layouts"].values())
    data = case.damaged(json.dumps(state["bookmarks"]).encode(), *damage.JSON)
    saved = plainly(json.loads, data)
    state["bookmarks"] = data if saved is UNREADABLE else saved
    case.expect(lambda: _after(case, lambda loader: loader.set_state(state)), [], right)


def bookmarks_in_a_checkpoint(case):
    """The files that the hosts of a job put beside the state."""

    async def load(loader):
        await (await loader.load(case.folder))

    state, right = _run(case)
    sound = json.dumps(state.pop("bookmarks")).encode()
    case.write({f"bookmarks-{host}.json": case.damaged(sound, *damage.JSON) for host in range(2)})
    case.write({"state.json": json.dumps(state).encode()})
    case.expect(lambda: _after(case, lambda loader: asyncio.run(load(loader))), [], right)


# prepare


class _Stopped(Exception):
    pass


class _StoppingAt:
    """Passes the records on, until it is to stop."""

    def __init__(self, stop):
        self._stop = stop

    def __iter__(self):
        yield from RECORDS[: self._stop]
        if self._stop is not None:
            raise _Stopped


def _prepare(records, folder):
    js.prepare(records, folder, keep=["id"], shard_bytes=200, workers=1, progress=False)
    return files_in(folder)


@functools.cache
def _unbroken():
    with tempfile.TemporaryDirectory() as folder:
        return _prepare(_StoppingAt(None), folder)


def receipts(case):
    """A run that resumes must write what an unbroken one does."""
    out = case.folder / "out"
    try:
        _prepare(_StoppingAt(20), out)
    except _Stopped:
        _damage_files(case, list(out.glob("*done-*")), *damage.JSON, damage.number)
    case.expect(lambda: _prepare(_StoppingAt(None), out), [], _unbroken())


def replaced_manifest(case):
    """`prepare` looks at the old manifest to see whether there is anything to do, and a writer to remove its files."""

    def documents(corpus):
        return [document.tolist() for document in corpus]

    out = case.folder / "out"
    out.mkdir()
    sound = _unbroken()
    case.write({f"out/{name}": data for name, data in sound.items()})
    right = documents(js.open_tokens(out))
    case.write({"out/manifest.json": case.damaged(sound["manifest.json"], *damage.JSON)})
    options = {"keep": ["id"], "shard_bytes": 200, "workers": 1, "progress": False}
    case.expect(lambda: documents(js.prepare(_StoppingAt(None), out, **options)), ["/out"], right)
    case.expect(lambda: documents(js.prepare(_StoppingAt(None), out, overwrite=True, **options)), ["/out"], right)


PARSERS = (
    group_cache,
    footer_cache,
    header_cache,
    filter_cache,
    length_cache,
    column_cache,
    shared_index,
    page_cache,
    bookmark_cache,
    bookmarks_in_a_state,
    bookmarks_in_a_checkpoint,
    receipts,
    replaced_manifest,
)
