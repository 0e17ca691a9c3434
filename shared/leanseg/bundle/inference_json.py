"""Generate ``configs/inference.json``, which ``monai.bundle.load`` requires and MONAI Label prefers to the YAML file.

It holds no copy of ``inference.yaml``. Its entries read that file when they are built, so it cannot shadow an edit.
"""

import json
from typing import Any

INFERENCE_JSON = "configs/inference.json"
INFERENCE_YAML = "configs/inference.yaml"
FORWARDED_ENTRIES = ("network_def", "preprocessing", "inferer")

# MONAI puts a bundle on sys.path only to run it. Without bundle_root, the bundle's own copy of the package can be
# found only from the bundle directory, so the installed package is used elsewhere.
_ADD_BUNDLE_TO_PATH = "$sys.path.append(@bundle_root or '.')"
_VENDORED_TARGET = (
    "$('scripts.' if os.path.isdir(os.path.join(@bundle_root or '.', 'scripts', 'leanseg')) else '')"
    " + 'leanseg.bundle.load_inference_entry'"
)


def build_inference_json(is_vendored: bool = False) -> str:
    """Return the file's text. ``is_vendored`` says that the bundle has a copy of the package in ``scripts``."""
    forwarder: dict[str, Any] = {"_target_": "leanseg.bundle.load_inference_entry"}
    evaluator: dict[str, Any] = {"_target_": "leanseg.bundle.Infer"}
    if is_vendored:
        forwarder = {"_target_": _VENDORED_TARGET, "_requires_": _ADD_BUNDLE_TO_PATH}
        evaluator = {"_target_": "scripts.leanseg.bundle.Infer", "_requires_": _ADD_BUNDLE_TO_PATH}
    entries = {
        "_desc_": "Generated for monai.bundle.load and MONAI Label. Edit inference.yaml, which these entries read.",
        **({"imports": ["$import os", "$import sys"]} if is_vendored else {}),
        **dict.fromkeys(("input", "dataset_dir", "datalist", "output_dir", "bundle_root")),
        "device": "auto",
        "rtstruct": False,
        **{
            name: forwarder | {"name": name, "bundle_root": "@bundle_root", "metadata": "@_meta_"}
            for name in FORWARDED_ENTRIES
        },
        "dataset": {"_target_": "Dataset", "data": [], "transform": "@preprocessing"},
        "evaluator": evaluator | {"is_json": True},
        "run": ["$@evaluator.run()"],
        "inference": "@run",
    }
    return json.dumps(entries, indent=2) + "\n"
