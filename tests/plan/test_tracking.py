import shutil
from pathlib import Path

import pytest

from harness import STORE, command, config, plan, run_training_job, train
from stagewise import StagewiseError


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def tracking(*patterns, steps=1):
    return config(track=list(patterns), stages=[{"name": "a", "steps": steps}])


@pytest.fixture(autouse=True)
def files():
    write_files({"data/cat/1": "1", "data/cat/2": "2", "data/dog/3": "3", "elsewhere/4": "4"})
    Path("data/linked").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../data")


@pytest.mark.parametrize(
    ("patterns", "edit", "undo"),
    [
        (["data"], lambda: write_files({"elsewhere/4": "5"}), lambda: write_files({"elsewhere/4": "4"})),
        (
            ["data/[cd]*/*"],
            lambda: shutil.move("data/cat/2", "data/dog/2"),
            lambda: shutil.move("data/dog/2", "data/cat/2"),
        ),
        (
            ["data/cat/1", "data/cat/2"],
            lambda: write_files({"data/cat/1": "2", "data/cat/2": "1"}),
            lambda: write_files({"data/cat/1": "1", "data/cat/2": "2"}),
        ),
    ],
    ids=["under a link", "moved", "swapped"],
)
def test_an_edit_that_keeps_the_set_of_contents_trains_anew_and_its_undoing_nothing(patterns, edit, undo, caplog):
    before = train(tracking(*patterns))
    edit()
    assert train(tracking(*patterns)) != before
    assert "Resuming" not in caplog.text
    undo()
    assert train(tracking(*patterns)) == before
    assert before.record().attempts == 1


def test_a_result_that_stepped_aside_is_found_after_the_first_was_cleaned_away():
    first = train(tracking("data"))
    write_files({"elsewhere/4": "5"})
    second = train(tracking("data"))
    command("clean", "--delete")
    assert not first.path.exists()
    assert train(tracking("data")) == second


def test_moving_all_the_tracked_files_trains_nothing():
    before = train(tracking("data/cat"))
    shutil.move("data/cat", "kept")
    assert train(tracking("kept")) == before


def test_a_job_refuses_a_tracked_file_that_was_edited_after_the_run_began():
    made = plan(tracking("data/cat/1"))
    write_files({"data/cat/1": "edited"})
    with pytest.raises(StagewiseError, match=r"What `track` lists \(data/cat/1\) has changed since this run began"):
        run_training_job(made, made.stages[0])
    folder = STORE.folder(made.stages[0].fingerprint)
    assert folder.final_checkpoint() is None
    write_files({"data/cat/1": "1"})
    assert train(tracking("data/cat/1")) == folder
