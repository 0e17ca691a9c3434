# Scores the trained weights on the test cases of dataset_dir or datalist, or on all labelled cases if it has none.
dataset_dir: null
datalist: null
output_dir: null
device: auto
bundle_root: null  # the folder above this file

evaluator: {_target_: leanseg.bundle.Evaluate}
run: ["$@evaluator.run()"]
evaluation: "@run"
