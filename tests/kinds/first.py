"""The kinds of the first release."""

from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from array_record.python.array_record_module import ArrayRecordWriter

import jaxstream as js
from tests.kinds import kind
from tests.sources.test_formats import megatron as write_megatron
from tests.support import corpus_in, numbers


def text(folder, count=30, longest=20, eos=None, start=10, **options):
    """Lengths come from arithmetic, not from a generator, so that the golden values depend on jaxstream alone."""
    ids = iter(range(start, 10**6))
    lengths = [(i * i * 7 + i * 3 + start) % (longest + 1) for i in range(count)]
    docs = [[next(ids) for _ in range(n)] + ([] if eos is None else [eos]) for n in lengths]
    if options.pop("masked", False):
        options["loss_masks"] = [[token % 3 > 0 for token in doc] for doc in docs]
    return corpus_in(folder, docs, eos_id=eos, shard_tokens=70, **options)


def pairs(folder):
    return text(folder, 40, 12, eos=2), text(folder, 40, 14, eos=2, start=1001, bos_id=1)


def pieces():
    return js.Vocabulary({f"w{i}{'@@' * (i % 3 > 0)}": i for i in range(4, 600)}, special={"eos": "w6"})


def doubled(row):
    return {"x": row["x"] * 2, "name": f"row {row['x']}"}


def jittered(row, rng):
    return {"x": row["x"], "noise": rng.bit_generator.random_raw(2).astype(np.uint8)}


def parsed(record):
    return {"x": int(record)}


def named(row):
    return {"x": int(Path(row["path"]).stem), "label": row["label"]}


