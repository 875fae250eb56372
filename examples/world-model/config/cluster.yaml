# The same experiment on 4 GPUs: snakemake -s ../../Snakefile --profile ../../slurm --configfile config/cluster.yaml
name: world-model-large

vars: {size: 64, context: 4}

model:
  _target_: algorithms.Compression
  cfg: &network
    size: ${vars.size}
    context: ${vars.context}
    latent: 16
    codec_width: 256
    width: 768
    depth: 12
    heads: 12
    sampling_steps: 20
    memory: false
    lr: 1e-3
    warmup: 1000
data:
  _target_: worlds.Walks
  cfg:
    size: ${vars.size}
    context: ${vars.context}
    memories: 8
    length: 32
    turns: 3
    walks: false
    worlds: 100_000_000
    held_out_worlds: 4096
  splits:
    validation: &whole {cfg: {turns: 8, walks: true, length: 64}}
    test: *whole

loader: {batch_size: 128, micro_batch_size: 16, workers: 7}
trainer: {precision: bf16-mixed, gradient_clip_val: 1.0, log_every_steps: 100}
checkpoint: {every_steps: 2500}
validation: {every_steps: 2500, limit_batches: 8}
score: {psnr: max}
resources: {gpus: 4, threads: 32, mem_mb: 128000, runtime: 24h}

stages:
  - name: autoencoder
    until_step: 10_000
    data: {cfg: {turns: 8, walks: true}}
    require: {psnr: ">= 28"}

  - name: base
    until_step: 60_000
    handoff: none
    model: {_target_: algorithms.WorldModel, cfg: {<<: *network, lr: 2e-4}}
    data: {cfg: {turns: 3, walks: false}}
    init: {from: "stage:autoencoder", into: autoencoder}
    frozen: ["autoencoder.*"]

  - name: memory
    until_step: 120_000
    handoff: none
    model: {cfg: {memory: true}}
    init:
      - {from: "stage:autoencoder", into: autoencoder}
      - {from: "stage:base", into: denoiser, optional: ["*.memory.*"]}
    zero: {keys: "*.memory.layer.modulation.*", chunks: 6, at: [2, 5], if_not_loaded: true}
    trainable: ["*.memory.*"]

  - name: wide
    until_step: 240_000
    data: {cfg: {turns: 8, length: 64}}
    frozen: ["autoencoder.*"]

  - name: walking
    until_step: 700_000
    data: {cfg: {walks: true}}
    model: {cfg: {lr: 5e-5}}
