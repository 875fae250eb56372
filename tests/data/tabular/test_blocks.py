import csv
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import compose, impute, pipeline, preprocessing

import gadgets
import stagewise
import toys
from harness import STORE, command, config, evaluate, plan, run_job, train
from stagewise import StagewiseError
from stagewise.data.splits import build_provider
from stagewise.data.tabular.blocks import Blocks
from stagewise.jobs.graph import jobs_of

SCALE = "sklearn.preprocessing.StandardScaler"
NUMBERS = {"columns": ["x", "y"], "steps": ["sklearn.impute.SimpleImputer", SCALE]}
TABULAR = config(
    model="gadgets.Linear",
    data={"_target_": "stagewise.Table", "path": "a.csv", "target": "kind"},
    holdout={"validation": 0.2, "test": 0.1},
    blocks={
        "numbers": NUMBERS,
        "town": {"columns": "town", "steps": "stagewise.OneHot"},
        "target": {"steps": "stagewise.Labels"},
    },
    optimizer={"_target_": "torch.optim.AdamW", "lr": 0.2},
    stages=[{"name": "a", "steps": 30}],
)


@pytest.fixture(autouse=True)
def table():
    chance = random.Random(0)
    xs = [chance.uniform(0, 100) for _ in range(100)]
    rows = [
        [x, chance.choice([1, 2, "NA"]), chance.choice("AB"), "=big" if x > 50 else "small", 1000 + 3 * x] for x in xs
    ]
    Path("a.csv").write_text("x,y,town,kind,price\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    Path("new.csv").write_text("town;y;x\nA;;5,5\nunseen;1;95\n")


def predicted(model="results/toy/a"):
    return list(csv.DictReader(io.StringIO(command("predict", model, "new.csv"))))


def test_blocks_are_fitted_on_the_training_split_only_and_equal_scikit_learns_pipeline():
    train(TABULAR)
    stage = plan(TABULAR).stages[0]
    tables = {split: build_provider(stage.settings, split) for split in ("training", "validation", "test")}
    assert sorted(line for own in tables.values() for line in own.lines) == list(range(2, 102))
    assert [len(own) for own in tables.values()] == [70, 20, 10]
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    theirs = compose.make_column_transformer((numbers, [0, 1]), (preprocessing.OneHotEncoder(), [2]))
    training, test = (tables[split].matrix(["x", "y", "town"], tables[split].kinds) for split in ("training", "test"))
    np.testing.assert_allclose(
        Blocks.load(STORE.folder(stage.fingerprint).blocks).inputs(tables["test"]),
        theirs.fit(training).transform(test),
        atol=1e-6,
    )
    assert json.loads(Path("results/toy/a/blocks.json").read_text())["sizes"] == {
        "in_features": 4,
        "out_features": 2,
        "categories": [],
    }


def test_predictions_are_the_original_labels_and_an_unseen_category_is_no_error():
    blocks = {**TABULAR["blocks"], "town": {"columns": "town", "steps": "stagewise.Categories"}}
    evaluate(chosen := config(TABULAR, model="gadgets.WithEmbeddings", blocks=blocks))
    assert [row["kind"] for row in predicted()] == ["small", "'=big"]
    run_job("predict", plan(chosen).stages[0], "test")
    lines = Path("a.csv").read_text().splitlines()
    found = list(csv.DictReader(Path("results/toy/a/predictions-test.csv").read_text().splitlines()))
    assert [row["true_kind"].lstrip("'") for row in found] == [
        lines[int(row["line"]) - 1].split(",")[3] for row in found
    ]
    assert len(found) == 10


def test_predictions_come_in_the_original_units_through_a_users_own_step():
    blocks = {"numbers": NUMBERS, "target": {"steps": ["gadgets.Centre", SCALE]}}
    sgd = {"_target_": "torch.optim.SGD", "lr": 0.2}
    evaluate(
        config(
            TABULAR, data={**TABULAR["data"], "target": "price"}, blocks=blocks, loss="torch.nn.MSELoss", optimizer=sgd
        )
    )
    assert [float(row["price"]) for row in predicted()] == pytest.approx([1016.5, 1285], abs=0.1)


def test_a_later_stage_keeps_the_blocks_although_its_data_changes():
    Path("b.csv").write_text("".join(Path("a.csv").read_text().splitlines(keepends=True)[:40]))
    train(config(TABULAR, stages=[{"name": "a", "steps": 1}, {"name": "b", "steps": 1, "data": {"path": "b.csv"}}]))
    assert Path("results/toy/a/blocks.json").read_text() == Path("results/toy/b/blocks.json").read_text()


def test_blocks_take_any_datasets_tensors():
    chosen = config(data={"_target_": "toys.Points", "noise": 0, "shift": 50}, blocks={"all": {"steps": SCALE}})
    train(chosen)
    stage = plan(chosen).stages[0]
    prepared = build_provider(stage.settings, "training", blocks=Blocks.load(STORE.folder(stage.fingerprint).blocks))
    inputs = torch.stack([prepared[index][0] for index in range(40)])
    np.testing.assert_allclose(inputs, preprocessing.scale(toys.Points(shift=50).inputs.double()), atol=1e-5)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"columns": "town", "steps": SCALE}, r'a.csv:\d+: "town" holds "[AB]".* number'),
        ({"columns": "y", "steps": SCALE}, "missing.* y.*SimpleImputer"),
        ({"columns": "twn"}, 'Did you mean "town"'),
        (
            {"columns": "y", "steps": {"_target_": "sklearn.impute.SimpleImputer", "add_indicator": True}},
            "without pickle",
        ),
    ],
)
def test_a_block_that_cannot_work_says_why(block, message):
    with pytest.raises(StagewiseError, match=message):
        train(config(TABULAR, blocks={**TABULAR["blocks"], "numbers": block}))


