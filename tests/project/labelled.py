"""A user's code in which samples hold different numbers of labels."""

import torch
from torch import nn
from torch.nn import functional

IGNORED = -100


class Sentences(torch.utils.data.Dataset):
    """Rows of 12 tokens, of which only the last few carry a label."""

    def __init__(self, split="training", labelled=(1, 1, 10, 10), form="pair"):
        self.tokens = torch.randint(16, (len(labelled), 12), generator=torch.Generator().manual_seed(3))
        self.labels = torch.where(torch.arange(12) >= 12 - torch.tensor(list(labelled))[:, None], self.tokens, IGNORED)
        self.form = form

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens, labels = self.tokens[index], self.labels[index]
        if self.form == "mapping":
            return {"input_ids": tokens, "labels": labels}
        return tokens, labels if self.form == "pair" else {"late": labels, "early": labels.flip(0) % 2 * 101 - 100}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 4), nn.Linear(4, 16)

    def forward(self, tokens):
        return self.head(self.embed(tokens)).transpose(1, 2)


class WithOwnLoss(Tagger):
    def __init__(self, states_count=False):
        super().__init__()
        self.states_count = states_count

    def forward(self, input_ids, labels):
        logits = super().forward(input_ids)
        if self.states_count:
            loss, count = counted(logits, labels)
            return {"loss": loss, "loss_count": count}
        return functional.cross_entropy(logits[..., :-1], labels[:, 1:]).float()


def wrapped(logits, labels):
    return 0.5 * functional.cross_entropy(logits.transpose(1, 2).flatten(0, 1), labels.flatten())


def masked(logits, labels):
    mask = labels != IGNORED
    return (functional.cross_entropy(logits, labels, reduction="none") * mask).sum() / mask.sum()


def counted(logits, labels):
    return masked(logits, labels), (labels != IGNORED).sum()


def divided_in_place(logits, labels):
    loss = functional.cross_entropy(logits, labels, reduction="sum").float()
    loss /= len(labels)
    return loss


LEVELS = torch.tensor([9.0, 1, 1, 1, 1, 1])


def buckets():
    return torch.utils.data.DataLoader(list(zip(LEVELS, LEVELS, strict=True)), batch_sampler=[[0], [1, 2, 3, 4, 5]])


def squared(output, target):
    return (output - target).square().mean()


class Level(nn.Module):
    """One step of SGD at the rate 0.5 takes it to the mean of the targets."""

    def __init__(self):
        super().__init__()
        self.level = nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return self.level.expand_as(inputs)


class LevelWithOwnLoss(Level):
    def forward(self, batch):
        return squared(self.level, batch[1])


def experts():
    """Its loss is the mean over labels, plus that of the router."""
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    own = transformers.MixtralConfig(vocab_size=16, num_key_value_heads=2, output_router_logits=True, **sizes)
    return transformers.MixtralForCausalLM(own)


def llama():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, initializer_range=0.5, **sizes))
