"""Token files and their indexes. An oracle gives the files' tokens, where the documents start, and the loss mask."""

import ast
import csv
import functools
import gzip
import hashlib
import io
import itertools
import json
import math
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

import fsspec
import numpy as np
import pyarrow as pa
from click.testing import CliRunner

import jaxstream as js
from jaxstream.cli import main
from jaxstream.order.arrays import digest
from tests.fuzz import damage
from tests.fuzz.case import REFUSED, Finding, plainly

# The masks are random, and only their reading is tried here.
_windows = js.allow("cut-answers")(js.windows)
_packed = js.allow("cut-answers")(js.packed)

EOS, WIDTH = 2, 5
DOCUMENTS = [[11, 12, 13, EOS], [EOS], [*range(300, 311), EOS], [21, EOS], [31, 32, 33, 34, 35, EOS]]
TOKENS = list(itertools.chain(*DOCUMENTS))
EDGES = [0, *itertools.accumulate(map(len, DOCUMENTS))]
FLAGS = [token % 3 > 0 for token in TOKENS]


class Reading(NamedTuple):
    tokens: list
    edges: list
    flags: list | None = None

    def split(self, values):
        assert self.edges == sorted(self.edges) and self.edges[0] == 0 and self.edges[-1] <= len(self.tokens)
        return [values[start:stop] for start, stop in itertools.pairwise(self.edges)]

    def documents(self):
        return self.split(self.tokens)

    def masks(self):
        return self.split([bool(flag) for flag in self.flags or [True] * len(self.tokens)])

    def _trained(self):
        return list(zip(self.tokens, self.flags or [True] * len(self.tokens), strict=True))

    def windows(self):
        return [[one, other] for (one, _), (other, flag) in itertools.pairwise(self._trained()) if flag]

    def packed(self):
        pairs = itertools.chain(*map(itertools.pairwise, self.split(self._trained())))
        return sorted([one, other] for (one, _), (other, flag) in pairs if flag)


def _pairs(rows):
    """Each input and target that is trained on. Every field is made, so the kernel follows the index too."""
    both = (np.stack([batch["inputs"], batch["targets"]], -1)[batch["weights"] > 0] for batch in rows.batch(16))
    return [pair for pairs in both for pair in pairs.tolist()]


USES = [
    (lambda corpus: [document.tolist() for document in corpus], Reading.documents),
    (lambda corpus: [corpus.loss_mask(i).tolist() for i in range(len(corpus))], Reading.masks),
    (lambda corpus: _pairs(_windows(corpus, WIDTH)), Reading.windows),
    (lambda corpus: sorted(_pairs(_packed(corpus, WIDTH))), Reading.packed),
    (lambda corpus: sorted(_pairs(_packed(corpus, WIDTH, block=2))), Reading.packed),
]


def placed(case, files):
    """A folder with the files. One in four is in a store, where opening checks less and nothing is mapped."""
    if case.seed % 4 != 1:
        case.write(files)
        return str(case.folder)
    fsspec.filesystem("memory").store.clear()
    fsspec.filesystem("memory").pipe({f"{case.folder}/{name}": data for name, data in files.items()})
    return f"memory://{case.folder}"


def check_uses(case, corpus, names, readings):
    """Each use stands alone, as a training run that only reads windows does."""
    for use, oracle in USES if corpus is not REFUSED else ():
        case.expect(functools.partial(use, corpus), names, *(plainly(oracle, reading) for reading in readings))


def check(case, sound, ways, oracle, **options):
    """Damages one of the `sound` files, in one of its `ways`, and opens the first."""
    name = case.random.choice(list(ways))
    files = {**sound, name: case.damaged(sound[name], damage.anywhere, *ways[name])}
    path, readings = f"{placed(case, files)}/{next(iter(sound))}", [plainly(oracle, each) for each in (files, sound)]
    check_uses(case, case.attempt(lambda: js.open_tokens(path, **options), list(files)), list(files), readings)


def unpacked(code, data):
    return [value for (value,) in struct.iter_unpack(f"<{code}", data)]


def packed(code, values):
    return struct.pack(f"<{len(values)}{code}", *values)


def delimited(tokens, delimiter, leads=False):
    starts = {place + (not leads) for place, token in enumerate(tokens) if token == delimiter}
    return Reading(tokens, sorted({0, len(tokens), *starts}))


