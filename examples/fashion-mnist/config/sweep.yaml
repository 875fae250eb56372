# Merged over config.yaml: the curriculum beside full-size training, at equal time.
# The first two stages end by the clock, and the last is the same for both.
name: equal-time

validation: {every_epochs: null}
stages:
  - {name: first, steps: 100_000, stopping: {max_minutes: 0.25}, data: {size: "${vars.sizes.first}"}}
  - {name: second, steps: 100_000, data: {size: "${vars.sizes.second}"}}
  - name: full
    steps: 200
    stopping: null
    data: {size: 28}
    scheduler: {_target_: stagewise.WarmupStableDecay, warmup: 0, decay: 1}

vars:
  curriculum: {first: 12, second: 20}
  full: {first: 28, second: 28}
sweep:
  vars.sizes: ["${vars.curriculum}", "${vars.full}"]
  seed: [0, 1]
