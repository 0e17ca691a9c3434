"""Data set validation, the split and the plan."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from leanseg.data import Plan, Planner, find_cases
from leanseg.data.phantoms import make_abdomen_phantom, write_phantoms
from leanseg.data.planning.fingerprint import analyze_dataset
from leanseg.data.planning.folds import make_folds
from leanseg.data.planning.planner import check_cases_fit_plan
from leanseg.data.planning.split import describe_patient_count, split_cases
from leanseg.errors import InputError
from tests.helpers import make_oblique_affine, reorient_array, save_2d_image, save_json, save_series, save_volume


def write_abdomen_cases(root, *transforms, affine=None):
    affine = make_oblique_affine((2, 2, 6), (0, 0, 0)) if affine is None else affine
    for number, transform in enumerate(transforms):
        image, label = make_abdomen_phantom(np.random.default_rng(number), (12, 40, 60))
        save_volume(root / f"images/{number}.nii", transform(image.T.astype(np.float32)), affine)
        save_volume(root / f"labels/{number}.nii", label.T, affine)
    return find_cases(root)


def create_plan(cases, **options):
    dataset = analyze_dataset(cases)
    plan = Planner(**options).create_plan(dataset.fingerprints["training"], dataset.classes, cases.modality)
    check_cases_fit_plan(plan, dataset.fingerprints["training"])
    return plan


def keep_image(image):
    return image


def test_all_errors_are_listed_at_once(tmp_path):
    write_abdomen_cases(
        tmp_path,
        keep_image,
        keep_image,
        keep_image,
        lambda image: 0 * image,
        lambda image: np.stack([image] * 3, -1),
        keep_image,
        keep_image,
    )
    (tmp_path / "images/0.nii").write_text("damaged")
    save_volume(tmp_path / "labels/1.nii", np.ones((3, 3, 3), np.uint8))
    save_2d_image(tmp_path / "labels/9.png", np.ones((3, 3), np.uint8))
    errors = list(dict.fromkeys(analyze_dataset(find_cases(tmp_path)).errors))
    causes = ["no image of this name", "cannot be read", "not on the grid", "blank", "3 channels"]
    assert len(errors) == 5 and all(cause in error for cause, error in zip(causes, errors, strict=True))


@pytest.mark.parametrize("scored", ["validation", "test"])
@pytest.mark.parametrize("section", ["training", "unlabeled", "source"])
def test_a_scored_image_is_detected_in_any_other_section_even_as_a_reoriented_copy(tmp_path, section, scored):
    cases = write_abdomen_cases(tmp_path, keep_image, keep_image)
    held_out = cases.training.pop()
    original = nib.load(held_out.image[0])
    copy = save_volume(tmp_path / "copy.nii.gz", *reorient_array(original.get_fdata(), original.affine))
    getattr(cases, scored).append(held_out)
    getattr(cases, section).append(replace(held_out, image=(copy,)))
    (error,) = analyze_dataset(cases).errors
    assert "copy.nii.gz" in error and f"also the {scored} case" in error


def test_a_scored_patient_is_detected_among_the_unlabeled_but_a_source_has_its_own_numbers(tmp_path):
    cases = write_abdomen_cases(tmp_path, keep_image, keep_image, keep_image)
    other, held_out = (replace(cases.training.pop(), patient="7") for _ in range(2))
    assert not analyze_dataset(replace(cases, test=[held_out], source=[other])).errors
    assert "patient '7'" in analyze_dataset(replace(cases, test=[held_out], unlabeled=[other])).errors[0]


@pytest.mark.parametrize(("patients", "held_out"), [(1, 0), (2, 0), (3, 0), (4, 0), (5, 1), (10, 2)])
def test_the_split_is_by_patient_and_needs_five_patients(tmp_path, patients, held_out):
    cases = find_cases(write_phantoms(tmp_path, "vessels", 2 * patients, patients, 0, shape=(32, 32)))
    for group in (cases.training, cases.unlabeled):
        group[:] = [replace(case, patient=str(number % patients)) for number, case in enumerate(group)]
    dataset = analyze_dataset(cases)
    for seed in range(5):
        split = split_cases(dataset, seed=seed)
        training, validation, unlabeled = (
            {entry.case.patient for entry in group} for group in (split.training, split.validation, split.unlabeled)
        )
        assert len(split.validation) == 2 * held_out and not validation & training and unlabeled == training
        assert split.build_record() == split_cases(dataset, seed=seed).build_record()


def test_the_plan_is_measured_and_round_trips_through_json(tmp_path):
    plan = create_plan(write_abdomen_cases(tmp_path, keep_image, keep_image), resolution=55, context=1)
    assert (plan.spacing_mm, plan.patch, plan.in_channels, plan.plane) == ((6, 2.182, 2.182), (48, 64), 3, "axial")
    assert (
        plan.intensity.name == "HUWindow"
        and -200 < plan.intensity.args["low"] < 0
        and 200 < plan.intensity.args["high"] < 400
    )
    (tmp_path / "plan.json").write_text(plan.to_json())
    assert Plan.load(tmp_path / "plan.json") == plan
    for change, cause in (
        ({"format_version": 99}, "Upgrade leanseg"),
        ({"pach": 1}, "pach"),
        ({"spacing_mm": [1, 0, 1]}, "spacing_mm"),
    ):
        with pytest.raises(InputError, match=cause):
            Plan.load(save_json(tmp_path / "edited.json", plan.model_dump() | change))


def test_sagittal_scans_are_sliced_as_acquired(tmp_path):
    assert (
        create_plan(write_abdomen_cases(tmp_path, keep_image, affine=make_oblique_affine((2, 2, 6), (0, 90, 0)))).plane
        == "sagittal"
    )


def test_mr_gets_percentiles_and_one_rescaled_ct_among_others_is_refused(tmp_path):
    assert (
        create_plan(write_abdomen_cases(tmp_path / "mr", lambda image: image + 1050)).intensity.name
        == "PercentileNormalize"
    )
    with pytest.raises(InputError, match=r"1\.nii: values run from .* Hounsfield"):
        create_plan(write_abdomen_cases(tmp_path / "ct", keep_image, lambda image: (image + 1100) / 2000))


@pytest.mark.parametrize(("padding", "modality"), [(0, "CT"), (-2000, None)])
def test_ct_dataset_without_intercept_is_refused_unless_declared_otherwise(tmp_path, padding, modality):
    write_abdomen_cases(tmp_path, lambda image: np.where(image < -900, padding, image + 1024))
    save_json(tmp_path / "dataset.json", {"modality": modality})
    with pytest.raises(InputError, match="lacks its rescale intercept"):
        create_plan(find_cases(tmp_path))
    save_json(tmp_path / "dataset.json", {"modality": "other"})
    assert create_plan(find_cases(tmp_path)).intensity.name == "PercentileNormalize"


def test_inferred_groups_stay_together_but_are_counted_as_cases(tmp_path):
    rng = np.random.default_rng(0)
    for patient, frame in np.ndindex(5, 3):
        image = rng.integers(255, size=(8, 8), dtype=np.uint8)
        save_2d_image(tmp_path / f"images/patient{patient}_frame{frame}.png", image)
        if frame:
            save_2d_image(tmp_path / f"labels/patient{patient}_frame{frame}.png", (image > 127).astype(np.uint8))
    dataset = analyze_dataset(find_cases(tmp_path))
    split = split_cases(dataset)
    (held_out,) = {entry.case.name[:8] for entry in split.validation}
    assert held_out not in {entry.case.name[:8] for entry in split.training + split.unlabeled}
    assert not split.patients_known and describe_patient_count(split.training) == "8 cases"
    for fold in make_folds(dataset, "loo"):
        (scored,) = fold.scored.values()
        assert len(scored) == 2 and scored[0].name[:8] not in {
            case.name[:8] for case in fold.get_training_cases(1).unlabeled
        }


def test_an_inferred_group_across_an_explicit_split_is_only_a_warning(tmp_path, caplog):
    cases = write_abdomen_cases(tmp_path, keep_image, keep_image)
    first, second = (
        replace(case, image=(case.image[0].rename(tmp_path / f"patient1_frame{case.name}.nii"),))
        for case in cases.training
    )
    dataset = analyze_dataset(replace(cases, training=[first], validation=[second]))
    assert not dataset.errors and not split_cases(dataset).patients_known and "may be of one patient" in caplog.text


@pytest.mark.parametrize(
    ("dicom_ids", "count", "error_count"),
    [
        (["MRN1", "MRN2", "MRN1"], "2 patients", 1),
        (["MRN1", "MRN1", "MRN2"], "2 patients", 0),
        (["MRN1"] * 3, "3 cases", 0),
    ],
)
def test_dicom_ids_identify_patients_unless_they_are_a_placeholder(tmp_path, dicom_ids, count, error_count):
    for number, dicom_id in enumerate(dicom_ids):
        image = np.random.default_rng(number).integers(-1000, 1000, (6, 6, 2))
        save_series(tmp_path / f"images/{number}", image, PatientID=dicom_id)
        save_volume(tmp_path / f"labels/{number}.nii", (image > 0).astype(np.uint8))
    cases = find_cases(tmp_path)
    split = split_cases(analyze_dataset(cases))
    assert describe_patient_count(split.training) == count and "mrn" not in json.dumps(
        split.build_record()
    ).lower().replace(str(tmp_path).lower(), "")
    assert (
        len(analyze_dataset(replace(cases, training=cases.training[:2], test=cases.training[2:])).errors) == error_count
    )
