# A penguin's species from its measurements, by an ensemble of three seeds.
name: penguins

data: {_target_: stagewise.Table, path: penguins.csv, target: species}
holdout: {validation: 0.2, test: 0.25}
blocks:
  measurements:
    columns: ["*_mm", body_mass_g]
    steps: [sklearn.impute.SimpleImputer, sklearn.preprocessing.StandardScaler]
  sex: {columns: sex, steps: stagewise.OneHot}
  island: {columns: island, steps: stagewise.Categories}
  target: {steps: stagewise.Labels}

model: {_target_: models.Network, width: 32, embedding: 2}
loader: {batch_size: 32}
loss: torch.nn.CrossEntropyLoss
metrics:
  accuracy: {_target_: torchmetrics.Accuracy, task: multiclass, num_classes: 3}
optimizer: {_target_: torch.optim.AdamW, lr: 1e-2}

trainer: {log_every_steps: 5}
validation: {every_epochs: 1}
monitors: [{_target_: stagewise.NoImprovement, patience: 10, min_delta: 1e-3}]
select: best

stages:
  - {name: fit, epochs: 300}

sweep: {seed: [0, 1, 2]}
ensemble: [seed]
export: {predictions: [training, test]}
