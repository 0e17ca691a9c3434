"""Plot the learning curve of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..io import write_atomically
from ..methods.base import LOG_ONLY_PREFIX


def plot_learning_curve(history: Mapping[str, Sequence[tuple[int, float]]], path: Path) -> None:
    """Plot each loss term and, if there is one, the validation score.

    Args:
        history: the ``(step, value)`` points of each series, by name.
        path: the PNG file.
    """
    from matplotlib.figure import Figure

    has_validation = "validation" in history
    figure = Figure((10 if has_validation else 6, 4), dpi=100, layout="constrained")
    panels = figure.subplots(1, 1 + has_validation, squeeze=False)[0]
    for name, points in history.items():
        if name == "validation":
            panels[1].plot(*zip(*points, strict=True), marker="o")
            panels[1].set(title="Validation Dice", xlabel="step")
        elif name != "learning rate" and not name.startswith(LOG_ONLY_PREFIX):
            style = {"color": "black", "linewidth": 1.6} if name == "loss" else {"linewidth": 0.9}
            panels[0].plot(*zip(*points, strict=True), label="total" if name == "loss" else name, **style)
    panels[0].set(title="Training loss", xlabel="step", ylim=(0, None))
    panels[0].legend(frameon=False)
    for panel in panels:
        panel.grid(alpha=0.3)
    with write_atomically(path) as partial_path:
        figure.savefig(partial_path, format="png")
