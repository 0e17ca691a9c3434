# PRS2: pixel and object-level losses on labeled images, then also relations between any two images' features.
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
batch_size: 8
learning_rate: 5.0e-3

planner:
  _target_: leanseg.data.Planner
  resolution: 320
  patch: 128
  same_magnification: true
  instances: true
  margin: 2
  flip_average: true
augment:
  _target_: leanseg.transforms.Augment
  rotate: 180
  zoom: [0.6, 1.6]
  stretch: 0.2
  elastic: 0.03
  flip: pictures
  padding: reflection
  contrast: 0.25
  brightness: 0.1
  gamma: 0.35
  colour: 0.25
  sharpness: 0.7
  noise: 0.03

network: {_target_: leanseg.networks.ResUNet, _mode_: callable, thin_skips: true}
method:
  _target_: leanseg.methods.PRS2
  _mode_: callable
  batch_size: "@batch_size"
  loss: {_target_: leanseg.losses.DiceCELoss, per_image: true}
  object_weight: 1
  relation_weight: 1
  pairs: 2
  reuse_labelled: true
  second_stage: 0.5
  second_rate: 1
optimizer: {_target_: leanseg.engine.Optimizer, learning_rate: "@learning_rate"}

variants:
  baseline: {method.relation_weight: 0}
  dice: {method.relation_weight: 0, method.object_weight: 0, method.loss.cross_entropy: 0}
  ce: {method.relation_weight: 0, method.object_weight: 0, method.loss.dice: 0}
  ce_dice: {method.relation_weight: 0, method.object_weight: 0}
  ce_dice_object: {method.relation_weight: 0}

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
