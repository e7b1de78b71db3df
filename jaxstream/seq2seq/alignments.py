"""Word alignments: for each target word, the position of its source word."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.order.arrays import digest, offsets_of, spread
from jaxstream.sources.text.lines import numbered_lines
from jaxstream.storage.addresses import shown
from jaxstream.storage.files import DataError

_LINK = re.compile(r"([0-9]{1,9})[-?pP]([0-9]{1,9})")  # "?" and "p" mark links that are only possible.


class Alignments:
    """They come from a file of `source-target` links, a line a pair, or from a list of source positions for each.

    An unaligned target word gets -1. One with several links gets the first of its source words. Where the target
    `corpus` is a view, the lines are those of the whole corpus, or else its own.
    """

    def __init__(self, given: Any, source_lengths: Array, target_lengths: Array, corpus: Tokens) -> None:
        if isinstance(given, str | os.PathLike):
            lines = _lines_of_pairs(*_count_lines(given), corpus, shown(os.fspath(given)))
            entries = _parsed(given)
        else:
            listed = list(given)
            lines = _lines_of_pairs(len(listed), len(listed), corpus, "the list")
            entries = _listed(listed)
        self._starts = offsets_of(target_lengths)
        self._values = np.full(self._starts[-1], -1, np.int32)
        read = 0
        for pair in np.argsort(lines, kind="stable").tolist():
            while read <= lines[pair]:
                where, links = next(entries)
                read += 1
            sources = int(source_lengths[pair])
            targets = int(target_lengths[pair])
            aligned = [-1] * targets
            for source, target in sorted(links, reverse=True):
                if not (0 <= source < sources and target < targets):
                    raise DataError(
                        f"{where} has the link {source}-{target}, but the pair has {sources} source and {targets} "
                        "target words; links are source-target, counted from 0"
                    )
                aligned[target] = source
            self._values[self._starts[pair] : self._starts[pair + 1]] = aligned

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._values)

    def rows(self, index: Array, source_lengths: Array, target_lengths: Array, width: int) -> Array:
        """Returns an array [rows, width], for pairs that may have been cut to these lengths. EOS aligns with EOS."""
        out = np.full((len(index), width), -1, np.int32)
        row, places = spread(self._starts[index], target_lengths)
        values = self._values[places]
        out[row, places - self._starts[index][row]] = np.where(values < source_lengths[row], values, -1)
        out[np.arange(len(index)), target_lengths] = source_lengths
        return out


def _count_lines(path: str | os.PathLike[str]) -> tuple[int, int]:
    """Counts without and with the last empty lines, which may be an editor's or those of pairs with no links."""
    next(_parsed(path), None)  # A file of something else is named as that, and not by its length.
    filled = 0
    total = 0
    for total, (_, line) in enumerate(numbered_lines(path), 1):
        filled = total if line.strip() else filled
    return filled, total


def _lines_of_pairs(fewest: int, most: int, corpus: Tokens, name: str) -> Array:
    """Returns which line is each pair's, in alignments that have from `fewest` to `most` lines."""
    pairs = np.arange(len(corpus))
    whole = len(corpus.whole)
    manifests = corpus.manifests
    # Where `prepare` stopped at `max_lines`, the alignments may go on as the text did.
    goes_on = bool(manifests) and "max_lines" in manifests[-1] and all("max_lines" not in m for m in manifests[:-1])
    own = fewest <= len(pairs) <= most
    if (goes_on or fewest <= whole) and whole <= most and (corpus.renumbered or not own):
        return corpus.documents.in_whole(pairs)
    if not own:
        of_whole = f", or for the {whole} of their whole corpus" if whole != len(pairs) else ""
        count = fewest if fewest > len(pairs) else most
        raise DataError(
            f"there are {count} lines of alignments for {len(pairs)} sentence pairs{of_whole}; {name} needs one for "
            "each pair, which is empty if the pair has no links"
        )
    return pairs


def _parsed(path: str | os.PathLike[str]) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    for where, line in numbered_lines(path):
        links = []
        for word in line.split():
            link = _LINK.fullmatch(word)
            if not link:
                raise DataError(f"{where} has {word[:40]!r}, which is not a link such as 0-1")
            links.append((int(link[1]), int(link[2])))
        yield where, links


def _listed(pairs: Iterable[Sequence[int]]) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    for number, sources in enumerate(pairs):
        yield (f"alignment {number}", [(int(source), target) for target, source in enumerate(sources) if source != -1])
