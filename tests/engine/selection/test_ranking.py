"""The ranking of slices and cases."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leanseg.bundle.files import load_predictor
from leanseg.data.discovery.cases import Case
from leanseg.data.phantoms import make_abdomen_phantom
from leanseg.engine.selection.features import compute_slice_uncertainty
from leanseg.engine.selection.medoids import select_medoids
from leanseg.engine.selection.ranking import SampleRanker
from leanseg.errors import InputError
from tests.commands.tiny_model import TINY_BUNDLE, save_scan
from tests.helpers import reorient_array, save_volume

AFFINE = np.diag([6.0, 6.0, 16.0, 1.0])


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    return [Case((save_scan(directory / f"scan_{seed}.nii.gz", seed),)) for seed in range(3)]


@pytest.fixture(scope="module")
def ranker():
    return SampleRanker()


def select_clusters(weights, labeled_indices, count):
    """Select from four orthogonal clusters of five samples, and return the cluster of each selected sample."""
    embeddings = np.repeat(np.eye(4), 5, 0) + np.random.default_rng(0).normal(0, 0.01, (20, 4))
    is_labeled = np.isin(np.arange(20), labeled_indices)
    selected = select_medoids(embeddings, np.repeat(weights, 5), np.arange(20), is_labeled, count)
    return [index // 5 for index, _ in selected]


def test_medoids_cover_the_unlabeled_clusters_in_order_of_weight():
    assert select_clusters([1, 4, 2, 3], [], 4) == [1, 3, 2, 0]
    assert select_clusters([1, 4, 2, 3], [7], 3) == [3, 2, 0]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 30), st.integers(1, 35), st.integers(0, 1000))
def test_medoids_are_unique_and_unlabeled_and_extend_a_shorter_selection(size, count, seed):
    rng = np.random.default_rng(seed)
    is_labeled = rng.random(size) < 0.3
    arguments = (
        rng.random((size, 3)).round(),
        rng.integers(3, size=size),
        rng.integers(4, size=size),
        is_labeled,
    )
    selected = select_medoids(*arguments, count)
    assert len({index for index, _ in selected} - set(np.flatnonzero(is_labeled))) == min(count, (~is_labeled).sum())
    assert select_medoids(*arguments, count + 3)[:count] == selected


def test_slices_are_spread_over_scans_and_exclude_labeled_slices(cases, ranker):
    assert {item.case for item in ranker.rank_slices(cases, 3)} == set(cases)
    remaining = ranker.rank_slices(cases, 99, {cases[0]: None, cases[1]: [0, 2, 3]})
    expected = {(cases[1], index) for index in (1, 4, 5)} | {(cases[2], index) for index in range(6)}
    assert {(item.case, item.index) for item in remaining} == expected


def test_repeated_calls_read_no_file(cases, ranker, monkeypatch):
    predictor = load_predictor(TINY_BUNDLE, "cpu")
    best = ranker.rank_cases(cases, 1, predictor=predictor)[0]
    assert best == ranker.rank_slices(cases, 1, predictor=predictor)[0]
    monkeypatch.delattr(Case, "read")
    remaining = ranker.rank_cases(cases, 5, [best.case], predictor)
    assert sorted(item.case.name for item in [best, *remaining]) == [case.name for case in cases]


def test_blank_slices_and_storage_order(tmp_path, ranker):
    image = np.pad(make_abdomen_phantom(np.random.default_rng(0), (6, 24, 24))[0].T, ((0, 0), (0, 0), (3, 0)))
    plain = Case((save_volume(tmp_path / "plain.nii", image, AFFINE),))
    permuted = Case((save_volume(tmp_path / "permuted.nii", *reorient_array(image, AFFINE, (2, 1, 0), (1, -1, -1))),))
    indices = [item.index for item in ranker.rank_slices([plain], 9)]
    assert sorted(indices) == list(range(3, 9))
    assert [(item.axis, 8 - item.index) for item in ranker.rank_slices([permuted], 9)] == [(2, i) for i in indices]
    predictor = load_predictor(TINY_BUNDLE, "cpu")
    expected, actual = (compute_slice_uncertainty(*case.read(), predictor) for case in (plain, permuted))
    np.testing.assert_allclose(actual[::-1], expected, rtol=1e-4)


def test_the_only_uncertain_slice_is_ranked_first(cases, ranker):
    predictor = load_predictor(TINY_BUNDLE, "cpu")

    def predict_probabilities(image):
        probabilities = image.new_zeros(len(predictor.plan.classes), *image.shape[1:])
        probabilities[:, 0] = 1 / len(probabilities)
        return probabilities

    predictor.predict_probabilities = predict_probabilities
    (best,) = ranker.rank_slices(cases[:1], 1, predictor=predictor)
    assert (best.index, best.uncertainty) == (0, pytest.approx(6 * (1 - 1 / len(predictor.plan.classes))))


def test_unreadable_cases_are_skipped_and_large_archives_are_sampled(cases, ranker, tmp_path):
    (tmp_path / "damaged.nii").write_bytes(b"damaged")
    damaged = replace(cases[0], image=(tmp_path / "damaged.nii",))
    assert len(ranker.rank_cases([damaged, *cases], 9)) == 3
    with pytest.raises(InputError, match=r"damaged\.nii"):
        ranker.rank_cases([damaged], 1)
    assert len(SampleRanker(max_cases=2).rank_cases(cases, 9)) == 2
