"""From labels submitted as 3D Slicer submits them to training labels in a model's label codes."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from leanseg.bundle.adapters.retraining import build_training_cases
from leanseg.bundle.annotation import AnnotationTask
from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config
from leanseg.bundle.files import METADATA, PLAN
from leanseg.data.labels.label import UNKNOWN
from leanseg.data.labels.schema import LabelSchema
from leanseg.data.planning.plan import Plan
from leanseg.errors import InputError
from tests.bundle.adapters.monai_label.slicer import Datastore
from tests.helpers import load_array, save_2d_image, save_volume

LIVER, CARDIAC, ABDOMEN = "cfcn_liver_ct", "cscada_cardiac_mr", "c2fcn_abdomen_mr"
REGIONS = (np.indices((4, 10, 12)).sum(0) % 4).astype(np.uint8)  # (k, j, i); every slice has all four regions


class Server:
    """The files of a server with the plans of the named shipped bundles, and one CT and one MR volume."""

    def __init__(self, directory, *names):
        self.directory, self.datastore = directory, Datastore(directory / "studies")
        for name in names:
            (directory / "model" / name / PLAN).parent.mkdir(parents=True)
            shutil.copy(find_bundle(name) / PLAN, directory / "model" / name / PLAN)
        ramp = np.linspace(0, 1, REGIONS.size, dtype=np.float32).reshape(REGIONS.shape).T
        self.ct = save_volume(directory / "archive/ct.nii.gz", np.where(ramp < 0.4, -1000, 400 * ramp))
        self.mr = save_volume(directory / "archive/mr.nii.gz", 255 * ramp)

    def submit(self, name, regions, image_path=None):
        """``regions`` maps each segment's name to its region, or to ``None`` for an empty segment."""
        segments = {key: None if region is None else region == REGIONS for key, region in regions.items()}
        self.datastore.add_study(image_path or self.ct, name, segments)

    def store_unnamed_label(self, values, info=None):
        self.datastore.add_study(self.ct, "a")
        save_volume(self.datastore.get_label_path("a"), np.array(values, np.uint8)[REGIONS].T)
        self.datastore.record_label("a", ".nii.gz", info or {})

    def build_cases(self, name, validation_count=0):
        root, datalist = self.directory / "model" / name, self.datastore.get_datalist()
        (root / METADATA).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(find_bundle(LIVER) / METADATA, root / METADATA)
        split = len(datalist) - validation_count
        entries = {
            "train": {"dataset": {"data": datalist[:split]}},
            "validate": {"dataset": {"data": datalist[split:]}},
        }
        plan = Plan.load(root / PLAN) if (root / PLAN).exists() else None
        return build_training_cases(Config(entries, root), plan, self.directory / "converted")

    def read_labels(self, name):
        cases = self.build_cases(name)
        return {case.name: case.read_label(case.read()[0], cases.classes) for case in cases.training}

    def get_region_codes(self, name):
        """Return the converted label code of each region, for each training study."""
        return {case.name: load_array(case.label)[0, 0].tolist() for case in self.build_cases(name).training}


@given(st.permutations(["liver", "myocardium", "Left_Ventricle", "background", "background_scribbles"]))
def test_segments_match_by_name_in_any_order(tmp_path_factory, names):
    server = Server(tmp_path_factory.mktemp("server"), LIVER, CARDIAC)
    regions = {"liver": 1, "myocardium": 2, "Left_Ventricle": 3}
    server.submit("a", {name: regions.get(name) for name in names})
    assert server.get_region_codes(LIVER) == {"a": [0, 6, 0, 0]}
    assert server.get_region_codes(CARDIAC) == {"a": [0, 0, 2, 3]}


