"""What the campaign reads. To add a kind, write a function of a `Data`, and mark it with `@kind()`.

Its batches must be endless and hold numbers. Their size must divide by 8, and each field's second axis by 4. Workers
and the releases import this module, so it imports nothing but NumPy and jaxstream at its top.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import jaxstream as js

FIRST, SECOND = "ae763ff", "f2520c0"
RAW, BY_STREAMS = "raw streams", "mixtures by streams"
KINDS = {}


@dataclass(frozen=True)
class Kind:
    define: Callable
    since: str | None
    remote: bool
    families: tuple[str, ...]


def kind(*, since=None, remote=True, allow=None, families=()):
    """`since` is the first release that can define it, if any can, and `remote` says that it can be read from a store.

    `allow` names a rule that refuses it, which the releases did not have. The summary adds up the lives of each of the
    `families`.
    """

    def register(define):
        lifted = js.allow(allow)(define) if allow and hasattr(js, "allow") else define
        KINDS[define.__name__] = Kind(lifted, since, remote, families)
        return define

    return register


@dataclass(frozen=True)
class Data:
    """The files of `tests.faults.data`, in a folder or under a URL."""

    root: str
    store: js.Store | None = None

    def tokens(self, name, **options):
        return js.open_tokens(f"{self.root}/{name}", store=self.store, **options)

    def records(self, name, **options):
        return js.records(f"{self.root}/{name}", store=self.store, **options)

    def stream(self, name, **options):
        return js.stream(f"{self.root}/{name}", store=self.store, seed=0, **options)

    def pairs(self):
        return self.tokens("web"), self.tokens("chat")


def numbers(count, start=0):
    return js.records({"x": np.arange(start, start + count)})


def series():
    record = np.arange(200)
    return {"record": record, "time": record + 5 * (record // 13), "sensor": record // 25}


def number_of(record):
    text = record if isinstance(record, bytes) else record.get("txt") or record.get("data") or record["text"].encode()
    return {"x": int(text.rpartition(b"<")[2].partition(b">")[0])}


def jittered(row, rng):
    return {**row, "noise": rng.integers(0, 255, 4, np.uint8)}


def fussy(record):
    if (row := number_of(record))["x"] % 5 == 3:
        raise ValueError("this record is damaged")
    return row


def decoded(row):
    audio = np.arange(row["frames"] * 2, dtype=np.float32).reshape(-1, 2) + np.float32(row["record"])
    return {"record": row["record"], "audio": audio, "text": np.arange(row["letters"], dtype=np.int32) + 5}


def cropped(row, rng):
    return {**row, "audio": row["audio"][rng.integers(3) :]}


def nested(row):
    return {"x": row["x"], "views": (np.full(4, row["x"]), {"crop": np.full((4, 3), -row["x"])})}


def counted(batch):
    return {**batch, "count": (batch["weights"] > 0).sum(1, dtype=np.int32)}


class Rotating:
    """A sampler in PyTorch's style."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((3 * i + self.epoch) % 29 for i in range(29))


# Windows


@kind(since=FIRST)
def windows(data):
    return js.windows(data.tokens("web"), 16).shuffle(1).repeat().batch(8)


@kind(since=FIRST, allow="cut-answers")
def strided_windows(data):
    return js.windows(data.tokens("chat"), 16, stride=7, pad_id=7).batch(8).repeat()


@kind(since=FIRST)
def offset_windows(data):
    return js.windows(data.tokens("llm.c/*", bos_id=2), 16, offset_seed=3).shuffle(0).repeat().batch(8)


@kind(since=FIRST)
def lanes(data):
    return js.windows(data.tokens("npy/*", eos_id=2), 16, lanes=8).batch(8).repeat()


@kind(since=FIRST)
def block_shuffle(data):
    corpus = data.tokens("headerless/*", dtype="uint16", eos_id=2)
    return js.windows(corpus, 16).shuffle_blocks(2, streams=4, block=5).repeat().batch(8)


@kind(since=FIRST, allow="cut-answers")
def subwords(data):
    pieces = js.Vocabulary({f"w{i}{'@@' * (i % 3 > 0)}": i for i in range(4, 7000)}, special={"eos": "w6"})
    return js.windows(data.tokens("chat"), 16, subwords=pieces).shuffle(0).repeat().batch(8)


