"""Small labeled volumes and datalists for the tests of partial and nested labels."""

import numpy as np

from leanseg.data import find_cases
from leanseg.data.planning.fingerprint import analyze_dataset
from leanseg.errors import raise_validation_errors
from tests.helpers import save_json, save_volume

SHAPE = (40, 36, 32)
AFFINE = np.diag([3.0, 3.0, 3.0, 1.0])


def make_ball(center, radius, shape=SHAPE):
    return radius >= np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1) - center, axis=-1)


LIVER, TUMOR, SPLEEN = make_ball((13, 18, 16), 10), make_ball((13, 18, 16), 3), make_ball((32, 18, 16), 6)
ORGANS = (LIVER + 2 * SPLEEN).astype(np.uint8)
NESTED = (LIVER.astype(int) + TUMOR).astype(np.uint8)


def save_image(root, name, foreground=LIVER | SPLEEN, affine=AFFINE):
    image = np.random.default_rng(list(name.encode())).normal(60 + 100 * (foreground > 0), 8)
    return save_volume(root / f"images/{name}.nii", image.astype(np.uint8), affine)


def save_cases(root, labels, affine=AFFINE, case_keys=(), **keys):
    """Write ``(i, j, k)`` label maps, or dictionaries of named masks, and return their datalist."""
    entries = []
    for number, label in enumerate(labels):
        is_named = isinstance(label, dict)
        path = root / (f"labels/case{number}" if is_named else f"labels/case{number}.nii")
        for file, array in {path / f"{k}.nii": v for k, v in label.items()}.items() if is_named else [(path, label)]:
            save_volume(file, array.astype(np.uint8), affine)
        image = save_image(root, f"case{number}", np.ones(array.shape, bool), affine)
        entries.append({"image": str(image), "label": str(path), **(case_keys[number] if case_keys else {})})
    return save_json(
        root / "list.json", {"training": entries, **{key.strip("_"): value for key, value in keys.items()}}
    )


def analyze_cases(path, **options):
    dataset = analyze_dataset(find_cases(path).apply_label_options(**options))
    raise_validation_errors(dataset.errors)
    return dataset


def read_labels(dataset):
    return [case.read_label(case.read()[0], dataset.classes) for case in dataset.cases.training]


def get_possible_names(label, classes, voxel):
    """Return the names of the classes that the ``(i, j, k)`` voxel can have."""
    masks = (label.get_region_masks([index]) for index in range(len(classes)))
    return {name for name, pair in zip(classes.names, masks, strict=True) if any(mask.T[voxel] for mask in pair)}
