defaults:
  - _self_
  - data: spirals
  - model: perceptron
  - callbacks: default
  - logger: csv
  - trainer: default
  - paths: default
  - experiment: null

seed: 0

hydra:
  run:
    dir: ${paths.root_dir}/outputs/${now:%Y-%m-%d_%H-%M-%S}