@kind()
def unshifted_windows(data):
    rows = js.windows(data.tokens("web"), 32, offset_seed=1, max_segments=4, shift=False)
    return rows.shuffle(0).repeat().batch(8)


# Packing and padding


@kind(since=FIRST)
def packed(data):
    return js.packed(data.tokens("megatron/*"), 16, seed=5).repeat().batch(8)


@kind(since=FIRST)
def packed_with_mask(data):
    return js.packed(data.tokens("chat"), 16, overlong="truncate").shuffle(1).repeat().batch(8)


@kind(since=SECOND)
def block_packed(data):
    return js.packed(data.tokens("web"), 16, block=8).shuffle_blocks(1, streams=8).repeat().batch(8)


@kind(since=SECOND)
def block_packed_delimiters(data):
    return js.packed(data.tokens("headerless/*", dtype="uint16", eos_id=2), 16, block=4, seed=3).repeat().batch(8)


@kind(since=SECOND)
def bounded_segments(data):
    return js.packed(data.tokens("datatrove/*"), 64, max_segments=3).repeat().batch(8)


@kind(since=SECOND)
def packed_pairs(data):
    source, target = data.pairs()
    return js.packed(source, 96, target=target, target_len=64).repeat().batch(8)


@kind(since=SECOND)
def padded(data):
    return js.padded(data.tokens("dolma/*", dtype="uint16"), 32, side="left", overlong="drop").repeat().batch(8)


@kind(since=SECOND)
def preference_pairs(data):
    corpora = dict(zip(("chosen", "rejected"), data.pairs(), strict=True))
    return js.padded(corpora, 16, overlong="truncate").shuffle(2).batch(8).repeat()


@kind()
def listed_documents(data):
    rows = js.packed(data.tokens("web"), 64, max_segments=4, documents=True, shift=False)
    return rows.repeat().batch({0: 16, 6: 8}, seq_len={0: 32, 6: 64}).mask_documents(range(0, 300, 7), from_step=1)


@kind()
def bounded_blocks(data):
    return js.packed(data.tokens("web"), 64, block=4, max_segments=4, documents=True).repeat().batch(8)


@kind()
def prompt_ends(data):
    return js.padded(data.tokens("web"), 16, side="left", overlong="keep_end", shift=False).shuffle(1).repeat().batch(8)


# Buckets


@kind(since=FIRST)
def buckets(data):
    return js.bucketed(*data.pairs(), tokens_per_batch=512, multiple_of=8, boundaries=[16, 32, 64], seed=1).repeat()


@kind(since=FIRST)
def drawn_buckets(data):
    options = {"boundaries": [16, 32], "overlong": "truncate", "replacement": True}
    return js.bucketed(data.tokens("web"), batch_size=8, seed=2, **options)


@kind(since=FIRST)
def annotated_buckets(data):
    source, target = data.pairs()
    links = [[0] * len(document) if i % 2 else [-1] * len(document) for i, document in enumerate(target)]
    links = [own if len(document) > 1 else [-1] * len(own) for own, document in zip(links, source, strict=True)]
    morphemes = js.Vocabulary({"|".join(str(i)): i for i in range(4, 10_000)}).morphemes("|")
    options = {"alignments": links, "morphemes": morphemes, "boundaries": [32, 64]}
    return js.bucketed(source, target, batch_size=8, seed=3, **options).repeat()


@kind(since=SECOND)
def separate_buckets(data):
    options = {"widths": "separate", "boundaries": [(32, 16), (64, 16), (64, 44)], "sort": False}
    return js.bucketed(*data.pairs(), batch_size=8, seed=1, **options).repeat()


@kind(since=SECOND)
def record_buckets(data):
    lengths = {"audio": np.arange(100) ** 2 % 23, "text": np.arange(100) * 5 % 9}
    rows = data.records("clips.jsonl").map(decoded).random_map(cropped, 1)
    return js.bucketed(rows, lengths=lengths, batch_size=8, boundaries=[(12, 8), (24, 8)], seed=1).repeat()


@kind(since=SECOND)
def mapped_buckets(data):
    return js.bucketed(*data.pairs(), batch_size=8, boundaries=[32, 64], seed=0).map(counted).repeat()


