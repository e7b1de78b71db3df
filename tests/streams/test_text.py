"""What a stream of text gives: every record once in an epoch, with the ids that `prepare` would give it."""

import json
import random
import subprocess
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxstream as js
from tests.storage.servers import Server
from tests.streams.files import EOS, FIRST, by_epoch, first_batches, ids_in, records, save, segments, spread, streamed
from tests.support import command, finish, refused, start_python
from tests.text.models import GPT2, SMOL, downloaded

ENDINGS = [".txt", ".jsonl", ".json", ".csv", ".parquet", ".arrow", ".jsonl.gz", ".txt.xz", ".csv.bz2"]


def expected(listed):
    return sorted([*ids_in(record["text"]), EOS] for record in listed)


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_record_comes_once_in_each_epoch(tmp_path, ending):
    listed = records(200)
    first, second = by_epoch(js.packed(streamed(spread(tmp_path, listed, ending)), 64).batch(4), 2)
    assert sorted(first) == sorted(second) == expected(listed)
    assert first != second


@settings(max_examples=15)
@given(
    count=st.integers(60, 150),
    files=st.integers(1, 6),
    streams=st.sampled_from([1, 2, 4]),
    ending=st.sampled_from([".jsonl", ".parquet"]),
    every=st.integers(1, 9),
    seq_len=st.integers(3, 50),
    seed=st.integers(0, 2**64 - 1),
)
def test_no_target_is_dropped_or_repeated(tmp_path_factory, count, files, streams, ending, every, seq_len, seed):
    listed = records(count, seed=seed)
    folder = spread(tmp_path_factory.mktemp("any"), listed, ending, files)
    text = streamed(folder, streams, seed, where=lambda record: record["n"] % every == 0)

    def pairs(batch, row):
        scored = batch["weights"][row] > 0
        return list(zip(batch["inputs"][row][scored].tolist(), batch["targets"][row][scored].tolist(), strict=True))

    wanted = Counter(pair for ids in expected(listed[::every]) for pair in pairwise(ids))
    for epoch in by_epoch(js.packed(text, seq_len).batch(4), 2, pairs):
        assert Counter(epoch) == wanted


def test_windows_hold_every_token_and_pad_only_the_ends_of_blocks(tmp_path):
    listed = records(1500)
    batches = js.windows(streamed(spread(tmp_path, listed), 2), 32).batch(2)
    (rows,) = by_epoch(batches, 1, lambda batch, row: [batch["inputs"][row][batch["segment_ids"][row] > 0].tolist()])
    held = Counter(token for row in rows for token in row)
    wanted = Counter(token for ids in expected(listed) for token in ids)
    assert set(wanted - held) <= {EOS} and not held - wanted  # A block's last token may be a target only.
    assert sum(len(row) < 32 for row in rows) <= 2 * 6 < len(rows) / 50


def test_packed_rows_are_full(tmp_path):
    chance = random.Random(0)
    lengths = (min(int(chance.lognormvariate(4.5, 1)) + 1, 4000) for _ in range(6000))
    (tmp_path / "a.txt").write_text("".join("x" * length + "\n" for length in lengths))
    rows = js.packed(js.stream(tmp_path / "a.txt", tokenizer="bytes", seed=0, streams=1), 512, max_segments=32)
    batches = rows.batch(64)
    assert np.mean([(batches[step]["segment_ids"] > 0).mean() for step in range(2, 20)]) > 0.995
    assert rows.fill > 0.995


@pytest.mark.parametrize("lines", ["\r\n", "\n\n"])
def test_files_as_people_save_them_give_the_same_records(tmp_path, lines):
    listed = records(100)
    (tmp_path / "a.JSONL").write_bytes(("\ufeff" + lines.join(map(json.dumps, listed))).encode())
    (found,) = by_epoch(js.packed(streamed(tmp_path / "a.JSONL"), 64).batch(4), 1)
    assert sorted(found) == expected(listed)


def test_a_store_gives_the_batches_of_a_disk(tmp_path):
    folder = spread(tmp_path, records(200), ".parquet")
    save(folder / "more.jsonl.gz", records(20))
    with Server(folder) as server:
        urls = [f"{server.url}/{path.name}" for path in folder.iterdir()]
        remote, local = (js.packed(streamed(paths), 64).batch(4) for paths in (urls, folder))
        assert first_batches(remote, 30) == first_batches(local, 30)


