from pathlib import Path

import pytest
import torch

from harness import config, run_all
from stagewise import StagewiseError
from stagewise.evaluation.predictions import predict_file


def test_a_table_whose_columns_have_other_names_is_refused():
    Path("a.csv").write_text("x,y,z\n" + "".join(f"{row},{row % 3},{row % 5}\n" for row in range(40)))
    data = {"_target_": "stagewise.Table", "path": "a.csv", "target": "z"}
    model = {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 1}
    run_all(config(model=model, data=data, loss=f"{__name__}.error", stages=[{"name": "a", "steps": 1}]))
    Path("new.csv").write_text("Y2,X2\n1,2\n")
    with pytest.raises(StagewiseError, match="training table.*: x, y.*npy"):
        next(predict_file(Path("results/toy/a"), Path("new.csv")))


def error(output, target):
    return torch.mean((output.flatten() - target.flatten()) ** 2)
