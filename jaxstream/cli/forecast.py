"""What a run will see, from the counts alone."""

from collections import Counter
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.cli.terminal import printable
from jaxstream.pipeline.batch import REMAINDER
from jaxstream.pipeline.layout import Census
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.visits import usage

_SHOWN = 8


def forecast(batches: Node, steps: int, max_epochs: float) -> dict[str, Any]:
    """Returns what the first `steps` hold. Tokens are exact over whole epochs, and within one assume the mean fill."""
    warnings = []
    if batches.size is not None and batches.size < steps:
        warnings.append(f"the data ends after {batches.size:,} steps, not {steps:,}")
        steps = batches.size
    if REMAINDER in batches.traits.lost:
        warnings.append(f"drop_remainder leaves out {batches.traits.lost[REMAINDER]:,} rows each epoch")
    drawn = usage(batches, steps)
    sources = []
    for name, leaves in batches.traits.layouts.items():
        for leaf in leaves:
            census = leaf.census()
            epochs = drawn[name, leaf] / max(census.size, 1)
            sources.append(
                {
                    "source": name or None,
                    "kind": census.kind,
                    "tokens": None if census.tokens is None else round(census.tokens * epochs),
                    "epochs": epochs,
                    "steps_per_epoch": steps / epochs if epochs else None,
                    "fill": (census.tokens or 0) / census.slots if census.slots else None,
                    "lost": dict(leaf.traits.lost),
                }
            )
            if epochs > max_epochs:
                warnings.append(f"{f'source {name}' if name else 'the data'} is seen {epochs:,.1f} times")
    shapes = [{name: list(spec.shape) for name, spec in listed.items()} for listed in batches.specs()]
    return {"steps": steps, "shapes": shapes, "sources": sources, "warnings": warnings}


def draw(batches: Node, steps: int, path: str) -> None:
    """Draws a length histogram for each packed or bucketed source (the first few), and each source's share by step."""
    censuses = [(name, leaf.census()) for name, leaves in batches.traits.layouts.items() for leaf in leaves]
    measured = [(name, census) for name, census in censuses if census.lengths is not None and census.size][:3]
    figure = checks.extra("matplotlib.figure", "plot").Figure((5 * (len(measured) + 1), 3.4), layout="constrained")
    *panels, last = figure.subplots(1, len(measured) + 1, squeeze=False)[0]
    for axes, (name, census) in zip(panels, measured, strict=True):
        _histogram(axes, name, census)
    _shares(last, batches, steps)
    figure.savefig(path, dpi=110)


def _label(name: str) -> str:
    return printable(name).replace("$", r"\$")  # Matplotlib would take what is between two for a formula.


def _histogram(axes: Any, name: str, census: Census) -> None:
    assert census.lengths is not None
    lengths, counts = census.lengths
    step = -(-int(lengths.max()) // 80)
    axes.hist(lengths, np.arange(0, lengths.max() + step + 1, step) + 0.5, weights=counts)
    for boundary in census.boundaries:
        axes.axvline(boundary + 0.5, color="black", linestyle=":", linewidth=1)
    axes.set(title=_label(f"{name or census.kind}: lengths and boundaries"), xlabel="tokens", ylabel=census.counted)


def _shares(axes: Any, batches: Node, steps: int) -> None:
    edges = sorted({steps * point // 100 for point in range(101)})
    totals: list[Any] = [Counter() for _ in edges]
    for total, edge in zip(totals, edges, strict=True):
        for (name, _), count in usage(batches, edge).items():
            total[name] += count
    names = sorted(totals[-1], key=totals[-1].get, reverse=True)
    drawn = np.diff(np.array([[total[name] for total in totals] for name in names]).reshape(-1, len(edges)))
    if len(names) > _SHOWN:
        drawn = np.vstack([drawn[: _SHOWN - 1], drawn[_SHOWN - 1 :].sum(axis=0)])
        names[_SHOWN - 1 :] = [f"{len(names) - _SHOWN + 1} others"]
    if names:
        shares = drawn / np.maximum(drawn.sum(axis=0), 1e-9)
        areas = axes.stackplot(edges, np.column_stack([shares, shares[:, -1]]), step="post")
        axes.legend(areas, [_label(name or "all") for name in names], loc="lower left")
    axes.set(title="share of each source", xlabel="step", xlim=(0, max(steps, 1)), ylim=(0, 1))
