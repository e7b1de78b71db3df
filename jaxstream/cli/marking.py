"""Shows which tokens are trained on: in colour on a terminal, and between brackets elsewhere."""

import itertools
import json
import os
import sys
from typing import Any

import click
import numpy as np

from jaxstream.checks import Array
from jaxstream.cli.terminal import printable
from jaxstream.tokenizing.encoding import Tokenizer, common_prefix

OPEN = "\u27e6"
CLOSE = "\u27e7"

Run = tuple[str, bool]
"""A run is some text, and whether it is trained on."""


def runs_of(tokens: Array, trained: Array, decoder: Tokenizer | None) -> list[Run]:
    """Returns the tokens' text, or with no decoder their ids, cut wherever `trained` changes."""
    if not len(tokens):
        return []
    edges = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(tokens)]
    text = None if decoder is None else decoder.decode(tokens)
    if decoder is None or text is None:
        words = [f"{' ' * bool(number)}{id}" for number, id in enumerate(tokens.tolist())]
        return [("".join(words[a:b]), bool(trained[a])) for a, b in itertools.pairwise(edges)]
    cuts = [0]
    for edge in edges[1:-1]:  # A run that is decoded alone can lose its first space, or half a character.
        head = decoder.decode(tokens[:edge]) or ""
        cuts.append(max(cuts[-1], len(head) if text.startswith(head) else common_prefix(head, text)))
    pieces = itertools.pairwise([*cuts, len(text)])
    return [(text[a:b], bool(trained[edge])) for (a, b), edge in zip(pieces, edges, strict=False)]


def kept_line(values: dict[str, Any]) -> str:
    return "  ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def in_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def marked(runs: list[Run], *, chars: int = 0, keep_lines: bool = False) -> str:
    """Returns the runs ready to print, with users' text escaped, and cut to `chars` characters unless that is 0."""
    total = sum(len(text) for text, _ in runs)
    colour = in_colour()
    shown = []
    left = chars or total
    for whole, trained in runs:
        text = whole[: max(left, 0)]
        left -= len(whole)
        text = ("\\n\n" if keep_lines else "\\n").join(map(printable, text.split("\n")))
        text = text.replace(OPEN, "\\u27e6").replace(CLOSE, "\\u27e7")
        if trained and text:
            text = click.style(text, fg="green", underline=True) if colour else f"{OPEN}{text}{CLOSE}"
        shown.append(text)
    return "".join(shown) + (f"... ({total - chars} more characters)" if 0 < chars < total else "")
