"""A saved bundle and small scans for tests of the commands' outputs, which need no training."""

import json
import shutil
from pathlib import Path

import numpy as np

from leanseg.data.phantoms import make_abdomen_phantom
from tests.helpers import save_volume

TINY_BUNDLE = Path(__file__).parents[1] / "bundle/format_1"


def save_scan(path, seed, label_path=None):
    image, label = make_abdomen_phantom(np.random.default_rng(seed), (6, 24, 24))
    affine = np.diag([6.0, 6.0, 16.0, 1.0])
    if label_path:
        save_volume(label_path, label.T, affine)
    return save_volume(path, image.T, affine)


def copy_with_plan_changes(source, directory, **changes):
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("scripts", "checkpoint.pt"))
    plan_path = directory / "models/plan.json"
    plan_path.write_text(json.dumps(json.loads(plan_path.read_text()) | changes))
    return directory


def read_visible_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and ".leanseg" not in path.parts}
