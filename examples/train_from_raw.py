"""Trains a tiny language model straight from raw Parquet files, with no preparation. Run it again, and it resumes."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
from flax import nnx
from orbax.checkpoint import v1 as ocp

import jaxstream as js


def write_sample(folder: Path) -> Path:
    """Saves the paragraphs of Python's built-in help in eight Parquet files."""
    paragraphs = [paragraph for text in topics.values() for paragraph in text.split("\n\n")]
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(8):
        pq.write_table(pa.table({"text": paragraphs[number::8]}), folder / f"{number}.parquet", row_group_size=32)
    return folder


def is_long_enough(record: dict[str, Any]) -> bool:
    return len(record["text"]) >= 40


def sometimes_in_capitals(record: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """The draw goes by the record and the epoch, so it is the same after a restart."""
    return {"text": record["text"].upper()} if rng.random() < 0.05 else record


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: dict[str, jax.Array]) -> jax.Array:
    def mean_loss(model: Any) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["inputs"]), batch["targets"])
        return (losses * batch["weights"]).sum() / batch["weights"].sum()

    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder, glob or URL of files with a field `text` (default: a small sample)")
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--workdir", type=Path, default=Path("runs/raw"))
    flags = parser.parse_args()

    text = js.stream(
        flags.data or write_sample(flags.workdir / "sample"),
        tokenizer=flags.tokenizer,
        seed=0,
        streams=8,
        where=is_long_enough,
        random_map=sometimes_in_capitals,
    )
    batches = js.packed(text, 128).batch(16)

    # This model sees one token at a time. examples/train_lm.py has a transformer that keeps to `segment_ids`.
    jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("data",)))
    assert text.vocab_size is not None
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Embed(text.vocab_size, 32, rngs=rngs), nnx.Linear(32, text.vocab_size, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(3e-2), wrt=nnx.Param)

    # Orbax saves the loader itself, so each host's bookmarks are in the checkpoint.
    checkpoints = (flags.workdir / "checkpoints").absolute()
    with js.Loader(batches) as loader, ocp.training.Checkpointer(checkpoints) as checkpointer:
        if checkpointer.latest is not None:
            wanted = {"state": nnx.state((model, optimizer)), "data": loader}
            nnx.update((model, optimizer), checkpointer.load_checkpointables(None, wanted)["state"])
            print(f"resuming from step {loader.step}")
        while loader.step < flags.steps:
            loss = float(train_step(model, optimizer, next(loader)))
            if loader.step % 20 == 0:
                print(f"step {loader.step}  loss {loss:.7f}")
                checkpointer.save_checkpointables(loader.step, {"state": nnx.state((model, optimizer)), "data": loader})
    print("the last step began with", batches.explain(flags.steps - 1)[0].spans[0].where())


if __name__ == "__main__":
    main()
