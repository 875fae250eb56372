# A miniature video world model that learns to remember.
name: world-model

vars: {size: 16, context: 2}

model:
  _target_: algorithms.Compression
  cfg: &network
    size: ${vars.size}
    context: ${vars.context}
    latent: 8
    codec_width: 64
    width: 64
    depth: 2
    heads: 4
    sampling_steps: 4
    memory: false
    lr: 4e-3
    warmup: 50
data:
  _target_: worlds.Walks
  cfg:
    size: ${vars.size}
    context: ${vars.context}
    memories: 2
    length: 12
    turns: 2              # how far the agent turns from its first heading, in steps of 45 degrees
    walks: false
    worlds: 1_000_000
    held_out_worlds: 512
  splits:                 # every stage is measured on the whole task
    validation: &whole {cfg: {turns: 8, walks: true, length: 16}}
    test: *whole

loader: {batch_size: 32}
trainer: {gradient_clip_val: 1.0, log_every_steps: 20}
validation: {every_steps: 200, limit_batches: 1, batch_size: 128}
test: {batch_size: 128}
score: {psnr: max}
resources: {threads: 2}

stages:
  - name: autoencoder
    steps: 800
    data: {cfg: {turns: 8, walks: true}}
    require: {psnr: ">= 22"}

  - name: base
    steps: 1000
    handoff: none
    model: {_target_: algorithms.WorldModel, cfg: {<<: *network, lr: 2e-3}}
    data: {cfg: {turns: 2, walks: false}}
    init: {from: "stage:autoencoder", into: autoencoder}
    frozen: ["autoencoder.*"]

  - name: graft           # no steps: its validation shows that it is still the base model
    steps: 0
    handoff: none
    model: {cfg: {memory: true}}
    init:
      - {from: "stage:autoencoder", into: autoencoder}
      - {from: "stage:base", into: denoiser, optional: ["*.memory.*"]}
    zero: {keys: "*.memory.layer.modulation.*", chunks: 6, at: [2, 5], if_not_loaded: true}
    trainable: ["*.memory.*"]

  - name: memory
    steps: 600

  - name: wide
    steps: 600
    data: {cfg: {turns: 8, length: 16}}
    frozen: ["autoencoder.*"]

  - name: walking
    steps: 1000
    data: {cfg: {walks: true}}
    model: {cfg: {lr: 7e-4}}
