"""Vocabularies for text that is already split into words or `@@` subwords."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.tables.block import TEXT, Fields
from jaxstream.sources.tables.extents import cut, open_tables, read_records, with_text
from jaxstream.storage.addresses import Paths, as_url
from jaxstream.storage.client import Store
from jaxstream.storage.folder import Folder
from jaxstream.tokenizing.textfiles import text_files
from jaxstream.tokenizing.vocabfiles import MAX_VOCABULARY, NUMBERS, read_vocabulary

# Our own name for each special token, then the names that other tools use, in any letter case.
_SPECIAL = {
    "pad": ("<pad>", "-emp-", "-pad-", "[pad]", "<blank>"),
    "bos": ("<bos>", "<s>", "-bos-", "<sos>", "[bos]"),
    "eos": ("<eos>", "-eod-", "</s>", "<eod>", "-eos-", "[eos]", "<|endoftext|>"),
    "unk": ("<unk>", "-unk-", "[unk]"),
}

log = logging.getLogger("jaxstream")


class Vocabulary:
    """Gives an id to each token of a text that is already split at ASCII spaces, into words or `@@` subwords.

    Make one from a dict, from text files with `build`, or from a saved file with `load`, and pass it to `prepare` as
    the tokenizer. `len(vocabulary)` is the size of an embedding table, and `token in vocabulary` says whether a token
    has an id of its own.

    There are always four special tokens. Each is found by its usual names, such as `<eos>`, `</s>` or `[EOS]`, in any
    letter case, and one that is missing is added after the largest id.

    Args:
        ids: Each token's id, from 0 to `2**26`. The ids may have gaps, but no two tokens may share one.
        special: The tokens for the roles `"pad"`, `"bos"`, `"eos"` and `"unk"`, where they have unusual names.

    Attributes:
        pad_id: The id that fills unused slots.
        bos_id: The id that starts a sequence.
        eos_id: The id that ends a sequence.
        unk_id: The id of every token that the vocabulary lacks.

    Examples:
        >>> vocabulary = js.Vocabulary({"a": 0, "-UNK-": 1})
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
        self.pad_id = found["pad"]
        self.bos_id = found["bos"]
        self.eos_id = found["eos"]
        self.unk_id = found["unk"]
        self._tokens = {i: token for token, i in sorted(self._ids.items(), key=lambda item: item[1])}
        self._ordinary = {_as_bytes(token): i for token, i in self._ids.items() if i not in found.values()}

    @classmethod
    def build(
        cls,
        paths: Paths,
        *,
        min_count: int = 1,
        max_size: int | None = None,
        max_lines: int | None = None,
        format: str | None = None,
        fields: tuple[str | int, ...] | None = None,
        skip_missing: bool = False,
        sort: bool = True,
        store: Store | None = None,
    ) -> "Vocabulary":
        """Makes a vocabulary of the tokens in text files, in one pass that holds a count for each distinct token.

        The ids 0 to 3 are `<pad>`, `<bos>`, `<eos>` and `<unk>`. The other tokens follow from the most frequent to the
        least, with ties in the order of their text, so the same text always gives the same ids.

        Args:
            paths: A file, folder, glob or URL, or a list of them, of any kind that `prepare` reads.
            min_count: Tokens that occur fewer times than this are left out.
            max_size: The most ids to give, the four special tokens included. The rarest tokens are left out.
            max_lines: Stops counting after this many lines or records.
            format: How to read the files, as in `prepare`. By default each file's ending decides.
            fields: The keys or columns whose text is counted. The default is `"text"`.
            skip_missing: Passes over records that have no text, with a warning. Otherwise such a record is an error.
            sort: Reads the files in the order of their names, and not as given. It matters only with `max_lines`.
            store: How to reach remote files.

        Raises:
            DataError: A file cannot be read as text of its format. The message says where.

        Examples:
            >>> _ = (folder / "train.txt").write_text("the cat saw the dog")
            >>> js.Vocabulary.build(folder / "train.txt", max_size=6).encode("the cat saw")
            [4, 5, 3]
        """
        checks.integer("min_count", min_count)
        max_size = None if max_size is None else checks.integer("max_size", max_size, len(_SPECIAL))
        max_lines = None if max_lines is None else checks.integer("max_lines", max_lines, 1)
        wanted = Fields((fields,) if isinstance(fields, str | int) else tuple(fields or [TEXT]))
        tables = open_tables(list(text_files(paths, store or Store(), sort)), format, wanted)
        counts: Counter[bytes] = Counter()
        skipped = 0
        for records in read_records(cut(tables, checks.LIMIT), wanted, max_lines):
            usable = with_text(records, wanted.required, skip_missing)
            skipped += len(records) - len(usable)
            for field in wanted.required:
                counts.update(_words(" ".join(usable.columns[field])))
        if skipped:
            log.warning("%d records with no text were not counted in the vocabulary", skipped)
        return cls._from_counts({word.decode(): count for word, count in counts.items()}, min_count, max_size)

    @classmethod
    def _from_counts(cls, counts: Mapping[str, int], min_count: int, max_size: int | None) -> "Vocabulary":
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
        """Reads a vocabulary file, and gives each token the id that the file's own tool gives it.

        The first line decides which of three kinds the file is:

        - Lines of `token<TAB>id`, as `save` writes them. A special token may have its role in a third column.
        - One token a line, as in BERT's `vocab.txt`. The ids count the lines from 0, and `[CLS]` and `[SEP]` are BOS
          and EOS.
        - Lines of `token count`, as in fairseq's `dict.txt`. The ids 0 to 3 are `<s>`, `<pad>`, `</s>` and `<unk>`, and
          the file's tokens follow in their order.

        Args:
            path: The file or its URL. It must be UTF-8, and may be compressed.
            special: The tokens for the roles `"pad"`, `"bos"`, `"eos"` and `"unk"`, where they have unusual names.
            numbers: Whether the file's numbers are `"ids"` or `"counts"`. By default they are ids after a tab, and
                counts after a space, and a file whose numbers look like the other kind is refused.
            store: How to reach a remote file.

        Raises:
            DataError: A line does not fit the file's kind, or repeats a token or an id. The message names the line.

        Examples:
            >>> _ = (folder / "dict.txt").write_text("the 900")
            >>> js.Vocabulary.load(folder / "dict.txt").encode("the cat")
            [4, 3]
        """
        ids, implied = read_vocabulary(path, numbers and checks.choice("numbers", numbers, NUMBERS), store)
        return cls(ids, special={**implied, **(special or {})})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the vocabulary as lines of `token<TAB>id`, for `load`. The file appears whole or not at all.

        A special token that `load` would not know by its name gets its role, such as `eos`, in a third column.

        Args:
            path: The file or URL to write. A file that is there is replaced.
        """
        folder, _, name = as_url(path).rpartition("/")
        for token in self._ids:
            if not token or token.strip(" ") != token or "\t" in token or "\n" in token:
                raise ValueError(f"the token {token!r} cannot be written on a line of a vocabulary; leave it out")
        Folder(folder, Store()).write(name, listing(self, with_roles=True))

    def __len__(self) -> int:
        """Returns one more than the largest id, which is the size of an embedding table."""
        return next(reversed(self._tokens)) + 1

    def __contains__(self, token: str) -> bool:
        return token in self._ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._ids == other._ids and role_tokens(self) == role_tokens(other)

    def id_of(self, token: str) -> int:
        """Returns the id of one token, or `unk_id` if the vocabulary lacks it.

        Args:
            token: The token. Unlike in `encode`, a special token gives its own id.

        Examples:
            >>> vocabulary = js.Vocabulary({"a": 0, "<unk>": 1})
            >>> vocabulary.id_of("a"), vocabulary.id_of("b"), vocabulary.token_of(0)
            (0, 1, 'a')
        """
        if not isinstance(token, str):
            raise TypeError(f"token must be a string, not {token!r}")
        return self._ids.get(token, self.unk_id)

    def token_of(self, id: int) -> str:
        """Returns the token that has an id.

        Args:
            id: The id.

        Raises:
            ValueError: No token has that id.
        """
        return self.decode([checks.integer("id", id)])

    def encode(self, text: str) -> list[int]:
        """Splits a text into tokens, and returns the id of each. Neither BOS nor EOS is added.

        Only ASCII spaces, tabs and line breaks split, as in word aligners. A no-break space is part of its token.

        Args:
            text: The text. A token that the vocabulary lacks becomes `unk_id`. So does a special token, so that a text
                that mentions `<eos>` does not end its document there.
        """
        return encoder(self, ())(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the tokens of some ids, special ones included, joined by spaces.

        Args:
            ids: The ids, as a list or a one-dimensional array.

        Raises:
            ValueError: No token has one of the ids.
        """
        try:
            return " ".join(self._tokens[int(i)] for i in ids)
        except KeyError as error:
            raise ValueError(f"the vocabulary has no id {error}") from None

    def morphemes(self, separator: str) -> "Morphemes":
        """Splits every token into morphemes, for a model that embeds a word as the mean of its parts.

        An unknown word has one unknown part, so build the vocabulary without `min_count` or `max_size`.

        Args:
            separator: The text that stands between a token's morphemes, such as `"|"` in `"walk|ed"`.

        Returns:
            What `bucketed` takes as `morphemes`. Its attribute `vocabulary` numbers the morphemes, and its `width` is
                the most that any token has.

        Examples:
            >>> morphemes = js.Vocabulary({"walk|ed": 0, "walk|s": 1}).morphemes("|")
            >>> morphemes.vocabulary.encode("walk ed s"), morphemes.width
            ([4, 5, 6], 2)
        """
        if not separator:
            raise ValueError("the separator must not be empty")
        tokens = {i: self._tokens[i] for i in self._ordinary.values()}
        parts = {i: [part for part in token.split(separator) if part] or [token] for i, token in tokens.items()}
        smaller = Vocabulary._from_counts(Counter(part for split in parts.values() for part in split), 1, None)
        table = np.full((len(self), max(map(len, parts.values()), default=1)), -1, np.int32)
        table[:, 0] = smaller.unk_id
        table[[self.pad_id, self.bos_id, self.eos_id], 0] = smaller.pad_id, smaller.bos_id, smaller.eos_id
        for i, split in parts.items():
            table[i, : len(split)] = [smaller._ordinary.get(_as_bytes(part), smaller.unk_id) for part in split]
        return Morphemes(smaller, table)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self):,} ids)"


