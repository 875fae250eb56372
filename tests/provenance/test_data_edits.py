"""An edit of the data reruns what has read it, and nothing else."""

import os
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013

from editing import LINE, POINTS, by_hand, edit, forget_project_modules, plain_run, status, steps_trained, weight
from harness import STORE, config, launch, plan, write
from stagewise.provenance import data_files
from stagewise.provenance.data_files import DataFiles, OwnFiles

STEEPER = "1 3\n2 6\n"


def with_loader(body):
    """The project, with this in place of the line that reads the rows."""
    code = Path("line.py").read_text()
    start, end = code.index("    rows = "), code.index("    return torch.utils")
    Path("line.py").write_text(code[:start] + "".join(f"    {line}\n" for line in body.splitlines()) + code[end:])
    return LINE


def test_a_file_that_the_code_opens_counts():
    plain_run(LINE)
    write(STEEPER, "points/training")
    assert status()["outdated_because"] == ["points/training changed"]
    plain_run(LINE)
    assert weight() == approx(by_hand((6, 1), slope=3))
    write(POINTS, "points/training")
    assert plain_run(LINE) == []


@pytest.mark.slow
@pytest.mark.parametrize("every_steps", [None, 2])
def test_the_files_of_validation_and_test_count_for_their_evaluations_alone(every_steps):
    chosen = config(LINE, validation={"every_steps": every_steps}, loader={"workers": 1})
    plain_run(chosen)
    write(STEEPER, "points/test")
    assert plain_run(chosen) == ["test_a"]
    write(STEEPER, "points/validation")
    assert plain_run(chosen) == ["validate_a"]


def test_a_touch_a_copy_and_a_move_are_no_edits(project, tmp_path_factory, monkeypatch):
    chosen = config(LINE, data={"_target_": "line.points", "folder": "points"})
    plain_run(chosen)
    os.utime("points/training", (1, 1))
    assert plain_run(chosen) == []
    copy = tmp_path_factory.mktemp("elsewhere") / "copy"
    shutil.copytree(
        project, copy, symlinks=True, copy_function=shutil.copy, ignore=shutil.ignore_patterns(".snakemake")
    )
    forget_project_modules()
    with chdir(copy):
        assert plain_run(chosen) == []


def test_a_file_that_only_compiled_code_reads_counts_if_an_argument_names_it():
    with_loader(
        "words = __import__('subprocess').check_output(['cat', f'{folder}/{split}']).split()\n"
        "rows = torch.tensor(list(map(float, words))).view(-1, 2)"
    )
    chosen = config(LINE, data={"_target_": "line.points", "folder": "points"})
    plain_run(chosen)
    write(STEEPER, "points/training")
    plain_run(chosen)
    assert weight() == approx(by_hand((6, 1), slope=3))


@pytest.mark.parametrize(
    "files",
    [
        "sorted(Path('parts').glob('*.txt'))",
        "sorted(__import__('glob').glob('parts/*'))",
        "['parts/' + name for name in sorted(__import__('os').listdir('parts'))]",
    ],
)
def test_a_new_file_where_the_code_has_looked_counts(files):
    with_loader(
        f"import numpy\nrows = torch.tensor(numpy.concatenate([numpy.loadtxt(file) for file in {files}])).float()"
    )
    write(POINTS, "parts/0.txt")
    plain_run(LINE)
    assert plain_run(LINE) == []
    write(POINTS, "parts/1.txt")
    assert "train_a" in plain_run(LINE)


@pytest.mark.slow
def test_files_that_workers_read_count_also_when_there_are_many():
    for number in range(300):
        write("2", f"samples/{number % 3}/{number}.txt")
    Path("line.py").write_text(
        Path("line.py").read_text()
        + """
class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 300

    def __getitem__(self, n):
        return torch.ones(1), torch.tensor([float(Path(f"samples/{n % 3}/{n}.txt").read_text())])
"""
    )
    data = {"_target_": "line.Samples", "splits": {"validation": None, "test": None}}
    chosen = config(LINE, data=data, loader={"batch_size": 50, "workers": 1, "shuffle": False})
    plain_run(chosen)
    assert plain_run(chosen) == []
    write("3", "samples/2/299.txt")
    assert "train_a" in plain_run(chosen)


def test_a_walk_through_many_folders_leaves_a_short_record_that_misses_no_file():
    paths = [*(f"tree/{n}.txt" for n in range(300)), *(f"tree/{n // 3}/{n}.txt" for n in range(900))]
    for path in paths:
        write("1", path)
    walk = "[open(f'{at}/{name}').close() for at, _, names in __import__('os').walk('tree') for name in names]"
    edit("line.py", "GAIN = 1.0", f"GAIN = 1.0\n{walk}")
    plain_run(LINE)
    (span,) = STORE.folder(plan(LINE).stages[0].fingerprint).made_from.spans
    assert sorted(span.data) == ["points/training", "tree"]
    write("2", paths[-1])
    assert status()["outdated_because"] == ["tree/ changed"]


