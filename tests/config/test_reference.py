from pydantic import BaseModel

from running import CHECKOUT
from stagewise.config.schema import Settings
from stagewise.config.validation import keys_of


def test_the_reference_covers_every_key():
    text = (CHECKOUT / "docs/configuration.md").read_text()
    keys = []
    for name, field in Settings.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
        keys += [f"{name}.{key}" for key in keys_of(field.annotation)] if is_section else [name]
    assert [key for key in keys if f"`{key}`" not in text] == []
