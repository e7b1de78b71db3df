import os
import time

import jaxstream as js


def test_the_next_build_removes_what_a_killed_one_left_a_day_ago(tmp_path):
    cache = tmp_path / "cache"
    cache.mkdir()
    hours = {f"{'a' * 24}killed.tmp": 25, f"{'b' * 24}running.tmp": 23, "users-own.tmp": 99}
    for name, age in hours.items():
        (cache / name).touch()
        os.utime(cache / name, (time.time() - 3600 * age,) * 2)
    (tmp_path / "a.jsonl").write_text("{}\n")
    js.records(tmp_path / "a.jsonl", store=js.Store(index_dir=cache))
    assert sorted(path.name for path in cache.glob("*.tmp")) == list(hours)[1:]
