"""Windows, and packed and padded rows."""

import jaxstream as js
from tests.faults.kinds import FIRST, SECOND, kind

# Windows


@kind(since=FIRST)
def windows(data):
    return js.windows(data.tokens("web"), 16).shuffle(1).repeat().batch(8)


@kind(since=FIRST, allow="cut-answers")
def strided_windows(data):
    return js.windows(data.tokens("chat"), 16, stride=7, pad_id=7).batch(8).repeat()


@kind(since=FIRST)
def offset_windows(data):
    return js.windows(data.tokens("llm.c/*", bos_id=2), 16, offset_seed=3).shuffle(0).repeat().batch(8)


@kind(since=FIRST)
def lanes(data):
    return js.windows(data.tokens("npy/*", eos_id=2), 16, lanes=8).batch(8).repeat()


@kind(since=FIRST)
def block_shuffle(data):
    corpus = data.tokens("headerless/*", dtype="uint16", eos_id=2)
    return js.windows(corpus, 16).shuffle_blocks(2, streams=4, block=5).repeat().batch(8)


@kind(since=FIRST, allow="cut-answers")
def subwords(data):
    pieces = js.Vocabulary({f"w{i}{'@@' * (i % 3 > 0)}": i for i in range(4, 7000)}, special={"eos": "w6"})
    return js.windows(data.tokens("chat"), 16, subwords=pieces).shuffle(0).repeat().batch(8)


@kind()
def unshifted_windows(data):
    rows = js.windows(data.tokens("web"), 32, offset_seed=1, max_segments=4, shift=False)
    return rows.shuffle(0).repeat().batch(8)


# Packing and padding


@kind(since=FIRST)
def packed(data):
    return js.packed(data.tokens("megatron/*"), 16, seed=5).repeat().batch(8)


@kind(since=FIRST)
def packed_with_mask(data):
    return js.packed(data.tokens("chat"), 16, overlong="truncate").shuffle(1).repeat().batch(8)


@kind(since=SECOND)
def block_packed(data):
    return js.packed(data.tokens("web"), 16, block=8).shuffle_blocks(1, streams=8).repeat().batch(8)


@kind(since=SECOND)
def block_packed_delimiters(data):
    return js.packed(data.tokens("headerless/*", dtype="uint16", eos_id=2), 16, block=4, seed=3).repeat().batch(8)


@kind(since=SECOND)
def bounded_segments(data):
    return js.packed(data.tokens("datatrove/*"), 64, max_segments=3).repeat().batch(8)


@kind(since=SECOND)
def packed_pairs(data):
    source, target = data.pairs()
    return js.packed(source, 96, target=target, target_len=64).repeat().batch(8)


@kind(since=SECOND)
def padded(data):
    return js.padded(data.tokens("dolma/*", dtype="uint16"), 32, side="left", overlong="drop").repeat().batch(8)


@kind(since=SECOND)
def preference_pairs(data):
    corpora = dict(zip(("chosen", "rejected"), data.pairs(), strict=True))
    return js.padded(corpora, 16, overlong="truncate").shuffle(2).batch(8).repeat()


@kind()
def listed_documents(data):
    rows = js.packed(data.tokens("web"), 64, max_segments=4, documents=True, shift=False)
    return rows.repeat().batch({0: 16, 6: 8}, seq_len={0: 32, 6: 64}).mask_documents(range(0, 300, 7), from_step=1)


@kind()
def bounded_blocks(data):
    return js.packed(data.tokens("web"), 64, block=4, max_segments=4, documents=True).repeat().batch(8)


@kind()
def prompt_ends(data):
    return js.padded(data.tokens("web"), 16, side="left", overlong="keep_end", shift=False).shuffle(1).repeat().batch(8)
