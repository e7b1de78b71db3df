"""The ids in a corpus are those that the model sees in use."""

import json

import numpy as np
import pytest
import tokenizers

import jaxstream as js
from jaxstream.tokenizing import wordcache
from tests.support import ROOT, finish, start_python
from tests.text.chats import CHATML, PLAIN, chats, turns
from tests.text.models import (
    BERT,
    GPT2,
    ROBERTA,
    SMOL,
    T5,
    XLMR,
    added,
    downloaded,
    jsonl,
    model_folder,
    numbered,
    oracle,
)
from tests.text.test_prepare import prepared

TEXTS = ["Hello, world!", "naïve café 😀 東京", "def f(x):\n\n    return x  # 12345", "a " * 200 + "z"]
PAIRS = [
    ("Answer: ", "blue"),
    ("Answer:", " blue"),
    ("### Response:\n\n", "Yes, it is."),
    ("unbeliev", "able story"),
    ("Q: 1+1=", "2"),
    ("café ", "東京 😀"),
    ("", "all of it"),
    ("two spaces  ", "here"),
]


@pytest.mark.parametrize("name", [GPT2, ROBERTA, T5, XLMR, SMOL, BERT])
def test_real_tokenizers_agree_with_transformers(tmp_path, library, name):
    theirs = oracle(name)
    eos = theirs.sep_token_id if name == BERT else theirs.eos_token_id
    spelled = ["old <s>price</s> new", "\uff1c/s\uff1e", " ".join(theirs.all_special_tokens)]
    pairs = [*(("", text) for text in TEXTS), *PAIRS]
    records = [{"q": q, "a": a} for q, a in [*pairs, *(("", text) for text in spelled)]]
    corpus = prepared(tmp_path, "a.jsonl", jsonl(records), tokenizer=name, prompt_field="q", field="a", **library)
    assert (corpus.eos_id, corpus.pad_id) == (eos, theirs.pad_token_id)
    assert corpus.bos_id == (theirs.cls_token_id if name == BERT else theirs.bos_token_id)
    for number, (prompt, answer) in enumerate(pairs):
        wanted = theirs(prompt + answer, return_offsets_mapping=True)
        count = len(wanted["input_ids"]) - (wanted["input_ids"][-1] == eos)
        assert corpus[number].tolist() == [*wanted["input_ids"][:count], eos]
        trained = [stop > len(prompt) for _, stop in wanted["offset_mapping"][:count]]
        assert corpus.loss_mask(number).tolist() == [*trained, True], (prompt, answer)
    special = {*theirs.all_special_ids} - ({theirs.unk_token_id} if name in (T5, XLMR, BERT) else set())
    for number in range(len(pairs), len(records)):
        assert corpus[number][-1] == eos and special.isdisjoint(
            corpus[number][name in (ROBERTA, XLMR, BERT) : -1].tolist()
        )


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
SPLITTERS = [
    [BYTE_LEVEL],
    [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL],
    *(
        [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {**BYTE_LEVEL, "use_regex": False},
        ]
        for regex in wordcache.EXPRESSIONS
    ),
    [{**BYTE_LEVEL, "add_prefix_space": True}],
    [{**BYTE_LEVEL, "use_regex": False}],
]


def awkward_texts(count):
    rng = np.random.default_rng(0)
    bits = [*"ab Z's  \n\n\r\t.(_19\u00e9\u0301\u0338\u00a0\x1c\u212a<東", "'ll", "'S", "<t b>"]
    return ["".join(rng.choice(bits, rng.integers(12))) for _ in range(count)]


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_text_has_the_ids_that_it_has_alone(tmp_path, library, name):
    """The oracle is the tokenizer's file, since transformers' GPT-2 class leaves out SmolLM2's step for digits."""
    texts = [*awkward_texts(2000), "<|im_end|><|endoftext|>"]
    theirs = tokenizers.Tokenizer.from_file(downloaded(name))
    theirs.encode_special_tokens = True
    records = jsonl({"text": text} for text in texts)
    corpus = prepared(tmp_path, "a.jsonl", records, tokenizer=name, add_bos=True, **library)
    wanted = [each.ids for each in theirs.encode_batch(texts, add_special_tokens=False)]
    assert [document.tolist() for document in corpus] == [[corpus.bos_id, *ids, corpus.eos_id] for ids in wanted]


def test_megabytes_of_text_keep_their_order_and_their_line_numbers(tmp_path, library):
    texts = [f"{number} " + "some words, " * number for number in range(301)]
    theirs = tokenizers.Tokenizer.from_file(downloaded(GPT2))
    records = [{"text": text} for text in texts] * 10
    corpus = prepared(tmp_path, "a.jsonl", jsonl(records), tokenizer=GPT2, **library)
    wanted = [[*each.ids, corpus.eos_id] for each in theirs.encode_batch(texts)] * 10
    assert [document.tolist() for document in corpus] == wanted
    records[1500] = {"title": "no text"}
    with pytest.raises(js.DataError, match="line 1501 has no string"):
        prepared(tmp_path, "a.jsonl", jsonl(records), tokenizer=GPT2, **library)


