"""Runs the workloads and prints a Markdown table."""

import argparse
import os
import platform
import tempfile
import warnings
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    arrays,
    devices,
    images,
    latency,
    mixtures,
    prepare,
    ragged,
    raw,
    release,
    remote,
    scale,
    smallsteps,
    streaming,
    tables,
    throughput,
    views,
)
from benchmarks.harness import Result


def accelerator(folder: Path, rounds: int) -> Iterator[Result]:
    from benchmarks.accelerator import measure  # It imports JAX, which the other workloads' workers can do without.

    return measure(folder, rounds)


# PyTorch forks its workers, so the workloads that start JAX's threads come after those that use it.
WORKLOADS = {
    run.__name__: run
    for run in (
        *(throughput.headline, throughput.local_shards, devices.devices),
        *(smallsteps.small_step, devices.first_batch, release.release),
        *(throughput.buckets, throughput.mixture, throughput.records, throughput.sampler, images.images),
        *(views.selection, views.views, ragged.pairs, ragged.widths, ragged.sequences),
        *(tables.tables, tables.filters, arrays.chunked, arrays.offsets, arrays.graphs),
        *(latency.share, latency.stall, latency.restart, latency.cold, latency.edits),
        *(remote.remote, remote.quality, streaming.shards, streaming.shared, images.remote_images),
        *(mixtures.mixture_30, mixtures.mixture_300),
        *(prepare.prepare, prepare.conversations, raw.raw, raw.raw_starts, scale.scale, accelerator),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--data", type=Path, help="keep the 20 GB of generated data in this folder, to use again")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "jax", "grain"))
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {libraries}\n")
    print("| workload | jaxstream | beside | ratio (spread) | target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.data or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        os.environ.update(JAXSTREAM_CACHE=str(folder / "cache"), AWS_EC2_METADATA_DISABLED="true")
        os.environ["JAXSTREAM_KERNEL"] = "1"  # Or the first rounds would time NumPy, while the kernel gets ready.
        os.environ.update(GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true", HF_HUB_DISABLE_TELEMETRY="1")
        for name, run in WORKLOADS.items():
            for result in run(folder, arguments.rounds) if name in (arguments.workloads or WORKLOADS) else ():
                print(result.line(), flush=True)


if __name__ == "__main__":
    main()
