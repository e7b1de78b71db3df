"""`prepare` beside the tokenizer alone, and beside `datasets.map`, on the standard library's source text.

transformers holds tokenizers below 1.0. So that version is measured in a process of its own, from the folder that
JAXSTREAM_TOKENIZERS_1 names.
"""

import functools
import json
import multiprocessing
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxstream as js
from benchmarks.harness import Result, compare, seconds, take_turns

TOKENIZER = "openai-community/gpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# On 0.2x the source goes by once, as text that came again would flatter our cache of words. On 1.0 that would take a
# tenth of a second, so it repeats. There the cache is the library's own, and both sides have it.
# Only our time includes starting workers and loading the tokenizer, which 1.0 makes a large part of a short job.
TEXT_BYTES = {"0": 30_000_000, "1": 1_000_000_000}
CONVERSATIONS = 9_000  # They too use up the source once.


@functools.cache
def _source() -> str:
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    return "".join(path.read_text("utf-8", "replace") for path in paths if "site-packages" not in path.parts)


def _texts(size: int) -> Iterator[str]:
    source = _source()
    starts = (at % (len(source) - 4000) for at in range(0, size, 4000))
    return (source[start : start + 4000] for start in starts)


def _version() -> str:
    import tokenizers

    return tokenizers.__version__


def _first_on_path(folder: str | None) -> None:
    sys.path[:0] = [os.path.abspath(folder)] if folder else []


def in_new_process(*call: Any, library: str | None = None) -> Any:
    """Calls a function in a process that imports tokenizers from the folder `library`, if there is one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _first_on_path, (library,)) as process:
        return process.submit(*call).result()


def versions_at_hand() -> dict[str, str | None]:
    """Returns each version of tokenizers with its `library`."""
    libraries = dict.fromkeys([None, os.environ.get("JAXSTREAM_TOKENIZERS_1")])
    return {in_new_process(_version, library=library): library for library in libraries}


def _each_version() -> Iterator[tuple[str, Callable[..., Any]]]:
    """Gives each version of tokenizers at hand, and a way to call a function where that one is imported."""
    for folder in dict.fromkeys([None, os.environ.get("JAXSTREAM_TOKENIZERS_1")]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _first_on_path, (folder,)) as process:
            yield process.submit(_version).result(), lambda *call, at=process: at.submit(*call).result()


def _ours(path: Path, options: dict[str, Any]) -> float:
    shutil.rmtree(path.parent / "prepared", ignore_errors=True)
    return seconds(partial(js.prepare, path, path.parent / "prepared", progress=False, **options))


def _alone(path: Path, size: int) -> float:
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
    compiled = hasattr(tokenizer, "compile")
    texts = list(_texts(size))
    encode = tokenizer.compile().encode_batch if compiled else tokenizer.encode_batch_fast

    def run() -> None:
        for at in range(0, len(texts), 1000):
            encode(texts[at : at + 1000], add_special_tokens=False)

    return seconds(run)


def _write(path: Path, records: Iterator[Any]) -> None:
    with open(path, "w") as lines:
        lines.writelines(json.dumps(record) + "\n" for record in records)
    os.sync()


def prepare(folder: Path, rounds: int) -> Iterator[Result]:
    from huggingface_hub import hf_hub_download

    tokenizer = Path(shutil.copy(hf_hub_download(TOKENIZER, "tokenizer.json"), folder / "gpt2.json"))
    for version, call in _each_version():
        size = TEXT_BYTES[version[0]]
        _write(folder / "text.jsonl", ({"text": text} for text in _texts(size)))
        runs = {
            "ours": partial(call, _ours, folder / "text.jsonl", {"tokenizer": tokenizer}),
            "encode_batch alone": partial(call, _alone, tokenizer, size),
        }
        rates = {name: [size / time for time in taken] for name, taken in take_turns(runs, min(rounds, 3)).items()}
        yield compare(f"prepare {size / 1e6:,.0f} MB, tokenizers {version}", rates, *runs, "MB/s", 1e-6, ">= 0.6")


def _talks() -> Iterator[dict[str, Any]]:
    """Each has one to four exchanges, with questions of about 250 characters and answers of about 1,000."""
    rng = np.random.default_rng(0)
    source = _source()
    at = 0
    for _ in range(CONVERSATIONS):
        messages = []
        for role, mean in [("user", 5.2), ("assistant", 6.6)] * rng.integers(1, 5):
            start = at % len(source)
            size = int(rng.lognormal(mean, 0.8)) + 1
            at += size
            messages.append({"role": role, "content": source[start : start + size]})
        yield {"messages": messages}


def _mapped(path: Path, model: Path, processes: int | None) -> float:
    """Times the making of ids alone, with no mask, from a data set that is loaded already."""
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    os.environ["TOKENIZERS_PARALLELISM"] = str(processes is None).lower()
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(model)
    loaded = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "datasets"))

    def tokenized(batch: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

    options = {"batched": True, "num_proc": processes, "remove_columns": "messages", "load_from_cache_file": False}
    time = seconds(partial(loaded.map, tokenized, **options))
    loaded.cleanup_cache_files()
    return time


def conversations(folder: Path, rounds: int) -> Iterator[Result]:
    from huggingface_hub import hf_hub_download

    model = folder / "chat-model"
    model.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(CHAT_MODEL, name), model / name)
    path = folder / "conversations.jsonl"
    _write(path, _talks())
    settings = {"threads": None, f"{os.cpu_count()} processes": os.cpu_count()}
    peers = {f"datasets.map ({name})": partial(in_new_process, _mapped, path, model, n) for name, n in settings.items()}
    peer = min(peers, key=lambda name: peers[name]())
    for version, call in _each_version():
        runs = {
            "ours": partial(call, _ours, path, {"tokenizer": model, "messages_field": "messages"}),
            peer: peers[peer],
        }
        rates = {name: [CONVERSATIONS / time for time in taken] for name, taken in take_turns(runs, rounds).items()}
        yield compare(f"conversations, tokenizers {version}", rates, "ours", peer, "thousand/s", 1e-3, ">= 3")
