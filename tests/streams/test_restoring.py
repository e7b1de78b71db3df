"""Bookmarks, and whose work each stream is. The tokenizer keeps a log, so a test can count what was tokenized."""

import json
import os
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import jax
import pytest
from orbax.checkpoint import v1

import jaxstream as js
from tests.cluster import launched, local_pieces
from tests.storage.servers import Server
from tests.streams.files import Logged, first_batches, records, save, spread, streamed
from tests.support import eventually, finish, one_device, plain, restored, without_bookmarks

SEQ_LEN = 64
BLOCK = 900
"""A full block has fewer documents than this, at about 22 tokens each."""
SLACK = 400
"""And a stream tokenizes fewer than this many beyond its block."""
LATE = 1400


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No stream gets to its second epoch in `LATE` steps."""
    return spread(tmp_path_factory.mktemp("many"), records(30_000))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def log(tmp_path):
    return Logged(tmp_path / "log")


def define(folder, log, size=4, **options):
    batches = js.packed(streamed(folder, tokenizer=log, **options), SEQ_LEN).batch(size)
    log.taken()
    return batches


def run_to(batches, step, **options):
    """Returns the state at this step, and its batch."""
    with js.Loader(batches, one_device(), **options) as loader:
        for _ in islice(loader, step):
            pass
        return json.loads(json.dumps(loader.get_state())), plain(next(loader))


def first_after(batches, state):
    with js.Loader(batches, one_device(), prefetch=0) as loader:
        loader.set_state(state)
        assert loader.get_state() == state or "bookmarks" not in state or "damaged" in state
        return plain(next(loader))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_restores_with_one_block_for_each_stream(folder, log, cache, caplog, workers):
    state, batch = run_to(define(folder, log), LATE, workers=workers)
    taken = log.taken()
    assert set(Counter(first for _, first in taken.elements()).values()) == {1}
    assert len({process for process, _ in taken}) == max(workers, 1)
    shutil.rmtree(cache)
    assert first_after(define(folder, log), state) == batch
    assert log.taken().total() < 4 * (BLOCK + SLACK) < taken.total() / 3
    assert not caplog.records and len(json.dumps(state)) < 1200


def test_without_bookmarks_a_stream_is_counted_again_with_advice(folder, log, cache, caplog):
    state, batch = run_to(define(folder, log), LATE)
    damaged = json.loads(json.dumps(state)) | {"damaged": True}
    next(iter(damaged["bookmarks"]["layouts"].values()))["marks"][0][1] += 1
    for saved in (without_bookmarks(state), damaged):
        shutil.rmtree(cache)
        caplog.clear()
        assert first_after(define(folder, log), saved) == batch
        assert log.taken().total() > 10 * BLOCK
        (advice,) = caplog.records
        assert "no bookmark near this step" in advice.message and "index_dir" in advice.message


def test_the_index_cache_has_bookmarks_for_a_bare_step(folder, log, cache):
    _, batch = run_to(define(folder, log), LATE)
    assert plain(define(folder, log)[LATE]) == batch
    assert log.taken().total() < 4 * (BLOCK + SLACK)
    for path in cache.glob("*.bookmarks"):
        path.write_bytes(path.read_bytes().replace(b"[1, ", b"[2, ")[:-3])
    assert plain(define(folder, log)[LATE]) == batch


def test_the_cache_gives_no_bookmark_to_other_code_or_changed_files(tmp_path, cache):
    """The changes lie beyond what a state's probe or samples would see."""
    listed = records(6000)
    folder = spread(tmp_path, listed)

    def late_batch(dropped):
        text = streamed(folder, 1, where=lambda record: record["n"] != dropped)
        with js.Loader(js.windows(text, SEQ_LEN).batch(4), one_device(), start_step=300, prefetch=0) as loader:
            return plain(next(loader)), loader.get_state()["bookmarks"]["layouts"].popitem()[1]["marks"]

    late_batch(-1)
    spans = js.packed(streamed(folder, 1), SEQ_LEN).batch(4).explain(200)[0].spans
    span = max(spans, key=lambda span: span.stop)
    number = int(span.tokens()[0]) - 10
    filtered = late_batch(number)
    shutil.rmtree(cache)
    assert late_batch(number) == filtered

    late_batch(-1)
    listed[number]["text"] = listed[number]["text"].split()[0].ljust(len(listed[number]["text"]))
    save(folder / f"{number % 4}.jsonl", listed[number % 4 :: 4])
    changed = late_batch(-1)
    shutil.rmtree(cache)
    assert late_batch(-1) == changed


def test_a_mixture_restores_from_its_bookmarks(folder, log, cache):
    def mixture():
        sources = {name: js.packed(streamed(folder, seed=n, tokenizer=log), SEQ_LEN) for n, name in enumerate("ab")}
        log.taken()
        return js.mix(sources, {"a": 5, "b": 2}).batch(4).skip(range(10, 20))

    state, batch = run_to(mixture(), LATE)
    shutil.rmtree(cache)
    assert first_after(mixture(), state) == batch
    assert log.taken().total() < 2 * 4 * (BLOCK + SLACK)


