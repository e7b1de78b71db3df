"""The example that trains from tar shards, run as a user runs it."""

import re

from tests.test_examples import run


def test_the_classifier_learns_and_counts_each_held_out_image_once(tmp_path):
    output = run("train_classifier", "--steps", 120, "--workdir", tmp_path).stdout
    right, count = map(int, re.search(r"\((\d+) of (\d+)\)", output).groups())
    assert count == 250 and right > 0.8 * count
