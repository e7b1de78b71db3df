import pytest

import jaxstream as js
from tests.support import command
from tests.text.test_prepare import SAVED_AS


def file(folder, data, name="a.txt"):
    (folder / name).write_bytes(data)
    return folder / name


def test_threshold_order_and_cap(tmp_path):
    path = file(tmp_path, b"b a a\nc a b\nz y z y")
    vocabulary = js.Vocabulary.build(path, min_count=2)
    assert vocabulary.decode(range(len(vocabulary))) == "<pad> <bos> <eos> <unk> a b y z"
    assert vocabulary.encode("c  a\tunseen <eos>") == [3, 4, 3, 3]
    assert js.Vocabulary.build(path, max_size=6).encode("a b y") == [4, 5, 3]
    assert js.Vocabulary.build(path, min_count=0, max_lines=1).encode("a b c") == [4, 5, 3]


def test_save_and_load(tmp_path):
    vocabulary = js.Vocabulary.build(file(tmp_path, 'né "q # <s> -UNK- 1 <unk>'.encode()))
    vocabulary.save(tmp_path / "v.tsv")
    assert js.Vocabulary.load(tmp_path / "v.tsv") == vocabulary and len(vocabulary) == 10


@pytest.mark.parametrize("saved", [*SAVED_AS, lambda b: b.replace(b"\n", b"\t \n\n")])
def test_an_existing_file_keeps_its_ids_and_special_tokens(tmp_path, saved):
    vocabulary = js.Vocabulary.load(file(tmp_path, saved(b"the\t7\n-UNK-\t0\n-EMP-\t2\n-eod-\t1\n")))
    assert (vocabulary.unk_id, vocabulary.eos_id, vocabulary.pad_id, vocabulary.bos_id) == (0, 1, 2, 8)
    assert vocabulary.encode("the cat") == [7, 0] and len(vocabulary) == 9


def test_special_tokens_of_other_names(tmp_path):
    assert js.Vocabulary.load(file(tmp_path, b"a\t0\nSTOP\t1\n"), special={"eos": "STOP"}).eos_id == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\t0\nb 1\n", "line 2 is 'b 1'"),
        (b"token\tid\n", "line 1"),
        (b"a\t0\na\t1\n", "line 2 lists 'a' a second"),
        (b"a\t5\nb\t5\n", "line 2 gives 'b' the id of 'a'"),
        (b"", "no tokens"),
    ],
)
def test_a_bad_file_names_the_line(tmp_path, data, message):
    with pytest.raises(js.DataError, match=message):
        js.Vocabulary.load(file(tmp_path, data))


def test_the_command_builds_or_uses_a_vocabulary(tmp_path):
    path, saved = file(tmp_path, b"b a a\nc a b"), tmp_path / "v.tsv"
    command("prepare", path, "-o", tmp_path / "built", "--build-vocabulary", saved, "--min-count", 2)
    command("prepare", path, "-o", tmp_path / "used", "--vocabulary", saved, "--max-lines", 1)
    assert [doc.tolist() for doc in js.open_tokens(tmp_path / "built")] == [[5, 4, 4, 2], [3, 4, 5, 2]]
    assert [doc.tolist() for doc in js.open_tokens(tmp_path / "used")] == [[5, 4, 4, 2]]
    assert (
        "another vocabulary"
        in command("prepare", path, "-o", tmp_path / "x", "--build-vocabulary", saved, code=1).output
    )
