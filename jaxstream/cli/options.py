"""The flags that several commands have."""

import json
from typing import Any

import click

import jaxstream as js
from jaxstream import rules


def json_object(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    """Returns a flag's JSON. The message leaves the text out, because it may hold credentials."""
    try:
        return dict(json.loads(text)) if text else None
    except (ValueError, TypeError):
        raise click.BadParameter("""it must be a JSON object, such as '{"name": "value"}'""") from None


def _allow(context: click.Context, option: click.Parameter, names: tuple[str, ...]) -> None:
    context.find_root().with_resource(js.allow(*names))  # The root is closed even if a later argument is refused.


allow_option = click.option(
    "--allow",
    metavar="RULE",
    type=click.Choice(list(rules.RULES)),
    multiple=True,
    is_eager=True,  # The argument that names a definition runs the user's module as it is parsed.
    expose_value=False,
    callback=_allow,
    help="Lift the refusal of this name, as js.allow does. The flag may be repeated.",
)
store_option = click.option(
    "--store-options",
    "store",
    metavar="JSON",
    callback=lambda context, option, text: js.Store(options=json_object(context, option, text) or {}),
    help="A JSON object of options for the object store's fsspec client, such as endpoint_url.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, for a program to read.")
decoder_option = click.option(
    "--tokenizer",
    help="Decode with this tokenizer: 'bytes', or a Hugging Face name, folder or file. By default it is the one that "
    "the corpus was prepared with, and a corpus that has none is shown as ids.",
)
