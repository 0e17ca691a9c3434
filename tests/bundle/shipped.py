"""Summaries of the shipped models' outputs. ``tests.benchmarks.release`` stores them, and the tests recompute them."""

import re
import tempfile
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from scipy import ndimage

from leanseg.bundle.files import CARD, load_predictor
from leanseg.data.phantoms import write_phantoms
from leanseg.io import read_image
from tests.helpers import PHANTOMS

SUMMARY_DIRECTORY = Path(__file__).with_name("shipped_outputs")
TEST_SCANS = {
    "cfcn_liver_ct": "btcv_ct_windowed/images/btcv_0004.nii.gz",
    "c2fcn_abdomen_mr": "chaos_mr_t2spir/images/chaos_02.nii.gz",
    "jointloss_retina_fundus": "CHASE_DB1/Image_11L.jpg",
    "convcaps_hippocampus_mr": "msd_hippocampus/imagesTr/hippocampus_014.nii.gz",
    "prs2_gland_histology": "GlaS/testA_1.jpg",
    "cscada_coronary_xa": "ICA_NJ/ICA_PNG/nj_103_1_LCA_RAO.png",
    "cscada_cardiac_mr": "acdc/images/patient001_frame01.nii.gz",
}


def read_training_command(root):
    command = re.search(r"(?ms)^## Training\n\n```sh\n(.*?)\n```", (root / CARD).read_text("utf-8"))
    return command[1]


def summarize_phantom_output(name):
    """Return each class's mean log-probability in 3 x 3 tiles of a phantom, which varies even if the mask is empty."""
    options = {"shape": (8, 16, 16)} if name.startswith("convcaps") else {}
    with tempfile.TemporaryDirectory() as directory:
        write_phantoms(Path(directory), PHANTOMS[name], labeled_count=1, test_count=0, **options)
        probabilities = load_predictor(name, "cpu")(read_image(*Path(directory).glob("imagesTr/*"))).probabilities
    return F.adaptive_avg_pool3d(probabilities.double().add(1e-9).log(), (1, 3, 3)).numpy().round(4).ravel().tolist()


def summarize_test_scan_mask(name, data_directory):
    """Return the voxel count and centroid of each label code in a test scan's mask. Instances are merged."""
    prediction = load_predictor(name, "cpu")(read_image(data_directory / TEST_SCANS[name]))
    mask = np.minimum(prediction.mask, 1) if prediction.plan.classes.instances else prediction.mask
    return {
        str(code): {
            "voxels": int(np.count_nonzero(mask == code)),
            "centre": np.round(ndimage.center_of_mass(mask == code), 2).tolist(),
        }
        for code in np.unique(mask)[1:]
    }
