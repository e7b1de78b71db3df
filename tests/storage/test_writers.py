"""Two processes write one corpus at once. Each is held at chosen points, so every run has the same overlap."""

import json
import subprocess
import threading
import types
import uuid
from functools import partial

import pytest
import s3fs

import jaxstream as js
from tests.storage.servers import Server, answer, s3_options
from tests.support import finish, start_python

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

# For each request, it writes three shards. With the first in place, it waits to be told to go on or to fail.
WRITER = """
import json, pathlib, sys, jaxstream as js

def ids(text):
    if text.endswith("2"):
        print("held", flush=True)
        if input() == "fail":
            raise RuntimeError("told to fail")
    return text.encode()

def write(call, letter, url, options):
    store, lines = js.Store(options=options), [f"{letter}{number}" for number in range(3)]
    if call == "write_tokens":
        lines[1] *= 2**19  # Short documents would be held back, to be written together.
        return js.write_tokens(url, map(ids, lines), shard_tokens=1, store=store)
    for line in lines:
        pathlib.Path(f"{line}.txt").write_text(line)
    settings = {"add_eos": False, "shard_bytes": 1, "workers": 1, "progress": False, "store": store}
    return js.prepare(f"{letter}?.txt", url, tokenizer=ids, overwrite=call == "overwrite", **settings)

for request in sys.stdin:
    try:
        print("".join(bytes(document[:2]).decode() for document in write(*json.loads(request))), flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error!s:.300}", flush=True)
"""

CALLS = ["write_tokens", "prepare", "overwrite"]
A = "a0a1a2"
B = "b0b1b2"


class Writer:
    def __init__(self, folder):
        self.process = start_python("-c", WRITER, stdin=subprocess.PIPE, cwd=folder)

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)

    def reply(self):
        return self.process.stdout.readline().strip()

    def begin(self, call, letter, place):
        self.tell(json.dumps([call, letter, place.url, place.store.options]))
        return self.reply()

    def end(self, how="go on"):
        self.tell(how)
        return self.reply()


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    pair = [Writer(tmp_path_factory.mktemp("inputs")) for _ in range(2)]
    yield pair
    for writer in pair:
        finish(writer.process)


@pytest.fixture
def local(tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    return types.SimpleNamespace(url=str(tmp_path), store=js.Store(), files=files)


@pytest.fixture(scope="module")
def proxy(moto):
    """One for all the tests, because a client for a new endpoint is slow to make."""
    with Server(moto) as server:
        client = s3fs.S3FileSystem(use_listings_cache=False, **s3_options(server.url))
        client.call_s3("create_bucket", Bucket="writers")
        yield server, client


@pytest.fixture
def s3(proxy, monkeypatch):
    server, client = proxy
    url = f"s3://writers/{uuid.uuid4().hex}"
    store = js.Store(options=s3_options(server.url), attempts=1)
    around = partial(monkeypatch.setattr, server, "around")
    return types.SimpleNamespace(url=url, store=store, files=partial(client.find, url), around=around)


def corpus_at(place):
    """The start of each document, if the folder holds one whole corpus and nothing else."""
    assert len(place.files()) == 1 + 2 * 3
    return "".join(bytes(document[:2]).decode() for document in js.open_tokens(place.url, store=place.store))


def with_an_old_corpus(place, *calls):
    if "prepare" not in calls:  # It would refuse to start.
        js.write_tokens(place.url, [b"old"], store=place.store)


@pytest.mark.parametrize("second", CALLS)
@pytest.mark.parametrize("first", CALLS)
def test_a_second_writer_to_a_local_folder_is_refused_and_changes_nothing(writers, local, first, second):
    one, two = writers
    with_an_old_corpus(local, first, second)
    assert one.begin(first, "a", local) == "held"
    before = local.files()
    refusal = two.begin(second, "b", local)
    after = local.files()
    assert one.end() == A == corpus_at(local)
    assert refusal.startswith(f"FileExistsError: another process is writing to {local.url}") and after == before


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ("write_tokens", "write_tokens", 0),
        ("prepare", "prepare", 1),
        ("overwrite", "overwrite", 0),
        ("prepare", "write_tokens", 1),
    ],
)
def test_in_a_bucket_the_first_to_finish_wins_and_the_other_is_told(writers, s3, first, second, winner):
    with_an_old_corpus(s3, first, second)
    assert [writers[0].begin(first, "a", s3), writers[1].begin(second, "b", s3)] == ["held", "held"]
    won = writers[winner].end()
    lost = writers[1 - winner].end()
    assert lost.startswith(f"FileExistsError: another process wrote a corpus to {s3.url}")
    assert won == [A, B][winner] == corpus_at(s3)


