"""Stored formats, the order of the data among them. A failure here breaks users' runs: never update a golden file."""

import hashlib
import json
from itertools import islice
from pathlib import Path

import pytest

import jaxstream as js
from tests.kinds import KINDS
from tests.support import plain, restored, state_after

GOLDEN = Path(__file__).parent / "golden"
DOCUMENTS = [[5, 6, 2], [], [300, 2], [70_000, 7, 2]]
LOSS_MASKS = [[0, 1, 1], [], [1, 1], [0, 0, 1]]


def samplers():
    return {
        **{f"shuffle of {size}": js.RandomSampler(size, seed=1) for size in (5, 32, 33, 4096, 4097, 10**9, 2**62)},
        "largest seed": js.RandomSampler(10**6, seed=2**64 - 1, reshuffle_each_epoch=False),
        "draws": js.RandomSampler(10**12, seed=2, replacement=True),
        "subset": js.SubsetRandomSampler(
            js.SubsetSampler(99, indices=[9, 9, 4, 70, 1]), indices=[0, 2, 3, 4, 4], seed=3
        ),
        "weighted": js.WeightedRandomSampler(9, weights=[0.1, 0, 3, 1e-3, 2], seed=4),
        "race": js.WeightedRandomSampler(50, weights=range(50), replacement=False, seed=5),
        "pk": js.PKSampler(12, labels=list("abcdeabcdeaa"), num_per_class=2, classes_per_batch=3, seed=6),
        "shard": js.DistributedSampler(
            js.SequentialSampler(99, start_index=3), num_shards=4, shard_id=1, offset=2, seed=7
        ),
    }


def first_indices(sampler):
    return [sampler.at(range(5), epoch).tolist() for epoch in (0, 1, 2**40)]


def content_hash(batches, kind=""):
    """A stream has to be counted up to its far step, which so lies only a few blocks in."""
    far = [batches[700 if kind.startswith("streamed") else 10**12]] if batches.num_steps is None else []
    return hashlib.sha256(
        json.dumps([plain(b) for b in [*islice(batches, 20), *far]], sort_keys=True).encode()
    ).hexdigest()[:16]


def file_orders():
    names = tuple(f"{label}/{i}.txt" for label in "abc" for i in range(5))
    files = js.FileList("/data", names).labelled()
    return [
        files.sample(4, seed=1),
        files.balanced(max_labels=2, max_per_label=2, seed=1),
        files.split([2, 1], by="name")[1],
    ]


def stored(name):
    return json.loads((GOLDEN / name).read_text())


@pytest.mark.parametrize("name", samplers())
def test_samplers(name):
    saved = stored("samplers.json")[name]
    assert first_indices(samplers()[name]) == first_indices(js.Sampler.from_json(saved["json"])) == saved["indices"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("either_gather")
def test_batches_and_saved_states(kind, tmp_path):
    (saved,) = (entries[kind] for path in GOLDEN.glob("order*.json") if kind in (entries := stored(path.name)))
    batches = KINDS[kind](tmp_path)
    assert content_hash(batches, kind) == saved["batches"]
    if "state" in saved:  # Parquet and ArrayRecord have none: their bytes depend on the writer's version.
        assert restored(batches, saved["state"]).step == 3 and state_after(batches, 3) == saved["state"]


def test_a_stored_corpus_opens_and_is_written_alike(tmp_path):
    corpus = js.open_tokens(GOLDEN / "corpus")
    assert [doc.tolist() for doc in corpus] == DOCUMENTS and (corpus.eos_id, corpus.bos_id) == (2, 1)
    assert [corpus.loss_mask(i).tolist() for i in range(4)] == LOSS_MASKS
    js.write_tokens(tmp_path, DOCUMENTS, eos_id=2, bos_id=1, loss_masks=LOSS_MASKS, shard_tokens=3)
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {
        p.name: p.read_bytes() for p in (GOLDEN / "corpus").iterdir()
    }


def test_file_lists():
    assert [js.FileList.from_json(text) for text in stored("files.json")] == file_orders()


def test_a_vocabulary(tmp_path):
    vocabulary = js.Vocabulary.load(GOLDEN / "vocabulary.tsv")
    assert vocabulary.encode("b é@@ a c") == [4, 6, 5, 3]
    vocabulary.save(tmp_path / "again.tsv")
    assert (tmp_path / "again.tsv").read_bytes() == (GOLDEN / "vocabulary.tsv").read_bytes()
