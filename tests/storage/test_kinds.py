import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from jaxstream.storage.kinds import kind_of

TABLE = pa.table({"ids": [[1, 2], [3]]})


def captured(write):
    out = io.BytesIO()
    write(out)
    return out.getvalue()


def tar(out, format):
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))


def zipped(out):
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.txt", "text")


def arrow(out, opener):
    with opener(out, TABLE.schema) as writer:
        writer.write(TABLE)


OTHER_FILES = [
    ("tar", captured(lambda out: tar(out, tarfile.GNU_FORMAT))),
    ("tar", captured(lambda out: tar(out, tarfile.PAX_FORMAT))),
    ("zip", captured(zipped)),
    ("Parquet", captured(lambda out: pq.write_table(TABLE, out))),
    ("Arrow", captured(lambda out: arrow(out, pa.ipc.new_file))),
    ("Arrow", captured(lambda out: arrow(out, pa.ipc.new_stream))),
    ("Git LFS", b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"),
    ("UTF-16", "one line\r\n\u4e2d\u6587 \U0001f600\r\n".encode("utf-16") * 99),
    ("UTF-16", "\ufeffone line\n".encode("utf-16-be")),
    ("UTF-32", "one line\n".encode("utf-32")),
    ("gzip", gzip.compress(b"text")),
    ("zstd", pa.compress(b"text", "zstd", asbytes=True)),
    ("xz", lzma.compress(b"text")),
    ("bz2", bz2.compress(b"text")),
]


@pytest.mark.parametrize(("kind", "data"), OTHER_FILES, ids=[kind for kind, _ in OTHER_FILES])
def test_files_from_their_own_writers_are_known(kind, data):
    assert kind in kind_of(data[:1024])


def test_text_and_tokens_that_begin_like_a_signature_are_not():
    assert [kind_of(text) for text in (b"", b"PAR1 is a gene", b"BZh9", b"PK", b"%PDF-1.4 is old")] == [None] * 5
    rng = np.random.default_rng(0)
    for dtype in ("<u2", "<u4"):
        for first in (0x8B1F, 0xFEFF, 0xFFFE, 0x4B50, 0x5A42, 0xFFFF, 0xB528):
            heads = np.column_stack([np.full(200, first), rng.zipf(1.2, (200, 511)) % 65536]).astype(dtype)
            assert {kind_of(head.tobytes()[:1024]) for head in heads} == {None}


@pytest.mark.parametrize(
    ("names", "path", "kept"),
    [
        ("x.jsonl README.md _SUCCESS LICENSE _temporary/0/x.jsonl", "", "x.jsonl"),
        ("x.jsonl README.md _SUCCESS", "*", "x.jsonl"),
        ("x.jsonl README.md", "README.md", "README.md"),
        ("x.jsonl _temporary/y.jsonl", "_temporary", "_temporary/y.jsonl"),
        ("_temporary/y.jsonl", "", ""),
        ("README.md guide.md _SUCCESS", "", "README.md guide.md"),
        ("a/README b/README", "", "a/README b/README"),
        ("_a.txt readme_first.txt", "", "_a.txt readme_first.txt"),
    ],
)
def test_clutter_is_passed_over_unless_it_was_named(tmp_path, caplog, names, path, kept):
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(js.FileList.find(tmp_path / path)) == [f"{tmp_path}/{name}" for name in kept.split()]
    assert not caplog.records
