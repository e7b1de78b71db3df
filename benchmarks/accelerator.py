"""Whether the loader keeps a GPU or a TPU busy. On a CPU, the same code runs at a tiny size."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxstream as js
from benchmarks import data
from benchmarks.harness import Result, compare, take_turns
from examples import attention

Batch = dict[str, Any]
Step = Callable[[Any, Any], Any]
Feed = Callable[[], Iterator[Any]]

HEAD_SIZE = 64


class Sizes(NamedTuple):
    seconds: float  # Of each measurement.
    tokens: int
    image_bytes: int  # Of a batch.
    rows: int  # On each device.
    seq_len: int
    width: int
    layers: int
    vocab_size: int
    attention_lengths: tuple[int, ...]


# The model has the shape of GPT-2 small, and needs less than 16 GB on each device.
FULL = Sizes(0.75, 20_000_000, 64 << 20, 4, 1024, 768, 12, 50_304, (2048, 8192))
TINY = Sizes(0.02, 100_000, 1 << 20, 1, 128, 64, 1, 256, (128,))


def measure(folder: Path, rounds: int) -> Iterator[Result]:
    sizes = TINY if jax.default_backend() == "cpu" else FULL
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
    corpus = data.web(folder, sizes.tokens)
    hardware = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    yield Result("accelerator", hardware, "a tiny size, as there is no accelerator" if sizes is TINY else "")
    yield _transfers(sizes, sharding, rounds)
    yield _small_step(sizes, rounds)
    yield _model_step(corpus, sizes, sharding, rounds)
    for length in sizes.attention_lengths:
        yield _attention(corpus, length, sizes, sharding, rounds)


def _seconds_a_step(step: Step, state: Any, feed: Feed, seconds: float, warm_up: int = 4) -> float:
    """Runs `state = step(state, batch)` for about so long after a warm-up, and waits for the devices only at times."""
    batches = feed()

    def run(steps: int) -> None:
        nonlocal state
        for batch in itertools.islice(batches, steps):
            state = step(state, batch)
        jax.block_until_ready(state)

    for _ in range(warm_up // 4):
        run(4)
    steps = 0
    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        more = max(steps // 2, 4)
        if jax.default_backend() == "cpu":
            more = min(more, 16)  # Many queued steps can deadlock JAX's CPU devices.
        run(more)
        steps += more
    elapsed = time.perf_counter() - began
    getattr(batches, "close", lambda: None)()
    return elapsed / steps


def _race(step: Step, state: Any, feeds: dict[str, Feed], sizes: Sizes, rounds: int) -> dict[str, list[float]]:
    timers = {name: partial(_seconds_a_step, step, state, feed, sizes.seconds) for name, feed in feeds.items()}
    return take_turns(timers, rounds)


def _transfers(sizes: Sizes, sharding: jax.NamedSharding, rounds: int) -> Result:
    rows = 8 * jax.device_count()
    images = np.random.default_rng(0).integers(0, 256, (4 * rows, sizes.image_bytes // rows), np.uint8)
    batches = js.records({"image": images}).shuffle(0).repeat().batch(rows).select("image")
    ready = [batches[step] for step in range(4)]
    other = "device_put of batches that are ready"
    feeds: dict[str, Feed] = {
        "ours": lambda: js.Loader(batches, sharding),
        other: lambda: (jax.device_put(batch, sharding) for batch in itertools.cycle(ready)),
    }
    times = _race(lambda _, batch: jax.block_until_ready(batch), None, feeds, sizes, rounds)
    rates = {name: [ready[0]["image"].nbytes / each for each in samples] for name, samples in times.items()}
    return compare(f"transfers, {sizes.image_bytes >> 20} MiB a batch", rates, "ours", other, "GB/s", 1e-9)


def _small_step(sizes: Sizes, rounds: int) -> Result:
    rng = np.random.default_rng(0)
    table = {"x": rng.standard_normal((4096, 64), np.float32), "y": rng.standard_normal(4096, np.float32)}
    batches = js.records(table).shuffle(0).repeat().batch(32)
    device = jax.sharding.make_single_device_sharding(jax.devices()[0])

    @jax.jit
    def step(weights: jax.Array, batch: Batch) -> jax.Array:
        return weights - 1e-3 * (batch["x"] @ weights - batch["y"]) @ batch["x"]

    def by_hand() -> Iterator[Batch]:
        while True:
            for rows in rng.permutation(4096).reshape(-1, 32):
                yield {name: column[rows] for name, column in table.items()}

    other = "NumPy straight into jit"
    feeds: dict[str, Feed] = {"ours": lambda: js.Loader(batches, device), other: by_hand}
    weights = jax.device_put(np.zeros(64, np.float32), device)
    # The loader starts to place small batches together only after some hundreds of steps.
    timers = {name: partial(_seconds_a_step, step, weights, feed, sizes.seconds, 1000) for name, feed in feeds.items()}
    times = take_turns(timers, rounds)
    return compare("a step on 32 x 64 floats, one device", times, "ours", other, "us", 1e6, "<= 2")


def _parameters(sizes: Sizes) -> dict[str, jax.Array]:
    width = sizes.width
    shapes = {
        "embed": (sizes.vocab_size, width),
        "position": (sizes.seq_len, width),
        "qkv": (sizes.layers, width, 3 * width),
        "out": (sizes.layers, width, width),
        "up": (sizes.layers, width, 4 * width),
        "down": (sizes.layers, 4 * width, width),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return {name: 0.02 * jax.random.normal(key, shapes[name]) for name, key in zip(shapes, keys, strict=True)}


def _loss(parameters: dict[str, jax.Array], batch: Batch) -> jax.Array:
    weights = {name: array.astype(jnp.bfloat16) for name, array in parameters.items()}
    ids = batch["segment_ids"]
    inputs, targets = (batch[name] % len(weights["embed"]) for name in ("inputs", "targets"))  # For a tiny vocabulary.

    def block(x: jax.Array, own: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        heads = (jax.nn.standardize(x) @ own["qkv"]).reshape(*ids.shape, -1, HEAD_SIZE)
        x += attention.attention(*jnp.split(heads, 3, axis=2), ids, ids, causal=True).reshape(x.shape) @ own["out"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ own["up"]) @ own["down"], None

    x = weights["embed"][inputs] + weights["position"][batch["positions"]]
    x, _ = jax.lax.scan(block, x, {name: weights[name] for name in ("qkv", "out", "up", "down")})
    scores = jax.nn.log_softmax((jax.nn.standardize(x) @ weights["embed"].T).astype(jnp.float32))
    losses = -jnp.take_along_axis(scores, targets[..., None], axis=-1)[..., 0]
    return (losses * batch["weights"]).sum() / batch["weights"].sum()


def _model_step(corpus: js.Corpus, sizes: Sizes, sharding: jax.NamedSharding, rounds: int) -> Result:
    batches = js.packed(corpus, sizes.seq_len).repeat().batch(sizes.rows * jax.device_count())
    replicated = jax.NamedSharding(sharding.mesh, jax.P())

    @partial(jax.jit, out_shardings=replicated)
    def step(parameters: dict[str, jax.Array], batch: Batch) -> dict[str, jax.Array]:
        return jax.tree.map(lambda value, slope: value - 1e-3 * slope, parameters, jax.grad(_loss)(parameters, batch))

    with js.Loader(batches, sharding) as loader:
        resident = list(itertools.islice(loader, 8))
    other = "batches that are on the devices already"
    feeds: dict[str, Feed] = {"ours": lambda: js.Loader(batches, sharding), other: lambda: itertools.cycle(resident)}
    times = _race(step, jax.device_put(_parameters(sizes), replicated), feeds, sizes, rounds)
    label = f"a transformer's step, {sizes.layers} x {sizes.width}, on packed rows of {sizes.seq_len}"
    return compare(label, times, "ours", other, "ms", 1e3)


def _attention(corpus: js.Corpus, length: int, sizes: Sizes, sharding: jax.NamedSharding, rounds: int) -> Result:
    ids = jax.device_put(js.packed(corpus, length).batch(jax.device_count())[0]["segment_ids"], sharding)
    heads = jax.random.normal(jax.random.key(0), (*ids.shape, 8, HEAD_SIZE), jnp.bfloat16)
    arrays = jax.device_put((heads, heads, heads), sharding)

    def timer(attend: Callable[..., jax.Array]) -> Callable[[], float]:
        def total(qkv: tuple[jax.Array, ...], ids: jax.Array) -> jax.Array:
            return attend(*qkv, ids, ids, causal=True).astype(jnp.float32).sum()

        gradient = jax.jit(jax.grad(total))
        feed = partial(itertools.repeat, ids)
        return partial(_seconds_a_step, lambda _, ids: gradient(arrays, ids), None, feed, sizes.seconds)

    other = "dense attention"
    times = take_turns({"ours": timer(attention.attention), other: timer(attention.dense)}, rounds)
    return compare(
        f"the examples' attention and its gradient, packed rows of {length}", times, "ours", other, "ms", 1e3
    )
