"""Metrics derived from pixel counts."""

import math
from dataclasses import astuple, dataclass

import numpy as np


def _divide_or_nan(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


@dataclass(frozen=True)
class Confusion:
    """The confusion matrix of one class. Addition pools the counts. A metric with a zero denominator is NaN."""

    tp: int = 0
    fp: int = 0
    fn: int = 0
    tn: int = 0

    @classmethod
    def from_masks(cls, y_pred: np.ndarray, y_true: np.ndarray) -> "Confusion":
        """Count the pixels of two boolean arrays of the same shape."""
        num_overlapping, num_predicted, num_true = (
            int(np.count_nonzero(mask)) for mask in (y_pred & y_true, y_pred, y_true)
        )
        return cls(
            num_overlapping,
            num_predicted - num_overlapping,
            num_true - num_overlapping,
            y_true.size - num_predicted - num_true + num_overlapping,
        )

    def __add__(self, other: "Confusion") -> "Confusion":
        return Confusion(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def dice(self) -> float:
        """The Dice coefficient, which equals F1."""
        return _divide_or_nan(2 * self.tp, 2 * self.tp + self.fp + self.fn)

    @property
    def precision(self) -> float:
        """Precision is 0, not NaN, for a missed structure, so that the miss lowers the mean."""
        return 0.0 if self.missed else _divide_or_nan(self.tp, self.tp + self.fp)

    @property
    def recall(self) -> float:
        """Recall, also called sensitivity."""
        return _divide_or_nan(self.tp, self.tp + self.fn)

    @property
    def specificity(self) -> float:
        return _divide_or_nan(self.tn, self.tn + self.fp)

    @property
    def accuracy(self) -> float:
        return _divide_or_nan(self.tp + self.tn, sum(astuple(self)))

    @property
    def missed(self) -> bool:
        """Whether the label has the structure and the prediction is empty."""
        return self.fn > 0 and self.tp + self.fp == 0
