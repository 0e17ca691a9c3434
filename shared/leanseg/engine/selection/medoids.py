"""Greedy weighted k-medoids: the objective of k-means, with samples as centers that are added one at a time."""

import numpy as np

_MIN_GAIN = 1e-9


def select_medoids(
    embeddings: np.ndarray,
    weights: np.ndarray,
    groups: np.ndarray,
    is_labeled: np.ndarray,
    count: int,
    one_per_group: bool = False,
) -> list[tuple[int, float]]:
    """Return up to ``count`` unlabeled samples, best first, each with the fraction of the objective that it removes.

    The objective is the weighted sum of cosine distances to the nearest labeled or selected sample. A sample's gain
    is multiplied by the square root of its weight, and divided by one plus the number of such samples in its group.
    Unlike k-means, this gives an order in which every prefix is the result for a smaller ``count``.

    Args:
        embeddings: ``(samples, features)``.
        weights: ``(samples,)`` nonnegative importance.
        groups: ``(samples,)`` index of each sample's scan.
        is_labeled: ``(samples,)`` boolean.
        count: the maximum number of samples.
        one_per_group: whether to select at most one sample from each group.
    """
    vectors = embeddings - embeddings.mean(0, dtype=np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)
    group_counts = np.bincount(groups, is_labeled)
    candidates = np.flatnonzero(~is_labeled)
    labeled_vectors, vectors, groups = vectors[is_labeled], vectors[candidates], groups[candidates]
    weights = weights[candidates].astype(np.float32) + _MIN_GAIN
    similarities = vectors @ vectors.T
    coverage = (vectors @ labeled_vectors.T).max(1, initial=0)
    objective = max(float(weights @ (1 - coverage)), _MIN_GAIN)
    is_available, selected = np.ones(len(candidates), bool), list[tuple[int, float]]()
    while len(selected) < count and is_available.any():
        gains = (np.maximum(similarities, coverage) - coverage) @ weights
        scores = (gains + _MIN_GAIN) * np.sqrt(weights) / (1 + group_counts[groups])
        best = int(np.where(is_available, scores, -1).argmax())
        selected.append((int(candidates[best]), float(gains[best]) / objective))
        coverage = np.maximum(coverage, similarities[best])
        group_counts[groups[best]] += 1
        is_available[groups == groups[best] if one_per_group else best] = False
    return selected
