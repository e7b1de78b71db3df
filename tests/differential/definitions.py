"""Seeded random definitions of every kind that the first release had, written against its public names alone.

The golden digests depend on every draw here, so add new kinds in another file.
"""

import random
import struct
from functools import partial

import numpy as np

import jaxstream as js

EOS, BOS, IDS = 2, 1, 250
FORMATS = ("own", "own, delimited", "own, wide", "headerless", "leading", "whole files", "matrix", "Megatron", "llm.c")
REDRAWS = "a row that a sampler draws twice has a generator for each draw"
MASKED_EOS = "a sentence's EOS has the weight that its loss mask gives it"
SUBWORDS = {f"w{i}{'@@' * (i % 3 > 0)}": i for i in range(4, IDS)}


def doubled(row):
    return {**row, "x": row["x"] * 2}


def jittered(row, rng):
    return {**row, "x": row["x"] + np.int64(rng.bit_generator.random_raw() % 7)}


def reversed_tokens(row):
    return {name: value[::-1] if np.ndim(value) else value for name, value in row.items()}


def noisy_tokens(row, rng):
    return {**row, "inputs": row["inputs"] + np.int32(rng.bit_generator.random_raw() % 7)}


class Numbered:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"x": np.int64(index), "v": np.full(2, index, np.float32)}


def write_megatron(path, documents):
    lengths = np.array([len(document) for document in documents], "<i4")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(lengths), len(lengths) + 1)
    offsets, firsts = (np.cumsum(lengths) - lengths).astype("<i8") * 4, np.arange(len(lengths) + 1, dtype="<i8")
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    np.array([token for document in documents for token in document], "<i4").tofile(path.with_suffix(".bin"))


