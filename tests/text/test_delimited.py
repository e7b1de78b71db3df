"""CSV and TSV files as spreadsheets and people write them, through `prepare` and through `records`."""

import csv
import gzip
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.sources.tables import block
from tests.support import column
from tests.text.test_prepare import SAVED_AS, prepared, texts

ROWS = [["id", "text", "score"], [1, 'say "hi", then\ngo', 0.5], [2, "tab\there; é", 1.5], [3, "", 2], [4, "text", 3]]
RECORDS = [dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]
FILES = [("x.csv", ","), ("x.CSV", ";"), ("x.tsv", "\t"), ("x.csv", "\t"), ("x.csv", "|")]


def table(rows, **options):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n", **options}).writerows(rows)
    return stream.getvalue().encode()


def variants(mark):
    clean = table(ROWS, delimiter=mark)
    joined = table(ROWS[:3], delimiter=mark), table([ROWS[0], *ROWS[3:]], delimiter=mark, quoting=csv.QUOTE_ALL)
    return [
        *(saved(clean) for saved in SAVED_AS),
        b"Reviews\n" + clean,
        b'"Reviews" of 2024, by town\n\n' + clean,
        table([["Reviews", "", ""], ["", "", ""], ["Exported", "", ""]], delimiter=mark) + clean,
        table([["Review", "", "Rating"]], delimiter=mark) + clean,
        b"# exported, by a tool; on Monday, at 9\n#\n" + clean,
        f"sep={mark}\r\n".encode() + clean,
        f'\ufeff"sep={mark}"\n'.encode() + clean,
        clean.replace(b"\n", b"\r"),
        table(ROWS, delimiter=mark, lineterminator="\r\r\n"),
        b"".join(joined),
        b"".join(b"\xef\xbb\xbf" + part for part in joined),
        table([*ROWS[:2], [], ["", ""], *ROWS[2:], ["", "", ""]], delimiter=mark),
        table([[*row, ""] for row in ROWS], delimiter=mark),
    ]


@pytest.mark.parametrize(("name", "mark"), FILES)
def test_a_variant_gives_what_the_clean_file_does(tmp_path, name, mark):
    for number, data in enumerate(variants(mark)):
        assert texts(prepared(tmp_path, f"{number}{name}", data)) == [record["text"] for record in RECORDS], data
        assert list(js.records(tmp_path / f"{number}{name}")) == RECORDS, data


CELLS = st.text('a é"\n,;\t#', max_size=5).map("x{}".format)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=8), st.sampled_from(["\n", "\r\n"]), st.integers(1, 30))
def test_a_row_is_the_same_wherever_its_group_starts(tmp_path_factory, monkeypatch, rows, end, size):
    monkeypatch.setattr(block, "BATCH", size)
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_bytes(table([["a", "b"], *rows], lineterminator=end))
    read = js.records(path, columns=["a", "b"])
    assert [tuple(read[i].values()) for i in reversed(range(len(read)))] == rows[::-1]


def test_a_table_as_people_type_it(tmp_path):
    assert texts(prepared(tmp_path, "x.csv", b'ID, Body\n1, "a, b"\n  \n2, c\n', field="body")) == ["a, b", "c"]
    assert texts(prepared(tmp_path, "x.csv", b'body\n a\n""\nbody\n', field="body")) == [" a", "", "body"]
    assert texts(prepared(tmp_path, "x.csv", b"#,text\n1,# a\n")) == ["# a"]
    assert texts(prepared(tmp_path, "x.csv", b"Text\nid;text\n1;a\n")) == ["a"]
    assert not len(prepared(tmp_path, "x.csv", b"id,body\n", field="body"))
    (tmp_path / "a.csv").write_text(",x;y\n0,1\n")
    assert list(js.records(tmp_path / "a.csv")) == [{"0": 0, "x;y": 1}]
    assert texts(prepared(tmp_path, "x.csv", b"text\na\nb;text\nc\n")) == ["a", "b;text", "c"]
    assert texts(prepared(tmp_path, "x.tsv", b"Title\n# a\t\nb\tc\nd\te\n", field=0)) == ["# a", "b", "d"]
    (tmp_path / "b.csv").write_text("x;y\n1,5;2\n0,25;3\n")
    assert list(js.records(tmp_path / "b.csv")) == [{"x": 1.5, "y": 2}, {"x": 0.25, "y": 3}]


@pytest.mark.parametrize(
    ("mark", "cells", "values"),
    [
        (",", ["1,234.5", "2,000", "3"], [1234.5, 2000, 3]),
        (";", ["1.234,5", "2.000", "0,25"], [1234.5, 2000, 0.25]),
        ("\t", ["1\xa0234,5", "0,25"], [1234.5, 0.25]),
        (",", ["1,234", "5"], ["1,234", "5"]),
        ("\t", ["0,5", "7"], ["0,5", "7"]),
        (";", ["1,5", "2.5"], [1.5, 2.5]),
    ],
)
def test_numbers_as_a_locale_writes_them_unless_they_could_mean_another_thing(tmp_path, mark, cells, values):
    (tmp_path / "a.csv").write_bytes(table([["n", "x"], *enumerate(cells)], delimiter=mark))
    assert column(js.records(tmp_path / "a.csv").batch(1)) == values


