# CS-CADA: a second anatomy through its own batch norm, a mean teacher, and contrast between the two domains.
dataset_dir: null  # a directory with images/ and labels/; or give a datalist
datalist: null
empty_slices: null  # ignore or background, if only some slices are outlined
structures: null  # the names of the structures to use; by default, all
source_data: null  # a labeled data set of the other anatomy, unless the data already has one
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
batch_size: 5  # labeled patches of the target
learning_rate: 5.0e-3

planner: {_target_: leanseg.data.Planner, resolution: 192, patch: 128, colour: green}
augment:
  _target_: leanseg.transforms.Augment
  rotate: 45
  zoom: [0.7, 1.4]
  stretch: 0.15
  elastic: 0.025
  flip: pictures
  contrast: 0.3
  brightness: 0.1
  gamma: 0.4
  shading: 0.15
  sharpness: 0.7
  noise: 0.04

network: {_target_: leanseg.networks.ResUNet, _mode_: callable, thin_skips: true}
method:
  _target_: leanseg.methods.CSCADA
  _mode_: callable
  batch_size: "@batch_size"
  unlabelled_size: 4
  source_size: 1
  loss: {_target_: leanseg.losses.DiceCELoss}
  source_weight: 0.3
  contrast: {_target_: leanseg.losses.CrossDomainContrast, temperature: 0.1}
  projection: {_target_: leanseg.networks.ProjectionHead, _mode_: callable, width: 16, grid: 2, hidden: 64, embedding: 32}
  contrast_weight: 0.02
  consistency_weight: 0.7
  teacher_from: 0.3
  ramp_until: 0.4
  teacher_noise: 0
  strong_views: 1.5
optimizer: {_target_: leanseg.engine.Optimizer, learning_rate: "@learning_rate", encoder_rate: 0.25}

variants:
  baseline: {method.source_size: 0, method.unlabelled_size: 0}
  source_only: {method.target_from: 1, method.domain_norms: false, method.unlabelled_size: 0}
  fine_tune: {method.target_from: 0.5, method.source_until: 0.5, method.domain_norms: false, method.unlabelled_size: 0}
  joint: {method.domain_norms: false, method.unlabelled_size: 0}
  dsbn: {method.contrast_weight: 0, method.unlabelled_size: 0}
  mean_teacher: {method.source_size: 0}
  dsbn_teacher: {method.contrast_weight: 0}
  dsbn_contrast: {method.consistency_weight: 0}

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
