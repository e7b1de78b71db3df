"""`prepare` beside the tokenizer alone, on the standard library's source text."""

import json
import shutil
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxstream as js
from benchmarks.harness import Result, compare, seconds, take_turns

TOKENIZER = "openai-community/gpt2"


def prepare(folder: Path, rounds: int) -> Iterator[Result]:
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
    tokenizer.save(str(folder / "tokenizer.json"))
    compiled = hasattr(tokenizer, "compile")
    encode = tokenizer.compile().encode_batch if compiled else tokenizer.encode_batch_fast
    paths = [
        path for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")) if "site-packages" not in path.parts
    ]
    source = "".join(path.read_text("utf-8", "replace") for path in paths)
    texts = [source[at : at + 4000] for at in range(0, len(source), 4000)]
    texts *= max((500_000_000 if compiled else 130_000_000) // len(source), 1)
    with open(folder / "text.jsonl", "w") as lines:
        lines.writelines(json.dumps({"text": text}) + "\n" for text in texts)

    def ours() -> None:
        shutil.rmtree(folder / "prepared", ignore_errors=True)
        js.prepare(folder / "text.jsonl", folder / "prepared", tokenizer=folder / "tokenizer.json", progress=False)

    def alone(with_ids: bool) -> None:
        for at in range(0, len(texts), 1000):
            encoded = encode(texts[at : at + 1000], add_special_tokens=False)
            if with_ids:
                [np.from_dlpack(each.ids_dlpack) if compiled else each.ids for each in encoded]

    runs = {"ours": ours, "encode_batch alone": partial(alone, False), "encode_batch and its ids": partial(alone, True)}
    times = take_turns({name: partial(seconds, run) for name, run in runs.items()}, rounds)
    rates = {name: [sum(map(len, texts)) / time for time in taken] for name, taken in times.items()}
    for other in list(runs)[1:]:
        yield compare(f"prepare, tokenizers {tokenizers.__version__}", rates, "ours", other, "MB/s", 1e-6, ">= 0.8")
