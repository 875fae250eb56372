# The comparison, merged over config.yaml: the base model with as many steps, on the same data.
# Its first two stages are those of config.yaml, and are not trained again.
name: no-memory

stages:
  - {name: autoencoder, steps: 800, data: {cfg: {turns: 8, walks: true}}}
  - name: base
    steps: 1000
    handoff: none
    model:
      _target_: algorithms.WorldModel
      cfg:
        size: ${vars.size}
        context: ${vars.context}
        latent: 8
        codec_width: 64
        width: 64
        depth: 2
        heads: 4
        sampling_steps: 4
        memory: false
        lr: 2e-3
        warmup: 50
    data: {cfg: {turns: 2, walks: false}}
    init: {from: "stage:autoencoder", into: autoencoder}
    frozen: ["autoencoder.*"]
  - {name: narrow, steps: 600}
  - {name: wide, steps: 600, data: {cfg: {turns: 8, length: 16}}}
  - {name: walking, steps: 1000, data: {cfg: {walks: true}}, model: {cfg: {lr: 7e-4}}}
