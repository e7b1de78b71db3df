"""The processor time of a batch, beside that of the last release. Each runs in a process of its own, in turn."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import jaxstream as js
from benchmarks import data
from benchmarks.data import BATCH, LENGTH
from benchmarks.harness import Result, compare, take_turns

_ROOT = Path(__file__).parent.parent
_RELEASE = "f2520c0"
_STEPS = 256  # A whole number of the reader's plans, so that each round does as much planning.
_KINDS = ("windows", "packed", "packed in blocks", "mixture of 32", "array records", "small array records")


def release(folder: Path, rounds: int) -> Iterator[Result]:
    package = folder / _RELEASE
    package.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", _RELEASE, "jaxstream"], cwd=_ROOT)
    subprocess.run(["tar", "x"], cwd=package, input=archive, check=True)
    corpus = data.web(folder).name
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, tree in (("ours", _ROOT), ("the release", package)):
            servers[name] = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, corpus],
                    env={**os.environ, "PYTHONPATH": f"{tree}{os.pathsep}{_ROOT}"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
        for kind in _KINDS:
            contenders = {name: partial(_ask, server, kind) for name, server in servers.items()}
            take_turns(contenders, 2)  # The kernel is loaded, and the pages are mapped.
            samples = take_turns(contenders, 3 * rounds)
            yield compare(f"processor time a batch, {kind}", samples, *servers, "us", 1e6, "<= 1.05")


def _ask(server: subprocess.Popen, kind: str) -> float:
    assert server.stdin and server.stdout
    print(kind, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main() -> None:
    """Reads the name of a kind from each line, and answers with the seconds that a batch of it takes."""
    corpus = js.open_tokens(sys.argv[1])
    sources = {f"s{seed}": js.windows(corpus, LENGTH).shuffle(seed).repeat() for seed in range(32)}
    labels = np.arange(50_000)
    kinds = (
        sources["s0"].batch(BATCH),
        js.packed(corpus, LENGTH).repeat().batch(BATCH),
        js.packed(corpus, LENGTH, block=256).shuffle_blocks(0, streams=BATCH).repeat().batch(BATCH),
        js.mix(sources, {name: 1 / rank for rank, name in enumerate(sources, 1)}).batch(BATCH),
        js.records({"x": np.ones((50_000, 32, 32, 3), np.uint8), "y": labels}).shuffle(0).repeat().batch(256),
        js.records({"x": np.ones((50_000, 64), np.float32), "y": labels}).shuffle(0).repeat().batch(32),
    )
    iterators = dict(zip(_KINDS, map(iter, kinds), strict=True))
    for line in sys.stdin:
        began = time.process_time()
        for _ in itertools.islice(iterators[line.strip()], _STEPS):
            pass
        print((time.process_time() - began) / _STEPS, flush=True)


if __name__ == "__main__":
    main()