def test_a_file_below_a_folder_of_many_counts():
    paths = [*(f"tree/{n}.txt" for n in range(300)), "tree/below/last.txt"]
    for path in paths:
        write("1", path)
    edit(
        "line.py", "GAIN = 1.0", "GAIN = 1.0\n[open(f'tree/{n}' + '.txt').close() for n in [*range(300), 'below/last']]"
    )
    plain_run(LINE)
    write("2", paths[-1])
    assert status()["state"] == "outdated"


@pytest.mark.slow
def test_a_file_that_only_the_second_process_reads_counts():
    hook = "def on_train_start(self, trainer, module):\n        trainer.global_rank and open('of-rank-1').close()"
    write(f"import lightning\nclass Reader(lightning.Callback):\n    {hook}\n", "reader.py")
    write("one", "of-rank-1")
    chosen = config(LINE, callbacks=["reader.Reader"], resources={"processes": 2})
    assert launch(chosen).record().state == "done"
    assert status()["state"] == "done"
    write("two", "of-rank-1")
    assert status()["outdated_because"] == ["of-rank-1 changed"]


@pytest.mark.parametrize("save", ["torch.save(rows, cache)", "__import__('subprocess').run(['cp', 'ready.pt', cache])"])
def test_what_the_code_has_written_is_no_input(save):
    torch.save(torch.tensor([[1.0, 2], [2, 4]]), "ready.pt")
    with_loader(
        "cache = Path(folder, 'cache.pt')\nif not cache.exists():\n"
        f"    rows = torch.tensor([[1.0, 2], [2, 4]])\n    {save}\n"
        "with Path(folder, 'reads.log').open('a') as log:\n    print(split, file=log)\nrows = torch.load(cache)"
    )
    stages = [{"name": "a", "steps": 2}, {"name": "b", "steps": 2}]
    chosen = config(LINE, data={"_target_": "line.points", "folder": "points"}, stages=stages)
    plain_run(chosen)
    assert plain_run(chosen) == []
    Path("points/cache.pt").unlink()
    assert plain_run(chosen) == []


def test_a_file_that_the_code_has_looked_for_counts_once_it_is_there():
    edit("line.py", "GAIN = 1.0", "GAIN = float(Path('gain.json').read_text()) if Path('gain.json').exists() else 1.0")
    plain_run(LINE)
    Path("gain.json").write_text("2")
    plain_run(LINE)
    assert weight() == approx(by_hand((6, 2)))


def test_a_temporary_file_of_another_program_is_no_input():
    with_loader(
        "import numpy, os\nos.system(f'cp points/{split} copy')\n"
        "rows = torch.tensor(numpy.loadtxt('copy')).float()\nos.system('rm copy')"
    )
    plain_run(LINE)
    assert plain_run(LINE) == []


def test_a_flag_that_the_code_only_looks_for_is_no_input():
    edit("line.py", "GAIN = 1.0", "GAIN = 1.0 + 0 * Path('stop.flag').exists()")
    plain_run(LINE)
    Path("stop.flag").write_text("1")
    assert plain_run(LINE) == []


def test_a_file_on_the_command_line_of_another_program_counts():
    with_loader(
        "words = __import__('subprocess').check_output(f'cat points/{split} | cat', shell=True).split()\n"
        "rows = torch.tensor(list(map(float, words))).view(-1, 2)"
    )
    os.utime("points/training", (1, 1))
    plain_run(LINE)
    write(STEEPER, "points/training")
    plain_run(LINE)
    assert weight() == approx(by_hand((6, 1), slope=3))


@pytest.mark.slow
def test_a_file_that_compiled_code_writes_anew_in_each_job_stays_its_own():
    with_loader(
        "import numpy, os\nos.system(f'cat {folder}/{split} > {folder}/{split}.copy')\n"
        "rows = torch.tensor(numpy.loadtxt(f'{folder}/{split}.copy')).float()"
    )
    chosen = config(LINE, data={"_target_": "line.points", "folder": "points"})
    plain_run(chosen)
    write(STEEPER, "points/training")
    assert status()["outdated_because"] == ["points/training changed"]
    plain_run(chosen)
    write(POINTS, "points/training")
    longer = config(chosen, stages=[{"name": "a", "steps": 8}])
    plain_run(longer)
    assert (steps_trained(), len(status()["spans"])) == ([7, 8], 1)
    assert plain_run(chosen) == plain_run(longer) == []


