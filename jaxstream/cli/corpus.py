"""`prepare`, `info`, `show` and `verify`."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import click
import numpy as np
from tqdm import tqdm

import jaxstream as js
from jaxstream import checks
from jaxstream.cli import marking
from jaxstream.cli.options import decoder_option, json_object, json_option, store_option
from jaxstream.cli.references import named_value
from jaxstream.cli.terminal import say, table
from jaxstream.corpus.corpus import tokens_of
from jaxstream.corpus.kept import Kept
from jaxstream.corpus.opening import open_unchecked
from jaxstream.corpus.verify import problems
from jaxstream.preparing.report import described
from jaxstream.sources.formats import table_formats
from jaxstream.sources.tables.block import TEXT
from jaxstream.tokenizing.chat.rendering import TRAIN_ON
from jaxstream.tokenizing.tokenizers import as_tokenizer, tokenizer_of
from jaxstream.tokenizing.vocabfiles import NUMBERS

_paths = click.argument("paths", nargs=-1, required=True)


def _field(context: click.Context, option: click.Parameter, name: str | None) -> str | int | None:
    return int(name) if name and name.isascii() and name.isdigit() else name


def _function(context: click.Context, option: click.Parameter, reference: str | None) -> Any:
    function = None if reference is None else named_value(reference)
    if not (reference is None or callable(function)):
        raise click.BadParameter(f"{reference} must be a function of one record")
    return function


def _special_tokens(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    return given[0] if given in (("text",), ("ids",)) else given or None


def _open_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `open_tokens` that the flags of `_corpus_options` stand for."""
    if not options.pop("no_labels"):
        return options
    if options["labels"] is not None:
        raise click.UsageError("give only one of --labels and --no-labels")
    return options | {"labels": False}


