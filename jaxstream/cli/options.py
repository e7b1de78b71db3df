"""The flags that several commands have."""

import json
from typing import Any

import click

import jaxstream as js


def json_object(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    """A flag's JSON. The message leaves the text out, because it may hold credentials."""
    try:
        return dict(json.loads(text)) if text else None
    except (ValueError, TypeError):
        raise click.BadParameter("""it must be a JSON object, such as '{"name": "value"}'""") from None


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
