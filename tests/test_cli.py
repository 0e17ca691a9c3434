import ast
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import leanseg
from leanseg.cli import main
from tests.helpers import BUNDLES, load_array, run_python, save_2d_image, save_json

CFCN = "cfcn_liver_ct"


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("arguments", [["list"], ["--help"], ["train", "--help"]])
def test_list_and_help_do_not_import_torch(arguments):
    process = run_python("-X", "importtime", "-m", "leanseg", *arguments)
    assert process.returncode == 0 and " torch" not in process.stderr and " numpy" not in process.stderr
    assert (
        all(name in process.stdout for name in BUNDLES)
        if arguments == ["list"]
        else "train" in process.stdout + process.stderr
    )


def test_list_on_an_ascii_terminal(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"C\xb2FCN" in run_python("-m", "leanseg", "list").stdout


def test_user_error_is_reported_in_one_line():
    process = run_python("-m", "leanseg", "train", CFCN, "nowhere", "run")
    assert (process.returncode, process.stderr) == (1, "leanseg: nowhere: no such directory or datalist.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train cfcn_liver DATA run", "Did you mean 'cfcn_liver_ct'"),
        ("train cfcn_liver_ct DATA", "missing a required argument: 'run'"),
        ("train cfcn_liver_ct DATA my run", "too many positional"),
        ("train cfcn_liver_ct DATA run --max-step 3", "Did you mean 'max_steps'"),
        ("train cfcn_liver_ct DATA run --patch 3", "Did you mean 'planner#patch'"),
        ("train cfcn_liver_ct DATA run --planer.patch 32", "Did you mean 'planner#patch'"),
        ("train cfcn_liver_ct DATA run --planner.patch 4", "patch"),
        ("train cfcn_liver_ct DATA run --max_minutes five", "max_minutes='five'"),
        ("train cfcn_liver_ct DATA run --max_steps", "max_steps"),
        ("train cfcn_liver_ct DATA run --learning_rate -1", "learning_rate"),
        ("train cfcn_liver_ct DATA run --device cuda:99", "no cuda:99"),
        ("train cfcn_liver_ct DATA run --overlay missing.yaml", r"missing\.yaml: No such file"),
        ("predict cfcn_liver_ct DATA out --devise cpu", "Did you mean 'device'"),
        ("predict cfcn_liver_ct DATA out --device", "--device needs a value"),
        ("label cfcn_liver_ct --untrained=maybe", "must be true or false"),
        ("label --untrained cfcn_liver_ct", "Give --studies"),
        ("predict DATA DATA out", "is not a bundle"),
        ("label cfcn_liver_ct --studies DATA --env nowhere", "leanseg label --install"),
    ],
)
def test_invalid_arguments_are_refused_before_any_output(arguments, message, phantoms):
    with pytest.raises(SystemExit, match=message):
        main([str(phantoms["abdomen"]) if argument == "DATA" else argument for argument in arguments.split()])
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--resume A B C", {"resume": "true"}),
        ("A --cuda-graphs B --overwrite C --resume", {"cuda_graphs": "true", "overwrite": "true", "resume": "true"}),
        ("--amp False A B C --resume --seed 1", {"amp": "False", "resume": "true", "seed": "1"}),
    ],
)
def test_boolean_flags_may_precede_positional_arguments(arguments, expected, monkeypatch):
    calls = []
    monkeypatch.setattr("leanseg.commands.train.train_model", lambda *paths, **flags: calls.append((paths, flags)))
    main(["train", *arguments.split()])
    assert calls == [(("A", "B", "C"), {"overlay": "", **expected})]


def test_paths_stay_as_typed_and_masks_have_the_users_label_values(phantoms, capsys):
    data = shutil.copytree(phantoms["vessels"], Path("1e3"))
    for path in data.glob("labels*/*"):
        save_2d_image(path, load_array(path) * np.uint16(420))
    (data / "dataset.json").unlink()
    main(
        [
            "train",
            "cscada_coronary_xa",
            "1e3",
            "run#1,2",
            "--max_steps=40",
            "--planner.patch",
            "32",
            "--variant",
            "baseline",
        ]
    )
    main(["predict", "run#1,2", "1e3/imagesTs", "None"])
    assert np.unique(load_array(Path("None/phantom_05_seg.png"))).tolist() == [0, 420]
    main(["evaluate", "run#1,2", "1e3", "scores"])
    assert "global_dice" in capsys.readouterr().out and Path("scores/cases.csv").is_file()


def test_no_input_is_overwritten(get_trained_bundle, phantoms):
    for name in ("a.png", "a_seg.png"):
        shutil.copy(phantoms["vessels"] / "imagesTs/phantom_05.png", name)
    save_json(Path("list.json"), {"test": [{"image": "a.png", "label": "a_seg.png"}]})
    with pytest.raises(SystemExit, match="is not overwritten"):
        main(["predict", str(get_trained_bundle("cscada_coronary_xa")), "list.json", "."])
    assert Path("a.png").read_bytes() == Path("a_seg.png").read_bytes()


def test_check_plots_the_labels_shows_the_plan_and_lists_every_error(phantoms, capsys):
    data = shutil.copytree(phantoms["glands"], Path("glands"))
    main(["check", "glands"])
    assert '"picture_scale"' in capsys.readouterr().out and Image.open("glands_check.png").width == 5 * 260
    (data / "imagesTr/phantom_00.png").write_text("")
    (data / "imagesTr/phantom_01.png").unlink()
    save_2d_image(data / "labelsTs/phantom_05.png", np.ones((5, 5), np.uint8))
    with pytest.raises(SystemExit, match="3 errors"):
        main(["check", "glands"])


def test_the_demo_writes_masks_and_an_overlay():
    main(["demo", "out", "--max_minutes", "0.05"])
    assert len(list(Path("out/masks").glob("*_seg.nii.gz"))) == 3 and Image.open("out/overlay.png").width > 700
    assert 0.04 < (load_array(Path("out/retina/fundus_seg.png")) > 0).mean() < 0.12
    with pytest.raises(SystemExit, match="not empty"):
        main(["demo", "out/masks"])


def test_imports_are_relative_and_point_down_the_layers():
    layers = ["cli __main__ __init__", "bundle/adapters", "commands", "bundle report", "engine", "methods"]
    layers += ["data networks losses metrics", "transforms", "io"]
    depths = {name: depth for depth, names in enumerate(layers) for name in names.split()}

    def get_depth(parts):
        return depths.get("/".join(parts[:2]), depths.get(parts[0], len(layers)))

    root = Path(leanseg.__file__).parent
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                assert all(alias.name.split(".")[0] != "leanseg" for alias in node.names), path
            elif isinstance(node, ast.ImportFrom) and node.module:
                assert node.module.split(".")[0] != "leanseg", path
                imported_parts = (*parts[: -node.level], *node.module.split("."))
                assert not node.level or get_depth(imported_parts) >= get_depth(parts), (path, node.module)
