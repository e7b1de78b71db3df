"""Views of corpora, rows end to end, parts of epochs and length schedules."""

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import text
from tests.support import numbers


@kind
def selected_windows(folder):
    view = text(folder, eos=2).select([(i * 7) % 23 for i in range(30)])
    return js.windows(view, 8).shuffle(0).repeat().batch(4)


@kind
@js.allow("cut-answers")
def random_part(folder):
    corpus = text(folder, 70, masked=True)
    return js.packed(corpus.select(corpus.lengths > 2).split([3, 1], seed=4)[0], 16).repeat(2).batch(4)


@kind
def joined_corpora(folder):
    return js.windows(js.concat([text(folder, 12), text(folder, 14, start=2000)]), 8).shuffle(1).batch(4)


@kind
def joined_views(folder):
    one, two = text(folder, 12), text(folder, 14, start=2000)
    return js.packed(js.concat([two.split([1, 2])[1], one, two.select([5, 9])]), 12).repeat().batch(4)


@kind
def joined_rows(folder):
    return js.concat([numbers(7).shuffle(0), numbers(6, 100).repeat(2)]).shuffle(2).repeat(2).batch(4)


@kind
def part_epochs(folder):
    return numbers(9).shuffle(0).repeat(1.5).shuffle(1).repeat().batch(4)


@kind
def length_schedule(folder):
    rows = js.windows(text(folder, eos=2), 16).shuffle(0).repeat()
    return rows.batch({0: 8, 4: 4}, seq_len={0: 4, 2: 8, 6: 16})


@kind
@js.allow("cut-answers")
def mixture_with_lengths(folder):
    corpora = {"web": text(folder, 40), "chat": text(folder, 12, start=2000, masked=True).select([9, 1, 4, 5, 7])}
    sources = {
        "web": js.windows(corpora["web"], 16).shuffle(0).repeat(),
        "chat": js.packed(corpora["chat"], 16).repeat(),
    }
    later, sizes = {5: js.mixture_weights(corpora, temperature=3)}, {0: 8, 7: 4}
    rows = js.mix(sources, {"web": 1, "chat": 1}, seed=1, schedule=later, batch_size=sizes)
    return rows.batch(sizes, seq_len={0: 4, 7: 16})
