"""What the campaign reads. To add a kind, write a function of the data's folder, and mark it with `@kind`.

Its batches must be endless, and the first two axes of each field must divide over four devices.
"""

import jaxstream as js
from tests.kinds.ragged import clips, cropped, decoded, series
from tests.support import documents

KINDS = {}


def kind(define):
    KINDS[define.__name__] = define
    return define


def write_data(folder):
    js.write_tokens(folder / "web", documents(300, 60, 1, eos=2), eos_id=2, shard_tokens=2000)
    js.write_tokens(folder / "chat", documents(300, 40, 2), eos_id=2, bos_id=1, shard_tokens=2000)


def corpora(folder):
    return js.open_tokens(folder / "web"), js.open_tokens(folder / "chat")


@kind
def mixture(folder):
    web, chat = corpora(folder)
    sources = {"web": js.windows(web, 16).shuffle(1).repeat(), "chat": js.packed(chat, 16).repeat()}
    return js.mix(sources, {"web": 2, "chat": 1}, seed=3, schedule={10: {"web": 1, "chat": 3}}, batch_size=8).batch(8)


@kind
def block_packed(folder):
    return js.packed(corpora(folder)[0], 16, block=8).shuffle_blocks(1, streams=8).repeat().batch(8)


@kind
def padded(folder):
    return js.padded(corpora(folder)[1], 16, side="left", overlong="drop").shuffle(1).repeat().batch(8)


@kind
def packed_pairs(folder):
    web, chat = corpora(folder)
    return js.packed(web, 96, target=chat, target_len=64).repeat().batch(8)


@kind
def buckets(folder):
    options = {"tokens_per_batch": 512, "multiple_of": 4, "boundaries": [8, 16, 32, 64], "seed": 1}
    return js.bucketed(*corpora(folder), **options).repeat()


@kind
def separate_buckets(folder):
    options = {"widths": "separate", "boundaries": [(32, 16), (64, 16), (64, 44)], "sort": False}
    return js.bucketed(*corpora(folder), batch_size=8, seed=1, **options).repeat()


@kind
def record_buckets(folder):
    rows, lengths = clips(100)
    rows = rows.map(decoded).random_map(cropped, 1)
    return js.bucketed(rows, lengths=lengths, batch_size=8, boundaries=[(12, 8), (24, 8)], seed=1).repeat()


@kind
def sequences(folder):
    return js.sequences(series(200), 4, time="time", max_gap=1, group="sensor").shuffle(1).repeat().batch(8)
