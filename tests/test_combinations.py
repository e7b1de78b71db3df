"""Random corpora, layouts, rows and batches, put together: each is refused when defined, or keeps the contract.

No two documents share a token, so the arrays can be checked against `explain`. JAXSTREAM_SEEDS=500 makes a longer run.
"""

import os
import pickle
import random
from collections import defaultdict
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from jaxstream.cli.forecast import forecast
from jaxstream.definitions.definition import node_of
from jaxstream.rules import RULES
from tests.support import assert_same, one_device, restored, state_after

COUNT, BOS, EOS, STEPS = 14, 1, 2, 9
LAYOUTS = ["padded", "parallel", "pairs", "records", "sequences", "sentence buckets", "record buckets"]
LAYOUTS += 2 * ["windows", "packed"]

REFUSALS = [
    *("seq_len cannot cut", "seq_len is for windows", "under this seq_len", "the mixture's batch_size puts"),
    *("has the field", "only some parts have the field", "is empty, but its weight", "what is empty", "select "),
]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder, rng, ids = tmp_path_factory.mktemp("corpora"), np.random.default_rng(0), {"bos_id": BOS, "eos_id": EOS}
    docs = [
        [[*range(first := 100 * (part * COUNT + i + 1), first + rng.integers(0, 11)), EOS] for i in range(COUNT)]
        for part in range(4)
    ]
    masks = [[at >= len(doc) // 2 for at in range(len(doc))] for doc in docs[1]]
    labels = [[-100, *doc[1:]] for doc in docs[2]]
    pq.write_table(pa.table({"ids": docs[2], "labels": labels}), folder / "column.parquet", row_group_size=5)
    np.concatenate(docs[3]).astype(np.uint16).tofile(folder / "delimited.bin")
    return [
        js.write_tokens(folder / "sharded", docs[0], shard_tokens=30, **ids),
        js.write_tokens(folder / "masked", docs[1], loss_masks=masks, **ids),
        js.open_tokens(folder / "column.parquet", column="ids", labels="labels", **ids),
        js.open_tokens(folder / "delimited.bin", dtype="uint16", eos_id=EOS),
    ]


def unchanged(row):
    return row


def fails_on_some(row):
    if sum(int(np.sum(value)) for value in row.values()) % 7 == 3:
        raise KeyError("a bad record")
    return row


def reordered(row, rng):
    return {**row, "x": rng.permuted(row["x"], axis=0)} if np.ndim(row.get("x")) else row


def with_more(batch):
    return {**batch, "more": np.ones(len(next(iter(batch.values()))), np.int32)}


class Draw(random.Random):
    """One definition. Its parts have one kind of layout, so that most can be joined."""

    def __init__(self, seed, corpora):
        super().__init__(seed)
        self.corpora, self.kind = corpora, self.choice(LAYOUTS)
        self.below = self.choice(["records", "windows", "pairs"])
        self.masked = self.selects_masked = False
        self.mask = "mask" if "buckets" in self.kind else self.choice(["mask", "mask", "real"])

    def parallel(self, count):
        """Corpora of one length."""
        view, seed, order = self.randrange(7), self.randrange(9), self.choices(range(COUNT), k=11)
        alike = dict(zip(self.corpora, reversed(self.corpora), strict=True))  # Both have loss masks, or neither.
        views = [
            lambda corpus: corpus.select(order),
            lambda corpus: corpus.split([3, 1], seed=seed)[0],
            lambda corpus: corpus.split([1, 3])[1],
            lambda corpus: js.concat([corpus.select(order[:5]), alike[corpus]]),
            lambda corpus: js.concat([alike[corpus], corpus]).split([1, 1], seed=seed)[1],
        ]
        return [(views[view] if view < len(views) else unchanged)(self.choice(self.corpora)) for _ in range(count)]

    def layout(self, kind):
        (one, other), cut, ids = self.parallel(2), self.choice(["truncate", "drop"]), {"bos_id": BOS, "eos_id": EOS}
        numbers = np.arange(COUNT)
        match kind:
            case "windows":
                return js.windows(one, 8, **self.choice([{}, {}, {"stride": 5}, {"offset_seed": 1}]))
            case "packed":
                options = self.choice([{}, {"block": 3}, {"max_segments": 2}, {"overlong": cut}])
                return js.packed(one, 8, **options)
            case "padded" | "parallel":
                corpus = one if kind == "padded" else {"a": one, "b": other}
                return js.padded(corpus, 8, overlong=cut, side=self.choice(["left", "right"]))
            case "pairs":
                return js.packed(one, 12, target=other, target_len=10, overlong=cut, **ids)
            case "sentence buckets":
                widths, seed = self.choice(["shared", "separate"]), self.choice([None, 1])
                return js.bucketed(one, other, batch_size=4, num_buckets=2, widths=widths, seed=seed, **ids)
            case "records":
                return js.records({"x": numbers + self.choice([0, 50])})
            case "ragged":
                return js.records([{"x": np.arange(1 + i % 5), "y": i} for i in numbers])
            case "sequences":
                return js.sequences(self.rows(self.below), 3, stride=self.choice([1, 2]))
        below, field = ("windows", "inputs") if self.below == "windows" else ("ragged", "x")
        rows = self.rows(below)
        return js.bucketed(rows, lengths={field: 8 + np.arange(len(rows)) % 3}, batch_size=4, num_buckets=2, seed=1)

    def mixed(self, one, other):
        options = self.choice([{}, {"stop": "all"}, {"seed": 3}, {"schedule": {3: {"p": 1, "q": 3}}}])
        if "schedule" in options and isinstance(one, js.Rows):
            options["batch_size"] = self.choice([1, 1, 4])
        return js.mix({"p": one, "q": other.repeat() if not options else other}, {"p": 2, "q": 1}, **options)

    def rows(self, kind, join=True):
        rows = self.layout(kind)
        for _ in range(self.randrange(4 if join else 2)):
            match self.randrange(9 if join else 6):
                case 0:
                    rows = rows.shuffle(self.randrange(9))
                case 1:
                    rows = rows.shuffle_blocks(1, streams=2, block=self.choice([None, 2]))
                case 2:
                    rows = rows.split([1, 4])[1]
                case 3:
                    rows = rows.repeat(self.choice([2.5, 1.5, 2]))
                case 4:
                    rows = self.choice([rows.map(unchanged), rows.random_map(reordered, 1)])
                case 5:
                    rows = rows.map(fails_on_some, on_error="mask")
                case 6:
                    rows = js.concat([rows, self.choice([rows, self.rows(kind, join=False)])])
                case _:
                    rows = self.mixed(rows, self.rows(kind, join=False))
        return rows

    def plain_batches(self):
        if "buckets" in self.kind:
            return self.layout(self.kind)
        rows, drop = self.rows(self.kind), self.random() < 0.2
        cuts = self.random() < (0.5 if self.kind in ("windows", "packed") else 0.05)
        size, seq_len = self.choice([4, 4, {0: 4, 2: 8}]), {0: 2, 1: 4, 3: 8} if cuts else None
        return rows.batch(size, seq_len=seq_len, drop_remainder=drop, mask_field=self.mask)

    def batches(self):
        batches = self.plain_batches()
        for _ in range(self.randrange(4)):
            match self.randrange(7):
                case 0:
                    batches = batches.map(self.choice([unchanged, unchanged, with_more]))
                case 1:
                    self.selects_masked |= self.masked
                    fields = [name for spec in batches.specs[:1] for name in spec]
                    batches = batches.select(*(name for name in fields if self.random() < 0.7))
                case 2:
                    batches = batches.skip(range(1, min(len(batches), 2)))
                case 3:
                    batches = batches.repeat(self.choice([2, 2.5]))
                case 4:
                    batches = batches.then(self.plain_batches(), at=self.choice([None, min(2, len(batches))]))
                case 5:
                    batches = self.mixed(batches, self.plain_batches())
                case 6 if len(batches) and (rows := batches.explain(0)):
                    row, self.masked = self.choice(rows), True
                    batches = batches.mask_documents(row.documents[:1], from_step=1, source=row.source)
        return batches


def check_reading(batches, read, draw, monkeypatch):
    copy = pickle.loads(pickle.dumps(batches))
    for step, batch in enumerate(read):
        assert {name: (array.shape, array.dtype) for name, array in batch.items()} in batches.specs
        assert_same(batches[step], batch)
        size = len(next(iter(batch.values())))
        rows = draw.choices(range(size), k=draw.randrange(4))
        assert_same(batches.read(step, rows), {name: array[rows] for name, array in batch.items()})
    with monkeypatch.context() as patch:
        patch.setenv("JAXSTREAM_KERNEL", "0")
        for batch, again in zip(read, copy, strict=False):
            assert_same(again, batch)


def check_restart(batches, read, draw):
    step = draw.randrange(len(read))
    with restored(pickle.loads(pickle.dumps(batches)), state_after(batches, step)) as loader:
        assert_same(next(loader), read[step])
    with js.Loader(batches, one_device(), start_step=step, threads=2) as loader:
        assert_same(next(loader), read[step])


def ids_in(batch, row):
    held = (array[row] for name, array in batch.items() if name.endswith(("inputs", "targets")))
    return {token for tokens in held for token in tokens.ravel().tolist() if token > EOS}


def check_origins(batches, read, draw):
    """Gives the places of each (source, document), and the ids of its tokens there."""
    places = defaultdict(dict)
    for step, batch in enumerate(read):
        explained = defaultdict(set)
        for row in batches.explain(step):
            for span in row.spans:
                ids = set() if span.start is None else {token for token in span.tokens().tolist() if token > EOS}
                places[row.source, span.document].setdefault((step, row.row), set()).update(ids)
                explained[row.row] |= ids
        for row in np.flatnonzero(batch.get(draw.mask, [])).tolist():
            assert row in explained and ids_in(batch, row) <= explained[row]
    for source, document in draw.sample(list(places), min(len(places), 3)):
        assert batches.find(document, range(len(read)), source=source) == sorted(places[source, document])
    return places


def check_masking(batches, read, places, draw):
    (source, document), since = draw.choice(list(places)), draw.randrange(2)
    try:
        masked = batches.mask_documents([document], from_step=since, source=source)
    except ValueError as error:
        assert "select one of them" in str(error) and draw.mask not in read[0]
        return
    for step, (before, after) in enumerate(zip(read, masked, strict=False)):
        assert before.keys() == after.keys()
        for row in range(len(next(iter(before.values())))):
            ids = places[source, document].get((step, row)) if step >= since else None
            if ids is None:
                assert_same(*({name: array[row] for name, array in each.items()} for each in (before, after)))
                continue
            weighed = [name for name in after if name.endswith("weights")]
            if not weighed or not after.get(draw.mask, {row: True})[row]:
                assert not any(after[name][row].any() for name in [*weighed, draw.mask] if name in after)
            for name in weighed:
                old, new = before[name][row], after[name][row]
                assert ((new == old) | (new == 0)).all()
                if (targets := before.get(name.replace("weights", "targets"))) is not None:
                    assert not new[np.isin(targets[row], list(ids))].any()
            if draw.mask in after and after[draw.mask][row]:
                assert all((after[name][row] == before[name][row]).all() for name in after.keys() - weighed)


@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXSTREAM_SEEDS", "60"))))
def test_a_combination_is_refused_or_keeps_the_contract(seed, corpora, monkeypatch):
    draw = Draw(seed, corpora)
    try:
        with js.allow(*RULES):  # What is allowed must keep the contract too.
            batches = draw.batches()
    except ValueError as error:
        assert any(reason in str(error) for reason in REFUSALS), error
        return
    read = list(islice(batches, STEPS))
    check_reading(batches, read, draw, monkeypatch)
    if places := check_origins(batches, read, draw):
        if not draw.selects_masked:  # Otherwise a new mask may bring the earlier ones back, as whole rows.
            check_masking(batches, read, places, draw)
        check_restart(batches, read, draw)
    assert forecast(node_of(batches), STEPS, 4)["steps"] == len(read)


@pytest.mark.parametrize("maps", range(3))
def test_a_row_of_a_block_that_gets_no_document_is_filler_after_map_and_mix(tmp_path, maps):
    rows = js.packed(js.write_tokens(tmp_path / "long", [range(1, 34)]), 4, block=3, pad_id=99)
    for _ in range(maps):
        rows = rows.map(unchanged)
    batch = js.mix({"only": rows}, {"only": 1}).batch(len(rows))[0]
    real = np.array([row["weights"].any() for row in rows])
    assert not real.all() and batch["mask"].tolist() == real.tolist()
    assert batch["source_id"].tolist() == np.where(real, 0, -1).tolist() and (batch["inputs"][~real] == 99).all()


def test_an_empty_row_of_a_block_costs_a_sequence_none_of_its_other_rows(tmp_path):
    rows = js.packed(js.write_tokens(tmp_path / "long", [range(1, 34)]), 4, block=3)
    sequences = js.sequences(rows, 3, stride=3)
    assert sequences.batch(len(sequences))[0]["weights"].sum() == sum(row["weights"].sum() for row in sequences) > 0
