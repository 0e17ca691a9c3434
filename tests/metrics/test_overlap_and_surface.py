import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
from scipy import ndimage

from leanseg.metrics import Confusion, compute_surface_distances


def test_confusion_worked_example():
    counts = Confusion.from_masks(np.array([1, 1, 1, 0, 0, 0, 0, 0], bool), np.array([1, 1, 0, 1, 1, 0, 0, 0], bool))
    assert counts == Confusion(2, 1, 2, 3)
    scores = counts.dice, counts.precision, counts.recall, counts.specificity, counts.accuracy
    assert scores == pytest.approx((4 / 7, 2 / 3, 1 / 2, 3 / 4, 5 / 8))


def test_distances_are_in_millimeters():
    a, b = np.zeros((2, 4, 5, 6), bool)
    a[0, 1, 1] = b[2, 1, 4] = True
    assert compute_surface_distances(a, b, (2, 7, 1)) == (5, 5)


def test_distance_is_the_diagonal_for_one_empty_mask_and_nan_for_two():
    empty, full = np.zeros((1, 3, 4), bool), np.ones((1, 3, 4), bool)
    assert (
        compute_surface_distances(empty, full, (9, 2, 2))
        == compute_surface_distances(full, empty, (9, 2, 2))
        == (10, 10)
    )
    assert np.isnan(compute_surface_distances(empty, empty, (1, 1, 1))).all()
    missed = Confusion.from_masks(empty, full)
    assert (
        missed.missed and missed.dice == missed.precision == 0 and math.isnan(Confusion.from_masks(empty, empty).dice)
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(st.integers(0, 1000), st.sampled_from([(14, 17), (7, 12, 10)]))
def test_distances_equal_monai(seed, shape):
    rng = np.random.default_rng(seed)
    noise_maps = [ndimage.gaussian_filter(rng.normal(size=shape), 1.5) for _ in range(2)]
    a, b = (noise > np.percentile(noise, 70) for noise in noise_maps)
    spacing, tensors = rng.uniform(0.5, 4, len(shape)).tolist(), [torch.tensor(mask)[None, None] for mask in (a, b)]
    assd = compute_average_surface_distance(*tensors, include_background=True, symmetric=True, spacing=spacing)
    hd95 = compute_hausdorff_distance(*tensors, include_background=True, percentile=95, spacing=spacing)
    assert compute_surface_distances(a, b, spacing) == pytest.approx((float(assd), float(hd95)), rel=1e-5)
