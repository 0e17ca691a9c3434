# Overlay on train.yaml: DeepLabv3+ on an ImageNet ResNet-50, and the paper's two stages. Meant for a GPU.
max_steps: 20000
self_training: false
pretrained: timm/resnet50.a1_in1k
batch_size: 5
learning_rate: 1.0e-4
planner:
  _target_: leanseg.data.Planner
  resolution: null
  patch: 416  # 512 for CRAG
  overlap: 0.5
  same_magnification: true
  instances: true
  opening: 10
  smallest_object: 100
  intensity: {_target_: leanseg.transforms.FixedScale, offset: [123.675, 116.28, 103.53], scale: [58.395, 57.12, 57.375]}
augment:
  _target_: leanseg.transforms.Augment
  rotate: 180
  shear: 0.1
  zoom: [0.8, 1.2]
  flip: pictures
  padding: reflection
network:
  _target_: leanseg.networks.DeepLabV3Plus
  _mode_: callable
  backbone: resnet50
  output_stride: 16
  dropout: false
  pooled_norm: false
method#pairs: 5
method#reuse_labelled: false
method#second_stage: 0.5
method#second_rate: 0.5
optimizer:
  _target_: leanseg.engine.Optimizer
  kind: adam
  learning_rate: "@learning_rate"
  weight_decay: 0
  warmup: 0
  power: 0
