import json
import sys

import pytest

import jaxstream as js
from tests.support import command
from tests.text.test_prepare import word_level_tokenizer

RUN = """
import jaxstream as js
web, book, words = (js.open_tokens(name) for name in ("web", "book", "words"))
sources = {"web": js.windows(web, 16).shuffle(0).repeat(), "book": js.packed(book, 16, overlong="truncate").repeat()}
rows = js.mix(sources, {"web": 3, "book": 1}, schedule={50: {"web": 1, "book": 1}}, batch_size=4)
batches = rows.batch(4)
pairs = js.bucketed(words, words, batch_size=2, boundaries=[2, 4], overlong="drop")
tokenized = js.windows(js.open_tokens("tokenized"), 4).batch(1)
def drawn():
    return js.records(range(9)).sample(js.RandomSampler(9, replacement=True)).repeat(9).batch(4, drop_remainder=True)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    texts = {
        "web": "".join(f"page {i:04d}\n" for i in range(800)),
        "book": "\x1b[31mred\x07\u202e\n" + "x" * 19,
        "words": "a b\nb\na a a a a\n",
    }
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text)
        js.prepare(
            f"{name}.txt",
            name,
            tokenizer=js.Vocabulary.build("words.txt") if name == "words" else "bytes",
            progress=False,
        )
    js.prepare("words.txt", "tokenized", tokenizer=word_level_tokenizer(tmp_path / "t.json"), progress=False)
    (tmp_path / "my_run.py").write_text(RUN)
    yield
    sys.modules.pop("my_run", None)


def as_json(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def test_explain_shows_text_and_never_acts_on_it():
    (place, *_) = as_json("find", "my_run:batches", "--source", "book", "--document", 0, "--steps", 9)["found"]
    shown = command("explain", "my_run:batches", "--step", place["step"]).stdout
    assert r"\x1b[31mred\x07\u202e<eos>" in shown and "source web" in shown and shown.replace("\n", "").isprintable()
    (row,) = as_json("explain", "my_run.py:batches", "--step", place["step"], "--row", place["row"])["rows"]
    assert (row["source"], row["epoch"], row["spans"][0]["text"]) == ("book", 0, "\x1b[31mred\x07\u202e<eos>")
    assert row["spans"][0]["files"][0].endswith(".tokens.npy")


def test_explain_decodes_with_the_corpuss_own_tokenizer():
    assert [span["text"] for span in as_json("explain", "my_run:pairs", "--step", 1)["rows"][0]["spans"]] == ["a b"] * 2
    assert as_json("explain", "my_run:tokenized", "--step", 0)["rows"][0]["spans"][0]["text"] == "a b </s>"
    assert "record" in command("explain", "my_run:drawn", "--step", 0).stdout


def test_explain_gives_the_lines_of_a_streams_row(tmp_path):
    (tmp_path / "pages.txt").write_text("".join(f"page {line}\n" for line in range(1, 100)))
    (tmp_path / "raw.py").write_text(
        "import jaxstream as js\n"
        "batches = js.packed(js.stream('pages.txt', tokenizer='bytes', seed=0, streams=1), 32).batch(2)"
    )
    explain = ("explain", "raw.py:batches", "--step", 0, "--row", 1)
    (row,) = as_json(*explain)["rows"]
    lines = [int(span["where"].rpartition("line ")[2]) for span in row["spans"]]
    assert [span["text"].removesuffix("<eos>") for span in row["spans"]] == [f"page {line}" for line in lines]
    assert f"pages.txt, line {lines[0]}\n" in command(*explain).stdout


def test_explain_marks_trained_tokens_and_shows_kept_fields(tmp_path):
    records = [{"q": "ask ", "text": f"yes {i}", "url": f"\x1b/{i}"} for i in range(4)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    js.prepare("a.jsonl", "tuned", prompt_field="q", keep="url", progress=False)
    (tmp_path / "tune.py").write_text(
        "import jaxstream as js\nbatches = js.windows(js.open_tokens('tuned').split([1, 1])[1], 20).batch(1)"
    )
    shown = command("explain", "tune.py:batches", "--step", 0).stdout.splitlines()
    assert shown[2:4] == ['    url="\\u001b/2"', "    ask \u27e6yes 2<eos>\u27e7"]
    assert "ask \u27e6ye\u27e7... (8 more" in command("explain", "tune.py:batches", "--step", 0, "--chars", 6).stdout
    span = as_json("explain", "tune.py:batches", "--step", 0)["rows"][0]["spans"][1]
    assert (span["kept"], span["trained"]) == ({"url": "\x1b/3"}, [False] * 4 + [True] * 6)
    assert "\u27e6" not in command("explain", "my_run:batches", "--step", 0).stdout


def test_find_says_when_it_scans():
    assert "scanned" in command("find", "my_run:drawn", "--document", 3).stdout
    assert "scanned" not in command("find", "my_run:pairs", "--document", 1).stdout


def test_plan_counts_what_the_run_will_see(tmp_path):
    report = as_json("plan", "my_run:batches", "--steps", 100, "--plot", "plan.png")
    web, book = report["sources"]
    assert (web["epochs"], book["epochs"]) == (250 / 500, 150 / 2)
    assert (web["steps_per_epoch"], book["tokens"], book["fill"]) == (200, 75 * 28, 28 / 32)
    assert book["lost"] == {"documents truncated": 1, "targets lost": 3}
    assert report["warnings"] == ["source book is seen 75.0 times"] and report["shapes"][0]["inputs"] == [4, 16]
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    shown = command("plan", "my_run:pairs", "--steps", 9).stdout
    assert "1 records dropped" in shown and "ends after 2 steps" in shown and "41.67%" in shown
    assert "leaves out 1 rows" in command("plan", "my_run:drawn").stdout


def test_plan_reads_no_tokens(monkeypatch):
    from jaxstream.storage.column import Column

    def guarded(method):
        return lambda self, part: pytest.fail("read tokens") if ".tokens." in self.file.url else method(self, part)

    for name in ("take", "__getitem__"):
        monkeypatch.setattr(Column, name, guarded(getattr(Column, name)))
    assert as_json("plan", "my_run:batches", "--steps", 10**9)["steps"] == 10**9


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["plan", "my_run:batches"], 2, "give --steps"),
        (["plan", "my_run:rows"], 2, "must be batches"),
        (["plan", "my_run:nothing"], 2, "no name 'nothing'"),
        (["plan", "my_run"], 2, "module:name"),
        (["explain", "my_run:pairs", "--step", 5], 1, "step 5 is out of range"),
        (["info", "nowhere"], 1, "nowhere does not exist"),
    ],
)
def test_mistakes_get_a_message(arguments, code, message):
    assert message in command(*arguments, code=code).output


DOUBTFUL = """
import itertools, jaxstream as js
class Rotating:
    passes = itertools.count()
    def __iter__(self):
        return iter([next(self.passes) % 3])
