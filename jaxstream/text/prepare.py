"""`prepare`: text in, corpus out, on all cores or on a cluster, and resumable."""

import logging
import os
import uuid
from collections import Counter
from concurrent.futures import Executor
from typing import Any

from jaxstream import checks
from jaxstream.order.arrays import digest
from jaxstream.sources.corpus import Corpus
from jaxstream.sources.opening import open_tokens
from jaxstream.sources.writing import commit, current_manifest
from jaxstream.storage.files import DataError, File
from jaxstream.storage.folder import Folder
from jaxstream.storage.listing import Paths, as_url
from jaxstream.storage.remote import Store
from jaxstream.text.documents import Recipe
from jaxstream.text.huggingface import HuggingFace
from jaxstream.text.inputs import TEXT, cut, formats_of, in_name_order, text_files
from jaxstream.text.reuse import made_from, staleness
from jaxstream.text.running import cores, run_tasks
from jaxstream.text.tasks import Preparation, Receipt, group_into_tasks
from jaxstream.text.tokenizers import as_tokenizer

_WARNINGS = {
    "kept_empty": "%d empty lines or texts were kept as documents; skip_empty leaves them out",
    "skipped_missing": "%d records with no text were skipped",
}

log = logging.getLogger("jaxstream")


def prepare(
    inputs: Paths,
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = "bytes",
    format: str | None = None,
    field: str | None = None,
    prompt_field: str | None = None,
    eos_id: int | None = None,
    skip_empty: bool = False,
    skip_missing: bool = False,
    sort: bool = True,
    max_lines: int | None = None,
    shard_bytes: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    overwrite: bool = False,
    progress: bool = True,
    store: Store | None = None,
) -> Corpus:
    """Tokenizes the files, folders or globs `inputs` into a corpus at `output`, and opens it.

    A corpus that is there already is returned if it was made from the same inputs, tokenizer and options. An
    interrupted run resumes when it is run again. The output is the same for any `workers` or `executor`.

    Args:
        tokenizer: "bytes", a Hugging Face name, folder, file or object, a `Vocabulary`, or a function from a
            string to ids.
        format: "lines", "files", "jsonl", "json", "csv", "tsv", "plain-tsv" or "parquet". By default it goes by
            each file's ending.
        field: The field or column with the text, by default "text". `a.b` reaches into a nested one.
        prompt_field: A field that goes before `field` and is not trained on. The two are tokenized as one text.
        eos_id: The id that ends each document, by default the tokenizer's.
        skip_empty: Leave out empty lines and texts, and count them.
        skip_missing: Leave out records that have no text in a field, and count them. Otherwise one stops the run.
        sort: Read the files in sorted order. If False, in the order given.
        max_lines: Stop after this many lines or records.
        shard_bytes: Input bytes for each task, by default from 16 MiB to 1 GiB.
        workers: Processes, by default one for each core.
        executor: Runs the tasks instead, for instance on a cluster.
        overwrite: Make the corpus again, whatever is there, and replace the old one once the new one is complete.
        progress: Show a progress bar.
        store: How to reach an object store.

    >>> _ = (folder / "a.txt").write_text("hi\\nyo\\n")
    >>> prepare(folder / "a.txt", folder / "a", progress=False)[0].tolist()
    [104, 105, 256]
    """
    max_lines = None if max_lines is None else checks.integer("max_lines", max_lines, 1)
    workers = cores() if workers is None else max(checks.integer("workers", workers, 0, 4096), 1)
    folder, coder = Folder(as_url(output), store or Store()), as_tokenizer(tokenizer)
    if eos_id is None and isinstance(coder, HuggingFace):
        coder.check_end()
    recipe = Recipe(
        field=TEXT if field is None else field,
        prompt_field=prompt_field,
        eos_id=coder.eos_id if eos_id is None else checks.token_id("eos_id", eos_id),
        skip_empty=bool(skip_empty),
        skip_missing=checks.flag("skip_missing", skip_missing),
    )
    files = _ordered(text_files(inputs, folder.store, folder.url), checks.flag("sort", sort))
    if shard_bytes is None:  # Enough tasks to keep a large machine busy, and few enough files to map them all.
        shard_bytes = min(max(1 << (sum(file.size for file in files) // 512).bit_length(), 16 << 20), 1 << 30)
    size = checks.integer("shard_bytes", shard_bytes, 1)
    named = field is not None or recipe.fields.required != (TEXT,)
    formats = formats_of(files, format, recipe.fields if named else None)
    origin = made_from(formats, coder.identity(), repr((recipe, coder.bos_id, coder.pad_id, max_lines, size)))
    # Looking needs no lock, so that every host of a job can ask for a corpus that is ready.
    if overwrite or not _is_current(folder, origin):
        key = digest(*(part or uuid.uuid4().hex for part in origin.values()))
        preparation = Preparation(folder, key, coder, recipe, max_lines)
        with folder.claimed():
            current_manifest(folder)
            if overwrite or not _is_current(folder, origin):
                extents = cut(formats, size)
                tasks = [extents] if max_lines else group_into_tasks(extents, size)
                _finish(preparation, run_tasks(preparation, tasks, workers, executor, progress), len(files), origin)
    return open_tokens(folder.url, store=folder.store)


def _ordered(files: list[File], sort: bool) -> list[File]:
    ordered = in_name_order(files) if sort else files
    if ordered != files:
        moved, displaced = next(pair for pair in zip(ordered, files, strict=True) if pair[0] is not pair[1])
        log.warning(
            "the inputs are sorted, so %s is read before %s; to keep the order given, as parallel files need, "
            "give sort=False (--no-sort)",
            *(moved.url, displaced.url),
        )
    return ordered


def _is_current(folder: Folder, origin: dict[str, str | None]) -> bool:
    """Whether the folder holds the corpus that is wanted. Refuses one that holds another."""
    if (manifest := current_manifest(folder)) is None:
        return False
    if reason := staleness(manifest, origin):
        raise FileExistsError(f"{folder.url} is a corpus already, and {reason}; to replace it, pass overwrite")
    log.info("%s is up to date", folder.url)
    return True


def _finish(preparation: Preparation, receipts: list[Receipt], files: int, origin: dict[str, str | None]) -> None:
    folder, coder, recipe = preparation.folder, preparation.tokenizer, preparation.recipe
    counts = sum((Counter(receipt["counts"]) for receipt in receipts), Counter[str]())
    if counts["skipped_missing"] and not any(receipt["documents"] for receipt in receipts):
        raise DataError(f"none of the records has text in {' and '.join(map(repr, recipe.fields.required))}")
    details = {
        "eos_id": recipe.eos_id,
        "bos_id": coder.bos_id,
        "pad_id": coder.pad_id,
        "tokenizer": coder.name,
        "tokenizer_file": coder.saved and coder.saved[0],
        "vocab_size": coder.vocab_size and max(coder.vocab_size, (recipe.eos_id or 0) + 1),
        "prepared": {"files": files, "skipped_empty" if recipe.skip_empty else "kept_empty": 0, **counts},
        "made_from": origin,
    }
    before = 0
    for receipt in receipts:
        if receipt["first_other_spaces"] is not None:
            details.setdefault("first_other_spaces", before + receipt["first_other_spaces"])
        before += receipt["documents"]
    if coder.saved:
        folder.write(*coder.saved)
    commit(folder, [shard for receipt in receipts for shard in receipt["shards"]], details)
    if not before:
        log.warning("the inputs hold no documents, so the corpus %s is empty", folder.url)
    for name, message in _WARNINGS.items():
        if counts[name]:
            log.warning(message, counts[name])
