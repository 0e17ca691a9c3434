"""Every config entry is used or refused."""

import shutil
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.bundle import ConfigParser, create_workflow

from leanseg.bundle.adapters import runner
from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.entries import merge_entries
from leanseg.bundle.config.location import get_bundle_directory
from leanseg.bundle.config.parsing import Config
from leanseg.bundle.config.settings import TrainingSettings
from leanseg.errors import InputError
from tests.helpers import BUNDLES

CFCN = "cfcn_liver_ct"
UNET = {"_target_": "UNet", "channels": [4, 8], "strides": [2]}
SGD = {"_target_": "torch.optim.SGD", "lr": 0.1}


def read_config(overrides, bundle=CFCN, overlays=()):
    config = Config.read(find_bundle(bundle), overlays, overrides)
    config.check_overrides_take_effect()
    return config.select_variant(config.parse_settings(TrainingSettings).variant)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"loss": {"_target_": "DiceLoss"}}, "Did you mean 'method#loss'"),
        ({"network_def": UNET}, "Did you mean 'network'"),
        ({"postprocessing": []}, "Unknown setting 'postprocessing'"),
        ({"first": "@second", "second": "@first"}, "Unknown setting 'first'"),
        ({"optimizer": SGD, "learning_rate": 0.3}, "'learning_rate' has no effect"),
        ({"variant": "baseline", "method.fusion": {"_target_": "leanseg.networks.FusionNet"}}, "replaces it"),
        ({"train#inferer": {"_target_": "SlidingWindowInferer", "roi_size": 8}}, "must stay SimpleInferer"),
        ({"train#preprocessing": []}, "train#transforms"),
        ({"train#dataset#cache_rate": 1}, "'train#dataset#cache_rate' is not supported"),
        ({"validate#inferer": {"_target_": "SimpleInferer"}}, "'validate#inferer' is not supported"),
        ({"optimizer": SGD | {"params": "$@network.head.parameters()"}}, "all trainable parameters"),
        ({"optimizer": SGD | {"momentun": 0.9}}, "Did you mean 'optimizer#momentum'"),
        ({"network": UNET | {"_target_": "UNett"}}, "cannot import _target_ 'UNett'"),
        ({"network": UNET, "variant": "siamfcn"}, "cannot be combined with UNet"),
        ({"method#loss": torch.nn.MSELoss()}, "MSELoss object"),
        ({"method#foreground": 1.5}, "less than or equal to 1"),
        ({"method#proxy_weight": -1}, "greater than or equal to 0"),
        ({"tracking": "mlfow"}, "Did you mean 'mlflow'"),
    ],
)
def test_unusable_entry_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        read_config(overrides)


def test_override_that_only_another_variant_uses_is_refused():
    with pytest.raises(InputError, match="'fusion' has no effect"):
        read_config({"fusion.width": 8}, "c2fcn_abdomen_mr")
    config = read_config({"fusion.width": 8, "variant": "c2fcn_plus"}, "c2fcn_abdomen_mr")
    assert config.build("network").keywords["fusion"].keywords == {"width": 8}


def test_users_own_variant_may_replace_the_users_override():
    overlay = {"method#proxy_weight": 3, "variants": {"weak": {"method.proxy_weight": 1}}}
    assert read_config({"variant": "weak"}, CFCN, [overlay]).entries["method"]["proxy_weight"] == 1


def test_unreferenced_entry_in_the_bundles_own_file_is_refused(tmp_path):
    shutil.copytree(find_bundle(CFCN) / "configs", tmp_path / "configs")
    with (tmp_path / "configs/train.yaml").open("a") as stream:
        stream.write("max_step: 5\n")
    with pytest.raises(InputError, match="Did you mean 'max_steps'"):
        read_config({}, tmp_path)


@pytest.mark.parametrize("name", BUNDLES)
def test_every_variant_is_accepted_with_the_paper_overlay(name):
    config = Config.read(find_bundle(name), ["paper"])
    for variant in config.entries["variants"]:
        config.entries["variant"] = variant
        config.check_overrides_take_effect()
        assert callable(config.select_variant(variant).build("network"))


def test_command_line_strings_reach_stock_components_as_numbers_and_booleans():
    handler = {"_target_": "StatsHandler", "tag_name": "1"}
    overlay = {"optimizer": SGD, "network": UNET, "+train#handlers": [handler]}
    config = read_config(
        {"optimizer.lr": "1e-3", "optimizer.nesterov": "false", "network.bias": "false"}, CFCN, [overlay]
    )
    assert config.build("optimizer").keywords == {"lr": 0.001, "nesterov": False}
    assert config.build("network").keywords["bias"] is False
    assert config.build("train#handlers")[0].tag_name == "1"


@pytest.mark.parametrize("name", ["c2fcn_abdomen_mr", "jointloss_retina_fundus", "convcaps_hippocampus_mr"])
def test_baseline_keeps_a_stock_network_and_a_stock_loss(name):
    loss = {"_target_": "TverskyLoss", "softmax": True}
    config = read_config({"network": UNET, "method#loss": loss, "variant": "baseline"}, name)
    assert config.build("network").func.__module__ == "monai.networks.nets.unet"
    assert type(config.build("method").keywords["loss"]).__name__ == "TverskyLoss"


@given(st.lists(st.tuples(st.sampled_from(["a", "b#c", "b#d#0", "b#e"]), st.integers()), max_size=4))
def test_overrides_merge_as_in_monai(pairs):
    entries, parser = {"b": {"c": 0, "d": [1, 2]}}, ConfigParser({"b": {"c": 0, "d": [1, 2]}})
    merge_entries(entries, dict(pairs))
    parser.update(dict(pairs))
    assert entries == parser.get()


@pytest.mark.parametrize("run_id", ["run", ""])
def test_entry_point_receives_the_latest_overrides_once_per_run(run_id, monkeypatch):
    configs = []
    monkeypatch.setattr("sys.path", sys.path.copy())
    monkeypatch.setattr(runner, "run_training", lambda config, handlers: configs.append(config))
    workflow = create_workflow(
        config_file=str(find_bundle(CFCN) / "configs/train.yaml"), run_id=run_id, output_dir="run#1"
    )
    for epoch_count in (1, 2, 3):
        workflow.max_epochs = epoch_count
        workflow.initialize()
        workflow.run()
    assert [config.entries["train"]["trainer"]["max_epochs"] for config in configs] == [1, 2, 3]
    assert (configs[0].root, configs[0].entries["output_dir"]) == (find_bundle(CFCN), "run#1")


def test_bundle_directory_must_have_the_running_metadata(monkeypatch):
    monkeypatch.chdir(find_bundle(CFCN))
    assert get_bundle_directory(None, ConfigParser.load_config_file("configs/metadata.json")) == find_bundle(CFCN)
    with pytest.raises(InputError, match="Set bundle_root"):
        get_bundle_directory(None, {"name": "another bundle"})
