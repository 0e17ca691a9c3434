"""Score predictions against labels, on each scan's own grid."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import ndimage

from ...data.discovery.cases import Case
from ...data.discovery.patients import group_by_patient
from ...data.labels.label import UNKNOWN, Label
from ...data.planning.plan import Plan
from ...metrics import Confusion, compute_surface_distances
from ...transforms.objects import get_bounding_box
from ..inference.predictor import Prediction
from .task_scores import Table, create_task_scorer, reduce_defined

__all__ = ["Evaluation", "Table", "list_table_names"]


def list_table_names(plan: Plan) -> list[str]:
    """Return the names of the tables that an :class:`Evaluation` of this plan can produce."""
    return ["cases", "patients", "summary", *plan.task.extra_tables]


class Evaluation:
    """Accumulates cases and builds the tables ``cases``, ``patients``, ``summary``, and ``objects`` or ``vessels``."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        unit = "px" if plan.pictures else "mm"
        self._metric_names = ("dice", "precision", "recall", f"assd_{unit}", f"hd95_{unit}")
        self._cases: dict[str, Case] = {}
        self._dicom_ids: list[str | None] = []
        self._rows: Table = []
        self._confusions: dict[str, Confusion] = defaultdict(Confusion)
        self._task_scorer = create_task_scorer(plan)

    def add_case(
        self,
        name: str,
        case: Case,
        prediction: Prediction,
        y_true: Label,
        regions: Mapping[str, Collection[int]] | None = None,
    ) -> None:
        """Score the regions that are labeled in one case. Voxels that may or may not be in a region are not counted.

        Args:
            name: the case's name in the tables.
            case: the case, which provides the patient.
            prediction: the model's output.
            y_true: the label, on the ``(k, j, i)`` grid of the scan.
            regions: for each of the model's regions to score, its class indices in ``y_true``. By default, all regions
                with the model's own indices.
        """
        classes, task, spacing = self.plan.classes, self.plan.task, prediction.scan.spacing.tolist()
        self._cases[name] = case
        self._dicom_ids.append(prediction.scan.patient_id)
        if y_true.fov_mask is not None:
            prediction = replace(prediction, labels=prediction.labels * y_true.fov_mask)
        filled = y_true.fill_outside_fov()
        label = Label(classes.to_class_indices(filled.values), filled.class_sets)
        for region_name, indices in (classes.get_regions() if regions is None else regions).items():
            if not y_true.is_region_labeled(indices):
                continue
            true_mask, is_uncertain = label.get_region_masks(indices)
            pred_mask = task.get_region_mask(prediction.labels, region_name) & ~is_uncertain
            counts = Confusion.from_masks(pred_mask, true_mask)
            self._confusions[region_name] += counts
            distances = _compute_defined_distances(pred_mask, true_mask, is_uncertain, spacing)
            scores = zip(self._metric_names, (counts.dice, counts.precision, counts.recall, *distances), strict=True)
            row = {"case": name, "patient": None, "class": region_name}
            self._rows.append(row | dict(scores) | {"missed": int(counts.missed)})
            if task.extra_tables:  # such tasks have one region
                values = task.select_true_labels(filled.values, true_mask)
                self._task_scorer.add_case(name, prediction, np.where(is_uncertain, np.int16(UNKNOWN), values))

    def build_tables(self) -> dict[str, Table]:
        """Return the rows of each table by name."""
        groups = group_by_patient(list(self._cases.values()), self._dicom_ids)
        # Case names can repeat across directories, so an undeclared patient is named after the first output name.
        declared_names, group_names = {case.patient for case in self._cases.values()}, dict[int, str]()
        patient_names = {
            name: group_names.setdefault(group.index, group.name if group.name in declared_names else name)
            for name, group in zip(self._cases, groups, strict=True)
        }
        for row in self._rows:
            row["patient"] = patient_names[row["case"]]
        tables = {"cases": self._rows, "patients": self._summarize_patients(), "summary": self._summarize_classes()}
        return tables | self._task_scorer.build_tables()

    def _group_rows(self, *keys: str) -> dict[tuple[str, ...], Table]:
        groups = defaultdict(list)
        for row in self._rows:
            groups[tuple(row[key] for key in keys)].append(row)
        return groups

    def _reduce_rows(self, rows: Table, reduce: Callable[..., Any] = np.mean) -> dict[str, Any]:
        return {name: reduce_defined((row[name] for row in rows), reduce) for name in self._metric_names}

    def _summarize_patients(self) -> Table:
        groups = self._group_rows("patient", "class").items()
        return [
            {"patient": patient, "class": name, "cases": len(rows), **self._reduce_rows(rows)}
            for (patient, name), rows in groups
        ]

    def _summarize_classes(self) -> Table:
        table: Table = []
        for statistic, reduce in (("mean", np.mean), ("median", np.median)):
            class_rows = [
                {
                    "class": name,
                    "statistic": statistic,
                    **self._reduce_rows(rows, reduce),
                    "global_dice": self._confusions[name].dice,
                }
                | {"cases": len(rows), "missed": sum(row["missed"] for row in rows)}
                for name in self.plan.classes.get_regions()
                if (rows := [row for row in self._rows if row["class"] == name])
            ]
            if len(class_rows) > 1:
                overall = {
                    "class": "all classes",
                    "cases": len({row["case"] for row in self._rows}),
                    "global_dice": reduce_defined(row["global_dice"] for row in class_rows),
                }
                class_rows.append(
                    class_rows[0]
                    | self._reduce_rows(class_rows)
                    | overall
                    | {"missed": sum(row["missed"] for row in class_rows)}
                )
            table += class_rows
        return table


def _compute_defined_distances(
    y_pred: np.ndarray, y_true: np.ndarray, is_uncertain: np.ndarray, spacing: Sequence[float]
) -> tuple[float, float]:
    """Return the surface distances, or NaN if either mask may continue into uncertain voxels."""
    if is_uncertain.any() and (union := y_pred | y_true).any():
        box = get_bounding_box(union, margin=1)
        if (ndimage.binary_dilation(union[box]) & is_uncertain[box]).any():
            return math.nan, math.nan
    return compute_surface_distances(y_pred, y_true, spacing)