@pytest.mark.parametrize("steps", SPLITTERS, ids=range(len(SPLITTERS)))
def test_remembered_words_give_the_librarys_own_ids(tmp_path, monkeypatch, steps):
    """Every piece of the text has its own id here, so any cut that the library would not make shows."""
    monkeypatch.setattr(wordcache, "_MOST_WORDS", 2500)
    texts = awkward_texts(6000)
    parts = {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}

    def built(name, pieces):
        model = {"type": "WordLevel", "unk_token": "?", "vocab": numbered("?", "</s>", "<t b>", *pieces)}
        folder = model_folder(tmp_path / name, model, [added(1, "</s>"), added(2, "<t b>", special=False)], **parts)
        return folder, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    bare = built("bare", [])[1]
    normalized = (bare.normalizer.normalize_str(part) for text in texts for part in text.split("<t b>"))
    folder, theirs = built(
        "full", {piece for text in normalized for piece, _ in bare.pre_tokenizer.pre_tokenize_str(text)}
    )
    corpus = prepared(
        tmp_path, "a.jsonl", jsonl({"text": text} for text in texts), tokenizer=folder, shard_bytes=40_000
    )
    assert [document[:-1].tolist() for document in corpus] == [each.ids for each in theirs.encode_batch(texts)]


@pytest.mark.parametrize("token", [added(1, "</s>", normalized=True), added(1, "a<", special=False)], ids=["NFC", "<"])
def test_an_added_token_does_not_take_in_the_next_text(tmp_path, token):
    """NFC makes one character of ">" and U+0338."""
    tokens = [token] if token["special"] else [token, added(2, "</s>")]
    pieces = [each["content"] for each in tokens]
    model = {"type": "WordLevel", "unk_token": "?", "vocab": numbered("?", *pieces, "a", "\u00cc\u00b8")}
    folder = model_folder(tmp_path / "model", model, tokens, normalizer={"type": "NFC"}, pre_tokenizer=BYTE_LEVEL)
    corpus = prepared(tmp_path, "a.txt", "a\n\u0338\na\n".encode(), tokenizer=folder)
    eos = len(tokens)
    assert [document.tolist() for document in corpus] == [[eos + 1, eos], [eos + 2, eos], [eos + 1, eos]]


