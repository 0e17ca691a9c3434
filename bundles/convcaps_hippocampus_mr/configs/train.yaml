# 3DConvCaps: a dilated stem, capsules with dynamic routing at an eighth of the size, and a convolutional decoder.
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
self_training: false  # also train on pseudo-labels of the unlabeled cases
validate_from: 20  # labeled patients; with fewer, all are trained on
batch_size: 2
learning_rate: 1.0e-2

planner: {_target_: leanseg.data.Planner, spatial_dims: 3, resolution: 64, patch: 32, overlap: 0.7}
augment:
  _target_: leanseg.transforms.Augment
  rotate: 20
  tilt: 18
  zoom: [0.8, 1.25]
  stretch: 0.25
  shear: 0.1
  elastic: 0.035
  unwarped: 0.4
  contrast: 0.25
  brightness: 0.1
  gamma: 0.35
  shading: 0.08
  sharpness: 0.6
  noise: 0.06

network:
  _target_: leanseg.networks.ConvCaps
  _mode_: callable
  stem_widths: [16]
  stem_kernel: 3
  widths: [48, 64]
  decoder_widths: [64, 64, 32, 32, 16]
  types: 4
  dimensions: [16, 16]
  norm: batch
method:
  _target_: leanseg.methods.Capsules
  _mode_: callable
  batch_size: "@batch_size"
  loss: {_target_: leanseg.losses.DiceCELoss, dice: 0.5}
  margin_loss: {_target_: leanseg.losses.MarginLoss}
  margin_weight: 0.1
  reconstruction_weight: 0.1
  reconstruction_widths: [16, 32]
optimizer: {_target_: leanseg.engine.Optimizer, learning_rate: "@learning_rate", weight_decay: 0.1}

variants:
  baseline: {network.kind: plain}
  supervised: {method._target_: leanseg.methods.Supervised}
  one_round: {network.rounds: 1}
  ucaps: {network.kind: ucaps}
  unet:
    network: {_target_: leanseg.networks.BasicUNet, _mode_: callable}
    method: {_target_: leanseg.methods.Supervised, _mode_: callable, batch_size: "@batch_size", loss: {_target_: leanseg.losses.DiceCELoss}}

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
