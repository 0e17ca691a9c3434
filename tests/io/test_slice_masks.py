import numpy as np
import pydicom
import pytest

from leanseg.errors import InputError
from leanseg.io import read_image, read_label
from tests.helpers import load_array, save_2d_image, save_series

ARRAY = np.arange(6 * 5 * 4, dtype=np.uint8).reshape(6, 5, 4)


def read_paired_label(directory, slice_names, instance_numbers, mask_names):
    """Save a series and its masks under names that are listed in the order of ``k``, and read the label."""
    paths = save_series(directory / "series", ARRAY.astype(int))
    for k, path in enumerate(paths):
        dataset = pydicom.dcmread(path)
        dataset.InstanceNumber = instance_numbers[k]
        dataset.save_as(path.with_name(f"{slice_names[k]}.dcm"))
        path.unlink()
        save_2d_image(directory / f"masks/{mask_names[k]}.png", np.ascontiguousarray(ARRAY[..., k].T))
    return read_label(directory / "masks", read_image(directory / "series"))


@pytest.mark.parametrize(
    ("slice_names", "instance_numbers", "mask_names"),
    [
        (["IM10", "IM1", "IM3", "IM2"], [1, 2, 3, 4], ["gt_IM10", "gt_IM1", "gt_IM3", "gt_IM2"]),
        (["i12", "i10", "i13", "i11"], [1, 2, 3, 4], ["gt_012", "gt_010", "gt_013", "gt_011"]),
        (["w", "z", "x", "y"], [20, 21, 22, 23], ["gt20", "gt21", "gt22", "gt23"]),
        (["i4", "i3", "i2", "i1"], [4, 3, 2, 1], ["gt3", "gt2", "gt1", "gt0"]),
    ],
    ids=["names", "file numbers", "instance numbers", "consistent order"],
)
def test_masks_are_paired_with_their_slices(tmp_path, slice_names, instance_numbers, mask_names):
    assert np.array_equal(read_paired_label(tmp_path, slice_names, instance_numbers, mask_names).data[0], ARRAY.T)


@pytest.mark.parametrize("slice_names", [["i3", "i1", "i4", "i2"], ["i4", "i3", "i2", "i1"]])
def test_counters_are_refused_if_name_order_and_slice_order_differ(tmp_path, slice_names):
    with pytest.raises(InputError, match="name order differs from their slice order"):
        read_paired_label(tmp_path, slice_names, [1, 2, 3, 4], ["gt1", "gt2", "gt3", "gt4"])


def test_chaos_masks_are_paired_by_number(public_data_directory):
    directory = public_data_directory / "liver_ct_hu/dicom/CT/3"
    image = read_image(directory / "DICOM_anon")
    expected = [load_array(directory / f"Ground/liver_GT_{path.name[2:5]}.png") for path in image.slice_files]
    assert np.array_equal(read_label(directory / "Ground", image).data[0] > 0, expected)
