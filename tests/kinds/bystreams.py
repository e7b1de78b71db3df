"""Mixtures by streams."""

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import text


@kind
def mixture_by_streams(folder):
    def packed(count, start):
        return js.packed(text(folder, count, eos=2, start=start), 12, block=3).shuffle_blocks(0, streams=4).repeat()

    inner = {"code": packed(20, 2000), "maths": js.windows(text(folder, 9, start=3000), 12).shuffle(1).repeat()}
    sources = {"web": packed(60, 10), "rest": js.mix(inner, {"code": 2, "maths": 1}, streams=4, seed=1)}
    schedule = {2: {"rest": 1}, 5: {"web": 1, "rest": 2}}
    return js.mix(sources, {"web": 5, "rest": 2}, streams=4, schedule=schedule, batch_size=4).batch(4)
