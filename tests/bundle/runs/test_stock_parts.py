"""MONAI's and PyTorch's components, given through the runner, the command line and Python."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest
import torch
import yaml
from monai.bundle import run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config
from leanseg.bundle.standalone import copy_bundle
from leanseg.cli import main
from leanseg.commands.train import train_model
from leanseg.errors import InputError
from tests.helpers import assert_same_weights, load_weights

CFCN = "cfcn_liver_ct"
SETTINGS = {"max_steps": 2, "planner#patch": 32, "variant": "baseline", "amp": False, "device": "cpu"}
UNET = {"_target_": "UNet", "channels": [4, 8], "strides": [2]}
GET_LOSS = "$monai.handlers.from_engine(['loss'], first=True)"
ZOO_OVERLAY = {
    "network_def": UNET | {"spatial_dims": 2, "in_channels": 3, "out_channels": 3},
    "network": "$@network_def.to(@device)",
    "method#loss": {"_target_": "DiceFocalLoss", "softmax": True, "to_onehot_y": True},
    "optimizer": {"_target_": "torch.optim.RMSprop", "params": "$@network.parameters()", "lr": "@learning_rate"},
    "lr_scheduler": {"_target_": "torch.optim.lr_scheduler.StepLR", "optimizer": "@optimizer", "step_size": 1},
    "train#transforms": [{"_target_": "RandGaussianNoised", "keys": "image", "prob": 1}],
    "+train#handlers": [
        {"_target_": "TensorBoardStatsHandler", "log_dir": "$@output_dir + '/board'", "output_transform": GET_LOSS},
        {"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler", "epoch_level": False, "print_lr": False},
    ],
    "initialize": ["$@train#trainer.add_event_handler(ignite.engine.Events.STARTED, lambda: print('STARTED EVENT'))"],
    "imports": ["$import ignite"],
}


@pytest.fixture(autouse=True)
def _restore_sys_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def train_with_runner(data, output_directory, *overlays, **settings):
    files = [str(path) for path in (find_bundle(CFCN) / "configs/train.yaml", *overlays)]
    settings |= SETTINGS | {"dataset_dir": str(data), "output_dir": str(output_directory)}
    run("training", config_file=files, **settings)


def train_with_cli(data, output_directory, **settings):
    flags = [f"--{name}={value}" for name, value in (SETTINGS | settings).items()]
    main(["train", CFCN, str(data), str(output_directory), *flags])


def test_zoo_style_overlay_gives_the_same_run_through_every_interface(phantoms, tmp_path, capsys):
    data, overlay = phantoms["abdomen"], tmp_path / "overlay.yaml"
    overlay.write_text(yaml.safe_dump(ZOO_OVERLAY))
    result = train_model(CFCN, data, tmp_path / "python", overlay=ZOO_OVERLAY, **SETTINGS)
    assert isinstance(result.trainer.optimizer, torch.optim.RMSprop)
    assert result.trainer.optimizer.param_groups[0]["lr"] == pytest.approx(5e-3 * 0.1**2)
    assert result.plan.network.name == "monai.networks.nets.UNet"
    train_with_cli(data, tmp_path / "cli", overlay=overlay)
    train_with_runner(data, tmp_path / "runner", overlay)
    train_model(tmp_path / "runner", data, tmp_path / "saved", max_steps=2)
    assert capsys.readouterr().out.count("STARTED EVENT\n") == 4
    for name in ("cli", "runner", "saved"):
        assert_same_weights(load_weights(tmp_path / name), load_weights(result.directory))
        losses = [event.value for event in EventAccumulator(str(tmp_path / name / "board")).Reload().Scalars("Loss")]
        assert sum(losses) / 2 == pytest.approx(result.history["loss"][0][1])

    untransformed = train_model(
        CFCN, data, tmp_path / "plain", overlay=ZOO_OVERLAY | {"train#transforms": []}, **SETTINGS
    )
    assert untransformed.history["loss"] != result.history["loss"]
    copy_bundle(result.directory, tmp_path / "copy")
    assert Config.read(tmp_path / "copy").entries["train"]["handlers"] == []


@pytest.mark.parametrize(
    "network",
    [
        {"_target_": "monai.networks.nets.SegResNet", "init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]},
        {"_target_": "AttentionUnet", "_mode_": "callable", "channels": [4, 8], "strides": [2]},
        {"_target_": "DynUNet", "kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2]}
        | {"filters": [4, 8, 8], "spatial_dims": 2},
    ],
    ids=lambda network: network["_target_"],
)
def test_stock_network_and_loss_as_command_line_flags(network, phantoms, tmp_path):
    loss = "{_target_: TverskyLoss, softmax: true}"
    train_with_cli(phantoms["abdomen"], tmp_path, network=json.dumps(network), **{"method.loss": loss})
    stored_name = json.loads((tmp_path / "models/plan.json").read_text())["network"]["name"]
    assert stored_name == "monai.networks.nets." + network["_target_"].rpartition(".")[2]


def test_stats_handlers_receive_the_loss_and_the_validation_score(phantoms, tmp_path, caplog, capsys):
    overlay = {
        "network": UNET,
        "train#handlers": [
            {
                "_target_": "StatsHandler",
                "name": "stats_of_this_test",
                "tag_name": "train_loss",
                "output_transform": GET_LOSS,
            }
        ],
        "validate#handlers": [{"_target_": "StatsHandler", "name": "stats_of_this_test", "iteration_log": False}],
    }
    result = train_model(CFCN, phantoms["abdomen"], tmp_path, overlay=overlay, validation_fraction=0.34, **SETTINGS)
    output = capsys.readouterr().out
    assert f"train_loss: {float(result.trainer.state.output[0]['loss']):.4f}" in output
    assert f"val_mean_dice: {result.history['validation'][-1][1]:.4f}" in output
    assert "validating on 1 other cases" in caplog.text


def test_tracking_setting_adds_the_handler_of_monais_runner():
    [handler] = Config.read(find_bundle(CFCN), overrides={"tracking": "mlflow"}).entries["train"]["handlers"]
    assert (handler["_target_"], handler["tag_name"]) == ("MLFlowHandler", "train_loss")


def test_mlflow_tracking_receives_the_loss(phantoms, tmp_path):
    for module in ("mlflow", "alembic"):  # the SQLite store needs alembic
        pytest.importorskip(module)
    train_with_runner(phantoms["abdomen"], tmp_path / "run", tracking="mlflow", network=UNET)
    with closing(sqlite3.connect(tmp_path / "run/mlruns.db")) as database:
        rows = database.execute("SELECT step, value FROM metrics WHERE key = 'train_loss'").fetchall()
    assert [step for step, value in rows if value > 0] == [1, 2]
    assert "MLFlowHandler" not in (tmp_path / "run/configs/train.yaml").read_text()


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ({"validate#handlers": [{"_target_": "StatsHandler"}]}, "no validation cases"),
        ({"train#handlers": [{"_target_": "MeanDice"}]}, "scalars only"),
        ({name: ZOO_OVERLAY[name] for name in ("lr_scheduler", "+train#handlers")}, "has its own schedule"),
        ({"run": ["$print(1)"]}, "exactly once"),
    ],
)
def test_unsupported_handler_is_refused_before_training(overlay, message, phantoms, tmp_path):
    with pytest.raises(InputError, match=message):
        train_model(CFCN, phantoms["abdomen"], tmp_path / "run", overlay=overlay, network=UNET, **SETTINGS)
    assert not (tmp_path / "run/models").exists()
