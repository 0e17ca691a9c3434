# Overlay on train.yaml: the paper's U-Net, batches, weights and optimizer. Meant for a GPU.
max_steps: 20000
self_training: false
pretrained: null
batch_size: 6
learning_rate: 5.0e-4
planner:
  _target_: leanseg.data.Planner
  resolution: 256
  patch: 256
  colour: green
  keep_largest: false
  intensity: {_target_: leanseg.transforms.ZScore}
augment: {_target_: leanseg.transforms.Augment, rotate: 20, zoom: [0.9, 1.1], flip: always}
network:
  _target_: leanseg.networks.UNet
  _mode_: callable
  widths: [16, 32, 64, 128, 256]
  pool: true
  decoder_convs: 2
  bias: true
  dropout: [0, 0, 0, 0.5, 0.5]
  head_width: 16
method:
  _target_: leanseg.methods.CSCADA
  _mode_: callable
  batch_size: "@batch_size"
  unlabelled_size: 6
  source_size: 12
  foreground: 0
  loss: {_target_: leanseg.losses.DiceCELoss, cross_entropy: 0.5, dice: 0.5, smooth: [0, 1.0e-5]}
  contrast: {_target_: leanseg.losses.CrossDomainContrast, temperature: 0.1}
  contrast_weight: 0.1
  consistency_weight: 0.1
  teacher_noise: 0.05
optimizer:
  _target_: leanseg.engine.Optimizer
  kind: adam
  learning_rate: "@learning_rate"
  weight_decay: 1.0e-4
  decay_all: true
  warmup: 0
  power: 0
  step_every: 637
  step_factor: 0.95