def _corpus_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds a flag for each argument of `open_tokens`."""
    dtypes = click.Choice(["uint8", "uint16", "uint32", "int32", "int64"])
    for add in (
        store_option,
        click.option("--bos-id", type=int, help="The id that starts each document, in files with no index of them."),
        click.option("--eos-id", type=int, help="The id that ends each document, in files with no index of them."),
        click.option("--no-labels", is_flag=True, help="With --column, ignore any columns of labels or loss masks."),
        click.option("--labels", help="With --column, the column that has -100 for each id that is not trained on."),
        click.option("--column", help="The column that holds each document's ids, in Parquet or Arrow files."),
        click.option("--dtype", type=dtypes, help="The type of the ids, in files that have no header to say it."),
    ):
        command = add(command)
    return command


@click.command()
@click.argument("inputs", nargs=-1, required=True)
@click.option("-o", "--output", required=True, help="The folder or URL to write the corpus to.")
@click.option("--tokenizer", help="'bytes' (the default), or a Hugging Face tokenizer's name, folder or file.")
@click.option("--vocabulary", metavar="FILE", help="Split the text at ASCII spaces, and take the ids from this file.")
@click.option(
    "--vocabulary-numbers",
    type=click.Choice(NUMBERS),
    help="What the numbers in the --vocabulary file are. By default, ids after a tab and counts after a space.",
)
@click.option(
    "--build-vocabulary",
    metavar="FILE",
    help="Split the text at ASCII spaces, build a vocabulary from the inputs, and save it to this file.",
)
@click.option("--min-count", type=int, help="With --build-vocabulary, a token that occurs less often becomes unknown.")
@click.option("--max-size", type=int, help="With --build-vocabulary, the most ids to have, special tokens included.")
@click.option(
    "--format",
    type=click.Choice(list(table_formats())),
    help="What makes a document: each line, each file, each JSON object or each row of a table. By default it goes by "
    "each file's ending.",
)
@click.option(
    "--field",
    callback=_field,
    help="The field or column that holds the text, by default 'text'. 'a.b' names a nested one, and a number names a "
    "column of a file with no header, counting from 0.",
)
@click.option(
    "--prompt-field", callback=_field, help="A field whose text goes before that of --field, and is not trained on."
)
@click.option(
    "--messages-field", callback=_field, help="In place of --field, the field with a conversation's messages."
)
@click.option(
    "--where",
    metavar="MODULE:NAME",
    callback=_function,
    help="Keep only the records for which this function, such as clean.py:is_good, returns true.",
)
@click.option(
    "--map",
    metavar="MODULE:NAME",
    callback=_function,
    help="Tokenize the record that this function returns for each record.",
)
@click.option(
    "--chat-template",
    metavar="TEXT|FILE",
    help="The Jinja template that turns a conversation into text. By default it is the tokenizer's own.",
)
@click.option(
    "--template-variables",
    metavar="JSON",
    callback=json_object,
    help="""A JSON object of further variables for the chat template, such as '{"enable_thinking": false}'.""",
)
@click.option("--date", metavar="YYYY-MM-DD", help="The day that the chat template takes for today.")
@click.option(
    "--train-on",
    type=click.Choice(TRAIN_ON),
    default="assistant",
    help="What counts in a conversation's loss: every answer (the default), the last answer, or every token.",
)
@click.option(
    "--add-bos/--no-add-bos",
    default=None,
    help="Start each document with BOS, or add nothing but EOS. By default plain text gets what the tokenizer itself "
    "puts around it.",
)
@click.option(
    "--add-eos/--no-add-eos",
    default=True,
    help="End each document with EOS (the default). A conversation always ends as its template ends it.",
)
@click.option("--bos-id", type=int, help="The id that --add-bos adds. By default it is the tokenizer's.")
@click.option("--eos-id", type=int, help="The id that ends each document. By default it is the tokenizer's.")
@click.option(
    "--special-tokens",
    metavar="text|ids|TOKEN",
    multiple=True,
    callback=_special_tokens,
    help="Read the names of special tokens in the input as text (the default, if they are rare) or as ids. Repeat the "
    "flag with a token's name to read only those as ids.",
)
@click.option(
    "--keep",
    metavar="FIELD",
    multiple=True,
    callback=lambda context, option, names: [_field(context, option, name) for name in names],
    help="Keep this field, such as an id or a URL, beside each document's tokens. The flag may be repeated.",
)
@click.option(
    "--skip-empty",
    is_flag=True,
    help="Leave out empty texts, and conversations with no answer. It would put parallel files out of line.",
)
@click.option("--skip-missing", is_flag=True, help="Leave out records that have no text. Otherwise one stops the run.")
@click.option("--sort/--no-sort", default=True, help="Read the files in sorted order (the default), or as given.")
@click.option("--max-lines", type=int, help="Stop after this many lines or records.")
@click.option(
    "--shard-bytes",
    type=int,
    help="How many bytes of input go into each shard. By default it is 16 MiB to 1 GiB, more for a larger input.",
)
@click.option("--workers", type=int, help="How many processes tokenize. By default there is one for each core.")
@click.option("--dask", metavar="ADDRESS", help="Tokenize on the cluster of the Dask scheduler at this address.")
@click.option("--overwrite", is_flag=True, help="Replace a corpus at the output, once the new one is complete.")
@click.option("--progress/--no-progress", default=True, help="Show a progress bar (the default).")
@store_option
def prepare(
    inputs: tuple[str, ...],
    output: str,
    tokenizer: Any,
    vocabulary: str | None,
    vocabulary_numbers: str | None,
    build_vocabulary: str | None,
    min_count: int | None,
    max_size: int | None,
    dask: str | None,
    **options: Any,
) -> None:
    """Tokenize text or conversations into a corpus.

    INPUTS are files, folders, globs or URLs of text, JSON, CSV or Parquet. Run the command again after an
    interruption, and it resumes. An output that is up to date is left as it is.
    """
    if sum(choice is not None for choice in (tokenizer, vocabulary, build_vocabulary)) > 1:
        raise click.UsageError("give only one of --tokenizer, --vocabulary and --build-vocabulary")
    if build_vocabulary is None and (min_count, max_size) != (None, None):
        raise click.UsageError("--min-count and --max-size go with --build-vocabulary")
    if vocabulary is None and vocabulary_numbers is not None:
        raise click.UsageError("--vocabulary-numbers goes with --vocabulary")
    if build_vocabulary is not None and options["messages_field"] is not None:
        raise click.UsageError("--build-vocabulary counts plain text; for conversations, give --tokenizer")
    if build_vocabulary is not None and (options["where"] or options["map"]):
        raise click.UsageError(
            "--build-vocabulary counts the files as they are; with --where or --map, give --vocabulary"
        )
    if vocabulary is not None:
        tokenizer = js.Vocabulary.load(vocabulary, numbers=vocabulary_numbers, store=options["store"])
    if build_vocabulary is not None:
        tokenizer = _built_vocabulary(inputs, build_vocabulary, min_count or 1, max_size, options)
    with contextlib.ExitStack() as stack:
        if dask is not None:
            client = stack.enter_context(checks.extra("distributed", "dask").Client(dask))
            options["executor"] = client.get_executor(pure=False, retries=0)
        _describe(js.prepare(inputs, output, tokenizer=tokenizer or "bytes", **options))


def _built_vocabulary(
    inputs: tuple[str, ...], path: str, min_count: int, max_size: int | None, options: dict[str, Any]
) -> js.Vocabulary:
    """Counts the text that `prepare` will read with these options, and saves the vocabulary."""
    named = (options["prompt_field"], TEXT if options["field"] is None else options["field"])
    fields = tuple(field for field in named if field is not None)
    reading = {name: options[name] for name in ("max_lines", "format", "skip_missing", "sort", "store")}
    vocabulary = js.Vocabulary.build(inputs, min_count=min_count, max_size=max_size, fields=fields, **reading)
    if os.path.exists(path) and not options["overwrite"] and js.Vocabulary.load(path, numbers="ids") != vocabulary:
        raise FileExistsError(f"{path} holds another vocabulary; to replace it, pass --overwrite")
    vocabulary.save(path)
    return vocabulary


def _manifest(corpus: js.Corpus) -> Mapping[str, Any]:
    """Returns what `prepare` recorded, if the corpus is the output of one run."""
    manifests = tokens_of(corpus).manifests
    return manifests[0] if len(manifests) == 1 else {}


def _summary(corpus: js.Corpus) -> dict[str, Any]:
    tokens = tokens_of(corpus)
    manifest = _manifest(corpus)
    kept = list(Kept(tokens))
    return {
        "corpus": corpus.name,
        "format": ", ".join(dict.fromkeys(shard.format for shard in tokens.shards)) or "jaxstream",
        "shards": len(tokens.shards),
        "tokens": corpus.num_tokens,
        # Counting delimiters would read every token of what may be terabytes.
        "documents": None if tokens.by_delimiter and corpus.num_tokens > 10**9 else len(corpus),
        "dtype": corpus.dtype.name,
        "tokenizer": corpus.tokenizer,
        "vocab_size": corpus.vocab_size,
        "eos_id": corpus.eos_id,
        "bos_id": corpus.bos_id,
        "pad_id": corpus.pad_id,
        "loss_mask": tokens.loss_mask is not None,
        **{name: count for name, count in manifest.get("prepared", {}).items() if name != "files" and count},
        **({"kept": kept} if kept else {}),
        "fingerprint": corpus.fingerprint,
    }


def _describe(corpus: js.Corpus) -> None:
    known = {name: value for name, value in _summary(corpus).items() if value is not None and value is not False}
    counts = ("tokens", "documents")
    known |= described(_manifest(corpus))
    table([(name, f"{value:,}" if name in counts else str(value)) for name, value in known.items()])


@click.command()
@_paths
@_corpus_options
@json_option
def info(paths: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Describe a corpus: its size, its tokenizer and its fingerprint.

    PATHS are a corpus's folder, or token files, globs or URLs, as `open_tokens` takes them.
    """
    corpus = js.open_tokens(paths, **_open_options(options))
    if as_json:
        figures = {name: _manifest(corpus).get(name) for name in ("trained_tokens", "length_percentiles")}
        click.echo(json.dumps(_summary(corpus) | figures, indent=1))
    else:
        _describe(corpus)


