"""Completes a folder of weights for `from_pretrained`, and checks that it loads as the trained model."""

import json
import logging
import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagewise.checkpoints.stage_entry import MERGED_KEY, SavedPretrained
from stagewise.config.hub_repositories import tokenizer_repository
from stagewise.errors import StagewiseError, some_of
from stagewise.nested import tree_leaves
from stagewise.runtime.imports import importing_libraries
from stagewise.store import atomic
from stagewise.store.job_context import JobContext
from stagewise.weights.formats.detection import CheckpointFile
from stagewise.weights.formats.weight_entries import parts_in, plain_name, weights_in
from stagewise.weights.sources.locating import open_local

log = logging.getLogger(__name__)

CONFIGS = ("config.json", "generation_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")


class DoesNotOpen(StagewiseError):
    """A library cannot load a folder, or loads a different model than the trained one."""


@dataclass(frozen=True)
class PretrainedPart:
    """A Hugging Face model in a stage's checkpoint."""

    path: str  # within the user's model; empty for the whole
    saved: SavedPretrained

    @property
    def weights_key(self) -> str | None:
        """The checkpoint key that holds the weights under the names `from_pretrained` expects; None for the default."""
        return MERGED_KEY if self.saved["has_adapter"] else None

    def write_configs(self, folder: Path, dtype: str | None) -> None:
        files = {name: self.saved["files"][name] for name in CONFIGS if name in self.saved["files"]}
        if dtype:
            files["config.json"] = json.dumps({**json.loads(files["config.json"]), "dtype": dtype}, indent=2)
        for name, text in files.items():
            atomic.write_text(folder / name, text)


def pretrained_part(checkpoint: CheckpointFile, submodule: str | None) -> PretrainedPart | None:
    """Return None if the submodule is not a Hugging Face model, or has an unmerged adapter."""
    path = plain_name(f"{submodule or ''}.").strip(".")
    saved = parts_in(checkpoint, "pretrained").get(path)
    if saved is None or (saved["has_adapter"] and MERGED_KEY not in checkpoint.content):
        return None
    return PretrainedPart(path, saved)


def holds_tokenizer(folder: Path) -> bool:
    """Look for tokenizer files. Given only a config, AutoTokenizer would build a tokenizer with no vocabulary."""
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def add_tokenizer(folder: Path, part: PretrainedPart, job: JobContext, model: Any) -> None:
    """Save the configured tokenizer, or else the original one. `model` is the model loaded from the folder."""
    named = job.stage.settings.export.tokenizer
    if named:
        repository = tokenizer_repository(named)
        source = job.store.source(repository.address).files if repository else Path(named).expanduser()
        if problem := _save_tokenizer(folder, source, model):
            raise StagewiseError(f"{job.stage.where('export', 'tokenizer')} is {named}, which {problem}.")
        _add_eos_token(folder)
    elif (origin := part.saved["origin"]) and holds_tokenizer(Path(origin)):
        if problem := _save_tokenizer(folder, Path(origin), model):
            log.warning("The tokenizer that came with the model is left out: it %s.", problem)
    elif model.main_input_name == "input_ids":
        log.info("The folder has no tokenizer. To add one, set export.tokenizer.")


def _add_eos_token(folder: Path) -> None:
    """Add the tokenizer's EOS token to the generation config, as a chat tokenizer's may differ from the model's."""
    from transformers import AutoTokenizer

    file, token = folder / "generation_config.json", AutoTokenizer.from_pretrained(folder).eos_token_id
    if file.exists() and token is not None:
        settings = json.loads(file.read_bytes())
        known = [one for one in tree_leaves(settings.get("eos_token_id")) if one is not None]
        if token not in known:
            settings.pop("_from_model_config", None)
            atomic.write_text(file, json.dumps({**settings, "eos_token_id": [token, *known]}, indent=2))


def _model_class(part: PretrainedPart) -> Any:
    with importing_libraries():
        import transformers

    transformers.utils.logging.disable_progress_bar()
    (architecture,) = json.loads(part.saved["files"]["config.json"])["architectures"]
    return pkgutil.resolve_name(part.saved["model_class"] or f"transformers:{architecture}")


@dataclass(frozen=True)
class Origin:
    """The pretrained model that training started from, loaded from its original files."""

    model: Any
    lacking: set[str]  # the keys of the randomly initialized weights


def open_origin(part: PretrainedPart) -> Origin | None:
    """Load the original model with the sizes and dtype used in training. Return None if it has no local files."""
    if not (part.saved["origin"] and part.saved["model_class"]):
        return None
    model_class, origin = _model_class(part), part.saved["origin"]
    described = json.loads(part.saved["files"]["config.json"])
    with suppress(OSError, ValueError, ImportError):
        as_stored, _ = model_class.config_class.get_config_dict(origin, local_files_only=True)
        described.pop("tie_word_embeddings", None)  # merging may have untied them
        described.update({key: as_stored[key] for key in as_stored.keys() & {"tie_word_embeddings"}})
        model, found = model_class.from_pretrained(
            origin,
            config=model_class.config_class.from_dict(described),
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        return Origin(model, _not_loaded(found))
    return None


def _not_loaded(found: Mapping[str, Any]) -> set[str]:
    return {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}


def open_model(folder: Path, part: PretrainedPart) -> Any:
    """Load the model from a folder with weights and configs. Raise unless it ends up with exactly those weights."""
    import torch

    from stagewise.tensor_files.reading import read_tensor

    try:
        model_class = _model_class(part)
        model, found = model_class.from_pretrained(folder, output_loading_info=True, ignore_mismatched_sizes=True)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise DoesNotOpen(f"from_pretrained cannot open the model: {type(error).__name__}: {cause}") from None
    written = weights_in(open_local(folder), "").tensors
    # Unused weights inside an existing layer mean that the layer was replaced. Any others belong to an extra head.
    layers = {name for name, layer in model.named_modules() if not any(layer.children())}
    unused = sorted(found["unexpected_keys"])
    wrong = _not_loaded(found) | {key for key in unused if any(key.startswith(f"{name}.") for name in layers)}
    for key, tensor in model.state_dict().items():
        if key in written and not torch.equal(read_tensor(written[key]).to(tensor.dtype), tensor):
            wrong.add(key)
    if wrong:
        raise DoesNotOpen(
            f"from_pretrained loads different weights than the trained ones: {some_of(sorted(wrong), 4)}. "
            "The model's layers do not match its config."
        )
    if unused:
        log.info("%s.from_pretrained leaves out these weights: %s.", model_class.__name__, some_of(unused, 4))
    return model


def _save_tokenizer(folder: Path, source: Path, model: Any) -> str | None:
    """Copy the source's tokenizer to the folder. Return what is wrong with the source, or None."""
    from transformers import AutoTokenizer

    if not holds_tokenizer(source):
        return "holds no tokenizer"
    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except Exception as error:
        return f"AutoTokenizer cannot open: {str(error).strip().splitlines()[0].rstrip('.')}"
    rows = getattr(model.config.get_text_config(), "vocab_size", None)
    if rows and len(tokenizer) > rows:
        return f"has {len(tokenizer):,} tokens, while the model knows {rows:,}"
    tokenizer.save_pretrained(folder)
    if AutoTokenizer.from_pretrained(folder).get_vocab() != tokenizer.get_vocab():
        raise StagewiseError(f"The tokenizer of {source} has a different vocabulary after it is saved and reloaded.")
    return None
