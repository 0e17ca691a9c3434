# Predicts from models/plan.json and models/model.pt, which hold everything that is particular to this bundle.
input: null  # a file, a DICOM series or a folder; or give dataset_dir, or a datalist for its test cases
dataset_dir: null
datalist: null
output_dir: null
device: auto
bundle_root: null  # the folder above this file

evaluator: {_target_: leanseg.bundle.Infer, config: "@merged_config"}
run: ["$@evaluator.run()"]
inference: "@run"

# The same predictor in parts, for MONAI Label. The inferer returns the finished mask on the image's own grid.
network_def: {_target_: leanseg.bundle.load_network, bundle_root: "@bundle_root"}
preprocessing:
  _target_: Compose
  transforms: [{_target_: leanseg.bundle.LoadScand, keys: image}]
inferer: {_target_: leanseg.bundle.PlanInferer, bundle_root: "@bundle_root"}
dataset: {_target_: Dataset, data: [], transform: "@preprocessing"}

# Passes the merged config, with overrides, to the entry point without evaluating it. Keep these entries last.
config_copy: &copy {entries: "%"}
merged_config: !!pairs [copy: *copy]
