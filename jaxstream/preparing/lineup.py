"""Records how `prepare` reordered files and left out records, and refuses to pair corpora that differ in that.

A manifest's section `pairing` holds only hashes, so it stays small for any number of files.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.order.arrays import digest
from jaxstream.saved.recipe import LEFT_OUT_BASE

_KEYS = ("left_out", "order", "lengths", "sorted_lengths", "given_lengths")


def left_out_hash(records: int, used: Array) -> int:
    """Returns the sum of LEFT_OUT_BASE ** n, modulo 2**64, over the numbers n below `records` that were not used."""
    if len(used) == records:
        return 0
    numbers = np.delete(np.arange(records, dtype=np.uint64), used)
    return int(np.power(np.uint64(LEFT_OUT_BASE), numbers).sum(dtype=np.uint64))


def joined_hash(first: int, records: int, second: int) -> int:
    """Returns the hash of so many `records` and those that follow them. It is the same wherever they were cut."""
    return (first + pow(LEFT_OUT_BASE, records, 2**64) * second) % 2**64


def pairing_section(left_out: int, given_places: Sequence[int], lengths: list[int]) -> dict[str, str]:
    """Returns the section. The lists have each file's place in the user's list and its records, in the order read."""
    section = {"left_out": f"{left_out:016x}"} if left_out else {}
    if len(lengths) > 1:
        as_given = [length for _, length in sorted(zip(given_places, lengths, strict=True))]
        section["lengths"] = digest(str(lengths))
        section["sorted_lengths"] = digest(str(sorted(lengths)))
        section["given_lengths"] = digest(str(as_given))
    if list(given_places) != sorted(given_places):
        section["order"] = digest(str(given_places))
    return section


def check_prepared_alike(corpora: Mapping[str, Tokens]) -> None:
    """Refuses parallel corpora in which `prepare` has moved the documents of one side away from the other's."""
    (first, model), *others = corpora.items()
    for name, other in others:
        differing = {key for key in _KEYS if _recorded(model, key) != _recorded(other, key)}
        sides = f"the {first} and the {name}"
        if "left_out" in differing:
            rules.refuse(
                "unpaired",
                f"prepare left different records out of {sides}, which may shift the pairing; prepare both from the "
                "same records with the same where=, or prepare them whole and select both alike",
            )
        remedy = "prepare both again from lists of files that correspond, with sort=False (--no-sort) and overwrite"
        if "lengths" in differing and "sorted_lengths" not in differing:
            rules.refuse("unpaired", f"the files of {sides} match in length only in another order; {remedy}")
        # Lists in any order, such as glob.glob gives, are right if sorting is what makes their lengths match.
        sorting_helped = "given_lengths" in differing and "lengths" not in differing
        if "order" in differing and not sorting_helped and _knows_order(model) and _knows_order(other):
            rules.refuse("unpaired", f"prepare sorted the files of {sides} into different orders; {remedy}")


def _recorded(corpus: Tokens, key: str) -> list[str]:
    sections = [manifest.get("pairing", {}) for manifest in corpus.manifests]
    return [section[key] for section in sections if key in section]


def _knows_order(corpus: Tokens) -> bool:
    """Manifests of revision 1 do not say whether their files were reordered."""
    manifests = corpus.manifests
    return all("pairing" in manifest or manifest.get("prepared", {}).get("files", 1) < 2 for manifest in manifests)
