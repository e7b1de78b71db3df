"""Rows with a bound on their segments, and with each segment's document."""

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import pairs, text


@kind
def bounded_windows(folder):
    return js.windows(text(folder, 60, 6, eos=2), 12, max_segments=3).shuffle(0).repeat().batch(4)


@kind
def bounded_blocks(folder):
    return js.packed(text(folder, 150, 12, eos=2), 16, block=4, max_segments=3, documents=True).repeat().batch(4)


@kind
def listed_documents(folder):
    return js.packed(text(folder, 80, 9).select(range(5, 80)), 24, max_segments=4, documents=True).batch(4)


@kind
def listed_pairs(folder):
    source, target = pairs(folder)
    return js.packed(source, 20, target=target, max_segments=3, documents=True).batch(4)
