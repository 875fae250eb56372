import json
from pathlib import Path

import harness
from harness import config, result, run_job, train, uninterrupted
from stagewise.store.folders import Store
from stagewise.store.plans import save_plan, store_of

TWO = config(stages=[{"name": "a", "steps": 3}, {"name": "b", "steps": 3}])


def test_a_store_with_another_root_holds_all_results_and_the_same_ones(monkeypatch):
    expected = uninterrupted(TWO)
    store = Store(Path("scratch/runs"))
    monkeypatch.setattr(harness, "STORE", store)
    train(TWO)
    made = harness.plan(TWO)
    run_job("convert", made.stages[1])
    run_job("validate", made.stages[1])
    assert result("scratch/runs/toy/b") == expected
    assert json.loads(Path("scratch/runs/toy/b/validation.json").read_text())["step"] == 6
    assert store_of(save_plan(store, made)) == store
    assert not Path("results").exists()
