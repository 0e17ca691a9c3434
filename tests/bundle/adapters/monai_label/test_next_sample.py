"""The order in which Next Sample offers studies, and the slice positions that it shows."""

from pathlib import Path

import numpy as np

from leanseg.bundle.adapters.monai_label.next_sample import StudySelector, format_slice_offsets
from leanseg.io import Scan


def test_every_readable_unlabeled_study_is_offered_once_per_cycle(phantoms, tmp_path):
    (tmp_path / "damaged.nii.gz").write_bytes(b"damaged")
    images = dict(zip("abc", sorted(phantoms["abdomen"].glob("imagesTr/*")), strict=False))
    images |= {"photo": min(phantoms["vessels"].glob("imagesTr/*")), "damaged": tmp_path / "damaged.nii.gz"}
    images["._a"], selector = images["a"], StudySelector()
    samples = [selector.select_study(images, ["a"]) for _ in range(6)]
    assert sorted(sample["id"] for sample in samples[:3]) == ["b", "c", "photo"] and samples[:3] == samples[3:]
    assert len(set(samples[0]["slices"])) == 3 and samples[2] == {"id": "photo"}
    assert selector.select_study(images, ["a", "b", "c", "photo"]) is None


def test_slice_offsets_are_positions_along_the_anatomical_axis():
    affine = np.array([[0, 0, -4, 50], [-1, 0, 0, 7], [0, 2, 0, -30], [0, 0, 0, 1]], float)
    scan = Scan(np.zeros((1, 20, 20, 20)), affine, Path("sagittal.nii.gz"))
    assert format_slice_offsets(scan, 0, [2, 15]) == "R = -10.0, 42.0 mm"
    assert format_slice_offsets(scan, 1, [5]) == "S = -20.0 mm"
