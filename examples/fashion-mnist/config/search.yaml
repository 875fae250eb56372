# Merged over config.yaml: successive halving over eight of twelve combinations.
name: search
resources: {threads: 1}
validation: {every_epochs: null}
vars: {semifinal: 3, final: 1}
sweep:
  optimizer.lr: [1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1]
  model.width: [4, 8]
search: {trials: 8}
stages:
  - {name: small, steps: 150, promote: "${vars.semifinal}"}
  - {name: medium, steps: 150, data: {size: 20}, promote: "${vars.final}"}
  - {name: full, steps: 300, data: {size: 28}, scheduler: {_target_: stagewise.WarmupStableDecay, warmup: 0, decay: 1}}
