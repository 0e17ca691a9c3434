"""Packing and exporting a bundle, and predicting with the zip."""

import json
import os
import pickle
import shutil
import socket
import zipfile

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch

from leanseg.bundle import load_predictor
from leanseg.bundle.archive import write_zip
from leanseg.commands.evaluate import evaluate_model
from leanseg.commands.export import export_onnx
from leanseg.commands.pack import pack_bundle
from leanseg.commands.predict import predict_masks
from leanseg.data import find_cases
from leanseg.data.phantoms import make_abdomen_phantom
from leanseg.engine import Predictor
from leanseg.errors import InputError
from tests.helpers import (
    BUNDLES,
    PHANTOMS,
    load_array,
    load_weights,
    make_oblique_affine,
    read_csv_rows,
    save_json,
    save_series,
    save_volume,
    train_briefly,
)

CFCN = "cfcn_liver_ct"


def test_the_zip_contains_no_patient_identifier(get_trained_bundle, tmp_path):
    identifier, cases = "Zyxwv", []
    root = tmp_path / f"{identifier} study"
    for index in range(5):
        image, label = make_abdomen_phantom(np.random.default_rng(index), (8, 32, 32))
        save_series(root / f"{identifier}{index}", image.T, name=f"{identifier}^Ann", PatientID=identifier)
        save_volume(root / f"{identifier}{index}.nii", label.T)
        cases.append(
            {"image": f"{identifier}{index}", "label": f"{identifier}{index}.nii", "patient": f"{identifier}-{index}"}
        )
    data = save_json(root / f"{identifier}.json", {"name": identifier, "description": identifier, "training": cases})
    parent = shutil.copytree(get_trained_bundle(CFCN), root / f"{identifier} parent")
    train_briefly(CFCN, data, run := root / f"{identifier} run", init_from=parent)
    evaluate_model(run, data, run / "scores")
    predict_masks(run, root / f"{identifier}0", run / "docs")
    with (run / "configs/inference.yaml").open("a") as config:
        config.write(f"# try it on {identifier}\ninput: {root}\n")
    assert identifier in (run / "training/split.json").read_text()

    pack_bundle(run, tmp_path / "model.zip", terms="Five phantoms, CC0", scores=run / "scores")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    for private_text in (identifier.lower(), str(tmp_path).lower()):
        assert [
            name for name, data in contents.items() if private_text.encode() in (name.encode() + data).lower()
        ] == []
    assert not [name for name in contents if name.endswith((".png", ".csv", ".log"))]
    assert not [name for name in contents if name.startswith(f"{CFCN}/training/")]
    assert not [name for name in contents if "/." in name or "evaluation.json" in name]
    card = contents[f"{CFCN}/docs/README.md"].decode()
    assert all(
        text in card
        for text in (
            "not a medical device",
            "Five phantoms, CC0",
            "From `leanseg evaluate`",
            "not test scores",
            "## Limits",
        )
    )


def test_the_zip_predicts_without_running_its_code_or_using_the_network(
    get_trained_bundle, phantoms, tmp_path, monkeypatch
):
    scans, marker = phantoms["abdomen"] / "imagesTs", tmp_path / "ran"
    received = shutil.copytree(get_trained_bundle(CFCN), tmp_path / "received")
    for file in ("scripts/__init__.py", "scripts/leanseg/__init__.py"):
        (received / file).write_text(f"open({str(marker)!r}, 'w')")
    (received / "configs/inference.yaml").write_text(f"run: $open({str(marker)!r}, 'w')")
    write_zip(received, "received", tmp_path / "received.zip")
    pack_bundle(get_trained_bundle(CFCN), tmp_path / "packed.zip")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("prediction used the network"))
    expected = predict_masks(get_trained_bundle(CFCN), scans, tmp_path / "expected").masks
    for bundle in (received, tmp_path / "received.zip", tmp_path / "packed.zip"):
        assert np.array_equal(
            load_array(predict_masks(bundle, scans, tmp_path / "out").masks[0]), load_array(expected[0])
        )
    assert not marker.exists()


def test_a_zip_can_be_fine_tuned(get_trained_bundle, phantoms, tmp_path):
    pack_bundle(get_trained_bundle(CFCN), zip_path := tmp_path / "model.zip")
    train_briefly(str(zip_path), phantoms["abdomen"], tmp_path / "run", init_from=zip_path, learning_rate=1e-5)
    assert evaluate_model(tmp_path / "run", phantoms["abdomen"], tmp_path / "scores").tables["summary"][0]["dice"] > 0.8


@pytest.fixture(scope="module")
def packed_zip(tmp_path_factory):
    return pack_bundle(CFCN, tmp_path_factory.mktemp("packed") / "model.zip").path


