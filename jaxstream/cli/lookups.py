"""`plan`, `explain` and `find`: look-ups on the batches that a user's module defines."""

import functools
import json
from typing import Any

import click
import numpy as np

import jaxstream as js
from jaxstream.cli import marking
from jaxstream.cli.forecast import draw, forecast
from jaxstream.cli.options import decoder_option, json_option
from jaxstream.cli.references import named_value
from jaxstream.cli.terminal import say, table
from jaxstream.corpus.kept import Kept
from jaxstream.definitions.definition import node_of
from jaxstream.inspecting.explain import Span
from jaxstream.tokenizing.tokenizers import as_tokenizer, tokenizer_of


def _load(context: click.Context, option: click.Parameter, reference: str) -> js.Batches:
    """Runs the user's module, and returns the batches that it defines."""
    value = named_value(reference)
    value = value() if callable(value) else value
    if not isinstance(value, js.Batches):
        name = reference.rpartition(":")[2]
        raise click.BadParameter(f"{name} must be batches, or a function that returns them, not {type(value).__name__}")
    return value


_batches = click.argument("batches", metavar="MODULE:NAME", callback=_load)
_NAMING = (
    "MODULE:NAME says where the batches are defined, as in train:batches or path/train.py:batches. NAME may also be a "
    "function with no arguments that returns them. The module is run, so keep its training under a main guard."
)


@click.command(epilog=_NAMING)
@_batches
@click.option("--step", type=int, required=True, help="The step to show. The first is 0.")
@click.option("--row", "only", type=int, multiple=True, help="Show only this row. The flag may be repeated.")
@decoder_option
@click.option(
    "--chars",
    type=click.IntRange(0),
    default=200,
    show_default=True,
    help="How many characters to show of each document's part in a row. 0 shows all of them.",
)
@json_option
def explain(
    batches: js.Batches, step: int, only: tuple[int, ...], tokenizer: str | None, chars: int, as_json: bool
) -> None:
    """Show what the batch of one step holds.

    Each row is listed with its source, epoch, documents, files, kept fields and text. In a corpus with a loss mask,
    the tokens that are trained on are marked. With --row, a stream's records get their line or row too, for which
    their part of the file is read again.
    """
    reader = _SpanReader(tokenizer, locate=bool(only and node_of(batches).traits.raw))
    rows = [row for row in batches.explain(step) if not only or row.row in only]
    if as_json:
        listed = [
            {"row": row.row, "source": row.source, "epoch": row.epoch, "spans": [reader.read(s)[0] for s in row.spans]}
            for row in rows
        ]
        click.echo(json.dumps({"step": step, "rows": listed}))
        return
    for row in rows:
        source = f"  source {row.source}" if row.source else ""
        say(f"row {row.row}{source}  epoch {row.epoch}")
        for span in row.spans:
            fields, runs = reader.read(span)
            say(f"  {_heading(span)}")
            if "where" in fields:
                say(f"    {fields['where']}")
            if "kept" in fields:
                say(f"    {marking.kept_line(fields['kept'])}")
            text = marking.marked(runs, chars=chars)
            if text:
                click.echo(f"    {text}")


class _SpanReader:
    """Reads the text and the kept fields of spans. It opens each corpus's tokenizer and kept fields once."""

    def __init__(self, tokenizer: str | None, *, locate: bool) -> None:
        self._locate = locate
        self._given = None if tokenizer is None else as_tokenizer(tokenizer)
        self._tokenizer_of = functools.cache(tokenizer_of)
        self._kept_of = functools.cache(Kept)

    def read(self, span: Span) -> tuple[dict[str, Any], list[marking.Run]]:
        """Returns the span's fields for JSON, and its text in runs that are or are not trained on."""
        fields = {name: getattr(span, name) for name in ("document", "start", "stop", "files", "masked")}
        if self._locate:
            fields["where"] = span.where()
        if span.corpus is None:
            return fields, []
        tokens = span.tokens()
        decoder = self._given or self._tokenizer_of(span.corpus)
        fields |= {"text": decoder.decode(tokens)} if decoder else {"tokens": tokens.tolist()}
        trained = np.zeros(len(tokens), bool)  # Only a loss mask makes marks worth showing.
        if span.corpus.loss_mask is not None:
            trained = span.corpus.trained(np.array([span.first]), np.array([len(tokens)]))
            fields["trained"] = trained.tolist()
        kept = self._kept_of(span.corpus).at(span.first) if len(tokens) else None
        if kept:
            fields["kept"] = kept
        return fields, marking.runs_of(tokens, trained, decoder)


