# Scores the trained weights on the test cases of dataset_dir or datalist, or on all labeled cases if it has none.
# network_def, preprocessing, inferer and postprocessing come from inference.yaml, unless they are given here.
dataset_dir: null
datalist: null
empty_slices: null  # ignore or background, if only some slices are outlined
structures: null  # the names of the structures to use; by default, all
output_dir: null
device: auto
bundle_root: null  # the parent of this file's directory

evaluator: {_target_: leanseg.bundle.Evaluate, config: "@merged_config"}
run: ["$@evaluator.run()"]
evaluation: "@run"

# Passes the merged config, with overrides, to the entry point without evaluating it. Keep these entries last.
config_copy: &copy {entries: "%"}
merged_config: !!pairs [copy: *copy]
