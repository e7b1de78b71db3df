"""`prepare`: text in, corpus out, on all cores or on a cluster, and resumable."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from functools import partial
from itertools import islice
from typing import Any

from jaxstream import checks
from jaxstream.order.arrays import digest
from jaxstream.processes import Processes
from jaxstream.sources.corpus import Corpus
from jaxstream.sources.opening import open_tokens
from jaxstream.sources.writing import commit, current_manifest
from jaxstream.storage.folder import Folder
from jaxstream.storage.listing import Paths, as_url, is_remote
from jaxstream.storage.pool import each
from jaxstream.storage.remote import Store
from jaxstream.text.inputs import FORMATS, Extent, extents_of, format_of
from jaxstream.text.lines import text_files
from jaxstream.text.tasks import Preparation, Receipt, group_into_tasks, run_packed
from jaxstream.text.tokenizers import HuggingFace, as_tokenizer

_IN_FLIGHT = 512

log = logging.getLogger("jaxstream")


def prepare(
    inputs: Paths,
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = "bytes",
    format: str | None = None,
    field: str = "text",
    prompt_field: str | None = None,
    eos_id: int | None = None,
    skip_empty: bool = False,
    max_lines: int | None = None,
    shard_bytes: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
    progress: bool = True,
    store: Store | None = None,
) -> Corpus:
    """Tokenizes files, folders or globs, in sorted order, into a corpus. Each document gets the EOS id at its end.

    `tokenizer` is "bytes", a Hugging Face name or file, a `Vocabulary`, or a function from a string to ids.
    `format` is "lines", "files", "jsonl" or "parquet"; by default it goes by each file's ending. With
    `prompt_field`, a document is the prompt and then `field`, and only the latter is trained on.

    The output is the same for any `workers` or `executor`. An interrupted run resumes when it is run again.

    >>> _ = (folder / "a.txt").write_text("hi\\nyo\\n")
    >>> prepare(folder / "a.txt", folder / "a", progress=False)[0].tolist()
    [104, 105, 256]
    """
    format = format and checks.choice("format", format, FORMATS)
    max_lines = None if max_lines is None else checks.integer("max_lines", max_lines, 1)
    workers = _cores() if workers is None else max(checks.integer("workers", workers, 0, 4096), 1)
    folder, coder = Folder(as_url(output), store or Store()), as_tokenizer(tokenizer)
    eos_id = coder.eos_id if eos_id is None else checks.token_id("eos_id", eos_id)
    if eos_id is None and isinstance(coder, HuggingFace):
        raise ValueError(f"cannot tell which token of {coder.name} ends a document; give eos_id")
    files = [file for file in text_files(inputs, folder.store) if not file.url.startswith(folder.path(""))]
    if not files:
        raise ValueError(f"the inputs lie inside the output folder, {folder.url}; write to a new folder")
    if shard_bytes is None:  # Enough tasks to keep a large machine busy, and few enough files to map them all.
        shard_bytes = min(max(1 << (sum(file.size for file in files) // 512).bit_length(), 16 << 20), 1 << 30)
    size = checks.integer("shard_bytes", shard_bytes, 1)
    cut = each(lambda file: extents_of(file, format or format_of(file), size), files, concurrent=files[0].remote)
    extents = [extent for some in cut for extent in some]
    tasks = [extents] if max_lines else group_into_tasks(extents, size)
    fields = (field,) if prompt_field is None else (prompt_field, field)
    options = repr((format, fields, eos_id, skip_empty, max_lines, size))
    key = digest(options, coder.identity(), *(f"{file.url} {file.size} {file.version}" for file in files))
    preparation = Preparation(folder, key, coder, eos_id, fields, skip_empty, max_lines)
    with folder.claimed():
        if current_manifest(folder) is not None and not overwrite:
            raise FileExistsError(f"{folder.url} is a corpus already; to replace it, pass overwrite")
        receipts = _run(preparation, tasks, workers, executor, progress)
        if coder.saved:
            folder.write(*coder.saved)
        empty = sum(receipt["empty"] for receipt in receipts)
        details = {
            "eos_id": eos_id,
            "bos_id": coder.bos_id,
            "pad_id": coder.pad_id,
            "tokenizer": coder.name,
            "tokenizer_file": coder.saved and coder.saved[0],
            "vocab_size": coder.vocab_size and max(coder.vocab_size, (eos_id or 0) + 1),
            "prepared": {"files": len(files), "skipped_empty" if skip_empty else "kept_empty": empty},
        }
        commit(folder, [shard for receipt in receipts for shard in receipt["shards"]], details)
    if empty and not skip_empty:
        log.warning("%d empty lines or texts were kept as documents; skip_empty leaves them out", empty)
    return open_tokens(folder.url, store=folder.store)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _run(
    preparation: Preparation, tasks: list[list[Extent]], workers: int, executor: Executor | None, progress: bool
) -> list[Receipt]:
    from tqdm import tqdm

    names = set(preparation.folder.names())
    earlier = each(
        lambda task: preparation.receipt(task, names), range(len(tasks)), concurrent=is_remote(preparation.folder.url)
    )
    receipts = {task: receipt for task, receipt in enumerate(earlier) if receipt is not None}
    todo = {task: extents for task, extents in enumerate(tasks) if task not in receipts}
    sizes = [sum(extent.size for extent in extents) for extents in tasks]
    done = sum(sizes[task] for task in receipts)
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=sum(sizes), initial=done, unit="B", unit_scale=True, disable=not progress))

        def tick(task: int, characters: int) -> None:
            bar.update(min(characters, done + sizes[task] - bar.n))

        own = executor is None and min(workers, len(todo)) > 1
        if own:
            executor = stack.enter_context(Processes(min(workers, len(todo))))
        finished = (
            ((task, preparation.run(task, extents, partial(tick, task))) for task, extents in todo.items())
            if executor is None
            else _farmed_out(executor.submit, _packed(preparation), todo, own and len(todo) >= workers)
        )
        for task, receipt in finished:
            receipts[task] = receipt
            done += sizes[task]
            bar.update(done - bar.n)
    return [receipts[task] for task in range(len(tasks))]


def _packed(preparation: Preparation) -> bytes:
    try:
        return preparation.packed()
    except Exception as error:
        raise ValueError(f"the tokenizer cannot be sent to other processes ({error}); pass workers=1") from error


def _farmed_out(
    submit: Callable[..., Future], preparation: bytes, todo: dict[int, list[Extent]], one_thread: bool
) -> Iterator[tuple[int, Receipt]]:
    waiting = iter(todo.items())
    running: dict[Future, int] = {}
    try:
        while True:
            for task, extents in islice(waiting, _IN_FLIGHT - len(running)):
                running[submit(run_packed, preparation, task, extents, one_thread)] = task
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        for future in running:
            future.cancel()
