"""Every method on partial labels: sparse slices, a labeled corner, and one class in each scan."""

import json

import nibabel as nib
import numpy as np
import pytest
import torch

from leanseg.data import find_cases
from leanseg.data.labels.label import UNKNOWN
from leanseg.engine.training import self_training
from leanseg.errors import InputError
from tests.helpers import (
    METHODS,
    PHANTOMS,
    build_method,
    load_array,
    save_2d_image,
    save_json,
    save_volume,
    train_briefly,
)

IGNORE_CODE = 200


def write_partial_dataset(source, directory, one_class_each=False):
    """Label every fifth slice of a volume and the left half of a 2D image, or else one class in each case."""
    cases, entries = find_cases(source), []
    for index, case in enumerate(cases.training):
        label, path, entry = load_array(case.label).copy(), directory / case.label.name, {}
        if one_class_each:
            label *= label == 1 + index % 2
            entry["labeled_classes"] = [cases.classes.names[1 + index % 2]]
        elif label.ndim == 3:
            label[..., np.arange(label.shape[2]) % 5 != 2] = IGNORE_CODE
        else:
            label[:, label.shape[1] // 2 :] = IGNORE_CODE
        save_volume(path, label, nib.load(case.label).affine) if label.ndim == 3 else save_2d_image(path, label)
        entries.append(entry | {"image": str(case.image[0]), "label": str(path)})
    labels = dict(enumerate(cases.classes.names)) | {IGNORE_CODE: "ignore"}
    content = {"labels": labels, "instances": cases.classes.instances, "modality": cases.modality, "training": entries}
    return save_json(directory / "dataset.json", content)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *((name, "default") for name in METHODS),
        *(("c2fcn_abdomen_mr", variant) for variant in ("paper_pairs", "self_pairs", "siamfcn")),
        ("convcaps_hippocampus_mr", "unet"),
    ],
)
def test_patches_hold_labeled_voxels_and_unknown_ones_give_no_gradient(name, variant, phantoms, tmp_path):
    method = build_method(name, write_partial_dataset(phantoms[PHANTOMS[name]], tmp_path), variant=variant)[0]
    batch = method.draw(np.random.RandomState(0), 0.2)
    assert (batch["label"] > 0).any() and (batch["label"] >= 0).flatten(1).any(1).all()

    def compute_gradient_norm():
        gradients = torch.autograd.grad(
            sum(method(batch, 0.2).values()), list(method.network.parameters()), materialize_grads=True
        )
        return sum(float(gradient.abs().sum()) for gradient in gradients)

    assert 0 < compute_gradient_norm() < np.inf
    batch["label"].fill_(UNKNOWN)
    batch.get("instances", torch.zeros(1)).zero_()
    assert compute_gradient_norm() == 0


@pytest.mark.parametrize("one_class_each", [False, True])
def test_self_training_completes_a_label_without_contradicting_it(one_class_each, phantoms, tmp_path, monkeypatch):
    for name, value in (("_MIN_STEPS", 0), ("_EMA_INTERVAL", 1), ("_MIN_CONFIDENCE", 0)):
        monkeypatch.setattr(self_training, name, value)
    data = write_partial_dataset(phantoms["abdomen"], tmp_path / "data", one_class_each)
    trainer = train_briefly("c2fcn_abdomen_mr", data, tmp_path / "run")
    class_table, originals = trainer.method.class_merger.class_table, trainer.pseudo_labeler.labeled.cases
    for original in originals:
        completed = next(c for c in trainer.method.labeled.cases if c.image is original.image and c is not original)
        partial_label, label = original.targets["label"].long(), completed.targets["label"].long()
        assert (label >= 0).float().mean() > 0.95 and (class_table[partial_label] >= class_table[label]).all()
    assert len(originals) == 3 and len(originals[0].class_sets) == 2 * one_class_each


def test_a_class_that_no_case_outlines_is_refused(phantoms, tmp_path):
    path = write_partial_dataset(phantoms["abdomen"], tmp_path, one_class_each=True)
    content = json.loads(path.read_text())
    save_json(path, content | {"training": content["training"][::2]})
    with pytest.raises(InputError, match="No training case outlines small organ"):
        build_method("c2fcn_abdomen_mr", path)
    assert train_briefly(
        "c2fcn_abdomen_mr", path, tmp_path / "run", structures="large organ"
    ).method.labeled.plan.classes.names[1:] == ("large organ",)
