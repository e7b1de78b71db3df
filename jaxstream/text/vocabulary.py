"""Vocabularies for text that is already split into words or `@@` subwords."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.storage.folder import Folder
from jaxstream.storage.listing import Paths, as_url
from jaxstream.storage.remote import Store
from jaxstream.text.inputs import TEXT, Fields, cut, formats_of, in_name_order, read_records, text_files, with_text
from jaxstream.text.vocabfiles import NUMBERS, read_vocabulary

MAX_VOCABULARY = 2**26

# Our own name for each special token, then the names that other tools use, in any letter case.
_SPECIAL = {
    "pad": ("<pad>", "-emp-", "-pad-", "[pad]", "<blank>"),
    "bos": ("<bos>", "<s>", "-bos-", "<sos>", "[bos]"),
    "eos": ("<eos>", "-eod-", "</s>", "<eod>", "-eos-", "[eos]", "<|endoftext|>"),
    "unk": ("<unk>", "-unk-", "[unk]"),
}

log = logging.getLogger("jaxstream")


class Vocabulary:
    """Whitespace-separated tokens <-> ids. `pad_id`, `bos_id`, `eos_id` and `unk_id` always exist.

    `special` names the tokens for "pad", "bos", "eos" and "unk" where they are not among the usual names. Any
    that is missing gets the next free id. A special token written in the text is unknown, not an instruction.

    >>> vocabulary = Vocabulary({"a": 0, "-UNK-": 1})
    >>> vocabulary.encode("a b"), vocabulary.decode([0, 1]), vocabulary.eos_id
    ([0, 1], 'a -UNK-', 4)
    """

    def __init__(self, ids: Mapping[str, int], *, special: Mapping[str, str] | None = None) -> None:
        self._ids = {token: checks.integer(f"the id of {token!r}", i, 0, MAX_VOCABULARY) for token, i in ids.items()}
        if len(set(self._ids.values())) < len(self._ids):
            raise ValueError(f"the id {Counter(self._ids.values()).most_common(1)[0][0]} belongs to two tokens")
        given = {checks.choice("a special token's role", role, _SPECIAL): t for role, t in (special or {}).items()}
        folded = {token.lower(): token for token in self._ids if token[:1] in "<-["}
        found = {}
        for role, names in _SPECIAL.items():
            usual = (name if name in self._ids else folded[name] for name in names if name in folded)
            token = given.get(role) or next(usual, names[0])
            found[role] = self._ids.setdefault(token, max(self._ids.values(), default=-1) + 1)
        self.pad_id, self.bos_id, self.eos_id, self.unk_id = found.values()
        self._tokens = {i: token for token, i in sorted(self._ids.items(), key=lambda item: item[1])}
        self._ordinary = {token: i for token, i in self._ids.items() if i not in found.values()}

    @classmethod
    def build(
        cls,
        paths: Paths,
        *,
        min_count: int = 1,
        max_size: int | None = None,
        max_lines: int | None = None,
        format: str | None = None,
        fields: tuple[str, ...] | None = None,
        skip_missing: bool = False,
        sort: bool = True,
        store: Store | None = None,
    ) -> "Vocabulary":
        """Counts the tokens of these files in one pass, and orders them by falling count and then by text.

        Tokens seen fewer than `min_count` times are left out, and `max_size` includes the four special tokens.
        `fields` are those to count in, by default "text". The other arguments are as in `prepare`.
        """
        checks.integer("min_count", min_count)
        max_size = None if max_size is None else checks.integer("max_size", max_size, len(_SPECIAL))
        max_lines = None if max_lines is None else checks.integer("max_lines", max_lines, 1)
        files = text_files(paths, store or Store())
        named = Fields((fields,) if isinstance(fields, str) else tuple(fields)) if fields else None
        extents = cut(formats_of(in_name_order(files) if sort else files, format, named), checks.LIMIT)
        wanted = named or Fields((TEXT,))
        counts: Counter[str] = Counter()
        skipped = 0
        for records in read_records(extents, wanted, max_lines):
            usable = with_text(records, wanted.required, skip_missing)
            skipped += len(records) - len(usable)
            for field in wanted.required:
                counts.update(" ".join(usable.columns[field]).split())
        if skipped:
            log.warning("%d records with no text were not counted in the vocabulary", skipped)
        return cls._from_counts(counts, min_count, max_size)

    @classmethod
    def _from_counts(cls, counts: Counter[str], min_count: int, max_size: int | None) -> "Vocabulary":
        special = [names[0] for names in _SPECIAL.values()]
        kept = sorted((-count, token) for token, count in counts.items() if count >= min_count and token not in special)
        return cls({token: i for i, token in enumerate([*special, *(token for _, token in kept)][:max_size])})

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        special: Mapping[str, str] | None = None,
        numbers: str | None = None,
        store: Store | None = None,
    ) -> "Vocabulary":
        """Reads a file of `token<TAB>id` lines, of one token a line (BERT), or of `token count` lines (fairseq).

        Tokens get the ids that the file's own tool gives them. `numbers` is "ids" or "counts", for a file in which
        they are not what its separator suggests. `special` is as in the constructor, and `store` reaches a URL.
        """
        ids, implied = read_vocabulary(path, numbers and checks.choice("numbers", numbers, NUMBERS), store)
        return cls(ids, special={**implied, **(special or {})})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `token<TAB>id` lines. The file appears whole or not at all."""
        folder, _, name = as_url(path).rpartition("/")
        Folder(folder, Store()).write(name, saved_form(self))
        loaded = Vocabulary(self._ids)
        ids = {role: getattr(self, f"{role}_id") for role in _SPECIAL}
        if unusual := {role: self._tokens[i] for role, i in ids.items() if i != getattr(loaded, f"{role}_id")}:
            log.warning("%s does not say which tokens are special; load it with special=%r", name, unusual)

    def __len__(self) -> int:
        """One more than the largest id: the size of an embedding table."""
        return next(reversed(self._tokens)) + 1

    def __contains__(self, token: str) -> bool:
        return token in self._ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and (self._ids, self._ordinary) == (other._ids, other._ordinary)

    def id_of(self, token: str) -> int:
        """The id of one token, a special one too, or `unk_id` if the vocabulary lacks it.

        >>> vocabulary = Vocabulary({"a": 0, "<unk>": 1})
        >>> vocabulary.id_of("a"), vocabulary.id_of("b"), vocabulary.token_of(0)
        (0, 1, 'a')
        """
        if not isinstance(token, str):
            raise TypeError(f"token must be a string, not {token!r}")
        return self._ids.get(token, self.unk_id)

    def token_of(self, id: int) -> str:
        """The token that has this id."""
        return self.decode([checks.integer("id", id)])

    def encode(self, text: str) -> list[int]:
        known, unknown = self._ordinary, self.unk_id
        return [known.get(token, unknown) for token in text.split()]

    def decode(self, ids: Iterable[int]) -> str:
        try:
            return " ".join(self._tokens[int(i)] for i in ids)
        except KeyError as error:
            raise ValueError(f"the vocabulary has no id {error}") from None

    def morphemes(self, separator: str) -> "Morphemes":
        """Splits every token on `separator`, for `bucketed(..., morphemes=)`."""
        if not separator:
            raise ValueError("the separator must not be empty")
        parts = {i: [p for p in token.split(separator) if p] or [token] for token, i in self._ordinary.items()}
        smaller = Vocabulary._from_counts(Counter(part for split in parts.values() for part in split), 1, None)
        table = np.full((len(self), max(map(len, parts.values()), default=1)), -1, np.int32)
        table[:, 0] = smaller.unk_id
        table[[self.pad_id, self.bos_id, self.eos_id], 0] = smaller.pad_id, smaller.bos_id, smaller.eos_id
        for i, split in parts.items():
            table[i, : len(split)] = [smaller._ordinary.get(part, smaller.unk_id) for part in split]
        return Morphemes(smaller, table)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self):,} ids)"


