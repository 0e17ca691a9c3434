"""Run the bundles with MONAI's runner and tools."""

import json
import shutil
import sys
from importlib.machinery import ModuleSpec

import numpy as np
import pytest
from monai.bundle import create_workflow, run, verify_net_in_out

from leanseg.bundle import LoadScand, PlanInferer, load_network
from leanseg.bundle.catalog import find_bundle, get_shipped_bundles
from leanseg.commands.predict import predict_masks
from leanseg.errors import InputError
from tests.helpers import (
    BUNDLES,
    PHANTOMS,
    assert_same_weights,
    get_monai_arguments,
    get_small_overrides,
    load_array,
    load_weights,
    run_python,
    train_briefly,
)

CFCN = "cfcn_liver_ct"
TRAIN = find_bundle(CFCN) / "configs/train.yaml"
ZOO_FIELDS = (
    *("schema", "version", "changelog", "monai_version", "pytorch_version", "numpy_version", "name", "task"),
    *("required_packages_version", "description", "authors", "copyright", "network_data_format"),
)


@pytest.fixture(autouse=True)
def _isolate_imports(monkeypatch):
    """Unload a bundle's copy of the package after each test."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in [name for name in sys.modules if name.split(".")[0] == "scripts"]:
        del sys.modules[name]


def test_the_three_commands_from_another_directory_without_simpleitk_or_itk(phantoms, tmp_path):
    script = "import sys; sys.modules.update(SimpleITK=None, itk=None)\n"
    script += "import runpy; runpy.run_module('monai.bundle', run_name='__main__')"
    data = phantoms["abdomen"]
    for run_id, config, settings in (
        (
            "training",
            TRAIN,
            get_small_overrides(CFCN) | {"dataset_dir": data, "output_dir": 2024, "max_steps": 3, "amp": "false"},
        ),
        ("evaluation", "2024/configs/evaluate.yaml", {"dataset_dir": data, "output_dir": "scores"}),
        ("inference", "2024/configs/inference.yaml", {"input": data / "imagesTs", "output_dir": "masks"}),
    ):
        process = run_python("-c", script, *get_monai_arguments(run_id, config, **settings)[2:], cwd=tmp_path)
        assert process.returncode == 0, process.stderr[-2000:]
    train_briefly(CFCN, data, tmp_path / "direct", amp=False)
    assert_same_weights(load_weights(tmp_path / "2024"), load_weights(tmp_path / "direct"))
    for path in predict_masks(tmp_path / "direct", data / "imagesTs", tmp_path / "expected").masks:
        assert np.array_equal(load_array(tmp_path / "masks" / path.name), load_array(path))
    assert "hd95_mm" in (tmp_path / "scores/summary.csv").read_text()


def test_user_error_is_the_last_line(tmp_path):
    process = run_python(*get_monai_arguments("training", TRAIN, max_minuts=1), cwd=tmp_path)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert process.stderr.splitlines()[-1] == "leanseg: Unknown setting 'max_minuts'. Did you mean 'max_minutes'?"


def test_stray_word_on_the_command_line_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", ModuleSpec("monai.bundle.__main__", None))
    monkeypatch.setattr(sys, "argv", ["monai.bundle", "run", "training", "--output_dir", "my", "results"])
    with pytest.raises(SystemExit, match="'results' belongs to no setting"):
        run("training", "results", config_file=str(TRAIN), output_dir="my")


@pytest.mark.parametrize("run_id", ["training", "run"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"planner#resolutoin": 9}, "Did you mean 'planner#resolution'"),
        ({"train#trainer#max_epoch": 9}, "Did you mean 'train#trainer#max_epochs'"),
        ({"variant": "basline"}, "Did you mean 'baseline'"),
        ({"pairs#gaps": [1, 2, 9]}, "evenly spaced"),
        ({"datalist": "also.json"}, "only one of --dataset_dir or --datalist"),
    ],
)
def test_invalid_settings_are_refused(run_id, settings, message, phantoms, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run(
            run_id,
            config_file=str(TRAIN),
            dataset_dir=str(phantoms["abdomen"]),
            output_dir=str(tmp_path / "run"),
            **settings,
        )
    assert not (tmp_path / "run").exists()


def test_the_paper_overlay_is_recorded_in_the_new_bundle(phantoms, tmp_path):
    configs = [str(find_bundle("cscada_cardiac_mr") / "configs" / name) for name in ("train.yaml", "paper.yaml")]
    run(
        "training",
        config_file=configs,
        dataset_dir=str(phantoms["abdomen"]),
        output_dir=str(tmp_path / "run"),
        max_steps=1,
    )
    assert json.loads((tmp_path / "run/models/plan.json").read_text())["network"]["args"]["head_width"] == 16
    assert "step_every: 637" in (tmp_path / "run/configs/train.yaml").read_text()


@pytest.mark.parametrize("config", ["inference.yaml", "evaluate.yaml"])
def test_a_bundle_without_weights_is_refused(config, phantoms, tmp_path):
    untrained = shutil.copytree(find_bundle(CFCN), tmp_path / "untrained", ignore=shutil.ignore_patterns("models"))
    with pytest.raises(SystemExit, match="no trained weights"):
        run(
            config_file=str(untrained / "configs" / config),
            dataset_dir=str(phantoms["abdomen"]),
            output_dir=str(tmp_path),
        )


def test_the_inferer_refuses_an_untrained_network(phantoms, tmp_path):
    untrained = shutil.copytree(find_bundle(CFCN), tmp_path / "untrained", ignore=shutil.ignore_patterns("models"))
    image = LoadScand("image")({"image": phantoms["abdomen"] / "imagesTs/phantom_05.nii.gz"})["image"]
    with pytest.raises(InputError, match="no trained weights"):
        PlanInferer(untrained)(image[None], load_network(untrained))


@pytest.mark.parametrize("name", BUNDLES)
def test_shipped_and_trained_bundles_meet_the_zoos_rules(name, get_trained_bundle):
    for root in (find_bundle(name), get_trained_bundle(name)):
        metadata = json.loads((root / "configs/metadata.json").read_text())
        assert set(ZOO_FIELDS) <= set(metadata) and metadata["version"] in metadata["changelog"]
        assert (root / "LICENSE").is_file() and (root / "docs/README.md").is_file()
        for kind, config in (("train", "train.yaml"), ("infer", "inference.yaml")):
            workflow = create_workflow(
                config_file=str(root / "configs" / config), workflow_type=kind, bundle_root=str(root)
            )
            assert workflow.check_properties() == []
        verify_net_in_out(
            "network_def",
            str(root / "configs/metadata.json"),
            str(root / "configs/inference.yaml"),
            "cpu",
            bundle_root=str(root),
        )


def test_the_inference_parts_equal_the_command(get_trained_bundle, phantoms, tmp_path):
    name = CFCN
    scan = min((phantoms[PHANTOMS[name]] / "imagesTs").iterdir())
    config = get_trained_bundle(name) / "configs/inference.yaml"
    workflow = create_workflow(
        config_file=str(config), workflow_type="infer", bundle_root=str(get_trained_bundle(name))
    )
    network = workflow.network_def
    mask = workflow.inferer(workflow.preprocessing({"image": scan})["image"][None], network)[0].numpy()
    expected = load_array(*predict_masks(get_trained_bundle(name), scan, tmp_path).masks)
    assert np.array_equal(mask, expected.T if mask.ndim == 2 else expected)


def test_files_that_every_bundle_shares_are_the_same():
    assert sorted(get_shipped_bundles()) == sorted(BUNDLES)
    for name in ("configs/inference.yaml", "configs/evaluate.yaml", "configs/logging.conf", "LICENSE"):
        assert len({(root / name).read_bytes() for root in get_shipped_bundles().values()}) == 1
