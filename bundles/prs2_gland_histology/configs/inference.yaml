# Predicts with models/plan.json and models/model.pt. Evaluation and MONAI Label also use the pipeline of this file.
input: null  # a file, a DICOM series or a directory; or give dataset_dir, or a datalist for its test cases
dataset_dir: null
datalist: null
output_dir: null
device: auto
rtstruct: false  # also write a DICOM RT Structure Set for each DICOM series
bundle_root: null  # the parent of this file's directory

network_def: {_target_: leanseg.bundle.load_network, bundle_root: "@bundle_root", metadata: "@_meta_"}
# Further dictionary transforms of `image` may follow LoadScand. They must not change the geometry.
preprocessing:
  _target_: Compose
  transforms: [{_target_: leanseg.bundle.LoadScand, keys: image}]
# Normalizes, resamples and segments as the plan specifies. A stock inferer here replaces only the sliding window.
inferer: {_target_: leanseg.bundle.PlanInferer, bundle_root: "@bundle_root", metadata: "@_meta_"}
# Dictionary transforms of `pred`, the class indices on the image's grid, such as {_target_: FillHolesd, keys: pred}.
postprocessing:
  _target_: Compose
  transforms: []
dataset: {_target_: Dataset, data: [], transform: "@preprocessing"}

evaluator: {_target_: leanseg.bundle.Infer, config: "@merged_config"}
run: ["$@evaluator.run()"]
inference: "@run"

# Passes the merged config, with overrides, to the entry point without evaluating it. Keep these entries last.
config_copy: &copy {entries: "%"}
merged_config: !!pairs [copy: *copy]
