"""The commands of ``monai.bundle`` on every shipped bundle and on a trained one."""

import json
import shutil
import sys

import monai.bundle
import pytest
import torch

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.files import METADATA, load_plan_and_network
from leanseg.bundle.inference_json import INFERENCE_JSON, INFERENCE_YAML, build_inference_json
from tests.helpers import BUNDLES, PHANTOMS, get_monai_arguments, read_csv_rows, run_python, save_json

TRAINED = "cfcn_liver_ct"


def require_types(**types):
    properties = {name: {"type": value} if isinstance(value, str) else value for name, value in types.items()}
    return {"type": "object", "required": list(types), "properties": properties}


# A substitute for the schema that the metadata names, which cannot be downloaded offline. It has that schema's required
# keys and types, and the bundle specification's rule that channel_def is indexed by channel.
TENSOR_SCHEMA = require_types(
    **dict.fromkeys(("type", "format", "dtype"), "string"),
    num_channels="integer",
    is_patch_data="boolean",
    spatial_shape={"type": "array", "items": {"type": ["integer", "string"]}},
    value_range={"type": "array", "items": {"type": "number"}},
    channel_def={"type": "object", "propertyNames": {"pattern": r"^\d+$"}},
)
METADATA_SCHEMA = require_types(
    **dict.fromkeys(("schema", "version", "monai_version", "pytorch_version", "numpy_version"), "string"),
    **dict.fromkeys(("task", "description", "authors", "copyright"), "string"),
    required_packages_version="object",
    network_data_format=require_types(
        inputs=require_types(image=TENSOR_SCHEMA), outputs=require_types(pred=TENSOR_SCHEMA)
    ),
)


@pytest.fixture(params=[*BUNDLES, "trained"])
def root(request, get_trained_bundle, monkeypatch):
    """A bundle directory. A trained bundle's copy of the package is unloaded afterwards."""
    monkeypatch.setattr(sys, "path", [sys.path[0], *sys.path])  # earlier runs leave their bundle at index 1
    yield get_trained_bundle(TRAINED) if request.param == "trained" else find_bundle(request.param)
    for name in [name for name in sys.modules if name.split(".")[0] == "scripts"]:
        del sys.modules[name]


@torch.no_grad()
def assert_same_logits(network, root):
    plan, expected_network = load_plan_and_network(root)
    image = torch.rand(1, plan.in_channels, *plan.patch)
    torch.testing.assert_close(network.eval()(image), expected_network(image), atol=1e-4, rtol=1e-4)


def test_load_returns_the_trained_network_from_another_bundle_directory(root, monkeypatch):
    monkeypatch.chdir(find_bundle("prs2_gland_histology"))
    assert (root / INFERENCE_JSON).read_text() == build_inference_json(is_vendored=(root / "scripts").is_dir())
    network = monai.bundle.load(root.name, bundle_dir=root.parent, workflow_type="inference", device="cpu")
    assert_same_logits(network, root)


def test_export_and_verification(root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    monai.bundle.ckpt_export("network_def", str(tmp_path / "model.ts"), config_file=INFERENCE_YAML, use_trace=True)
    assert_same_logits(torch.jit.load(tmp_path / "model.ts"), root)
    monai.bundle.verify_net_in_out("network_def", METADATA, INFERENCE_YAML, "cpu")
    monai.bundle.verify_metadata(METADATA, save_json(tmp_path / "schema.json", METADATA_SCHEMA))
    data_format = json.loads((root / METADATA).read_bytes())["network_data_format"]
    for tensor in (data_format["inputs"]["image"], data_format["outputs"]["pred"]):
        assert list(tensor["channel_def"]) == [str(index) for index in range(tensor["num_channels"])]


def test_train_and_evaluate_configs_merge(root, phantoms, tmp_path):
    data = phantoms[PHANTOMS[root.name]]
    image, label = (min((data / name).iterdir()) for name in ("imagesTs", "labelsTs"))
    classes = load_plan_and_network(root)[0].classes
    labels = {0: "background", 1: classes.names[1], 2: classes.names[1]}
    datalist = {"labels": labels, "instances": classes.instances, "test": [{"image": str(image), "label": str(label)}]}
    monai.bundle.run(
        config_file=[str(root / "configs" / name) for name in ("train.yaml", "evaluate.yaml")],
        datalist=str(save_json(tmp_path / "list.json", datalist)),
        output_dir=str(tmp_path / "scores"),
    )
    assert [row["class"] for row in read_csv_rows(tmp_path / "scores/cases.csv")] == list(classes.names[1:])


def test_inference_json_runs_from_the_command_line(get_trained_bundle, phantoms, tmp_path):
    root = shutil.copytree(get_trained_bundle(TRAINED), tmp_path / "bundle")
    with (root / INFERENCE_YAML).open("a") as stream:
        stream.write("postprocessing: {_target_: LabelFilterd, keys: pred, applied_labels: [2]}\n")
    settings = {"input": phantoms["abdomen"] / "imagesTs/phantom_05.nii.gz", "output_dir": "masks"}
    process = run_python(*get_monai_arguments("inference", root / INFERENCE_JSON, **settings), cwd=tmp_path)
    assert process.returncode == 0, process.stderr[-2000:]
    assert [float(row["volume_ml"]) > 0 for row in read_csv_rows(tmp_path / "masks/volumes.csv")] == [False, True]
    with pytest.raises(SystemExit, match="From Python, run"):
        monai.bundle.run(config_file=str(find_bundle(TRAINED) / INFERENCE_JSON))
