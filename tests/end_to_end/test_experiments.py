import csv
import fcntl
import json
import math
import os
import pty
import re
import shutil
import struct
import subprocess
import termios
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch

import toys
from harness import command, config, rows, run_all, write
from running import BIN, CHECKOUT, ENVIRONMENT, make_project, snakemake
from setups import TWO_STAGES

A, B = TWO_STAGES["stages"]


@pytest.mark.slow
def test_a_missed_gate_stops_later_stages_and_a_new_bound_trains_nothing_again(finished):
    later = {"name": "c", "steps": 1}
    write(config(TWO_STAGES, stages=[A, {**B, "require": {"loss": "< 0.01"}}, later]))
    missed = snakemake("--keep-going", ok=False)
    assert re.search(r'gate_b failed: Stage "b" misses its gate: loss is [\d.]+, and must be < 0.01', missed.output)
    assert missed.jobs == {"gate_b"}
    assert "b failed: gate_b: " in command("status")
    assert "misses its gate" in Path("results/toy/report.html").read_text()
    write(config(TWO_STAGES, stages=[A, {**B, "require": {"loss": "< 9"}}, later]))
    assert snakemake("-n").jobs == {"gate_b", "train_c", "convert_c", "validate_c", "test_c"}


@pytest.mark.slow
def test_snakemakes_own_pictures_and_report_show_stages_by_name(finished):
    for option in ("--rulegraph", "--filegraph"):
        assert "validate_a" in snakemake(option).output
    snakemake("--report", "report.zip")
    names = {Path(name).name for name in zipfile.ZipFile("report.zip").namelist()}
    assert names >= {"report.html", "summary.csv", "validation.json", "test.json"}


@pytest.mark.slow
def test_a_sweep_fetches_once_outlasts_a_failed_variant_and_publishes_only_when_told(hub, monkeypatch):
    hub.commit("org/net", {"model.safetensors": safetensors.torch.save(toys.Net().state_dict())})
    for name in ("HF_ENDPOINT", "HF_HUB_CACHE", "HF_TOKEN"):
        monkeypatch.setitem(ENVIRONMENT, name, os.environ[name])
    data = {"_target_": "toys.Points", "splits": {"test": None}}
    export = {"publish": "org/mine", "dtype": "float16"}
    make_project(config(init="hf://org/net", data=data, export=export, sweep={"model.width": [9, 8]}))
    run = snakemake("--cores", "1", ok=False)
    assert run.jobs == {
        "fetch_a",
        "train_a_width_9",
        *(f"{kind}_a_width_8" for kind in ("train", "convert", "validate", "export")),
    }
    assert 'Stage "width=9/a" failed' in run.output
    rows = csv.DictReader(Path("results/toy/summary.csv").read_text().splitlines())
    assert [(row["width"], row["state"]) for row in rows] == [("9", "failed"), ("8", "done")]
    assert snakemake("-n", "--forcerun", "convert_a", "--until", "convert_a").jobs == {
        "train_a_width_9",
        "convert_a_width_9",
        "convert_a_width_8",
    }
    assert "org/mine" not in hub.commits
    assert snakemake("publish_a_width_8").jobs == {"publish_a_width_8"}
    assert [list(files) for files in hub.commits["org/mine"].values()] == [["model.safetensors"]]


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_the_log_plain_lines():
    make_project(config(callbacks=["toys.Slow"]))
    Path("slow").write_text("0.2")
    reader, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 100, 0, 0))
    words = [BIN / "snakemake", "--cores", "1", "train_a"]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=terminal, stderr=terminal, env=ENVIRONMENT):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # at the end of a terminal's output
            while chunk := os.read(reader, 4096):
                shown += chunk
    assert re.search(r"\ra \|.+\| \d+/12, loss [\d.]+  [\d.]+ steps/s  \ds left", shown.decode())
    assert re.fullmatch(r"(\[a\] [ -~]+\n)+", Path("results/toy/a/train.log").read_text())


@pytest.mark.slow
def test_the_tutorial_works_word_for_word():
    blocks = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/getting-started.md").read_text(), re.DOTALL)
    done = subprocess.run(
        ["bash", "-ec", "".join(blocks)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=ENVIRONMENT
    )
    assert done.returncode == 0, done.stdout
    for said in ("noisy will train again: optimizer.lr: 1e-3 -> 3e-4", "Nothing to be done", "All keys matched"):
        assert said in done.stdout
    assert done.stdout.count("Training from step") == 3
    assert "warning" not in done.stdout.lower()


def in_debug_mode(example, monkeypatch, *overrides):
    shutil.copytree(CHECKOUT / "examples" / example, example, ignore=shutil.ignore_patterns("results", ".snakemake"))
    monkeypatch.chdir(example)
    return snakemake("-s", CHECKOUT / "Snakefile", "--config", "debug=true", *overrides)


@pytest.mark.slow
def test_the_language_model_example_runs_with_a_tiny_model_and_a_tokenizer_from_the_hub(monkeypatch, project):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    run = in_debug_mode(
        "language-model", monkeypatch, f"vars={{model: {project}/tiny, vocabulary: distilbert/distilgpt2}}"
    )
    assert "hf://distilbert/distilgpt2 is pinned to" in run.output
    results = Path("results/language-model-debug")
    assert len((results / "compare/answers.txt").read_text().splitlines()) == 10
    assert rows(results / "prefer")[0]["loss"] == pytest.approx(math.log(2))  # the reference is where it starts


@pytest.mark.slow
def test_the_world_model_runs_and_is_the_base_model_when_its_memory_is_grafted_on(monkeypatch):
    in_debug_mode("world-model", monkeypatch)
    base, graft, trained = (
        json.loads(Path(f"results/world-model-debug/{stage}/validation.json").read_text())["metrics"]
        for stage in ("base", "graft", "memory")
    )
    assert base == graft != trained
    for files in (["config/cluster.yaml"], ["config/config.yaml", "config/no-memory.yaml"]):
        snakemake("-s", CHECKOUT / "Snakefile", "check", "--configfile", *files)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "result"),
    [
        ("fashion-mnist", "fashion-mnist-debug/full/model.onnx"),
        ("curriculum", "curriculum-debug/seed=0/shifting/evaluation-code.json"),
        ("tabular", "penguins-debug/ensemble/predictions-test.csv"),
    ],
)
def test_the_other_examples_run(example, result, monkeypatch):
    in_debug_mode(example, monkeypatch)
    assert Path("results", result).exists()


@pytest.mark.slow
def test_the_scaling_example_runs(monkeypatch, project):
    """In this process: tests/end_to_end/test_graphs.py has the same kinds of job under Snakemake."""
    shutil.copytree(
        CHECKOUT / "examples/scaling",
        project,
        ignore=shutil.ignore_patterns("results", ".snakemake"),
        dirs_exist_ok=True,
    )
    monkeypatch.syspath_prepend(project)
    run_all(Path("config/config.yaml").read_text() + "debug: true\n")
    assert Path("results/scaling-debug/law/law.png").read_bytes().startswith(b"\x89PNG")
