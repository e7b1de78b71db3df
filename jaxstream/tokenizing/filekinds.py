"""Recognises other libraries' tokenizer files, so that an error can say what a file is and what to give instead."""

import re

_SENTENCEPIECE = re.compile(rb"\n[\x05-\x7f]\n[\x01-\x7f].{1,127}?\x15", re.DOTALL)  # A first piece, and its score.
_SCORES = re.compile(rb"[^\t\n]+\t0\r?\n(?:[^\t\n]+\t0\r?\n)+[^\t\n]+\t-[0-9]")
_TIKTOKEN = re.compile(rb"(?:[A-Za-z0-9+/]{2}== [0-9]+\r?\n){2}")  # Its first tokens are single bytes, in base 64.

_BY_NAME = "give the model's name or its tokenizer.json as the tokenizer"


def other_tokenizer_file(head: bytes) -> str | None:
    """Returns what a file that starts with `head` is, and the remedy, if it is of a kind that jaxstream cannot read."""
    if _SENTENCEPIECE.match(head):
        return f"a SentencePiece model; {_BY_NAME}, or a function such as SentencePieceProcessor(file).encode"
    if _SCORES.match(head):
        return f"a SentencePiece vocabulary, which does not say how text is split; {_BY_NAME}"
    if _TIKTOKEN.match(head):
        return f"a tiktoken file; {_BY_NAME}, or a function such as the encoding's encode_ordinary"
    return None
