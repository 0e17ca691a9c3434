"""Training is reproducible, can be resumed after any failure, and replaces a run only with ``overwrite``."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from leanseg.bundle import load_predictor
from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config
from leanseg.bundle.config.settings import TrainingSettings
from leanseg.bundle.files import load_plan_and_network
from leanseg.bundle.runs import directory as run_directory
from leanseg.data.phantoms import write_phantoms
from leanseg.data.sampling import cache
from leanseg.engine.training import checkpoints
from leanseg.errors import InputError
from tests.helpers import (
    METHODS,
    PHANTOMS,
    Killed,
    assert_same_weights,
    find_free_port,
    get_monai_arguments,
    get_small_overrides,
    load_weights,
    run_python,
    train_briefly,
)

CFCN = "cfcn_liver_ct"


def run_torchrun(*arguments, **options):
    """Run two processes on this machine."""
    address = ("--master-addr", "127.0.0.1", "--master-port", find_free_port())
    return run_python("-m", "torch.distributed.run", *address, "--nproc-per-node", 2, *arguments, **options)


def test_a_run_is_a_complete_bundle_and_does_not_modify_its_source(phantoms, tmp_path, caplog):
    source = shutil.copytree(find_bundle(CFCN), tmp_path / "source")
    before = {path: path.read_bytes() for path in source.rglob("*") if path.is_file()}
    train_briefly(str(source), phantoms["abdomen"], run := tmp_path / "run", max_steps=12)
    assert {path: path.read_bytes() for path in source.rglob("*") if path.is_file()} == before
    assert all((run / path.relative_to(source)).is_file() for path in before)
    assert (run / "scripts/leanseg/cli.py").is_file() and (run / "training/learning_curve.png").is_file()
    assert len(json.loads((run / "training/split.json").read_text())["training"]) == 3
    assert [point.step for point in EventAccumulator(str(run / "training/tensorboard")).Reload().Scalars("proxy")] == [
        10,
        12,
    ]
    assert "all labeled data (3 cases), so there is no validation score" in caplog.text


def test_a_new_bundle_does_not_inherit_the_budget(get_trained_bundle):
    settings = Config.read(get_trained_bundle(CFCN)).parse_settings(TrainingSettings)
    assert (settings.max_steps, settings.max_minutes, settings.dataset_dir) == (None, None, None)


def test_five_cases_are_all_trained_on_by_default(tmp_path):
    data = write_phantoms(tmp_path / "data", "vessels", 5, test_count=0)
    assert len(train_briefly("jointloss_retina_fundus", data, tmp_path / "run", max_steps=1).method.labeled.cases) == 5


def test_five_cases_give_a_validation_score_in_the_card(tmp_path):
    train_briefly(
        "jointloss_retina_fundus",
        write_phantoms(tmp_path / "data", "vessels", 5, test_count=0),
        tmp_path / "run",
        max_steps=30,
        validation_fraction=0.2,
    )
    card, plan = (tmp_path / "run/docs/README.md").read_text(), load_plan_and_network(tmp_path / "run")[0]
    assert "| vessel | mean |" in card and f"| all vessels | {plan.postprocessing.threshold:.3f} |" in card
    assert plan.postprocessing.threshold != 0.5


def test_weights_depend_on_the_seed_and_not_on_memory_mapping(phantoms, tmp_path, monkeypatch):
    train_briefly(CFCN, phantoms["abdomen"], tmp_path / "a")
    train_briefly(CFCN, phantoms["abdomen"], tmp_path / "b", seed=1)
    monkeypatch.setattr(cache, "MEMORY_BYTES", 0)
    train_briefly(CFCN, phantoms["abdomen"], tmp_path / "c")
    assert_same_weights(load_weights(tmp_path / "a"), load_weights(tmp_path / "c"))
    assert not torch.equal(load_weights(tmp_path / "a")["head.0.weight"], load_weights(tmp_path / "b")["head.0.weight"])


def test_existing_files_are_replaced_only_with_overwrite(phantoms, tmp_path):
    train_briefly(CFCN, phantoms["abdomen"], run := tmp_path / "run")
    first = load_weights(run)
    (run / "notes.txt").write_text("mine")
    for output, settings, cause in (
        (run, {}, "holds an earlier run"),
        (run, {"overwrite": "false"}, "holds an earlier run"),
        (run, {"overwrite": True, "dataset_dir": tmp_path / "nowhere"}, "no such directory"),
        (run, {"resume": True, "seed": 4}, "was started with seed=0"),
        (
            run,
            {"resume": True, "dataset_dir": write_phantoms(tmp_path / "other", labeled_count=1, test_count=0)},
            "other cases",
        ),
        (tmp_path, {"overwrite": True}, "not a training run"),
        (find_bundle(CFCN), {"overwrite": True}, "being trained from"),
    ):
        with pytest.raises(InputError, match=cause):
            train_briefly(CFCN, phantoms["abdomen"], output, **settings)
    assert_same_weights(load_weights(run), first)
    train_briefly(CFCN, phantoms["abdomen"], run, overwrite=True, seed=1)
    assert (run / "notes.txt").read_text() == "mine" and not torch.equal(
        load_weights(run)["head.0.weight"], first["head.0.weight"]
    )


def test_fine_tuning(get_trained_bundle, phantoms, tmp_path):
    parent, negligible_update = get_trained_bundle(CFCN), {"learning_rate": 1e-12, "max_steps": 1}
    for kind, data in (
        ("same", phantoms["abdomen"]),
        ("merged", shutil.copytree(phantoms["abdomen"], tmp_path / "data")),
    ):
        if kind == "merged":
            (data / "dataset.json").write_text('{"labels": {"1": "organ", "2": "organ"}}')
        train_briefly(CFCN, data, tmp_path / kind, init_from=parent, **negligible_update)
        torch.testing.assert_close(load_weights(tmp_path / kind)["ups.0.weight"], load_weights(parent)["ups.0.weight"])
    assert len(load_weights(tmp_path / "merged")["head.0.bias"]) == 2
    with pytest.raises(InputError, match="another network"):
        train_briefly("c2fcn_abdomen_mr", phantoms["abdomen"], tmp_path / "other", init_from=parent)


def test_an_edited_plan_is_used(get_trained_bundle, phantoms, tmp_path):
    plan = json.loads((get_trained_bundle(CFCN) / "models/plan.json").read_text()) | {"patch": [16, 24]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    trainer = train_briefly(CFCN, phantoms["abdomen"], tmp_path / "run", plan=tmp_path / "plan.json")
    assert trainer.method.draw(np.random.RandomState(0), 0)["image"].shape[2:] == (16, 24)


@pytest.mark.parametrize("name", METHODS)
def test_a_run_killed_while_saving_resumes_to_identical_weights(name, phantoms, tmp_path, monkeypatch):
    """Six steps save six times. PRS² changes its stage after the third, and CS-CADA has a teacher."""
    settings = {"max_steps": 6, "validation_fraction": 0.34 * (name == "cscada_coronary_xa")}
    data, save = phantoms[PHANTOMS[name]], checkpoints.save_tensors
    train_briefly(name, data, tmp_path / "uninterrupted", **settings)

    for kill_step in (1, 3, 4, 5):

        def save_or_kill(content, path, kill_step=kill_step):
            if content["step"] == kill_step:
                path.with_name(".partial-1-checkpoint.pt").write_text("half")
                raise Killed
            save(content, path)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(checkpoints, "save_tensors", save_or_kill)
            train_briefly(name, data, tmp_path / "resumed", resume=True, **settings)
    assert train_briefly(name, data, tmp_path / "resumed", resume=True, **settings | {"max_steps": None}).step == 6
    assert_same_weights(load_weights(tmp_path / "resumed"), load_weights(tmp_path / "uninterrupted"))
    final_checkpoints = [
        checkpoints.load_checkpoint(tmp_path / run / "training/checkpoint.pt") for run in ("resumed", "uninterrupted")
    ]
    assert_same_weights(*(checkpoint["method"] for checkpoint in final_checkpoints))
    assert not list((tmp_path / "resumed").rglob(".partial*"))


@pytest.mark.skipif(os.name == "nt", reason="POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_a_usable_bundle_that_resumes_exactly(signal_name, phantoms, tmp_path):
    settings = get_small_overrides(CFCN) | {
        "dataset_dir": phantoms["abdomen"],
        "output_dir": tmp_path / "run",
        "max_steps": 60,
    }
    command = [sys.executable, *get_monai_arguments("training", find_bundle(CFCN) / "configs/train.yaml", **settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        while process.poll() is None and not (tmp_path / "run/models/model.pt").exists():
            time.sleep(0.005)
        process.send_signal(getattr(signal, signal_name))
        output = process.communicate()[0]
    assert process.returncode == (-9 if signal_name == "SIGKILL" else 130) and "Traceback" not in output
    load_predictor(tmp_path / "run")
    train_briefly(CFCN, phantoms["abdomen"], tmp_path / "run", max_steps=60, resume=True)
    train_briefly(CFCN, phantoms["abdomen"], tmp_path / "uninterrupted", max_steps=60)
    assert_same_weights(load_weights(tmp_path / "run"), load_weights(tmp_path / "uninterrupted"))


def test_a_full_disk_stops_with_the_cause_and_keeps_the_last_weights(phantoms, tmp_path, monkeypatch):
    from leanseg.cli import main

    write_weights, saved = run_directory.RunDirectory.write_weights, []

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write_then_fill_disk(directory, state):
        write_weights(directory, state)
        saved.append(state)
        monkeypatch.setattr(os, "fsync", raise_disk_full)

    monkeypatch.setattr(run_directory.RunDirectory, "write_weights", write_then_fill_disk)
    with pytest.raises(SystemExit, match=r"checkpoint\.pt: No space left"):
        main(["train", CFCN, str(phantoms["abdomen"]), str(tmp_path / "run"), "--max_steps", "4"])
    assert_same_weights(load_weights(tmp_path / "run"), saved[0])


def test_two_ranks_of_every_method_sample_different_batches_and_end_with_equal_weights(phantoms, tmp_path):
    process = run_torchrun(
        "-m", "tests.bundle.two_ranks", phantoms["abdomen"].parent, tmp_path, cwd=Path(__file__).parents[2]
    )
    assert process.returncode == 0, process.stderr[-3000:]
    for name in METHODS:
        first, second = (torch.load(tmp_path / f"{name}.{rank}.pt") for rank in (0, 1))
        assert_same_weights(first["state"], second["state"])
        assert first["loss"] != second["loss"] and first["step"] == second["step"] == 4
        assert len(list((tmp_path / name / "training/tensorboard").iterdir())) == 1
    assert process.stdout.count("Wrote the bundle") == len(METHODS)


def test_torchrun_needs_no_extra_config(phantoms, tmp_path):
    settings = get_small_overrides(CFCN) | {
        "dataset_dir": phantoms["abdomen"],
        "output_dir": tmp_path / "run",
        "max_minutes": 0.02,
    }
    process = run_torchrun(*get_monai_arguments("training", find_bundle(CFCN) / "configs/train.yaml", **settings))
    assert process.returncode == 0 and process.stdout.count("Wrote the bundle") == 1, process.stderr[-3000:]