@kind(since=SECOND)
def drawn_record_buckets(data):
    options = {"boundaries": [(8, 8), (16, 8)], "overlong": "drop", "replacement": True, "sort": False}
    lengths = {"audio": np.arange(100) ** 2 % 23, "text": np.arange(100) * 5 % 9}
    return js.bucketed(data.records("clips.jsonl").map(decoded), lengths=lengths, batch_size=8, seed=2, **options)


# Records and sequences


@kind(since=FIRST, remote=False)
def arrays(data):
    rows = js.records({"x": np.arange(50), "image": np.arange(600.0).reshape(50, 4, 3)})
    return rows.shuffle(4).batch(8, drop_remainder=True).repeat()


@kind(since=FIRST, remote=False)
def objects(data):
    return js.records([{"x": i} for i in range(30)]).random_map(jittered, 9).shuffle(0).batch(8).repeat()


@kind(since=SECOND, remote=False)
def own_mask(data):
    return js.records({"x": np.arange(18), "mask": np.arange(1, 19)}).shuffle(0).batch(8, mask_field="real").repeat()


@kind(since=FIRST, remote=False)
def array_records(data):
    return data.records("a.array_record").shuffle(0).map(number_of).repeat().batch(8)


@kind(since=FIRST)
def parquet(data):
    return data.records("series.parquet").shuffle_blocks(1, streams=4).repeat().batch(8)


@kind()
def csv_in_partitions(data):
    return data.records("csv/*/*.csv").shuffle_blocks(1, streams=2).repeat().batch(8)


@kind()
def arrow_records(data):
    return data.records("ids.arrow").shuffle_blocks(1, streams=2).repeat().batch(8, pad={"ids": 40, "labels": 40})


@kind(since=FIRST, remote=False)
def hugging_face(data):
    import datasets

    return js.records(datasets.Dataset.from_dict({"x": range(18)})).shuffle(2).repeat().batch(8)


@kind(since=FIRST, remote=False)
def file_list(data):
    files = js.FileList("/data", tuple(f"{'abc'[i // 6]}/{i:02d}.txt" for i in range(18))).labelled()
    return js.records(files).shuffle(3).repeat().batch(8).select("label", "mask")


@kind(since=SECOND)
def tar_shards(data):
    return data.records("tar/*").shuffle_blocks(1, streams=4, block=3).map(number_of).repeat().batch(8)


@kind(since=SECOND)
def tfrecords(data):
    return data.records("tfrecord/*").shuffle(1).map(number_of).map(nested).batch(8).repeat()


@kind(since=SECOND)
def json_lines(data):
    return data.records("jsonl/*").shuffle(1).map(number_of).random_map(jittered, 2).repeat().batch(8)


@kind(since=SECOND)
def whole_files(data):
    files = js.FileList.find(f"{data.root}/files/*", store=data.store)
    return js.records(files, read=True, store=data.store).shuffle(1).map(number_of).repeat().batch(8)


@kind(since=SECOND)
def failing_map(data):
    return data.records("tar/*").map(fussy, on_error="mask").shuffle(0).repeat().batch(8)


@kind(since=SECOND)
def mapped_batches(data):
    return js.packed(data.tokens("web"), 16).shuffle(0).batch(8).map(counted).repeat()


@kind(since=SECOND, remote=False)
def sequences(data):
    return js.sequences(series(), 4, stride=2, time="time", max_gap=1, group="sensor").shuffle(1).repeat().batch(8)


@kind(since=SECOND)
def parquet_sequences(data):
    rows = data.records("series.parquet").random_map(jittered, 4)
    return js.sequences(rows, 4, group=series()["sensor"]).shuffle_blocks(1, streams=4).repeat().batch(8)


# Columns of ids, views, and parts end to end


@kind(since=SECOND, allow="cut-answers")
def parquet_column(data):
    return js.packed(data.tokens("ids.parquet", column="ids", labels="labels"), 16).shuffle(1).repeat().batch(8)


@kind(since=SECOND)
def arrow_column(data):
    unmasked = {"labels": False} if hasattr(js, "allow") else {}  # The releases took no labels unasked.
    return js.windows(data.tokens("ids.arrow", column="ids", **unmasked), 16).shuffle(1).repeat().batch(8)


