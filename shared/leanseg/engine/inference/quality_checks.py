"""Heuristic warnings about a scan or its predicted mask. A mask without warnings can still be wrong."""

import numpy as np

from ...data.planning.preprocessing import compute_intensity_deciles
from .predictor import Prediction

UNFINISHED_WARNING = (
    "The model's training did not finish, so the mask may be poor and the checks against the training data are "
    "missing. Finish the run with --resume."
)
_MODALITIES = {"MRI": "MR", "CT": "CT", "MR": "MR", "PT": "PT", "PET": "PT", "US": "US"}
_DECILE_TOLERANCE = 0.1
_MAX_REMOVED_FRACTION = 0.15
_SIZE_FACTOR = 2.5
_MIN_CONFIDENCE = 0.6
_UNCERTAINTY_FACTOR = 2


def run_quality_checks(prediction: Prediction) -> list[str]:
    """Return one warning for each way in which the scan or its mask differs from the training data."""
    warnings = _check_scan(prediction) + _check_mask(prediction)
    return warnings if prediction.plan.reference else [*warnings, UNFINISHED_WARNING]


def _check_scan(prediction: Prediction) -> list[str]:
    scan, plan, orientation = prediction.scan, prediction.plan, prediction.preprocessed.orientation
    reference = plan.reference
    warnings = []
    scan_modality, model_modality = (_MODALITIES.get((name or "").upper()) for name in (scan.modality, plan.modality))
    if scan_modality is None and model_modality == "MR" and scan.data.min() < -900 and scan.data.max() < 5000:
        scan_modality = "CT"
    if scan_modality and model_modality and scan_modality != model_modality:
        warnings.append(
            f"Unlike the training data: this is {scan_modality}, and the model was trained on {model_modality}."
        )
    if not scan.has_orientation:
        warnings.append("The file does not record the patient's orientation, so left and right may be wrong.")
    if plan.colour == "rgb" and not scan.is_color:
        warnings.append("Unlike the training data: the image is grayscale, and the model was trained on color.")
    size = prediction.probabilities.shape[1:]
    if size[-1] > 2.2 * orientation.shape[-1] or (
        plan.spacing_mm and orientation.shape[0] > 1 and orientation.spacing[0] > 3 * plan.spacing_mm[0]
    ):
        warnings.append("Unlike the training data: the resolution is much coarser.")
    if reference is None:
        return warnings
    if (
        not plan.pictures
        and not reference.width[0] / _SIZE_FACTOR <= max(size[1:]) <= reference.width[1] * _SIZE_FACTOR
    ):
        warnings.append("Unlike the training data: it covers a much larger or smaller area. Check its spacing.")
    deciles, (low, high) = compute_intensity_deciles(prediction.preprocessed.image), np.transpose(reference.profile)
    if abs(deciles - deciles.clip(low, high)).mean() > _DECILE_TOLERANCE:
        warnings.append("Unlike the training data: its intensities are distributed differently.")
    return warnings


def _check_mask(prediction: Prediction) -> list[str]:
    plan, reference = prediction.plan, prediction.plan.reference
    warnings = []
    for position, (name, voxel_count) in enumerate(prediction.region_sizes.items()):
        if not voxel_count:
            warnings.append(f"Nothing was found of: {name}.")
            continue
        size = plan.compute_comparable_size(voxel_count, prediction.labels.size, prediction.scan.voxel_size)
        min_size, max_size = reference.sizes[position] if reference else (0, np.inf)
        if max_size and not min_size / _SIZE_FACTOR <= size <= max_size * _SIZE_FACTOR:
            unit = "% of the image" if plan.pictures else " ml"
            warnings.append(
                f"Implausible size of {name}: {size:.4g}{unit}, against {min_size:.4g} to {max_size:.4g} in training."
            )
        indices = plan.classes.get_regions()[name]
        removed_fraction = (
            sum(prediction.removed_fractions.get(index, 0) * prediction.sizes[index] for index in indices) / voxel_count
        )
        if removed_fraction > _MAX_REMOVED_FRACTION:
            warnings.append(
                f"{removed_fraction:.0%} of what looked like {name} lay outside its largest "
                "connected component and was left out."
            )
    confidence = prediction.confidence
    if confidence < _MIN_CONFIDENCE or (
        reference and 1 - confidence > _UNCERTAINTY_FACTOR * (1 - reference.confidence) + 0.01
    ):
        comparison = f", against {reference.confidence:.2f} in training" if reference else ""
        warnings.append(f"Low confidence: {confidence:.2f}{comparison}.")
    return warnings
