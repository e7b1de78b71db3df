"""The working tree beside the first release. JAXSTREAM_DEFINITIONS sets how many definitions they are run on."""

import json
import os

import pytest

from tests.differential.observe import digests, observe
from tests.forks import Fork, script
from tests.support import RELEASED, ROOT, finish, first_release, start_python

COUNT = int(os.environ.get("JAXSTREAM_DEFINITIONS", "20"))
GOLDEN = json.loads((ROOT / "tests/golden/definitions.json").read_text())


@pytest.mark.parametrize("seed", GOLDEN)
@pytest.mark.usefixtures("either_gather")
def test_a_definition_gives_what_it_gave_in_the_first_release(seed, tmp_path):
    assert digests(observe(int(seed), tmp_path)) == GOLDEN[seed]


@pytest.mark.timeout(600 + COUNT)
def test_the_releases_agree_and_restore_each_others_states(tmp_path):
    if not first_release(tmp_path):
        pytest.skip(f"this copy of the project has no commit {RELEASED}")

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
        assert run(ROOT, *seeds, "new", "old") == old == run(tmp_path, *seeds, "again", "new")
