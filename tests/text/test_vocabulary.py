import pytest
from huggingface_hub import hf_hub_download

import jaxstream as js
from tests.support import command
from tests.text.models import BERT, oracle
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


def test_a_word_to_its_id_and_back():
    vocabulary = js.Vocabulary({"a": 0, "b c": 5, "</s>": 2})
    assert [vocabulary.id_of(word) for word in ("a", "b c", "</s>", "d")] == [0, 5, 2, vocabulary.unk_id]
    assert [vocabulary.token_of(id) for id in (0, 5, 2)] == ["a", "b c", "</s>"]
    with pytest.raises(ValueError, match="no id 1"):
        vocabulary.token_of(1)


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
        (b"a\n\nb\n", "line 2 is empty"),
        (b"a\nb 5\n", "line 2 is 'b 5'"),
        (b"a 5\nb\n", "line 2 is 'b'"),
        (b"a 5\n<unk> 2\n", "line 2 lists '<unk>'"),
        (b"a,5\nb,4\n", "JSON or CSV"),
        (b'{"a":0,"b":1}', "JSON or CSV"),
    ],
)
def test_a_bad_file_names_the_line(tmp_path, data, message):
    with pytest.raises(js.DataError, match=message):
        js.Vocabulary.load(file(tmp_path, data))


def test_the_command_builds_or_uses_a_vocabulary(tmp_path):
    path = file(tmp_path, b"b a a\nc a b")
    saved = tmp_path / "v.tsv"
    command("prepare", path, "-o", tmp_path / "built", "--build-vocabulary", saved, "--min-count", 2)
    command("prepare", path, "-o", tmp_path / "used", "--vocabulary", saved, "--max-lines", 1)
    assert [doc.tolist() for doc in js.open_tokens(tmp_path / "built")] == [[5, 4, 4, 2], [3, 4, 5, 2]]
    assert [doc.tolist() for doc in js.open_tokens(tmp_path / "used")] == [[5, 4, 4, 2]]
    assert (
        "another vocabulary"
        in command("prepare", path, "-o", tmp_path / "x", "--build-vocabulary", saved, code=1).output
    )


def test_counts_after_a_tab_are_not_taken_for_ids(tmp_path):
    for data in (b"the\t9000\n", b"of\t512\nthe\t900\nyou\t512\n", b"the\t900\nof\t512\n"):
        path = file(tmp_path, data)
        with pytest.raises(js.DataError, match="look like counts; if they are, give numbers='counts'"):
            js.Vocabulary.load(path)
    assert js.Vocabulary.load(path, numbers="counts").encode("the of") == [4, 5]
    assert js.Vocabulary.load(path, numbers="ids").encode("the of") == [900, 512]
    text = file(tmp_path, b"of the", "b.txt")
    command("prepare", text, "-o", tmp_path / "out", "--vocabulary", path, "--vocabulary-numbers", "counts")
    assert js.open_tokens(tmp_path / "out")[0].tolist() == [5, 4, 2]


@pytest.mark.parametrize("saved", [*SAVED_AS, lambda b: b + b"\n\n"])
def test_a_fairseq_dictionary(tmp_path, saved):
    vocabulary = js.Vocabulary.load(file(tmp_path, saved(b"the 900\n5 512\nof 512\nmadeupword0000 0\n")))
    assert (vocabulary.bos_id, vocabulary.pad_id, vocabulary.eos_id, vocabulary.unk_id) == (0, 1, 2, 3)
    assert vocabulary.encode("the 5 of") == [4, 5, 6] and len(vocabulary) == 8


def test_ids_after_a_space_are_not_taken_for_counts(tmp_path):
    path = file(tmp_path, b"<eps> 0\nthe 1\nof 2\n")
    with pytest.raises(js.DataError, match="look like ids"):
        js.Vocabulary.load(path)
    assert js.Vocabulary.load(path, numbers="ids").encode("the of") == [1, 2]


@pytest.mark.parametrize("saved", [*SAVED_AS, lambda b: b + b"\n\n"])
def test_one_token_a_line(tmp_path, saved):
    vocabulary = js.Vocabulary.load(file(tmp_path, saved("[PAD]\n[UNK]\n[CLS]\n[SEP]\n\u2028\nthe\n".encode())))
    assert (vocabulary.pad_id, vocabulary.unk_id, vocabulary.bos_id, vocabulary.eos_id) == (0, 1, 2, 3)
    assert vocabulary.encode("the") == [5] and len(vocabulary) == 6


def test_berts_own_file(tmp_path):
    theirs = oracle(BERT)
    vocabulary = js.Vocabulary.load(hf_hub_download(BERT, "vocab.txt"))
    assert vocabulary.decode(range(len(vocabulary))).split() == theirs.convert_ids_to_tokens(range(len(theirs)))
    vocabulary.save(tmp_path / "v.tsv")
    assert js.Vocabulary.load(tmp_path / "v.tsv") == vocabulary


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize(
    "special", [{"eos": "STOP"}, {"eos": "STOP", "pad": "STOP"}, {"bos": "<eos>", "eos": "<bos>"}, {}]
)
def test_a_saved_vocabulary_keeps_its_special_tokens(tmp_path, saved, special):
    vocabulary = js.Vocabulary({"a": 9000, "STOP": 9001, "</s>": 9002, "10\u00a0000": 9003}, special=special)
    vocabulary.save(tmp_path / "v.tsv")
    loaded = js.Vocabulary.load(file(tmp_path, saved((tmp_path / "v.tsv").read_bytes())))
    assert loaded == vocabulary and loaded.eos_id == vocabulary.id_of(special.get("eos", "</s>"))


def test_a_token_that_no_line_can_hold_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match=r"'a\\tb' cannot be written"):
        js.Vocabulary({"a\tb": 0}).save(tmp_path / "v.tsv")


@pytest.mark.parametrize("space", "\u00a0\u202f\u3000\x1c\x85")
def test_words_are_those_that_an_aligner_sees(tmp_path, caplog, space):
    path = file(tmp_path, f"10{space}000 cats\n".encode())
    vocabulary = js.Vocabulary.build(path)
    source = js.prepare(path, tmp_path / "source", tokenizer=vocabulary, progress=False)
    target = js.write_tokens(tmp_path / "target", [[5, 6]], eos_id=2, bos_id=1)
    batch = js.bucketed(source, target, batch_size=1, alignments=file(tmp_path, b"1-1\n", "links"))[0]
    assert vocabulary.token_of(batch["encoder_inputs"][0, batch["alignments"][0, 1]]) == "cats"
    assert f"10{space}000" in vocabulary and not caplog.records
