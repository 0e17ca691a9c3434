"""The bundle name ``auto``."""

import pytest

import leanseg
from leanseg.bundle.auto import choose_bundle_for_dataset
from leanseg.data import find_cases
from leanseg.data.phantoms import write_phantoms
from leanseg.errors import InputError
from tests.commands.tiny_model import save_scan
from tests.helpers import assert_same_weights, load_weights, train_briefly


@pytest.fixture
def undeclared(tmp_path):
    save_scan(tmp_path / "data/images/a.nii.gz", 0, tmp_path / "data/labels/a.nii.gz")
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("kind", "has_source", "structures", "expected"),
    [
        ("glands", False, None, "prs2_gland_histology"),
        ("vessels", False, None, "jointloss_retina_fundus"),
        ("vessels", True, None, "cscada_coronary_xa"),
        ("abdomen", True, None, "cscada_cardiac_mr"),
        ("abdomen", False, None, "c2fcn_abdomen_mr"),
        ("abdomen", False, "large organ", "cfcn_liver_ct"),
    ],
)
def test_the_choice_follows_the_data(tmp_path, kind, has_source, structures, expected):
    for directory in (tmp_path, tmp_path / "source")[: 1 + has_source]:
        write_phantoms(directory, kind, labeled_count=1, test_count=0)
    assert choose_bundle_for_dataset(find_cases(tmp_path).apply_label_options(structures=structures)) == expected


def test_training_equals_that_of_the_chosen_bundle_and_resumes(undeclared, tmp_path):
    for name in ("auto", "c2fcn_abdomen_mr"):
        train_briefly(name, undeclared, tmp_path / name, max_steps=1)
    assert_same_weights(load_weights(tmp_path / "auto"), load_weights(tmp_path / "c2fcn_abdomen_mr"))
    assert train_briefly("auto", undeclared, tmp_path / "auto", max_steps=2, resume=True).step == 2


def test_check_accepts_auto_and_predict_refuses_it(undeclared, tmp_path):
    assert leanseg.check_dataset(undeclared, bundle="auto", sheet=tmp_path / "sheet.png").bundle == "c2fcn_abdomen_mr"
    with pytest.raises(InputError, match="'auto' is not a trained model"):
        leanseg.predict_masks("auto", undeclared, tmp_path / "out")
