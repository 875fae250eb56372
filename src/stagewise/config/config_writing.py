"""Writes one variant as a config of its own."""

import re
from typing import Any

import yaml

from stagewise import secret_values
from stagewise.config.names import MAX_NAME, safe_name
from stagewise.config.tree import BASE
from stagewise.config.variants import Variant
from stagewise.nested import tree_map

_NAME = re.compile(r"(?<!\\)\$\{ *name *\}")  # the new config has another name, which must change no setting
_OF_SEARCH = ("sweep", "search", "ensemble")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        if data == BASE:
            return self.represent_scalar("tag:yaml.org,2002:merge", data)
        is_word = re.fullmatch(r"[A-Za-z_/][\w./-]*", data)  # other text, such as 1e-3, could be read as a number
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def config_text(variant: Variant, run_name: str) -> str:
    """Return the config with the variant's values, and without what chooses among variants. References stay."""
    config: dict[str, Any] = {
        key: value for key, value in variant.combination.root.plain().items() if key not in _OF_SEARCH
    }
    config["stages"] = [{key: one for key, one in stage.items() if key != "promote"} for stage in config["stages"]]
    of_run = {task.name for task in variant.run_tasks}
    tasks = {
        name: task for name, task in (config.pop("tasks", None) or {}).items() if safe_name(str(name)) not in of_run
    }
    name = run_name.removesuffix("-debug").encode()[: MAX_NAME - len("-best")].decode(errors="ignore")
    written = str(config.pop("name", None) or "default")
    config = tree_map(lambda text: _NAME.sub(lambda _: written, text) if isinstance(text, str) else text, config)
    config = {"name": f"{name}-best", **config, **({"tasks": tasks} if tasks else {})}
    return yaml_text(config)


def escaped(text: str) -> str:
    """Escape every `${` except in references to secrets, so that a config reads the text as it is."""
    return re.sub(r"\$\{(?!secret:)", r"\\${", text)


def yaml_text(config: dict[str, Any]) -> str:
    return secret_values.hide(yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000))
