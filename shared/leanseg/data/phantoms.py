"""Synthetic scans with known labels, for the demo and for testing an installation."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from ..io import write_text


def make_abdomen_phantom(
    rng: np.random.Generator, shape: tuple[int, int, int] = (24, 80, 96)
) -> tuple[np.ndarray, np.ndarray]:
    """Return a CT-like ``(k, j, i)`` body in Hounsfield units, with a large organ (1), a small one (2) and a spine."""
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij"))
    grid += 0.05 * np.stack([ndimage.zoom(rng.normal(size=(4, 4, 4)), np.divide(shape, 4), order=2) for _ in range(3)])

    def make_ellipsoid(center: tuple[float, ...], radii: tuple[float, ...], jitter: float = 0.06) -> np.ndarray:
        position, size = center + rng.uniform(-jitter, jitter, 3), radii * rng.uniform(0.88, 1.1, 3)
        return (((grid.T - position) / size) ** 2).sum(-1).T < 1

    image, label = np.full(shape, -1000.0), np.zeros(shape, np.uint8)
    image[make_ellipsoid((0, 0, 0), (9, 0.85, 0.92), 0)] = -20
    image[make_ellipsoid((0, 0.55, 0), (9, 0.14, 0.12), 0)] = 500
    for code, (center, radii, value) in enumerate(
        [((0, -0.15, -0.36), (0.75, 0.42, 0.36), 80), ((0, 0.15, 0.45), (0.5, 0.24, 0.2), 160)], 1
    ):
        organ = make_ellipsoid(center, radii)
        image[organ], label[organ] = value + rng.uniform(-10, 10), code
    return (ndimage.gaussian_filter(image, (0, 0.6, 0.6)) + rng.normal(0, 15, shape)).astype(np.int16), label


def make_vessel_phantom(rng: np.random.Generator, shape: tuple[int, int] = (96, 112)) -> tuple[np.ndarray, np.ndarray]:
    """Return a ``(rows, columns, 3)`` image of dark curves in a circular field of view, and its label."""
    vessel_image, center = Image.new("L", shape[::-1]), np.array(shape[::-1]) / 2
    for start in np.linspace(0, 2 * np.pi, 6, endpoint=False):
        heading = start + rng.normal(0, 0.25, 24).cumsum()
        points = center + (np.stack([np.cos(heading), np.sin(heading)], 1) * min(shape) / 40).cumsum(0)
        ImageDraw.Draw(vessel_image).line(points.ravel().tolist(), 1, int(rng.integers(2, 5)))
    rows, columns = np.indices(shape)
    disk = np.hypot(columns - center[0], rows - center[1]) < 0.48 * min(shape)
    label = np.array(vessel_image) * disk
    brightness = disk * (1 - 0.45 * ndimage.gaussian_filter(label.astype(float), 0.5))
    return _add_noise(rng, brightness[..., None] * (200, 120, 60)), label


def make_gland_phantom(rng: np.random.Generator, shape: tuple[int, int] = (96, 112)) -> tuple[np.ndarray, np.ndarray]:
    """Return a ``(rows, columns, 3)`` histology-like image of closely spaced round objects, and their ids."""
    rows, columns = np.indices(shape)
    label = np.zeros(shape, np.uint8)
    for _ in range(40):
        disk = np.hypot(rows - rng.uniform(0, shape[0]), columns - rng.uniform(0, shape[1])) < rng.uniform(9, 15)
        if not label[ndimage.binary_dilation(disk, iterations=3)].any():
            label[disk] = label.max() + 1
    boundary = (label > 0) & ~ndimage.binary_erosion(label > 0, iterations=2, border_value=1)
    colors = np.array([(230, 160, 200), (190, 170, 230), (100, 60, 150)])
    return _add_noise(rng, colors[(label > 0).astype(int) + boundary]), label


def _add_noise(rng: np.random.Generator, colors: np.ndarray) -> np.ndarray:
    return np.clip(colors + rng.normal(0, 4, colors.shape), 0, 255).astype(np.uint8)


_KINDS = {
    "abdomen": (
        make_abdomen_phantom,
        {"modality": "CT", "labels": {0: "background", 1: "large organ", 2: "small organ"}},
    ),
    "vessels": (make_vessel_phantom, {"labels": {0: "background", 1: "vessel"}}),
    "glands": (make_gland_phantom, {"labels": {0: "background", 1: "gland"}, "instances": True}),
}


def write_phantoms(
    directory: Path,
    kind: str = "abdomen",
    labeled_count: int = 3,
    unlabeled_count: int = 0,
    test_count: int = 2,
    seed: int = 0,
    **options: object,
) -> Path:
    """Write a data set of phantoms in the Decathlon's layout.

    Args:
        directory: the output directory, which is also returned.
        kind: ``abdomen``, ``vessels`` or ``glands``.
        labeled_count: the number of labeled training cases.
        unlabeled_count: the number of unlabeled cases.
        test_count: the number of test cases.
        seed: the seed of the generator.
        options: further arguments of the phantom function, such as ``shape``.
    """
    generate, description = _KINDS[kind]
    rng = np.random.default_rng(seed)
    for number in range(labeled_count + unlabeled_count + test_count):
        suffix = "Tr" if number < labeled_count + unlabeled_count else "Ts"
        for name, array in zip(("images", "labels"), generate(rng, **options), strict=True):  # type: ignore[operator]
            if name == "labels" and labeled_count <= number < labeled_count + unlabeled_count:
                continue
            path = directory / f"{name}{suffix}" / f"phantom_{number:02}"
            path.parent.mkdir(parents=True, exist_ok=True)
            if kind == "abdomen":
                nib.save(nib.Nifti1Image(array.T, np.diag([-3.5, -3.5, 7, 1])), path.with_suffix(".nii.gz"))
            else:
                Image.fromarray(array).save(path.with_suffix(".png"))
    write_text(directory / "dataset.json", json.dumps(description))
    return directory
