"""The working tree beside the releases. JAXSTREAM_DEFINITIONS sets how many definitions they are run on."""

import json
import os

import pytest

from tests.differential.definitions import REDRAWS
from tests.differential.observe import VALUES, digests, observe
from tests.forks import Fork, script
from tests.support import RELEASES, ROOT, finish, release, start_python

COUNT = int(os.environ.get("JAXSTREAM_DEFINITIONS", "20"))
GOLDEN = json.loads((ROOT / "tests/golden/definitions.json").read_text())
RETIRED = {"24": REDRAWS, "39": REDRAWS}
"""The golden definitions whose values were wrong, each with its correction. All else of them is still compared."""


def without_values(seen):
    return {name: digest for name, digest in seen.items() if name not in VALUES}


@pytest.mark.parametrize("seed", GOLDEN)
@pytest.mark.usefixtures("either_gather")
def test_a_definition_gives_what_it_gave_in_the_first_release(seed, tmp_path):
    seen, corrections = observe(int(seed), tmp_path)
    if seed in RETIRED:
        assert RETIRED[seed] in corrections and digests(seen) != GOLDEN[seed]
        assert without_values(digests(seen)) == without_values(GOLDEN[seed])
    else:
        assert digests(seen) == GOLDEN[seed]


@pytest.mark.timeout(600 + COUNT)
@pytest.mark.parametrize("commit", RELEASES)
def test_a_release_agrees_but_for_the_corrections_and_its_states_restore(commit, tmp_path):
    if not release(commit, tmp_path):
        pytest.skip(f"this copy of the project has no commit {commit}")

    def run(package, first, stop, name, *other):
        files = [tmp_path / f"{each}.json" for each in (name, *other)]
        call = ROOT / "tests/differential/observe.py", first, stop, *files
        path = {"PYTHONPATH": f"{package}{os.pathsep}{ROOT}"}
        finish(Fork(script, *call) if package == ROOT else start_python(*call, env=path))
        result = json.loads(files[0].read_text())
        assert result["package"].startswith(str(package))
        return result["seeds"]

    for first in range(len(GOLDEN), len(GOLDEN) + COUNT, 500):
        seeds = first, min(first + 500, len(GOLDEN) + COUNT)
        old = run(tmp_path, *seeds, "old")
        new = run(ROOT, *seeds, "new", "old")
        for seed in (seed for seed in old if old[seed]["corrections"]):
            for seen in (old[seed], new[seed]):
                seen["digests"] = without_values(seen["digests"])
        assert new == old
