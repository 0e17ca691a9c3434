"""The app directory and the datastore settings of ``leanseg label``. tests/release tests the real server."""

import fnmatch
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from leanseg.bundle.annotation import AnnotationTask
from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.files import CARD, METADATA, PLAN, RELEASED, WEIGHTS
from leanseg.bundle.served import recover_served_model, replace_served_model
from leanseg.commands.label.app_directory import set_up_app
from leanseg.commands.label.studies import get_study_patterns, warn_about_unlisted_studies
from leanseg.errors import InputError
from tests.helpers import assert_same_weights, load_weights, save_2d_image, save_volume

LIVER, CARDIAC = "cfcn_liver_ct", "cscada_cardiac_mr"


@pytest.fixture
def set_up_test_app(tmp_path):
    (tmp_path / "template").mkdir()
    (tmp_path / "template/main.py").touch()
    return lambda bundle, **options: set_up_app([str(bundle)], tmp_path / "app", tmp_path / "template", **options)


def read_model_files(root):
    return [(root / name).read_bytes() for name in (PLAN, WEIGHTS)]


def test_app_never_serves_stale_weights_under_the_name_of_another_bundle(set_up_test_app, tmp_path):
    first, second = (shutil.copytree(find_bundle(name), tmp_path / name / "my detection") for name in (LIVER, CARDIAC))
    for _ in range(2):
        assert set_up_test_app(first) == ["my_seg"]
    with pytest.raises(InputError, match="other weights"):
        set_up_test_app(second)


def test_untrained_bundle_keeps_the_weights_that_it_learns(set_up_test_app, tmp_path):
    served = tmp_path / "app/model" / LIVER
    set_up_test_app(LIVER, untrained=True)
    assert (served / "configs/train.yaml").is_file() and not (served / "models").exists()
    replace_served_model(served, find_bundle(CARDIAC))
    with pytest.raises(InputError, match="Add --untrained"):
        set_up_test_app(LIVER)
    set_up_test_app(LIVER, untrained=True)
    assert_same_weights(load_weights(served), load_weights(find_bundle(CARDIAC)))


def test_auto_keeps_its_choice_and_its_structures(set_up_test_app, tmp_path):
    studies, served = tmp_path / "studies", tmp_path / "app/model" / LIVER
    save_volume(studies / "b.nii.gz", np.ones((8, 8, 8), np.uint8))
    with pytest.raises(InputError, match="needs --structures"):
        set_up_test_app("auto", studies=studies)
    assert set_up_test_app("auto", structures="Left Atrium", studies=studies) == [LIVER]
    assert not (served / WEIGHTS).exists()
    save_2d_image(studies / "a.png", np.ones((8, 8), np.uint8))
    for structures in ("left_atrium", ""):
        assert set_up_test_app("auto", structures=structures, studies=studies) == [LIVER]
    for bundle in ("auto", CARDIAC):
        with pytest.raises(InputError, match="annotates Left Atrium, but --structures is a, b"):
            set_up_test_app(bundle, structures="a,b", studies=studies)
    assert list(served.parent.iterdir()) == [served] and AnnotationTask.load(served).structures == ("Left Atrium",)


def test_weights_are_served_only_for_their_own_structures(set_up_test_app, tmp_path):
    set_up_test_app(CARDIAC, structures="Left ventricle,myocardium")
    assert read_model_files(tmp_path / "app/model" / CARDIAC) == read_model_files(find_bundle(CARDIAC))
    set_up_test_app(LIVER, structures="myocardium,left ventricle")
    assert not (tmp_path / "app/model" / LIVER / WEIGHTS).exists()


def test_structures_are_refused_for_a_served_model_with_other_classes(set_up_test_app, tmp_path):
    set_up_test_app(LIVER)
    with pytest.raises(InputError, match="annotates liver, but --structures is spleen"):
        set_up_test_app(LIVER, structures="spleen")
    assert AnnotationTask.load(tmp_path / "app/model" / LIVER) == AnnotationTask()


