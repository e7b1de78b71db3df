import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import command, corpus_in, documents, plain, restored, state_after

IDS = {"bos_id": 1, "eos_id": 2}


def of_lengths(folder, sources, targets):
    """Corpora whose sentences need so many slots, with their EOS."""
    return [corpus_in(folder, (np.full(n - 1, 5, np.uint8) for n in side), **IDS) for side in (sources, targets)]


def unpacked(row, pad=0):
    """A row's (encoder inputs, decoder inputs, targets), pair by pair. All else in the row is checked."""
    row, sides = plain(row), []
    for prefix, names in (("encoder_", ["encoder_inputs"]), ("", ["decoder_inputs", "targets"])):
        segments = row[f"{prefix}segment_ids"]
        sizes = [segments.count(n) for n in range(1, max(segments) + 1)]
        rest = len(segments) - sum(sizes)
        assert segments == [n for n, size in enumerate(sizes, 1) for _ in range(size)] + [0] * rest
        assert row[f"{prefix}positions"] == [at for size in sizes for at in range(size)] + [0] * rest
        for name in names:
            assert row[name][sum(sizes) :] == [pad] * rest
            sides.append([row[name][segments.index(n) :][:size] for n, size in enumerate(sizes, 1)])
    assert row["weights"] == [segment > 0 for segment in row["segment_ids"]]
    return list(zip(*sides, strict=True))


@pytest.mark.usefixtures("either_gather")
def test_the_worked_example(tmp_path):
    source = corpus_in(tmp_path, [[4, 5], [6, 7, 8, 2]], **IDS)
    target = corpus_in(tmp_path, [[9, 10, 2], [12]], **IDS)
    rows = js.packed(source, 8, target=target, target_len=6)
    assert len(rows) == 1 and rows.fill == 12 / 14 and "fill 87.50% and 83.33%" in repr(rows)
    assert plain(rows[0]) == {
        "encoder_inputs": [6, 7, 8, 2, 4, 5, 2, 0],
        "encoder_segment_ids": [1, 1, 1, 1, 2, 2, 2, 0],
        "encoder_positions": [0, 1, 2, 3, 0, 1, 2, 0],
        "decoder_inputs": [1, 12, 1, 9, 10, 0],
        "targets": [12, 2, 9, 10, 2, 0],
        "weights": [1, 1, 1, 1, 1, 0],
        "segment_ids": [1, 1, 2, 2, 2, 0],
        "positions": [0, 1, 0, 1, 2, 0],
    }


@given(
    st.integers(0, 60),
    st.integers(1, 40),
    st.integers(1, 30),
    st.sampled_from(["truncate", "drop"]),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([[], [2]]),
)
def test_each_pair_comes_once_an_epoch(tmp_path, count, width, target_width, overlong, most, eos):
    sources, targets = documents(count, 14, 1), documents(count, 9, 2)
    source, target = (corpus_in(tmp_path, [doc + eos for doc in docs], **IDS) for docs in (sources, targets))
    rows = js.packed(
        source, width, target=target, target_len=target_width, overlong=overlong, max_segments=most, pad_id=3
    )
    whole = list(zip(sources, targets, strict=True))
    cut = [(s[: width - 1], t[: target_width - 1]) for s, t in whole]
    over = [one != other for one, other in zip(whole, cut, strict=True)]
    kept = [pair for pair, long in zip(cut, over, strict=True) if overlong == "truncate" or not long]
    twice = [unpacked(row, 3) for row in rows.repeat(2)]
    for epoch in twice[: len(rows)], twice[len(rows) :]:
        assert sorted(pair for row in epoch for pair in row) == sorted(([*s, 2], [1, *t], [*t, 2]) for s, t in kept)
    assert all(1 <= len(row) <= (most or 99) for row in twice)
    held, needed = ([sum(len(pair[side]) + 1 for pair in pairs) for side in (0, 1)] for pairs in (kept, whole))
    assert rows.lost == {"documents": sum(over), "source tokens": needed[0] - held[0], "targets": needed[1] - held[1]}
    assert rows.fill == pytest.approx(sum(held) / max(len(rows) * (width + target_width), 1))


