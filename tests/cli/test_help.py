import pytest
import typer

from harness import command
from stagewise.cli.main import app


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_each_command_has_its_help(name):
    assert "Usage" in command(name, "--help")


def test_brackets_in_the_help_stay_text():
    assert "hf://org/repo[@revision][/file]" in command("inspect", "--help")
