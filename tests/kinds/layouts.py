"""Packing in blocks and with a bound, and padding."""

import numpy as np

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import text


@kind
@js.allow("cut-answers")
def block_packed(folder):
    return js.packed(text(folder, 60, eos=2, masked=True), 12, block=4, seed=3).repeat().batch(4)


@kind
def block_packed_delimiters(folder):
    np.where(np.arange(700) ** 2 % 23 == 4, 2, np.arange(10, 710)).astype("<u2").tofile(folder / "a.bin")
    rows = js.packed(js.open_tokens(folder / "a.bin", dtype="uint16", bos_id=2), 8, block=3)
    return rows.shuffle_blocks(1, streams=4).repeat(2).batch(4)


@kind
def bounded_segments(folder):
    return js.packed(text(folder, 80, 9), 24, max_segments=4).repeat().batch(4)


@kind
def padded(folder):
    return js.padded(text(folder, eos=2, masked=True), 16, side="left", overlong="drop").shuffle(1).repeat().batch(4)


@kind
def preference_pairs(folder):
    corpora = {"chosen": text(folder, eos=2, masked=True), "rejected": text(folder, eos=2, start=1001)}
    return js.padded(corpora, 16, overlong="truncate").shuffle(2).batch(4)
