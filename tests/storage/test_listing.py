import glob
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.sources.test_formats import megatron
from tests.storage.servers import answer
from tests.support import listed

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

TREE = ["a/1.bin", "a/2.txt", "a/.h.bin", "a/b/3.bin", "ab/1.bin", ".x/4.bin", "5.bin", "b/a/6.bin"]
PATTERNS = ["*", "*.bin", "*/*.bin", "**", "**/*.bin", "a*/1.bin", "*/b", "**/a/*", "a/.*", "a*", "[ab]/?.bin"]


def make(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def names(path, **options):
    return list(js.FileList.find(path, **options).names)


def globbed(root, pattern):
    """Python's own glob, with each folder that it matches standing for its files."""
    matches = glob.glob(pattern, root_dir=root, recursive=True)
    inside = (name for match in matches for name in glob.glob(f"{match}/**", root_dir=root, recursive=True))
    files = {os.path.normpath(name) for name in [*matches, *inside] if Path(root, name).is_file()}
    return sorted(files, key=lambda name: name.split("/"))


@given(st.lists(st.sampled_from(["*", "**", "a", "a*", "?", "[ab]", "*.bin", ".*", "b"]), min_size=1, max_size=3))
def test_patterns_match_as_pythons_glob_does(tmp_path, parts):
    root, pattern = Path(tempfile.mkdtemp(dir=tmp_path)), "/".join(parts)
    make(root, TREE)
    if expected := globbed(root, pattern):
        assert names(root / pattern, root=root) == expected
    else:
        with pytest.raises(FileNotFoundError):
            names(root / pattern)


def test_patterns_match_alike_in_every_kind_of_store(tmp_path, bucket, web):
    import fsspec

    url, store, client = bucket
    make(tmp_path, TREE)
    memory = f"memory://{tmp_path.name}"
    for name in TREE:
        client.pipe(f"{url}/{name}", b"x")
        fsspec.filesystem("memory").pipe(f"{memory}/{name}", b"x")
    for pattern in PATTERNS:
        assert names(f"{url}/{pattern}", root=url, store=store) == globbed(tmp_path, pattern), pattern
        assert names(f"{memory}/{pattern}", root=memory) == globbed(tmp_path, pattern), pattern
    for pattern in ("*.bin", "*/*.bin", "**/*.bin"):
        assert names(f"{web.url}/{pattern}", root=web.url) == globbed(tmp_path, pattern), pattern


@pytest.mark.parametrize("folder", ["run[1]", "run?", "run*", "run{1..1}"])
def test_only_the_pattern_that_the_user_typed_is_a_pattern(tmp_path, monkeypatch, folder):
    make(tmp_path, [f"{folder}/mine.txt", f"{folder}/sub/deep.txt", "run1/other.txt", "run1/sub/other.txt"])
    monkeypatch.setenv("HOME", str(tmp_path / folder))
    assert names("~/*.txt") == ["mine.txt"]
    monkeypatch.setenv("HOME", "/")
    if "*" not in folder:
        assert names(tmp_path / folder / "*.txt") == ["mine.txt"]
    monkeypatch.chdir(tmp_path / folder / "sub")
    assert names("*.txt") == ["deep.txt"] and names("../*.txt") == ["mine.txt"]
    with pytest.raises(FileNotFoundError):
        names("other.txt")


def test_brackets_in_a_buckets_names_are_not_a_pattern(bucket):
    url, store, client = bucket
    client.pipe({f"{url}/{name}": name.encode() for name in ("run[1]/x[2].txt", "run[1]/x2.txt", "run1/x2.txt")})
    assert names(f"{url}/run[1]", store=store) == names(f"{url}/run[1]/*", store=store) == ["x2.txt", "x[2].txt"]
    assert names(f"{url}/run[1]/x[2].txt", store=store) == ["x[2].txt"]
    assert names(f"{url}/run[12]/*", store=store) == ["run1/x2.txt"]


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.txt", "*/*"])
def test_links_that_loop_add_nothing(tmp_path, pattern):
    make(tmp_path, ["data/a/1.txt", "outside/2.txt"])
    (tmp_path / "data/a/self").symlink_to(".")
    (tmp_path / "data/up").symlink_to(tmp_path / "data")
    (tmp_path / "data/a/out").symlink_to(tmp_path / "outside")
    (tmp_path / "outside/back").symlink_to(tmp_path / "data/a")
    assert names(tmp_path / "data" / pattern) == ["a/1.txt", "a/out/2.txt"]


def test_a_broken_link_is_an_error(tmp_path):
    make(tmp_path, ["v2/a.txt"])
    (tmp_path / "knot").symlink_to("knot")
    with pytest.raises(FileNotFoundError, match="knot is a link"):
        names(tmp_path)


def test_a_local_folder_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch):
    make(tmp_path, ["a/1.bin", "b/2.bin"])
    scandir = os.scandir

    def guarded(folder):  # Permissions would not stop root.
        if str(folder) == f"{tmp_path}/b":
            raise PermissionError(13, "Permission denied", folder)
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(PermissionError, match="/b"):
        names(tmp_path / "*/*.bin")


@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_a_failed_listing_is_retried_and_then_an_error(tmp_path, bucket, s3_proxy, web, protocol):
    url, _, client = bucket
    make(tmp_path, ["data/a/1.bin", "data/b/2.bin"])
    client.put(f"{tmp_path}/data/", f"{url}/data/", recursive=True)
    server, store = s3_proxy[0], s3_proxy[1](attempts=2)
    store.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    if protocol == "http":
        server, url, store = web, web.url, js.Store(attempts=2)
    faults = [503]

    def fail(request, *_):
        listing = request.path.endswith("data/b/") or "prefix=data%2Fb" in request.path
        return answer(faults.pop()) if listing and faults else None

    server.edit = fail
    assert names(f"{url}/data/*/*.bin", store=store) == ["a/1.bin", "b/2.bin"] and not faults
    faults += [503] * 50
    with pytest.raises(OSError, match=r"data/b failed \(2 attempts\).*Service Unavailable"):
        names(f"{url}/data/*/*.bin", store=store)


def test_a_listing_of_several_pages_is_whole(bucket, s3_proxy, monkeypatch):
    url, _, client = bucket
    server, store = s3_proxy
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "7")
    wanted = [f"{i:02d}.bin" for i in range(30)]
    client.pipe({f"{url}/d/{name}": b"xx" for name in wanted})
    for path in ("d", "d/*.bin", "d/{00..29}.bin"):
        assert names(f"{url}/{path}", store=store()) == wanted
    assert any("continuation-token" in path for _, path, _ in server.log)