LETTERS = ["?", "</s>", "a", "<", "/", "s", ">"]
MERGES = [["<", "/"], ["</", "s"], ["</s", ">"]]
MODELS = {
    "Unigram": ({"unk_id": 0, "vocab": [[piece, -1.0] for piece in LETTERS]}, [3, 4, 5, 6]),
    "WordLevel": ({"unk_token": "?", "vocab": numbered(*LETTERS)}, [0]),
    "BPE": ({"vocab": numbered(*LETTERS, "</", "</s"), "merges": MERGES}, [8, 6]),
    "WordPiece": (
        {
            "unk_token": "?",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 99,
            "vocab": numbered(*LETTERS, "##/s>"),
        },
        [3, 7],
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_no_kind_of_model_makes_a_special_id_from_text(tmp_path, library, kind):
    model, spelled = MODELS[kind]
    folder = model_folder(tmp_path / "m", {"type": kind, **model}, [added(1, "</s>")])
    assert prepared(tmp_path, "a.txt", b"a </s> a\n", tokenizer=folder, **library)[0].tolist() == [2, *spelled, 2, 1]


WORDS = {"type": "WordLevel", "unk_token": "?", "vocab": numbered("?", "<eos>", "<bos>", "<s>", "</s>", "END", "a")}


def test_only_a_special_token_is_guessed_to_be_eos_or_bos(tmp_path, library):
    tags = [added(3, "<s>", special=False), added(4, "</s>", special=False)]
    folder = model_folder(tmp_path / "m", WORDS, [added(1, "<eos>"), added(2, "<bos>"), *tags])
    corpus = prepared(tmp_path, "a.txt", b"<s>a</s>\n", tokenizer=folder, **library)
    assert (corpus[0].tolist(), corpus.eos_id, corpus.bos_id) == ([3, 6, 4, 1], 1, 2)
    with pytest.raises(ValueError, match="give eos_id"):
        prepared(tmp_path, "a.txt", b"a\n", tokenizer=model_folder(tmp_path / "n", WORDS, tags))


@pytest.mark.parametrize("declared", ["END", {"content": "END"}])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
def test_a_declared_eos_comes_before_a_usual_name(tmp_path, declared, file):
    folder = model_folder(tmp_path / "m", WORDS, [added(1, "<eos>")])
    (folder / file).write_text(json.dumps({"eos_token": declared}))
    for given in (folder, folder / "tokenizer.json"):
        assert prepared(tmp_path, "a.txt", b"a END\n", tokenizer=given)[0].tolist() == [6, 0, 5]


def test_tokens_that_only_the_config_adds(tmp_path, library):
    config = {"added_tokens_decoder": {"7": {"content": "<tool>", "special": False}}}
    folder = model_folder(tmp_path / "m", WORDS, [added(1, "<eos>")], config)
    corpus = prepared(tmp_path, "a.txt", b"a<tool>\n", tokenizer=folder, **library)
    assert (corpus[0].tolist(), corpus.vocab_size) == ([6, 7, 1], 8)


def test_tokenizer_objects(tmp_path, caplog):
    theirs = oracle(SMOL)
    corpus = prepared(tmp_path, "a.txt", b"hi\n", tokenizer=theirs)
    assert (corpus.eos_id, corpus.bos_id) == (2, 1) and not caplog.text


def test_a_tokenizer_file_with_two_likely_ends_is_refused(tmp_path):
    bare = oracle(SMOL).backend_tokenizer
    message = r"no tokenizer_config.json .* <\|endoftext\|> \(id 0\) or <\|im_end\|> \(id 2\); give .* eos_id"
    with pytest.raises(ValueError, match=message):
        prepared(tmp_path, "a.txt", b"hi\n", tokenizer=bare)
    with pytest.raises(ValueError, match=message):
        chats(tmp_path, [turns("a", "b")], tokenizer=bare, chat_template=PLAIN)
    assert prepared(tmp_path, "a.txt", b"hi\n", tokenizer=bare, eos_id=2)[0][-1] == 2
    assert chats(tmp_path, [turns("a", "b")], tokenizer=bare, chat_template=PLAIN, eos_id=2)[0][-1] == 2
    assert 2 in chats(tmp_path, [turns("a", "b")], tokenizer=bare, chat_template=CHATML)[0]


def test_a_tokenizer_object_of_version_1(tmp_path, version_1):
    script = (
        "import sys, tokenizers, jaxstream as js\n"
        "tokenizer = tokenizers.Tokenizer.from_pretrained(sys.argv[1])\n"
        "print(tokenizers.__version__[0], js.prepare('a.txt', 'out', tokenizer=tokenizer)[0].tolist())"
    )
    (tmp_path / "a.txt").write_text("one price</s>\n")
    wanted = [*oracle(T5).encode("one price", add_special_tokens=False), 2, 87, 7, 3155, 1]
    run = start_python("-c", script, T5, cwd=tmp_path, env={"PYTHONPATH": f"{version_1}:{ROOT}"})
    assert finish(run).strip() == f"1 {wanted}"


def test_a_function_gets_prompt_and_completion_as_one_text(tmp_path):
    theirs = oracle(GPT2)
    records = jsonl({"q": q, "a": a} for q, a in PAIRS)
    by_name = prepared(tmp_path, "a.jsonl", records, tokenizer=GPT2, prompt_field="q", field="a")
    wanted = [(by_name[i].tolist(), by_name.loss_mask(i).tolist()) for i in range(len(PAIRS))]
    options = {"tokenizer": lambda text: theirs.encode(text), "eos_id": 50256}
    for overwrite in (True, False):  # The second call finds it up to date.
        corpus = prepared(tmp_path, "a.jsonl", records, prompt_field="q", field="a", overwrite=overwrite, **options)
    assert [(corpus[i].tolist(), corpus.loss_mask(i).tolist()) for i in range(len(PAIRS))] == wanted


def test_a_completion_starts_a_new_word_of_a_vocabulary(tmp_path):
    vocabulary = js.Vocabulary(numbered("a", "b", "ab"))
    corpus = prepared(tmp_path, "a.jsonl", b'{"q": "a", "text": "b"}', tokenizer=vocabulary, prompt_field="q")
    assert (corpus[0].tolist(), corpus.loss_mask(0).tolist()) == ([0, 1, vocabulary.eos_id], [False, True, True])


@pytest.mark.parametrize("content", ["{", "{}", "[1]", '{"model": {"type": "Other", "vocab": {"a": 0}}}'])
def test_a_file_that_is_no_tokenizer(tmp_path, content):
    (tmp_path / "t.json").write_text(content)
    with pytest.raises(ValueError, match=r"cannot load the tokenizer .*t\.json"):
        prepared(tmp_path, "a.txt", b"a\n", tokenizer=tmp_path / "t.json", eos_id=0)


OTHER_FILES = {
    "spiece.model": (b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02\n\x0c\n\x03<s>\x15\xff\xfe", "a SentencePiece model"),
    "tokenizer.model": (b"IQ== 0\nIg== 1\nIw== 2\n", "a tiktoken file"),
    "m.vocab": ("<unk>\t0\n<s>\t0\n</s>\t0\n\u2581the\t-3.2\n".encode(), "a SentencePiece vocabulary"),
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_another_librarys_file_is_named_as_what_it_is(tmp_path, name):
    data, kind = OTHER_FILES[name]
    (tmp_path / name).write_bytes(data)
    message = f"{kind}.*give the model's name or its tokenizer.json"
    for given in (tmp_path / name, tmp_path) if name.endswith(".model") else (tmp_path / name,):
        with pytest.raises(ValueError, match=message):
            prepared(tmp_path, "a.txt", b"a\n", tokenizer=given)
    with pytest.raises(js.DataError, match=message):
        js.Vocabulary.load(tmp_path / name)
