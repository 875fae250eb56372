# yaml-language-server: $schema=../../../config/schema.json
# Teaches a small model from the Hub to write the first line of a Python function's docstring.
name: language-model

vars:
  model: HuggingFaceTB/SmolLM2-135M
  vocabulary: ${vars.model}
  tokenizer:
    _target_: transformers.AutoTokenizer.from_pretrained
    pretrained_model_name_or_path: ${vars.vocabulary}
    pad_token: <|endoftext|>

tasks:
  tokens:
    run: {_target_: corpus.tokenise, tokenizer: "${vars.tokenizer}"}
  compare:
    run:
      _target_: compare.measure
      tokens: ${result:tokens}
      original: ${model}
      stages:
        pretrain: ${result:pretrain}/huggingface
        instruct: ${result:instruct}/huggingface
        prefer: ${result:prefer}/huggingface
        reinforce: ${result:reinforce}/huggingface
    resources: {threads: 2, mem_mb: 6000}

model:                                        # it computes its own loss from `labels`
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  pretrained_model_name_or_path: ${vars.model}
data: {_target_: corpus.text, folder: "${result:tokens}", splits: {test: null}}
loader:
  batch_size: 4
  stream_shards: 4
  collate: {_target_: transformers.DataCollatorForSeq2Seq, tokenizer: "${vars.tokenizer}"}

optimizer: {_target_: torch.optim.AdamW, lr: 1e-4, fused: true}
scheduler: {_target_: stagewise.WarmupStableDecay, warmup: 0.1, decay: 0.5}
trainer: {gradient_clip_val: 1.0, log_every_steps: 2}
resources: {threads: 2, mem_mb: 10000}

stages:
  - name: pretrain
    steps: 30

  - name: instruct
    steps: 60
    adapter: {_target_: peft.LoraConfig, task_type: CAUSAL_LM, r: 8, lora_alpha: 16, target_modules: all-linear}
    data: {_target_: corpus.instructions, folder: "${result:tokens}", splits: {test: null}}
    loader:
      batch_size: 8
      collate: {_target_: stagewise.Chat, tokenizer: "${vars.tokenizer}"}
    optimizer: {lr: 1e-3}

  - name: prefer                              # the same adapter trains on
    steps: 30
    data: {_target_: corpus.preferences, folder: "${result:tokens}", splits: {test: null}}
    loader: {batch_size: 4}
    objective: {_target_: stagewise.DPO, beta: 0.1}
    optimizer: {lr: 2e-4}

  - name: reinforce
    steps: 20
    loader: {batch_size: 2}
    validation: {batch_size: 16}
    objective: {_target_: stagewise.GRPO, rewards: [corpus.shared_words], generations: 4, max_new_tokens: 16}
