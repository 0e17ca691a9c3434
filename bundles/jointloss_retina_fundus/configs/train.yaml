# Joint loss: one head learns from a loss on each vessel segment's thickness, one from a pixel loss; they multiply.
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
pretrained: auto  # the ImageNet encoder shipped with leanseg; or a file, a Hugging Face model, or false
batch_size: 8
learning_rate: 5.0e-3

planner: {_target_: leanseg.data.Planner, resolution: 1000, patch: 128, flip_average: true, field_of_view: true, protocol: vessels}
augment:
  _target_: leanseg.transforms.Augment
  rotate: 180
  zoom: [0.7, 1.4]
  stretch: 0.1
  flip: pictures
  contrast: 0.35
  brightness: 0.1
  gamma: 0.4
  colour: 0.2
  shading: 0.1
  sharpness: 0.7
  noise: 0.03

backbone: {_target_: leanseg.networks.ResUNet, _mode_: callable, decoder_widths: [32, 32, 64], thin_skips: true}
network: {_target_: leanseg.networks.TwoHeads, _mode_: callable, base: "@backbone"}
method:
  _target_: leanseg.methods.JointLoss
  _mode_: callable
  batch_size: "@batch_size"
  segments: {_target_: leanseg.transforms.VesselSegments, min_length: 4, max_length: 8, margin: 2}
  segment_loss: {_target_: leanseg.losses.SegmentLoss, mode: reference}
  pixel_loss: {_target_: leanseg.losses.PixelLoss}
  fused_loss: {_target_: leanseg.losses.DiceCELoss, cross_entropy: 0, dice: 0.3}
optimizer: {_target_: leanseg.engine.Optimizer, learning_rate: "@learning_rate", encoder_rate: 0.25}

variants:
  baseline: {method.segment_loss: null, network: "@backbone"}
  unit_weights: {method.segment_loss.adaptive: false}
  predicted_skeleton: {method.segment_loss.mode: predicted}
  fcn: {backbone: {_target_: leanseg.networks.SimpleFCN, _mode_: callable}, learning_rate: 5.0e-4}
  fcn_baseline: {method.segment_loss: null, network: {_target_: leanseg.networks.SimpleFCN, _mode_: callable}, learning_rate: 5.0e-4}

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
