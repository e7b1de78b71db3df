"""The same work in Grain and PyTorch: a batch at a time, as an expert would, or a record at a time."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import BATCH, BOS, EOS, LENGTH
from benchmarks.harness import Stream


class Mapped:
    """Opens its file in the process that reads it, so that workers are not sent a copy."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def array(self) -> np.ndarray:
        return np.asarray(np.load(self.path, mmap_mode="r"))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("array", "rows")}


class Windows(Mapped):
    ramp, ones = np.arange(LENGTH, dtype=np.int32), np.ones(LENGTH, np.float32)

    def __len__(self) -> int:
        return (len(self.array) - 1) // LENGTH

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        tokens = self.array[index * LENGTH : (index + 1) * LENGTH + 1].astype(np.int32)
        segments, positions = np.empty(LENGTH, np.int32), np.empty(LENGTH, np.int32)
        edges = [0, *((tokens[: LENGTH - 1] == EOS).nonzero()[0] + 1).tolist(), LENGTH]
        for number, (start, stop) in enumerate(itertools.pairwise(edges), 1):
            segments[start:stop], positions[start:stop] = number, self.ramp[: stop - start]
        fields = {"inputs": tokens[:-1], "targets": tokens[1:], "weights": self.ones}
        return {**fields, "segment_ids": segments, "positions": positions}


class WholeBatches(Windows):
    """A batch in a few calls over the memmap. Segments come from run lengths, with no `cumsum` over the slots."""

    @cached_property
    def rows(self) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(self.array, LENGTH + 1)[::LENGTH]

    def __getitems__(self, indices: Any) -> dict[str, np.ndarray]:
        return _fields(self.rows[indices])


class WholeMixture:
    """Batches from several files of windows. It is its own batch sampler, and draws 1,024 batches at a time."""

    def __init__(self, paths: list[Path], weights: list[float]) -> None:
        self.sources, self.shares = [WholeBatches(path) for path in paths], np.divide(weights, sum(weights))

    def __iter__(self) -> Iterator[np.ndarray]:
        rng, sizes = np.random.default_rng(), np.array([len(source) for source in self.sources])
        chosen = rng.choice(len(sizes), (1024, BATCH), p=self.shares)
        return iter(np.stack([chosen, rng.integers(sizes[chosen])], -1))

    def __getitems__(self, draws: np.ndarray) -> dict[str, np.ndarray]:
        rows = b"".join([self.sources[source].rows[row] for source, row in draws.tolist()])
        return {**_fields(np.frombuffer(rows, np.uint16).reshape(BATCH, -1)), "source_id": draws[:, 0].astype(np.int32)}


def _fields(tokens: np.ndarray) -> dict[str, np.ndarray]:
    inputs, starts = tokens[:, :-1].astype(np.int32), np.ones((len(tokens), LENGTH), bool)
    np.equal(tokens[:, :-2], EOS, out=starts[:, 1:])
    edges = np.flatnonzero(starts)
    lengths, (row, column) = np.diff(edges, append=starts.size), np.divmod(edges.astype(np.int32), LENGTH)
    numbers = (np.arange(1, len(edges) + 1) - row.searchsorted(row)).astype(np.int32)
    return {
        "inputs": inputs,
        "targets": tokens[:, 1:].astype(np.int32),
        "weights": np.ones(inputs.shape, np.float32),
        "segment_ids": numbers.repeat(lengths).reshape(inputs.shape),
        "positions": Windows.ramp - column.repeat(lengths).reshape(inputs.shape),
    }


def as_is(batch: Any) -> Any:
    return batch