def saved_form(vocabulary: Vocabulary) -> bytes:
    return "".join(f"{token}\t{i}\n" for i, token in vocabulary._tokens.items()).encode()


def word_continues(vocabulary: Vocabulary) -> Array:
    """For each id, whether its word goes on in the next token."""
    continues = np.zeros(len(vocabulary), bool)
    continues[[i for token, i in vocabulary._ordinary.items() if token.endswith("@@")]] = True
    return continues


@dataclass(frozen=True, eq=False)
class Morphemes:
    """`vocabulary` numbers the morphemes. Row i of `table` has token i's, then -1s."""

    vocabulary: Vocabulary
    table: Array

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.table)

    def of(self, ids: Array, used: Array, pad_id: int) -> tuple[Array, Array]:
        """Morpheme ids, and weights that sum to 1 over each used token."""
        ids = np.where(used, ids, 0)
        if ids.max() >= len(self.table):
            raise ValueError(f"the source holds the id {ids.max()}, but the vocabulary has {len(self.table)} ids")
        morphemes = self.table[ids]
        real = (morphemes >= 0) & used[..., None]
        weights = real / np.maximum(real.sum(axis=-1, keepdims=True), 1)
        return np.where(real, morphemes, np.int32(pad_id)), weights.astype(np.float32)
