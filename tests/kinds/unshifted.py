"""Rows without a shift, and prompts that keep their ends."""

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import text


@kind
@js.allow("cut-answers")
def unshifted_windows(folder):
    return js.windows(text(folder, eos=2, masked=True), 8, offset_seed=1, shift=False).shuffle(0).repeat().batch(4)


@kind
def unshifted_packed(folder):
    rows = js.packed(text(folder, eos=2), 12, max_segments=3, documents=True, shift=False)
    return rows.repeat().batch({0: 8, 3: 4}, seq_len={0: 6, 3: 12}).mask_documents([3, 4], from_step=1)


@kind
def unshifted_blocks(folder):
    return js.packed(text(folder, 60, eos=2), 12, block=4, seed=3, shift=False).repeat().batch(4)


@kind
def prompt_ends(folder):
    return js.padded(text(folder), 8, side="left", overlong="keep_end", shift=False).shuffle(1).batch(4)
