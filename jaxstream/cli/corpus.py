"""`prepare`, `info`, `show` and `verify`."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

import click
import numpy as np
from tqdm import tqdm

import jaxstream as js
from jaxstream import checks
from jaxstream.cli import marking
from jaxstream.cli.terminal import say, table
from jaxstream.sources.corpus import tokens_of
from jaxstream.sources.documents import Scanned
from jaxstream.sources.kept import Kept
from jaxstream.sources.opening import open_unchecked
from jaxstream.sources.verify import problems
from jaxstream.text.chat import TRAIN_ON
from jaxstream.text.inputs import FORMATS, TEXT
from jaxstream.text.report import described
from jaxstream.text.tokenizers import as_tokenizer, tokenizer_of
from jaxstream.text.vocabfiles import NUMBERS

_store_options = click.option(
    "--store-options",
    "store",
    metavar="JSON",
    default="{}",
    callback=lambda context, option, text: js.Store(options=dict(json.loads(text))),
    help="Options for the object store's fsspec client, such as endpoint_url.",
)


_paths = click.argument("paths", nargs=-1, required=True)


def _corpus_options(command: Callable[..., None]) -> Callable[..., None]:
    for add in (
        click.option(
            "--dtype", type=click.Choice(["uint8", "uint16", "uint32", "int32", "int64"]), help="For headerless files."
        ),
        click.option("--column", help="The column of ids, in Parquet or Arrow files."),
        click.option("--labels", help="The column that has -100 for each id that is not trained on."),
        click.option("--eos-id", type=int, help="The token that ends a document, in files with no index."),
        click.option("--bos-id", type=int, help="The token that starts a document, in files with no index."),
        _store_options,
    ):
        command = add(command)
    return command


@click.command()
@click.argument("inputs", nargs=-1, required=True)
@click.option("-o", "--output", required=True, help="The corpus folder or URL to write.")
@click.option("--tokenizer", help="'bytes' (the default), or a Hugging Face tokenizer's name, folder or file.")
@click.option("--vocabulary", metavar="FILE", help="Split on whitespace, with this vocabulary.")
@click.option("--vocabulary-numbers", type=click.Choice(NUMBERS), help="What the numbers in that file are.")
@click.option("--build-vocabulary", metavar="FILE", help="Split on whitespace; build the vocabulary and save it here.")
@click.option("--min-count", type=int, help="When building: rarer tokens become unknown.")
@click.option("--max-size", type=int, help="When building: the most ids, special tokens included.")
@click.option(
    "--format", type=click.Choice(FORMATS), help="A document per line, file, JSON object or row. Default: by ending."
)
@click.option("--field", help="The field or column with the text; a.b for a nested one. Default: text.")
@click.option("--prompt-field", help="A field that goes before --field and is not trained on.")
@click.option("--messages-field", help="In place of --field, one that holds a conversation.")
@click.option("--chat-template", metavar="TEXT|FILE", help="Default: the tokenizer's own.")
@click.option(
    "--template-variables",
    metavar="JSON",
    callback=lambda context, option, text: text and json.loads(text),
    help="An object of what else the template sees.",
)
@click.option("--date", metavar="YYYY-MM-DD", help="The day that the template takes for today.")
@click.option(
    "--train-on",
    type=click.Choice(TRAIN_ON),
    default="assistant",
    help="Every answer (the default), the last, or every token.",
)
@click.option("--add-bos/--no-add-bos", default=None, help="Start each document with BOS. Default: no.")
@click.option("--add-eos/--no-add-eos", default=True, help="End each text with EOS. Default: yes.")
@click.option("--bos-id", type=int, help="The id that --add-bos adds. Default: the tokenizer's.")
@click.option("--eos-id", type=int, help="The id that ends each document. Default: the tokenizer's.")
@click.option("--keep", metavar="FIELD", multiple=True, help="Keep this field beside the tokens. May be repeated.")
@click.option(
    "--skip-empty",
    is_flag=True,
    help="Leave out empty lines, and conversations with no answer. Not for parallel files.",
)
@click.option("--skip-missing", is_flag=True, help="Leave out, and count, records that have no text.")
@click.option("--sort/--no-sort", default=True, help="Read the files in sorted order (the default), or as given.")
@click.option("--max-lines", type=int, help="Stop after this many lines or documents.")
@click.option("--shard-bytes", type=int, help="Input bytes for each shard. Default: 16 MiB to 1 GiB, by the total.")
@click.option("--workers", type=int, help="Processes. Default: one for each core.")
@click.option("--dask", metavar="ADDRESS", help="Run on the cluster of this Dask scheduler.")
@click.option("--overwrite", is_flag=True, help="Replace a corpus at the output, once the new one is complete.")
@click.option("--progress/--no-progress", default=True, help="Show a progress bar.")
@_store_options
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
    """Tokenize text, JSON, CSV or Parquet INPUTS (files, folders or globs) into a corpus.

    Run it again after an interruption, and it resumes. An output that is up to date is left as it is.
    """
    if sum(choice is not None for choice in (tokenizer, vocabulary, build_vocabulary)) > 1:
        raise click.UsageError("give only one of --tokenizer, --vocabulary and --build-vocabulary")
    if build_vocabulary is None and (min_count, max_size) != (None, None):
        raise click.UsageError("--min-count and --max-size go with --build-vocabulary")
    if vocabulary is None and vocabulary_numbers is not None:
        raise click.UsageError("--vocabulary-numbers goes with --vocabulary")
    if build_vocabulary is not None and options["messages_field"] is not None:
        raise click.UsageError("--build-vocabulary counts plain text; for conversations, give --tokenizer")
    if vocabulary is not None:
        tokenizer = js.Vocabulary.load(vocabulary, numbers=vocabulary_numbers, store=options["store"])
    if build_vocabulary is not None:
        prompt, field = options["prompt_field"], options["field"]
        fields = (prompt, field or TEXT) if prompt else (field,) if field else None
        reading = {name: options[name] for name in ("max_lines", "format", "skip_missing", "sort", "store")}
        tokenizer = js.Vocabulary.build(inputs, min_count=min_count or 1, max_size=max_size, fields=fields, **reading)
        kept = os.path.exists(build_vocabulary) and not options["overwrite"]
        if kept and js.Vocabulary.load(build_vocabulary, numbers="ids") != tokenizer:
            raise FileExistsError(f"{build_vocabulary} holds another vocabulary; to replace it, pass --overwrite")
        tokenizer.save(build_vocabulary)
    with contextlib.ExitStack() as stack:
        if dask is not None:
            client = stack.enter_context(checks.extra("distributed", "dask").Client(dask))
            options["executor"] = client.get_executor(pure=False, retries=0)
        _describe(js.prepare(inputs, output, tokenizer=tokenizer or "bytes", **options))


def _manifest(corpus: js.Corpus) -> dict[str, Any]:
    """What `prepare` recorded, if the corpus is the output of one run."""
    manifests = tokens_of(corpus).notes["manifests"]
    return manifests[0][1] if len(manifests) == 1 else {}


def _summary(corpus: js.Corpus) -> dict[str, Any]:
    tokens, manifest = tokens_of(corpus), _manifest(corpus)
    return {
        "corpus": corpus.name,
        "format": ", ".join(dict.fromkeys(shard.format for shard in tokens.shards)) or "jaxstream",
        "shards": len(tokens.shards),
        "tokens": corpus.num_tokens,
        # Counting delimiters would read every token of what may be terabytes.
        "documents": None if isinstance(tokens.documents, Scanned) and corpus.num_tokens > 10**9 else len(corpus),
        "dtype": corpus.dtype.name,
        "tokenizer": corpus.tokenizer,
        "vocab_size": corpus.vocab_size,
        "eos_id": corpus.eos_id,
        "bos_id": corpus.bos_id,
        "pad_id": corpus.pad_id,
        "loss_mask": tokens.loss_mask is not None,
        **{name: count for name, count in manifest.get("prepared", {}).items() if name != "files" and count},
        **({"kept": list(kept)} if (kept := Kept(tokens)) else {}),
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
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(paths: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Describe the corpus at PATHS."""
    corpus = js.open_tokens(paths, **options)
    if as_json:
        figures = {name: _manifest(corpus).get(name) for name in ("trained_tokens", "length_percentiles")}
        click.echo(json.dumps(_summary(corpus) | figures, indent=1))
    else:
        _describe(corpus)