def _as_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _words(text: str) -> list[bytes]:
    """Unlike a string, bytes are split at ASCII spaces alone."""
    return _as_bytes(text).split()


def encoder(vocabulary: Vocabulary, special: Collection[str]) -> Callable[[str], list[int]]:
    """Returns a function from a text to its ids, in which only these `special` tokens get their own."""
    known = vocabulary._ordinary
    if special:
        known = known | {_as_bytes(token): vocabulary.id_of(token) for token in special}
    unknown = vocabulary.unk_id
    return lambda text: [known.get(word, unknown) for word in _words(text)]


def role_tokens(vocabulary: Vocabulary) -> dict[str, str]:
    """Returns the token of each of the four roles."""
    return {role: vocabulary._tokens[getattr(vocabulary, f"{role}_id")] for role in _SPECIAL}


def listing(vocabulary: Vocabulary, with_roles: bool) -> bytes:
    """Returns the lines of `token<TAB>id`. With roles, each that its token's name does not imply is added."""
    unusual: dict[str, list[str]] = {}
    if with_roles:
        implied = role_tokens(Vocabulary(vocabulary._ids))
        for role, token in role_tokens(vocabulary).items():
            if token != implied[role]:
                unusual.setdefault(token, []).append(role)
    columns = {token: "\t" + " ".join(roles) for token, roles in unusual.items()}
    return "".join(f"{token}\t{i}{columns.get(token, '')}\n" for i, token in vocabulary._tokens.items()).encode()


