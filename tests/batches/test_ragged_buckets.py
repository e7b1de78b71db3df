"""Buckets whose fields have their own widths: those of rows, and two corpora's separate ones."""

import itertools
import json
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import column, command, corpus_in, documents, plain, refused, restored, state_after

IDS = {"bos_id": 1, "eos_id": 2}
LENGTHS = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 9)), min_size=1, max_size=50)


def decode(row):
    audio = np.full((row["frames"], row["bins"]), row["x"] + 0.5, np.float32)
    return {"x": row["x"], "audio": audio, "text": list(range(1, row["letters"] + 1))}


def clips(frames, letters, bins=2):
    table = {"x": np.arange(len(frames)), "frames": frames, "letters": letters, "bins": np.full(len(frames), bins)}
    return js.records(table).map(decode), {"audio": frames, "text": letters}


def speech(frames, letters, bins=2, **options):
    rows, lengths = clips(frames, letters, bins)
    return js.bucketed(rows, lengths=lengths, **{"batch_size": 1, **options})


@given(LENGTHS, st.integers(1, 5), st.integers(1, 6), st.sampled_from([None, 3]), st.booleans())
def test_each_record_comes_once_and_whole(lengths, buckets, size, seed, sort):
    frames, letters = zip((1, 1), *lengths, strict=True)
    batches = speech(frames, letters, batch_size=size, num_buckets=buckets, seed=seed, sort=sort, pad_id=-1)
    assert sorted(column(batches, "index")) == list(range(len(frames))) and len(batches.specs) <= buckets
    shapes = []
    for batch in batches:
        shapes.append(shape := (batch["audio"].shape[1], batch["text"].shape[1]))
        assert not sort or batch["audio_lengths"].tolist() == sorted(batch["audio_lengths"], reverse=True)
        for row, index in enumerate(batch["index"].tolist()):
            n, m = (frames[index], letters[index]) if index >= 0 else (0, 0)
            assert batch["audio"][row].tolist() == [[index + 0.5] * 2] * n + [[0, 0]] * (shape[0] - n)
            assert batch["text"][row].tolist() == [*range(1, m + 1), *[-1] * (shape[1] - m)]
            got = [batch[name][row] for name in ("audio_lengths", "text_lengths", "x", "mask")]
            assert got == [n, m, max(index, 0), index >= 0]
    assert set(shapes) == set(batches.boundaries)
    assert batches.fill == pytest.approx(sum(frames) / (size * sum(shape[0] for shape in shapes)))


def test_the_shapes_have_nearly_the_least_padding():
    def slots(shapes):
        return sum(min((2 * a + b for a, b in shapes if a >= n and b >= m), default=10**6) for n, m in lengths)

    excess = []
    for seed in range(20):
        lengths = np.random.default_rng(seed).integers(1, 6, (14, 2)).tolist()
        best = min(map(slots, itertools.combinations(itertools.product(range(1, 6), repeat=2), 3)))
        excess.append(slots(speech(*zip(*lengths, strict=True), num_buckets=3).boundaries) / best)
    assert max(excess) < 1.05 and np.mean(excess) < 1.01


def test_padding_is_weighed_by_the_fields_size():
    frames, letters = [2, 2, 6, 6], [10, 50, 10, 50]
    assert speech(frames, letters, bins=1, num_buckets=2).boundaries == [(6, 10), (6, 50)]
    assert speech(frames, letters, bins=80, num_buckets=2).boundaries == [(2, 50), (6, 50)]


@pytest.mark.parametrize(("rate", "bins"), [(16_000, 1), (100, 80)])
def test_speech_fills_its_audio_and_is_planned_from_one_row(rate, bins):
    rng = np.random.default_rng(0)
    seconds = rng.uniform(2, 20, 10_000)
    frames, letters = (seconds * rate).astype(int), (seconds * 14 * rng.lognormal(0, 0.25, 10_000)).astype(int)
    read = []

    def counted(row):
        read.append(row["x"])
        return row

    rows, lengths = clips(frames, letters, bins)
    batches = js.bucketed(rows.map(counted), lengths=lengths, batch_size=16, num_buckets=8, seed=0)
    assert batches.fill >= 0.88 and len(batches.specs) == 8
    ((step, row),) = batches.find(1234)
    assert batches.explain(step)[row].documents == [1234] and set(read) == {0}
    assert batches.read(step, [row])["audio_lengths"].tolist() == [frames[1234]] and read[2:] == [1234]


