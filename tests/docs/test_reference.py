import json
import re
import runpy

import jsonschema
import pytest

import stagewise
from running import CHECKOUT
from stagewise.config.load import TOP_LEVEL
from stagewise.config.schema.schema_errors import SECTIONS, keys_of
from stagewise.config.schema.sections import Compose
from stagewise.config.schema.settings import TaskSettings
from stagewise.config.search import Range, Search
from stagewise.config.stage_configs import STAGE_LEVEL
from stagewise.config.yaml_reader import read_file

SCHEMA = CHECKOUT / "config/schema.json"
CONFIGS = [
    CHECKOUT / "config/config.yaml",
    CHECKOUT / "src/stagewise/cli/template/config.yaml",
    *sorted(CHECKOUT.glob("examples/*/config/*.yaml")),
]


def test_the_reference_covers_every_key_and_no_other():
    text = (CHECKOUT / "docs/reference/configuration.md").read_text()
    firsts = [line.split("|")[1] for line in text.partition("## How the file")[0].splitlines() if line.startswith("|")]
    listed = {key for cell in firsts for key in re.findall(r"`([\w.]+)`", cell)}
    inner = {f"{name}.{key}" for name, section in SECTIONS.items() for key in keys_of(section)}
    beside_arguments = {"data.splits", "optimizer.groups", "resources.gpu_model"}
    inner |= {f"tasks.{key}" for key in keys_of(TaskSettings)}
    inner |= {f"search.{key}" for key in keys_of(Search)} | {f"sweep.{key}" for key in keys_of(Range)}
    inner |= {f"compose.{key}" for key in keys_of(Compose)}
    beside_arguments |= {f"scheduler.{key}" for key in ("interval", "frequency", "monitor")}
    assert listed - SECTIONS.keys() == ({*TOP_LEVEL, *STAGE_LEVEL} | inner | beside_arguments) - SECTIONS.keys()


def test_the_manual_names_the_whole_python_interface():
    text = (CHECKOUT / "docs/reference/python.md").read_text()
    assert [name for name in stagewise.__all__ if not (getattr(stagewise, name) and f"`{name}" in text)] == []


def test_the_shipped_schema_is_current():
    assert SCHEMA.read_text() == runpy.run_path(str(CHECKOUT / "docs/make_schema.py"))["schema_text"](), (
        "run make format"
    )


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: "/".join(path.parts[-3:]))
def test_the_schema_takes_real_configs_and_refuses_a_typo(path):
    config, schema = read_file(path, "").plain(), json.loads(SCHEMA.read_text())
    jsonschema.validate(config, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**config, "stages": [{"name": "a", "loader": {"batchsize": 1}}]}, schema)
