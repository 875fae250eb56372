from pathlib import Path

from typer.testing import CliRunner

from stagewise.cli.main import app
from stagewise.config.load import load_config


def test_init_writes_a_project_and_never_overwrites_one():
    assert CliRunner().invoke(app, ["init", "."]).exit_code == 0
    assert [stage.name for stage in load_config().stages] == ["small", "large"]
    Path("models.py").write_text("mine")
    again = CliRunner().invoke(app, ["init", "."])
    assert (again.exit_code, Path("models.py").read_text()) == (1, "mine")
    assert "Nothing was written" in again.output
