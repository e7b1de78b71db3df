"""`prepare`: text in, corpus out, on all cores or on a cluster, and resumable."""

import datetime
import logging
import os
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

from jaxstream import checks
from jaxstream.corpus.claim import claimed, current_manifest
from jaxstream.corpus.corpus import Corpus
from jaxstream.corpus.opening import open_tokens
from jaxstream.order.arrays import digest
from jaxstream.preparing.documents import Recipe
from jaxstream.preparing.report import NO_BOS, finish
from jaxstream.preparing.reuse import made_from, staleness
from jaxstream.preparing.running import cores, run_tasks
from jaxstream.preparing.tasks import Preparation, group_into_tasks
from jaxstream.saved.recipe import chat_text, options_text, template_text
from jaxstream.sources.text.inputs import TEXT, cut, formats_of, in_name_order, text_files
from jaxstream.storage.addresses import shown
from jaxstream.storage.files import File
from jaxstream.storage.folder import Folder
from jaxstream.storage.listing import Paths, as_url
from jaxstream.storage.remote import Store
from jaxstream.tokenizing.chat import TRAIN_ON, Chat
from jaxstream.tokenizing.encoding import Tokenizer
from jaxstream.tokenizing.huggingface import HuggingFace
from jaxstream.tokenizing.templates import templates_of
from jaxstream.tokenizing.tokenizers import as_tokenizer

log = logging.getLogger("jaxstream")