@pytest.mark.slow
def test_a_result_that_has_read_a_cache_of_older_code_is_outdated_once_that_is_removed(caplog):
    with_loader(
        "if not Path('cache').exists():\n    torch.save(torch.tensor([[1.0, 2], [2, 4]]), 'cache')\n"
        "rows = torch.load('cache')"
    )
    plain_run(LINE)
    edit("line.py", "[[1.0, 2], [2, 4]]", "[[1.0, 3], [2, 6]]")
    Path("cache").touch()
    plain_run(LINE)
    assert "has read cache, which your code wrote before the last edit" in caplog.text
    assert plain_run(LINE) == []
    Path("cache").unlink()
    plain_run(LINE)
    assert weight() == approx(by_hand((6, 1), slope=3))
    assert plain_run(LINE) == []


def test_untracked_keys_are_exempt():
    chosen = config(LINE, data={"_target_": "line.points", "folder": "points"}, untracked=["data.folder"])
    plain_run(chosen)
    write(STEEPER, "points/training")
    assert plain_run(chosen) == []


def test_a_result_whose_data_changed_under_it_stands_for_neither_version():
    hook = "def on_train_batch_end(self, trainer, *_):\n        if trainer.global_step == 3:\n            "
    hook += "__import__('os').system('test -e edited || { touch edited; echo 3 6 >> points/training; }')"
    write(f"import lightning\nclass Editor(lightning.Callback):\n    {hook}\n", "editor.py")
    chosen = config(LINE, callbacks=["editor.Editor"])
    plain_run(chosen)
    assert status()["outdated_because"] == ["points/training changed while it was in use"]
    assert "train_a" in plain_run(chosen)
    assert plain_run(chosen) == []


def test_a_command_counts_the_files_that_it_names_but_not_those_that_it_writes():
    shell = "wc -l < points/test > ${out}/n; date +%N >> diary.txt; date +%N | tee last.txt; cp diary.txt copy.txt"
    chosen = config(LINE, tasks={"t": {"shell": shell}}, stages=[{"name": "a", "steps": 0}])
    plain_run(chosen)
    assert plain_run(chosen) == []
    write("1 2\n2 4\n3 6\n", "points/test")
    assert "task_t" in plain_run(chosen)
    assert Path("results/toy/t/n").read_text() == "3\n"
    assert plain_run(chosen) == []


def test_blocks_are_fitted_again_on_an_edited_table():
    def table(factor):
        write("x,y\n" + "".join(f"{factor * n},{n % 2}\n" for n in range(20)), "table.csv")

    data = {"_target_": "stagewise.Table", "path": "table.csv", "target": "y", "splits": {"test": None}}
    blocks = {
        "x": {"columns": "x", "steps": "sklearn.preprocessing.MaxAbsScaler"},
        "target": {"steps": "stagewise.Labels"},
    }
    chosen = config(data=data, blocks=blocks, model="torch.nn.Linear", holdout={"validation": 0.2})
    table(1)
    plain_run(chosen)
    before = Path("results/toy/a/blocks.json").read_text()
    table(100)
    assert plain_run(chosen)[:2] == ["fit_a", "train_a"]
    assert Path("results/toy/a/blocks.json").read_text() != before


def test_a_folder_past_the_limit_counts_by_names_sizes_and_a_sample(monkeypatch):
    monkeypatch.setattr(data_files, "MAX_FILES", 10)
    monkeypatch.setattr(data_files, "SAMPLED_FILES", 3)

    def digest():
        return data_files.digest_of(DataFiles(OwnFiles({}), []).contents("many", []))

    for number in range(20):
        write("a", f"many/{number}")
    seen = [digest()]
    for change in (lambda: write("aa", "many/0"), lambda: Path("many/1").rename("many/one")):
        change()
        seen.append(digest())
    for path in Path("many").iterdir():
        os.utime(path, (1, 1))
    assert digest() == seen[-1]
    for path in Path("many").iterdir():
        path.write_text(path.read_text().upper())
    assert len({*seen, digest()}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("what", ["helper", "rows"])
def test_the_cache_of_datasets_follows_an_edit(what, monkeypatch, project):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project / ".cache")
    write('{"x": [1.0]}\n{"x": [2.0]}\n', "rows.jsonl")
    edit("line.py", "def error", "SLOPE = 2\ndef target(row):\n    return {'y': [SLOPE * row['x'][0]]}\ndef error")
    with_loader(
        "import datasets\n"
        "table = datasets.load_dataset('json', data_files='rows' + '.jsonl', split='train').map(target)\n"
        "rows = torch.tensor([row['x'] + row['y'] for row in table])"
    )
    plain_run(LINE)
    plain_run(config(LINE, seed=1))  # which finds all in the cache
    if what == "helper":
        edit("line.py", "SLOPE = 2", "SLOPE = -5")
        plain_run(config(LINE, seed=1))
        assert weight() == approx(by_hand((6, 1), slope=-5))
    else:
        write('{"x": [0.0]}\n{"x": [0.0]}\n\n', "rows.jsonl")
        plain_run(config(LINE, seed=1))
        assert weight() == np.float32(0)
