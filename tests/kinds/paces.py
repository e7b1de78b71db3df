"""Packing with a bound, where slots and segments both run out and a further pace saves rows."""

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import text


@kind
def paced_segments(folder):
    return js.packed(text(folder, 80, 20, eos=2), 28, max_segments=4).repeat().batch(4)
