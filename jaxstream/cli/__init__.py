"""The `jaxstream` command."""

import logging
from typing import Any

import click

from jaxstream import __version__, rules
from jaxstream.cli.corpus import info, prepare, show, verify
from jaxstream.cli.lookups import explain, find, plan
from jaxstream.cli.options import allow_option
from jaxstream.cli.terminal import printable


class _Commands(click.Group):
    """The group of commands. It gives each the flag --allow, and shows users' mistakes without a traceback."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for command in self.commands.values():
            allow_option(command)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, IndexError, ImportError) as error:
            raise click.ClickException(printable(_message(error))) from error


def _message(error: Exception) -> str:
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith("jaxstream")]
    if isinstance(error, rules.Refused):
        return "; ".join([error.reason, *notes]) + f". If you do mean it, pass --allow {error.rule}"
    return "; ".join([str(error), *notes])


class _Warnings(logging.Handler):
    """A handler that shows each warning once, since a vocabulary and then a corpus may look at the same files."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if message not in self._shown:
            self._shown.add(message)
            click.echo(f"Warning: {printable(message)}", err=True)


@click.group(cls=_Commands, commands=[prepare, info, show, verify, plan, explain, find])
@click.version_option(__version__)
@click.pass_context
def main(ctx: click.Context) -> None:
    """Prepare token corpora, and look into training runs."""
    log = logging.getLogger("jaxstream")
    warnings = _Warnings()
    log.addHandler(warnings)
    ctx.call_on_close(lambda: log.removeHandler(warnings))
