import dataclasses
import io
import tarfile

import pytest
import torch

from harness import config, load, stop_at, train
from running import CHECKOUT
from stagewise.checkpoints.stage_entry import ProcessState, StageEntry
from stagewise.checkpoints.storage import load_checkpoint, save_checkpoint
from stagewise.errors import StagewiseError
from stagewise.store.records import FORMAT


def stopped_with(**changes):
    """Stop a stage, and change the entry of its checkpoint."""
    path = stop_at(config(), 5).checkpoint_at(5)
    checkpoint = load_checkpoint(path)
    checkpoint["stagewise"].update(changes)
    save_checkpoint(checkpoint, path)


@pytest.mark.parametrize("archive", ["format-1-module", "format-1-killed", "format-2-module"])
def test_no_field_that_a_release_has_stored_is_renamed_or_dropped(archive):
    with tarfile.open(CHECKOUT / f"tests/stored/{archive}.tar.gz") as packed:
        name = next(name for name in packed.getnames() if name.endswith("/checkpoint.ckpt"))
        stored = torch.load(io.BytesIO(packed.extractfile(name).read()), weights_only=True)["stagewise"]
    entry = load(train(config()).path)["stagewise"]
    assert stored.keys() - entry.keys() == {"hugging_face"}  # which the migration turns into `pretrained`
    assert stored["processes"][0].keys() <= entry["processes"][0].keys()


def test_the_manual_names_each_field():
    text = (CHECKOUT / "docs/design/architecture.md").read_text()
    fields = [*dataclasses.fields(StageEntry), *dataclasses.fields(ProcessState)]
    assert [field.name for field in fields if f"`{field.name}`" not in text] == []


def test_a_checkpoint_of_a_newer_format_is_refused():
    stopped_with(format=FORMAT + 1)
    with pytest.raises(StagewiseError, match="written by a newer Stagewise"):
        train(config())


def test_a_field_that_a_later_release_has_added_is_passed_over(caplog):
    stopped_with(unheard_of=1)
    assert train(config()).record().state == "done"
    assert "Resuming at step 5" in caplog.text
