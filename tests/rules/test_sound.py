"""Definitions that are right by construction raise nothing, and get no warning but advice on speed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxstream as js
from tests.support import corpus_in, documents, numbers

SEEDS = st.integers(0, 2)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Text, and conversations that fit a row of 16."""
    folder, chats = tmp_path_factory.mktemp("sound"), documents(90, 16, 1, shortest=4)
    masks = [[at >= len(chat) // 2 for at in range(len(chat))] for chat in chats]
    return corpus_in(folder, documents(90, 40, shortest=2, eos=2), eos_id=2), corpus_in(folder, chats, loss_masks=masks)


def jittered(row, rng):
    return {**row, "noise": np.float32(rng.random())}


def parts_of(draw, corpora):
    """Six sets of rows with the same fields, of which no two share anything."""
    kind = draw(st.sampled_from(["tokens", "records", "sequences", "rows of whole documents"]))
    weights = draw(st.lists(st.integers(1, 2), min_size=3, max_size=3))
    if kind == "records":
        whole = draw(
            st.sampled_from([numbers(200), js.concat([numbers(90), numbers(110, 500)]), numbers(200).map(dict)])
        )
        return (whole.shuffle(draw(SEEDS)) if draw(st.booleans()) else whole).split(weights * 2)
    if kind == "sequences":
        return js.sequences(numbers(300), draw(st.integers(1, 5))).split(weights * 2)
    text, chats = corpora
    if kind == "rows of whole documents":
        return js.packed(chats, 16, seed=draw(SEEDS)).shuffle(draw(SEEDS)).split(weights * 2)
    layouts = [
        lambda part: js.windows(part, 16, offset_seed=draw(st.none() | SEEDS)),
        lambda part: js.packed(part, 16, seed=draw(SEEDS), block=draw(st.sampled_from([None, 3]))),
    ]
    seed = draw(st.none() | SEEDS)
    rows = [draw(st.sampled_from(layouts))(part) for part in text.split(weights, seed=seed)]
    return rows + [js.packed(part, 16) for part in chats.split(weights, seed=seed)]


def for_training(draw, rows, augments):
    for _ in range(draw(st.integers(0, 2))):
        orders = [
            lambda: rows.shuffle(draw(SEEDS)),  # noqa: B023
            lambda: rows.shuffle_blocks(draw(SEEDS), streams=2, block=2),  # noqa: B023
            lambda: rows.sample(js.WeightedRandomSampler(len(rows), weights=[1] * len(rows))),  # noqa: B023
            lambda: rows.map(dict),  # noqa: B023
            lambda: rows.repeat(2),  # noqa: B023
        ]
        rows = draw(st.sampled_from(orders))()
    for seed in range(augments):
        rows = rows.random_map(jittered, seed)
    return rows.repeat()


def stage(draw, parts, names, augments):
    sources = {name: for_training(draw, part, augments) for name, part in zip(names, parts, strict=True)}
    weights, later = ({name: draw(st.integers(1, 9)) for name in sources} for _ in range(2))
    size = draw(st.sampled_from([2, 5, {0: 2, 3: 4}]))
    schedule = draw(st.sampled_from([None, {4: later}, {2: later, 50: weights}]))
    batches = js.mix(sources, weights, seed=draw(st.none() | SEEDS), schedule=schedule, batch_size=size).batch(size)
    return batches.skip([draw(st.integers(0, 9))]) if draw(st.booleans()) else batches


@settings(max_examples=120)
@given(st.data())
def test_a_sound_definition_raises_nothing(corpora, caplog, data):
    draw = data.draw
    parts, augments = draw(st.permutations(parts_of(draw, corpora))), draw(st.integers(0, 2))
    batches = stage(draw, parts[:3], "abc", augments).then(
        stage(draw, parts[3:5], "ab", augments), at=draw(st.integers(0, 30))
    )
    batches = (
        batches.mask_documents([0], from_step=3, source="a")
        if "a" in {r.source for r in batches.explain(0)}
        else batches
    )
    kept = [name for name in batches.specs[0] if name in ("weights", "mask") or draw(st.booleans())]
    assert set(batches.map(dict).select(*kept)[draw(st.integers(0, 40))]) == set(kept)
    held_out = parts[5].batch(4)
    assert held_out.then(held_out).repeat(2)[0]["mask"].any()
    assert all("give mix() streams=" in message for message in caplog.messages)
    caplog.clear()