def test_companions_are_new_each_epoch(tmp_path):
    source, target = (corpus_in(tmp_path, documents(600, 6, seed, shortest=3), **IDS) for seed in (1, 2))
    rows = js.packed(source, 32, target=target)
    sets = [frozenset(pair[0][0] for pair in unpacked(row)) for row in rows.repeat(2)]
    assert len(set(sets)) == 2 * len(rows)
    assert plain(js.packed(source, 32, target=target, seed=1)[0]) != plain(rows[0])


def translation_lengths(count):
    rng = np.random.default_rng(0)
    sources = np.clip(rng.lognormal(3, 0.5, count), 2, 80)
    return sources.astype(int), np.clip(sources * rng.lognormal(-0.01, 0.15, count), 2, 80).astype(int)


@pytest.mark.parametrize("width", [80, 128, 1024])
def test_both_sides_fill(tmp_path, width):
    source, target = of_lengths(tmp_path, *translation_lengths(4000))
    rows = js.packed(source, width, target=target)
    batch = rows.batch(len(rows))[0]
    assert min((batch[name] > 0).mean() for name in ("encoder_segment_ids", "segment_ids")) >= 0.98


def test_a_bound_on_segments_costs_few_rows(tmp_path):
    source, target = of_lengths(tmp_path, *translation_lengths(4000))
    assert len(js.packed(source, 128, target=target, max_segments=4)) < 1.05 * 4000 / 4


def test_very_many_lengths_are_planned_as_fewer(tmp_path):
    sources, targets = np.random.default_rng(0).integers(1, 300, (2, 10_000))
    source, target = of_lengths(tmp_path, sources, targets)
    rows = js.packed(source, 600, target=target)
    batches = rows.batch(len(rows))
    sizes = [
        np.concatenate([np.bincount(row)[1:] for row in batches[0][name]]).tolist()
        for name in ("encoder_segment_ids", "segment_ids")
    ]
    assert sorted(zip(*sizes, strict=True)) == sorted(zip(sources, targets, strict=True)) and rows.fill > 0.96
    ((_, row),) = batches.find(77)
    assert 77 in batches.explain(0)[row].documents


def test_a_pair_is_never_split(tmp_path, caplog):
    source, target = of_lengths(tmp_path, [3, 9, 2], [3, 2, 7])
    for overlong in "split", "error":
        with pytest.raises(ValueError, match=r"2 pairs do not fit.* needs 9 .* target 7.*never split"):
            js.packed(source, 4, target=target, overlong=overlong)
    js.packed(source, 4, target=target, overlong="truncate")
    assert "affects 2 pairs, and loses 5 source tokens and 3 targets" in caplog.text


def test_options_that_do_not_go_together(tmp_path):
    source, target = of_lengths(tmp_path, [3, 2], [3, 2])
    with pytest.raises(ValueError, match="for one corpus"):
        js.packed(source, 4, target=target, block=8)
    with pytest.raises(ValueError, match="give target= too"):
        js.packed(source, 4, target_len=4)
    with pytest.raises(ValueError, match="source has 2 lines and the target 1"):
        js.packed(source, 4, target=corpus_in(tmp_path, [[5]], **IDS))


