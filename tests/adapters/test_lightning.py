"""Stagewise extends parts of Lightning that it does not promise. These tests fail when Lightning moves one."""

import ast
import hashlib
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import lightning
import torchmetrics

from stagewise.training import lightning as adapter

MODULES = [
    importlib.import_module(f"{adapter.__name__}.{found.name}") for found in pkgutil.iter_modules(adapter.__path__)
]

# For each method that the adapter overrides, a digest of Lightning's own. If one differs, read what Lightning has
# changed there, let the override follow, and only then write the new digest here.
REVIEWED = {
    "EvaluationLoop.setup_data": "681dcf53",
    "EvaluationLoop._evaluation_step": "c5ccce05",
    "EvaluationLoop.run": "869a74fc",
    "EvaluationLoop.on_run_start": "d8f725d7",
    "EvaluationLoop.on_run_end": "16c1c158",
    "EvaluationLoop._on_evaluation_epoch_end": "c792881b",
    "_HalfPrecision.convert_module": "51e27b65",
    "EvaluationLoop.teardown": "ccd132c9",
    "StepLoop.global_step": "bf52466f",
    "StepLoop._should_check_val_fx": "cf0916b1",
    "StepLoop._should_check_val_epoch": "123f3003",
    "StepLoop._num_ready_batches_reached": "d51c5219",
    "StepLoop._broadcast_sigterm_tensor": "d4e504c3",
    "StepLoop._update_learning_rates": "26ac8752",
    "StageLoop.setup_data": "77855202",
    "StageLoop.run": "32914184",
    "StageLoop._warn_if_modules_in_eval_mode": "f887dac1",
    "StageLoop.teardown": "0159c83b",
    "DiscardingExperiment.nop": "c108cb5f",
    "LoggedValues.log": "57ea9185",
    "LoggedValues.update_metrics": "61e950f1",
    "LoggedValues.metrics": "253a052f",
    "_NoSignals.register_signal_handlers": "cd4b642f",
    "_AfterSetup._restore_modules_and_callbacks": "8a1e9a75",
    "_Environment.world_size": "2c312eb1",
    "_Environment.global_rank": "12728c72",
    "_MovedOnlyIfNeeded.to": "f45ccd76",
    "StageTrainer.progress_bar_metrics": "a8c0d513",
    "StageTrainer.logger": "06b43c0e",
    "StageTrainer.num_devices": "0d900d0f",
    "StageTrainer.num_nodes": "b860c289",
    "StageTrainer.distributed_sampler_kwargs": "c2177482",
    "StageTrainer.max_steps": "507d94a0",
    "StageTrainer.max_epochs": "674d70c4",
    "StageTrainer.estimated_stepping_batches": "af56e2cf",
}


def function_of(attribute):
    return inspect.unwrap(attribute.fget if isinstance(attribute, property) else attribute)


def overridden_in_lightning():
    """By `Class.method` of the adapter, the method that it replaces; None if there is none."""
    found = {}
    for module in MODULES:
        for cls in vars(module).values():
            if not inspect.isclass(cls) or cls.__module__ != module.__name__:
                continue
            for name, attribute in vars(cls).items():
                is_ours = name in vars(cls.__base__) and cls.__base__.__module__.startswith("stagewise")
                if getattr(function_of(attribute), "__override__", False) and not is_ours:
                    found[f"{cls.__name__}.{name}"] = inspect.getattr_static(cls.__base__, name, None)
    return found


def source_digest(method):
    return hashlib.sha256(inspect.getsource(function_of(method)).encode()).hexdigest()[:8]


def test_each_overridden_method_is_the_one_that_was_reviewed():
    assert {name: method and source_digest(method) for name, method in overridden_in_lightning().items()} == REVIEWED


def test_lightning_still_has_each_private_name_that_the_adapter_uses():
    nodes = [node for module in MODULES for node in ast.walk(ast.parse(inspect.getsource(module)))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)]
    used = {node.attr for node in attributes}
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}  # overrides have the test above
    ours |= {"_data", "_repeats_start_hooks", "_getframe"}  # its own attributes, and one of `sys`
    packages = [Path(package.__file__).parent for package in (lightning, torchmetrics)]
    sources = [path.read_text(encoding="utf-8") for package in packages for path in package.rglob("*.py")]
    theirs = set(re.findall(r"\b_[a-z]\w*", "\n".join(sources)))
    assert "_checkpoint_connector" in used
    assert used - ours - theirs == set()
