"""A tiny chat model's tokenizer, with rows and rewards for post-training."""

import string

import tokenizers
import torch
import transformers

TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
ALPHABET = ["<pad>", "<end>", *string.digits, *"+=:au <>"]


def tokenizer(template=TEMPLATE):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(ALPHABET)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", eos_token="<end>", chat_template=template
    )


def model(kind="llama"):
    torch.manual_seed(0)
    shared = {"vocab_size": len(ALPHABET), "eos_token_id": 1, "bos_token_id": 1, "pad_token_id": 0}
    if kind == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=64, initializer_range=0.2, **shared)
        )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(initializer_range=0.2, **sizes, **shared))


def sums(split="training", as_messages=True):
    def text(role, content):
        return [{"role": role, "content": content}] if as_messages else content

    pairs = [(7 * at % 13, at * at) for at in range(16 if split == "training" else 4)]
    return [
        {
            "prompt": text("user", f"{a}+{b}="),
            "completion": text("assistant", str(a + b)),
            "chosen": text("assistant", str(a + b)),
            "rejected": text("assistant", str(11 * (a + b) + 1)),
            "total": a + b,
        }
        for a, b in pairs
    ]


def content(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]


def digits(completions, **_):
    return [float(sum(map(str.isdigit, content(one)))) for one in completions]


def is_short(completions, total, **_):
    return [None if one % 2 else float(len(content(text)) < 4) for text, one in zip(completions, total, strict=True)]


def of_even_totals(total, **_):
    return [None if one % 2 else -1.0 for one in total]