def test_a_targets_loss_mask_and_each_sides_own_padding(tmp_path):
    (tmp_path / "text").write_text("a b\n")
    vocabularies = (js.Vocabulary({"a": 5, "b": 6, "<pad>": pad, "<bos>": 3, "<eos>": 4}) for pad in (1, 7))
    source, target = (
        js.prepare(tmp_path / "text", tmp_path / f"{n}", tokenizer=v, progress=False)
        for n, v in enumerate(vocabularies)
    )
    for batches in (
        js.packed(source, 4, target=target, pad_id=None).batch(2),
        js.bucketed(source, target, batch_size=2, boundaries=[4], pad_id=None),
    ):
        assert batches[0]["encoder_inputs"].tolist() == [[5, 6, 4, 1], [1] * 4]
        assert batches[0]["targets"].tolist() == [[5, 6, 4, 7], [7] * 4]
    masked = corpus_in(tmp_path, [[8, 9]], loss_masks=[[0, 1]], **IDS)
    assert js.packed(source, 4, target=masked)[0]["weights"].tolist() == [0, 1, 1, 0]


def test_masking_a_pair_zeroes_its_own_weights_alone(tmp_path):
    sources, targets = documents(40, 9, 1), documents(40, 5, 2)
    source, target = (corpus_in(tmp_path, docs, **IDS) for docs in (sources, targets))
    batches = js.packed(source, 40, target=target, target_len=24).batch(4)
    for pair in range(40):
        ((step, row),) = batches.find(pair)
        expected, masked = batches[step], batches.mask_documents([pair], from_step=0)
        own = expected["segment_ids"][row] == 1 + batches.explain(step)[row].documents.index(pair)
        assert expected["targets"][row, own].tolist() == [*targets[pair], 2]
        expected["weights"][row, own] = 0
        assert plain(masked[step]) == plain(expected)
        assert {span.document for span in masked.explain(step)[row].spans if span.masked} == {pair}


def test_language_pairs_share_a_batch_by_weight(tmp_path):
    def language(token, **ids):
        return corpus_in(tmp_path, [[token] * (1 + i % 5) for i in range(50)], **ids)

    english = language(10, **IDS)
    languages = {"de": language(20, **IDS), "fr": language(30, bos_id=3, eos_id=4)}
    sources = {name: js.packed(english, 16, target=target).repeat() for name, target in languages.items()}
    batches = js.mix(sources, {"de": 3, "fr": 1}).batch(8)
    assert len(batches.specs) == 1
    for batch in map(batches.__getitem__, range(12)):
        assert np.bincount(batch["source_id"]).tolist() == [6, 2]
        for row, number in enumerate(batch["source_id"]):
            for source, inputs, targets in unpacked({name: array[row] for name, array in batch.items()}):
                (token, bos, eos), n = [(20, 1, 2), (30, 3, 4)][number], len(source) - 1
                assert (source, inputs, targets) == ([10] * n + [2], [bos] + [token] * n, [token] * n + [eos])


def test_a_state_knows_both_widths(tmp_path):
    source, target = of_lengths(tmp_path, [3, 2] * 9, [3, 4] * 9)
    one, other = (js.packed(source, 8, target=target, target_len=n).batch(2) for n in (8, 9))
    with pytest.raises(ValueError, match="target_len was 8 and is 9"):
        restored(other, state_after(one, 1))


def test_the_commands(tmp_path):
    source, target = of_lengths(tmp_path, [4, 4, 9], [3, 3, 2])
    (tmp_path / "run.py").write_text(
        f"import jaxstream as js\nsource, target = map(js.open_tokens, {[source.name, target.name]})\n"
        "batches = js.packed(source, 8, target=target, overlong='drop').repeat().batch(1)"
    )
    run = f"{tmp_path}/run.py:batches"
    report = json.loads(command("plan", run, "--steps", 3, "--json", "--plot", tmp_path / "plan.png").stdout)
    (line,) = report["sources"]
    assert (line["kind"], line["tokens"], line["epochs"], line["fill"]) == ("packed pairs", 42, 3, 14 / 16)
    assert line["lost"] == {"pairs dropped": 1, "source tokens lost": 9, "targets lost": 2}
    assert command("explain", run, "--step", 0).stdout.count("document") == 4
    found = json.loads(command("find", run, "--document", 1, "--steps", 2, "--json").stdout)["found"]
    assert found == [{"step": 0, "row": 0}, {"step": 1, "row": 0}]
