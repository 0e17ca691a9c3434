# CFCN: a segmentation network, trained with a fusion net that predicts how two slices' labels relate.
dataset_dir: null  # a directory with images/ and labels/; or give a datalist
datalist: null
empty_slices: null  # ignore or background, if only some slices are outlined
structures: null  # the names of the structures to use; by default, all
output_dir: null  # a new directory, which becomes the trained bundle
max_minutes: null  # with neither limit, 10 minutes
max_steps: null
seed: 0
device: auto
variant: default  # or one of the variants below
init_from: null  # a trained bundle to fine-tune
resume: false
self_training: true  # also train on pseudo-labels of the unlabeled cases
validate_from: 20  # labeled patients; with fewer, all are trained on
pretrained: auto  # the ImageNet encoder shipped with leanseg; or a file, a Hugging Face model, or false
learning_rate: 5.0e-3

planner: {_target_: leanseg.data.Planner, resolution: 160, patch: 128, context: 1}
augment:
  _target_: leanseg.transforms.Augment
  rotate: 15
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
pairs: {_target_: leanseg.data.SlicePairs, gaps: [1, 3, 5], teeth: 1, volumes: 4, matchings: 1}

backbone: {_target_: leanseg.networks.ResUNet, _mode_: callable, thin_skips: true}
network: "@backbone"
fusion: {_target_: leanseg.networks.FusionNet, _mode_: callable, width: 16}
method:
  _target_: leanseg.methods.Pairwise
  _mode_: callable
  pairs: "@pairs"
  fusion: "@fusion"
  loss: {_target_: leanseg.losses.DiceCELoss}
  proxy_loss: {_target_: leanseg.losses.ProxyLoss, binary_weights: [0.1, 1, 1], mean: true}
  proxy_weight: 2
  by_member: false
optimizer: {_target_: leanseg.engine.Optimizer, learning_rate: "@learning_rate", encoder_rate: 0.25}

variants:
  baseline: {method.fusion: null, method.proxy_loss: null}
  concatenate: {fusion.merge: concatenate}
  unet: {method.fusion: null, method.proxy_loss: null, network: {_target_: leanseg.networks.BasicUNet, _mode_: callable, norm: batch}}
  siamfcn: {method.fusion: null, network: {_target_: leanseg.networks.SiamFCN, _mode_: callable, base: "@backbone"}}
  abdocs: {method.fusion: null, network: {_target_: leanseg.networks.ABDOCS, _mode_: callable, base: "@backbone"}}
  self_pairs: {pairs.kinds: [self]}
  within_pairs: {pairs.kinds: [within]}
  between_pairs: {pairs.kinds: [between]}

# The entries that MONAI's runner and MONAI Label require.
bundle_root: null
train:
  dataset: {data: null}
  handlers: []
  inferer: {_target_: SimpleInferer}
  trainer: {_target_: leanseg.bundle.Train, config: "@merged_config", max_epochs: null}
validate: {dataset: {data: null}}
run: ["$@train#trainer.run()"]
training: "@run"

# Passes the merged config, with overrides, to the entry point without evaluating it. Keep these entries last.
config_copy: &copy {entries: "%"}
merged_config: !!pairs [copy: *copy]