class Draws:
    """One definition's choices. `decoded` says that rows pass through users' code.

    `corrections` names those of the results that were wrong in the releases which the definition may show.
    """

    def __init__(self, seed, folder):
        self.rng, self.folder, self.corpora, self.decoded = random.Random(seed), folder, [], False
        self.corrections, self.augmented = set(), False

    def chance(self, share):
        return self.rng.random() < share

    def between(self, low, high):
        return low + int(self.rng.random() * (high - low + 1))

    def pick(self, *options):
        return options[self.between(0, len(options) - 1)]

    def seed(self):
        return self.between(0, 99)

    def corpus(self, count=None, formats=FORMATS):
        form, longest, views = self.pick(*formats), self.pick(3, 9, 40), count is None
        lengths = [self.between(0, longest) for _ in range(count or self.between(4, 30))]
        documents = [[self.between(4, IDS - 1) for _ in range(length)] for length in [longest, *lengths[1:]]]
        folder = self.folder / f"corpus{len(self.corpora)}"
        folder.mkdir()
        corpus = self.written(folder, form, documents)
        if views and len(corpus) > 8 and self.chance(0.2):
            corpus = corpus.split([1, 4, 1])[1]
        self.corpora.append(corpus)
        return corpus

    def written(self, folder, form, documents):
        if form.startswith("own"):
            eos = EOS if form == "own, delimited" or self.chance(0.2) else None
            documents = [[*document, EOS] for document in documents] if form == "own, delimited" else documents
            documents[-1] += [70_000] * (form == "own, wide")
            masks = [[self.chance(0.7) for _ in document] for document in documents] if self.chance(0.4) else None
            shard = self.pick(7, 60, 10**6)
            return js.write_tokens(folder, documents, eos_id=eos, loss_masks=masks, shard_tokens=shard)
        if form == "Megatron":
            write_megatron(folder / "a", documents[:2])
            write_megatron(folder / "b", documents[2:])
            return js.open_tokens(folder)
        if form == "matrix":
            np.save(folder / "a.npy", np.array([[*document, 5, 6, 7][:3] for document in documents], "<i8"))
            return js.open_tokens(folder)
        leads = form in ("leading", "llm.c")
        tokens = [token for document in documents for token in ([BOS, *document] if leads else [*document, EOS])]
        tokens = tokens[self.between(0, 1) :] if leads else tokens[: len(tokens) - self.between(0, 1)]
        for number, part in enumerate(np.array_split(np.array(tokens, "<u2"), self.between(1, 4))):
            header = struct.pack("<3i", 20240520, 1, len(part)).ljust(1024, b"\0") * (form == "llm.c")
            (folder / f"{number}.bin").write_bytes(header + part.tobytes())
        marks = {"bos_id": BOS} if leads else {"eos_id": EOS} if form == "headerless" else {}
        return js.open_tokens(folder, dtype="uint16", **marks)

    def tokens(self, length, subwords):
        corpus = self.corpus(formats=[form for form in FORMATS if not (subwords and "wide" in form)])
        options = {"pad_id": self.pick(0, 0, 3, -1), "subwords": subwords}
        if self.chance(0.45):
            return js.packed(corpus, length, seed=self.seed(), overlong=self.pick("split", "truncate"), **options)
        moved = self.pick({}, {}, {"stride": self.between(1, length)}, {"offset_seed": self.seed()})
        return js.windows(corpus, length, **moved, **options)

    def records(self):
        count, form = self.between(1, 60), self.pick("arrays", "arrays", "list", "object")
        if form == "arrays":
            return js.records({"x": np.arange(count), "v": np.arange(2 * count, dtype=np.float32).reshape(-1, 2)})
        self.decoded = True
        return js.records(Numbered(count) if form == "object" else [Numbered(count)[i] for i in range(count)])

    def sampler(self, size):
        indices, seed = [self.between(0, size - 1) for _ in range(self.between(1, 30))], self.seed()
        return self.pick(
            partial(js.SequentialSampler, size, start_index=self.between(0, size - 1)),
            partial(js.RandomSampler, size, seed=seed, replacement=True, num_samples=self.between(1, 40)),
            partial(js.SubsetSampler, size, indices=indices),
            partial(js.SubsetRandomSampler, size, indices=indices, seed=seed, num_samples=self.between(1, 30)),
            partial(js.WeightedRandomSampler, size, weights=range(1, size + 1), seed=seed),
            partial(js.DistributedSampler, size, num_shards=2, shard_id=1, seed=seed),
            partial(js.PKSampler, size, labels=np.arange(size) % 3, num_per_class=2, seed=seed),
        )()

    def weights(self, sources):
        return {name: self.between(1, 5) for name in sources}

    def mixture(self, sources, **options):
        seed, stop = self.pick(None, self.seed()), self.pick("first", "all")
        weights, specs = (
            self.weights(sources),
            [each.specs for each in sources.values() if hasattr(each, "specs") and each],
        )
        if all(len(listed) == 1 for listed in specs):
            shapes = [{name: spec for name, spec in listed[0].items() if name != "source_id"} for listed in specs]
            if any(shape != shapes[0] for shape in shapes):
                raise ValueError("the releases refused batches that have one shape each and differ, buckets too")
        return js.mix(sources, weights, stop=stop, seed=seed, **options)

    def rows(self, leaf, functions, depth=0):
        if depth < 2 and self.chance(0.3):
            rows = self.mixture({name: self.rows(leaf, functions, depth + 1) for name in "abc"[: self.between(1, 3)]})
        else:
            rows = leaf()
        for _ in range(self.between(0, 3)):
            change = self.pick("shuffle", "shuffle", "blocks", "sample", "split", "repeat", "map")
            if change == "map":
                self.decoded = True
                plain = self.chance(0.5)
                self.augmented |= not plain
                rows = rows.map(functions[0]) if plain else rows.random_map(functions[1], self.seed())
            elif rows.batch(1).num_steps in (None, 0):
                continue
            elif change == "shuffle":
                rows = rows.shuffle(self.seed())
            elif change == "blocks":
                rows = rows.shuffle_blocks(self.seed(), streams=self.between(1, 4), block=self.between(1, 5))
            elif change == "sample":
                self.corrections |= {REDRAWS} if self.augmented else set()
                rows = rows.sample(self.sampler(len(rows)))
            elif change == "split":
                rows = rows.split([2, 3])[self.between(0, 1)] or rows
            else:
                rows = rows.repeat(self.pick(2, 3, None))
        return rows

    def batched(self, leaf, functions):
        size = self.pick(1, 3, 4, 8, {0: 2, 3: 5})
        if self.chance(0.15):
            sources = {name: self.rows(leaf, functions, 1) for name in "pq"}
            schedule = {self.between(1, 6): self.weights(sources)}
            return self.mixture(sources, schedule=schedule, batch_size=size).batch(size)
        return self.rows(leaf, functions).batch(size, drop_remainder=self.chance(0.2))

    def lanes(self, length):
        count = self.between(1, 5)
        return js.windows(self.corpus(), length, lanes=count, offset_seed=self.pick(None, self.seed())).batch(count)

    def buckets(self, paired, annotated):
        count = self.between(4, 40)
        formats = ("own", "own, delimited", "headerless", "leading", "matrix", "Megatron")
        corpora = [self.corpus(count, formats[:1] if annotated else formats) for _ in range(1 + paired)]
        options = self.pick({"batch_size": self.between(1, 6)}, {"tokens_per_batch": 100, "multiple_of": 2})
        if paired and any(d[-1] == EOS and not corpora[1].loss_mask(i)[-1] for i, d in enumerate(corpora[1]) if len(d)):
            self.corrections.add(MASKED_EOS)
        overlong = self.pick("truncate", "drop", "keep")
        options |= self.pick({"num_buckets": self.between(1, 4)}, {"boundaries": [3, 8], "overlong": overlong})
        options |= self.pick({}, {"seed": self.seed()}, {"seed": self.seed(), "replacement": True})
        if annotated:
            options["morphemes"] = js.Vocabulary({"|".join(str(i)): i for i in range(4, IDS)}).morphemes("|")
        if annotated and paired:
            options["alignments"] = [
                [self.between(-1, len(source) - 1) for _ in target] for source, target in zip(*corpora, strict=True)
            ]
        return js.bucketed(*corpora, bos_id=BOS, eos_id=EOS, pad_id=self.pick(0, 3), **options)

    def family(self):
        """A function that draws batches, all of which have the same fields."""
        kind, length = (
            self.pick(*["tokens"] * 5, "lanes", *["records"] * 2, *["buckets"] * 2),
            self.pick(1, 2, 5, 8, 16),
        )
        if kind == "tokens":
            subwords = js.Vocabulary(SUBWORDS) if self.chance(0.15) else None
            return partial(self.batched, partial(self.tokens, length, subwords), (reversed_tokens, noisy_tokens))
        if kind == "records":
            return partial(self.batched, self.records, (doubled, jittered))
        if kind == "lanes":
            return partial(self.lanes, length)
        return partial(self.buckets, self.chance(0.7), self.chance(0.3))

    def batches(self):
        family = self.family()
        batches = family()
        for _ in range(self.between(0, 5)):
            change, steps = self.pick("repeat", "then", "mix", "skip", "mask", "mask", "select"), batches.num_steps
            last = min(20 if steps is None else steps, 20) - 1
            try:
                if change == "repeat":
                    batches = batches.repeat(self.pick(2, None))
                elif change == "then":
                    batches = batches.then(family(), at=self.between(0, last + 1))
                elif change == "mix":
                    batches = self.mixture({"m": batches, "n": family()})
                elif change == "skip":
                    start = self.between(0, last)
                    batches = batches.skip([self.between(0, last), range(start, min(start + 2, last))])
                elif change == "select":
                    names = sorted(batches.specs[0])
                    batches = batches.select("mask", *(name for name in names if self.chance(0.7)))
                else:
                    row = self.pick(*batches.explain(self.between(0, last)))
                    documents = [self.pick(*row.documents), *(self.between(0, max(row.documents)) for _ in range(2))]
                    batches = batches.mask_documents(documents, from_step=self.between(0, 12), source=row.source)
            except (ValueError, IndexError) as error:
                # This change does not apply here. If releases disagree on that, their batches differ.
                if hasattr(error, "rule"):
                    raise
        return batches