def test_a_budget_counts_the_first_field():
    batches = speech([4, 10], [90, 3], batch_size=None, tokens_per_batch=45, multiple_of=2)
    assert sorted((spec["audio"].shape, spec["text"].shape) for spec in batches.specs) == [
        ((4, 10, 2), (4, 3)),
        ((10, 4, 2), (10, 90)),
    ]


def test_boundaries_and_overlong_records(caplog):
    lengths = [2, 3, 7, 12], [5, 1, 2, 6]
    with pytest.raises(ValueError, match=r"1 records are longer than the last boundary, 8 \(the longest needs 12\)"):
        speech(*lengths, boundaries=[4, 8])
    assert speech(*lengths, boundaries=[4, 8], overlong="keep").boundaries == [(4, 5), (8, 2), (12, 6)]
    dropped = speech(*lengths, boundaries=[(4, 4), (8, 8)], overlong="drop")
    assert column(dropped, "index") == [1, 0, 2] and dropped.lost == {"records dropped": 1} and not dropped.find(3)
    assert "loses 12 entries of 'audio' and 6 entries of 'text'" in caplog.text
    cut = speech(*lengths, boundaries=[(8, 4)], overlong="truncate")
    assert (column(cut, "audio_lengths"), column(cut, "text_lengths")) == ([2, 3, 7, 8], [4, 1, 2, 4])
    chosen = speech(*lengths, num_buckets=3)
    assert speech(*lengths, boundaries=chosen.boundaries).specs == chosen.specs


def test_a_record_may_be_shorter_than_stated_but_not_longer():
    rows, _ = clips([4, 2, 5, 3], [1] * 4)
    batches = js.bucketed(rows, lengths={"audio": [4, 3, 4, 9]}, batch_size=1, num_buckets=2)
    assert batches[0]["audio_lengths"].tolist() == [2] and batches.boundaries == [4, 9]
    with pytest.raises(ValueError, match="'audio' of record 2 has the length 5, but its stated length is 4"):
        list(batches)
    assert column(batches.mask_documents([2], from_step=0), "index") == [1, 0, 3]


def test_a_clip_that_fails_to_decode_can_become_filler():
    rows = js.records({"n": [2, -1, 1]}).map(lambda row: {"a": np.ones(row["n"], int)}, on_error="mask")
    batch = js.bucketed(rows, lengths={"a": [2, 2, 1]}, batch_size=3, num_buckets=1)[0]
    assert plain(batch) == {
        "a": [[1, 1], [0, 0], [1, 0]],
        "a_lengths": [2, 0, 1],
        "index": [0, -1, 2],
        "mask": [1, 0, 1],
    }


def noisy(row, rng):
    return {**row, "noise": rng.random()}


def test_augmentation_is_new_each_epoch():
    rows, lengths = clips([3, 1, 4, 1], [2] * 4)
    options = {"lengths": lengths, "batch_size": 4, "num_buckets": 1, "seed": 0}
    twice = js.bucketed(rows.random_map(noisy, 0), **options).repeat(2)
    assert len(set(column(twice, "noise"))) == 8 and plain(twice[1]) == plain(twice[1])
    drawn = js.bucketed(rows.random_map(noisy, 0), replacement=True, **options)
    assert len(set(column(drawn, "noise", 20))) > 40


def test_a_shuffle_below_keeps_the_order_that_the_lengths_were_given_in():
    rows = clips(range(1, 21), [2] * 20)[0].shuffle(0)
    lengths = {"audio": [len(row["audio"]) for row in rows]}
    batches = js.bucketed(rows, lengths=lengths, batch_size=4, seed=1).repeat(2)
    assert sorted(column(batches, "x")) == sorted([*range(20)] * 2)
    assert [batches[step]["x"][row] for step, row in batches.find(7)] == [7, 7]