def test_an_existing_zip_is_kept_and_a_truncated_one_is_refused(packed_zip, tmp_path):
    with pytest.raises(InputError, match="already exists"):
        pack_bundle(CFCN, packed_zip)
    (tmp_path / "truncated.zip").write_bytes(packed_zip.read_bytes()[:-5000])
    with pytest.raises(InputError, match="damaged"):
        load_predictor(tmp_path / "truncated.zip")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("models/plan.json", "{}", r"plan\.json has changed"),
        ("docs/README.md", None, r"README\.md has changed"),
        ("SHA256SUMS", None, "has no SHA256SUMS"),
        ("SHA256SUMS", "", "is not listed in SHA256SUMS"),
        ("models/model.json", "{}", r"model\.json is not listed"),
    ],
)
def test_a_zip_that_fails_verification_is_refused(name, content, message, packed_zip, tmp_path):
    with zipfile.ZipFile(packed_zip) as original, zipfile.ZipFile(tmp_path / "changed.zip", "w") as changed:
        contents = {member: original.read(member) for member in original.namelist()} | {f"{CFCN}/{name}": content}
        for member, data in contents.items():
            if data is not None:
                changed.writestr(member, data)
    with pytest.raises(InputError, match=message):
        load_predictor(tmp_path / "changed.zip")


@pytest.mark.parametrize("defect", ["prefixed", "missing", "object", "nan"])
def test_weights_load_strictly_and_without_unpickling(defect, get_trained_bundle, tmp_path):
    run = shutil.copytree(get_trained_bundle(CFCN), tmp_path / "run")
    state = load_weights(run)
    defective_states = {
        "prefixed": {f"student.{name}": value for name, value in state.items()},
        "missing": dict(list(state.items())[1:]),
        "object": state | {"extra": pickle.PickleError()},
        "nan": state | {"head.0.bias": state["head.0.bias"] * np.nan},
    }
    torch.save(defective_states[defect], run / "models/model.pt")
    with pytest.raises(InputError, match=r"model\.pt"):
        load_predictor(run)


def test_a_dicom_seg_references_its_series_and_equals_the_mask_in_patient_space(get_trained_bundle, tmp_path):
    affine = make_oblique_affine((-3.5, -3.4, 7), (5, -4, 8))
    files = save_series(
        tmp_path / "series",
        make_abdomen_phantom(np.random.default_rng(9), (16, 40, 48))[0].T,
        affine,
        name="Müller^Ann",
        SpecificCharacterSet="ISO_IR 100",
    )
    (path,) = predict_masks(get_trained_bundle(CFCN), tmp_path / "series", tmp_path / "out").masks
    mask, seg = nib.load(path), highdicom.seg.segread(tmp_path / "out/series_seg.dcm")
    sources = [pydicom.dcmread(file) for file in files]
    assert {uid for *_, uid in seg.get_source_image_uids()} == {source.SOPInstanceUID for source in sources}
    assert (seg.StudyInstanceUID, seg.PatientName) == (sources[0].StudyInstanceUID, "Müller^Ann")
    assert [segment.SegmentLabel for segment in seg.SegmentSequence] == ["large organ", "small organ"]

    volume = seg.get_volume(combine_segments=True)
    voxels = np.argwhere(volume.array)
    indices = nib.affines.apply_affine(np.linalg.inv(mask.affine) @ np.diag([-1, -1, 1, 1]) @ volume.affine, voxels)
    assert abs(indices - indices.round()).max() < 0.01 and len(voxels) == np.count_nonzero(load_array(path)) > 1000
    assert np.array_equal(load_array(path)[tuple(indices.round().astype(int).T)], volume.array[tuple(voxels.T)])

    rows = read_csv_rows(tmp_path / "out/volumes.csv")
    assert float(rows[1]["volume_ml"]) == pytest.approx((load_array(path) == 2).sum() * 3.5 * 3.4 * 7 / 1000, rel=1e-4)


def test_a_real_anonymized_series_gives_a_dicom_seg(public_data_directory, get_trained_bundle, tmp_path):
    (path,) = predict_masks(
        get_trained_bundle(CFCN), public_data_directory / "liver_ct_hu/dicom/CT/3/DICOM_anon", tmp_path
    ).masks
    assert highdicom.seg.segread(tmp_path / "DICOM_anon_seg.dcm").pixel_array.sum() == np.count_nonzero(
        load_array(path)
    )


@pytest.mark.parametrize("name", BUNDLES[:-1])
def test_onnx_masks_match_pytorchs(name, get_trained_bundle, phantoms, tmp_path):
    export_onnx(get_trained_bundle(name), tmp_path / "model.onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")

    class OnnxNetwork(torch.nn.Module):
        def forward(self, image):
            return torch.from_numpy(session.run(["logits"], {"image": image.numpy()})[0])

    predictor, (scan, _) = (
        load_predictor(get_trained_bundle(name), "cpu"),
        find_cases(phantoms[PHANTOMS[name]]).test[0].read(),
    )
    assert (Predictor(predictor.plan, OnnxNetwork())(scan).mask == predictor(scan).mask).mean() > 0.9999
    description = json.loads((tmp_path / "model.json").read_text())
    assert description["plan"] == predictor.plan.model_dump(mode="json") and len(description["preprocessing"]) >= 4
    assert description["channel_names"] == list(predictor.plan.channel_names)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
