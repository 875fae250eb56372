import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import STORE
from stagewise import StagewiseError
from stagewise.store import atomic, locks
from stagewise.store.folders import Store
from stagewise.store.metrics_table import MetricsTable

HOLDER = """
from pathlib import Path
from stagewise.store import locks
with locks.hold(Path("lock"), print):
    print("held", flush=True)
    input()
"""


def test_a_second_writer_learns_of_the_first_and_gets_the_lock_when_it_dies():
    holders = []
    with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with locks.hold(Path("lock"), lambda holder: (holders.append(holder), first.kill())):
            assert holders[0].startswith(f"process {first.pid} on ")


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else():
    def write_half():
        with atomic.replacing(Path("file")) as temporary:
            temporary.write_text("half")
            raise OSError(28, "No space left on device")

    atomic.write_text(Path("file"), "old")
    with pytest.raises(StagewiseError, match="file could not be written: No space left on device"):
        write_half()
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"file": "old"}


def test_a_link_never_replaces_a_users_folder():
    Path("mine").mkdir()
    with pytest.raises(StagewiseError, match="mine is in the way"):
        atomic.symlink(Path("mine"), Path("elsewhere"))


def test_the_metrics_table_drops_lost_steps_and_a_torn_line_and_gains_columns():
    Path("m.csv").write_text("step,loss\n1,0.5\n2,0.4\n3,0.3\n4,0.")
    MetricsTable.open(Path("m.csv"), 2).add(3, {"loss": 0.25, "=SUM(A1)": 1.0})
    assert Path("m.csv").read_text() == "step,loss,'=SUM(A1)\n1,0.5,\n2,0.4,\n3,0.25,1.0\n"


@pytest.mark.parametrize(("text", "message"), [(json.dumps({"format": 99}), "newer Stagewise"), ("{", "damaged")])
def test_a_record_that_cannot_be_read_is_named(text, message):
    folder = STORE.folder("0123")
    atomic.write_text(folder.path / "stage.json", text)
    with pytest.raises(StagewiseError, match=message):
        folder.record()


@pytest.mark.parametrize("damage", [b"", b"9\0\0\0", b"1\0\0,0.5\n\0\0\n7,", b"x" * 200_000])
@pytest.mark.parametrize("edit", [None, "step;loss\r\n1;0,5\r\n"])
def test_a_long_metrics_table_is_cut_from_its_end_and_its_copy_stands_in_for_an_edited_one(damage, edit):
    lines = ["step,loss\n", *(f"{step},{1 / step}\n" for step in range(1, 20_000))]
    for name in ("m.csv", ".m.csv"):
        Path(name).write_bytes("".join(lines).encode() + damage)
    if edit:
        Path("m.csv").write_text(edit)
    MetricsTable.open(Path("m.csv"), 9_000).add(9_001, {"loss": 1 / 9_001})
    assert Path("m.csv").read_text() == "".join(lines[:9_002])


def test_two_threads_lose_none_of_each_others_changes_to_a_record():
    folder = Store().folder("0" * 16)
    folder.path.mkdir(parents=True)

    def count_attempts():
        for number in range(1, 101):
            folder.update(attempts=number)
            assert folder.record().attempts == number

    with ThreadPoolExecutor() as pool:
        counting = pool.submit(count_attempts)
        for number in range(100):
            folder.note(unchecked_resumes=[number])
            assert folder.made_from.unchecked_resumes == [number]
        counting.result()
