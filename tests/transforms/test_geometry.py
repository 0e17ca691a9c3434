from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from leanseg.io import Scan, read_image
from leanseg.transforms import VesselSegments, resample
from leanseg.transforms.field_of_view import estimate_field_of_view
from leanseg.transforms.objects import label_components, resize_instances, separate_objects
from leanseg.transforms.orientation import Orientation
from tests.helpers import compute_dice, make_oblique_affine, reorient_array

SIZES = st.tuples(*[st.integers(1, 14)] * 3)


@given(
    st.permutations([0, 1, 2]),
    st.tuples(*[st.sampled_from([-1, 1])] * 3),
    st.sampled_from(["axial", "coronal", "acquired"]),
)
def test_every_storage_order_has_the_same_canonical_orientation(order, signs, plane):
    array = np.arange(4 * 5 * 6).reshape(4, 5, 6)
    a, b = (
        Scan(data.T[None], affine, Path())
        for data, affine in ((array, make_oblique_affine()), reorient_array(array, make_oblique_affine(), order, signs))
    )
    orientation = Orientation.from_scan(b, plane)
    assert np.array_equal(Orientation.from_scan(a, plane)(a.data), orientation(b.data))
    assert np.array_equal(orientation.inverse(orientation(b.data)), b.data)


def test_thick_oblique_slices_keep_their_plane():
    scan = Scan(np.zeros((1, 5, 20, 30)), make_oblique_affine((1, 1, 10), (55, 10, 0)), Path())
    assert Orientation.from_scan(scan, "axial").shape[0] == 5


@given(SIZES, SIZES)
def test_upsampling_in_slabs_equals_trilinear_interpolation(size, extra):
    image, target = torch.rand(2, *size), np.add(size, extra).tolist()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(resample, "_SLAB_VALUES", 300)
        actual = torch.cat([slab for _, slab in resample.iterate_resized_slabs(image, target)], 1)
    torch.testing.assert_close(actual, F.interpolate(image[None], target, mode="trilinear")[0], atol=1e-5, rtol=0)


def test_halving_in_slabs_undoes_a_twofold_enlargement():
    image = torch.rand(2, 3, 5, 4)
    ((_, actual),) = resample.iterate_resized_slabs(
        image.repeat_interleave(2, 2).repeat_interleave(2, 3), (3, 5, 4), True
    )
    torch.testing.assert_close(actual, image)


def test_downsampling_averages_and_does_not_alias():
    stripes = np.indices((12, 12, 12)).sum(0)[None] % 2
    assert abs(resample.resize_image(stripes, (4, 4, 4)) - 0.5).max() < 0.02


@pytest.mark.parametrize(
    ("length", "runs"), [(3, []), (4, [4]), (15, [15]), (16, [8, 8]), (20, [10, 10]), (23, [12, 11]), (28, [9, 9, 10])]
)
def test_lines_are_split_as_in_the_worked_example(length, runs):
    line = np.zeros((5, 32), bool)
    line[2, 1 : 1 + length] = True
    for skeleton in (line, line.T):
        assert np.bincount(VesselSegments().split_skeleton(skeleton).ravel())[1:].tolist() == runs


def test_a_loop_is_split_and_junctions_are_excluded():
    loop = abs(np.indices((15, 15)) - 7).sum(0) == 6
    assert np.bincount(VesselSegments().split_skeleton(loop).ravel())[1:].tolist() == [8, 8, 8]
    cross = np.eye(13, dtype=bool) | np.eye(13, dtype=bool)[::-1]
    assert np.bincount(VesselSegments().split_skeleton(cross).ravel())[1:].tolist() == [6] * 4


def test_adjacent_glands_stay_separate_after_resizing(public_data_directory):
    merged_by_nearest_count = 0
    for number in range(13, 28):
        ids = np.array(Image.open(public_data_directory / f"GlaS/train_{number}_anno.png"))[None]
        size = (1, ids.shape[1] // 4, ids.shape[2] // 4)
        resized = resize_instances(ids, size)
        components = label_components(resized > 0)
        assert all(
            len(np.unique(resized[components == component])) == 1 for component in range(1, components.max() + 1)
        )
        merged_by_nearest_count += label_components(resample.resize_nearest(ids, size) > 0).max() < ids.max()
    assert merged_by_nearest_count


def test_touching_instances_are_restored_after_erosion():
    ids = np.zeros((1, 20, 30), int)
    ids[0, :, :15], ids[0, :, 15:] = 1, 2
    mask = resize_instances(ids, ids.shape, margin=2) > 0
    mask[0, 5, 5] = False
    assert np.array_equal(separate_objects(mask, min_size=10, dilation_radius=2), ids)


def test_estimated_field_of_view_matches_the_published_one(public_data_directory):
    published = np.array(Image.open(public_data_directory / "HRF/mask/07_h_mask.tif").convert("L")) > 127
    assert (
        compute_dice(
            estimate_field_of_view(read_image(public_data_directory / "HRF/images/07_h.jpg").data)[0], published
        )
        > 0.99
    )
    assert estimate_field_of_view(read_image(public_data_directory / "GlaS/train_1.bmp").data).all()
