"""Fast scores at the plan's resolution, for selecting weights and calibrating the plan."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...data.planning.fingerprint import CaseFingerprint
from ...data.planning.plan import Plan, TrainingSetStats
from ...data.planning.preprocessing import compute_intensity_deciles
from ...data.sampling.cache import CachedCase
from ...metrics.vessels import ScoreHistogram
from ..inference.postprocessing import discretize_probabilities, keep_largest_components
from ..inference.prediction import compute_confidence
from ..inference.predictor import Predictor
from .task_scores import create_task_scorer

_MAX_CALIBRATION_CASES = 6


def compute_validation_score(predictor: Predictor, cases: Sequence[CachedCase]) -> float:
    """Return the mean Dice over cases and regions or, for instances, the pooled object-level Dice."""

    def predict_labels(case: CachedCase) -> np.ndarray:
        probabilities = predictor.predict_probabilities(case.image)
        keep_largest_components(probabilities, predictor.plan)
        fov_mask = case.get_target_arrays().get("field")
        return discretize_probabilities(probabilities, predictor.plan, case.image.shape[1:], fov_mask)

    return create_task_scorer(predictor.plan).compute_validation_score((predict_labels(case), case) for case in cases)


def calibrate_plan(
    predictor: Predictor,
    fingerprints: Sequence[CaseFingerprint],
    training_cases: Sequence[CachedCase],
    calibration_cases: Sequence[CachedCase],
) -> Plan:
    """Return the plan with its training-set statistics and, for vessels, the threshold with the best F1.

    Args:
        fingerprints: those of ``training_cases``.
        calibration_cases: the cases on which the threshold and the typical confidence are measured.
    """
    plan, confidences, histograms = predictor.plan, [], []
    for case in calibration_cases[:: math.ceil(len(calibration_cases) / _MAX_CALIBRATION_CASES)]:
        probabilities = predictor.predict_probabilities(case.image)
        confidences.append(compute_confidence(probabilities, keep_largest_components(probabilities, plan)))
        if plan.task.tunes_threshold:
            targets = case.get_target_arrays()
            fov_mask = targets.get("field", np.ones_like(targets["label"])) > 0
            fov_mask &= targets["label"] >= 0
            scores = probabilities[1].cpu().numpy()[fov_mask].round(3)
            histograms.append(ScoreHistogram.from_scores(scores, targets["label"][fov_mask] > 0))
    postprocessing = plan.postprocessing
    if histograms:
        threshold = round(min(max(ScoreHistogram.aggregate(histograms).find_best_threshold()[0], 0.02), 0.98), 3)
        postprocessing = postprocessing.model_copy(update={"threshold": threshold})

    sizes = [
        [
            plan.compute_comparable_size(size, case.label.sizes.sum(), case.voxel_size)
            for size in case.label.region_sizes
        ]
        for case in fingerprints
        if case.label
    ]
    stats = TrainingSetStats(
        profile=_compute_ranges([compute_intensity_deciles(case.image) for case in training_cases]),
        width=_compute_ranges([max(case.image.shape[2:]) for case in training_cases]),
        sizes=_compute_ranges(sizes),
        confidence=round(float(np.median(confidences)), 3),
    )
    return plan.model_copy(update={"postprocessing": postprocessing, "reference": stats})


def _compute_ranges(rows: Any) -> Any:
    """Return the minimum and maximum of each column, without NaN values. A column of only NaN gives (0, 0)."""
    return np.nan_to_num(np.stack([np.fmin.reduce(rows), np.fmax.reduce(rows)], -1)).round(3).tolist()