def grain_whole_batches(source: WholeBatches) -> Any:
    """A batch is the element. Grain's own shuffle costs more an index than a row does, so NumPy's is used."""
    import grain

    order = np.random.default_rng(0).permutation(len(source))[: len(source) // BATCH * BATCH].reshape(-1, BATCH)
    return grain.MapDataset.source(order).repeat().map(source.__getitems__)


class Pieces(Mapped):
    """Documents, with the long ones split ahead of time, since Grain's packer refuses them."""

    def __init__(self, path: Path, offsets: np.ndarray) -> None:
        super().__init__(path)
        spans = itertools.pairwise(offsets.tolist())
        self.spans = np.array(
            [(at, min(at + LENGTH + 1, end)) for start, end in spans for at in range(start, end - 1, LENGTH)]
        )

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        start, stop = self.spans[index].tolist()
        tokens = self.array[start:stop].astype(np.int32)
        return {"inputs": tokens[:-1], "targets": tokens[1:]}


class Images(Mapped):
    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": self.array[index], "label": index % 10}


class WholeImages(Images):
    def __getitems__(self, indices: list[int]) -> dict[str, Any]:
        chosen = np.array(indices)
        return {"image": self.array.take(chosen, 0), "label": chosen % 10}


def grain_settings(dataset: Any, finish: Callable[[Any], Any] = lambda dataset: dataset) -> dict[str, Stream]:
    import grain

    def stream(threads: int, processes: int) -> Stream:
        options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
        ready = finish(dataset.to_iter_dataset(options))
        return lambda: iter(ready.mp_prefetch(grain.MultiprocessingOptions(processes, 2)) if processes else ready)

    return {
        "no threads": stream(0, 0),
        "2 threads": stream(2, 0),
        "16 threads": stream(16, 0),
        "2 processes": stream(0, 2),
    }


def shuffled(source: Any, seed: int = 0) -> Any:
    import grain

    return grain.MapDataset.source(source).shuffle(seed=seed).repeat()


def grain_mixture(sources: list[Windows], weights: list[float]) -> Any:
    import grain

    def named(number: int) -> Any:
        return shuffled(sources[number], number).map(lambda row: {**row, "source_id": np.int32(number)})

    return grain.MapDataset.mix([named(number) for number in range(len(sources))], weights).batch(BATCH)


def grain_best_fit(pieces: Any) -> Any:
    import grain

    def renamed(batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        segments = batch.pop("inputs_segment_ids")
        weights = (segments > 0).astype(np.float32)
        return {"positions": batch.pop("inputs_positions"), "segment_ids": segments, "weights": weights, **batch}

    lengths = {"inputs": LENGTH, "targets": LENGTH}
    rows = grain.experimental.BestFitPackIterDataset(
        pieces, length_struct=lengths, num_packing_bins=128, meta_features=["targets"]
    )
    return rows.batch(BATCH).map(renamed)


def torch_settings(dataset: Any, **options: Any) -> dict[str, Stream]:
    from torch.utils.data import DataLoader

    def stream(workers: int) -> Stream:
        loader = DataLoader(dataset, num_workers=workers, persistent_workers=workers > 0, **options)
        return lambda: (batch for _ in itertools.count() for batch in loader)

    return {"no workers": stream(0), "2 workers": stream(2)}


class Pairs:
    """Sentences already in memory as tensors, which is the fastest case for PyTorch."""

    def __init__(self, sides: list[tuple[np.ndarray, np.ndarray]]) -> None:
        import torch

        self.lengths = np.maximum(*(np.diff(offsets) for _, offsets in sides))
        self.sides = [
            torch.from_numpy(tokens.astype(np.int32)).split(np.diff(offsets).tolist()) for tokens, offsets in sides
        ]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[Any, Any, int]:
        return self.sides[0][index], self.sides[1][index], index


class WholePairs:
    """A batch of pairs in one gather for each side, from tokens in memory."""

    def __init__(self, sides: list[tuple[np.ndarray, np.ndarray]]) -> None:
        self.sides = [(tokens.astype(np.int32), offsets[:-1], np.diff(offsets)) for tokens, offsets in sides]

    def _padded(self, side: int, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        tokens, starts, lengths = self.sides[side]
        columns = np.arange((lengths := lengths[index]).max())
        real = columns < lengths[:, None]
        return tokens.take(starts[index, None] + columns, mode="clip") * real, lengths, real

    def __getitems__(self, indices: list[int]) -> dict[str, np.ndarray]:
        index = np.array(indices)
        index = index[np.argsort(-self.sides[0][2][index], kind="stable")]
        (sources, lengths, _), (targets, _, real) = self._padded(0, index), self._padded(1, index)
        shifted = np.full_like(targets, BOS)
        np.multiply(targets[:, :-1], real[:, 1:], out=shifted[:, 1:])
        fields = {"encoder_inputs": sources, "encoder_lengths": lengths, "decoder_inputs": shifted, "targets": targets}
        return {**fields, "weights": real.astype(np.float32), "index": index}


class LengthGrouped:
    """Shuffles, then sorts each run of 50 batches by length."""

    def __init__(self, lengths: np.ndarray, size: int) -> None:
        self.lengths, self.size = lengths, size

    def __iter__(self) -> Iterator[list[int]]:
        order = np.random.default_rng().permutation(len(self.lengths))
        for start in range(0, len(order), 50 * self.size):
            run = order[start : start + 50 * self.size]
            run = run[np.argsort(-self.lengths[run])].tolist()
            yield from (run[first : first + self.size] for first in range(0, len(run), self.size))


def collate_pairs(pairs: list[tuple[Any, Any, int]]) -> dict[str, Any]:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    sources, targets, index = zip(*sorted(pairs, key=lambda pair: -pair[0].shape[0]), strict=True)
    padded = pad_sequence(list(targets), batch_first=True)
    real = torch.arange(padded.shape[1]) < torch.tensor([target.shape[0] for target in targets])[:, None]
    return {
        "encoder_inputs": pad_sequence(list(sources), batch_first=True),
        "encoder_lengths": torch.tensor([source.shape[0] for source in sources]),
        "decoder_inputs": torch.nn.functional.pad(padded[:, :-1], (1, 0), value=BOS) * real,
        "targets": padded,
        "weights": real.float(),
        "index": torch.tensor(index),
    }
