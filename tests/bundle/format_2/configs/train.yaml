dataset_dir: null
datalist: null
empty_slices: null
structures: null
output_dir: null
max_minutes: null
max_steps: null
seed: 0
device: auto
variant: default
init_from: null
resume: false
self_training: true
validate_from: 20
pretrained: false
learning_rate: 0.005
planner: {_target_: scripts.leanseg.data.Planner, resolution: 160, patch: 48, context: 1}
augment:
  _target_: scripts.leanseg.transforms.Augment
  rotate: 15.0
  zoom: [0.8, 1.25]
  stretch: 0.2
  elastic: 0.025
  flip: pictures
  contrast: 0.25
  brightness: 0.1
  gamma: 0.35
  shading: 0.12
  sharpness: 0.7
  noise: 0.05
pairs:
  _target_: scripts.leanseg.data.SlicePairs
  gaps: [1, 3, 5]
  teeth: 1
  volumes: 4
  matchings: 1
backbone:
  _target_: scripts.leanseg.networks.UNet
  _mode_: callable
  widths: [8, 8, 16]
  stem_stride: 2
network: '@backbone'
fusion: {_target_: scripts.leanseg.networks.FusionNet, _mode_: callable, width: 4}
method:
  _target_: scripts.leanseg.methods.Pairwise
  _mode_: callable
  pairs: '@pairs'
  fusion: '@fusion'
  loss: {_target_: scripts.leanseg.losses.DiceCELoss}
  proxy_loss:
    _target_: scripts.leanseg.losses.ProxyLoss
    binary_weights: [0.1, 1.0, 1.0]
    mean: true
  proxy_weight: 2.0
  by_member: false
optimizer: {_target_: scripts.leanseg.engine.Optimizer, learning_rate: '@learning_rate', encoder_rate: 0.25}
variants:
  baseline: {method.fusion: null, method.proxy_loss: null}
  concatenate: {fusion.merge: concatenate}
  unet:
    method.fusion: null
    method.proxy_loss: null
    network: {_target_: scripts.leanseg.networks.BasicUNet, _mode_: callable, norm: batch}
  siamfcn:
    method.fusion: null
    network: {_target_: scripts.leanseg.networks.SiamFCN, _mode_: callable, base: '@backbone'}
  abdocs:
    method.fusion: null
    network: {_target_: scripts.leanseg.networks.ABDOCS, _mode_: callable, base: '@backbone'}
  self_pairs:
    pairs.kinds: [self]
  within_pairs:
    pairs.kinds: [within]
  between_pairs:
    pairs.kinds: [between]
bundle_root: null
train:
  dataset: {data: null}
  handlers: []
  inferer: {_target_: SimpleInferer}
  trainer: {_target_: scripts.leanseg.bundle.Train, config: '@merged_config', max_epochs: null, _requires_: $sys.path.append(@bundle_root
      or '.')}
validate:
  dataset: {data: null}
run: [$@train#trainer.run()]
training: '@run'
overwrite: false
imports: [$import sys]
config_copy: &copy {entries: "%"}
merged_config: !!pairs [copy: *copy]
