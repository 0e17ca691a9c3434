import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from leanseg.metrics import ObjectScores, rank_sum, score_objects
from leanseg.transforms.objects import label_components
from tests import reference_implementations as reference


def test_worked_example():
    y_pred, y_true = np.zeros((2, 4, 10), int)
    y_true[1:3, :3], y_true[1:3, 4:6], y_pred[1:3, :6], y_pred[0, 9] = 1, 7, 1, 2
    expected = {"object_dice": 0.607692, "object_f1": 0.5, "object_f1_script": 0.5, "object_hausdorff": 3.291737}
    assert score_objects(y_pred, y_true).summarize() == pytest.approx(expected, abs=1e-6)


def test_the_two_conventions_for_f1():
    y_true = np.array([[1] * 5 + [0] + [2] * 5])
    scores = score_objects(np.array([[1] * 5 + [0] + [2, 2, 0, 0, 0]]), y_true).summarize()
    assert (scores["object_f1_script"], scores["object_f1"]) == pytest.approx((2 / 3, 1 / 2))
    halves = score_objects(np.array([[1, 1, 2, 2]]), np.ones((1, 4), int)).summarize()
    assert (halves["object_f1_script"], halves["object_f1"]) == pytest.approx((0, 2 / 3))


def test_empty_images():
    empty, full = np.zeros((3, 4), int), np.ones((3, 4), int)
    assert list(score_objects(empty, empty).summarize().values()) == [1, 1, 1, 0]
    for pair in ((empty, full), (full, empty)):
        assert list(score_objects(*pair).summarize().values()) == [0, 0, 0, 5] and score_objects(*pair).one_sided == 1


def test_pooling_weights_objects_and_not_images():
    large, small = np.ones((3, 3), int), np.array([[1, 0]])
    pooled = ObjectScores.aggregate([score_objects(large, large), score_objects(small, 1 - small)])
    assert pooled.summarize()["object_dice"] == pytest.approx(0.9)


@given(st.integers(0, 1000))
def test_equals_a_loop_over_objects(seed):
    noise_maps = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, 30, 40)), (0, 2, 2))
    y_pred, y_true = (
        label_components(noise > np.percentile(noise, 75)) for noise in (noise_maps.sum(0), noise_maps[0])
    )
    assert score_objects(y_pred[None], 5 * y_true[None]).summarize() == pytest.approx(
        reference.compute_object_scores(y_pred, y_true)
    )


def test_equals_a_loop_over_real_glands(public_data_directory):
    a, b = (
        np.array(Image.open(public_data_directory / f"GlaS/testA_{index}_anno.png"))[:400:2, :560:2] for index in (1, 2)
    )
    assert score_objects(a, b).summarize() == pytest.approx(reference.compute_object_scores(a, b))


def test_rank_sum():
    names = ("object_dice", "object_f1", "object_hausdorff")
    methods = {"a": (0.9, 0.8, 50), "b": (0.8, 0.9, 70), "c": (0.8, 0.7, 60)}
    assert rank_sum({key: dict(zip(names, row, strict=True)) for key, row in methods.items()}) == {
        "a": 4,
        "b": 6,
        "c": 7,
    }
