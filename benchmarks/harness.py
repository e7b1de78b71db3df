"""Interleaved measurement. Every figure is a ratio of contenders that took turns in one run."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

Stream = Callable[[], Iterator[Any]]
Samples = dict[str, list[float]]


@dataclass(frozen=True)
class Result:
    workload: str
    ours: str
    beside: str
    ratio: float | None = None
    spread: tuple[float, float] | None = None
    target: str = ""

    def line(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:.3g}"
        ratio += "" if self.spread is None else f" ({self.spread[0]:.3g} to {self.spread[1]:.3g})"
        verdict = self.target
        if self.target and self.ratio is not None:
            sign, bound = self.target.split()
            met = self.ratio >= float(bound) if sign == ">=" else self.ratio <= float(bound)
            verdict += ": met" if met else ": **missed**"
        return f"| {self.workload} | {self.ours} | {self.beside} | {ratio} | {verdict} |"


def rate(stream: Stream, seconds: float = 1.0) -> float:
    """Elements a second, after a warm-up. Each call has its own iterator, so none prefetches on another's time."""
    iterator = stream()
    for _ in range(20):
        next(iterator)
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        next(iterator)
        count += 1
    getattr(iterator, "close", lambda: None)()
    del iterator
    gc.collect()
    return count / elapsed


def seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def take_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
    samples: Samples = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            samples[name].append(contenders[name]())
    return samples


def race(streams: Mapping[str, Stream], rounds: int) -> Samples:
    return take_turns({name: partial(rate, stream) for name, stream in streams.items()}, rounds)


def best(name: str, settings: Mapping[str, Stream]) -> dict[str, Stream]:
    """The peer at whichever of its settings is fastest in any of three trials."""
    trials = race(settings, 3)
    setting = max(trials, key=lambda setting: max(trials[setting]))
    return {f"{name} ({setting})": settings[setting]}


def compare(
    workload: str, samples: Samples, ours: str, other: str, unit: str, scale: float, target: str = ""
) -> Result:
    """The two medians as they are shown, their quotient, and the spread of the round-by-round ratios."""
    ratios = [a / b for a, b in zip(samples[ours], samples[other], strict=True)]
    if len(ratios) > 10:  # With many rounds, the quartiles say more than the extremes.
        low, _, high = statistics.quantiles(ratios)
    else:
        low, high = min(ratios), max(ratios)
    one, two = (float(f"{statistics.median(samples[name]) * scale:.3g}") for name in (ours, other))
    return Result(workload, f"{one:,g} {unit}", f"{other}: {two:,g} {unit}", one / two, (low, high), target)
