"""Builders of small inputs, short training runs and shared assertions."""

import csv
import json
import socket
import subprocess
import sys

import nibabel as nib
import numpy as np
import pydicom
import torch
from nibabel.orientations import inv_ornt_aff
from PIL import Image
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid
from scipy.spatial.transform import Rotation

from leanseg.bundle.catalog import find_bundle, get_shipped_bundles
from leanseg.bundle.config.parsing import Config
from leanseg.bundle.config.settings import TrainingSettings
from leanseg.bundle.runs.preparation import initialize_network, prepare_training
from leanseg.commands.train import train_model
from leanseg.data import find_cases
from leanseg.data.sampling.cache import DatasetCache
from leanseg.data.sampling.training_data import TrainingData

_PHANTOM_KINDS = {
    "jointloss_retina_fundus": "vessels",
    "prs2_gland_histology": "glands",
    "cscada_coronary_xa": "vessels",
}
BUNDLES = list(get_shipped_bundles())
PHANTOMS = {name: _PHANTOM_KINDS.get(name, "abdomen") for name in BUNDLES}
METHODS = [name for name in BUNDLES if name != "cscada_cardiac_mr"]  # the two CS-CADA bundles share their code


class Killed(BaseException):
    """Simulates the end of the process, because no handler in the package catches it."""


def get_small_overrides(name):
    """Return overrides that make a bundle's training steps fast."""
    return {"planner#patch": 24 if name.startswith("convcaps") else 48, "pretrained": False, "device": "cpu"}


def train_briefly(name, data, output, **settings):
    """Train for three steps, and return the trainer."""
    return train_model(name, data, output, **get_small_overrides(name) | {"max_steps": 3} | settings).trainer


def build_method(name, data, paper=False, device="cpu", **overrides):
    """Return a bundle's method as training builds it, and its config."""
    root = find_bundle(name)
    config = Config.read(root, [root / "configs" / "paper.yaml"] * paper, get_small_overrides(name) | overrides)
    settings = config.parse_settings(TrainingSettings)
    config = config.select_variant(settings.variant)
    setup = prepare_training(config, settings, find_cases(data))
    cache = DatasetCache(torch.device(device))
    data = TrainingData(setup.split, setup.plan, setup.planner, config.build("augment"), cache, setup.source_classes)
    return config.build("method")(initialize_network(setup.plan, settings)[0], data), config


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def get_monai_arguments(run_id, config, **settings):
    flags = [argument for name, value in settings.items() for argument in (f"--{name}", str(value))]
    return ["-m", "monai.bundle", "run", run_id, "--config_file", str(config), *flags]


def load_weights(run):
    return torch.load(run / "models" / "model.pt", weights_only=True)


def assert_same_weights(a, b):
    assert a.keys() == b.keys()
    assert [name for name in a if not torch.equal(a[name], b[name])] == []


def assert_same_gradients(loss, reference, parameters, tolerance=1e-7):
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    torch.testing.assert_close(loss, reference, rtol=tolerance, atol=tolerance)
    actual, expected = (torch.autograd.grad(value, parameters, materialize_grads=True) for value in (loss, reference))
    assert any(gradient.any() for gradient in expected)
    torch.testing.assert_close(actual, expected, rtol=100 * tolerance, atol=tolerance)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def compute_dice(a, b):
    return 2 * np.count_nonzero(a & b) / (np.count_nonzero(a) + np.count_nonzero(b))


def make_oblique_affine(spacing=(0.8, 1.3, 2.9), degrees=(9, -14, 21)):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * spacing
    affine[:3, 3] = (-31.5, 12.25, 140.0)
    return affine


def save_volume(path, array, affine=None):
    """Write an ``(i, j, k)`` array as NIfTI."""
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, make_oblique_affine() if affine is None else affine), path)
    return path


def save_2d_image(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path, **options)
    return path


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def load_array(path):
    return np.array(Image.open(path)) if path.suffix == ".png" else np.asarray(nib.load(path).dataobj)


def reorient_array(array, affine, order=(2, 0, 1), signs=(-1, 1, -1)):
    """Return the array and affine of the same image in another axis order."""
    orientation = np.column_stack([order, signs])
    return nib.apply_orientation(array, orientation), affine @ inv_ornt_aff(orientation, array.shape)


def save_series(directory, array, affine=None, number=1, name="PHANTOM^ONE", prefix="s", **tags):
    """Write an ``(i, j, k)`` volume as CT slices with shuffled names and instance numbers. Return the paths by k."""
    directory.mkdir(parents=True, exist_ok=True)
    lps = np.diag([-1, -1, 1, 1]) @ (make_oblique_affine() if affine is None else affine)
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    shared_uids = {key: generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    files = []
    for k, instance_number in enumerate(np.random.default_rng(0).permutation(array.shape[2]).tolist()):
        dataset = pydicom.Dataset()
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        values = shared_uids | {
            "SOPClassUID": CTImageStorage,
            "SOPInstanceUID": generate_uid(),
            "Modality": "CT",
            "PatientName": name,
            "SeriesNumber": number,
            "InstanceNumber": instance_number,
            "ImagePositionPatient": (lps @ (0, 0, k, 1))[:3].round(6).tolist(),
            "ImageOrientationPatient": (lps[:3, :2] / spacing[:2]).T.ravel().round(9).tolist(),
            "PixelSpacing": spacing[1::-1].round(6).tolist(),
            "RescaleSlope": 1,
            "RescaleIntercept": -2000,
        }
        dataset.update(values)
        dataset.set_pixel_data(np.ascontiguousarray(array[:, :, k].T + 2000, np.uint16), "MONOCHROME2", 16)
        dataset.update(tags)
        files.append(directory / f"{prefix}{instance_number}")
        dataset.save_as(files[-1], enforce_file_format=True)
    return files


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