class Rotating:
    """A sampler in PyTorch's style."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((3 * i + self.epoch) % 11 for i in range(11))


@kind
def windows(folder):
    return js.windows(text(folder), 8, pad_id=7).batch(4)


@kind
def shuffled_windows(folder):
    return js.windows(text(folder, eos=2), 8).shuffle(1).repeat().batch(4)


@kind
def strided_windows(folder):
    return js.windows(text(folder), 16, stride=7).batch(4)


@kind
def offset_windows(folder):
    return js.windows(text(folder, eos=2), 16, offset_seed=3).shuffle(0).repeat(3).batch(4)


@kind
def lanes(folder):
    return js.windows(text(folder), 16, lanes=4).batch(4).repeat(2)


@kind
def block_shuffle(folder):
    return js.windows(text(folder), 8).shuffle_blocks(2, streams=4, block=3).repeat(2).batch(4)


@kind
@js.allow("cut-answers")
def subwords(folder):
    return js.windows(text(folder, masked=True), 8, subwords=pieces()).shuffle(0).batch(4)


@kind
def packed(folder):
    return js.packed(text(folder), 12, seed=5).repeat().batch(4)


@kind
def packed_with_mask(folder):
    return js.packed(text(folder, eos=2, masked=True), 16, overlong="truncate").shuffle(1).repeat(2).batch(4)


@kind
def corpus_view(folder):
    return js.packed(text(folder, 60).split([1, 2, 1])[1], 16).batch(4)


@kind
@js.allow("leak")
def rows_view(folder):
    return js.packed(text(folder, 60), 16).shuffle(3).split([1, 1])[1].repeat(2).batch(4)


@kind
def headerless(folder):
    for part, ids in enumerate(np.array_split(np.where(np.arange(300) % 17 == 5, 2, np.arange(10, 310)), 3)):
        ids.astype("<u2").tofile(folder / f"{part}.bin")
    return js.windows(js.open_tokens(folder / "*.bin", dtype="uint16", bos_id=2), 8).shuffle(0).batch(4)


@kind
def megatron(folder):
    write_megatron(folder, 0, [document.tolist() for document in text(folder, eos=2)], width=4)
    return js.packed(js.open_tokens(folder / "p0"), 12).repeat().batch(4)


@kind
def records(folder):
    return js.records({"x": np.arange(50), "image": np.arange(300.0).reshape(50, 2, 3)}).shuffle(4).batch(8)


@kind
def dropped_remainder(folder):
    return numbers(21).shuffle(4).batch(4, drop_remainder=True).repeat()


@kind
def mapped(folder):
    return js.records([{"x": i} for i in range(30)]).shuffle(0).map(doubled).batch(4)


@kind
def random_mapped(folder):
    return numbers(10).random_map(jittered, 9).shuffle(0).repeat().batch(4)


@kind
def parquet(folder):
    pq.write_table(
        pa.table({"x": range(40), "s": [f"s{i}" for i in range(40)]}), folder / "a.parquet", row_group_size=7
    )
    return js.records(folder / "a.parquet").shuffle_blocks(1, streams=4).repeat(2).batch(4)


@kind
def array_records(folder):
    writer = ArrayRecordWriter(str(folder / "a.array_record"), "group_size:1")
    for i in range(18):
        writer.write(str(i).encode())
    writer.close()
    return js.records(folder / "a.array_record").shuffle(0).map(parsed).batch(4)


@kind
def hugging_face(folder):
    return js.records(datasets.Dataset.from_dict({"x": range(18), "s": list("abc") * 6})).shuffle(2).batch(4)


@kind
def file_list(folder):
    files = js.FileList("/data", tuple(f"{'abc'[i // 6]}/{i:02d}.txt" for i in range(18))).labelled()
    return js.records(files).shuffle(3).map(named).batch(4)


@kind
def wrapped_sampler(folder):
    return numbers(11).sample(Rotating()).repeat().batch(4)


@kind
def nested_samplers(folder):
    subset = js.SubsetRandomSampler(js.SequentialSampler(30, start_index=3), indices=[1, 1, 5, 8, 13, 21, 2], seed=2)
    sampler = js.DistributedSampler(subset, num_shards=2, shard_id=1)
    return numbers(30).sample(sampler).repeat().batch(4)


@kind
def weighted(folder):
    return numbers(9).sample(js.WeightedRandomSampler(9, weights=range(9), seed=1)).repeat().batch(4)


@kind
def pk(folder):
    sampler = js.PKSampler(23, labels=np.arange(23) % 5, num_per_class=2, classes_per_batch=2)
    return numbers(23).sample(sampler).repeat().batch(4)


@js.allow("cut-answers")
def sources(folder):
    return {
        "web": js.windows(text(folder, eos=2), 8).shuffle(0).repeat(),
        "code": js.windows(text(folder, 9, eos=2, start=2000), 8).repeat(),
        "books": js.windows(text(folder, 12, start=3000), 8).shuffle(1).repeat(),
        "chat": js.packed(text(folder, 8, start=4000), 8).repeat(),
        "nested": js.mix({"a": js.packed(text(folder, 5, start=5000, masked=True), 8).repeat()}, {"a": 1}),
    }


@kind
def mixture(folder):
    return js.mix(sources(folder), {"web": 5, "code": 2, "books": 3, "chat": 1.5, "nested": 1}).batch(8)


@kind
def scheduled_mixture(folder):
    later = {3: {"code": 1, "chat": 1}, 7: {"books": 1, "nested": 2, "web": 1}}
    return js.mix(sources(folder), {"web": 1, "chat": 1}, seed=3, schedule=later, batch_size=4).batch(4)


@kind
def exhausted_mixture(folder):
    parts = {"a": numbers(5), "b": numbers(17, 100).shuffle(0), "c": numbers(3, 200).repeat(2)}
    return js.mix(parts, {"a": 1, "b": 1, "c": 2}, stop="all", seed=1).repeat(2).batch(4)


@kind
def repeated_mixture(folder):
    return js.mix({"a": numbers(5), "b": numbers(9, 100).shuffle(0).repeat()}, {"a": 1, "b": 2}).repeat().batch(4)


@kind
def buckets(folder):
    return js.bucketed(*pairs(folder), batch_size=4, num_buckets=3)


@kind
def shuffled_buckets(folder):
    return js.bucketed(
        *pairs(folder), tokens_per_batch=64, boundaries=[6, 12], overlong="truncate", multiple_of=4, seed=1
    ).repeat()


@kind
def drawn_buckets(folder):
    return js.bucketed(pairs(folder)[0], batch_size=4, num_buckets=2, seed=2, replacement=True)


@kind
def annotated_buckets(folder):
    source, target = text(folder, 40, 12), text(folder, 40, 14, start=1001, masked=True)
    links = [[(j * 5 + 1) % (len(s) + 1) - 1 for j in range(len(t))] for s, t in zip(source, target, strict=True)]
    morphemes = js.Vocabulary({"|".join(str(i)): i for i in range(4, 600)}).morphemes("|")
    return js.bucketed(
        source, target, batch_size=4, num_buckets=3, seed=3, bos_id=1, eos_id=2, alignments=links, morphemes=morphemes
    ).repeat(2)


@kind
def mixed_batches(folder):
    source, target = pairs(folder)
    forth = js.bucketed(source, target, batch_size=4, seed=0, num_buckets=2).repeat()
    back = js.bucketed(target, source, batch_size=8, bos_id=1, seed=0, num_buckets=3)
    return js.mix({"forth": forth, "back": back}, {"forth": 2, "back": 1}, seed=0)


@kind
def ramp(folder):
    return js.windows(text(folder), 4).shuffle(0).batch({0: 4, 3: 8, 6: 12})


@kind
@js.allow("replay")
def stages(folder):
    corpus = text(folder)
    return js.windows(corpus, 8).shuffle(0).repeat().batch(8).then(js.packed(corpus, 16).batch(4), at=5)


@kind
def edited(folder):
    batches = mixture(folder).skip([1, range(4, 7)]).mask_documents([1, 2, 5], from_step=2, source="code")
    return batches.select("inputs", "weights", "source_id", "mask")