@pytest.mark.slow
@pytest.mark.parametrize("optimize", [False, True])
def test_onnx_agrees_with_pytorch_at_any_batch_size(optimize):
    import onnxruntime

    evaluate(chosen := config(TABULAR, export={"onnx": True, "optimize": optimize}))
    run_job("onnx", plan(chosen).stages[0])
    model, inputs = gadgets.Linear(4, 2), torch.randn(11, 4)
    stagewise.load_weights(model, "results/toy/a/model.safetensors")
    (found,) = onnxruntime.InferenceSession("results/toy/a/model.onnx").run(None, {"input": inputs.numpy()})
    np.testing.assert_allclose(found, model(inputs).detach(), atol=1e-5)
    assert [row["kind"] for row in predicted("results/toy/a/model.onnx")] == ["small", "'=big"]


@pytest.mark.slow
def test_an_onnx_export_that_disagrees_is_not_written():

    evaluate(chosen := config(model="gadgets.Dicey", export={"onnx": True}))
    with pytest.raises(StagewiseError, match="differs from PyTorch's"):
        run_job("onnx", plan(chosen).stages[0])
    assert not list(Path("results").rglob("*.onnx*"))


def test_blocks_find_their_columns_under_a_header_in_capitals():
    expected = evaluate(TABULAR), predicted()
    text = Path("a.csv").read_text()
    Path("a.csv").write_text(text.replace("x,y,town,kind,price", "X,Y,TOWN,KIND,PRICE"))
    assert (evaluate(config(TABULAR, version="capitals")), predicted()) == expected


SEEDS = config(data="gadgets.random_part", blocks={"all": {"steps": "gadgets.Centre"}}, sweep={"seed": [0, 1, 2]})


def test_each_seed_has_a_fit_of_its_own_rows():
    made = plan(SEEDS)
    for job in jobs_of(STORE, made):
        if job.kind == "fit":
            run_job("fit", job.owner)
    for stage in made.stages:
        inputs = np.stack([sample[0] for sample in build_provider(stage.settings, "training")])
        (centre,) = Blocks.load(STORE.fitted_file(stage.blocks)).blocks[0].steps
        np.testing.assert_allclose(centre.median, np.median(inputs, axis=0), atol=1e-6)


def test_an_ensemble_shares_a_fit_only_if_its_members_have_the_same_rows():
    joined = config(SEEDS, ensemble=["seed"], stages=[{"name": "a", "steps": 1}])
    with pytest.raises(StagewiseError, match="training rows.*seed 1.*holdout"):
        train(joined)
    assert train(config(joined, data="toys.Points")).record().state == "done"
