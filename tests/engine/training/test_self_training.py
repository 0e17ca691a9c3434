import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanseg.bundle.runs import preparation
from leanseg.data import find_cases
from leanseg.engine.training import checkpoints, self_training
from tests.helpers import METHODS, PHANTOMS, assert_same_weights, compute_dice, load_weights, save_json, train_briefly


@pytest.fixture
def immediate_rounds(monkeypatch):
    monkeypatch.setattr(self_training, "_MIN_STEPS", 0)
    monkeypatch.setattr(self_training, "_EMA_INTERVAL", 1)


@given(st.integers(0, 999), st.integers(2, 5))
def test_balancing_corrects_a_foreground_bias(seed, classes):
    torch.manual_seed(seed)
    labels = torch.randint(-10, classes, (20_000,)).clamp(min=0)
    logits = 5 * torch.eye(classes)[:, labels] + 1.5 * torch.randn(classes, len(labels))
    logits[1:] += 1 + 2 * torch.rand(classes - 1, 1)
    factors = self_training.compute_balancing_factors(logits.softmax(0), labels)
    sizes = (logits.softmax(0) * factors[:, None]).argmax(0).bincount()
    assert sizes.tolist() == pytest.approx(labels.bincount().tolist(), rel=0.03)


def test_pseudo_labels_match_the_withheld_labels(get_trained_bundle, phantoms, tmp_path, immediate_rounds):
    cases = find_cases(phantoms["abdomen"])
    listed = [{"image": str(case.image[0]), "label": str(case.label)} for case in cases.training + cases.test]
    table = {"labels": dict(enumerate(cases.classes.names)), "modality": "CT"}
    settings = {"init_from": get_trained_bundle("cfcn_liver_ct"), "learning_rate": 1e-5}
    withheld, labeled = (
        train_briefly("cfcn_liver_ct", save_json(tmp_path / f"{name}.json", table | roles), tmp_path / name, **settings)
        for name, roles in (
            ("withheld", {"training": listed[:3], "unlabeled": [{"image": listed[3]["image"]}]}),
            ("labeled", {"training": listed[3:4]}),
        )
    )
    pool, expected = withheld.method.labeled.cases, labeled.method.labeled.cases[0]
    copies = [case for case in pool if torch.equal(case.image, expected.image)]
    assert (
        len(copies) == len(pool) / 2
        and compute_dice(copies[0].targets["label"] == 1, expected.targets["label"] == 1) > 0.85
    )


def test_a_case_that_the_model_cannot_read_is_left_out(phantoms, tmp_path, immediate_rounds):
    trainer = train_briefly("cfcn_liver_ct", phantoms["abdomen"], tmp_path)
    assert trainer.pseudo_labeler.round and len({id(case) for case in trainer.method.labeled.cases}) == 3


@pytest.mark.parametrize("name", METHODS)
def test_any_method_self_trains_and_resumes_exactly(name, phantoms, tmp_path, monkeypatch, immediate_rounds):
    monkeypatch.setattr(self_training, "_MIN_CONFIDENCE", 0)
    settings, data, save = {"max_steps": 8, "self_training": True}, phantoms[PHANTOMS[name]], checkpoints.save_tensors
    assert (
        len({id(case) for case in train_briefly(name, data, tmp_path / "whole", **settings).method.labeled.cases}) == 5
    )

    def save_and_interrupt(content, path):
        save(content, path)
        if content["step"] == 5:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(checkpoints, "save_tensors", save_and_interrupt)
        train_briefly(name, data, tmp_path / "broken", **settings)
    train_briefly(name, data, tmp_path / "broken", resume=True, **settings)
    assert_same_weights(load_weights(tmp_path / "broken"), load_weights(tmp_path / "whole"))


def test_only_a_sample_of_a_large_archive_is_read(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_MAX_UNLABELED_BYTES", 1)
    trainer = train_briefly("cfcn_liver_ct", phantoms["abdomen"], tmp_path, max_steps=1)
    assert len(trainer.pseudo_labeler.unlabeled) == 1
