"""`prepare`: text in, corpus out, on all cores or on a cluster, and resumable."""

import datetime
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

from jaxstream import checks
from jaxstream.corpus.claim import claimed
from jaxstream.corpus.corpus import Corpus
from jaxstream.corpus.opening import open_tokens
from jaxstream.preparing.inputs import DatasetInputs, FileInputs, Inputs
from jaxstream.preparing.iterables import IterableInputs, note_failure, paths_or_records
from jaxstream.preparing.recipe import Recipe, recipe_of
from jaxstream.preparing.report import Report
from jaxstream.preparing.reuse import Request
from jaxstream.preparing.running import cores, run_tasks
from jaxstream.preparing.tasks import Preparation
from jaxstream.sources.tables.datasets import DatasetTable, is_dataset
from jaxstream.storage.addresses import Paths, as_url, shown
from jaxstream.storage.client import Store
from jaxstream.storage.folder import Folder
from jaxstream.tokenizing.textfiles import text_files


def prepare(
    inputs: Paths | Iterable[Mapping[str, Any]],
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = "bytes",
    format: str | None = None,
    field: str | int | None = None,
    prompt_field: str | int | None = None,
    messages_field: str | int | None = None,
    where: Callable[[dict[str, Any]], Any] | None = None,
    map: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_variables: Mapping[str, Any] | None = None,
    date: datetime.date | str | None = None,
    train_on: str = "assistant",
    add_bos: bool | None = None,
    add_eos: bool = True,
    bos_id: int | None = None,
    eos_id: int | None = None,
    special_tokens: str | Iterable[str] | None = None,
    keep: str | int | Iterable[str | int] = (),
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
    """Tokenizes text or conversations into a corpus, and opens it.

    It works on all cores, in bounded memory. A run that was interrupted carries on when it is run again, and a corpus
    that was already made from the same inputs, tokenizer and options is just opened. The corpus is the same for any
    `workers` or `executor`.

    To see whether a corpus is up to date, files are compared by their content, or above 64 MiB in all, by their paths,
    sizes and times or ETags. An iterable is read once. A function is compared by its bytecode, the values and
    functions of yours that it uses, and the local files that it names, but not by installed packages. So another
    version of Python makes such a corpus out of date. Only hashes are stored.

    Blank lines of JSON Lines and CSV files are no documents. Truncation and padding in a tokenizer's file are ignored.
    `where` and `map` run in the workers, so they cannot share anything between records. With `tokenizers` 0.2x, each
    worker takes about 100 MB to remember the ids of words.

    A conversation is a list of messages with `role` and `content`, or with ShareGPT's `from` and `value`. Text parts,
    `tool_calls` and `function_call` are converted to what the template takes. A record's `system` is a system turn, and
    its `tools`, `documents` and `chat_template_kwargs` are the template's variables. An answer is left out of the loss
    by `weight: 0`, or by `loss_mask`, `loss`, `train` or `masked`. Neither a turn's header nor a tool's result is
    trained on. A model that stops by starting the next turn is trained on that token. With `messages_field`, the
    `prompt_field` may hold messages or the text of one user turn.

    Args:
        inputs: A file, folder, glob or URL, or a list of them. Compressed text is unpacked as it is read. It may also
            be a `datasets` data set, or any iterable with a dict for each record.
        output: The folder for the corpus, on disk or in an object store.
        tokenizer: "bytes", a Hugging Face model's name, folder, file or tokenizer object, a `Vocabulary`, or a
            function from a string to ids.
        format: "lines", "files", "jsonl", "json", "csv", "tsv", "plain-tsv", "parquet" or "arrow". With "lines" each
            line is a document, and with "files" each file is. By default it goes by each file's ending, and is
            "lines" for an unknown one.
        field: The field or column with the text, by default "text". `a.b` reaches into a nested one. A number
            names a column of a CSV or TSV file that has no header, counting from 0.
        prompt_field: A field that goes before `field` and is not trained on. The two are tokenized as one text.
        messages_field: In place of `field`, one that holds a conversation, which the chat template turns into text.
        where: A function that gets each record as a dict, and returns whether to keep it. A line is `{"text": line}`.
        map: A function that gets each record that is kept, and returns the record to tokenize in its place.
        chat_template: Jinja text, a file, or the name of one of the tokenizer's. By default, the tokenizer's own.
        template_variables: What else the template sees, such as `{"enable_thinking": False}`.
        date: The day that the template takes for today. It never sees the real one.
        train_on: Which tokens count in the loss: "assistant" for every answer, "last" for the last one, or "all".
        add_bos: By default, plain text gets the ids that the tokenizer itself puts around a text, such as BOS, and a
            conversation gets only what its template writes. True starts every document with BOS. False adds nothing
            but EOS.
        add_eos: End each document with EOS. A conversation ends as its template ends it, with nothing added.
        bos_id: The BOS id, by default the tokenizer's.
        eos_id: The EOS id, by default the tokenizer's.
        special_tokens: How to read a special token's name in a record: as "text", as "ids", or a list of those to read
            as ids. By default it is text, and the run is refused if most documents hold one.
        keep: Fields to keep beside the tokens, such as an id, a URL or a score. `corpus.kept` has them.
        skip_empty: Leave out empty lines and texts, and conversations with no answer, and count them.
        skip_missing: Leave out records that have no text in a field, and count them. Otherwise one stops the run.
        sort: Read the files in sorted order. If False, in the order given.
        max_lines: Stop after reading this many lines or records. With files, one process then does all the work.
        shard_bytes: Input bytes for each task, by default from 16 MiB to 1 GiB. A task writes its own shards.
        workers: How many processes share the tasks, by default one for each core.
        executor: A `concurrent.futures.Executor` that runs the tasks instead, for instance on a cluster.
        overwrite: Make the corpus again, whatever is there, and replace the old one once the new one is complete.
        progress: Show a progress bar, and at the end the share of trained tokens, the lengths and the counts.
        store: How to reach an object store.

    Raises:
        DataError: An input cannot be read as its format. The message names the file and the line or record.
        FileExistsError: `output` holds another corpus and `overwrite` is False, or it holds other files.

    Examples:
        >>> _ = (folder / "a.txt").write_text("hi\\nyo\\n")
        >>> prepare(folder / "a.txt", folder / "a", progress=False)[0].tolist()
        [104, 105, 256]
        >>> records = [{"word": "no", "score": 1}, {"word": "yes", "score": 5}]
        >>> options = {"where": lambda r: r["score"] > 3, "map": lambda r: {"text": r["word"].upper()}}
        >>> [document.tolist() for document in prepare(records, folder / "b", progress=False, **options)]
        [[89, 69, 83, 256]]
    """
    max_lines = None if max_lines is None else checks.integer("max_lines", max_lines, 1)
    shard_bytes = None if shard_bytes is None else checks.integer("shard_bytes", shard_bytes, 1)
    workers = cores() if workers is None else max(checks.integer("workers", workers, 0, 4096), 1)
    sort = checks.flag("sort", sort)
    folder = Folder(as_url(output), store or Store())
    recipe = recipe_of(
        tokenizer=tokenizer,
        field=field,
        prompt_field=prompt_field,
        messages_field=messages_field,
        chat_template=chat_template,
        template_variables=template_variables,
        date=date,
        train_on=train_on,
        add_bos=add_bos,
        add_eos=add_eos,
        bos_id=bos_id,
        eos_id=eos_id,
        special_tokens=special_tokens,
        keep=keep,
        skip_empty=skip_empty,
        skip_missing=skip_missing,
        where=where,
        map=map,
    )
    try:
        records = _opened(inputs, recipe, folder, format, sort, shard_bytes, max_lines)
        request = Request(recipe, records, max_lines)
        preparation = Preparation(folder, recipe, request.key(), request.watched)
        # Looking needs no lock, so that every host of a job can ask for a corpus that is ready.
        if overwrite or not request.is_met(preparation, progress):
            with claimed(folder) as claim:
                if overwrite or not request.is_met(preparation, progress):
                    report = Report(recipe, run_tasks(preparation, records, workers, executor, progress))
                    report.check()
                    details = report.details(records, max_lines, request.made_from())
                    if recipe.tokenizer.saved:
                        folder.write(*recipe.tokenizer.saved)
                    claim.commit(report.shards, details)
                    report.tell(details, progress)
    except BaseException:
        note_failure(inputs)
        raise
    return open_tokens(folder.url, store=folder.store)


def _opened(
    inputs: Any,
    recipe: Recipe,
    folder: Folder,
    format: str | None,
    sort: bool,
    shard_bytes: int | None,
    max_lines: int | None,
) -> Inputs:
    fields = recipe.fields_to_read
    records: Inputs
    if is_dataset(inputs) and inputs.format["type"] != "custom":  # A transform shows only when the rows are iterated.
        records = DatasetInputs(DatasetTable(inputs), fields, shard_bytes, max_lines)
    else:
        given = paths_or_records(inputs)
        if not isinstance(given, Iterator):
            files = text_files(given, folder.store, sort, shown(folder.url))
            return FileInputs(files, format, fields, shard_bytes, max_lines)
        records = IterableInputs(given, shard_bytes, max_lines)
    if format is not None:
        raise ValueError(f"format is {format!r}, but the inputs are records and not files; leave it out")
    return records
