# Overlay on train.yaml: the paper's DeepLabv3+, losses and LiTS recipe. Meant for a GPU.
max_steps: 15000  # about 40 epochs of seven LiTS scans, at 36 pairs a step
self_training: false
pretrained: null
learning_rate: 2.0e-3
planner:
  _target_: leanseg.data.Planner
  resolution: null
  patch: 512
  context: 1
  ct_window: {_target_: leanseg.transforms.HUWindow, low: -200, high: 250}
  intensity: {_target_: leanseg.transforms.PercentileNormalize, lower: 2, upper: 98}
pairs: {_target_: leanseg.data.SlicePairs, gaps: [5, 9, 13], teeth: 4, volumes: 2, matchings: 2}
method#proxy_loss: {_target_: leanseg.losses.ProxyLoss, binary_weights: [0.1, 1, 1]}
method#proxy_weight: 2
backbone: {_target_: leanseg.networks.DeepLabV3Plus, _mode_: callable, backbone: resnet18, rates: [6, 12, 18]}
fusion: {_target_: leanseg.networks.FusionNet, _mode_: callable, width: 128, merge: add}
augment: {_target_: leanseg.transforms.Augment, zoom: [0.8, 1.05]}
method#loss: {_target_: leanseg.losses.PairwiseDiceLoss}
method#by_member: true
method#foreground: 0
optimizer:
  _target_: leanseg.engine.Optimizer
  kind: adam
  learning_rate: "@learning_rate"
  encoder_rate: 0.1
  weight_decay: 5.0e-4
  decay_all: true
  warmup: 0
  power: 0.9