def test_a_table_is_read_as_lines_only_if_that_is_asked_for(tmp_path, caplog):
    assert texts(prepared(tmp_path, "x.csv", b"id,text\n1,a\n")) == ["a"]
    assert "a" in js.Vocabulary.build(tmp_path / "x.csv") and "id,text" not in js.Vocabulary.build(tmp_path / "x.csv")
    assert texts(prepared(tmp_path, "x.csv", b"id,text\n1,a\n", format="lines")) == ["id,text", "1,a"]
    assert not caplog.records
    with pytest.raises(js.DataError, match=r"no column 'text'; it has \['id', 'kind'\]"):
        prepared(tmp_path, "x.csv", b"id,kind\n1,text\n2,code\n")


@pytest.mark.parametrize(("name", "format"), [("x.tsv", None), ("x.tsv", "plain-tsv"), ("x.csv", None)])
def test_columns_go_by_number_where_there_is_no_header(tmp_path, name, format):
    data = b"1\tone\n2\ttwo\n1\tone\n"
    assert texts(prepared(tmp_path, name, data, field=1, format=format)) == ["one", "two", "one"]
    assert js.records(tmp_path / name, columns=[1, 0], format=format)[0] == {"1": "one", "0": 1}
    with pytest.raises(js.DataError, match=r"no column 'text'.*field=1"):
        prepared(tmp_path, name, data, format=format)
    with pytest.raises(js.DataError, match="no column 2"):
        prepared(tmp_path, name, data, field=2, format=format)
    (tmp_path / name).write_text("1\t0.5\n2\t1.5\n")
    with pytest.raises(js.DataError, match=r"has no header.*columns=\[0, 1\]"):
        js.records(tmp_path / name, format=format)


def test_quotes_that_are_ordinary_text(tmp_path):
    data = b'id\tbody\n1\t"Hi," she said\n'
    with pytest.raises(js.DataError, match=r"line 2 is not a well-quoted row.*plain-tsv"):
        prepared(tmp_path, "x.tsv", data, field="body")
    assert texts(prepared(tmp_path, "x.tsv", data, field="body", format="plain-tsv")) == ['"Hi," she said']


def test_a_stray_pair_of_quotes_joins_no_rows(tmp_path):
    data = b'id\ttext\n1\t"Well\n2\tno\n3\tit is 5"\n4\tend\n'
    for read in (lambda: prepared(tmp_path, "x.tsv", data), lambda: js.records(tmp_path / "x.tsv")):
        with pytest.raises(ValueError, match=r"line 2 opens a quote.*3 whole rows.*plain-tsv.*stray-quotes"):
            read()
        with js.allow("stray-quotes"):
            assert len(allowed := read()) == 2
    assert allowed[0]["id"] == 1
    with pytest.raises(ValueError, match="stray-quotes"):
        js.records(tmp_path / "x.tsv")
    assert texts(prepared(tmp_path, "x.tsv", data, format="plain-tsv")) == ['"Well', "no", 'it is 5"', "end"]
    assert texts(prepared(tmp_path, "x.tsv", b'id\ttext\n1\t"a\n\tb\nc"\n2\t"d\n\n"\n')) == ["a\n\tb\nc", "d\n\n"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"text,text\n", "two columns named 'text'"),
        (b'id,text\n1,"a\nb"\n2,c,d\n3,e\n', "line 4 has 3 cells, and the header has 2"),
        (b"id,text\r1,a\r2\r3,b\r", "line 3 has 1 cells"),
        (b'id,text\n1,"never closed\n2,b\n', "line 2 is not a well-quoted row"),
        (b"id,text\n1,a\n2,caf\xe9\n", r"line 3 is not UTF-8 \(byte 0xe9\)"),
        ("id,text\n1,a\n".encode("utf-16"), "UTF-16"),
    ],
    ids=range(6),
)
def test_a_broken_table_names_its_line(tmp_path, data, message):
    for read in (lambda: prepared(tmp_path, "x.csv", data), lambda: js.records(tmp_path / "x.csv")):
        with pytest.raises(js.DataError, match=message):
            read()


@pytest.mark.parametrize(("name", "end"), [("a.csv", "\r"), ("a.csv.gz", "\n")])
def test_a_table_is_streamed(tmp_path, name, end):
    data = table([["text", "other"], *[["a", "x" * 10_000]] * 3000], lineterminator=end)
    (tmp_path / name).write_bytes(gzip.compress(data, 1) if name.endswith("gz") else data)
    tracemalloc.start()
    try:
        assert len(js.prepare(tmp_path / name, tmp_path / "out", progress=False, workers=1)) == 3000
        assert tracemalloc.get_traced_memory()[1] < len(data) / 2
    finally:
        tracemalloc.stop()


def test_the_groups_of_a_block_shuffle_do_not_depend_on_quotes_or_line_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(block, "BATCH", 40)
    rows = [["x", "y"], *([i, "a" * (i % 5)] for i in range(60))]
    (tmp_path / "a.csv").write_bytes(table(rows))
    (tmp_path / "b.csv").write_bytes(table(rows, lineterminator="\r\n", quoting=csv.QUOTE_ALL, delimiter=";"))
    one, other = (column(js.records(tmp_path / f"{n}.csv").shuffle_blocks(0, streams=2).batch(2)) for n in "ab")
    assert one == other and sorted(one) == list(range(60)) != one
