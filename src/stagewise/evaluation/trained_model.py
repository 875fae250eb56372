"""Opens a trained stage by the path of its folder: with `stagewise.load`, or as a part of another model."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import yaml
from torch import Tensor, nn

from stagewise.checkpoints import checksums
from stagewise.config.hub_repositories import using_pins
from stagewise.config.schema.settings import Settings
from stagewise.errors import StagewiseError
from stagewise.evaluation.restoring import RestoredStage, StageFiles, weights_precision
from stagewise.plan.job_scopes import targets_in
from stagewise.plan.stages import Stage
from stagewise.provenance import watching
from stagewise.runtime import hash_seeds
from stagewise.runtime.imports import importing_from_working_directory
from stagewise.store.folders import Store
from stagewise.store.outputs import verified_output
from stagewise.store.records import hash_seed_in, record_in
from stagewise.training.lightning.caches import restore_caches, turn_caches_off
from stagewise.training.lightning.internals import overrides
from stagewise.training.lightning.pytorch_lightning_classes import release
from stagewise.training.lightning.transfers import follow_conversion
from stagewise.training.parallel.process_group import ProcessGroup
from stagewise.training.process_state import process_state_restored
from stagewise.weights.loading.float_types import convert_tensors

log = logging.getLogger(__name__)

MODEL = "model.safetensors"


def load(folder: str | os.PathLike[str]) -> nn.Module:
    """Load a finished stage's trained model, on the CPU and in eval mode.

    This builds the targets that the folder's config.yaml names, so use it on folders that you trust.
    """
    with process_state_restored(), importing_from_working_directory():
        stage, files = open_folder(Path(folder))
        warn_of_different_hash_seed(files.folder)
        precision = weights_precision(stage.settings.trainer.precision)
        model = restore_without_split(stage, files, precision, needs_batch_hooks=False).model
    for part in model.modules():
        release(part)
    restore_caches(model)
    return model


def open_folder(folder: Path, weights_name: str = MODEL) -> tuple[Stage, StageFiles]:
    """The stage that a folder's config.yaml describes, and its files."""
    checkpoint = folder / "checkpoint.ckpt"
    weights = folder / weights_name
    config = folder / "config.yaml"
    has_checkpoint = checkpoint.is_file() and weights_name == MODEL
    needed_files = [config] if has_checkpoint else [weights, config]
    for needed in needed_files:
        if not needed.is_file():
            raise StagewiseError(f"{needed} does not exist. Name a finished stage's folder, or its model's file.")
    if has_checkpoint:
        checksums.verify(checkpoint)
    if weights.is_file():
        verified_output(weights)
    stored = yaml.safe_load(config.read_bytes())
    stage = Stage(
        name=stored.pop("stage", folder.name),
        settings=Settings.model_validate(stored),
        fingerprint=folder.resolve().name,
        lineage="",
        earlier=list(record_in(folder).made_from.results)[:1],
        conditions={},
        places={"": str(config)},
    )
    files = StageFiles(Store(), folder, checkpoint if has_checkpoint else None, weights if weights.is_file() else None)
    if stage.settings.blocks and files.blocks is None:
        raise StagewiseError(f"{folder / 'blocks.json'} is missing. Run snakemake to restore it.")
    return stage, files


def warn_of_different_hash_seed(folder: Path) -> None:
    seed = hash_seed_in(folder)
    if hash_seeds.current() != seed:
        warnings.warn(
            f"{folder} was trained with a different hash seed, so sets of strings have a different order in this "
            f"process. If labels or layers are numbered from a set, start Python with PYTHONHASHSEED={seed}.",
            stacklevel=3,
        )


def restore_without_split(stage: Stage, files: StageFiles, precision: str, *, needs_batch_hooks: bool) -> RestoredStage:
    """Restore the stage without reading a split. Data is touched only if `setup` or the batch hooks may need it."""
    settings = stage.settings
    for target in targets_in([settings.model, settings.adapter]):  # a job that loads a teacher depends on its code
        watching.note("root", target)
    with using_pins(_store_around(files.folder).pinned_folder):
        return _restore(stage, files, precision, needs_batch_hooks)


def _store_around(folder: Path) -> Store:
    """Return the store that holds the folder or, for a copied folder, the working directory's store."""
    real = folder.resolve()
    store = Store(real.parent.parent)
    return store if store.path == real.parent else Store()


def _restore(stage: Stage, files: StageFiles, precision: str, needs_batch_hooks: bool) -> RestoredStage:
    restored = RestoredStage(stage, files, ProcessGroup(), precision)
    may_have_hooks = restored.may_have_datamodule if files.has_batch_hooks is None else files.has_batch_hooks
    hooks_need_data = needs_batch_hooks and may_have_hooks
    try:
        restored.set_up(with_data=hooks_need_data or overrides(restored.module, "setup"))
    except OSError as error:
        if hooks_need_data:
            raise StagewiseError(f"The stage's batch hooks need its data set up, which fails here: {error}") from None
        log.warning("The model is built without its `setup`, which fails here: %s", error)
        restored = RestoredStage(stage, files, ProcessGroup(), precision)
        restored.set_up(with_data=False)
    restored.finish()
    return restored


class _Held:
    """Hides the model from PyTorch's submodule traversal, and from the search for state to save."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model


class Trained(nn.Module):
    """A trained stage's model as a submodule: frozen, always in eval mode, and left out of checkpoints and exports.

    It follows its owner to a device or a dtype, and exposes the model's other methods and attributes. Gradients pass
    through it to its inputs.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__()
        self.folder = str(folder)
        self._held = _Held(load(folder).requires_grad_(False))
        self.training = False
        turn_caches_off(self._held.model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._held.model(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert the hidden model. `to`, `cuda` and `half` call this."""
        convert_tensors(self._held.model, fn)
        follow_conversion(self._held.model, fn)
        return self

    # A parent module reads each submodule's `_parameters` and `_buffers` directly, so it does not see these tensors.

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        return self._held.model.named_parameters(prefix, recurse, remove_duplicate) if recurse else iter(())

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._held.model.named_buffers(prefix, recurse, remove_duplicate) if recurse else iter(())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_held" not in vars(self):
            return super().__getattr__(name)
        return getattr(self._held.model, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """It never changes, so copies of its owner can share it, as can saved hyperparameters."""
        return self

    def extra_repr(self) -> str:
        return self.folder
