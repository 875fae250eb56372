"""scikit-learn's baselines on the rows that the run held out, beside the run's own results. Draws baselines.png."""

import csv
import json
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

RESULTS = Path("results/penguins")
MEASUREMENTS = ("bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g")


def rows_of(split: str) -> tuple[np.ndarray, list[str]]:
    """A split's predictions name the lines of the table that they are for."""
    table = list(csv.DictReader(Path("penguins.csv").read_text().splitlines()))
    predictions = csv.DictReader((RESULTS / f"ensemble/predictions-{split}.csv").read_text().splitlines())
    rows = [table[int(prediction["line"]) - 2] for prediction in predictions]
    inputs = [
        [*(float(row[name].replace("NA", "nan")) for name in MEASUREMENTS), row["island"], row["sex"]] for row in rows
    ]
    return np.array(inputs, dtype=object), [row["species"] for row in rows]


scores = {}
inputs, labels = rows_of("test")
for name, model in {
    "logistic regression": LogisticRegression(),
    "gradient boosting": HistGradientBoostingClassifier(random_state=0),
}.items():
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((numbers, [0, 1, 2, 3]), (OneHotEncoder(handle_unknown="ignore"), [4, 5]))
    fitted = make_pipeline(columns, model).fit(*rows_of("training"))
    scores[name] = {"accuracy": fitted.score(inputs, labels), "loss": log_loss(labels, fitted.predict_proba(inputs))}
scores["ensemble of 3"] = json.loads((RESULTS / "ensemble/test.json").read_text())["metrics"]

for name, own in scores.items():
    print(f"{name:20} accuracy {own['accuracy']:.4f}  loss {own['loss']:.4f}")
figure, axis = pyplot.subplots(figsize=(6, 1.9), layout="constrained")
axis.bar_label(axis.barh(list(scores), [own["loss"] for own in scores.values()], color="#2563c9"), fmt=" %.3f")
axis.set(xlabel=f"cross-entropy on {len(labels)} test penguins (lower is better)", xmargin=0.15)
axis.spines[["top", "right"]].set_visible(False)
figure.savefig("baselines.png", dpi=100)