@click.command()
@click.argument("path", metavar="CORPUS")
@click.argument("document", metavar="[N]", type=int, default=0)
@click.option("--tokenizer", help="To decode a corpus that does not keep its own.")
@_corpus_options
def show(path: str, document: int, tokenizer: str | None, **options: Any) -> None:
    """Print document N of CORPUS (by default 0), with the tokens that are trained on marked."""
    corpus = js.open_tokens(path, **options)
    tokens, trained = corpus[document], corpus.loss_mask(document)
    how = "in colour" if marking.in_colour() else f"between {marking.OPEN} and {marking.CLOSE}"
    say(f"document {document}: {len(tokens):,} tokens, of which {trained.sum():,} are trained on, {how}")
    source = tokens_of(corpus)
    if len(tokens) and (values := Kept(source).at(int(source.documents.starts(np.array([document]))[0]))):
        say(marking.kept_line(values))
    decoder = tokenizer_of(source) if tokenizer is None else as_tokenizer(tokenizer)
    click.echo(marking.marked(marking.runs_of(tokens, trained, decoder), keep_lines=True))


@click.command()
@_paths
@_corpus_options
def verify(paths: tuple[str, ...], **options: Any) -> None:
    """Read all of the corpus at PATHS, check every checksum and offset, and name what is damaged."""
    tokens = open_unchecked(paths, **options)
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
