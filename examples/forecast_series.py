"""Forecasts sensors that go silent now and then. No row spans an outage, or two sensors.

    python examples/forecast_series.py

The readings are made up: hourly, with a daily cycle and some noise.
"""

import argparse
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxstream as js

PAST = 24
AHEAD = 6
HOUR = np.timedelta64(1, "h")


def readings(sensors: int, hours: int, seed: int) -> dict[str, np.ndarray]:
    """Returns a log sorted by sensor and then by time, which lacks the hours of each outage."""
    rng = np.random.default_rng(seed)
    sensor, hour = np.divmod(np.arange(sensors * hours), hours)
    level = rng.normal(size=sensors)[sensor]
    phase = rng.uniform(0, 24, sensors)[sensor]
    value = level + np.sin((hour + phase) * 2 * np.pi / 24) + rng.normal(0, 0.05, len(hour))
    silent_hours = rng.choice([0, 0, 0, 3, 9], (sensors, hours // 48 + 1))  # At the start of every second day.
    heard = hour % 48 >= silent_hours[sensor, hour // 48]
    log = {"sensor": sensor, "time": np.datetime64("2024-01-01") + hour * HOUR, "value": value.astype(np.float32)}
    return {name: column[heard] for name, column in log.items()}


def rows_of(log: dict[str, np.ndarray]) -> js.Rows:
    return js.sequences(log, PAST + AHEAD, time="time", max_gap=HOUR, group="sensor")


def errors(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Returns each row's mean error. The model is linear, and forecasts the change from the last value."""
    changes = values - values[:, PAST - 1, None]
    return jnp.abs(changes[:, :PAST] @ weights - changes[:, PAST:]).mean(axis=1)


def train(rows: js.Rows, steps: int, batch_size: int) -> jax.Array:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps))

    @jax.jit
    def step(weights: jax.Array, state: Any, values: jax.Array) -> tuple[jax.Array, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(lambda w: errors(w, values).mean())(weights)
        updates, state = optimizer.update(gradients, state)
        return weights + updates, state, loss

    weights = jnp.zeros((PAST, AHEAD))
    state = optimizer.init(weights)
    losses = []
    with js.Loader(rows.shuffle(0).repeat().batch(batch_size).select("value")) as loader:
        for batch in islice(loader, steps):
            weights, state, loss = step(weights, state, batch["value"])
            losses.append(float(loss))  # This waits for the step. Many queued steps can deadlock JAX's CPU devices.
    print(f"training loss {losses[0]:.3f} at the start and {losses[-1]:.3f} at the end")
    return weights


def evaluate(weights: jax.Array, rows: js.Rows, batch_size: int) -> float:
    total = jax.jit(lambda batch: (errors(weights, batch["value"]) * batch["mask"]).sum())
    with js.Loader(rows.batch(batch_size).select("value", "mask")) as loader:
        return sum(float(total(batch)) for batch in loader) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=64)
    args = parser.parse_args()

    # Rows overlap, so it is the log that is split, by time. A split of the rows would share hours between its parts.
    log = readings(sensors=8, hours=2016, seed=0)
    early = log["time"] < np.datetime64("2024-03-11")
    training, held_out = (rows_of({name: column[part] for name, column in log.items()}) for part in (early, ~early))
    print(f"{len(early):,} readings give {len(training):,} rows to train on and {len(held_out):,} to hold out")
    print(f"longest step inside a row: {max(np.diff(row['time']).max() for row in held_out)}")

    weights = train(training, args.steps, args.batch_size)
    for name, model in ("model", weights), ("last value", jnp.zeros_like(weights)):
        print(f"{name}: mean error {evaluate(model, held_out, args.batch_size):.3f} over the next {AHEAD} hours")


if __name__ == "__main__":
    main()
