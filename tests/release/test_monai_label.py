"""The real MONAI Label server with the shipped bundles, driven over HTTP as the 3D Slicer module drives it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from PIL import ExifTags, Image
from scipy import ndimage

from leanseg import suggest_samples
from leanseg.bundle.adapters.monai_label.datastore import PROPOSAL_KEY
from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.files import CARD, PLAN, RELEASED, load_plan, load_predictor
from leanseg.commands.label.environment import get_default_environment
from leanseg.data.phantoms import write_phantoms
from leanseg.io import read_image
from tests.bundle.adapters.monai_label.slicer import export_segments, import_segments
from tests.bundle.shipped import TEST_SCANS
from tests.helpers import BUNDLES, assert_same_weights, compute_dice, find_free_port, load_weights, save_2d_image

pytestmark = pytest.mark.skipif(not get_default_environment().exists(), reason="run 'leanseg label --install' first")
LIVER, CARDIAC, GLANDS, CORONARY = "cfcn_liver_ct", "cscada_cardiac_mr", "prs2_gland_histology", "cscada_coronary_xa"
HIPPOCAMPUS = "convcaps_hippocampus_mr"


def wait_until(get_result, timeout=300):
    deadline = time.monotonic() + timeout
    while not (result := get_result()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return result


def encode_form(params, label_path=None):
    fields = [b'name="params"\r\n\r\n' + json.dumps(params).encode()]
    if label_path:
        fields.append(f'name="label"; filename="{label_path.name}"\r\n\r\n'.encode() + label_path.read_bytes())
    body = b"".join(b"--boundary\r\nContent-Disposition: form-data; " + field + b"\r\n" for field in fields)
    return {"data": body + b"--boundary--\r\n", "headers": {"Content-Type": "multipart/form-data; boundary=boundary"}}


def get_default_options(task_info):
    return {key: value[0] if isinstance(value, list) else value for key, value in task_info["config"].items()}


class SlicerClient:
    """Sends the module's requests. By default, a study's ID is the name of the model that it suits."""

    def __init__(self, directory, port):
        self.directory, self.url = directory, f"http://127.0.0.1:{port}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send_request(self, path, **options):
        with self.opener.open(urllib.request.Request(self.url + path, **options), timeout=120) as response:
            return response.read()

    def get_json(self, path):
        return json.loads(self.send_request(path))

    def get_image_path(self, name):
        return next(self.directory.glob(f"studies/{name}.*")).resolve()

    def post_json(self, path, params):
        body = json.dumps(params).encode()
        return json.loads(self.send_request(path, data=body, headers={"Content-Type": "application/json"}))

    def request_next_sample(self):
        return self.post_json(f"/activelearning/{next(iter(self.get_json('/info/')['strategies']))}", {})

    def request_proposal(self, name, study=None):
        study = study or name
        model_info, path = self.get_json("/info/")["models"][name], self.directory / "proposal.nrrd"
        params = get_default_options(model_info) | {"result_extension": ".nrrd", "result_dtype": "uint8"}
        path.write_bytes(self.send_request(f"/infer/{name}?image={study}&output=image", **encode_form(params)))
        proposal, image = sitk.ReadImage(path), sitk.ReadImage(self.get_image_path(study))
        assert proposal.GetSize() == image.GetSize()
        if image.GetDimension() == 3:
            for get_geometry in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
                np.testing.assert_allclose(get_geometry(proposal), get_geometry(image), atol=1e-3)
        return import_segments(path, model_info["labels"])

    def submit_label(self, name, segments):
        """The module creates an empty segment for each label of each model, and submits them all."""
        segments, path = dict.fromkeys(self.get_json("/info/")["labels"]) | segments, self.directory / "label.nii.gz"
        params = {"label_info": export_segments(segments, self.get_image_path(name), path)}
        self.send_request(f"/datastore/label?image={name}&tag=final", method="PUT", **encode_form(params, path))

    def train_model(self, name, epoch_count=1, timeout=300):
        options = get_default_options(self.get_json("/info/")["trainers"][name])
        assert options["run_id"] == ""
        log_offset = len((self.directory / "server.log").read_text())
        self.post_json(f"/train/{name}", options | {"max_epochs": epoch_count})
        wait_until(lambda: self.get_json("/train/")["status"] not in ("RUNNING", "SUBMITTED"), timeout)
        log = (self.directory / "server.log").read_text()[log_offset:]
        assert self.get_json("/train/")["status"] == "DONE" and log.count("Cases: ") == 1, log[-4000:]
        return log


@contextmanager
def start_server(directory, bundles):
    port = find_free_port()
    command = [
        sys.executable,
        "-m",
        "leanseg",
        "label",
        *map(str, bundles),
        "--studies",
        "studies",
        "--port",
        str(port),
    ]
    with (directory / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log, start_new_session=True)
    client = SlicerClient(directory, port)

    def poll_server():
        assert process.poll() is None
        with suppress(urllib.error.URLError):
            return client.get_json("/info/")

    try:
        wait_until(poll_server)
        yield client
    finally:
        print((directory / "server.log").read_text()[-6000:])
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def copy_and_edit_bundle(name, destination, file_name, pattern, replacement):
    path = shutil.copytree(find_bundle(name), destination) / file_name
    text, match_count = re.subn(pattern, replacement, path.read_text("utf-8"))
    assert match_count == 1
    path.write_text(text, "utf-8")
    return destination


def assert_proposal_equals_prediction(client, name, bundle):
    segments, predictor = client.request_proposal(name), load_predictor(bundle, "cpu")
    classes, expected = predictor.plan.classes, predictor(read_image(client.get_image_path(name))).mask
    assert list(segments) == list(classes.names[1:])
    if name == CORONARY:  # stored rotated by 90 degrees counterclockwise
        expected = np.rot90(expected, axes=(1, 2))
    if classes.instances:
        assert ndimage.label(segments["gland"], np.ones((3, 3)))[1] == expected.max() > 1
        assert np.mean(segments["gland"] == (expected[0] > 0)) > 0.99
    else:
        for mask, code in zip(segments.values(), classes.output_codes[1:], strict=True):
            assert np.array_equal(mask.reshape(expected.shape), expected == code), name
    return segments


def test_annotation_workflow(public_data_directory, tmp_path):
    studies, served = tmp_path / "studies", tmp_path / "leanseg-label/model"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name, relative_path in TEST_SCANS.items():
        source = public_data_directory / relative_path
        studies.mkdir(exist_ok=True)
        if name == CORONARY:
            save_2d_image(studies / f"{name}.JPG", np.rot90(Image.open(source).convert("L"))[:480], exif=exif)
        else:
            (studies / f"{name}{''.join(source.suffixes).replace('.jpg', '.jpeg')}").symlink_to(source)
    label_filter = "transforms: [{_target_: LabelFilterd, keys: pred, applied_labels: [1]}]"
    bundles = {name: name for name in BUNDLES}
    for name, source_name, *edit in (  # small patches make the 50 steps of an epoch fast
        (CARDIAC, CARDIAC, PLAN, r'"patch":\[[^]]+]', '"patch":[64,64]'),
        (HIPPOCAMPUS, HIPPOCAMPUS, "configs/inference.yaml", r"transforms: \[]", label_filter),
        ("untrained", CORONARY, "configs/train.yaml", r"\bpatch: \d+", "patch: 32"),
    ):
        bundles[name] = copy_and_edit_bundle(source_name, tmp_path / name, *edit)
    shutil.rmtree(tmp_path / "untrained/models")

    with start_server(tmp_path, bundles.values()) as client:
        info = client.get_json("/info/")
        assert set(info["models"]) == set(client.get_json("/datastore/?output=all")["objects"]) == set(BUNDLES)
        assert set(info["trainers"]) == {*BUNDLES, "untrained"}
        assert info["models"][LIVER]["labels"] == {"liver": 1}

        assert client.send_request("/datastore/", headers={"Origin": client.url})
        for headers, status in (({"Origin": "http://other.invalid"}, "403"), ({"Host": "other.invalid"}, "400")):
            with pytest.raises(urllib.error.HTTPError, match=status):
                client.send_request("/datastore/", headers=headers)

        assert [mask.any() for mask in client.request_proposal(HIPPOCAMPUS).values()] == [True, False]
        proposals = {
            name: assert_proposal_equals_prediction(client, name, bundles[name])
            for name in BUNDLES
            if name != HIPPOCAMPUS
        }
        assert all(mask.any() for segments in proposals.values() for mask in segments.values())

        for name in (LIVER, CARDIAC):
            client.submit_label(name, proposals[name])
        client.submit_label(CORONARY, {"artery": proposals[CORONARY]["vessel"]})
        with (served / CARDIAC / CARD).open("a") as card:
            card.write("\n## Site notes\n\nFor scanner 2.\n")
        assert "Cases: 1 training, 2 unlabel" in client.train_model(CARDIAC)
        assert_same_weights(torch.load(served / CARDIAC / RELEASED), load_weights(find_bundle(CARDIAC)))
        assert load_plan(served / CARDIAC).classes.codes == ((0,), (2,), (3,))
        assert "For scanner 2." in (served / CARDIAC / CARD).read_text()
        for class_name, mask in assert_proposal_equals_prediction(client, CARDIAC, served / CARDIAC).items():
            assert 0.7 < compute_dice(mask, proposals[CARDIAC][class_name]) < 1

        assert "Cases: 1 training, 2 unlabel" in client.train_model("untrained")
        assert load_plan(served / "untrained").classes.names == ("background", "artery")


def test_annotation_from_no_labels(tmp_path):
    data, studies, name = tmp_path / "data", tmp_path / "studies", "c2fcn_abdomen_mr"
    write_phantoms(data, "abdomen", labeled_count=4, unlabeled_count=0, test_count=0, shape=(16, 32, 32))
    shutil.copytree(data / "imagesTr", studies)
    suggest_samples("auto", studies, tmp_path / "suggestions", count=1)
    structures = ["Large Organ", "small_organ"]

    with start_server(tmp_path, ["auto", "--structures", ",".join(structures)]) as client:
        info = client.get_json("/info/")
        assert (info["labels"], info["models"], list(info["trainers"]), info["scoring"]) == (structures, {}, [name], {})
        assert f"auto chose the method of {name}, because" in (tmp_path / "server.log").read_text()
        samples = [client.request_next_sample() for _ in range(2)]
        assert samples[0]["id"] in (tmp_path / "suggestions/suggestions.csv").read_text()
        with pytest.raises(urllib.error.HTTPError, match="409") as error:
            client.send_request(f"/infer/{name}?image={samples[0]['id']}&output=image", **encode_form({}))
        assert b"has not been trained yet" in error.value.read()

        def read_reference(study):
            label = sitk.GetArrayFromImage(sitk.ReadImage(data / "labelsTr" / f"{study}.nii.gz"))
            return {structure: label == code for structure, code in zip(structures, np.unique(label)[1:], strict=True)}

        for sample in samples:
            assert sample["axis"] == "k" and sample["PatientID"].startswith(f"{sample['id']} (outline S = ")
            reference = read_reference(sample["id"])
            central_slice = reference["small_organ"].sum((1, 2)).argmax()
            is_outlined = np.isin(np.arange(16), [*sample["slices"], central_slice])[:, None, None]
            client.submit_label(sample["id"], {key: mask & is_outlined for key, mask in reference.items()})
        client.train_model(name, epoch_count=2)

        assert list(client.get_json("/info/")["models"][name]["labels"]) == structures
        offered = [client.request_next_sample()["id"] for _ in range(3)]
        assert len({*offered, *(sample["id"] for sample in samples)}) == 4 and offered[0] == offered[2]
        proposal = client.request_proposal(name, offered[0])
        assert compute_dice(proposal["Large Organ"], read_reference(offered[0])["Large Organ"]) > 0.6
        assert client.get_json("/datastore/?output=all")["objects"][offered[0]]["image"]["info"][PROPOSAL_KEY]
