"""Stagewise extends parts of Lightning that it does not promise. These tests fail when Lightning moves one."""

import ast
import hashlib
import importlib
import inspect
import pkgutil
import re

import lightning

from stagewise.patches import of_lightning, of_torch
from stagewise.training import lightning as adapter
from stagewise.training.parallel import metric_parts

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


# Each private name that the adapters use, and each attribute that they replace, under the class that must have it.
USED = {
    "lightning.pytorch:Trainer": """_checkpoint_connector _data_connector _logger_connector _results _signal_connector
        accumulate_grad_batches""",
    "lightning.pytorch:LightningModule": """_current_fx_name _device _dtype _on_before_batch_transfer cpu forward log
        log_dict setup""",
    "lightning.pytorch.callbacks:ModelPruning": "_use_lottery_ticket_hypothesis",
    "lightning.pytorch.callbacks:StochasticWeightAveraging": """_average_model _initialized _latest_update_epoch
        _scheduler_state""",
    "lightning.pytorch.callbacks:ThroughputMonitor": "_throughputs",
    "lightning.pytorch.core.optimizer:LightningOptimizer": "_to_lightning_optimizer",
    "lightning.pytorch.loggers:Logger": "log_hyperparams",
    "lightning.pytorch.loggers:WandbLogger": "_experiment",
    "lightning.pytorch.loops:_EvaluationLoop": """_data_fetcher _data_source _evaluation_step _logged_outputs _results
        _stage _store_dataloader_outputs _trainer_fn""",
    "lightning.pytorch.loops:_FitLoop": "_combined_loader _results _should_accumulate",
    "lightning.pytorch.loops:_TrainingEpochLoop": "_batches_that_stepped _build_kwargs _results _should_accumulate",
    "lightning.pytorch.loops.optimization:_AutomaticOptimization": "output_result_cls",
    "lightning.pytorch.loops.progress:_ProcessedTracker": "processed ready",
    "lightning.pytorch.plugins.precision:HalfPrecision": "_desired_input_dtype",
    "lightning.pytorch.plugins.precision:Precision": """backward clip_grad_by_norm clip_grad_by_value pre_backward
        val_step_context""",
    "lightning.pytorch.strategies:Strategy": """_lightning_optimizers _model _optimizers batch_to_device
        model_sharded_context optimizer_state reduce teardown training_step""",
    "lightning.pytorch.trainer:call": """_call_callbacks_load_state_dict _call_callbacks_on_load_checkpoint
        _call_configure_model _call_lightning_module_hook""",
    "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector": "_restore_modules_and_callbacks",
    "lightning.pytorch.trainer.connectors.data_connector:_DataConnector": "_datahook_selector",
    "lightning.pytorch.trainer.connectors.data_connector:_DataHookSelector": "datamodule",
    "lightning.pytorch.trainer.connectors.logger_connector:_LoggerConnector": """_callback_metrics _first_loop_iter
        on_batch_end on_batch_start""",
    "lightning.pytorch.trainer.connectors.logger_connector:result": "convert_tensors_to_scalars",
    "lightning.pytorch.trainer.connectors.logger_connector.result:_ResultCollection": "_forked_name log",
    "lightning.pytorch.trainer.states:TrainerState": "stage",
    "lightning.pytorch.utilities:CombinedLoader": "_mode",
    "lightning.pytorch.utilities:rank_zero_only": "rank",
    "lightning.fabric.utilities:registry": "entry_points",
    "torch:distributed": "barrier",
    "torch.amp:GradScaler": "_unscale_grads_",
    "torch.optim:AdamW": "_step_supports_amp_scaling",
    "torchmetrics:Metric": """_computed _defaults _forward_cache _reductions _to_sync _update_count
        distributed_available_fn""",
}
OUR_OWN = {"_class_as_imported", "_data", "_getframe", "_repeats_start_hooks", "around_batches", "hooks"}


def has_attribute(owner, name):
    """Also one that its class's code declares, or sets on `self`."""
    classes = [cls for cls in getattr(owner, "__mro__", ()) if cls.__module__ not in ("builtins", "abc", "typing")]
    is_set = re.compile(rf"\bself\.{name}\b(: [^=\n]+)? = |^    {name}: ", re.MULTILINE).search
    return hasattr(owner, name) or any(is_set(inspect.getsource(cls)) for cls in classes)


def names_in_use():
    """Private attributes, private names in strings, and the names that are given to `replace` and `replaced`."""
    modules = (*MODULES, of_lightning, of_torch, metric_parts)
    nodes = [node for module in modules for node in ast.walk(ast.parse(inspect.getsource(module)))]
    texts = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    texts += [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in ("replace", "replaced")]
    patched = {call.args[1].value for call in calls if call.args[1:] and isinstance(call.args[1], ast.Constant)}
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}  # overrides have the test above
    return ({text for text in texts if re.fullmatch(r"_[a-z]\w*", text)} - defined) | patched


def test_each_private_name_and_each_patch_of_the_adapters_is_listed():
    assert names_in_use() - OUR_OWN - {name for names in USED.values() for name in names.split()} == set()


def test_each_listed_class_still_has_those_attributes():
    pairs = [(owner, name) for owner, names in USED.items() for name in names.split()]
    assert [(owner, name) for owner, name in pairs if not has_attribute(pkgutil.resolve_name(owner), name)] == []
    assert not has_attribute(lightning.Trainer, "_batches_that_stepped")  # which another class of Lightning's has
