# Overlay on train.yaml: the paper's U-Net, green channel, patches and optimizer. Meant for a GPU.
max_steps: 60000
pretrained: null
batch_size: 1
learning_rate: 1.0e-4
planner:
  _target_: leanseg.data.Planner
  resolution: 1000  # DRIVE, STARE and CHASE_DB1 keep their size, and HRF shrinks to about a quarter
  patch: 128
  overlap: 0.5
  colour: green
  field_of_view: true
  protocol: vessels
  intensity: {_target_: leanseg.transforms.FixedScale, offset: 98.1881, scale: 1}
augment:
  _target_: leanseg.transforms.Augment
  quarter_turns: true
  flip: pictures
  zoom: [0.8, 1.2]
  contrast: 0.3
  noise: 8  # a variance of 0.001 on the scale of 0 to 1
backbone: {_target_: leanseg.networks.VesselUNet, _mode_: callable, width: 128}
method#fused_loss: null
method#foreground: 0
method#least_field: 0.5
optimizer:
  _target_: leanseg.engine.Optimizer
  kind: sgd
  learning_rate: "@learning_rate"
  momentum: 0.99
  weight_decay: 5.0e-4
  bias_rate: 2
  warmup: 0
  power: 0
  step_every: 20000
  step_factor: 0.1
variants#fcn: {backbone: {_target_: leanseg.networks.SimpleFCN, _mode_: callable}}
variants#fcn_baseline: {method.segment_loss: null, network: {_target_: leanseg.networks.SimpleFCN, _mode_: callable}}
