"""The difference between two methods that were scored on the same patients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class PairedDifference:
    """The mean of the paired differences, with Student's 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def from_samples(cls, first: Sequence[float], second: Sequence[float]) -> "PairedDifference":
        """Summarize ``first - second``, which hold the scores of the same patients in the same order."""
        differences = np.subtract(first, second)
        sample_count, mean = len(differences), float(differences.mean())
        half_width = float(stdtrit(sample_count - 1, 0.975) * differences.std(ddof=1) / np.sqrt(sample_count))
        return cls(mean, mean - half_width, mean + half_width)