@kind()
def json_lines_column(data):
    return js.padded(data.tokens("ids.jsonl", column="ids"), 40).shuffle(1).repeat().batch(8)


@kind(since=FIRST, allow="leak")
def splits(data):
    return js.packed(data.tokens("web").split([1, 2, 1])[1], 16).shuffle(3).split([1, 1])[1].repeat().batch(8)


@kind(since=SECOND, allow="cut-answers")
def selection(data):
    corpus = data.tokens("chat")
    return js.windows(corpus.select(corpus.lengths > 9).split([3, 1], seed=4)[0], 16).shuffle(0).repeat().batch(8)


@kind(since=SECOND)
def joined_corpora(data):
    web = data.tokens("web")
    return js.packed(js.concat([web.split([1, 2])[1], web.select([5, 9, 200])]), 16).repeat().batch(8)


@kind(since=SECOND, allow="cut-answers")
def joined_rows(data):
    parts = [js.windows(data.tokens("web"), 16).split([1, 9])[0], js.packed(data.tokens("chat"), 16).repeat(0.25)]
    return js.concat(parts).shuffle(2).repeat().batch(8)


# Samplers


@kind(since=FIRST, remote=False)
def wrapped_sampler(data):
    return numbers(29).sample(Rotating()).repeat().batch(8)


@kind(since=FIRST, remote=False)
def nested_samplers(data):
    subset = js.SubsetRandomSampler(js.SequentialSampler(90, start_index=3), indices=[1, *range(1, 80, 3)], seed=2)
    return numbers(90).sample(js.RandomSampler(subset, seed=1, replacement=True)).repeat().batch(8)


@kind(since=FIRST)
def weighted(data):
    rows = js.windows(data.tokens("web"), 16)
    return rows.sample(js.WeightedRandomSampler(len(rows), weights=range(len(rows)), seed=1)).repeat().batch(8)


@kind(since=FIRST)
def pk(data):
    sampler = js.PKSampler(200, labels=series()["sensor"], num_per_class=2, classes_per_batch=4)
    return data.records("series.parquet").sample(sampler).repeat().batch(8)


# Mixtures, schedules and edits


@kind(since=FIRST, allow="cut-answers")
def mixture(data):
    web, chat = data.pairs()
    sources = {"web": js.windows(web, 16).shuffle(1).repeat(), "chat": js.packed(chat, 16).repeat()}
    return js.mix(sources, {"web": 2, "chat": 1}, seed=3, schedule={10: {"web": 1, "chat": 3}}, batch_size=8).batch(8)


@kind(since=FIRST, remote=False)
def exhausted_mixture(data):
    inner = js.mix({"a": numbers(15), "b": numbers(47, 100).shuffle(0)}, {"a": 1, "b": 1})
    return js.mix({"ab": inner, "c": numbers(9, 200).repeat(2)}, {"ab": 1, "c": 2}, stop="all").repeat().batch(8)


@kind(since=SECOND, allow="lost-mask")
def mixed_pairs(data):
    web, chat = data.pairs()
    forth = js.packed(web, 64, target=chat, overlong="drop", max_segments=2).repeat()
    back = js.packed(chat, 64, target=web, bos_id=1, overlong="truncate").repeat()
    return js.mix({"forth": forth, "back": back}, {"forth": 2, "back": 1}).batch(8)


@kind(since=FIRST, allow="lost-mask")
def mixed_batches(data):
    web, chat = data.pairs()
    forth = js.bucketed(web, chat, batch_size=8, seed=0, boundaries=[32, 64]).repeat()
    back = js.bucketed(chat, web, batch_size=16, bos_id=1, seed=0, boundaries=[64]).repeat()
    return js.mix({"forth": forth, "back": back}, {"forth": 2, "back": 1}, seed=0)


@kind(since=FIRST)
def ramp(data):
    return js.windows(data.tokens("web"), 8).shuffle(0).repeat().batch({0: 8, 5: 16, 30: 24})


@kind(since=FIRST, allow="cut-answers")
def stages(data):
    web, chat = data.pairs()
    return js.windows(web, 8).shuffle(0).repeat().batch(16).then(js.packed(chat, 16).repeat().batch(8), at=12)


