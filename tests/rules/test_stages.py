"""What is joined, by `then`, `mix` or `concat`, neither replays data nor changes what an id means."""

import re

import pytest

import jaxstream as js
from tests.support import column, corpus_in, documents, numbers, refused, refused_if, restored, state_after


def steps(corpus, length=8, seed=0):
    return js.windows(corpus, length).shuffle(seed).repeat().batch(2)


def in_order(corpus, length=8):
    return js.windows(corpus, length).batch(2)


def mixed(weights, **sources):
    return js.mix({name: js.windows(c, 8).repeat() for name, c in sources.items()}, weights).batch(2)


def shuffled(seed=0):
    return numbers(100).shuffle(seed)


REPLAYS = {
    "another batch size": lambda c, other: (shuffled().batch(2), shuffled().batch(4)),
    "other functions": lambda c, other: (numbers(100).map(dict).shuffle(0).batch(2), shuffled().batch(4).map(dict)),
    "a longer length": lambda c, other: (steps(c), steps(js.open_tokens(c.name), 16)),
    "a longer length in order": lambda c, other: (in_order(c), in_order(c, 16)),
    "another layout": lambda c, other: (steps(c), js.packed(c, 8).batch(2)),
    "too few steps skipped": lambda c, other: (steps(c), steps(c).skip(range(4))),
    "a view": lambda c, other: (steps(c), steps(c.select(c.lengths > 9))),
    "a view in order": lambda c, other: (in_order(c), in_order(c.split([1, 1])[0])),
    "views that meet": lambda c, other: (steps(c.select(range(31))), steps(c.split([1, 1])[1])),
    "a source more": lambda c, other: (steps(c), steps(js.concat([other, c]))),
    "other weights": lambda c, other: tuple(mixed({"a": n, "b": 1}, a=c, b=other) for n in (0.5, 3)),
    "a mixture that has ended": lambda c, other: (
        js.mix({"a": numbers(5, 500), "b": shuffled()}, {"a": 1, "b": 1}).batch(2).select("x", "mask"),
        shuffled().batch(2),
    ),
    "an earlier stage": lambda c, other: (steps(c).then(steps(other), at=2), steps(c)),
    "sequences": lambda c, other: tuple(js.sequences(numbers(20), n).batch(2) for n in (2, 3)),
}
GOES_ON = {
    "another seed": lambda c, other: (steps(c), steps(c, 16, seed=1)),
    "a shuffle after none": lambda c, other: (numbers(20).batch(2), numbers(20).shuffle(0).batch(4)),
    "a finished epoch": lambda c, other: (shuffled().batch(20), shuffled().batch(4)),
    "an epoch and more": lambda c, other: (shuffled().repeat().batch(30), shuffled().repeat().batch(4)),
    "an epoch but for its remainder": lambda c, other: (shuffled().batch(19, drop_remainder=True), shuffled().batch(4)),
    "a finished part": lambda c, other: (shuffled().split([1, 9])[0].batch(2), shuffled().batch(4)),
    "other data": lambda c, other: (steps(c), steps(other)),
    "parts of a corpus": lambda c, other: tuple(map(steps, c.split([1, 1]))),
    "random parts": lambda c, other: tuple(map(steps, c.split([1, 1], seed=0))),
    "the other end of a join": lambda c, other: (steps(c), steps(js.concat([c, other]).select(range(60, 70)))),
    "parts of the rows": lambda c, other: tuple(p.shuffle(0).batch(2) for p in shuffled().split([1, 1])),
    "parts at two lengths": lambda c, other: tuple(
        js.windows(c, length).split([1, 1])[part].shuffle(0).batch(2) for part, length in enumerate((8, 24))
    ),
    "listed rows": lambda c, other: tuple(numbers(40).sample(range(n, 40, 2)).batch(2) for n in (0, 1)),
    "steps skipped": lambda c, other: (steps(c), steps(c).skip(range(5))),
    "steps skipped at another length": lambda c, other: (in_order(c), in_order(c, 40).skip([0])),
    "a source not yet used": lambda c, other: tuple(mixed({"a": n, "b": 1 - n}, a=c, b=other) for n in (0, 1)),
    "rows not yet reached": lambda c, other: (numbers(40).batch(2), numbers(40).split([1, 1])[1].batch(2)),
    "documents not yet reached": lambda c, other: (in_order(c), in_order(c.split([1, 1])[1])),
    "other records": lambda c, other: (numbers(20).batch(2), numbers(20, 100).batch(2)),
    "other objects": lambda c, other: (js.records(Counted(0)).batch(2), js.records(Counted(50)).batch(2)),
}


class Counted:
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.first + index


@pytest.mark.parametrize("name", [*REPLAYS, *GOES_ON])
def test_then_refuses_a_replay_and_only_that(name, corpus, tmp_path):
    first, later = (REPLAYS | GOES_ON)[name](corpus, corpus_in(tmp_path, documents(20, 30, seed=1)))
    first.then(later, at=0)
    with refused_if(name in REPLAYS, "replay", "would replay.*seq_len="):
        first.then(later, at=5)


