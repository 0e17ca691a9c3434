"""The slices of a submitted label that count as outlined."""

from pathlib import Path

import numpy as np
import pytest

from leanseg.bundle.adapters.monai_label.coverage import find_unlabeled_voxels
from leanseg.io import Scan

K, J, I = np.indices((24, 48, 48))  # noqa: E741
LARGE = ((K - 11) / 8.5) ** 2 + ((J - 16) / 13) ** 2 + ((I - 16) / 13) ** 2 < 1  # slices 3 to 19
SMALL = ((K - 11) / 5.5) ** 2 + ((J - 38) / 6) ** 2 + ((I - 38) / 6) ** 2 < 1  # slices 6 to 16
CYLINDER = (abs(K - 11) < 5) & ((J - 16) ** 2 + (I - 16) ** 2 < 100)


def get_labeled_slices(indices, objects=LARGE | SMALL, had_proposal=False):
    image = 100 * objects + np.random.default_rng(0).normal(0, 5, K.shape)
    scan = Scan(image[None], np.diag([1.5, 1.5, 6, 1]), Path("scan.nii.gz"))
    is_unlabeled = find_unlabeled_voxels(indices.astype(np.uint8), np.zeros(K.shape, bool), scan, had_proposal)
    assert not is_unlabeled[indices > 0].any()
    return np.flatnonzero(~is_unlabeled.any((1, 2))).tolist()


@pytest.mark.parametrize("had_proposal", [False, True])
@pytest.mark.parametrize("slices", [[11], [7, 11, 15], [10, 11, 12], list(range(6, 17, 2))])
@pytest.mark.parametrize("mask", [LARGE, SMALL])
def test_only_the_outlined_slices_of_a_sparse_label_are_labeled(mask, slices, had_proposal):
    assert get_labeled_slices(mask & np.isin(K, slices), had_proposal=had_proposal) == slices


def test_whole_label_keeps_its_empty_slices():
    assert get_labeled_slices(LARGE + 2 * SMALL) == list(range(24))
    assert get_labeled_slices(LARGE * (1 + (J > 16))) == list(range(24))
    assert get_labeled_slices(CYLINDER, objects=CYLINDER) == list(range(24))


def test_slices_after_an_unfinished_outline_are_unlabeled_unless_it_began_as_a_proposal():
    assert get_labeled_slices(LARGE & (K < 12)) == list(range(12))
    assert get_labeled_slices(LARGE & (abs(K - 11) < 3)) == list(range(9, 14))
    assert get_labeled_slices(LARGE & (K < 12), had_proposal=True) == list(range(24))


def test_sparse_structure_beside_a_whole_one_is_not_absent_from_the_other_slices():
    assert get_labeled_slices(LARGE + 2 * (SMALL & (K == 11))) == [11]