@click.command()
@click.argument("path", metavar="CORPUS")
@click.argument("document", metavar="[N]", type=int, default=0)
@decoder_option
@_corpus_options
def show(path: str, document: int, tokenizer: str | None, **options: Any) -> None:
    """Print a document, and mark the tokens that are trained on.

    CORPUS is a corpus's folder, or a token file, glob or URL. N is the document's number, by default 0.
    """
    corpus = js.open_tokens(path, **_open_options(options))
    tokens = corpus[document]
    trained = corpus.loss_mask(document)
    how = "in colour" if marking.in_colour() else f"between {marking.OPEN} and {marking.CLOSE}"
    say(f"document {document}: {len(tokens):,} tokens, of which {trained.sum():,} are trained on, {how}")
    source = tokens_of(corpus)
    values = Kept(source).at(int(source.documents.starts(np.array([document]))[0])) if len(tokens) else {}
    if values:
        say(marking.kept_line(values))
    decoder = tokenizer_of(source) if tokenizer is None else as_tokenizer(tokenizer)
    click.echo(marking.marked(marking.runs_of(tokens, trained, decoder), keep_lines=True))


@click.command()
@_paths
@_corpus_options
def verify(paths: tuple[str, ...], **options: Any) -> None:
    """Check a whole corpus, and name the files that are damaged.

    PATHS are a corpus's folder, or token files, globs or URLs. Every file is read, and its size, checksum and offsets
    are checked. In a format with no checksums, the range of the ids is checked instead. Damage gives exit status 1.
    """
    tokens = open_unchecked(paths, **_open_options(options))
    found = [problem for shard in tqdm(tokens.shards, unit="shard", disable=None) for problem in problems(shard)]
    kept = Kept(tokens)
    found += kept.problems()
    for problem in found:
        say(problem)
    files = tokens.content.files
    count = len(files) + kept.file_count
    if found:
        raise click.ClickException(f"{len(found)} of {count} files are damaged")
    unsummed = " (their format has no checksums)" if any(file.checksums is None for file in files) else ""
    say(f"all {count} files are sound{unsummed}")
