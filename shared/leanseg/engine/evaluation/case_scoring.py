"""Predict labeled cases and score the predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np
from tqdm import tqdm

from ...data.discovery.cases import Case, get_output_names
from ...data.labels.schema import LabelSchema, match_names
from ...data.labels.sparse_slices import check_sparse_slices, detect_sparse_slices
from ...data.planning.fingerprint import compute_image_digest
from ...data.planning.plan import Plan
from ...errors import InputError, logger, raise_validation_errors
from ...io import Scan
from ..inference.predictor import Prediction
from .scores import Evaluation, Table

HEADLINE_TABLES = ("summary", "objects", "vessels")
"""The tables that name no case."""


class ScanPredictor(Protocol):
    """A callable ``(scan, fov_mask) -> Prediction`` with the plan that it follows."""

    @property
    def plan(self) -> Plan: ...

    def __call__(self, scan: Scan, fov_mask: np.ndarray | None, /) -> Prediction: ...


@dataclass(frozen=True)
class CaseIdentity:
    """What identifies a case's image and patient.

    Attributes:
        name: the case's name in the score tables.
        case: its paths and declared patient.
        image_digest: the digest that ``training/split.json`` records.
        dicom_id: its DICOM patient ID, if any.
    """

    name: str
    case: Case
    image_digest: str
    dicom_id: str | None = None


def score_cases(
    predictor: ScanPredictor,
    cases: Sequence[Case],
    classes: LabelSchema | None = None,
    identities: list[CaseIdentity] | None = None,
) -> dict[str, Table]:
    """Return the score tables by name, or raise an ``InputError`` that lists every unreadable case.

    Args:
        predictor: the model to score.
        cases: cases with labels.
        classes: the schema of the labels. By default, the model's.
        identities: a list that receives the identity of each scored case.
    """
    model_classes, selected = predictor.plan.classes, cases[0].structures if cases else ()
    map_classes = _choose_label_schema(model_classes, classes, selected)
    match_regions = cache(
        lambda is_model_schema: _match_regions(
            model_classes if is_model_schema else map_classes, model_classes, selected
        )
    )
    evaluation, evidence, partial_count = Evaluation(predictor.plan), [], 0
    errors: list[str] = []
    for case, name in zip(tqdm(cases, unit="scan", leave=False, disable=None), get_output_names(cases), strict=True):
        try:
            scan, fov_mask = case.read()
            # The model's own regions say how named masks are nested.
            is_model_schema = not model_classes.is_unnamed and case.has_named_masks(scan, model_classes)
            y_true = case.read_label(scan, model_classes if is_model_schema else map_classes)
            regions, filled = match_regions(is_model_schema), y_true.fill_outside_fov()
            partial_count += filled.is_partial
            if case.empty_slices is None and filled.get_foreground().any():
                evidence.append((case.label, detect_sparse_slices(filled, scan)))
            if errors:  # Scores of a subset would mislead, so the remaining cases are only validated.
                continue
            evaluation.add_case(name, case, predictor(scan, fov_mask), y_true, regions)
            if identities is not None:
                identities.append(CaseIdentity(name, case, compute_image_digest(scan), scan.patient_id))
        except InputError as error:
            errors.append(str(error))
    raise_validation_errors(errors + check_sparse_slices(evidence))
    if not (tables := evaluation.build_tables())["cases"] and cases:
        raise InputError(f"{cases[0].label}: neither this label nor any other outlines a class of the model.")
    if partial_count:
        logger.info(f"{partial_count} of {len(cases)} labels are partial, and only their labeled voxels are scored.")
    return tables


def _choose_label_schema(
    model_classes: LabelSchema, declared: LabelSchema | None, selected: Sequence[str]
) -> LabelSchema:
    """Return the schema with which label maps are read."""
    if declared is None:
        return model_classes
    if model_classes.instances:
        return model_classes.model_copy(update={"ignore": declared.ignore})
    return declared.select_regions(selected) if model_classes.is_unnamed else declared


def _match_regions(classes: LabelSchema, model_classes: LabelSchema, selected: Sequence[str]) -> dict[str, list[int]]:
    """Return the class indices in ``classes`` of each of the model's regions that is ``selected``, or of all."""
    matches, regions = classes.match_classes(model_classes, "The labels"), model_classes.get_regions()
    names = list(regions)
    if selected and not (model_classes.instances or (model_classes.is_unnamed and len(regions) == 1)):
        known_names = [*classes.get_regions(), *regions]
        names = [
            name for name in match_names(selected, known_names, "structure") if name in regions
        ] or names * model_classes.is_unnamed
    return {name: np.flatnonzero(np.isin(matches, regions[name])).tolist() for name in names}
