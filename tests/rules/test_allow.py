"""`js.allow`, and the table of rules."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxstream as js
from jaxstream.rules import RULES
from tests.support import ROOT, column, corpus_in, numbers, one_device, refused

PROMPTED = {"docs": [[1, 1, 1, 1, 1, 2, 2, 2]], "loss_masks": [[0] * 5 + [1] * 3]}


def replay(rows):
    return rows.batch(2).then(rows.batch(4), at=1)


def test_it_lifts_the_named_rules_within_its_block_alone():
    with js.allow("leak"), refused("replay"):
        replay(numbers(8))
    with js.allow("replay"), js.allow("leak"):
        assert column(replay(numbers(8))) == [0, 1, *range(8)]
        with ThreadPoolExecutor(1) as pool, refused("replay"):
            pool.submit(lambda: replay(numbers(8))).result()
    with refused("replay"):
        replay(numbers(8))


def test_an_unknown_rule_is_an_error_that_lists_the_rules():
    with pytest.raises(ValueError, match=r"rule is 'replays'; use one of .*'replay'"), js.allow("replays"):
        pass


def test_what_is_made_inside_remembers_through_later_calls_and_pickling(tmp_path):
    with js.allow("replay", "cut-answers"):
        rows, corpus = numbers(8), corpus_in(tmp_path, **PROMPTED)
    later = [rows.shuffle(0).map(dict), js.concat([numbers(2, 50), rows]), js.sequences(rows, 2, stride=2)]
    later += [js.mix({"a": rows}, {"a": 1}), js.windows(corpus.select([0, 0]), 4), js.packed(corpus, 2)]
    for each in later:
        replay(pickle.loads(pickle.dumps(each)))
    numbers(8).batch(2).then(rows.batch(2), at=1)
    with refused("leak"):
        rows.repeat(2).split([1, 1])


def noisy(row):
    return {"x": row["x"], "noise": np.random.rand()}


def test_workers_remember_it_too():
    with js.allow("impure"):
        rows = numbers(8).map(noisy)
    with js.Loader(rows.batch(4), one_device(), workers=1) as loader:
        assert [batch["x"].tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_every_rule_is_used_tested_and_in_the_manual():
    def names_in(folder):
        return set(re.findall(r"[\w-]+", "".join(path.read_text() for path in folder if path.name != "rules.py")))

    source = "".join(path.read_text() for path in (ROOT / "jaxstream").rglob("*.py"))
    assert set(re.findall(r'\b(?:refuse|Refused)\(\s*"([\w-]+)"', source)) == set(RULES)
    assert set(RULES) <= names_in((ROOT / "tests").rglob("test_*.py"))
    printed = re.findall(r"^\| `([\w-]+)` \| (.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert printed == list(RULES.items())