def test_credentials_that_can_get_but_not_list(tmp_path, bucket, s3_proxy):
    url, _, client = bucket
    server, store = s3_proxy
    megatron(tmp_path, 0, [[1, 2], [3]])
    js.write_tokens(tmp_path / "ours", [[4, 5]])
    for i in range(9):
        np.array([i, 7], "<u2").tofile(tmp_path / f"t{i}.bin")
    client.put(f"{tmp_path}/", f"{url}/", recursive=True)
    server.edit = lambda request, status, *_: answer(403) if status == 404 or "list-type" in request.path else None
    assert listed(js.open_tokens(f"{url}/t1.bin", dtype="uint16", store=store())) == [[1, 7]]
    assert len(js.open_tokens(f"{url}/t{{0..8}}.bin", dtype="uint16", store=store())) == 9
    assert listed(js.open_tokens(f"{url}/p0", store=store())) == [[1, 2], [3]]
    assert listed(js.open_tokens(f"{url}/ours", store=store())) == [[4, 5]]
    with pytest.raises(PermissionError, match="denied"):
        js.open_tokens(f"{url}/t*.bin", dtype="uint16", store=store())
    # Where listing is allowed, a refusal is real, and the index must not be taken for absent.
    server.edit = lambda request, *_: answer(403) if request.path.endswith(".idx") else None
    with pytest.raises(PermissionError, match=r"p0\.idx is denied"):
        js.open_tokens(f"{url}/p0.bin", dtype="uint16", store=store())
