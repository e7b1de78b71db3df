"""Trains an image classifier from WebDataset tar shards, with augmentation, and evaluates every held-out image once.

    python examples/train_classifier.py             # draws shapes into shards, and learns to tell them apart
    python examples/train_classifier.py --train 'gs://bucket/train-*.tar' --test 'gs://bucket/val-*.tar' --classes 1000

Each record has an image in the member `jpg`, and the number of its class in `cls`.
"""

import argparse
import io
import tarfile
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from PIL import Image, ImageDraw

import jaxstream as js

Batch = dict[str, jax.Array]
Row = dict[str, Any]

SIZE = 24
MARGIN = 4


# The data


def draw_shard(path: Path, count: int, seed: int) -> str:
    """Writes a shard of rings, frames and triangles, of any size and colour."""
    rng = np.random.default_rng(seed)
    with tarfile.open(path, "w") as shard:
        for number in range(count):
            label = number % 3
            sides = (32, 4, 3)[label]
            image = Image.fromarray(rng.integers(0, 80, (48, 48, 3), np.uint8))
            radius = int(rng.integers(9, 15))
            x, y = rng.integers(20, 28, 2).tolist()
            colour = tuple(rng.integers(140, 256, 3).tolist())
            ImageDraw.Draw(image).regular_polygon((x, y, radius), sides, outline=colour, width=3)
            jpeg = io.BytesIO()
            image.save(jpeg, "JPEG")
            for field, data in {"jpg": jpeg.getvalue(), "cls": b"%d" % label}.items():
                member = tarfile.TarInfo(f"{number:06}.{field}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    return str(path)


def decode(record: Row) -> Row:
    image = Image.open(io.BytesIO(record["jpg"])).convert("RGB").resize((SIZE + MARGIN, SIZE + MARGIN))
    return {"image": np.asarray(image), "label": np.int32(int(record["cls"]))}


def cropped(row: Row, top: int = MARGIN // 2, left: int = MARGIN // 2) -> Row:
    return {**row, "image": row["image"][top : top + SIZE, left : left + SIZE]}


def augmented(row: Row, rng: np.random.Generator) -> Row:
    row = cropped(row, *rng.integers(0, MARGIN + 1, 2))
    return {**row, "image": row["image"][:, :: rng.choice([1, -1])]}


# The model


class Classifier(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(3, 16, (5, 5), strides=2, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.out = nnx.Linear(32, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.first(images / 128 - 0.5))
        return self.out(nnx.relu(self.second(x)).max(axis=(1, 2)))


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    def loss_of(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["image"]), batch["label"]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def tally(model: Classifier, batch: Batch) -> jax.Array:
    """Counts the rows that are right, and all the rows. The filler rows of the last batch count in neither."""
    right = model(batch["image"]).argmax(axis=-1) == batch["label"]
    return jnp.stack([(right & batch["mask"]).sum(), batch["mask"].sum()])


# The program


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", help="a folder, glob or URL of tar shards")
    parser.add_argument("--test", help="the same, held out")
    parser.add_argument("--classes", type=int, default=3)
    parser.add_argument("--workdir", type=Path, default=Path("runs/train_classifier"), help="for the drawn shards")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if (args.train is None) != (args.test is None):
        parser.error("give both --train and --test, or neither")
    if args.train is None:
        args.workdir.mkdir(parents=True, exist_ok=True)
        args.train = [draw_shard(args.workdir / f"train-{shard}.tar", 300, shard) for shard in range(3)]
        args.test = draw_shard(args.workdir / "test.tar", 250, 3)

    train, test = (js.records(paths, format="tar", columns=["jpg", "cls"]) for paths in (args.train, args.test))
    batches = train.shuffle(args.seed).map(decode).random_map(augmented, args.seed).repeat().batch(args.batch_size)
    held_out = test.map(decode).map(cropped).batch(args.batch_size)

    model = Classifier(args.classes, nnx.Rngs(args.seed))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
    with js.Loader(batches, sharding, threads=args.threads) as loader:
        for batch in islice(loader, args.steps):
            loss = float(train_step(model, optimizer, batch))
            if loader.step in (1, args.steps) or loader.step % 100 == 0:
                print(f"step {loader.step:4d}  loss {loss:.4f}", flush=True)
    with js.Loader(held_out, sharding, threads=args.threads) as loader:
        right, count = sum(np.asarray(tally(model, batch)) for batch in loader)
    print(f"held-out accuracy: {right / count:.1%} ({right} of {count})")


if __name__ == "__main__":
    main()
