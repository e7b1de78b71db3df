"""Sorting the files of two sides never pairs the wrong lines."""

import pytest

import jaxstream as js
from tests.text.test_prepare import texts


def side(folder, name, lengths, **options):
    """A corpus from a list of files with so many lines. A line names its file."""
    for file, count in lengths.items():
        (folder / file).write_text(f"{file}\n" * count)
    paths = [folder / file for file in lengths]
    return js.prepare(paths, folder / name, progress=False, workers=1, shard_bytes=9, overwrite=True, **options)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ({"n.en": 2, "b.en": 2}, {"aktuell.de": 2, "bibel.de": 2}, "into different orders"),
        ({"n.en": 2, "b.en": 3}, {"all.de": 5}, "into different orders"),
        ({"n.en": 2, "b.en": 3}, {"aktuell.de": 2, "bibel.de": 3}, "match in length only in another order"),
        ({"b.en": 3, "n.en": 2}, {"aktuell.de": 2, "bibel.de": 3}, "match in length only in another order"),
    ],
)
def test_sides_whose_files_do_not_correspond_are_refused(tmp_path, caplog, source, target, message):
    sides = [side(tmp_path, "source", source), side(tmp_path, "target", target)]
    assert texts(sides[0])[0] == "b.en" and not caplog.records
    with pytest.raises(ValueError, match=rf'{message}.*sort=False.*allow\("unpaired"\)'):
        js.bucketed(*sides, batch_size=1)
    with pytest.raises(ValueError, match=message):
        js.padded({"a": sides[0].select([0, 2]), "b": sides[1].select([0, 2])}, 20)
    with js.allow("unpaired"):
        assert len(js.bucketed(*sides, batch_size=1)) == sum(source.values())


@pytest.mark.parametrize(
    ("source", "target", "options"),
    [
        ({"n.en": 2, "b.en": 3}, {"aktuell.de": 2, "bibel.de": 3}, {"sort": False}),
        ({"n.en": 2, "b.en": 2}, {"n.de": 2, "b.de": 2}, {}),
        ({"n.en": 2, "b.en": 3}, {"b.de": 3, "n.de": 2}, {}),
        ({"a.en": 1, "b.en": 4}, {"a.de": 2, "b.de": 3}, {}),
        ({"a.en": 1, "b.en": 4}, {"all.de": 5}, {}),
    ],
    ids=["not sorted", "sorted alike", "matched by sorting", "cut elsewhere", "joined"],
)
def test_sides_that_correspond_are_accepted(tmp_path, caplog, source, target, options):
    sides = [side(tmp_path, "source", source, **options), side(tmp_path, "target", target, **options)]
    assert len(js.bucketed(*sides, batch_size=1)) == sum(source.values()) and not caplog.records
