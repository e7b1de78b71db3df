"""Streams of raw text, beside Zephon, `datasets` and `prepare`, on the source text of the installed packages.

Each measurement has a new process, since a tokenizer that has seen the words already is quicker.
"""

import itertools
import json
import os
import re
import shutil
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxstream as js
from benchmarks.data import web_lengths
from benchmarks.harness import Result, compare, seconds, take_turns
from benchmarks.prepare import TOKENIZER, in_new_process, versions_at_hand
from benchmarks.slowstore import SlowStore

ROWS = 16
LENGTH = 2048
EOS = 50_256
TEXT_BYTES = {"0": 120_000_000, "1": 480_000_000}  # On tokenizers 1.0 the text repeats, as for `prepare`.
PEER_SECONDS = 4


def _texts(size: int) -> Iterator[str]:
    """Cuts the source into documents whose lengths are spread as those of web pages are."""
    parts = []
    wanted = min(size, TEXT_BYTES["0"])
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        parts.append(path.read_text("utf-8", "replace")[:50_000])  # The largest files are generated tables.
        wanted -= len(parts[-1])
        if wanted < 0:
            break
    source = "".join(parts).replace("<|", "< |")
    ends = np.cumsum(3 * web_lengths(size // 1000))
    for start, stop in itertools.pairwise(ends[ends < size].tolist()):
        first = start % len(source)
        yield source[first : first + stop - start]


def _files(folder: Path, size: int, count: int, rows_in_a_group: int = 1000) -> Path:
    path = folder / f"raw-{size}-in-{count}-by-{rows_in_a_group}"
    if not path.exists():
        scratch = Path(tempfile.mkdtemp(dir=folder))
        texts = list(_texts(size))
        for number, part in enumerate(np.array_split(np.arange(len(texts)), count)):
            table = pa.table({"text": texts[part[0] : part[-1] + 1]})
            pq.write_table(table, scratch / f"{number:05d}.parquet", row_group_size=rows_in_a_group)
        scratch.rename(path)
    return path


def _model(folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    model = folder / "gpt2"
    model.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), model / name)
    return model


def _batches(inputs: Any, model: Path, streams: int = ROWS, store: js.Store | None = None) -> js.Batches:
    text = js.stream(inputs, tokenizer=model, seed=0, streams=streams, store=store)
    return js.packed(text, LENGTH, max_segments=64).batch(streams)


def _prepared(files: Path, model: Path) -> tuple[float, int]:
    """Returns the tokens a second, and the tokens."""
    with tempfile.TemporaryDirectory(dir=files.parent) as output:
        began = time.perf_counter()
        tokens = js.prepare(files, output, tokenizer=model, progress=False).num_tokens
        return tokens / (time.perf_counter() - began), tokens


def _prepare_rate(files: Path, model: Path) -> float:
    return _prepared(files, model)[0]


def _ours(files: Path, model: Path, tokens: int) -> float:
    """Takes one epoch's tokens through a loader with a worker for each core. As for a peer, its first batch is free."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXSTREAM_CACHE"] = cache
        with js.Loader(_batches(files, model), workers=os.cpu_count() or 1) as loader:
            next(loader)
            steps = itertools.islice(loader, tokens // (ROWS * LENGTH))
            return tokens / seconds(lambda: sum(1 for _ in steps))


def _steady(batches: Any) -> float:
    """A peer's tokens a second after its first batch."""
    iterator = iter(batches)
    next(iterator)
    began = time.perf_counter()
    for count, _ in enumerate(iterator, 1):
        if time.perf_counter() - began > PEER_SECONDS:
            return count * ROWS * LENGTH / (time.perf_counter() - began)
    raise RuntimeError("the peer ran out of text")


def _zephon(files: Path, model: Path, runner: str) -> float:
    import transformers
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    tokenizer = transformers.GPT2Tokenizer.from_pretrained(model, model_max_length=1 << 30)
    work = StaticMixtureWorkSource([Dataset.from_path("text", str(files))], MixtureSpec({"text": 1.0}), chunk_size=1024)
    tokenized = Pipeline(work).tokenize(tokenizer, field="text", add_attention_mask=False, special_tokens="eos")
    packed = tokenized.pack_flat(LENGTH + 1, algorithm="wrap").batch(ROWS).options(runner=runner)
    return _steady(batch.to_training(dtype=np.int32) for batch in packed)


def _in_rows(tokenizer: Any, batch: dict[str, Any]) -> dict[str, Any]:
    encoded = tokenizer.encode_batch_fast(batch["text"])
    ids = np.fromiter(itertools.chain.from_iterable([*each.ids, EOS] for each in encoded), np.int32)
    return {"ids": list(ids[: len(ids) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1))}


def _datasets(files: Path, model: Path, workers: int) -> float:
    import datasets
    import tokenizers
    import torch

    os.environ["TOKENIZERS_PARALLELISM"] = str(not workers).lower()
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    texts = datasets.IterableDataset.from_parquet(sorted(map(str, files.iterdir()))).shuffle(0, buffer_size=1000)
    rows = texts.map(partial(_in_rows, tokenizer), batched=True, batch_size=500, remove_columns="text")
    return _steady(torch.utils.data.DataLoader(rows, ROWS, num_workers=workers))


def _fastest(name: str, call: Callable[..., Any], run: Any, settings: dict[str, Any]) -> dict[str, Callable[[], float]]:
    contenders = {f"{name} ({label})": partial(call, run, setting) for label, setting in settings.items()}
    best = max(contenders, key=lambda label: contenders[label]())
    return {best: contenders[best]}


def raw(folder: Path, rounds: int) -> Iterator[Result]:
    model = _model(folder)
    cores = os.cpu_count() or 1
    processes = {"threads": 0, f"{cores} workers": cores}
    for version, library in versions_at_hand().items():
        call = partial(in_new_process, library=library)
        files = _files(folder, TEXT_BYTES[version[0]], 20)
        _, tokens = call(_prepared, files, model)
        runs: dict[str, Callable[[], float]] = {"ours": partial(call, _ours, files, model, tokens)}
        runs["prepare"] = partial(call, _prepare_rate, files, model)
        if library is None:  # The peers need transformers, which holds tokenizers below 1.0.
            runs |= _fastest(
                "Zephon", call, partial(_zephon, files, model), {"threads": "threads", "processes": "process"}
            )
            runs |= _fastest("datasets", call, partial(_datasets, files, model), processes)
        rates = take_turns(runs, min(rounds, 2))
        ours, *others = runs
        for other in others:
            target = ">= 0.7" if other == "prepare" else ">= 1.5"
            yield compare(f"stream, tokenizers {version}", rates, ours, other, "M tokens/s", 1e-6, target)


def _first_batch(place: str, model: Path, options: dict[str, Any]) -> float:
    js.Loader(js.records(range(ROWS)).batch(ROWS)).close()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXSTREAM_CACHE"] = cache
        began = time.perf_counter()
        with js.Loader(_batches(place, model, store=js.Store(options=options))) as loader:
            next(loader)
            return time.perf_counter() - began


def _restored(files: Path, model: Path, state: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as cache, js.Loader(_batches(files, model), prefetch=0) as loader:
        os.environ["JAXSTREAM_CACHE"] = cache
        loader.set_state(state)
        return seconds(partial(next, loader))


def _states(files: Path, model: Path, steps: list[int]) -> tuple[list[dict[str, Any]], float]:
    """Returns the states at these steps, and the fill of the rows up to the last."""
    states = []
    filled = 0
    with js.Loader(_batches(files, model)) as loader:
        while loader.step < steps[-1]:
            filled += np.count_nonzero(next(loader)["segment_ids"])
            states += [loader.get_state()] if loader.step in steps else []
    return states, filled / (steps[-1] * ROWS * LENGTH)


def _one_host(files: Path, model: Path, streams: int) -> tuple[float, float]:
    """Returns the CPU seconds and the peak megabytes of a host that reads 4 of the streams."""
    began = time.process_time()
    batches = _batches(files, model, streams)
    for step in range(500):
        batches.read(step, slice(4))
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]  # `getrusage` counts the parent's.
    return time.process_time() - began, int(peak) / 1024


def raw_starts(folder: Path, rounds: int) -> Iterator[Result]:
    model = _model(folder)
    small = TEXT_BYTES["0"]
    large = 10 * small
    with SlowStore(folder) as store:
        for count in (20, 2000):
            files = _files(folder, small, count)
            for name, place in {"a disk": str(files), "the store": f"s3://{files.name}/*.parquet"}.items():
                times = [
                    in_new_process(_first_batch, place, model, store.options(place)) for _ in range(min(rounds, 3))
                ]
                yield Result(f"first batch of {count:,} files on {name}", f"{statistics.median(times):.2g} s", "10 s")

    files = _files(folder, small, 20)
    steps = [200, 1500]
    states, fill = in_new_process(_states, files, model, steps)
    yield Result(f"fill of the first {steps[-1]:,} steps", f"{fill:.2%}", "99.5%")
    for step, state in zip(steps, states, strict=True):
        taken = in_new_process(_restored, files, model, state)
        yield Result(f"restore at step {step:,}", f"{taken:.2g} s", f"a state of {len(json.dumps(state)):,} bytes")

    shapes = {
        f"{small // 10**6} MB in 20 files, 16 streams": (files, 16),
        f"{large // 10**6:,} MB in 20 files, 256 streams": (_files(folder, large, 20), 256),
        f"{large // 10**6:,} MB in 4 row groups, 4 streams": (_files(folder, large, 4, 10**6), 4),
    }
    for name, (own, streams) in shapes.items():
        spent, peak = in_new_process(_one_host, own, model, streams)
        yield Result(f"a host with 4 streams, of {name}", f"{spent:.2g} CPU s", f"{peak:.0f} MB at the peak")
