"""Models of transformers whose inner outputs are used. The library installs hooks for those at the first call."""

import torch
import transformers

SIZES = {
    "vocab_size": 24,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}


def rows(split="training"):
    ids = torch.randint(1, 24, (8, 6), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in ids]


class HiddenStates(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        config = transformers.BertConfig(
            **SIZES, num_hidden_layers=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, input_ids, labels):
        states = self.bert(input_ids, output_hidden_states=True).hidden_states
        return sum((state - 1).square().mean() for state in states)


def router_logits():
    torch.manual_seed(3)
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    config = transformers.MixtralConfig(**SIZES, **experts, num_hidden_layers=1, num_key_value_heads=2)
    return transformers.MixtralForCausalLM(config)
