"""Every architecture of four of transformers' auto classes, opened from a folder as a user would."""

from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from zoo.case import BATCH_SIZE, IGNORED, Case, Skipped
from zoo.tiny_configs import LENGTH, WORDS, tiny_config

_MOST_WEIGHTS = 3_000_000


class _Architecture(Case):
    auto_class: type
    mapping: dict

    @classmethod
    def names(cls):
        return sorted(cls.mapping)

    def __init__(self, name):
        config = self.build_config(name)
        with torch.device("meta"):
            size = sum(weight.numel() for weight in self.auto_class.from_config(config).parameters())
        if size > _MOST_WEIGHTS:
            raise Skipped(f"its smallest config has {size:,} weights")
        torch.manual_seed(0)
        self.base = Path("base").resolve()
        self.auto_class.from_config(config).save_pretrained(self.base)
        super().__init__([self.sample(number, config) for number in range(2 * BATCH_SIZE)])

    def build_config(self, name):
        return tiny_config(name)

    def sample(self, number, config):
        """Padded to one length. Micro-batches hold different numbers of labels."""
        tokens = torch.randint(10, WORDS - 10, (LENGTH,))
        mask = torch.arange(LENGTH) < LENGTH - number % BATCH_SIZE
        labels = tokens.masked_fill(~mask, IGNORED)
        labels[0] = IGNORED  # so that their count is the same whether the model shifts them or not
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}

    def open(self, folder):
        model = self.auto_class.from_pretrained(folder)
        for part in model.modules():
            if isinstance(part, transformers.PreTrainedModel):
                part.config.use_cache = False
        return model

    def sections(self):
        target = f"transformers.{self.auto_class.__name__}.from_pretrained"
        return {"model": {"_target_": target, "pretrained_model_name_or_path": str(self.base)}}

    def build_model(self):
        return self.open(self.base)

    def exports(self, folder, trained):
        if not (folder / "huggingface").exists():  # which is right only if the library's own export is wrong
            trained.save_pretrained("own-export")
            opened = self.open("own-export").state_dict()
            if not all(torch.equal(opened[key], value) for key, value in trained.state_dict().items()):
                raise Skipped("from_pretrained changes the weights that save_pretrained has written")
        return {"huggingface": self.open(folder / "huggingface")}


class CausalCase(_Architecture):
    auto_class = transformers.AutoModelForCausalLM
    mapping = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    def build_config(self, name):
        config = tiny_config(name)
        if hasattr(config, "is_decoder"):
            config.is_decoder = True
        return config

    def sample(self, number, config):
        sample = super().sample(number, config)
        if config.model_type == "git":  # whose loss counts on a picture
            sample["pixel_values"] = torch.randn(3, *[config.vision_config.image_size] * 2)
        return sample


class MaskedCase(_Architecture):
    auto_class = transformers.AutoModelForMaskedLM
    mapping = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


class SequenceToSequenceCase(_Architecture):
    auto_class = transformers.AutoModelForSeq2SeqLM
    mapping = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES


class ImageCase(_Architecture):
    auto_class = transformers.AutoModelForImageClassification
    mapping = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    rate = 0.002

    def build_config(self, name):
        config = tiny_config(name)
        config.num_labels = 3
        config.architectures = []  # of several classes for one architecture, take the first
        return config

    def sample(self, number, config):
        label = {"labels": torch.tensor(number % 3)}
        if config.model_type == "imagegpt":  # which reads a sequence of colours
            return {"input_ids": torch.randint(WORDS - 1, (LENGTH,)), **label}
        if config.model_type == "siglip2":  # which reads patches
            shape = {"spatial_shapes": torch.tensor([2, 2]), "pixel_attention_mask": torch.ones(4, dtype=torch.long)}
            return {"pixel_values": torch.randn(4, 3 * config.vision_config.patch_size**2), **shape, **label}
        size = getattr(getattr(config, "vision_config", config), "image_size", 64)
        size = size if isinstance(size, int) else size[0]
        return {"pixel_values": torch.randn(3, size, size), **label}