def _heading(span: Span) -> str:
    if span.start is None:
        parts = [f"record {span.document}"]
    else:
        parts = [f"document {span.document}", f"tokens {span.start}:{span.stop}"]
    if span.masked:
        parts.append("masked")
    return "  ".join([*parts, ", ".join(span.files)]).rstrip()


@click.command(epilog=_NAMING)
@_batches
@click.option("--document", type=int, required=True, help="The document's or record's number in its source.")
@click.option("--source", help="In a mixture, the name of the source that the document is in.")
@click.option("--from-step", type=int, default=0, show_default=True, help="The first step to look at.")
@click.option("--steps", type=int, help="Stop before this step. By default it is the end, so endless batches need it.")
@json_option
def find(
    batches: js.Batches, document: int, source: str | None, from_step: int, steps: int | None, as_json: bool
) -> None:
    """List the steps and rows in which a document occurs."""
    found = batches.find(document, range(from_step, _steps(batches, steps)), source=source)
    if as_json:
        click.echo(json.dumps({"scanned": found.scanned, "found": [place._asdict() for place in found]}))
        return
    table([("step", "row"), *((str(step), str(row)) for step, row in found)])
    if found.scanned:
        say("A sampler here has no inverse, so its indices were scanned.")


def _steps(batches: js.Batches, steps: int | None) -> int:
    if steps is None and batches.num_steps is None:
        raise click.UsageError("these batches are endless; give --steps")
    return len(batches) if steps is None else steps


@click.command(epilog=_NAMING)
@_batches
@click.option(
    "--steps",
    type=click.IntRange(1),
    help="How many steps the run has. By default it is all of them, so endless batches need it.",
)
@click.option(
    "--max-epochs",
    type=float,
    default=4,
    show_default=True,
    help="Warn of each source that the run goes through more times than this.",
)
@click.option(
    "--plot",
    metavar="FILE",
    help="Draw the documents' lengths and each source's share by step to this image. It needs the extra 'plot'.",
)
@json_option
def plan(batches: js.Batches, steps: int | None, max_epochs: float, plot: str | None, as_json: bool) -> None:
    """Say what a run will see, without reading its batches.

    It gives the shapes, and each source's tokens, epochs and fill, and what is cut or left out. It warns if the data
    ends too soon or repeats too often.
    """
    report = forecast(node_of(batches), _steps(batches, steps), max_epochs)
    if plot is not None:
        draw(node_of(batches), report["steps"], plot)
    if as_json:
        click.echo(json.dumps(report, indent=1))
        return
    say(f"{report['steps']:,} steps")
    for shape in report["shapes"]:
        say("shape  " + ", ".join(f"{name} {dims}" for name, dims in shape.items()))
    say()
    formats = {"tokens": ",", "epochs": ",.2f", "steps_per_epoch": ",.1f", "fill": ".2%"}
    lines = [["source", "kind", *(name.replace("_", " ") for name in formats), "lost each epoch"]]
    for source in report["sources"]:
        figures = ("-" if source[name] is None else format(source[name], style) for name, style in formats.items())
        lost = ", ".join(f"{count:,} {what}" for what, count in source["lost"].items() if count)
        lines.append([source["source"] or "-", source["kind"], *figures, lost or "nothing"])
    table(lines)
    for warning in report["warnings"]:
        say(f"Warning: {warning}")
