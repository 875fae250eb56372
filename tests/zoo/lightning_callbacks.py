"""Every callback of Lightning. Their reference is Lightning's own Trainer."""

import lightning.pytorch as pl
from torch.utils.data import DataLoader

from stagewise.config.instantiate import build
from zoo import user_code
from zoo.case import BATCH_SIZE, Case, Reference, weights_of
from zoo.optimizers import points

_EPOCHS = 4


def _function(name):
    return {"_target_": f"zoo.user_code.{name}", "_partial_": True}


# Each is set to act both before and after the kill.
_ARGUMENTS = {
    "BackboneFinetuning": {"unfreeze_backbone_at_epoch": 1},
    "BaseFinetuning": {"_target_": "zoo.user_code.Unfreezing"},
    "BasePredictionWriter": {"_target_": "zoo.user_code.PredictionWriter"},
    "BatchSizeFinder": {"max_trials": 2, "steps_per_trial": 1},
    "EMAWeightAveraging": {"decay": 0.7},
    "EarlyStopping": {"monitor": "val_loss", "min_delta": 10, "patience": 2},
    "GradientAccumulationScheduler": {"scheduling": {2: 3}, "_convert_": "all"},
    "LambdaCallback": {"on_train_epoch_end": _function("shrink_head")},
    "LearningRateFinder": {"num_training_steps": 20, "min_lr": 0.001},
    "ModelCheckpoint": {"monitor": "val_loss", "save_last": True},
    "ModelPruning": {"pruning_fn": "l1_unstructured", "amount": 0.2, "use_lottery_ticket_hypothesis": False},
    "OnExceptionCheckpoint": {"dirpath": "on-exception"},
    "ProgressBar": {"_target_": "zoo.user_code.PlainBar"},
    "SpikeDetection": {"window": 3, "warmup": 2, "atol": 100},
    "StochasticWeightAveraging": {"swa_lrs": 0.05, "swa_epoch_start": 2, "annealing_epochs": 2},
    "ThroughputMonitor": {"batch_size_fn": _function("batch_size"), "window_size": 2},
    "Timer": {"duration": "00:01:00:00"},
}


class CallbackCase(Case):
    saved_step = 4
    killed_step = 7

    @staticmethod
    def names():
        return sorted(pl.callbacks.__all__)

    def __init__(self, name):
        super().__init__(points())
        self.callback = {"_target_": f"lightning.pytorch.callbacks.{name}", **_ARGUMENTS.get(name, {})}

    def sections(self):
        return {
            "model": {"_target_": "zoo.user_code.Classifier"},
            "optimizer": None,
            "callbacks": [self.callback],
            "validation": {"every_epochs": 1},
            "stages": [{"name": "a", "epochs": _EPOCHS}],
        }

    def build_model(self):
        return user_code.Classifier()

    def reference(self, parts=1, share="samples"):
        model, callback = self.build_model(), build(self.callback)
        first_weights = weights_of(model)
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=_EPOCHS,
            accumulate_grad_batches=parts,
            callbacks=[callback],
            logger=pl.loggers.CSVLogger("stock"),
            log_every_n_steps=1,
            # Only what a callback monitors may change training. Validation's forward passes would change pruning.
            limit_val_batches=1.0 if "monitor" in self.callback else 0,
            num_sanity_val_steps=0,
            enable_checkpointing=isinstance(callback, pl.callbacks.Checkpoint),
            enable_progress_bar=isinstance(callback, pl.callbacks.ProgressBar),
            enable_model_summary=False,
        )
        # As the module's own loaders, since BatchSizeFinder takes no others.
        model.train_dataloader = lambda: DataLoader(self.samples, model.batch_size // parts)
        model.val_dataloader = lambda: DataLoader(self.samples[:BATCH_SIZE], BATCH_SIZE // parts)
        trainer.fit(model)
        return Reference(model, first_weights, weights_of(model))