batches = js.records(range(3)).sample(Rotating()).batch(1)
"""


@pytest.mark.parametrize("arguments", [["plan"], ["explain", "--step", 0], ["find", "--document", 0]])
def test_allow_lifts_a_refusal_in_the_users_module_for_one_command(tmp_path, arguments):
    (tmp_path / "doubtful.py").write_text(DOUBTFUL)
    arguments = [*arguments, "doubtful.py:batches"]
    command(*arguments, "--allow", "leak", "--allow", "frozen-sampler")
    command("plan", "nothing", "--allow", "frozen-sampler", code=2)
    said = command(*arguments, "--allow", "leak", code=1).output
    assert said.rstrip().endswith("pass --allow frozen-sampler") and "js.allow" not in said
    assert "'frozen-sampler'" in command(*arguments, "--allow", "frozen", code=2).output


def test_allow_covers_prepare(tmp_path):
    (tmp_path / "both").mkdir()
    for name in ("train", "validation"):
        (tmp_path / "both" / f"{name}-0.txt").write_text("some text\n")
    assert command("prepare", "both", "-o", "out", code=1).output.rstrip().endswith("--allow mixed-splits")
    command("prepare", "both", "-o", "out", "--allow", "mixed-splits")
    assert len(js.open_tokens("out")) == 2
