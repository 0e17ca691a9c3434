import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, precision_recall_curve, roc_auc_score

from leanseg.metrics import Confusion
from leanseg.metrics.vessels import ScoreHistogram, score_by_thickness, score_threshold_free


@given(st.integers(0, 1000))
def test_pooled_auc_and_best_threshold_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    y_true = rng.random(300) < 0.3
    probs = (y_true * 0.3 + rng.random(300) * 0.7).round(2)
    histogram = ScoreHistogram.aggregate(
        [ScoreHistogram.from_scores(probs[:100], y_true[:100]), ScoreHistogram.from_scores(probs[100:], y_true[100:])]
    )
    assert histogram.auc == pytest.approx(roc_auc_score(y_true, probs))
    precision, recall, _ = precision_recall_curve(y_true, probs)
    threshold, counts = histogram.find_best_threshold()
    best_f1 = (2 * precision * recall / (precision + recall)).max()
    assert (counts.dice, f1_score(y_true, probs >= threshold)) == pytest.approx((best_f1, best_f1))
    assert histogram.find_best_threshold("accuracy")[1].accuracy == pytest.approx(
        max(((probs >= t) == y_true).mean() for t in probs)
    )


def test_thin_and_thick_vessels_are_scored_separately():
    y_true, fov_mask = np.zeros((60, 40), bool), np.ones((60, 40), bool)
    y_true[10], y_true[40:45] = True, True
    y_pred = y_true.copy()
    y_pred[10, :10], y_pred[15], y_pred[22] = False, True, True
    scores = score_by_thickness(y_pred, y_true, fov_mask)
    assert scores == {"thin": Confusion(30, 40, 10, 360), "thick": Confusion(200, 0, 0, 800)}


def test_threshold_free_uses_otsu_inside_the_fov_mask():
    probs, y_true = np.array([0.01, 0.02, 0.3, 0.31, 0.3]), np.array([0, 0, 1, 0, 1], bool)
    assert score_threshold_free(probs, y_true, np.array([1, 1, 1, 1, 0], bool)) == Confusion(1, 1, 0, 2)