def test_the_folders_of_a_table_give_fields(tmp_path):
    listed = records(100)
    for lang, own in {"en": listed[::2], "fr": listed[1::2]}.items():
        (tmp_path / f"lang={lang}").mkdir()
        save(tmp_path / f"lang={lang}" / "a.parquet", own)
    text = streamed(tmp_path / "**/*.parquet", 2, where=lambda record: record["lang"] == "fr")
    assert sorted(by_epoch(js.packed(text, 64).batch(2), 1)[0]) == expected(listed[1::2])


def with_weights(batch, row):
    ids = batch["segment_ids"][row]
    trained = (batch["weights"][row][ids == segment].tolist() for segment in range(1, ids.max() + 1))
    return list(zip(segments(batch, row), trained, strict=True))


def chats(count):
    turns = [("user", "What is {} and two?"), ("assistant", "It is {} more than two.")]
    return [{"messages": [{"role": role, "content": text.format(n)} for role, text in turns]} for n in range(count)]


@pytest.mark.parametrize(
    "name, listed, options",
    [
        (GPT2, [{"text": f"Line {n}: naïve café, 東京."} for n in range(60)], {"add_bos": True}),
        (GPT2, [{"q": f"{n} and", "text": " so on"} for n in range(60)], {"prompt_field": "q"}),
        (GPT2, [{"a": str(n)} for n in range(200)], {"map": lambda record: {"text": record["a"] * 3}}),
        (SMOL, chats(40), {"messages_field": "messages"}),
    ],
)
def test_the_ids_and_loss_masks_are_those_of_prepare(tmp_path, name, listed, options):
    downloaded(name)
    folder = spread(tmp_path, listed)
    corpus = js.prepare(folder, tmp_path / "corpus", tokenizer=name, workers=0, progress=False, **options)
    prepared = [each for batch in js.packed(corpus, 128).batch(1) for each in with_weights(batch, 0)]
    text = js.stream(folder, tokenizer=name, seed=0, streams=2, **options)
    assert sorted(by_epoch(js.packed(text, 128).batch(2), 1, with_weights)[0]) == sorted(prepared)
    assert (text.eos_id, text.vocab_size) == (corpus.eos_id, corpus.vocab_size)


def test_either_version_of_tokenizers_gives_one_order_and_one_state(tmp_path, version_1):
    downloaded(GPT2)
    folder = spread(tmp_path, [{"text": f"Sentence {n} says" + " more" * (n % 50)} for n in range(3000)])
    program = f"""
import hashlib, itertools, jaxstream as js, tokenizers
batches = js.packed(js.stream({str(folder)!r}, tokenizer={GPT2!r}, seed=0, streams=2), 64).batch(4)
print(tokenizers.__version__[0], hashlib.sha256(b"".join(b["inputs"] for b in itertools.islice(batches, 200))).digest())
print(js.Loader(batches).get_state()["definition"])
"""
    runs = [start_python("-c", f"import sys; sys.path[:0] = {path}\n{program}") for path in ([], [version_1])]
    old, new = map(finish, runs)
    assert (old[0], new[0]) == ("0", "1") and old[1:] == new[1:]


def test_random_map_goes_by_the_record_and_the_epoch(tmp_path):
    def tagged(record, rng):
        return {"text": f"{record['text'].split()[0]} {rng.integers(10**8)}"}

    folder = spread(tmp_path, records(100))
    draws = []
    for seq_len, where in ((8, None), (50, lambda record: record["n"] % 2)):
        batches = js.packed(streamed(folder, random_map=tagged, where=where), seq_len).batch(4)
        draws.append([{first: draw for first, draw, _ in epoch} for epoch in by_epoch(batches, 2)])
    every, odd = draws
    assert len({*every[0].values(), *every[1].values()}) == 200
    assert all(odd[epoch].items() < every[epoch].items() for epoch in range(2))


@pytest.mark.parametrize("ending, unit, first", [(".jsonl", "line", 1), (".parquet", "row", 0)])
def test_explain_names_the_files_and_records(tmp_path, ending, unit, first):
    folder = spread(tmp_path, records(200), ending)
    batches = js.packed(streamed(folder), 64).batch(4)
    numbers = {}
    for origin in (origin for step in range(0, 60, 7) for origin in batches.explain(step)):
        for span in origin.spans:
            place, part = divmod(span.tokens()[0] - FIRST, 4)
            assert span.files == (str(folder / f"{part}{ending}"),)
            assert span.where() == f"{span.files[0]}, {unit} {place + first}"
            assert numbers.setdefault(span.document, span.where()) == span.where()
    assert len(set(numbers.values())) == len(numbers) > 50


