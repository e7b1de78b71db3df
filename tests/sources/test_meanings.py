"""Corpora that are used together must give each id to one token."""

import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import jaxstream as js
from jaxstream.storage.folder import Folder
from tests.support import command

SPECIAL = {"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3}
WORDS = {**SPECIAL, "a": 4, "b": 5}
SWAPPED = {**SPECIAL, "a": 5, "b": 4}


def word_level(ids, *added):
    tokenizer = Tokenizer(models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(added))
    return tokenizer


def unigram(ids):
    return Tokenizer(models.Unigram([(token, -1.0) for token in sorted(ids, key=ids.get)], 3))


def prepared(folder, *tokenizers):
    (folder / "a.txt").write_text("a b\n")
    options = {"bos_id": 1, "eos_id": 2, "workers": 1, "progress": False}
    return [
        js.prepare(folder / "a.txt", folder / str(number), tokenizer=tokenizer, **options)
        for number, tokenizer in enumerate(tokenizers)
    ]


JOINS = [js.concat, lambda corpora: js.open_tokens([corpus.name for corpus in corpora])]


@pytest.mark.parametrize(
    "tokenizers",
    [
        [js.Vocabulary(WORDS), js.Vocabulary(SWAPPED)],
        [js.Vocabulary(WORDS), word_level(SWAPPED)],
        [word_level(WORDS), unigram(SWAPPED)],
        [word_level(WORDS), word_level(WORDS, "<x>"), word_level(WORDS, "<y>")],
        ["bytes", js.Vocabulary(WORDS)],
    ],
)
def test_corpora_that_give_one_id_to_different_tokens_are_refused(tmp_path, tokenizers):
    corpora = prepared(tmp_path, *tokenizers)
    for join in JOINS:
        with pytest.raises(ValueError, match=r"the id \d is '.*' in .* and '.*' in .*allow\(\"tokenizers\"\)"):
            join(corpora)
        with js.allow("tokenizers"):
            assert len(join(corpora)) == len(corpora)
    assert "are sound" in command("verify", *(corpus.name for corpus in corpora)).output


@pytest.mark.parametrize(
    "tokenizers",
    [
        [js.Vocabulary(WORDS), js.Vocabulary({**WORDS, "c": 6})],
        [js.Vocabulary(WORDS), word_level(WORDS), unigram(WORDS)],
        [word_level(WORDS, "<|reserved_special_token_0|>"), word_level(WORDS, "<|tool|>")],
        [js.Vocabulary(WORDS), lambda text: [5, 4]],
    ],
)
def test_tokenizers_that_agree_or_are_not_known_are_accepted(tmp_path, caplog, tokenizers):
    corpora = prepared(tmp_path, *tokenizers)
    caplog.clear()
    for join in JOINS:
        assert len(join(corpora)) == len(corpora)
        assert join(corpora).vocab_size == max(corpus.vocab_size or 0 for corpus in corpora)
    assert not caplog.records


def test_a_tokenizers_file_is_read_once_and_only_if_another_differs(tmp_path, monkeypatch):
    one, same, larger = prepared(tmp_path, js.Vocabulary(WORDS), js.Vocabulary(WORDS), js.Vocabulary({**WORDS, "c": 6}))
    names = []
    read = Folder.read
    monkeypatch.setattr(Folder, "read", lambda folder, name: names.append(name) or read(folder, name))
    js.concat([one, same])
    assert names == []
    js.concat([js.concat([one, same, larger]), larger.select([0])])
    assert len(names) == 2


def test_a_corpus_whose_tokenizer_file_is_gone_is_not_known(tmp_path):
    one, _ = prepared(tmp_path, js.Vocabulary(WORDS), word_level(SWAPPED))
    shutil.copytree(tmp_path / "1", tmp_path / "copy", ignore=shutil.ignore_patterns("tokenizer-*"))
    assert len(js.concat([one, js.open_tokens(tmp_path / "copy")])) == 2
