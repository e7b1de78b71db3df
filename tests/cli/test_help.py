import click
import pytest

from jaxstream.cli import main
from tests.support import command


@pytest.mark.parametrize("name", main.commands)
def test_every_flag_and_argument_is_explained(name):
    prose = command(name, "--help").stdout.partition("\n\n")[2]
    for parameter in main.commands[name].params:
        if isinstance(parameter, click.Option):
            assert parameter.help.endswith("."), parameter.name
        else:
            assert parameter.human_readable_name.strip("[]") in prose


@pytest.mark.parametrize("flag", ["--store-options", "--template-variables"])
@pytest.mark.parametrize("text", ["{secret: 1}", '"secret"', "5"])
def test_a_flag_that_is_not_a_json_object_is_named_and_not_repeated(tmp_path, flag, text):
    said = command("prepare", tmp_path, "-o", tmp_path / "out", flag, text, code=2).output
    assert flag in said and "must be a JSON object" in said and "secret" not in said
