# Overlay on train.yaml: the paper's network, losses and hippocampus recipe. Meant for a GPU.
max_steps: 20000
batch_size: 64
learning_rate: 2.0e-4
planner:
  _target_: leanseg.data.Planner
  spatial_dims: 3
  resolution: null
  patch: 32
  overlap: 0.75
  keep_largest: false
  intensity: {_target_: leanseg.transforms.PercentileNormalize, lower: 0, upper: 100}
augment: {_target_: leanseg.transforms.Augment, padding: border}
network: {_target_: leanseg.networks.ConvCaps, _mode_: callable, rounds: 3, shared_votes: true}
method#loss: {_target_: leanseg.losses.DiceCELoss, dice: 0}
method#reconstruction_widths: [64, 128]
optimizer:
  _target_: leanseg.engine.Optimizer
  kind: adam
  learning_rate: "@learning_rate"
  weight_decay: 2.0e-6
  decay_all: true
  warmup: 0
  power: 0
  step_every: 15000  # the paper divides the learning rate by 10 on a plateau of the validation score
  step_factor: 0.1
