"""Every method of PEFT, on a tiny Llama."""

from pathlib import Path

import peft
import torch
from safetensors.torch import load_file

from stagewise.config.instantiate import build
from stagewise.data.seeds import derive_seed, reseed
from zoo.architectures import CausalCase
from zoo.tiny_configs import LENGTH, WIDTH

_SEED = derive_seed(0, "adapter")
_WRAPPED = "base_model.model."
_UNMERGED = ("ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA")  # beside the prompts
# By the name of the setting, for each method that has it.
_SMALL = {"r": 4, "target_modules": ["q_proj", "v_proj"], "n_frequency": 20, "num_virtual_tokens": 3}
_SETTINGS = {
    "ADALORA": {"r": 8, "init_r": 4, "target_r": 2, "total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"target_modules": "self_attn", "adapter_len": 3, "adapter_layers": 1},
    "C3A": {"block_size": 4},
    "CPT": {"cpt_token_ids": [5, 6, 7], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 4]},
    "IA3": {"target_modules": ["v_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MULTITASK_PROMPT_TUNING": {"num_tasks": 2},
    "OFT": {"r": 0, "oft_block_size": 4},
    "POLY": {"n_tasks": 2},
    "P_TUNING": {"encoder_hidden_size": 8},
    "ROAD": {"group_size": 4},
    "SHADOW": {"target_modules": None},
    "SUPERTUNING": {"r": None, "sparsity": 0.8},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": list(range(10, 30))},
    "UNILORA": {"theta_d_length": 32},
    "VBLORA": {"num_vectors": 8, "vector_length": 4},
    "XLORA": {"hidden_size": WIDTH, "xlora_size": 8},
}


class PeftCase(CausalCase):
    rate = 0.2

    @staticmethod
    def names():
        return sorted(kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING)

    def __init__(self, name):
        self.method = name
        config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[name]
        small = {key: value for key, value in _SMALL.items() if key in config_class.__dataclass_fields__}
        self.adapter = {"_target_": f"peft.{config_class.__name__}", "task_type": "CAUSAL_LM", **small}
        self.adapter |= {**_SETTINGS.get(name, {}), "_convert_": "all"}
        super().__init__("llama")
        if name == "XLORA":
            self.adapter["adapters"] = {str(number): self._save_expert(number) for number in range(2)}

    def _save_expert(self, number):
        folder = str(Path(f"expert-{number}").resolve())
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        peft.get_peft_model(self.open(self.base), config).save_pretrained(folder)
        return folder

    def build_config(self, name):
        config = super().build_config(name)
        config.initializer_range = 0.2  # so that an adapter's few steps show in the answer
        config.attention_bias = True  # which BEFT trains
        config.use_cache = self.method != "XLORA"  # which refuses it
        return config

    def sample(self, number, config):
        sample = super().sample(number, config)
        if self.method in ("MULTITASK_PROMPT_TUNING", "POLY"):
            sample["task_ids"] = torch.tensor(number % 2)
        if self.method == "CPT":
            sample["input_type_mask"] = torch.full((LENGTH,), 4)
        return sample

    def sections(self):
        return {"model": super().sections()["model"], "adapter": self.adapter}

    def build_model(self):
        base = self.open(self.base)
        reseed(_SEED)
        return peft.get_peft_model(base, build(self.adapter))

    def comparable(self, weights):
        # RandLoRA goes in place. What its PeftModel holds are second names of the layers' weights.
        kept = {key: value for key, value in weights.items() if not key.startswith("base_model.randlora_")}
        return {key.removeprefix(_WRAPPED): value for key, value in kept.items()}

    def exports(self, folder, trained):
        options = {"is_trainable": self.method == "ADALORA"}  # which otherwise cannot compute a loss
        if self.method == "XLORA":
            options["adapters"] = self.adapter["adapters"]
        adapted = peft.PeftModel.from_pretrained(self.open(self.base), folder / "adapter", **options)
        can_be_merged = self.method not in _UNMERGED and not trained.active_peft_config.is_prompt_learning
        model = self.open(self.base) if can_be_merged else self.build_model()
        model.load_state_dict(load_file(folder / "model.safetensors"))
        merged = self.open(folder / "huggingface") if can_be_merged or (folder / "huggingface").exists() else None
        return {"adapter": adapted, "huggingface": merged, "model.safetensors": model}
