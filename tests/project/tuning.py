"""Small language models, their data, and the ways in which people put adapters on them."""

import datasets
import lightning
import peft
import tokenizers
import torch
import transformers

WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
LORA = {"r": 2, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}


def tokenizer(words=WORDS):
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="<pad>", eos_token="<end>")


def llama(width=8, **settings):
    torch.manual_seed(5)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.3, **sizes, **settings)
    return transformers.LlamaForCausalLM(config)


def wrapped(**settings):
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", **{**LORA, **settings}))


def with_vera(**settings):
    return peft.get_peft_model(llama(), peft.VeraConfig(**settings))


def with_added_adapter():
    model = llama()
    model.add_adapter(peft.LoraConfig(**LORA))
    return model


def with_more_layers():
    model = llama()
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Linear(len(WORDS), len(WORDS)))
    return model


class Scorer(lightning.LightningModule):
    """A module around a language model, with a head of its own."""

    def __init__(self):
        super().__init__()
        self.body = llama()
        self.head = torch.nn.Linear(len(WORDS), 1)

    def forward(self, input_ids, attention_mask, labels=None):
        return self.head(self.body(input_ids=input_ids, attention_mask=attention_mask).logits[:, 0])

    def training_step(self, batch, _):
        return (self(**batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 0.01)


def rows(count=24, seed=0):
    """Of 4 to 11 tokens. The first two are a prompt, and have no label."""
    generator = torch.Generator().manual_seed(seed)
    for number in range(count):
        tokens = torch.randint(2, len(WORDS), (4 + number * 5 % 8,), generator=generator).tolist()
        yield {"input_ids": tokens, "labels": [-100, -100, *tokens[2:]]}


def table(count=24, seed=0):
    return datasets.Dataset.from_list(list(rows(count, seed)))


def weighted_table():
    return table().add_column("weight", [float(number < 4) for number in range(24)])


def stream(count=24, seed=0):
    return table(count, seed).to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=5)


def padding():
    return transformers.DataCollatorForSeq2Seq(tokenizer())


class Pairs(torch.nn.Module):
    """Takes a batch of each of two datasets."""

    def __init__(self):
        super().__init__()
        self.body = llama()

    def forward(self, first, second):
        return self.body(**first).loss + self.body(**second).loss


def save_vocabulary(out, tokenizer):
    tokenizer.save_pretrained(out)
