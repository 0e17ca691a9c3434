import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from leanseg.data.phantoms import write_phantoms
from tests.helpers import PHANTOMS, train_briefly

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if not os.environ.get("LEANSEG_TEST_HUB"):
    os.environ["HF_HUB_OFFLINE"] = "1"

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _reset_seed_and_logger():
    torch.manual_seed(0)
    logger = logging.getLogger("leanseg")  # the command line and logging.conf both reconfigure it
    logger.handlers.clear()
    logger.propagate = True
    logger.setLevel(logging.INFO)


@pytest.fixture(scope="session")
def public_data_directory():
    """The directory of public sample data."""
    directory = os.environ.get("LEANSEG_TEST_DATA")
    if not directory:
        pytest.skip("LEANSEG_TEST_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """A data set of each kind, with unlabeled cases and a source domain. Tests must not change them."""
    root = tmp_path_factory.mktemp("phantoms")
    for kind, options in (("abdomen", {"shape": (16, 40, 48)}), ("vessels", {}), ("glands", {})):
        write_phantoms(root / kind, kind, labeled_count=3, unlabeled_count=2, test_count=2, **options)
        write_phantoms(root / kind / "source", kind, labeled_count=2, test_count=0, seed=1, **options)
    return {kind: root / kind for kind in ("abdomen", "vessels", "glands")}


@pytest.fixture(scope="session")
def get_trained_bundle(phantoms, tmp_path_factory):
    """A function that trains a shipped bundle on its phantoms, once per session. Tests must not modify the result."""
    runs = {}

    def train_once(name):
        if name not in runs:
            runs[name] = tmp_path_factory.mktemp("runs") / name
            train_briefly(
                name,
                phantoms[PHANTOMS[name]],
                runs[name],
                max_steps=160 if name.startswith(("convcaps", "prs2")) else 400,
            )
        return runs[name]

    return train_once
