import csv
import itertools
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import STORE, command, config, plan, rows, run_all, write
from stagewise.report.dag_picture import lay_out
from stagewise.report.figures import figures
from stagewise.report.page import write_report

TREE = config(
    stages=[
        {"name": "base", "steps": 6, "evaluations": {"curve": {"at": [2, 5]}}},
        {"name": "code", "steps": 2, "evaluations": {"far": {"data": {"shift": 3}}}},
        {"name": "chat", "parent": "base", "steps": 3, "data": {"shift": 1}},
        {"name": "longer", "parent": "code", "steps": 2},
        {"name": "early", "parent": "base@3", "steps": 1},
    ],
    tasks={"loss": {"run": {"_target_": "chores.read_loss", "file": "${result:chat}/validation.json"}}},
)


def metric(stage, file):
    return json.loads(Path(f"results/toy/{stage}/{file}.json").read_text())["metrics"]["loss"]


def test_status_draws_the_tree_and_lists_the_tasks():
    write(TREE)
    names = [line.partition("waiting")[0].rstrip() for line in command("status").splitlines() if "waiting" in line]
    assert names == ["base", "├─ code", "│  longer", "├─ chat", "└─ early from step 3", "loss"]
    parents = {stage["name"]: stage["parent"] for stage in json.loads(command("status", "--json"))["stages"]}
    assert parents == {"base": None, "code": "base", "chat": "base", "longer": "code", "early": "base@3"}


@pytest.mark.slow
def test_the_report_shows_each_branch_from_its_fork_with_its_evaluations_and_the_leaves_side_by_side():
    run_all(TREE)
    made = plan(TREE)
    write_report(STORE, made)

    summary = {row["stage"]: row for row in csv.DictReader(Path("results/toy/summary.csv").read_text().splitlines())}
    assert (
        float(summary["loss"]["task/value"])
        == float(summary["chat"]["validation/loss"])
        == metric("chat", "validation")
    )
    assert float(summary["base"]["evaluation-curve-2/loss"]) == metric("base", "evaluation-curve-2")
    assert summary["early"]["from"] == "base@3"

    page = Path("results/toy/report.html").read_text()
    leaves = page.partition('<table id="leaves">')[2].partition("</table>")[0]
    assert re.findall(r'<th class="number">(\w+)', leaves) == ["chat", "longer", "early"]
    assert f"{metric('early', 'test'):.4g}" in leaves
    assert f"<td>value {metric('chat', 'validation'):.4g}</td>" in page
    assert f'<td class="number">2</td><td>loss {metric("base", "evaluation-curve-2"):.4g}</td>' in page

    (chart,) = [figure for figure in figures(STORE, [made.stages], {}) if figure.title == "loss"]
    curves = {one.label: one.points for one in chart.series}
    base = {row["step"]: row["loss"] for row in rows("results/toy/base")}
    assert (curves["early"][0], curves["chat"][0], curves["longer"][0]) == ((3, base[3]), (6, base[6]), (6, base[6]))
    assert [step for step, _ in curves["longer"]] == [6, 7, 8, 9, 10]
    assert curves["curve"] == [(step, metric("base", f"evaluation-curve-{step}")) for step in (2, 5)]
    assert curves["far"] == [(8, metric("code", "evaluation-far")), (10, metric("longer", "evaluation-far"))]


def test_the_dag_has_each_branch_below_its_parent_and_beside_its_sibling():
    write(TREE)
    command("dag", "-o", "dag.svg")
    texts = ElementTree.parse("dag.svg").getroot().iter("{http://www.w3.org/2000/svg}text")
    at = {text.text: (float(text.get("x")), float(text.get("y"))) for text in texts}
    assert at["train_base"][1] < at["train_code"][1] == at["train_chat"][1] < at["task_loss"][1]
    assert at["train_base"][1] < at["train_base_at_3"][1] < at["train_early"][1]
    text = command("dag")
    names = {name: job for job, name in re.findall(r'(job\d+)\["(\w+)', text)}
    for source, target in (
        ("train_base", "train_base_at_3"),
        ("train_base_at_3", "train_early"),
        ("validate_chat", "task_loss"),
    ):
        assert f"{names[source]} --> {names[target]}\n" in text


@given(st.data())
def test_no_two_nodes_of_any_graph_overlap_and_each_edge_leads_down(data):
    sizes = dict(
        enumerate(data.draw(st.lists(st.tuples(st.integers(40, 350), st.integers(20, 200)), min_size=1, max_size=12)))
    )
    edges = [edge for edge in itertools.combinations(sizes, 2) if data.draw(st.integers(0, 4)) == 0]
    layout = lay_out(sizes, edges)
    boxes = {name: (x, y, x + sizes[name][0], y + sizes[name][1]) for name, (x, y) in layout.corners.items()}
    for a, b in itertools.combinations(boxes.values(), 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    assert all(boxes[source][3] < boxes[target][1] for source, target in edges)
    assert all(
        min(box) >= -1e-6 and box[2] <= layout.width + 1e-6 and box[3] <= layout.height + 1e-6 for box in boxes.values()
    )