def word_continues(vocabulary: Vocabulary) -> Array:
    """Returns, for each id, whether its word goes on in the next token."""
    continues = np.zeros(len(vocabulary), bool)
    continues[[i for token, i in vocabulary._ordinary.items() if token.endswith(b"@@")]] = True
    return continues


@dataclass(frozen=True, eq=False)
class Morphemes:
    """The morphemes of each token of a vocabulary, as `Vocabulary.morphemes` finds them.

    Attributes:
        vocabulary: The morphemes' own vocabulary.
        table: Row i has the ids of token i's morphemes, and then -1 in each unused place.
    """

    vocabulary: Vocabulary
    table: Array

    @property
    def width(self) -> int:
        """The most morphemes that any token has."""
        return self.table.shape[1]

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.table)

    def of(self, ids: Array, used: Array, pad_id: int) -> tuple[Array, Array]:
        """Returns morpheme ids, and weights that sum to 1 over each used token."""
        ids = np.where(used, ids, 0)
        if ids.max() >= len(self.table):
            raise ValueError(f"the source holds the id {ids.max()}, but the vocabulary has {len(self.table)} ids")
        morphemes = self.table[ids]
        real = (morphemes >= 0) & used[..., None]
        weights = real / np.maximum(real.sum(axis=-1, keepdims=True), 1)
        return np.where(real, morphemes, np.int32(pad_id)), weights.astype(np.float32)