@kind(since=SECOND)
def length_schedule(data):
    rows = js.windows(data.tokens("web"), 16).shuffle(0).repeat()
    return rows.batch({0: 16, 20: 8}, seq_len={0: 4, 6: 8, 25: 16})


@kind(since=FIRST, allow="cut-answers")
def edited(data):
    batches = mixture(data).skip([1, range(4, 7), 40]).mask_documents(range(0, 300, 25), from_step=2, source="web")
    return batches.select("inputs", "weights", "source_id", "mask")


@kind(since=SECOND, allow="cut-answers")
def mixture_with_lengths(data):
    web, chat = data.pairs()
    sources = {
        "web": js.windows(web, 16).shuffle(0).repeat(1.5).shuffle(1).repeat(),
        "chat": js.packed(chat, 16).repeat(),
    }
    sizes = {0: 16, 7: 8}
    rows = js.mix(sources, {"web": 1, "chat": 1}, seed=1, schedule={5: {"web": 3, "chat": 1}}, batch_size=sizes)
    return rows.batch(sizes, seq_len={0: 4, 7: 16})


# Mixtures by streams


@kind(families=(BY_STREAMS,))
def mixture_by_streams(data):
    sources = {
        "web": js.packed(data.tokens("web"), 16, block=4).shuffle_blocks(1, streams=8).repeat(),
        "code": js.windows(data.tokens("megatron/*"), 16).shuffle_blocks(2, streams=8, block=5).repeat(),
    }
    later = {10: {"web": 1, "code": 3}}
    return js.mix(sources, {"web": 2, "code": 1}, streams=8, schedule=later, batch_size=8).batch(8)


@kind(families=(BY_STREAMS,))
def nested_by_streams(data):
    inner = {
        "code": js.packed(data.tokens("megatron/*"), 16, block=3).shuffle_blocks(0, streams=4).repeat(),
        "maths": js.windows(data.tokens("datatrove/*"), 16).shuffle(1).repeat(),
    }
    sources = {
        "web": js.packed(data.tokens("web"), 16, block=4).shuffle_blocks(1, streams=4).repeat(),
        "rest": js.mix(inner, {"code": 2, "maths": 1}, streams=4, seed=1),
    }
    later = {2: {"rest": 1}, 9: {"web": 1, "rest": 2}}
    sizes = {0: 8, 6: 16}
    return js.mix(sources, {"web": 5, "rest": 2}, streams=4, seed=2, schedule=later, batch_size=sizes).batch(sizes)


# Raw streams. A stream's bookmarks reach the cache after 84 of its rows, which few streams and large batches soon pass.


def scores_well(record):
    return record["score"] > 0


def turned(record, rng):
    cut = rng.integers(len(record["text"]) + 1)
    return {"text": record["text"][cut:] + record["text"][:cut]}


@kind(families=(RAW,))
def streamed_ramp(data):
    text = data.stream("raw/*.parquet", tokenizer="bytes", streams=16, where=scores_well, random_map=turned)
    return js.packed(text, 32, max_segments=3).batch({0: 8, 5: 16, 25: 32}).skip([2, range(8, 30)])


@kind(families=(RAW,))
def streamed_packed(data):
    return js.packed(data.stream("raw/*.jsonl.gz", tokenizer="bytes", streams=2), 16).batch(32)


@kind(families=(RAW,))
def streamed_windows(data):
    return js.windows(data.stream("raw/*.txt", tokenizer="bytes", streams=4), 8).batch(64)


@kind(families=(RAW,))
def streamed_records(data):
    return js.records(data.stream("tar/*", streams=2)).map(number_of).batch(8)


@kind(families=(RAW,))
def streamed_tar_gz(data):
    return js.records(data.stream("tar.gz/*", streams=2)).map(number_of).random_map(jittered, 1).batch(16)


@kind(families=(RAW,))
def streamed_tfrecords(data):
    return js.records(data.stream("tfrecord/*", streams=1)).map(number_of).batch(8)


@kind(families=(RAW,))
def streamed_columns(data):
    return js.records(data.stream("raw/*.parquet", streams=8, where=scores_well), columns=["score"]).batch(16)


