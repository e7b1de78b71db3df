"""Runs the code of each page, top to bottom, in a folder that holds the files that the pages name.

`python` blocks are run, or saved if they start with "# name.py". `pycon` blocks are doctests. In `console` blocks,
each line after a command must be in its output, where "..." stands for anything. `py` blocks have tests of their own.
"""

import doctest
import json
import operator
import re
import runpy
import shlex
import shutil
import sys

import jax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from docs.tools.pictures import pictures
from jaxstream.cli import main
from tests.support import ROOT, command, finish, start_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_CODE = [page for page in PAGES if re.search("```(python|pycon|console)", page.read_text())]
WORDS = ["the", "river", "runs", "past", "a", "quiet", "town", "where", "people", "read", "old", "books"]

# The programs for clusters run on this machine's devices, and on local files in place of their buckets.
STAND_INS = {
    "jax.distributed.initialize()": "",
    '"gs://my-bucket/pages/*.parquet", tokenizer="openai-community/gpt2"': '"web.txt", tokenizer="bytes"',
    **{f"gs://my-bucket/{name}": "bucket" for name in ("web", "code", "math")},
}


def sentences(count, longest, salt=0):
    lengths = (2 + (i * i + 3 * i + salt) % longest for i in range(count))
    return [" ".join(WORDS[(i + j * j) % len(WORDS)] for j in range(n)) for i, n in enumerate(lengths)]


def lay_out(folder):
    files = {
        **{f"books/{name}.txt": sentences(60, 19, len(name)) for name in ("a", "bb", "ccc")},
        **{f"photos/{label}/{i}.JPG": [""] for label in ("cats", "dogs") for i in range(9)},
        "train.en": sentences(200, 13),
        "train.de": sentences(200, 13, 1),
        "web.txt": sentences(20_000, 61),
        "chat.jsonl": [json.dumps({"prompt": "go on: ", "completion": text}) for text in sentences(3000, 17)],
    }
    for name, lines in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    pq.write_table(pa.table({"id": range(99), "text": sentences(99, 5)}), folder / "table.parquet", row_group_size=9)
    js.write_tokens(folder / "bucket", [range(99_999)])


def run_console(block):
    for entry in block.split("$ ")[1:]:
        line, *expected = entry.splitlines()
        output = [" ".join(shown.split()) for shown in command(*shlex.split(line)[1:]).stdout.splitlines()]
        for wanted in expected:
            pattern = ".*".join(map(re.escape, " ".join(wanted.split()).split("...")))
            assert any(re.fullmatch(pattern, shown) for shown in output), "\n".join([wanted, "is not in", *output])


def run_page(page, folder):
    names = {"__name__": "page", "train_step": lambda *arrays: None}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "console":
            run_console(block)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(block, names, page.name, None, 0)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, clear_globs=False).failed
            names.update(example.globs)
        elif language == "python":
            if saved := re.match(r"# (\w+\.py)\n", block):
                (folder / saved[1]).write_text(block)
                continue
            for real, stand_in in STAND_INS.items():
                block = block.replace(real, stand_in)
            exec(compile(block, page.name, "exec"), names)
    sys.modules.pop("run", None)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with jax.set_mesh(None):  # Undoes a program's own mesh.
        yield tmp_path


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_runs(page, folder, caplog):
    run_page(page, folder)
    code = "".join(re.findall(r"(?s)```.*?```", page.read_text()))
    assert page.name == "troubleshooting.md" or "js.allow(" not in code
    assert page.name != "README.md" or not caplog.messages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if target.name == "reference.md" and anchor.startswith("jaxstream."):
            operator.attrgetter(anchor.removeprefix("jaxstream."))(js)
        elif target.name == "reference.md" and anchor.startswith("jaxstream-"):
            assert anchor.removeprefix("jaxstream-") in main.commands
        elif anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_quickstart_learns(folder, monkeypatch, capsys):
    program = ROOT / "examples/quickstart.py"
    assert f"```py\n{program.read_text()}```" in (ROOT / "docs/quickstart.md").read_text()
    monkeypatch.setattr(sys, "argv", [program.name, *map(str, PAGES[1:])])
    runpy.run_path(str(program), run_name="__main__")
    last = capsys.readouterr().out.splitlines()[2]
    assert last.startswith("step 60 ")
    assert float(last.split()[-1]) < 3  # A guess among 257 tokens loses 5.5.


def test_the_orbax_recipe_resumes_exactly(folder, capsys):
    def printed():
        run_page(ROOT / "docs/frameworks.md", folder)
        return capsys.readouterr().out.splitlines()

    first = printed()
    shutil.rmtree("checkpoints/60")
    assert printed() == first[2:]
    assert first[2].startswith("step 60 ")


def test_the_pictures_show_what_the_tutorial_gives():
    drawn = {path.name: path.read_text() for path in (ROOT / "docs/pictures").iterdir()}
    assert drawn == pictures(), "draw them again: python -m docs.tools.pictures"


def test_a_format_and_a_layout_are_each_one_new_file(tmp_path):
    page = (ROOT / "docs/contributing.md").read_text()
    for folder in ("jaxstream", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for path, code in re.findall(r"```py\n# (\S+)\n(.*?)```", page, re.DOTALL):
        with (tmp_path / path).open("x") as file:
            file.write(code)
    arguments = shlex.split(re.search(r"^.venv/bin/python (-m pytest .*)", page, re.MULTILINE)[1])
    environment = {"PYTHONPATH": str(tmp_path), "JAXSTREAM_KERNEL": "0"}  # A copy would compile the kernel anew.
    report = finish(start_python(*arguments, "-rp", cwd=tmp_path, env=environment))
    for passed in ("formats.tok", "layouts.tails.tails", "test_restart_at_every_step[document_tails]"):
        assert re.search(f"PASSED .*{re.escape(passed)}", report), report


@pytest.mark.parametrize("page", ["contributing.md", "architecture.md"])
def test_the_map_names_real_files(page):
    text = re.sub(r"(?s)```(py|sh)\n.*?```", "", (ROOT / "docs" / page).read_text())
    named = set(re.findall(r"\.?\w+/[\w/]+\.py", text))
    assert (
        named and [path for path in named if not any((top / path).exists() for top in (ROOT, ROOT / "jaxstream"))] == []
    )