@pytest.mark.parametrize("structures", ["a,A", "a,background", "Ignore", "empty", "a,no_a"])
def test_ambiguous_structure_names_are_refused(structures, set_up_test_app, tmp_path):
    with pytest.raises(InputError, match="--structures"):
        set_up_test_app(LIVER, structures=structures)
    assert not (tmp_path / "app").exists()


def test_app_of_an_earlier_release_is_updated_and_keeps_its_retrained_weights(set_up_test_app, tmp_path):
    served = shutil.copytree(Path(__file__).parents[1] / "bundle/format_1", tmp_path / "app/model" / LIVER)
    for name in ("LICENSE", "configs/logging.conf", "configs/inference.yaml"):
        shutil.copy(find_bundle(LIVER) / name, served / name)
    shutil.copy(find_bundle(LIVER) / WEIGHTS, served / RELEASED)
    (tmp_path / "app/main.py").touch()
    metadata, expected_files = json.loads((served / METADATA).read_text()), read_model_files(served)
    metadata["network_data_format"]["outputs"]["pred"]["channel_def"] = {"0": "background", "6": "large organ"}
    (served / METADATA).write_text(json.dumps(metadata))
    set_up_test_app(LIVER)
    pred = json.loads((served / METADATA).read_text())["network_data_format"]["outputs"]["pred"]
    assert pred["channel_def"] == {"0": "background", "1": "large organ", "2": "small organ"}
    assert (served / "scripts/leanseg/bundle/served.py").is_file() and read_model_files(served) == expected_files


def test_retraining_keeps_notes_and_terms_in_the_card_and_replaces_the_scores(set_up_test_app, tmp_path):
    set_up_test_app(CARDIAC)
    served, run_directory = tmp_path / "app/model" / CARDIAC, shutil.copytree(find_bundle(CARDIAC), tmp_path / "run")
    card = (served / CARD).read_text("utf-8").replace("## Scores\n", "## Scores\n\nChecked on site A.\n")
    (served / CARD).write_text(f"{card}\n## Contact\n\nRoom 2.\n", "utf-8")
    for step_count in (50, 100):
        (run_directory / CARD).write_text(
            f"# Title\n\n## Training data and terms\n\nNot stated.\n\n## Training\n\nRan {step_count} steps.\n\n"
            "## Scores\n\nNo score.\n"
        )
        replace_served_model(served, run_directory)
    card = (served / CARD).read_text("utf-8")
    for text in ("Checked on site A.", "Room 2.", "CC BY-NC-SA", "Not stated.", "Ran 100 steps.", "No score."):
        assert card.count(text) == 1
    assert "Ran 50 steps." not in card and "| myocardium | mean |" not in card


@pytest.mark.parametrize("failing_call", range(7))
def test_interrupted_replacement_never_mixes_plan_and_weights(failing_call, tmp_path, monkeypatch):
    served, calls = shutil.copytree(find_bundle(LIVER), tmp_path / "served"), iter(range(100))

    def make_interruptible(function):
        def call(*arguments):
            if next(calls) == failing_call:
                raise KeyboardInterrupt
            return function(*arguments)

        return call

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for name in ("rename", "replace"):
            patch.setattr(Path, name, make_interruptible(getattr(Path, name)))
        replace_served_model(served, find_bundle(CARDIAC))
    assert not (served / WEIGHTS).exists() or read_model_files(served) == read_model_files(find_bundle(LIVER))
    recover_served_model(served)
    assert read_model_files(served) == read_model_files(find_bundle(LIVER)) and not list(served.glob(".*"))


def test_every_readable_suffix_is_listed_once(tmp_path, caplog):
    listed = ["a.jpeg", "b.JPG", "c.v2.Tiff", "d.NII.gz", "e.mhd", "f.hdr", "g.bmp", "g.png"]
    for name in (*listed, "e.raw", "f.img", "notes.xml"):
        (tmp_path / name).touch()
    names = [path.name for path in tmp_path.iterdir()]
    patterns = get_study_patterns(tmp_path)
    assert sorted(name for name in names for pattern in patterns if fnmatch.fnmatchcase(name, pattern)) == listed
    warn_about_unlisted_studies(tmp_path)
    assert [message.split(":")[0] for message in caplog.messages] == ["g.bmp, g.png"]
