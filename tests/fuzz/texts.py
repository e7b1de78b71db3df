"""Vocabularies, alignments, and the records that `prepare` takes text from."""

import csv
import gzip
import io
import json
import re
from collections import Counter

import jaxstream as js
from tests.fuzz import damage
from tests.fuzz.case import REFUSED, plainly

WORDS = ["the", "caf\xe9", "5", "walk@@", "#", "\u2028"]
SPECIAL = ("<pad>", "<bos>", "<eos>", "<unk>")


def lines_of(data):
    return [line.removesuffix("\r") for line in data.decode("utf-8-sig").split("\n" if b"\n" in data else "\r")]


def _numbered(data, separator):
    pairs = [line.rstrip().rsplit(separator, 1) for line in lines_of(data) if line.strip()]
    return [(token.strip(" "), int(number)) for token, number in pairs]


def _ids(data):
    """A special token may have its role in a third column."""
    return _numbered(re.sub(rb"(?m)(?<=[0-9])\t(?:(?:pad|bos|eos|unk) ?)+$", b"", data), "\t")


def _counts(data):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *(token for token, _ in _numbered(data, " "))]
    return [(token, id) for id, token in enumerate(tokens)]


def _tokens(data):
    tokens = "\n".join(line.strip(" \t") for line in lines_of(data)).rstrip("\n").split("\n")
    return [(token, id) for id, token in enumerate(tokens)]


def _entries(data):
    """The first line says which kind of file it is."""
    first = next(line for line in lines_of(data) if line.strip()).strip(" \t")
    return (_ids if "\t" in first else _counts if " " in first else _tokens)(data)


def _check_vocabulary(case, name, data, oracle):
    def agrees():
        """Only special tokens may have been added, and a saved copy must load the same."""
        vocabulary.save(case.folder / "again.tsv")
        again = dict(_ids((case.folder / "again.tsv").read_bytes()))
        loaded = js.Vocabulary.load(case.folder / "again.tsv", numbers="ids")
        same = all(vocabulary.id_of(token) == loaded.id_of(token) == id for token, id in oracle(data))
        return same and again.keys() - dict(oracle(data)).keys() <= set(SPECIAL)

    case.write({name: data})
    if (vocabulary := case.attempt(lambda: js.Vocabulary.load(case.folder / name), [name])) is not REFUSED:
        case.expect(lambda: plainly(agrees), [], True)


def _vocabulary(case, lines):
    sound = "".join(f"{line}\n" for line in lines).encode()
    if case.random.random() < 0.1:
        data = case.damaged(gzip.compress(sound, mtime=0), damage.anywhere)
        _check_vocabulary(case, "a.txt.gz", data, lambda data: _entries(gzip.decompress(data)))
    else:
        _check_vocabulary(case, "a.txt", case.damaged(sound, *damage.TEXT), _entries)


def vocabulary_ids(case):
    _vocabulary(case, [f"{token}\t{id}" for id, token in enumerate([*WORDS, *SPECIAL])])


def vocabulary_counts(case):
    _vocabulary(case, [f"{token} {900 // rank}" for rank, token in enumerate(WORDS, 1)])


def vocabulary_tokens(case):
    _vocabulary(case, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])


def alignments(case):
    sources, targets = [3, 1, 2, 12], [2, 2, 1, 3]

    def oracle(data):
        lines, rows = lines_of(data), []
        assert not "".join(lines[4:]).strip()
        for line, source, target in zip(lines[:4], sources, targets, strict=True):
            links = [[int(number) for number in re.split("[-?pP]", link)] for link in line.split()]
            assert all(one < source and other < target for one, other in links)
            rows.append([min((one for one, other in links if other == word), default=-1) for word in range(target)])
        return rows

    def read():
        options = {"dtype": "uint8", "eos_id": 2}
        sides = (js.open_tokens(case.folder / name, **options) for name in ("source.bin", "target.bin"))
        batch = js.bucketed(*sides, batch_size=4, boundaries=[16], bos_id=1, alignments=case.folder / "links")[0]
        rows = dict(zip(batch["index"].tolist(), batch["alignments"].tolist(), strict=True))
        return [rows[pair][:length] for pair, length in enumerate(targets)]

    data = case.damaged(b"0-0 2-1 1-1\n0?1\n\n11-0 3p2\n", *damage.TEXT)
    for name, lengths in (("source.bin", sources), ("target.bin", targets)):
        case.write({name: b"".join(b"\5" * length + b"\2" for length in lengths), "links": data})
    case.expect(read, ["/links"], plainly(oracle, data))


def from_csv(data, mark=","):
    """The header is the first row that has the column `text`, and may come again. In a lone column, commas are text."""
    rows = csv.reader(io.StringIO(data.decode("utf-8-sig").replace("\r\n", "\n"), newline=""), delimiter=mark)
    rows = [row for row in rows if "".join(row).strip()]
    if not rows:
        return []
    first = next(number for number, row in enumerate(rows) if "text" in [name.strip().lower() for name in row])
    names = [name.strip().lower() for name in rows[first]]
    if mark == "," and len(names) == 1 < max(map(len, rows)):
        return from_csv(data, ";")
    return [dict(zip(names, row, strict=False)) for row in rows[first + 1 :] if row != rows[first]]


def from_json(data):
    if data.decode("utf-8-sig").lstrip().startswith("["):
        return json.loads(data.decode("utf-8-sig"))
    return [json.loads(line) for line in (line.removeprefix("\ufeff") for line in lines_of(data)) if line.strip()]


def text_records(case):
    """`Vocabulary.build` reads as `prepare` does, and writes nothing."""

    def words(records):
        """Only ASCII's spaces part them."""
        counts = Counter(word.decode() for record in records for word in record["text"].encode().split())
        return [*SPECIAL, *sorted(counts, key=lambda word: (-counts[word], word))]

    def built():
        vocabulary = js.Vocabulary.build(case.folder / name, fields=("text",))
        return [vocabulary.token_of(id) for id in range(len(vocabulary))]

    records = [{"id": 1, "text": "the caf\xe9"}, {"id": 22, "text": 'the "end", at last'}]
    name, sound, ways, oracle = case.random.choice(
        [
            ("a.json", json.dumps(records, indent=1), damage.JSON, from_json),
            ("a.jsonl", "\n".join(map(json.dumps, records)), damage.TEXT, from_json),
            ("a.csv", 'id,text\n1,the caf\xe9\n22,"the ""end"",\nat last"\n', damage.TEXT, from_csv),
        ]
    )
    case.write({name: (data := case.damaged(sound.encode(), *ways))})
    case.expect(built, [name], plainly(lambda: words(oracle(data))), words(records))


PARSERS = vocabulary_ids, vocabulary_counts, vocabulary_tokens, alignments, text_records