def stage(start, *names):
    return js.mix({name: numbers(8, start + 10 * i) for i, name in enumerate(names)}, dict.fromkeys(names, 1))


def test_a_source_id_keeps_its_meaning():
    first = stage(0, "a", "b").batch(2)
    first.then(stage(100, "a", "b", "c").batch(2))
    first.select("x").then(stage(100, "b").batch(2).select("x"))
    with refused("source-ids", "source_id 0 is 'a' in one stage, and 0 is 'b' in a later one"):
        first.map(dict).then(stage(100, "b", "a").batch(2))
    with refused("source-ids", "source_id 1 is 'b' in one stage, and 1 is 'c'"):
        first.then(stage(200, "a").batch(2)).then(stage(100, "a", "c").batch(2))
    with refused("source-ids", "in one part"):
        js.concat([stage(0, "a", "b"), stage(100, "b")])


def test_a_stage_that_adds_or_drops_source_id_gets_advice_on_compiling(caplog):
    mixture, plain = stage(0, "a", "b").batch(2), numbers(8, 500).batch(2)
    plain.then(mixture), mixture.then(plain)
    assert [re.search(r"(\w+) the field 'source_id'.*compiled", m)[1] for m in caplog.messages] == ["adds", "drops"]
    caplog.clear()


@pytest.fixture
def prepared(tmp_path):
    (tmp_path / "text.txt").write_text("a b c\nc b a a\n")
    folders = (tmp_path / str(number) for number in range(99))
    return lambda tokenizer: js.prepare(tmp_path / "text.txt", next(folders), tokenizer=tokenizer, workers=1)


JOINS = {
    "mix": lambda a, b: js.mix({"a": js.windows(a, 2), "b": js.windows(b, 2).shuffle(0).map(dict)}, {"a": 1, "b": 1}),
    "mix of batches": lambda a, b: js.mix({"a": in_order(a), "b": in_order(b)}, {"a": 1, "b": 1}),
    "concat": lambda a, b: js.concat([js.windows(a, 2), js.packed(b.select([1]), 2)]),
    "then": lambda a, b: in_order(a).then(in_order(b)),
    "padded": lambda a, b: js.padded({"chosen": a, "rejected": b}, 9),
}


@pytest.mark.parametrize("name", JOINS)
def test_a_token_id_keeps_its_meaning(name, prepared, tmp_path):
    ids = {"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "a": 4, "b": 5, "c": 6}
    words = prepared(js.Vocabulary(ids))
    for other in (js.Vocabulary(ids | {"a": 5, "b": 4}), "bytes"):
        with refused("tokenizers"):
            JOINS[name](words, prepared(other))
    JOINS[name](words, prepared(js.Vocabulary(ids | {"d": 7})))
    JOINS[name](words, corpus_in(tmp_path, [[4, 5], [6, 7, 8]]))


def test_the_sides_of_a_translation_may_have_a_tokenizer_each(prepared):
    source, target = prepared("bytes"), prepared(js.Vocabulary({"a": 4, "b": 5, "c": 6}))
    forth, back = js.bucketed(source, target, batch_size=2), js.bucketed(target, source, batch_size=2)
    js.mix({"a": forth, "b": forth}, {"a": 1, "b": 1}), js.packed(source, 16, target=target)
    with refused("tokenizers"):
        js.mix({"a": forth, "b": back}, {"a": 1, "b": 1})


def test_a_restore_after_a_skip_names_a_step_that_works():
    def run(*at):
        sources = {"a": numbers(50).repeat(), "b": numbers(50, 100).repeat()}
        schedule = {step: {"b": 1} for step in at}
        return (
            js.mix(sources, {"a": 1} if at else {"a": 1, "b": 0}, schedule=schedule, batch_size=2)
            .batch(2)
            .skip(range(50, 60))
        )

    state = state_after(run(), 100)
    with pytest.raises(ValueError, match="begin at step 110 or later"):
        restored(run(100), state)
    assert column(run(110), "source_id", 101)[-3:] == [0, 1, 1] and restored(run(110), state).step == 100


def test_a_refused_restore_advises_a_change_that_restores():
    sources = {"a": numbers(50).repeat(), "b": numbers(50, 100).repeat()}
    old = {"a": 1, "b": 1}
    new = {"a": 3, "b": 1}
    state = state_after(js.mix(sources, old).batch(4), 10)
    with pytest.raises(ValueError, match=r"keep mix's old weights, and give it schedule=\{10: new_weights\}"):
        restored(js.mix(sources, new).batch(4), state)
    assert restored(js.mix(sources, old, schedule={10: new}, batch_size=4).batch(4), state).step == 10
    with pytest.raises(ValueError, match=r"then\(new_batches, at=10\)"):
        restored(js.mix(sources, old).batch(8), state)
