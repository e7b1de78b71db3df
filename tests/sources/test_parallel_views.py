"""Views of parallel corpora stay paired, and their alignments follow them."""

import pytest

import jaxstream as js
from tests.support import column, corpus_in, documents


@pytest.fixture
def parallel(tmp_path):
    """Pair n has the source words n and x, and its one target word is linked to word n % 2, or if n % 3 == 2, none."""
    lines = {
        "source": [f"{n} x" for n in range(12)],
        "target": [f"{n}" for n in range(12)],
        "links": ["" if n % 3 == 2 else f"{n % 2}-0" for n in range(12)],
    }
    for name, text in lines.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(text) + "\n")
    words = js.Vocabulary({"<s>": 1, "</s>": 2, "x": 50, **{str(n): 100 + n for n in range(12)}})

    def prepared(**options):
        return [
            js.prepare(
                tmp_path / f"{side}.txt", tmp_path / f"{side}{len(options)}", tokenizer=words, workers=1, **options
            )
            for side in ("source", "target")
        ]

    return prepared


def aligned(source, target, links):
    batches = js.bucketed(source, target, batch_size=4, alignments=links)
    rows = zip(*(column(batches, name) for name in ("encoder_inputs", "targets", "alignments")), strict=True)
    return sorted((words[0] - 100, targets[0] - 100, links[0]) for words, targets, links in rows)


@pytest.mark.parametrize("options", [{}, {"max_lines": 8}])
@pytest.mark.parametrize(
    "view",
    [
        lambda side: side,
        lambda side: side.split([1, 1])[1],
        lambda side: side.split([2, 1], seed=3)[0],
        lambda side: side.select([7, 1, 1, 2]),
        lambda side: side.select(range(len(side) - 1, -1, -1)),
    ],
)
def test_parallel_corpora_split_alike_and_their_alignments_follow(parallel, tmp_path, options, view):
    source, target = map(view, parallel(**options))
    expected = sorted((n, n, -1 if n % 3 == 2 else n % 2) for n in (int(doc[0]) - 100 for doc in target))
    assert aligned(source, target, tmp_path / "links.txt") == expected
    assert aligned(source, target, ([-1 if n % 3 == 2 else n % 2] for n in range(12))) == expected


def test_a_view_may_have_alignments_of_its_own_and_no_others(parallel):
    for view in (lambda side: side.split([1, 5])[0], lambda side: side.select([0, 1])):
        assert aligned(*map(view, parallel()), [[1], [0]]) == [(0, 0, 1), (1, 1, 0)]
        for count in (5, 13):
            with pytest.raises(js.DataError, match=f"{count} lines of alignments for 2 .* the 12 of their whole"):
                aligned(*map(view, parallel()), [[0]] * count)


def test_sides_that_were_not_split_or_selected_alike(parallel):
    source, target = parallel()
    with pytest.raises(ValueError, match=r"seed=0, but the target is .* seed=1; split both with the same seed"):
        js.bucketed(source.split([1, 1], seed=0)[0], target.split([1, 1], seed=1)[0], batch_size=2)
    with pytest.raises(ValueError, match="not split at random"):
        js.bucketed(source.split([1, 1], seed=0)[0], target.split([1, 1])[0], batch_size=2)
    js.bucketed(source.select(range(0, 12, 2)), source.select(range(1, 12, 2)), batch_size=2)
    for pair in [
        (source.select([0, 1]), target.select([1, 2])),
        (source.split([1, 1])[0], target.split([1, 1])[1]),
        (source.select(range(11, -1, -1)), target),
    ]:
        with pytest.raises(ValueError, match=r'different lines.*select or split both alike.*allow\("unpaired"\)'):
            js.bucketed(*pair, batch_size=2)
        with js.allow("unpaired"):
            js.bucketed(*pair, batch_size=2)
    js.bucketed(source.split([1, 1])[1], target.select(range(6, 12)), batch_size=2)


def test_a_view_pairs_with_a_corpus_of_just_its_lines_and_joins_must_be_in_one_order(tmp_path):
    one, two, three, other_two = (corpus_in(tmp_path, documents(count, 3, eos=2)) for count in (1, 2, 3, 2))
    options = {"batch_size": 2, "bos_id": 1, "eos_id": 2}
    js.bucketed(three.select([2, 0]), two, **options)
    js.bucketed(js.concat([two, one]), three, **options)
    js.bucketed(js.concat([two, one]), js.concat([other_two, one]), **options)
    with pytest.raises(ValueError, match=r"joins corpora of \[2, 1\] lines and the target of \[1, 2\]"):
        js.bucketed(js.concat([two, one]), js.concat([one, other_two]), **options)
