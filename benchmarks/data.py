"""Synthetic data with web-like lengths, written once into the benchmark's folder."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxstream as js

EOS, BOS = 2, 1
BATCH, LENGTH = 128, 2048


def web_lengths(count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(6.2, 1.0, count).astype(np.int64) + 2


def _documents(lengths: np.ndarray) -> Iterator[np.ndarray]:
    pool = np.random.default_rng(len(lengths)).integers(3, 50_000, 1 << 22, np.uint16)
    for number, length in enumerate(lengths.tolist()):
        document = pool[(start := number * 7919 % (len(pool) // 2)) : start + length].copy()
        document[-1] = EOS
        yield document


def corpus(path: Path, lengths: np.ndarray, indexed: bool = False, shards: int = 1) -> js.Corpus:
    """With `indexed`, no EOS id is recorded, so that documents have to be looked up in the offsets."""
    if not (path / "manifest.json").exists():
        ids = {} if indexed else {"eos_id": EOS, "bos_id": BOS}
        js.write_tokens(
            path,
            _documents(lengths),
            shard_tokens=2**30 if shards == 1 else int(lengths.sum() / shards - lengths.mean()),
            **ids,
        )
    for file in path.iterdir():
        np.fromfile(file, np.uint8)  # Brings it into the page cache.
    return js.open_tokens(path)


def web(folder: Path, tokens: int = 400_000_000, seed: int = 0, indexed: bool = False, shards: int = 1) -> js.Corpus:
    lengths = web_lengths(tokens // 600, seed)
    path = folder / f"web-{tokens}-{seed}{'-indexed' * indexed}{f'-{shards}' * (shards > 1)}"
    return corpus(path, lengths[: np.searchsorted(np.cumsum(lengths), tokens)], indexed, shards)


def sentence_pairs(folder: Path) -> tuple[js.Corpus, js.Corpus]:
    rng = np.random.default_rng(0)
    source = np.clip(rng.lognormal(3.0, 0.55, 200_000), 2, 120)
    target = np.clip(source * rng.lognormal(0, 0.15, len(source)), 2, 120)
    return corpus(folder / "source", source.astype(int)), corpus(folder / "target", target.astype(int))


def file_of(corpus: js.Corpus, kind: str) -> Path:
    """The peers read the same .npy files."""
    (path,) = Path(corpus.name).glob(f"*.{kind}.npy")
    return path