def test_a_change_is_refused_at_the_restore_and_a_move_is_not(tmp_path):
    listed = records(300)
    folder = spread(tmp_path, listed)

    def batches(path=folder, seq_len=SEQ_LEN, **options):
        return js.packed(streamed(path, **{"where": lambda record: record["n"] % 3} | options), seq_len).batch(4)

    state, batch = run_to(batches(), 30)
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copy)
    assert plain(next(restored(batches(moved, where=lambda r: bool(r["n"] % 3)), state))) == batch
    with Server(folder) as server:
        assert plain(next(restored(batches([f"{server.url}/{n}.jsonl" for n in range(4)]), state))) == batch
    save(moved / "2.jsonl", listed[2::4][::-1])
    changes = [
        ({"path": moved}, "data fingerprint"),
        ({"where": lambda record: record["n"] % 4}, "filter"),
        ({"map": lambda record: {"text": record["text"] + " 3"}}, "functions"),
        ({"tokenizer": "bytes"}, "tokenizer"),
        ({"seed": 1}, "stream seed was 0"),
        ({"streams": 2}, "streams was 4"),
        ({"seq_len": 32}, "seq_len was 64"),
    ]
    for change, message in changes:
        with pytest.raises(ValueError, match=message):
            restored(batches(**change), state)


def test_a_saved_state_with_bookmarks_still_leads_to_its_batch(tmp_path, log):
    """A failure here breaks users' runs: never update the golden file."""
    saved = json.loads((Path(__file__).parents[1] / "golden/stream-state.json").read_text())
    (tmp_path / "a.txt").write_text("".join(f"{10 + n}{' 5' * (n * n % 41)}\n" for n in range(20_000)))
    with restored(define(tmp_path / "a.txt", log, 2, streams=2), saved["state"]) as loader:
        assert plain(next(loader))["inputs"] == saved["inputs"]
    assert log.taken().total() < 2 * 2 * (BLOCK + SLACK)


def host(folder, log, run, first, last):
    """Restores, trains and saves through Orbax. The hosts share no disk but the checkpoint's."""
    os.environ["JAXSTREAM_CACHE"] = f"{run}-cache-{first}-{jax.process_index()}"
    with js.Loader(define(folder, Logged(f"{log}-{jax.process_index()}")), prefetch=0) as loader:
        with v1.training.Checkpointer(run) as checkpointer:
            if first:
                checkpointer.load_checkpointables(first, {"data": loader})
            for batch in islice(loader, last - first):
                pieces = [(bounds[0][0], values.tolist()) for bounds, values in local_pieces(batch["inputs"])]
            checkpointer.save_checkpointables(last, {"data": loader})
        print("REPORT", json.dumps({"pieces": pieces, "state": loader.get_state()}))


def test_each_host_reads_its_own_streams_and_orbax_restores_on_other_hosts(folder, log, tmp_path):
    expected = first_batches(define(folder, log), 702)
    for hosts, first, last in ((2, 0, 700), (4, 700, 701), (1, 701, 702)):
        with launched(host, hosts, 4 // hosts, folder, tmp_path / str(first), tmp_path / "run", first, last) as running:
            reports = [json.loads(finish(process).partition("REPORT")[2].splitlines()[0]) for process in running]
        rows = sorted(piece for report in reports for piece in report["pieces"])
        assert [values[0] for _, values in rows] == expected[last - 1]["inputs"]
        assert all(report["state"] == reports[0]["state"] for report in reports)
        assert ("bookmarks" in reports[0]["state"]) == (hosts == 1)
        taken = [Logged(f"{tmp_path / str(first)}-{number}").taken() for number in range(hosts)]
        assert set(Counter(first for own in taken for _, first in own.elements()).values()) == {1}
        assert not first or all(own.total() < 4 // hosts * (BLOCK + SLACK) for own in taken)


def waits_for_a_ramp(folder, log):
    """At step 1,200 each of two hosts takes over a stream of the other's."""
    log = Logged(f"{log}-{jax.process_index()}")
    with js.Loader(define(folder, log, {0: 2, 1200: 4}), prefetch=0) as loader:
        next(loader)
        total = Counter()
        eventually(lambda: total.update(log.taken()) or total.total() > 2 * 700)


def test_a_stream_that_a_ramp_will_bring_is_counted_in_the_background(folder, tmp_path):
    with launched(waits_for_a_ramp, 2, 1, folder, tmp_path / "log") as running:
        for process in running:
            finish(process)


def test_what_a_skip_passes_over_is_counted_in_the_background(folder, log, cache, caplog):
    expected = plain(define(folder, log)[LATE])
    shutil.rmtree(cache)
    caplog.clear()
    with js.Loader(define(folder, log).skip(range(3, LATE)), one_device(), prefetch=0) as loader:
        next(loader)

        def is_counted():
            loader.get_state()  # This writes the bookmarks.
            marks = [
                json.loads(path.read_text())["layouts"].popitem()[1]["marks"] for path in cache.glob("*.bookmarks")
            ]
            return len(marks) == 4 and all(own[-1][1] > LATE - 256 for own in marks)

        eventually(is_counted)
        assert [plain(next(loader)) for _ in range(3)][-1] == expected
    assert not caplog.records


def test_a_change_that_the_probe_misses_is_refused_at_the_first_batch(folder, cache):
    def batches(where):
        return js.packed(streamed(folder, where=where), SEQ_LEN).batch(4)

    probed = set()
    batches(lambda record: probed.add(record["n"]) or True)
    state, _ = run_to(batches(lambda record: True), 500)
    changed = batches(lambda record: record["n"] in probed or record["n"] % 8 < 4)
    with restored(changed, state) as loader, pytest.raises(ValueError, match="no longer end where its bookmarks say"):
        next(loader)


def test_a_state_of_other_versions_of_the_files_adds_nothing_to_the_cache(tmp_path, cache):
    folder = spread(tmp_path, records(3000))
    state, batch = run_to(js.packed(streamed(folder, 1), SEQ_LEN).batch(4), 100)
    shutil.rmtree(cache)
    os.utime(folder / "0.jsonl", (0, 0))
    with restored(js.packed(streamed(folder, 1), SEQ_LEN).batch(4), state) as loader:
        assert plain(next(loader)) == batch and len(list(islice(loader, 100))) == 100
    assert not list(cache.glob("*.bookmarks"))