def test_lists_in_parquet_and_paddings_by_field(tmp_path):
    table = pa.table({"ids": [[], [7, 8], [9]], "scores": [[0.5], [], [1.5, 2.5]], "name": list("abc")})
    pq.write_table(table, tmp_path / "a.parquet")
    lengths = {"ids": [0, 2, 1], "scores": [1, 0, 2]}
    paddings = {"ids": -100, "scores": -1.5}
    batch = js.bucketed(js.records(tmp_path), lengths=lengths, batch_size=3, num_buckets=1, pad_id=paddings)[0]
    assert batch["ids"].tolist() == [[7, 8], [9, -100], [-100, -100]] and batch["name"].tolist() == list("bca")
    assert batch["scores"].tolist() == [[-1.5, -1.5], [1.5, 2.5], [0.5, -1.5]]


def test_rows_are_decoded_on_the_loaders_threads():
    both = threading.Barrier(2, timeout=30)

    def together(row):
        if threading.current_thread() is not threading.main_thread():
            both.wait()
        return row

    rows, lengths = clips([3, 1, 4, 1], [2] * 4)
    batches = js.bucketed(rows.map(together), lengths=lengths, batch_size=4, num_buckets=1)
    with js.Loader(batches, threads=2) as loader:
        assert plain(next(loader)) == plain(batches[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lengths": None}, TypeError, "need each ragged field's lengths"),
        ({"lengths": {"a": [1]}}, ValueError, "one for each of 2 rows"),
        ({"lengths": {"a": [1.5, 2.0]}}, TypeError, "lengths of 'a' must be integers"),
        ({"lengths": {"a": [1, -2]}}, ValueError, "one is -2"),
        ({"lengths": {"b": [1, 2]}}, ValueError, r"lengths for 'b', but the rows have the fields \['a', 'name'\]"),
        ({"lengths": {"name": [1, 2]}}, TypeError, "decode it with map"),
        ({"pad_id": 256}, ValueError, "padding of 'a', a field of uint8, is 256"),
        ({"pad_id": {"name": 1}}, ValueError, "a field in pad_id is 'name'"),
        ({"pad_id": None}, ValueError, "rows have none"),
        ({"eos_id": 2}, TypeError, "eos_id is for corpora"),
    ],
)
def test_bad_arguments(options, error, message):
    rows = js.records([{"a": np.ones(n, np.uint8), "name": "x"} for n in (1, 2)])
    with pytest.raises(error, match=message):
        js.bucketed(rows, batch_size=1, **{"lengths": {"a": [1, 2]}, **options})


def test_bad_rows():
    def read(*records):
        return list(js.bucketed(js.records(records), lengths={"a": [2] * len(records)}, batch_size=2))

    with pytest.raises(ValueError, match=r"record 1 is float64\[2, 4\].*float64\[n, 3\]; only the first axis"):
        read({"a": np.ones((2, 3))}, {"a": np.ones((2, 4))})
    with pytest.raises(ValueError, match=r"'b' of record 1 is int64\[2\]"):
        read({"a": [1], "b": [1]}, {"a": [1], "b": [1, 2]})
    with pytest.raises(ValueError, match=r"record 1 has the fields \['b'\]"):
        read({"a": [1]}, {"b": [1]})
    with pytest.raises(ValueError, match="a field 'a_lengths'"):
        read({"a": [1], "a_lengths": 1})
    with pytest.raises(ValueError, match="takes finite rows"):
        js.bucketed(js.records([[1]]).repeat(), lengths={"data": [1]}, batch_size=1)
    with pytest.raises(ValueError, match=r"\(4,\) must have a width for each of audio, text"):
        speech([1], [1], boundaries=[(4, 4), (4,)])
    assert read() == []


def test_a_state_knows_the_lengths():
    rows, _ = clips([1, 1, 1], [1, 1, 1])
    one, other = (js.bucketed(rows, lengths={"audio": n}, batch_size=1) for n in ([1, 2, 3], [2, 1, 3]))
    with pytest.raises(ValueError, match="lengths was"):
        restored(other, state_after(one, 1))


