"""Mixtures, schedules and edits."""

import jaxstream as js
from tests.faults.kinds import BY_STREAMS, FIRST, SECOND, kind
from tests.faults.kinds.functions import numbers


@kind(since=FIRST, allow="cut-answers")
def mixture(data):
    web, chat = data.pairs()
    sources = {"web": js.windows(web, 16).shuffle(1).repeat(), "chat": js.packed(chat, 16).repeat()}
    return js.mix(sources, {"web": 2, "chat": 1}, seed=3, schedule={10: {"web": 1, "chat": 3}}, batch_size=8).batch(8)


@kind(since=FIRST, remote=False)
def exhausted_mixture(data):
    inner = js.mix({"a": numbers(15), "b": numbers(47, 100).shuffle(0)}, {"a": 1, "b": 1})
    return js.mix({"ab": inner, "c": numbers(9, 200).repeat(2)}, {"ab": 1, "c": 2}, stop="all").repeat().batch(8)


@kind(since=SECOND, allow="lost-mask")
def mixed_pairs(data):
    web, chat = data.pairs()
    forth = js.packed(web, 64, target=chat, overlong="drop", max_segments=2).repeat()
    back = js.packed(chat, 64, target=web, bos_id=1, overlong="truncate").repeat()
    return js.mix({"forth": forth, "back": back}, {"forth": 2, "back": 1}).batch(8)


@kind(since=FIRST, allow="lost-mask")
def mixed_batches(data):
    web, chat = data.pairs()
    forth = js.bucketed(web, chat, batch_size=8, seed=0, boundaries=[32, 64]).repeat()
    back = js.bucketed(chat, web, batch_size=16, bos_id=1, seed=0, boundaries=[64]).repeat()
    return js.mix({"forth": forth, "back": back}, {"forth": 2, "back": 1}, seed=0)


@kind(since=FIRST)
def ramp(data):
    return js.windows(data.tokens("web"), 8).shuffle(0).repeat().batch({0: 8, 5: 16, 30: 24})


@kind(since=FIRST, allow="cut-answers")
def stages(data):
    web, chat = data.pairs()
    return js.windows(web, 8).shuffle(0).repeat().batch(16).then(js.packed(chat, 16).repeat().batch(8), at=12)


@kind(since=SECOND)
def length_schedule(data):
    rows = js.windows(data.tokens("web"), 16).shuffle(0).repeat()
    return rows.batch({0: 16, 20: 8}, seq_len={0: 4, 6: 8, 25: 16})


@kind(since=FIRST, allow="cut-answers")
def edited(data):
    batches = mixture(data).skip([1, range(4, 7), 40]).mask_documents(range(0, 300, 25), from_step=2, source="web")
    return batches.select("inputs", "weights", "source_id", "mask")


@kind(since=SECOND, allow="cut-answers")
def mixture_with_lengths(data):
    web, chat = data.pairs()
    sources = {
        "web": js.windows(web, 16).shuffle(0).repeat(1.5).shuffle(1).repeat(),
        "chat": js.packed(chat, 16).repeat(),
    }
    sizes = {0: 16, 7: 8}
    rows = js.mix(sources, {"web": 1, "chat": 1}, seed=1, schedule={5: {"web": 3, "chat": 1}}, batch_size=sizes)
    return rows.batch(sizes, seq_len={0: 4, 7: 16})


# Mixtures by streams


@kind(families=(BY_STREAMS,))
def mixture_by_streams(data):
    sources = {
        "web": js.packed(data.tokens("web"), 16, block=4).shuffle_blocks(1, streams=8).repeat(),
        "code": js.windows(data.tokens("megatron/*"), 16).shuffle_blocks(2, streams=8, block=5).repeat(),
    }
    later = {10: {"web": 1, "code": 3}}
    return js.mix(sources, {"web": 2, "code": 1}, streams=8, schedule=later, batch_size=8).batch(8)


@kind(families=(BY_STREAMS,))
def nested_by_streams(data):
    inner = {
        "code": js.packed(data.tokens("megatron/*"), 16, block=3).shuffle_blocks(0, streams=4).repeat(),
        "maths": js.windows(data.tokens("datatrove/*"), 16).shuffle(1).repeat(),
    }
    sources = {
        "web": js.packed(data.tokens("web"), 16, block=4).shuffle_blocks(1, streams=4).repeat(),
        "rest": js.mix(inner, {"code": 2, "maths": 1}, streams=4, seed=1),
    }
    later = {2: {"rest": 1}, 9: {"web": 1, "rest": 2}}
    sizes = {0: 8, 6: 16}
    return js.mix(sources, {"web": 5, "rest": 2}, streams=4, seed=2, schedule=later, batch_size=sizes).batch(sizes)