def test_studies_of_other_models_are_not_learned_as_background(tmp_path, caplog):
    server = Server(tmp_path, LIVER, ABDOMEN, CARDIAC)
    empty = dict.fromkeys(["liver", "right kidney", "left kidney", "spleen", "myocardium", "left ventricle"])
    server.submit("liver_ct", empty | {"liver": 1})
    server.submit("negative", empty)
    server.submit("abdomen_mr", empty | {"liver": 1, "left kidney": 2, "spleen": 3}, server.mr)
    server.submit("heart", empty | {"myocardium": 1}, server.mr)
    server.submit("before_restart", {"liver": 2})
    server.submit("misnamed", empty | {"Segment_7": 1})
    assert server.get_region_codes(LIVER) == {"liver_ct": [0, 6, 0, 0], "before_restart": [0, 0, 6, 0]}
    assert server.get_region_codes(ABDOMEN) == {"abdomen_mr": [0, 1, 3, 4]}
    assert server.get_region_codes(CARDIAC) == {"heart": [0, 2, 0, 0]}
    assert "Skipped before_restart: the label outlines 'liver' but not 'left ventricle', 'myocardium'" in caplog.text


def test_structure_is_absent_only_if_a_segment_says_so(tmp_path):
    server = Server(tmp_path, CARDIAC)
    server.submit("unchanged", {"myocardium": None, "left ventricle": None})
    with pytest.raises(InputError, match="unchanged: the label outlines nothing"):
        server.build_cases(CARDIAC)
    server.submit("missing", {"myocardium": 1})
    server.submit("empty", {"myocardium": 1, "left ventricle": None})
    server.submit("absent", {"myocardium": 1, "left ventricle": None, "No left ventricle": None})
    server.submit("negative", {"no myocardium": None, "no left ventricle": None})
    server.submit("doubtful", {"myocardium": 1, "left ventricle": 2, "ignore": 3})
    labels = server.read_labels(CARDIAC)
    assert {name: label.values[:, 0, 0].tolist() for name, label in labels.items()} == {
        "missing": [-2, 1, -2, -2],
        "empty": [-2, 1, -2, -2],
        "absent": [0, 1, 0, 0],
        "negative": [0, 0, 0, 0],
        "doubtful": [0, 1, 2, UNKNOWN],
    }
    assert labels["empty"].class_sets == ({0, 2},)


def test_nested_structure_that_is_not_outlined_remains_possible_inside_its_region(tmp_path):
    server, path = Server(tmp_path, LIVER), tmp_path / "model" / LIVER / PLAN
    classes = LabelSchema.from_regions({"liver": [1, 2], "tumor": [2]})
    path.write_text(Plan.load(path).model_copy(update={"classes": classes, "reference": None}).to_json())
    server.submit("both", {"liver": 1, "tumor": 2})
    server.submit("outer", {"liver": 1, "tumor": None})
    labels = server.read_labels(LIVER)
    assert labels["both"].values[:, 0, 0].tolist() == [0, 1, 2, 0]
    assert labels["outer"].values[:, 0, 0].tolist() == [0, -2, 0, 0] and labels["outer"].class_sets == ({1, 2},)


def test_new_model_predicts_a_structure_only_once_a_label_has_it(tmp_path):
    server = Server(tmp_path)
    AnnotationTask(structures=("a", "b"), from_scratch=True).save(tmp_path / "model/new")
    server.submit("first", {"a": 1, "b": None})
    assert server.read_labels("new")["first"].values[:, 0, 0].tolist() == [0, 1, 0, 0]
    server.submit("second", {"a": None, "b": 2})
    assert server.read_labels("new")["first"].values[:, 0, 0].tolist() == [-2, 1, -2, -2]


def test_declared_structures_are_the_classes_and_sparse_labels_are_never_held_out(tmp_path):
    server = Server(tmp_path)
    AnnotationTask(structures=("Spleen", "aorta"), from_scratch=True).save(tmp_path / "model/new")
    in_slice = np.arange(4)[:, None, None] == np.arange(4)[:, None, None, None] + np.zeros_like(REGIONS)
    for index in range(5):
        segments = {"aorta": in_slice[1] & (REGIONS == 2), "Spleen": in_slice[1] & (REGIONS == 1)}
        server.datastore.add_study(server.ct, f"s{index}", segments | {"empty": in_slice[3] & (REGIONS == 3)})
    cases = server.build_cases("new", validation_count=1)
    assert (cases.classes.names, len(cases.training)) == (("background", "Spleen", "aorta"), 5)
    values = server.read_labels("new")["s0"].values
    assert [np.unique(plane).tolist() for plane in values] == [[UNKNOWN], [0, 1, 2], [UNKNOWN], [0]]


