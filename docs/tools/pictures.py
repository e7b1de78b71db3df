"""Draws the tutorial's pictures from what the tutorial's own code gives: python -m docs.tools.pictures

Cells bring their own light background, and labels are a middle grey, so one picture serves light and dark pages.
"""

import contextlib
import doctest
import re
import tempfile
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import jaxstream as js

DOCS = Path(__file__).parent.parent
COLOURS = ["#a8d1f5", "#ffd08a", "#aee3b8", "#f7b6c8", "#d3c4f7", "#f1ea9a"]
INK, GREY = "#1b1f24", "#7a828c"
LEFT, WIDTH, GAP = 150, 62, 4


class Cell(NamedTuple):
    document: int
    token: str
    target: str = ""


class Line(NamedTuple):
    """A row, in which None is padding. A `group` starts a new set of rows, such as a batch."""

    group: str
    label: str
    cells: list[Cell | None]


def tutorial_names() -> dict[str, Any]:
    """Runs the tutorial in the current folder, as far as its last picture."""
    names: dict[str, Any] = {}
    text = (DOCS / "tutorial.md").read_text().rpartition("](pictures/")[0]
    for block in re.findall(r"```pycon\n(.*?)```", text, re.DOTALL):
        for example in doctest.DocTestParser().get_examples(block):
            exec(example.source, names)
    return names


def slots(batches: js.Batches, step: int, words: js.Vocabulary) -> list[list[Cell | None]]:
    """The rows of a batch of windows or packed documents."""
    batch, rows = batches[step], []
    for origin in batches.explain(step):
        fields = (batch[name][origin.row].tolist() for name in ("inputs", "targets", "weights", "segment_ids"))
        rows.append(
            [
                Cell(origin.spans[segment - 1].document, words.token_of(token), words.token_of(target) * int(weight))
                if segment
                else None
                for token, target, weight, segment in zip(*fields, strict=True)
            ]
        )
    return rows


def lines_of(names: dict[str, Any]) -> dict[str, list[Line]]:
    corpus, words, batches = names["corpus"], names["vocabulary"], names["batches"]

    def whole(document: int, tokens: Any, width: int) -> list[Cell | None]:
        return [Cell(document, words.token_of(token)) for token in tokens.tolist()] + [None] * (width - len(tokens))

    windows, packed = (slots(names[name].batch(len(names[name])), 0, words) for name in ("windows", "packed"))
    buckets, steps = [], []
    for step, batch in enumerate(names["buckets"]):
        for row, tokens in enumerate(batch["encoder_inputs"]):
            cells = whole(batch["index"][row], tokens[: batch["encoder_lengths"][row]], len(tokens))
            buckets.append(Line("" if row else f"step {step}", f"row {row}", cells))
    for step in range(4):
        for row, cells in enumerate(slots(batches, step, words)):
            inputs = [cell and cell._replace(target="") for cell in cells]
            steps.append(Line("" if row else f"step {step}", f"window {windows.index(cells)}", inputs))
    return {
        "documents": [Line("", f"document {i}", whole(i, corpus[i], 0)) for i in range(len(corpus))],
        "windows": [Line("", f"row {i}", cells) for i, cells in enumerate(windows)],
        "packing": [Line("", f"row {i}", cells) for i, cells in enumerate(packed)],
        "buckets": buckets,
        "steps": steps,
    }


def text(x: int, y: int, content: str, colour: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="{colour}"{style}>{escape(content)}</text>'


def cell_shapes(cell: Cell | None, x: int, y: int, height: int) -> list[str]:
    box, middle = f'<rect x="{x}" y="{y}" width="{WIDTH - GAP}" height="{height}" rx="4"', x + (WIDTH - GAP) // 2
    if cell is None:
        return [
            f'{box} fill="none" stroke="{GREY}" stroke-dasharray="3"/>',
            text(middle, y + height // 2 + 5, "pad", GREY),
        ]
    target = [text(middle, y + 36, f"\N{RIGHTWARDS ARROW}{cell.target}", INK, ' font-size="12"')] if cell.target else []
    return [f'{box} fill="{COLOURS[cell.document]}"/>', text(middle, y + 19, cell.token, INK), *target]


def svg(lines: list[Line]) -> str:
    height = 44 if any(cell and cell.target for line in lines for cell in line.cells) else 28
    shapes, y = [], GAP
    for line in lines:
        if line.group:
            y += 12 * bool(shapes)
            shapes.append(text(2, y + 19, line.group, GREY, ' text-anchor="start" font-weight="bold"'))
        shapes.append(text(LEFT - 10, y + height // 2 + 5, line.label, GREY, ' text-anchor="end"'))
        for column, cell in enumerate(line.cells):
            shapes += cell_shapes(cell, LEFT + column * WIDTH, y, height)
        y += height + GAP
    width = LEFT + WIDTH * max(len(line.cells) for line in lines)
    size = f'width="{width}" height="{y}" viewBox="0 0 {width} {y}"'
    font = 'font-family="Helvetica, Arial, sans-serif" font-size="14" text-anchor="middle"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *shapes, "</svg>\n"])


def pictures() -> dict[str, str]:
    """Each picture's text, by its file's name."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return {f"{name}.svg": svg(lines) for name, lines in lines_of(tutorial_names()).items()}


if __name__ == "__main__":
    for name, picture in pictures().items():
        (DOCS / "pictures" / name).write_text(picture)