def prepare(
    inputs: Paths,
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = "bytes",
    format: str | None = None,
    field: str | None = None,
    prompt_field: str | None = None,
    messages_field: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_variables: Mapping[str, Any] | None = None,
    date: datetime.date | str | None = None,
    train_on: str = "assistant",
    add_bos: bool | None = None,
    add_eos: bool = True,
    bos_id: int | None = None,
    eos_id: int | None = None,
    keep: str | Iterable[str] = (),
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
    """Tokenizes text files into a corpus, and opens it.

    It works on all cores, in bounded memory. A run that was interrupted carries on when it is run again, and a corpus
    that was already made from the same inputs, tokenizer and options is just opened. The corpus is the same for any
    `workers` or `executor`.

    Args:
        inputs: A file, folder, glob or URL, or a list of them. Compressed text is unpacked as it is read.
        output: The folder for the corpus, on disk or in an object store.
        tokenizer: "bytes", a Hugging Face model's name, folder, file or tokenizer object, a `Vocabulary`, or a
            function from a string to ids.
        format: "lines", "files", "jsonl", "json", "csv", "tsv", "plain-tsv" or "parquet". With "lines" each line is
            a document, and with "files" each file is. By default it goes by each file's ending, and is "lines" for
            an unknown one.
        field: The field or column with the text, by default "text". `a.b` reaches into a nested one.
        prompt_field: A field that goes before `field` and is not trained on. The two are tokenized as one text.
        messages_field: In place of `field`, one that holds a conversation, which the chat template turns into text.
        chat_template: Jinja text, a file, or the name of one of the tokenizer's. By default, the tokenizer's own.
        template_variables: What else the template sees, such as `{"enable_thinking": False}`.
        date: The day that the template takes for today. It never sees the real one.
        train_on: Which tokens count in the loss: "assistant" for every answer, "last" for the last one, or "all".
        add_bos: Start each document with BOS, unless its chat template does. If this is not given, none is added,
            and a tokenizer that normally adds one gets a warning.
        add_eos: End each document with EOS. A conversation ends as its template ends it, with nothing added.
        bos_id: The BOS id, by default the tokenizer's.
        eos_id: The EOS id, by default the tokenizer's.
        keep: Fields to keep beside the tokens, such as an id, a URL or a score. `corpus.kept` has them.
        skip_empty: Leave out empty lines and texts, and conversations with no answer, and count them.
        skip_missing: Leave out records that have no text in a field, and count them. Otherwise one stops the run.
        sort: Read the files in sorted order. If False, in the order given.
        max_lines: Stop after this many lines or records. One process then does all the work.
        shard_bytes: Input bytes for each task, by default from 16 MiB to 1 GiB. A task writes its own shards.
        workers: How many processes share the tasks, by default one for each core.
        executor: A `concurrent.futures.Executor` that runs the tasks instead, for instance on a cluster.
        overwrite: Make the corpus again, whatever is there, and replace the old one once the new one is complete.
        progress: Show a progress bar, and at the end the share of trained tokens and the documents' lengths.
        store: How to reach an object store.

    Raises:
        DataError: An input cannot be read as its format. The message names the file and the line or record.
        FileExistsError: `output` holds another corpus and `overwrite` is False, or it holds other files.

    Examples:
        >>> _ = (folder / "a.txt").write_text("hi\\nyo\\n")
        >>> prepare(folder / "a.txt", folder / "a", progress=False)[0].tolist()
        [104, 105, 256]
    """
    max_lines = None if max_lines is None else checks.integer("max_lines", max_lines, 1)
    workers = cores() if workers is None else max(checks.integer("workers", workers, 0, 4096), 1)
    folder, coder = Folder(as_url(output), store or Store()), as_tokenizer(tokenizer)
    ends = checks.flag("add_eos", add_eos) and messages_field is None
    _settle_ids(coder, bos_id, eos_id, add_bos, ends, warn=messages_field is None)
    checks.choice("train_on", train_on, TRAIN_ON)
    chat = None
    if messages_field is not None:
        if field is not None:
            raise ValueError("give field for text or messages_field for conversations, not both")
        chat = Chat(templates_of(coder, chat_template, template_variables, date), tuple(coder.markers), train_on)
        if not chat.ends_answers:
            log.warning(
                "the chat template ends an answer with no token, so a model cannot learn to stop; "
                "write {{ eos_token }} after each"
            )
    elif (chat_template, template_variables, date) != (None, None, None):
        raise ValueError("chat_template, template_variables and date go with messages_field")
    recipe = Recipe(
        field=next(name for name in (messages_field, field, TEXT) if name is not None),
        prompt_field=prompt_field,
        chat=chat,
        masked=train_on != "all" and (prompt_field, chat) != (None, None),
        bos_id=coder.bos_id,
        eos_id=coder.eos_id,
        add_bos=bool(add_bos),
        add_eos=ends,
        skip_empty=bool(skip_empty),
        skip_missing=checks.flag("skip_missing", skip_missing),
        keep=tuple(dict.fromkeys([keep] if isinstance(keep, str) else keep)),
    )
    files = _ordered(text_files(inputs, folder.store, shown(folder.url)), checks.flag("sort", sort))
    if shard_bytes is None:  # Enough tasks to keep a large machine busy, and few enough files to map them all.
        shard_bytes = min(max(1 << (sum(file.size for file in files) // 512).bit_length(), 16 << 20), 1 << 30)
    size = checks.integer("shard_bytes", shard_bytes, 1)
    named = field is not None or recipe.fields.required != (TEXT,)
    formats = formats_of(files, format, recipe.fields if named else None)
    options = {**vars(recipe), "pad_id": coder.pad_id, "max_lines": max_lines, "shard_bytes": size}
    if chat is not None:
        templates = {name: template_text(t.source, t.variables, t.date) for name, t in chat.templates.items()}
        options["chat"] = chat_text(templates, chat.markers, chat.train_on)
    origin = made_from(formats, coder.identity(), options_text(options, {}))
    # Looking needs no lock, so that every host of a job can ask for a corpus that is ready.
    if overwrite or not _is_current(folder, origin):
        key = digest(*(part or uuid.uuid4().hex for part in origin.values()))
        preparation = Preparation(folder, key, coder, recipe, max_lines)
        with claimed(folder) as claim:
            if overwrite or not _is_current(folder, origin):
                extents = cut(formats, size)
                tasks = [extents] if max_lines else group_into_tasks(extents, size)
                receipts = run_tasks(preparation, tasks, workers, executor, progress)
                finish(claim, preparation, receipts, len(files), origin, add_bos is None, progress)
    return open_tokens(folder.url, store=folder.store)


def _settle_ids(coder: Tokenizer, bos_id: Any, eos_id: Any, add_bos: bool | None, ends: bool, warn: bool) -> None:
    if eos_id is None and ends and isinstance(coder, HuggingFace):
        coder.check_end()
    coder.bos_id = coder.bos_id if bos_id is None else checks.token_id("bos_id", bos_id)
    coder.eos_id = coder.eos_id if eos_id is None else checks.token_id("eos_id", eos_id)
    if add_bos is not None and checks.flag("add_bos", add_bos) and coder.bos_id is None:
        raise ValueError(f"the tokenizer {coder.name} has no BOS token to add; give bos_id")
    if add_bos is None and coder.adds_bos and warn:
        log.warning(NO_BOS, coder.name)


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
        raise FileExistsError(f"{shown(folder.url)} is a corpus already, and {reason}; to replace it, pass overwrite")
    log.info("%s is up to date", shown(folder.url))
    return True