def test_a_document_that_explain_names_can_be_masked_in_every_epoch(tmp_path):
    batches = js.packed(streamed(spread(tmp_path, records(40))), 64).batch(4)
    span = batches.explain(0)[0].spans[0]
    masked = batches.mask_documents([span.document], from_step=0)
    for epoch in by_epoch(masked, 3, with_weights):
        assert [ids for ids, weights in epoch if not any(weights)] == [span.tokens().tolist()]


def test_streams_mix_with_each_other_and_with_corpora_and_take_stages(tmp_path):
    folder = spread(tmp_path, records(200))
    corpus = js.write_tokens(tmp_path / "corpus", [[5] * 9] * 30)
    sources = {
        "a": js.windows(streamed(folder), 8),
        "b": js.packed(streamed(folder, seed=1), 8),
        "c": js.windows(corpus, 8).shuffle(0).repeat(),
    }
    mixed = js.mix(sources, {"a": 2, "b": 1, "c": 1}, schedule={40: {"b": 1}}, batch_size=4).batch(4)
    given = first_batches(mixed, 50)
    assert all(batch["source_id"] == [1] * 4 for batch in given[40:])
    for number, name in enumerate("ab"):
        own = first_batches(sources[name].batch(4), 50)
        for row in range(4):
            taken = [batch["inputs"][row] for batch in given if batch["source_id"][row] == number]
            assert taken == [batch["inputs"][row] for batch in own[: len(taken)]] and len(taken) >= 18
    later = js.mix({"a": js.packed(streamed(folder, seed=2), 16)}, {"a": 1}).batch(8)
    staged = mixed.skip(range(3, 9)).then(later, at=5)
    assert first_batches(staged, 7) == [*given[:3], *given[9:11], *first_batches(later, 2)]
    with refused("replay"):
        sources["a"].batch(4).then(js.packed(streamed(folder), 16).batch(4), at=5)


def test_a_length_schedule_cuts_a_streams_rows(tmp_path):
    rows = js.packed(streamed(spread(tmp_path, records(200))), 32)
    short = rows.batch({0: 16, 2: 4}, seq_len={0: 8, 2: 32})
    assert [short[step]["inputs"].ravel().tolist() for step in range(4)] == [
        rows.batch(4)[step]["inputs"].ravel().tolist() for step in range(4)
    ]


def test_a_mixture_compares_a_streams_tokenizer(tmp_path):
    downloaded(GPT2)
    folder = spread(tmp_path, records(100))
    text = js.windows(js.stream(folder, tokenizer=GPT2, seed=0, streams=2), 8)
    for name in (GPT2, "bytes"):
        corpus = js.prepare(folder, tmp_path / name[-4:], tokenizer=name, workers=0, progress=False)
        sources = {"raw": text, "prepared": js.windows(corpus, 8).repeat()}
        if name == GPT2:
            assert js.mix(sources, {"raw": 1, "prepared": 1})
        else:
            with refused("tokenizers"):
                js.mix(sources, {"raw": 1, "prepared": 1})


def test_a_loss_that_was_asked_for_is_reported_once(tmp_path, caplog):
    listed = records(300)
    (found,) = by_epoch(js.packed(streamed(spread(tmp_path, listed)), 20, overlong="drop").batch(4), 1)
    assert sorted(found) == [ids for ids in expected(listed) if len(ids) <= 21]
    assert [record.message[:29] for record in caplog.records] == ["overlong='drop' loses targets"]


def test_plan_estimates_a_streams_epochs(tmp_path):
    listed = records(2000)
    folder = spread(tmp_path, listed)
    (tmp_path / "run.py").write_text(
        "import jaxstream as js\nfrom tests.streams.files import streamed\n"
        f"batches = js.packed(streamed({str(folder)!r}), 64).batch(4)\n"
    )
    steps = sum(len(ids) - 1 for ids in expected(listed)) // (64 * 4)
    report = json.loads(command("plan", f"{tmp_path / 'run.py'}:batches", "--steps", 3 * steps, "--json").output)
    assert report["sources"][0]["epochs"] == pytest.approx(3, rel=0.15)


def test_a_program_ends_cleanly_while_blocks_are_being_made(tmp_path):
    folder = spread(tmp_path, records(20000), ".parquet", 16)
    program = f"""
import jaxstream as js
batches = js.packed(js.stream({str(folder)!r}, tokenizer="bytes", seed=0, streams=16), 256).batch(16)
for step in range(60):
    batches[step]
"""
    process = start_python("-c", program, stdin=subprocess.DEVNULL)
    assert process.communicate(timeout=200) == ("", "") and process.returncode == 0