def test_the_commands(tmp_path):
    (tmp_path / "run.py").write_text(
        "import jaxstream as js\nrows = js.records([{'a': [1] * n} for n in (3, 1, 9, 4)])\n"
        "batches = js.bucketed(rows, lengths={'a': [3, 1, 9, 4]}, batch_size=2, boundaries=[4], overlong='drop')"
    )
    run = f"{tmp_path}/run.py:batches"
    report = json.loads(command("plan", run, "--json", "--plot", tmp_path / "plan.png").stdout)
    (line,) = report["sources"]
    assert (line["kind"], line["tokens"], line["fill"], line["lost"]) == ("bucketed", 8, 0.5, {"records dropped": 1})
    assert report["shapes"] == [{"a": [2, 4], "a_lengths": [2], "index": [2], "mask": [2]}]
    assert "record 3" in command("explain", run, "--step", 1).stdout
    assert json.loads(command("find", run, "--document", 1, "--json").stdout)["found"] == [{"step": 0, "row": 1}]


@given(st.integers(0, 60), st.integers(1, 6), st.integers(1, 7), st.sampled_from([None, 3]))
def test_separate_widths_hold_each_pair_once_and_whole(tmp_path, count, buckets, size, seed):
    sources, targets = documents(count, 30, 1), documents(count, 6, 2)
    corpora = [corpus_in(tmp_path, docs, **IDS) for docs in (sources, targets)]
    batches = js.bucketed(*corpora, widths="separate", batch_size=size, num_buckets=buckets, seed=seed)
    assert sorted(column(batches, "index")) == list(range(count))
    shapes = []
    for batch in map(plain, batches):
        shapes.append(shape := (len(batch["encoder_inputs"][0]), len(batch["targets"][0])))
        for row, index in enumerate(batch["index"][: sum(batch["mask"])]):
            expected = {"encoder_inputs": [*sources[index], 2], "decoder_inputs": [1, *targets[index]]}
            for (name, ids), width in zip(expected.items(), shape, strict=True):
                assert batch[name][row] == ids + [0] * (width - len(ids))
    assert set(shapes) == set(batches.boundaries) and all(shape[1] <= 7 for shape in shapes)
    tokens = sum(map(len, sources + targets)) + 2 * count
    assert batches.fill == pytest.approx(tokens / max(size * sum(map(sum, shapes)), 1))


def test_separate_widths_suit_summaries(tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(6.5, 0.5, 3000).clip(50, 2000), rng.lognormal(3.9, 0.35, 3000).clip(8, 200)
    corpora = [corpus_in(tmp_path, (np.full(int(n), 5) for n in side), **IDS) for side in lengths]
    shared, separate = (js.bucketed(*corpora, batch_size=16, seed=0, widths=how) for how in ("shared", "separate"))
    assert shared.fill < 0.5 and separate.fill > 0.8
    budget = js.bucketed(*corpora[::-1], tokens_per_batch=8192, widths="separate")
    assert all(4096 < np.prod(spec["targets"].shape) <= 8192 for spec in budget.specs)


def test_alignments_follow_each_sides_own_cut(tmp_path, caplog):
    source = corpus_in(tmp_path, [[5] * 5, [5] * 5], **IDS)
    target = corpus_in(tmp_path, [[6], [6] * 3], **IDS)
    options = {"boundaries": [(6, 2), (3, 5)], "overlong": "truncate", "alignments": [[4], [0, 4, 1]]}
    batches = js.bucketed(source, target, widths="separate", batch_size=1, **options)
    assert column(batches, "alignments") == [[4, 5], [0, -1, 1, 2, -1]] and column(batches, "encoder_lengths") == [6, 3]
    assert "affects 1 records longer than (3, 5), and loses 3 source tokens and 0 targets" in caplog.text


def test_alignments_are_refused_for_a_source_that_starts_with_bos(tmp_path):
    (tmp_path / "a.txt").write_text("ab\n")
    framed = js.prepare(tmp_path / "a.txt", tmp_path / "framed", add_bos=True, progress=False)
    bare = js.prepare(tmp_path / "a.txt", tmp_path / "bare", progress=False)
    assert js.bucketed(bare, bare, batch_size=1, alignments=[[0, 1]])[0]["alignments"][0, :2].tolist() == [0, 1]
    with refused("unpaired", "one word early"):
        js.bucketed(framed, bare, batch_size=1, alignments=[[0, 1]])
