"""Metrics beside MONAI's and the literal loops. A row is given only if the values are equal."""

import numpy as np
import torch
from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance

from leanseg.data.phantoms import make_abdomen_phantom, make_gland_phantom
from leanseg.metrics import compute_surface_distances, score_objects
from leanseg.transforms.resample import resize_nearest
from tests import reference_implementations
from tests.benchmarks.measure import format_ratio_row, time_functions


def compute_monai_distances(y_pred, y_true, spacing):
    pair = [torch.from_numpy(mask)[None, None] for mask in (y_pred, y_true)]
    options = {"include_background": True, "spacing": spacing}
    return (
        float(compute_average_surface_distance(*pair, symmetric=True, **options)),
        float(compute_hausdorff_distance(*pair, percentile=95, **options)),
    )


def compare_functions(description, leanseg_fn, peer_fn):
    results = {}
    times = time_functions(lambda: results.update(actual=leanseg_fn()), lambda: results.update(expected=peer_fn()))
    np.testing.assert_allclose(results["actual"], results["expected"], rtol=1e-4)
    return format_ratio_row(description, *times)


def compare_metrics(options):
    organ = make_abdomen_phantom(np.random.default_rng(1))[1] == 1
    for shape in ((36, 50, 36), (40, 256, 256), (200, 512, 512)):
        y_true = resize_nearest(organ, shape)
        pair = np.roll(y_true, (1, 2, -3), (0, 1, 2)), y_true, [2.0, 0.8, 0.8]
        description = f"ASSD and HD95, {' x '.join(map(str, shape[::-1]))}, beside MONAI"
        yield compare_functions(
            description,
            lambda pair=pair: compute_surface_distances(*pair),
            lambda pair=pair: compute_monai_distances(*pair),
        )
    ids = make_gland_phantom(np.random.default_rng(1))[1].squeeze().astype(int)
    for repeats in (1, 2):
        tiles = np.block(
            [[(ids + 100 * (repeats * a + b)) * (ids > 0) for a in range(repeats)] for b in range(repeats)]
        )
        y_true = resize_nearest(tiles, (522, 775))
        pair = np.roll(y_true, (4, -6), (0, 1)), y_true
        yield compare_functions(
            f"Object scores, {len(np.unique(y_true)) - 1} objects in 775 x 522, beside a loop",
            lambda pair=pair: list(score_objects(*pair).summarize().values()),
            lambda pair=pair: list(reference_implementations.compute_object_scores(*pair).values()),
        )
