"""Trains an embedding of files with a batch-hard triplet loss, on batches of P classes times K files.

    python examples/train_embedding.py              # which standard-library package is a source file from?
    python examples/train_embedding.py --folder articles/ --extensions txt md

The folder has a subfolder for each class. A file is described by the hashed counts of its byte 4-grams.
"""

import argparse
import os
import sys
import sysconfig
from collections import Counter
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxstream as js

Batch = dict[str, jax.Array]
Row = dict[str, Any]

FEATURE_BITS = 12
MAX_BYTES = 1 << 16
MARGIN = 0.5


# The data


def standard_library(root: Path) -> list[Path]:
    skipped = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    files = []
    for folder, folders, names in os.walk(root):
        folders[:] = set(folders) - skipped
        files += [Path(folder, name) for name in names]
    return sorted(files)


def labelled_files(folder: Path | None, extensions: list[str], min_files: int) -> js.FileList:
    root = Path(folder or sysconfig.get_path("stdlib")).expanduser().resolve()

    def label(path: str) -> str:
        return Path(path).relative_to(root).parts[0]

    found = js.FileList.find(root if folder else standard_library(root), root=root).with_extensions(*extensions)
    files = found.where(lambda path: os.path.getsize(path) > 0)
    # Balancing cuts every class to the size of the smallest, so the small ones go first.
    sizes = Counter(map(label, files))
    files = files.where(lambda path: sizes[label(path)] >= min_files).labelled(label)
    if len(files.classes) < 2:
        sys.exit(f"{root} needs two subfolders with {min_files} files each; see --extensions and --min-files")
    return files


@cache
def features_of(path: str) -> np.ndarray:
    data = np.fromfile(path, np.uint8, MAX_BYTES).astype(np.uint32)
    grams = data[:-3] << 24 | data[1:-2] << 16 | data[2:-1] << 8 | data[3:]
    slots = grams * np.uint32(2654435761) >> 32 - FEATURE_BITS
    return np.log1p(np.bincount(slots, minlength=1 << FEATURE_BITS), dtype=np.float32)


def load(record: Row) -> Row:
    return {"features": features_of(record["path"]), "label": record["label"]}


def drop_features(row: Row, rng: np.random.Generator) -> Row:
    """Hides most features, since with so few files the model would learn each by a handful of its 4-grams."""
    return {**row, "features": row["features"] * (rng.random(row["features"].shape) < 0.3)}


# The model


def unit(x: jax.Array) -> jax.Array:
    x -= x.mean(axis=-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-12)


class Embedder(nnx.Module):
    def __init__(self, size: int, rngs: nnx.Rngs) -> None:
        self.project = nnx.Linear(1 << FEATURE_BITS, size, use_bias=False, rngs=rngs)

    def __call__(self, features: jax.Array) -> jax.Array:
        return unit(self.project(unit(features)))


def triplet_loss(model: Embedder, batch: Batch) -> jax.Array:
    """Sets each row's least similar classmate against its most similar stranger. A PK batch always has both."""
    vectors = model(batch["features"])
    similarity = vectors @ vectors.T
    same = batch["label"][:, None] == batch["label"][None, :]
    hardest_positive = similarity.min(axis=1, where=same, initial=1)
    hardest_negative = similarity.max(axis=1, where=~same, initial=-1)
    return nnx.relu(hardest_negative - hardest_positive + MARGIN).mean()


# Training and evaluation


@nnx.jit
def train_step(model: Embedder, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    loss, gradients = nnx.value_and_grad(triplet_loss)(model, batch)
    optimizer.update(model, gradients)
    return loss


def embed(model: Embedder, files: js.FileList) -> tuple[np.ndarray, np.ndarray]:
    vectors = []
    labels = []
    for batch in js.records(files).map(load).batch(256):
        real = batch["mask"]  # Filler rows complete the last batch.
        vectors.append(np.asarray(model(jnp.asarray(batch["features"])))[real])
        labels.append(batch["label"][real])
    return np.concatenate(vectors), np.concatenate(labels)


def accuracy(model: Embedder, train: js.FileList, held_out: js.FileList) -> float:
    """Returns the share of held-out files whose nearest training file is of their own class."""
    known, known_labels = embed(model, train)
    queries, labels = embed(model, held_out)
    return float(np.mean(known_labels[(queries @ known.T).argmax(axis=1)] == labels))


# The program


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="a folder with a subfolder for each class")
    parser.add_argument("--extensions", nargs="+", default=["py", "txt"])
    parser.add_argument("--min-files", type=int, default=16, help="smaller classes are left out")
    parser.add_argument("--workdir", type=Path, default=Path("runs/train_embedding"), help="for the file lists")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--classes-per-batch", type=int, default=4, metavar="P")
    parser.add_argument("--files-per-class", type=int, default=8, metavar="K")
    parser.add_argument("--size", type=int, default=32, help="of the embedding")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.min_files < 4 or min(args.classes_per_batch, args.files_per_class) < 2:
        parser.error("--min-files must be at least 4, and P and K at least 2")
    return args


def main() -> None:
    args = parse_arguments()

    files = labelled_files(args.folder, args.extensions, args.min_files).balanced(seed=args.seed)
    train, held_out = files.split([2, 1], by="label")
    print(f"{len(files.classes)} classes: {', '.join(map(str, files.classes))}")
    print(f"{len(train)} training files, {len(held_out)} held out")
    args.workdir.mkdir(parents=True, exist_ok=True)
    for name, part in {"train": train, "held_out": held_out}.items():
        (args.workdir / f"{name}.json").write_text(part.to_json())

    p = min(args.classes_per_batch, len(files.classes))
    k = args.files_per_class
    sampler = js.PKSampler(len(train), labels=train.labels, num_per_class=k, classes_per_batch=p, seed=args.seed)
    rows = js.records(train).sample(sampler).map(load).random_map(drop_features, args.seed)
    batches = rows.repeat().batch(p * k)
    print(f"labels of the first batch: {batches[0]['label'].tolist()}")

    model = Embedder(args.size, nnx.Rngs(args.seed))
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    print(f"held-out accuracy before: {accuracy(model, train, held_out):.1%}", flush=True)
    # The loss compares every row with every other, and is cheap, so each device gets the whole batch.
    replicated = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P())
    with js.Loader(batches, replicated) as loader:
        for batch in islice(loader, args.steps):
            loss = train_step(model, optimizer, batch)
            if loader.step in (1, args.steps) or loader.step % 100 == 0:
                print(f"step {loader.step:4d}  loss {float(loss):.4f}", flush=True)
    print(f"held-out accuracy after: {accuracy(model, train, held_out):.1%}")


if __name__ == "__main__":
    main()