@pytest.mark.parametrize("call", ["write_tokens", "prepare"])
def test_of_two_that_reach_the_manifest_together_one_wins(writers, s3, call):
    with_an_old_corpus(s3, call)
    assert [writers[0].begin(call, "a", s3), writers[1].begin(call, "b", s3)] == ["held", "held"]
    together = threading.Barrier(2, timeout=60)
    in_turn = threading.Lock()

    def meet(request, serve):
        if request.command == "PUT" and request.path.endswith("/manifest.json"):
            together.wait()
        with in_turn:  # S3 tests a condition and writes in one step, and moto in two.
            return serve()

    s3.around(meet)
    for writer in writers:
        writer.tell("go on")
    lost, won = sorted(writer.reply() for writer in writers)
    assert lost.startswith("FileExistsError: another process wrote") and won == corpus_at(s3)


@pytest.mark.parametrize("call", ["write_tokens", "prepare"])
def test_hosts_that_write_the_same_corpus_to_a_bucket_all_get_it(writers, s3, call):
    assert [writer.begin(call, "a", s3) for writer in writers] == ["held", "held"]
    assert [writer.end() for writer in writers] == [A, A] and corpus_at(s3) == A


@pytest.mark.parametrize("fails", ["first", "last"])
def test_a_writer_that_fails_takes_none_of_the_others_files(writers, s3, fails):
    one, two = writers
    assert [one.begin("write_tokens", "a", s3), two.begin("write_tokens", "b", s3)] == ["held", "held"]
    replies = [one.end("fail"), two.end()] if fails == "first" else [two.end(), one.end("fail")]
    assert sorted(replies) == ["RuntimeError: told to fail", B] and corpus_at(s3) == B


def test_writing_the_old_corpus_again_takes_none_of_a_rivals_files(writers, s3):
    one, two = writers
    assert [one.begin("write_tokens", "a", s3), one.end()] == ["held", A]
    assert [one.begin("write_tokens", "a", s3), two.begin("write_tokens", "b", s3)] == ["held", "held"]
    assert [one.end(), two.end()] == [A, B] and corpus_at(s3) == B


def test_a_corpus_whose_files_were_removed_meanwhile_does_not_replace_the_old_one(writers, local, tmp_path):
    js.write_tokens(tmp_path, [b"old"])
    old = local.files()
    assert writers[0].begin("overwrite", "a", local) == "held"
    victim = max(local.files().keys() - old.keys())
    (tmp_path / victim).unlink()
    assert f"{victim} was removed before the corpus was complete" in writers[0].end()
    assert bytes(js.open_tokens(tmp_path)[0]) == b"old"


def test_a_server_that_takes_no_conditions_is_written_to_all_the_same(s3):
    refused = []

    def refuse(request, serve):
        if request.command == "PUT" and (request.headers["If-Match"] or request.headers["If-None-Match"]):
            refused.append(request.path)
            return answer(501, b"<Error><Code>NotImplemented</Code></Error>")
        return serve()

    s3.around(refuse)
    assert [js.write_tokens(s3.url, [[token]], store=s3.store)[0][0] for token in (1, 2)] == [1, 2]
    assert len(refused) == 2