def llmc(case):
    kinds = {20240520: (1, "H"), 20240801: (7, "I")}

    def oracle(files):
        magic, version, count = struct.unpack_from("<3i", files["a.bin"])
        tokens = unpacked(kinds[magic][1], files["a.bin"][1024:])
        assert (version, count) == (kinds[magic][0], len(tokens))
        return delimited(tokens, EOS, leads=True)

    magic, (version, code) = case.random.choice(list(kinds.items()))
    data = packed("i", [magic, version, len(TOKENS)]).ljust(1024, b"\0") + packed(code, TOKENS)
    ways = [damage.integers(*damage.array(0, 12, 4)), damage.integers(*damage.array(1024, len(data), 4))]
    check(case, {"a.bin": data}, {"a.bin": ways}, oracle, bos_id=EOS)


def megatron(case):
    codes = {1: "B", 2: "b", 3: "h", 4: "i", 5: "q", 8: "H"}

    def oracle(files):
        magic, version, kind, count, documents = struct.unpack_from("<9sQBQQ", files["a.idx"])
        assert (magic, version) == (b"MMIDIDX\0\0", 1)
        tokens, width = unpacked(codes[kind], files["a.bin"]), struct.calcsize(codes[kind])
        starts = [*struct.unpack_from(f"<{count}q", files["a.idx"], 34 + 4 * count), len(files["a.bin"])]
        firsts = struct.unpack_from(f"<{documents}q", files["a.idx"], 34 + 12 * count)
        return Reading(tokens, [starts[first] // width if 0 <= first <= count else -1 for first in firsts])

    kind = case.random.choice([3, 4, 5, 8])
    starts, width = sorted([*EDGES[:-1], 9]), struct.calcsize(codes[kind])  # One document has two sequences.
    index = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, kind, 6, 6) + packed("i", np.diff([*starts, len(TOKENS)]))
    index += packed("q", [start * width for start in starts] + [0, 1, 2, 4, 5, 6])
    fields = (9, 8), (17, 1), (18, 8), (26, 8), *damage.array(34, 58, 4), *damage.array(58, len(index), 8)
    ways = {"a.bin": [damage.integers(*damage.array(0, 20 * width, width))], "a.idx": [damage.integers(*fields)] * 4}
    check(case, {"a.bin": packed(codes[kind], TOKENS), "a.idx": index}, ways, oracle)


def datatrove(case):
    def oracle(files):
        width = files["a.ds.metadata"].decode(errors="replace").split("\n")[0].strip().split("|")[-1]
        tokens = unpacked({"2": "H", "4": "I"}[width], files["a.ds"])
        assert len(files["a.ds.loss"]) == len(tokens)
        return Reading(tokens, [0, *unpacked("Q", files["a.ds.index"])], files["a.ds.loss"])

    files = {"a.ds": packed("H", TOKENS), "a.ds.index": packed("Q", EDGES[1:]), "a.ds.loss": bytes(FLAGS)}
    ends = [damage.integers(*damage.array(0, 40, 8))] * 4
    ways = {"a.ds": [], "a.ds.index": ends, "a.ds.loss": [], "a.ds.metadata": damage.TEXT}
    check(case, {**files, "a.ds.metadata": b"odd|name|2\n25\n25 T"}, ways, oracle)


def npy(case):
    def oracle(files):
        data = files["a.npy"]
        start = 10 if data[6] == 1 else 12
        stop = start + int.from_bytes(data[8:start], "little")
        header = ast.literal_eval(data[start:stop].decode("latin-1"))
        tokens, shape = np.frombuffer(data[stop:], header["descr"]).tolist(), header["shape"]
        assert data[:6] == b"\x93NUMPY" and len(tokens) == math.prod(shape)
        assert len(shape) == 1 or (len(shape) == 2 and not header["fortran_order"])
        return Reading(tokens, list(range(0, len(tokens) + 1, shape[-1])) if tokens else [0])

    def field(random, data):
        shapes = ["()", "(True,)", "(25, True)", "(-5, -5)", f"(0, {2**64})", f"({2**64}, 0)", "(5, 5, 1)", "[25]"]
        kinds = ["'>u2'", "'<f2'", "'O'", "'|b1'", "'<i2'", "'u1'", "[('a', '<u2')]", "('<u2', 1)", "'<m8'", "5"]
        header = {"descr": "'<u2'", "fortran_order": "False", "shape": str(shape)}
        header |= random.choice([{"descr": random.choice(kinds)}, {"shape": random.choice(shapes)}])
        header["fortran_order"] = random.choice(["False", "False", "True", "0"])
        text = "{" + ", ".join(f"'{key}': {value}" for key, value in header.items()) + "}"
        return b"\x93NUMPY\x01\0\x76\0" + text.ljust(117).encode() + b"\n" + data[128 : random.choice([128, None])]

    shape, version = case.random.choice([(25,), (5, 5)]), case.random.choice([(1, 0), (2, 0), (3, 0)])
    np.lib.format.write_array(out := io.BytesIO(), np.array(TOKENS, "<u2").reshape(shape), version)
    ways = [field, field, damage.number, damage.character, damage.integers((6, 1), (7, 1), (8, 2), (8, 4))]
    check(case, {"a.npy": out.getvalue()}, {"a.npy": ways}, oracle)


def headerless(case):
    dtype, code = case.random.choice([("uint16", "H"), ("uint32", "I"), ("int64", "q")])
    data = packed(code, TOKENS)
    ways = {"a.bin": [damage.integers(*damage.array(0, len(data), struct.calcsize(code)))]}
    options = {"dtype": dtype, "eos_id": EOS}
    check(case, {"a.bin": data}, ways, lambda files: delimited(unpacked(code, files["a.bin"]), EOS), **options)


def dolma(case):
    def oracle(files):
        text = gzip.decompress(files["a.csv.gz"]).decode("utf-8-sig", "replace")
        spans = [(int(row[0]), int(row[1])) for row in csv.reader(io.StringIO(text, newline="")) if row]
        edges = [0, *(stop for _, stop in spans)]
        assert [start for start, _ in spans] == edges[:-1]
        return Reading(unpacked("H", files["a.npy"]), edges)

    def within(random, data):
        return gzip.compress(random.choice(damage.TEXT)(random, rows), mtime=0)

    rows = "".join(f'{start},{stop},"an id, quoted",web\r\n' for start, stop in itertools.pairwise(EDGES)).encode()
    files = {"a.npy": packed("H", TOKENS), "a.csv.gz": gzip.compress(rows, mtime=0)}
    check(case, files, {"a.csv.gz": [within] * 4}, oracle, dtype="uint16")


def arrow_column(case):
    """A Hugging Face data set on disk. The kernel reads its ids in place, at addresses that Arrow's reader implies."""

    def oracle(files):
        documents = []
        for listed in json.loads(files["state.json"])["_data_files"]:
            (table := pa.ipc.open_stream(files[listed["filename"]]).read_all()).validate(full=True)
            documents += table["ids"].to_pylist()
        return Reading(list(itertools.chain(*documents)), [0, *itertools.accumulate(map(len, documents))])

    table = pa.table({"ids": pa.array(DOCUMENTS, pa.list_(pa.int32()))})
    with pa.ipc.new_stream(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    sound = {"a.arrow": out.getvalue(), "state.json": b'{"_data_files": [{"filename": "a.arrow"}], "_split": null}'}
    name = case.random.choice(["a.arrow", "a.arrow", "a.arrow", "state.json"])
    fields = (damage.integers(*damage.array(0, out.tell(), width)) for width in (4, 8))
    files = {
        **sound,
        name: case.damaged(sound[name], *(damage.JSON if name == "state.json" else [damage.anywhere, *fields])),
    }
    path, names = placed(case, files), [case.folder.name]
    corpus = case.attempt(lambda: js.open_tokens(path, column="ids"), names)
    check_uses(case, corpus, names, [plainly(oracle, each) for each in (files, sound)])


def files_in(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if not path.name.startswith(".")}


@functools.cache
def our_corpus():
    """Two shards, with a loss mask, kept fields and a vocabulary."""
    lines = [{"q": "a b", "text": "c d e f " * number, "id": number, "url": f"u{number}"} for number in range(1, 5)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        options = {"prompt_field": "q", "keep": ["id", "url"], "shard_bytes": 140, "workers": 1, "progress": False}
        words = js.Vocabulary({word: 250 + 2 * number for number, word in enumerate("abcdef")})
        js.prepare(f"{folder}/a.jsonl", f"{folder}/out", tokenizer=words, **options)
        return files_in(f"{folder}/out")


def _ours(files):
    tokens, edges, flags = [], [0], []
    for shard in json.loads(files["manifest.json"])["shards"]:
        data = {kind: files[file["name"]][128:] for kind, file in shard["files"].items()}
        edges += [len(tokens) + end for end in unpacked("q", data["offsets"])[1:]]
        tokens += unpacked({"uint8": "B", "uint16": "H", "uint32": "I"}[shard["dtype"]], data["tokens"])
        flags += data.get("mask", [])
    return Reading(tokens, edges, flags)


def _kept(files):
    listed = json.loads(files["manifest.json"]).get("kept", {})
    parts = {
        name: [files[part["files"][name]["name"]] for part in listed["parts"]] for name in listed.get("fields", [])
    }
    return {name: [value for data in datas for value in json.loads(data)] for name, datas in parts.items()}


def _check_ours(case, files, names):
    path, versions = placed(case, files), (files, our_corpus())
    corpus = case.attempt(lambda: js.open_tokens(path), names)
    check_uses(case, corpus, names, [plainly(_ours, each) for each in versions])
    if corpus is not REFUSED:
        kept = [plainly(_kept, each) for each in versions]
        case.expect(lambda: {name: values.tolist() for name, values in corpus.kept.items()}, names, *kept)
        case.attempt(lambda: repr(_windows(corpus, WIDTH).batch(2).explain(0)), names)
        case.attempt(lambda: js.mix(dict.fromkeys("ab", _windows(corpus, WIDTH)), {"a": 1, "b": 1}), names)
        case.attempt(lambda: corpus.vocab_size is None or range(corpus.vocab_size), names)
    for command in case.random.sample(["info", "show", "verify"], 1 if case.seed else 3):
        result = CliRunner().invoke(main, [command, path])
        if not isinstance(result.exception, SystemExit | None):
            case.attempt(functools.partial(_raise, result.exception), names)
        if result.exit_code and not (case.seed and any(name in result.output for name in names)):
            raise Finding(f"`jaxstream {command}` names no file: {result.output[-300:]!a}")


def _raise(error):
    raise error


def manifest(case):
    files = {**our_corpus(), "manifest.json": case.damaged(our_corpus()["manifest.json"], *damage.JSON)}
    _check_ours(case, files, [case.folder.name, "manifest"])


def our_shards(case):
    """Half of the time the manifest is given the new checksum, since damage deep in a large file is not checked."""
    sound = our_corpus()
    kind = case.random.choice(["offsets.npy", "offsets.npy", "tokens.npy", "mask.npy", "kept.json"])
    old = sound[name := case.random.choice([name for name in sound if name.endswith(kind)])]
    ways = damage.JSON if kind == "kept.json" else [damage.anywhere, damage.integers(*damage.array(128, len(old), 8))]
    files = {**sound, name: (new := case.damaged(old, *ways))}
    if kind != "kept.json" and case.random.random() < 0.5:
        for checksum in (lambda data: hashlib.sha256(data).hexdigest(), digest):
            files["manifest.json"] = files["manifest.json"].replace(checksum(old).encode(), checksum(new).encode())
    _check_ours(case, files, [name, "the vocabulary has no id"])


def damage_cache(case):
    """The cache is only a copy, so no damage to it may change a result or raise an error."""
    paths = sorted((case.folder / ".cache").iterdir(), key=Path.read_bytes)
    paths.sort(key=lambda path: path.stat().st_size)
    contents = [path.read_bytes() for path in paths]
    for path, data in zip(paths, contents, strict=True):
        fields = damage.integers(*damage.array(0, len(data), 8), (len(data) - 16, 8))
        damaged = case.damaged(data, damage.anywhere, fields, lambda random, _: random.choice(contents))
        path.unlink()  # It may still be mapped.
        path.write_bytes(damaged if case.random.random() < 0.7 else data)


def token_cache(case):
    """The indexes of delimiters, of Dolma's spans and of packing."""
    spans = "".join(f"{start},{stop}\n" for start, stop in itertools.pairwise(EDGES))
    case.write({"a.bin": packed("H", TOKENS), "a.csv.gz": gzip.compress(spans.encode())})
    open_it = functools.partial(
        js.open_tokens, case.folder / "a.bin", dtype="uint16", eos_id=case.random.choice([EOS, None])
    )
    _packed(open_it(), WIDTH)
    damage_cache(case)
    check_uses(case, open_it(), [], [Reading(TOKENS, EDGES)])


PARSERS = llmc, megatron, datatrove, npy, headerless, dolma, arrow_column, manifest, our_shards, token_cache
