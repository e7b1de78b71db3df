"""A limit on file size makes the kernel refuse writes, as a full disk does, with no need for a mount."""

import os

import numpy as np

import jaxstream as js
from tests.storage.servers import Server
from tests.support import documents, finish, start_python

LIMITED = "import resource, sys, jaxstream as js; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"


def test_prepare_fails_clearly_keeps_the_old_corpus_and_resumes(tmp_path):
    (tmp_path / "a.txt").write_text("short\n")
    (tmp_path / "b.txt").write_text("x" * 30_000)
    js.write_tokens(tmp_path / "out", [[1, 2]])
    call = "js.prepare('*.txt', 'out', format='files', shard_bytes=6, workers=1, overwrite=True)"
    error = finish(start_python("-B", "-c", LIMITED + call, cwd=tmp_path), 1)
    assert "File too large" in error and f"writing to {tmp_path / 'out'}" in error
    assert js.open_tokens(tmp_path / "out")[0].tolist() == [1, 2]
    finish(start_python("-B", "-c", f"import jaxstream as js; {call}", cwd=tmp_path))
    assert [len(doc) for doc in js.open_tokens(tmp_path / "out")] == [7, 30_002]


def test_an_index_that_cannot_be_written_leaves_nothing_behind(tmp_path):
    js.write_tokens(tmp_path / "c", documents(9000, 9))
    script, cache = LIMITED + "js.packed(js.open_tokens('c'), 8)", {"JAXSTREAM_CACHE": str(tmp_path / "cache")}
    assert "set JAXSTREAM_CACHE" in finish(start_python("-B", "-c", script, cwd=tmp_path, env=cache), 1)
    assert [name for name in os.listdir(tmp_path / "cache") if not name.endswith(".lock")] == []


def test_a_page_cache_that_cannot_be_written_is_done_without(tmp_path):
    np.full(300_000, 3, "<u2").tofile(tmp_path / "a.bin")
    script = "print(js.open_tokens(sys.argv[1], dtype='uint16', store=js.Store(cache_dir='pages'))[0].sum())"
    with Server(tmp_path) as server:
        assert int(finish(start_python("-B", "-c", LIMITED + script, f"{server.url}/a.bin", cwd=tmp_path))) == 900_000
    assert not [path for path in (tmp_path / "pages").rglob("*") if path.is_file()]
