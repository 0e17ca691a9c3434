"""A packed bundle, then the wheel, in an environment that has only a bundle's requirements."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from leanseg.bundle.catalog import PACKAGE
from leanseg.commands.pack import pack_bundle
from leanseg.commands.predict import predict_masks
from tests.helpers import BUNDLES, get_monai_arguments, load_array

pytestmark = pytest.mark.skipif(not os.environ.get("LEANSEG_TEST_INSTALL"), reason="LEANSEG_TEST_INSTALL is not set")
ROOT = Path(__file__).parents[2]


def test_zip_runs_without_leanseg_and_wheel_runs_outside_the_checkout(get_trained_bundle, phantoms, tmp_path):
    def run_command(*command, expect_success=True):
        process = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
        assert (process.returncode == 0) == expect_success, process.stdout[-2000:] + process.stderr[-2000:]
        return process.stdout

    name, data, python = "cscada_cardiac_mr", phantoms["abdomen"], tmp_path / "env/bin/python"
    pack_bundle(get_trained_bundle(name), tmp_path / "model.zip")
    zipfile.ZipFile(tmp_path / "model.zip").extractall(tmp_path / "received")
    bundle = tmp_path / "received" / name
    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    run_command(
        python, "-m", "pip", "install", f"torch=={torch.__version__.split('+')[0]}", "-r", bundle / "requirements.txt"
    )
    run_command(python, "-c", "import leanseg", expect_success=False)

    run_command(
        python,
        *get_monai_arguments(
            "inference", bundle / "configs/inference.yaml", input=data / "imagesTs", output_dir="masks"
        ),
    )
    for path in predict_masks(get_trained_bundle(name), data / "imagesTs", tmp_path / "expected").masks:
        assert np.array_equal(load_array(tmp_path / "masks" / path.name), load_array(path))
    run_command(
        python,
        *get_monai_arguments(
            "run", bundle / "configs/train.yaml", dataset_dir=data, output_dir="retrained", max_steps=2
        ),
    )
    assert (tmp_path / "retrained/scripts/leanseg/report/report.html").is_file() and (
        tmp_path / "retrained/models/model.pt"
    ).is_file()

    run_command(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    run_command(python, "-m", "pip", "install", *(tmp_path / "dist").glob("*.whl"))
    installed = next(tmp_path.glob("env/lib/*/site-packages/leanseg"))
    package_files = [path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    assert [path for path in package_files if not (installed / path.relative_to(PACKAGE)).is_file()] == []
    assert all(bundle in run_command("env/bin/leanseg", "list") for bundle in BUNDLES)
    run_command("env/bin/leanseg", "demo", "--max_minutes", "0.05")
    assert (tmp_path / "leanseg-demo/overlay.png").is_file() and not (
        tmp_path / "leanseg-demo/bundle/scripts/leanseg/_bundles"
    ).exists()
