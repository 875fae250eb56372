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


def pretrained(folder="base", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


class Distiller(lightning.LightningModule):
    """Notes which of its models have dropout on. None is frozen."""

    def __init__(self):
        super().__init__()
        self.student, self.silenced, self.teacher = pretrained(), pretrained().eval(), pretrained()

    def setup(self, stage):
        self.late, self.late_and_silenced = pretrained(), pretrained().eval()

    def training_step(self, batch, _):
        for name, part in self.named_children():
            self.log(name, float(part.model.layers[0].self_attn.training))
        return sum(part(**batch).loss for part in self.children())

    def configure_optimizers(self):
        return torch.optim.SGD([one for name, one in self.named_parameters() if "teacher" not in name], 0.01)


class WithHead(torch.nn.Module):
    """Its head has the type that its body came in."""

    def __init__(self):
        super().__init__()
        self.body = pretrained()
        self.head = torch.nn.Linear(len(WORDS), len(WORDS), dtype=self.body.dtype)

    def forward(self, labels, **inputs):
        logits = self.head(self.body(**inputs).logits)
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Unfreezer(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.requires_grad_(True)


class RotarySpy(lightning.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        torch.save(module.model.model.rotary_emb.inv_freq, "frequencies.pt")


def bart_decoder():
    """A causal model that wants its labels shifted already."""
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    return transformers.BartForCausalLM(transformers.BartConfig(vocab_size=len(WORDS), init_std=0.3, **sizes))


def gpt2(**settings):
    torch.manual_seed(5)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16, "bos_token_id": 1, "eos_token_id": 1}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(WORDS), initializer_range=0.3, **sizes, **settings)
    )


def entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits.view(-1, len(WORDS)), labels.view(-1))


def entropy_of_next(logits, labels):
    return entropy(logits[:, :-1].contiguous(), labels[:, 1:].contiguous())


def documents():
    return [{"input_ids": row["input_ids"]} for row in rows(4)]


def with_more_tokens():
    model = pretrained()
    model.resize_token_embeddings(len(WORDS) + 2, mean_resizing=False)
    return model


def masked_bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.3, **sizes))


def classified():
    return [{"input_ids": torch.tensor(row["input_ids"][:4]), "labels": row["input_ids"][0] % 2} for row in rows()]


class Rescaler(lightning.Callback):
    """Changes what no file of PEFT's holds."""

    def on_train_start(self, trainer, module):
        module.model.model.layers[0].self_attn.v_proj.scaling["default"] *= 3


def pretrained_with_hook():
    return with_hook(pretrained())


def with_hook(model=None):
    model = model or llama()
    model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


class AroundHook(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = with_hook()

    def forward(self, **batch):
        return self.body(**batch).loss


def gpt2_with_other_head():
    model = gpt2()
    model.lm_head = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, len(WORDS)))
    return model


class WithOwnLoss(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.value = torch.nn.Linear(len(WORDS), 1)

    def forward(self, **batch):
        output = super().forward(**batch)
        return {"loss": 2 * output.loss, "logits": output.logits, "values": self.value(output.logits)}


def with_own_loss():
    return WithOwnLoss(llama().config)


def compiled():
    model = llama()
    model.model.norm = torch.compile(model.model.norm, backend="eager")
    return model


def packing(rows):
    return transformers.DataCollatorWithFlattening()(rows)
