import contextlib
import pickle
import shutil
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest

import jaxstream as js
from tests.support import column, numbers


def tree(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return js.FileList.find(root)


def animals(root):
    sizes = {"cat": 10, "dog": 20, "eel": 5}
    return tree(root, [f"{label}/{label}_{i:02d}.txt" for label, size in sizes.items() for i in range(size)]).labelled()


@pytest.mark.parametrize(
    ("count", "weights", "sizes"),
    [
        (4, [80, 20], [3, 1]),
        (5, [50, 50], [3, 2]),
        (5, [1, 1], [3, 2]),
        (10, [25] * 4, [3, 2, 3, 2]),
        (3, [80, 10, 10], [2, 1, 0]),
        (45, [70, 30], [32, 13]),
        (45, [0.7, 0.3], [32, 13]),
    ],
)
def test_split_sizes(tmp_path, count, weights, sizes):
    files = tree(tmp_path, [f"{i:02d}" for i in range(count)])
    parts = files.split(weights)
    assert [len(part) for part in parts] == [len(part) for part in numbers(count).split(weights)] == sizes
    assert [path for part in parts for path in part] == list(files)


@pytest.mark.parametrize("weights", [[], [0, 0], [1, -1], [float("nan")], ["1"]])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="weight"):
        numbers(4).split(weights)


def test_listing_is_sorted_and_passes_over_hidden_files(tmp_path):
    files = tree(tmp_path, ["b/2.TXT", "a/x[1].txt", "a.jpg", "b/10.txt", ".git/x.txt", "b/.DS_Store"])
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert js.FileList.find(tmp_path) == files
    assert files.names == ("a/x[1].txt", "a.jpg", "b/10.txt", "b/2.TXT")
    assert files[2:] == files.where(lambda path: "/b/" in path)
    assert files.with_extensions("txt").names == ("a/x[1].txt", "b/10.txt", "b/2.TXT")
    assert js.FileList.find([tmp_path / "b/*.txt", tmp_path / "a/x[1].txt"]).names == ("a/x[1].txt", "b/10.txt")
    with pytest.raises(FileNotFoundError, match="no file matches"):
        js.FileList.find(tmp_path / "*.png")


def test_numbered_patterns_notice_a_gap(tmp_path):
    tree(tmp_path, [f"part-{i:03d}.txt" for i in (8, 9, 10, 12)])
    assert js.FileList.find(tmp_path / "part-{009..010}.txt").names == ("part-009.txt", "part-010.txt")
    with pytest.raises(FileNotFoundError, match="part-011"):
        js.FileList.find(tmp_path / "part-{008..012}.txt")


@pytest.mark.parametrize("by", ["position", "label", "name"])
def test_a_split_is_the_same_in_another_order_and_place(tmp_path, by):
    here = animals(tmp_path / "here")
    shutil.copytree(tmp_path / "here", tmp_path / "far/away")
    there = js.FileList.find([tmp_path / "far/away" / name for name in reversed(here.names)]).labelled()
    assert [p.names for p in here.sample(seed=1).split([3, 1], by=by)] == [
        p.names for p in there.sample(seed=1).split([3, 1], by=by)
    ]


def test_a_sample_shuffles_and_then_caps(tmp_path):
    files = animals(tmp_path)
    assert files.sample(5, seed=1).names == files.sample(seed=1).names[:5] != files.sample(5, seed=2).names
    assert sorted(files.sample(99).names) == list(files.names)


def test_labels_and_balance(tmp_path):
    files = animals(tmp_path)
    assert files.labelled(r"^(\w+)_").labels == files.labelled(lambda path: Path(path).name[:3]).labels == files.labels
    assert files.balanced().labels == ("cat", "dog", "eel") * 5
    capped = files.balanced(max_labels=2, max_per_label=3, seed=4)
    assert list(Counter(capped.labels).values()) == [3, 3] and len(set(capped.names)) == 6
    assert [Counter(part.labels) for part in files.split([4, 1], by="label")] == [
        {"cat": 8, "dog": 16, "eel": 4},
        {"cat": 2, "dog": 4, "eel": 1},
    ]
    with pytest.raises(ValueError, match=r"cat_00\.txt does not match"):
        files.labelled("^dog")


def test_a_split_by_name_stays_put_when_files_are_added(tmp_path):
    before = tree(tmp_path, [f"{i}" for i in range(400)]).split([3, 1], by="name")
    after = tree(tmp_path, [f"{i}x" for i in range(200)]).split([3, 1], by="name")
    assert all(set(old) < set(new) for old, new in zip(before, after, strict=True))
    assert 70 < len(before[1]) < 130 and len(after[0]) + len(after[1]) == 600


def test_a_list_saves_and_feeds_records_and_prepare(tmp_path):
    files = animals(tmp_path / "in").split([6, 1], by="position")[1]
    assert js.FileList.from_json(files.to_json()) == files
    assert js.FileList.from_json(files.to_json(), root="/elsewhere")[0] == "/elsewhere/eel/eel_00.txt"
    batches = js.records(files).batch(2)
    assert column(batches, "path") == list(files) and column(batches, "label") == [2] * 5
    assert len(js.prepare(files, tmp_path / "out", progress=False)) == 5


