"""A loop with a tiny step, fed by the loader or by hand. It runs in a process of its own, on one device."""

import itertools
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxstream as js
from benchmarks.devices import python
from benchmarks.harness import Result, compare, seconds, take_turns

_STEPS = 8192
_ROWS = 1 << 16
_BATCH = 32
_BY_HAND = "NumPy passed straight to jit"


def small_step(folder: Path, rounds: int) -> Iterator[Result]:
    samples = json.loads(python("-m", __name__, rounds, JAX_NUM_CPU_DEVICES="1"))
    for name, target in (("default options", "<= 2"), ("steps=64 under lax.scan", ""), ("prefetch=0", "")):
        yield compare(f"a step on 32 x 64 floats, {name}", samples, name, _BY_HAND, "us", 1e6, target)


def main() -> None:
    import jax

    rng = np.random.default_rng(0)
    arrays = {"x": rng.random((_ROWS, 64), np.float32), "y": rng.random(_ROWS, np.float32)}
    batches = js.records(arrays).shuffle(0).repeat().batch(_BATCH)

    @jax.jit
    def step(weights: Any, batch: Any) -> Any:
        error = (batch["x"] @ weights - batch["y"]) * batch["mask"]
        return weights - 1e-3 * error @ batch["x"] / _BATCH

    @jax.jit
    def scan(weights: Any, stack: Any) -> Any:
        return jax.lax.scan(lambda weights, batch: (step(weights, batch), None), weights, stack)[0]

    def by_hand() -> Iterator[dict[str, np.ndarray]]:
        mask = np.ones(_BATCH, bool)
        while True:
            for rows in rng.permutation(_ROWS).reshape(-1, _BATCH):
                yield {"x": arrays["x"].take(rows, 0), "y": arrays["y"][rows], "mask": mask}

    def loop(train: Any, feed: Iterator[Any], count: int) -> None:
        weights = np.zeros(64, np.float32)
        for batch in itertools.islice(feed, count):
            weights = train(weights, batch)
        jax.block_until_ready(weights)

    def seconds_a_step(train: Any, feed: Iterator[Any], steps: int, at_once: int = 1) -> float:
        return seconds(partial(loop, train, feed, steps // at_once)) / steps

    contenders = {
        _BY_HAND: partial(seconds_a_step, step, by_hand(), _STEPS),
        "default options": partial(seconds_a_step, step, js.Loader(batches), _STEPS),
        "steps=64 under lax.scan": partial(seconds_a_step, scan, js.Loader(batches, steps=64), _STEPS, 64),
        "prefetch=0": partial(seconds_a_step, step, js.Loader(batches, prefetch=0), _STEPS // 8),
    }
    take_turns(contenders, 1)  # Everything is compiled here.
    print(json.dumps(take_turns(contenders, int(sys.argv[1]))))


if __name__ == "__main__":
    main()
