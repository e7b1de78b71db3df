"""Runs the code of each page, top to bottom, in a folder that holds the files that the pages name.

`python` blocks are run, or saved if they start with "# name.py". `pycon` blocks are doctests. In `console` blocks,
each line after a command must be in its output, where "..." stands for anything.
"""

import doctest
import json
import re
import shlex
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from tests.support import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WORDS = ["the", "river", "runs", "past", "a", "quiet", "town", "where", "people", "read", "old", "books"]
SPIKE = 5536  # The document that the story of a loss spike finds.

# The TPU recipe runs on this machine's devices, and on a folder in place of its bucket.
STAND_INS = {"jax.distributed.initialize()": "", "gs://my-bucket/web": "bucket"}


def sentences(count, longest, salt=0):
    lengths = (2 + (i * i + 3 * i + salt) % longest for i in range(count))
    return [" ".join(WORDS[(i + j * j) % len(WORDS)] for j in range(n)) for i, n in enumerate(lengths)]


def lay_out(folder):
    files = {
        **{f"books/{name}.txt": sentences(60, 19, len(name)) for name in ("a", "bb", "ccc")},
        **{f"photos/{label}/{i}.JPG": [""] for label in ("cats", "dogs") for i in range(9)},
        "train.en": sentences(200, 13),
        "train.de": sentences(200, 13, 1),
        "web.txt": [
            ("\x1b[0m=" * 99)[: len(text)] if i == SPIKE else text for i, text in enumerate(sentences(20_000, 61))
        ],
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


@pytest.mark.parametrize("page", [page for page in PAGES if "```p" in page.read_text()], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": "page"}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "console":
            run_console(block)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(block, names, page.name, None, 0)
            assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example, clear_globs=False).failed
            names.update(example.globs)
        elif language == "python":
            if saved := re.match(r"# (\w+\.py)\n", block):
                (tmp_path / saved[1]).write_text(block)
                continue
            for real, stand_in in STAND_INS.items():
                block = block.replace(real, stand_in)
            exec(compile(block, page.name, "exec"), names)
    sys.modules.pop("run", None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