def test_classes_give_two_lists_one_numbering(tmp_path):
    train = tree(tmp_path / "train", ["3/a", "7/b"]).labelled()
    test = tree(tmp_path / "test", ["7/c"]).labelled(classes=train.classes)
    assert column(js.records(train).batch(2), "label") == [0, 1] and column(js.records(test).batch(1), "label") == [1]
    assert js.FileList.from_json(test.to_json()) == test
    numbered = train.labelled(lambda path: int(Path(path).parent.name), classes=np.array([7, 5, 3]))
    assert column(js.records(js.FileList.from_json(numbered.to_json())).batch(2), "label") == [2, 0]
    for classes, message in [(["3"], "7/b has the label '7'"), ([3, 7], r"'3'.*\[3, 7\]"), (["3", "7", "3"], "twice")]:
        with pytest.raises(ValueError, match=message):
            train.labelled(classes=classes)
    for classes in ("37", {"3", "7"}):
        with pytest.raises(TypeError, match="in the order"):
            train.labelled(classes=classes)


def test_a_readme_is_no_class_unless_it_is_named(tmp_path, caplog):
    assert tree(tmp_path, ["cat/1.jpg", "cat/Thumbs.db", "README.md"]).labelled().classes == ("cat",)
    assert js.FileList.find([tmp_path / "README.md", tmp_path / "cat/1.jpg"]).names == ("README.md", "cat/1.jpg")
    assert not caplog.records


def test_a_split_that_would_leave_a_part_without_a_label_is_refused(tmp_path):
    files = tree(tmp_path, [f"{label}/{i}" for label in "abcd" for i in range(4)]).labelled()
    with pytest.raises(ValueError, match=r'part 0 .* labelled \'d\'; give by="label".*allow\("missing-labels"\)'):
        files.split([3, 1])
    with pytest.raises(ValueError, match="missing-labels"):
        files[4:].split([1, 1])
    with js.allow("missing-labels"):
        allowed = js.FileList.find(tmp_path)
    parts = pickle.loads(pickle.dumps(allowed.labelled()[:])).split([3, 1])
    assert parts == files.split([3, 1], by="position") and set(parts[1].labels) == {"d"}


def test_splits_that_give_each_part_every_label_that_they_can_are_accepted(tmp_path):
    files = animals(tmp_path)
    assert [len(part) for part in files.balanced().split([4, 1, 0])] == [12, 3, 0]
    assert len(js.FileList.find(tmp_path).split([3, 1])[1]) == 9
    rare = js.FileList("/data", ("a/1", "b/1", "b/2", "b/3", "b/4", "b/5", "b/6", "b/7")).labelled()
    assert rare.split([3, 1])[1].labels == ("b", "b")


@pytest.mark.parametrize(
    ("train", "held_out", "refused"),
    [
        ("cat dog", "dog", True),
        ("cat dog", "ant cat dog", True),
        ("cat dog", "cat eel", True),
        ("cat dog", "cat dog", False),
        ("cat dog", "cat", False),
        ("cat dog", "cat dog eel", False),
        ("cat dog", "any", False),
        ("cat dog .ipynb_checkpoints __MACOSX", "cat dog", False),
    ],
)
@pytest.mark.parametrize("remote", [False, True])
def test_a_held_out_folder_must_number_its_classes_as_the_training_folder_does(
    tmp_path, train, held_out, refused, remote
):
    names = [f"train/{label}/1" for label in train.split()] + [f"val/{label}/1" for label in held_out.split()]
    tree(tmp_path, names)
    root = f"memory://{tmp_path}" if remote else tmp_path
    fsspec.filesystem("memory").pipe({f"{tmp_path}/{name}": b"x" for name in names})
    assert js.FileList.find(f"{root}/train").labelled().classes == ("cat", "dog")
    for files in (js.FileList.find(f"{root}/val"), js.FileList.find(root).where(lambda path: "/val/" in path)):
        with pytest.raises(ValueError, match=r"classes=train\.classes") if refused else contextlib.nullcontext():
            files.labelled()
        assert files.labelled(classes=["ant", "any", "cat", "dog", "eel"]).labels == tuple(held_out.split())
        with js.allow("classes"):
            assert files.labelled().classes == tuple(held_out.split())


def test_a_class_may_be_left_out_of_both_lists_but_not_be_empty_in_one(tmp_path):
    tree(tmp_path, [f"{split}/{label}/1" for split in ("train", "test") for label in ("cat", "dog")])
    assert js.FileList.find(tmp_path / "test").where(lambda path: "/dog/" in path).labelled().classes == ("dog",)
    (tmp_path / "test/cat/1").unlink()
    with pytest.raises(ValueError, match="the label 0 would be 'dog' here and 'cat' there"):
        js.FileList.find(tmp_path / "test").labelled()


def test_a_folder_of_images_in_each_class_is_no_class():
    for names in (("cat/pictures/1", "dog/pictures/1"), ("cat/images/1", "cat/boxes.txt", "dog/images/1")):
        files = js.FileList("/data", names)
        with pytest.raises(ValueError, match=r'cat/\w+ and dog/\w+ would all get the label.*allow\("classes"\)'):
            files.labelled()
        assert files.labelled(lambda path: path.split("/")[2]).classes == ("cat", "dog")
    assert js.FileList("/data", ("a/cat/1", "a/dog/1", "b/cat/1")).labelled().classes == ("cat", "dog")
    assert js.FileList("/data", ("train/cat/1", "val/cat/1")).labelled().classes == ("cat",)