@kind(families=(RAW, BY_STREAMS))
def streamed_mixture(data):
    raw = js.windows(data.stream("raw/*.jsonl", tokenizer="bytes", streams=8), 16)
    sources = {"raw": raw, "web": js.windows(data.tokens("web"), 16).shuffle(0).repeat()}
    return js.mix(sources, {"raw": 2, "web": 1}, schedule={7: {"raw": 1, "web": 3}}, batch_size=8).batch(8)


@kind(families=(RAW, BY_STREAMS))
def two_streams_and_blocks(data):
    sources = {
        "lines": js.packed(data.stream("raw/*.jsonl", tokenizer="bytes", streams=4), 16),
        "groups": js.packed(data.stream("raw/*.parquet", tokenizer="bytes", streams=4, where=scores_well), 16),
        "web": js.packed(data.tokens("web"), 16, block=4).shuffle_blocks(1, streams=4).repeat(),
    }
    later = {4: {"groups": 1, "web": 1}, 12: {"lines": 3, "groups": 1, "web": 1}}
    return js.mix(sources, {"lines": 2, "groups": 1, "web": 1}, seed=1, schedule=later, batch_size=32).batch(32)


# Chunked arrays, offsets, filters and ragged fields


@kind(remote=False)
def chunked_records(data):
    import zarr

    return (
        js.records(zarr.open_group(f"{data.root}/series.zarr", mode="r")).shuffle_blocks(0, streams=2).repeat().batch(8)
    )


@kind(remote=False)
def chunked_windows(data):
    import zarr

    rows = js.sequences(zarr.open_group(f"{data.root}/series.zarr", mode="r"), 4, group="sensor")
    return rows.shuffle_blocks(0, streams=2).repeat().batch(8)


@kind()
def offsets_in_episodes(data):
    offsets = {"record": [-2, 0, 1, 5], "time": range(8), "sensor": 0}
    rows = js.sequences(data.records("series.parquet"), offsets=offsets, pad="edge", group="sensor")
    return rows.shuffle_blocks(0, streams=2).repeat().batch(8)


@kind()
def offsets_of_results(data):
    rows = data.records("series.parquet").random_map(jittered, 0)
    offsets = {"record": [-3, -1, 0, 2], "noise": 1}
    return js.sequences(rows, offsets=offsets, stride=2, group=series()["sensor"]).shuffle(0).repeat().batch(8)


@kind()
def packed_clips(data):
    clips = data.records("clips.jsonl").map(decoded).random_map(cropped, seed=0)
    lengths = {"audio": np.arange(100) ** 2 % 23, "text": np.arange(100) * 5 % 9}
    return js.packed_records(clips, lengths=lengths, size={"audio": 48, "text": 20}, max_segments=8).repeat().batch(8)


def is_long(columns):
    return [len(ids) > 5 for ids in columns["ids"]]


@kind()
def filtered_lists(data):
    rows = data.records("ids.parquet").filter(is_long, columns=["ids"]).split([9, 1], seed=1)[0]
    return rows.shuffle_blocks(0, streams=2).repeat().batch(8, pad={"ids": 16, "labels": 40}, overlong="keep_end")


def is_kept(columns):
    return columns["record"] % 3 > 0


@kind()
def filtered_shuffle(data):
    return data.records("series.parquet").shuffle(3).filter(is_kept).repeat().batch(8)


@kind(remote=False)
def lists_in_memory(data):
    import pyarrow as pa

    table = pa.table({"record": np.arange(60), "history": [list(range(i, i + i * i % 7)) for i in range(60)]})
    return js.records(table).shuffle(1).repeat().batch(8, pad={"history": 4}, overlong="keep_end")


@kind()
def padded_results(data):
    rows = data.records("clips.jsonl").map(decoded).random_map(cropped, 1).shuffle(0)
    return rows.repeat().batch(8, pad={"audio": 24, "text": 8})


@kind()
def buckets_by_a_column(data):
    clips = data.records("clips.jsonl").map(decoded)
    lengths = {"audio": "frames", "text": "letters"}
    return js.bucketed(clips, lengths=lengths, batch_size=8, boundaries=[(12, 8), (24, 8)], seed=0).repeat()
