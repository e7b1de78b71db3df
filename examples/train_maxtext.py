"""Feeds MaxText's own trainer a packed mixture. Kill it, and run it again on other devices: the batches are the same.

    python examples/train_maxtext.py --cpu-devices 4
    python examples/train_maxtext.py --cpu-devices 2    # goes on from the last checkpoint

It is written for MaxText 0.2.7, which `make maxtext` installs. Arguments such as `learning_rate=1e-3` go to MaxText.
"""

import argparse
import os
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

os.environ.setdefault("DECOUPLE_GCLOUD", "TRUE")  # MaxText then needs nothing of Google Cloud. It reads this at import.

import jax
from absl import logging
from jax.sharding import Mesh
from maxtext.input_pipeline import input_pipeline_interface
from maxtext.trainers.pre_train import train
from maxtext.utils.globals import MAXTEXT_CONFIGS_DIR
from maxtext.utils.sharding import get_input_data_sharding

import jaxstream as js

BATCH_SIZE = 8
SEQ_LEN = 128
TINY_MODEL = {
    "base_emb_dim": 32,
    "base_mlp_dim": 64,
    "base_num_decoder_layers": 1,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 16,
    "vocab_size": 264,
    "dtype": "float32",
    "learning_rate": 1e-2,
}
ON_THIS_MACHINE = {
    "hardware": "cpu",
    "attention": "dot_product",
    "skip_jax_distributed_system": True,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "enable_tensorboard": False,
    "async_checkpointing": False,
    "sharding_tolerance": 1.0,
    "log_config": False,
    "jax_cache_dir": "",
}


def mixture(folder: Path) -> tuple[js.Batches, js.Batches]:
    """Returns training batches of Python's help and of some of its source, by paragraph, and held-out batches."""
    code = sorted(Path(sysconfig.get_path("stdlib"), "asyncio").glob("*.py"))
    texts = {"prose": topics.values(), "code": [path.read_text(encoding="utf-8") for path in code]}
    training = {}
    held_out = []
    for name, pages in texts.items():
        paragraphs = [paragraph for page in pages for paragraph in page.split("\n\n") if paragraph]
        records = [{"text": paragraph} for paragraph in paragraphs]
        corpus = js.prepare(records, folder / name, tokenizer="bytes", overwrite=True, progress=False)
        most, rest = corpus.split([99, 1], seed=0)
        training[name] = js.packed(most, SEQ_LEN, max_segments=8).repeat()
        held_out.append(js.packed(rest, SEQ_LEN, max_segments=8))
    return js.mix(training, {"prose": 0.7, "code": 0.3}).batch(BATCH_SIZE), js.concat(held_out).batch(BATCH_SIZE)


def maxtext_fields(batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Returns the six fields that MaxText's step takes. It has a loss where `targets_segmentation` is not 0."""
    return {
        "inputs": batch["inputs"],
        "inputs_position": batch["positions"],
        "inputs_segmentation": batch["segment_ids"],
        "targets": batch["targets"],
        "targets_position": batch["positions"],
        "targets_segmentation": batch["segment_ids"] * (batch["weights"] > 0),
    }


def run_maxtext(settings: list[str], batches: js.Batches, held_out: js.Batches) -> None:
    """Runs MaxText's trainer on these batches. Data has no place to plug in, so two functions are replaced."""
    get_first_step = train.get_first_step
    first_step = 0

    def note_first_step(*arguments: Any) -> int:
        nonlocal first_step
        first_step = get_first_step(*arguments)
        return first_step

    def training(sharding: jax.NamedSharding) -> Iterator[dict[str, jax.Array]]:
        # MaxText makes the iterator before it restores its step, but a generator starts only at the first batch.
        with js.Loader(batches, sharding, start_step=first_step, into=maxtext_fields) as loader:
            for batch in loader:
                digest = zlib.crc32(jax.device_get(batch["inputs"]))  # Only to show that the batches are the same.
                print(f"step {loader.step - 1} has batch {digest:08x} on {sharding.mesh.size} devices", flush=True)
                yield batch

    def create_data_iterator(config: Any, mesh: Mesh) -> tuple[Iterator[dict[str, jax.Array]], js.Loader]:
        sharding = get_input_data_sharding(config, mesh)
        return training(sharding), js.Loader(held_out, sharding, rewind=True, into=maxtext_fields)

    with (
        mock.patch.object(input_pipeline_interface, "create_data_iterator", create_data_iterator),
        mock.patch.object(train, "get_first_step", note_first_step),
    ):
        train.main(["train", os.path.join(MAXTEXT_CONFIGS_DIR, "base.yml"), *settings])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workdir", type=Path, default=Path("runs/maxtext"), help="for the corpora and checkpoints")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--cpu-devices", type=int, default=4, choices=[1, 2, 4, 8])
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="more of MaxText's settings")
    args = parser.parse_args()
    logging.set_verbosity(logging.INFO)  # MaxText logs its losses at this level.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    workdir = args.workdir.expanduser().resolve()
    run = {
        "run_name": "run",
        "base_output_directory": workdir,
        "steps": args.steps,
        "checkpoint_period": 10,
        "eval_interval": 20,
        "max_target_length": SEQ_LEN,
        "per_device_batch_size": BATCH_SIZE // args.cpu_devices,  # The whole batch is the same on any devices.
    }
    settings = [f"{key}={value}" for key, value in (TINY_MODEL | ON_THIS_MACHINE | run).items()]
    run_maxtext([*settings, *args.settings], *mixture(workdir / "data"))


if __name__ == "__main__":
    main()
