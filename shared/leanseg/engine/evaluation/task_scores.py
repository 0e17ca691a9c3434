"""The score tables of instances and of vessels, which add to those that every task has."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy import ndimage

from ...data.labels.decoding import is_outline
from ...data.labels.label import UNKNOWN, Label
from ...data.planning.plan import Plan
from ...data.planning.task import InstanceTask, RegionTask, VesselTask
from ...data.sampling.cache import CachedCase
from ...metrics import Confusion, ObjectScores, score_objects
from ...metrics.vessels import ScoreHistogram, score_by_thickness, score_threshold_free
from ...transforms.objects import grow_objects
from ..inference.prediction import Prediction

Table = list[dict[str, Any]]


def reduce_defined(values: Iterable[float], reduce: Callable[..., Any] = np.mean) -> float:
    """Apply ``reduce`` to the values that are not NaN. Returns NaN if there are none."""
    defined_values = [value for value in values if not np.isnan(value)]
    return float(reduce(defined_values)) if defined_values else np.nan


class TaskScorer:
    """Computes a task's validation score and its ``extra_tables``. This base class serves regions, which have none."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def add_case(self, name: str, prediction: Prediction, y_true: np.ndarray) -> None:
        """Score one case. ``y_true`` is ``(k, j, i)``, with 0 for background and ``UNKNOWN`` where it is unlabeled."""

    def build_tables(self) -> dict[str, Table]:
        """Return the rows of each table by name."""
        return {}

    def compute_validation_score(self, predictions: Iterable[tuple[np.ndarray, CachedCase]]) -> float:
        """Return the score that selects the best weights, given labels that were predicted on each case's grid."""
        dice = []
        for y_pred, case in predictions:
            label = Label(case.get_target_arrays()["label"], case.class_sets)
            for name, indices in self.plan.classes.get_regions().items():
                if label.is_region_labeled(indices):
                    is_inside, is_uncertain = label.get_region_masks(indices)
                    pred_mask = self.plan.task.get_region_mask(y_pred, name) & ~is_uncertain
                    dice.append(Confusion.from_masks(pred_mask, is_inside).dice)
        return 1.0 if np.isnan(dice).all() else float(np.nanmean(dice))


class InstanceScorer(TaskScorer):
    """Object-level scores of the objects that are wholly labeled."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._scores: dict[str, ObjectScores] = {}

    def add_case(self, name: str, prediction: Prediction, y_true: np.ndarray) -> None:
        y_pred, is_excluded = prediction.labels, y_true == UNKNOWN
        if is_excluded.any():
            has_objects = y_true.max() > 0
            if not is_outline(is_excluded):  # an unlabeled band along the edges leaves the objects defined
                cut_ids = np.unique(y_true[ndimage.binary_dilation(is_excluded)])
                is_excluded |= np.isin(y_true, cut_ids[cut_ids > 0])
            is_kept = 2 * np.bincount(y_pred.ravel(), is_excluded.ravel()) <= np.bincount(y_pred.ravel())
            y_pred, y_true = y_pred * (is_kept[y_pred] & ~is_excluded), y_true * ~is_excluded
            if has_objects and not y_true.any():
                return
        self._scores[name] = score_objects(y_pred, y_true)

    def compute_validation_score(self, predictions: Iterable[tuple[np.ndarray, CachedCase]]) -> float:
        scores = []
        for y_pred, case in predictions:
            targets = case.get_target_arrays()
            y_true = grow_objects(targets["instances"], self.plan.postprocessing.margin)
            is_known = targets["label"] >= 0
            scores.append(score_objects(y_pred * is_known, y_true * is_known, distances=False))
        return ObjectScores.aggregate(scores).summarize()["object_dice"]

    def build_tables(self) -> dict[str, Table]:
        if not self._scores:
            return {}
        summaries = {name: scores.summarize() for name, scores in self._scores.items()}
        pooled = ObjectScores.aggregate(self._scores.values())
        mean = {key: reduce_defined(summary[key] for summary in summaries.values()) for key in pooled.summarize()}
        extra = {"images_with_one_side_empty": pooled.one_sided}
        return {
            "objects": [
                {"statistic": "pooled", **pooled.summarize(), **extra},
                {"statistic": "mean over images", **mean, **extra},
            ],
            "object_cases": [{"case": name, **summary} for name, summary in summaries.items()],
        }


class VesselScorer(TaskScorer):
    """The protocols of the retinal vessel literature, on the labeled pixels inside the field of view."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._confusions: dict[str, list[Confusion]] = defaultdict(list)
        self._histograms: list[ScoreHistogram] = []

    def add_case(self, name: str, prediction: Prediction, y_true: np.ndarray) -> None:
        orientation, fov_mask = prediction.preprocessed.orientation, prediction.preprocessed.fov_mask
        y_pred, is_vessel, is_scored, probability = map(
            orientation, (prediction.labels > 0, y_true > 0, y_true >= 0, prediction.compute_foreground_probability())
        )
        is_scored = is_scored if fov_mask is None else is_scored & fov_mask
        if not is_scored.any():
            return
        self._confusions["all"].append(Confusion.from_masks(y_pred[is_scored], is_vessel[is_scored]))
        self._confusions["threshold_free"].append(score_threshold_free(probability, is_vessel, is_scored))
        for planes in zip(y_pred, is_vessel, is_scored, strict=True):
            for subset, counts in score_by_thickness(*planes).items():
                self._confusions[subset].append(counts)
        self._histograms.append(ScoreHistogram.from_scores(probability[is_scored], is_vessel[is_scored]))

    def build_tables(self) -> dict[str, Table]:
        def build_row(
            protocol: str, counts: list[Confusion], threshold: float = np.nan, auc: float = np.nan
        ) -> dict[str, Any]:
            names = {"sensitivity": "recall", "specificity": "", "precision": "", "accuracy": "", "f1": "dice"}
            scores = {
                column: reduce_defined(getattr(confusion, name or column) for confusion in counts)
                for column, name in names.items()
            }
            return {"protocol": protocol, "threshold": threshold, **scores, "auc": auc}

        if not self._histograms:
            return {}
        pooled = {subset: [sum(counts, Confusion())] for subset, counts in self._confusions.items()}
        histogram, plan_threshold = ScoreHistogram.aggregate(self._histograms), self.plan.postprocessing.threshold
        tuned_threshold, counts = histogram.find_best_threshold("accuracy")
        rows = [
            build_row("all vessels", pooled["all"], plan_threshold, histogram.auc),
            build_row("thin vessels", pooled["thin"], plan_threshold),
            build_row("thick vessels", pooled["thick"], plan_threshold),
            build_row("threshold-free (Otsu per image)", self._confusions["threshold_free"]),
            build_row("threshold tuned on these cases (optimistic)", [counts], tuned_threshold, histogram.auc),
        ]
        return {"vessels": rows}


def create_task_scorer(plan: Plan) -> TaskScorer:
    """Return the scorer for the ``extra_tables`` of the plan's task."""
    return {RegionTask: TaskScorer, InstanceTask: InstanceScorer, VesselTask: VesselScorer}[type(plan.task)](plan)
