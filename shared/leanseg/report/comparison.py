"""Summarize and plot a method comparison. The first arm is compared with each of the others."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..io import write_atomically
from ..metrics.paired import PairedDifference
from .tables import Rows


@dataclass(frozen=True)
class Comparison:
    """The scores of several arms on the same patients.

    Attributes:
        scores: one row for each ``arm``, number of ``labels``, ``seed`` and ``patient``, with its ``dice``.
        patients_known: False if ``patient`` numbers groups of cases that were inferred from their paths.
    """

    scores: Rows
    patients_known: bool = True

    @property
    def _unit(self) -> str:
        return "patients" if self.patients_known else "cases or case groups"

    def _get_unique_values(self, column: str) -> list[Any]:
        return list(dict.fromkeys(row[column] for row in self.scores))

    def _get_patient_means(self, arm: str, labels: int | str, column: str = "dice") -> list[float]:
        """Return one value per patient, averaged over seeds, because seeds are not independent samples."""
        values = defaultdict(list)
        for row in self.scores:
            if (row["arm"], row["labels"]) == (arm, labels):
                values[row["patient"]].append(row[column])
        return [fmean(values[patient]) for patient in sorted(values)]

    def summarize(self) -> list[dict[str, Any]]:
        """Return the mean Dice and its paired difference from the first arm, per arm and number of labels."""
        rows, arms = [], self._get_unique_values("arm")
        for labels in self._get_unique_values("labels"):
            first_dice = self._get_patient_means(arms[0], labels)
            for arm in arms:
                dice = self._get_patient_means(arm, labels)
                difference = (
                    PairedDifference(*[float("nan")] * 3)
                    if arm == arms[0]
                    else PairedDifference.from_samples(first_dice, dice)
                )
                cost = {name: round(fmean(self._get_patient_means(arm, labels, name))) for name in ("steps", "seconds")}
                rows.append(
                    {"labels": labels, "arm": arm, "patients": len(dice), "dice": fmean(dice)}
                    | {
                        "first_minus_this": difference.mean,
                        "low_95": difference.low,
                        "high_95": difference.high,
                        **cost,
                    }
                )
        return rows

    def format_conclusions(self) -> list[str]:
        """Return one sentence for each other arm and number of labeled patients."""
        first_arm, result = self.scores[0]["arm"], []
        for row in (row for row in self.summarize() if row["arm"] != first_arm):
            relation = "better than" if row["low_95"] > 0 else "worse than" if row["high_95"] < 0 else ""
            prefix = "" if row["labels"] == "all" else f"With {row['labels']} labeled, "
            result.append(
                f"{prefix}{first_arm} was {relation or 'not clearly different from'} {row['arm']}: "
                f"{row['first_minus_this']:+.3f} Dice over {row['patients']} {self._unit} "
                f"(95% interval {row['low_95']:+.3f} to {row['high_95']:+.3f})."
            )
        return result

    def plot_scores(self, path: Path) -> None:
        """Write a PNG with the score of each patient, and the paired differences with their confidence intervals."""
        from matplotlib.figure import Figure

        arms, counts = self._get_unique_values("arm"), self._get_unique_values("labels")
        figure = Figure((10, 4), dpi=100, layout="constrained")
        score_axes, difference_axes = figure.subplots(1, 2, sharex=True)
        names = [arm.replace("$", r"\$") for arm in arms]  # between dollars, matplotlib would read a formula
        for row in self.summarize():
            arm_index, group_index = arms.index(row["arm"]), counts.index(row["labels"])
            x, color = group_index + 0.6 * (arm_index + 0.5) / len(arms) - 0.3, f"C{arm_index}"
            first_dice, arm_dice = (self._get_patient_means(arm, row["labels"]) for arm in (arms[0], row["arm"]))
            score_axes.plot([x] * len(arm_dice), arm_dice, ".", color=color, alpha=0.35)
            score_axes.plot(x, row["dice"], "D", color=color, label=None if group_index else f" {names[arm_index]}")
            if arm_index:
                difference_axes.plot(
                    [x] * len(arm_dice),
                    [a - b for a, b in zip(first_dice, arm_dice, strict=True)],
                    ".",
                    c=color,
                    alpha=0.35,
                )
                mean = row["first_minus_this"]
                difference_axes.errorbar(x, mean, row["high_95"] - mean, fmt="D", color=color, capsize=5)
        difference_axes.axhline(0, color="black", linewidth=0.8)
        score_axes.set(title="Dice", xlim=(-0.5, len(counts) - 0.5))
        difference_axes.set(title=f"{names[0]} minus each, with 95% interval")
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        for panel in (score_axes, difference_axes):
            panel.set(xlabel=f"labeled {self._unit}", xticks=range(len(counts)), xticklabels=list(map(str, counts)))
            panel.grid(alpha=0.3, axis="y")
        with write_atomically(path) as partial_path:
            figure.savefig(partial_path, format="png")