def test_untrained_bundle_takes_its_classes_from_the_outlined_segments(tmp_path):
    server = Server(tmp_path, LIVER)
    server.submit("a", {"liver": 1, "unused": None, "Spleen": 2, "aorta": 3})
    server.submit("b", {"aorta": 1, "spleen": None, "liver": 2})
    server.submit("c", {"liver": 1})
    assert server.build_cases("untrained").classes.names == ("background", "Spleen", "aorta")
    assert server.get_region_codes("untrained") == {"a": [0, 0, 1, 2], "b": [0, 2, 0, 0]}


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        (LIVER, [0, 6, 0, 6], [0, 6, 0, 6]),
        (LIVER, [0, 1, 0, 1], [0, 6, 0, 6]),
        (CARDIAC, [0, 2, 3, 0], [0, 2, 3, 0]),
        (CARDIAC, [0, 1, 2, 0], [0, 2, 3, 0]),
        (ABDOMEN, [0, 2, 0, 4], [0, 2, 0, 4]),
    ],
)
def test_label_without_names_is_read_as_codes_or_as_indices(name, values, expected, tmp_path):
    server = Server(tmp_path, name)
    server.store_unnamed_label(values)
    assert server.get_region_codes(name) == {"a": expected}


@pytest.mark.parametrize(
    ("values", "info", "message"),
    [
        ([0, 2, 2, 0], {}, "valid both as class indices and as the model's label codes"),
        ([0, 1, 2, 3], {}, "undeclared"),
        ([0, 2, 3, 0], {"label_info": [{"name": "myocardium", "idx": 1}, {"name": "left ventricle", "idx": 2}]}, "3"),
    ],
)
def test_ambiguous_label_is_refused(values, info, message, tmp_path):
    server = Server(tmp_path, CARDIAC)
    server.store_unnamed_label(values, info)
    with pytest.raises(InputError, match=f"a.nii.gz.*{message}"):
        server.build_cases(CARDIAC)


def test_idx_is_used_for_a_client_that_does_not_number_by_position(tmp_path):
    server = Server(tmp_path, CARDIAC)
    label_info = [{"name": "myocardium", "idx": 2}, {"name": "left ventricle", "idx": 1}]
    server.store_unnamed_label([0, 1, 2, 0], {"label_info": label_info})
    assert server.get_region_codes(CARDIAC) == {"a": [0, 3, 2, 0]}


def test_unlabeled_cases_come_from_the_datastore_and_not_from_a_link_target(tmp_path):
    server = Server(tmp_path, LIVER)
    for index in range(5):
        server.submit(f"labeled_{index}", {"liver": 1})
    server.datastore.add_study(shutil.copy(server.ct, tmp_path / "other.nii.gz"), "unlabeled")
    server.datastore.add_study(server.ct, "._hidden")
    server.datastore.add_study(save_2d_image(tmp_path / "photo.png", REGIONS[0].astype(np.uint8)), "photo")
    cases = server.build_cases(LIVER, validation_count=1)
    assert [case.image for case in cases.unlabeled] == [(tmp_path / "other.nii.gz",)]
    assert (len(cases.training), [case.name for case in cases.validation]) == (4, ["labeled_4"])


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_label_of_a_rotated_jpeg_is_converted_to_the_upright_grid(orientation, tmp_path):
    server, exif = Server(tmp_path, "cscada_coronary_xa"), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = save_2d_image(tmp_path / "a.JPG", np.pad(np.full((8, 16), 255, np.uint8), [(0, 16), (8, 16)]), exif=exif)
    server.datastore.add_study(path, "a", {"vessel": sitk.GetArrayFromImage(sitk.ReadImage(path)) > 127})
    expected = np.array(ImageOps.exif_transpose(Image.open(path))) > 127
    np.testing.assert_array_equal(load_array(server.build_cases("cscada_coronary_xa").training[0].label), expected)

    save_2d_image(server.datastore.get_label_path("a", ".png"), expected.astype(np.uint8))  # a proposal of 0.3.0
    server.datastore.record_label("a", ".png", {})
    if orientation == 3:  # both grids have the same size
        with pytest.raises(InputError, match="EXIF orientation"):
            server.build_cases("cscada_coronary_xa")
    else:
        np.testing.assert_array_equal(load_array(server.build_cases("cscada_coronary_xa").training[0].label), expected)
