"""The `jaxstream` command."""

import logging
from typing import Any

import click

from jaxstream import __version__
from jaxstream.cli.corpus import info, prepare, show, verify
from jaxstream.cli.runs import explain, find, plan
from jaxstream.cli.terminal import printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, IndexError, ImportError) as error:
            notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("jaxstream")]
            raise click.ClickException(printable("; ".join([str(error), *notes]))) from error


class _Warnings(logging.Handler):
    """Shows each once, though building a vocabulary and then a corpus looks at the same files twice."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            click.echo(f"Warning: {printable(message)}", err=True)


@click.group(cls=_Commands, commands=[prepare, info, show, verify, plan, explain, find])
@click.version_option(__version__)
@click.pass_context
def main(ctx: click.Context) -> None:
    """Prepare token corpora, and look into training runs."""
    log, warnings = logging.getLogger("jaxstream"), _Warnings()
    log.addHandler(warnings)
    ctx.call_on_close(lambda: log.removeHandler(warnings))
