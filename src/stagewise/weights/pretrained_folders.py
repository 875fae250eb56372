"""Completes a folder of weights for `from_pretrained`, and opens it to see that it gives the trained model."""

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
    """A library fails on a folder, or gives another model than was trained."""


@dataclass(frozen=True)
class PretrainedPart:
    """A model of Hugging Face's in a stage's checkpoint."""

    path: str  # within the user's model; empty for the whole
    saved: SavedPretrained

    @property
    def envelope(self) -> str | None:
        """The one that holds its weights under the keys which `from_pretrained` knows; None for the usual one."""
        return MERGED_KEY if self.saved["has_adapter"] else None

    def write_configs(self, folder: Path, dtype: str | None) -> None:
        files = {name: self.saved["files"][name] for name in CONFIGS if name in self.saved["files"]}
        if dtype:
            files["config.json"] = json.dumps({**json.loads(files["config.json"]), "dtype": dtype}, indent=2)
        for name, text in files.items():
            atomic.write_text(folder / name, text)


def pretrained_part(checkpoint: CheckpointFile, submodule: str | None) -> PretrainedPart | None:
    """None if that part of the model is none of Hugging Face's, or has an adapter that is not merged."""
    path = plain_name(f"{submodule or ''}.").strip(".")
    saved = parts_in(checkpoint, "pretrained").get(path)
    if saved is None or (saved["has_adapter"] and MERGED_KEY not in checkpoint.content):
        return None
    return PretrainedPart(path, saved)


def holds_tokenizer(folder: Path) -> bool:
    """AutoTokenizer cannot tell: of a config alone, it makes a tokenizer without a vocabulary."""
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def add_tokenizer(folder: Path, part: PretrainedPart, job: JobContext, model: Any) -> None:
    """`model` is the one that the folder has given."""
    named = job.stage.settings.export.tokenizer
    if named:
        repository = tokenizer_repository(named)
        source = job.store.source(repository.address).files if repository else Path(named).expanduser()
        if problem := _save_tokenizer(folder, source, model):
            raise StagewiseError(f"{job.stage.where('export', 'tokenizer')} is {named}, which {problem}.")
        _stop_at_its_end_token(folder)
    elif (origin := part.saved["origin"]) and holds_tokenizer(Path(origin)):
        if problem := _save_tokenizer(folder, Path(origin), model):
            log.warning("The tokenizer that came with the model is left out: it %s.", problem)
    elif model.main_input_name == "input_ids":
        log.info("The folder has no tokenizer. To add one, set export.tokenizer.")


def _stop_at_its_end_token(folder: Path) -> None:
    """A tokenizer for chat may end a turn with another token than the model was built for."""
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
    """The model as the files give it that it was built from."""

    model: Any
    lacking: set[str]  # the keys of the weights that it has drawn at random


def open_origin(part: PretrainedPart) -> Origin | None:
    """With the sizes and the type that it was trained in. None if it came from no files, or they are not here."""
    if not (part.saved["origin"] and part.saved["model_class"]):
        return None
    model_class, origin = _model_class(part), part.saved["origin"]
    described = json.loads(part.saved["files"]["config.json"])
    with suppress(OSError, ValueError, ImportError):
        as_stored, _ = model_class.config_class.get_config_dict(origin, local_files_only=True)
        described.pop("tie_word_embeddings", None)  # which merging may have undone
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
    """The model in a folder that has its weights and configs. Raises unless it has taken those weights."""
    import torch

    from stagewise.tensor_files.reading import read_tensor

    try:
        model_class = _model_class(part)
        model, found = model_class.from_pretrained(folder, output_loading_info=True, ignore_mismatched_sizes=True)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise DoesNotOpen(f"from_pretrained cannot open the model: {type(error).__name__}: {cause}") from None
    written = weights_in(open_local(folder), "").tensors
    # Weights within a layer that it has belong to one that was replaced. Others are those of a further head.
    layers = {name for name, layer in model.named_modules() if not any(layer.children())}
    unused = sorted(found["unexpected_keys"])
    wrong = _not_loaded(found) | {key for key in unused if any(key.startswith(f"{name}.") for name in layers)}
    for key, tensor in model.state_dict().items():
        if key in written and not torch.equal(read_tensor(written[key]).to(tensor.dtype), tensor):
            wrong.add(key)
    if wrong:
        raise DoesNotOpen(
            f"from_pretrained opens the model with other weights than it was trained to: {some_of(sorted(wrong), 4)}. "
            "Its layers are not those that its config describes."
        )
    if unused:
        log.info("%s.from_pretrained leaves out these weights: %s.", model_class.__name__, some_of(unused, 4))
    return model


def _save_tokenizer(folder: Path, source: Path, model: Any) -> str | None:
    """Returns what is wrong with the source, if anything is."""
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
        raise StagewiseError(f"The tokenizer of {source} has another vocabulary once it is saved beside the model.")
    return None
