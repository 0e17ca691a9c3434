"""Properties of every method and variant, and comparisons with the reference implementations."""

import copy
import re

import numpy as np
import pytest
import torch
from torch import nn

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config
from leanseg.commands.evaluate import evaluate_model
from leanseg.engine import Budget, Optimizer, Trainer
from leanseg.errors import InputError
from leanseg.methods import cscada
from leanseg.methods.cscada import compute_ema_decay, compute_rampup
from leanseg.networks import get_encoder_parameters
from leanseg.networks.domains import DomainBatchNorm
from tests import reference_implementations as reference
from tests.helpers import BUNDLES, METHODS, PHANTOMS, assert_same_gradients, build_method, count_parameters

VARIANTS = [(name, v) for name in METHODS for v in ("default", *Config.read(find_bundle(name)).entries["variants"])]
CPU = torch.device("cpu")


def make_deterministic_float64(method):
    """Disable dropout and convert to float64."""
    for layer in method.modules():
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            layer.p = 0
    return method.double()


def sample_float64_batch(method, progress=0.9):
    batch = method.draw(np.random.RandomState(0), progress)
    return {name: value.double() if value.is_floating_point() else value for name, value in batch.items()}


@pytest.mark.parametrize("name", BUNDLES)
def test_learns_a_phantom(name, get_trained_bundle, phantoms, tmp_path):
    tables = evaluate_model(get_trained_bundle(name), phantoms[PHANTOMS[name]], tmp_path).tables
    assert min(row["dice"] for row in tables["summary"]) > 0.7
    assert "objects" not in tables or tables["objects"][0]["object_dice"] > 0.7


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_every_trainable_parameter_changes(name, variant, phantoms):
    method, _ = build_method(name, phantoms[PHANTOMS[name]], variant=variant)
    before = copy.deepcopy(dict(method.named_parameters()))
    Trainer(method, Optimizer(learning_rate=1e-3, weight_decay=0, warmup=0, power=0), Budget(2), CPU).run()
    assert [key for key, p in method.named_parameters() if p.requires_grad and torch.equal(p, before[key])] == []


@pytest.mark.parametrize("name", METHODS)
def test_the_papers_recipe_changes_every_parameter_in_one_step(name, phantoms):
    overrides = (
        {"batch_size": 1} if name.startswith("convcaps") else {"method#second_stage": 0} if "prs2" in name else {}
    )
    method, config = build_method(name, phantoms[PHANTOMS[name]], paper=True, **overrides)
    trainer = Trainer(method, config.build("optimizer"), Budget(1), CPU)
    before = copy.deepcopy(dict(method.named_parameters()))
    trainer.run()
    assert trainer.state.output[0]["loss"].isfinite()
    assert [key for key, p in method.named_parameters() if p.requires_grad and torch.equal(p, before[key])] == []


@pytest.mark.parametrize("name", ["cfcn_liver_ct", "c2fcn_abdomen_mr", "jointloss_retina_fundus", "cscada_cardiac_mr"])
@pytest.mark.parametrize("kind", ["abdomen", "vessels", "glands"])
def test_methods_train_on_other_kinds_of_data(name, kind, phantoms):
    method, config = build_method(name, phantoms[kind])
    trainer = Trainer(method, config.build("optimizer"), Budget(1), CPU)
    trainer.run()
    assert trainer.state.output[0]["loss"] > 0


@pytest.mark.parametrize("kind", ["abdomen", "vessels"])
@pytest.mark.parametrize(
    ("name", "variant"),
    [("cfcn_liver_ct", "default"), ("cfcn_liver_ct", "concatenate"), ("c2fcn_abdomen_mr", "default")],
)
def test_shared_features_equal_two_branches(name, variant, kind, phantoms):
    sizes = {"planner#patch": 24, "backbone#width": 16}
    method = make_deterministic_float64(build_method(name, phantoms[kind], paper=True, variant=variant, **sizes)[0])
    batch = {name: value[:4] for name, value in sample_float64_batch(method).items()}
    batch["pairs"] = torch.tensor([(a, (a + shift) % 4) for shift in (1, 2) for a in range(4)])
    encoder_batch_sizes = []
    next(m for m in method.modules() if hasattr(m, "conv1")).register_forward_pre_hook(
        lambda _, x: encoder_batch_sizes.append(len(x[0]))
    )
    actual = sum(method(batch, 0).values())
    assert encoder_batch_sizes == [4]
    assert_same_gradients(actual, reference.compute_pairwise_loss(method, batch), method.parameters(), 1e-6)


def test_convcaps_matches_the_reference_implementation(phantoms):
    sizes = {"planner#patch": 16, "batch_size": 2, "network#stem_widths": [4, 6, 8], "network#widths": [16, 32]}
    method = make_deterministic_float64(
        build_method("convcaps_hippocampus_mr", phantoms["abdomen"], paper=True, **sizes)[0]
    )
    batch = {"image": torch.rand(3, 1, 16, 24, 8).double(), "label": torch.randint(-6, 3, (3, 16, 24, 8)).clamp(min=0)}
    batch["label"][1] = 0
    assert_same_gradients(
        sum(method(batch, 0).values()), reference.compute_convcaps_loss(method, batch), method.parameters()
    )


def test_the_reconstruction_branch_has_the_papers_size(phantoms):
    assert count_parameters(build_method("convcaps_hippocampus_mr", phantoms["abdomen"], paper=True)[0]) == 3_607_256


def test_prs2_adds_the_relation_loss_in_its_second_stage(phantoms):
    method, _ = build_method("prs2_gland_histology", phantoms["glands"], **{"method#second_rate": 0.5})
    first, second = (set(method(method.draw(np.random.RandomState(0), progress), progress)) for progress in (0.49, 0.5))
    assert (first, second - first) == ({"pixels", "objects"}, {"relation", "watched/feature mean"})
    assert (method.stage(0.49), method.stage(0.5), len(method.relation_sampler.cases)) == ((0, 1), (1, 0.5), 5)


class TestCSCADA:
    @pytest.fixture
    def method(self, phantoms):
        sizes = {"planner#patch": 32, "batch_size": 2, "method#unlabelled_size": 2, "method#source_size": 4}
        return make_deterministic_float64(
            build_method("cscada_cardiac_mr", phantoms["abdomen"], paper=True, **sizes)[0]
        )

    def test_schedules_worked_example(self):
        assert [0.1 * compute_rampup(t) for t in (0, 0.5, 1)] == pytest.approx([0.000674, 0.028650, 0.1], abs=1e-6)
        assert [compute_ema_decay(k) for k in (0, 1, 9, 99, 500)] == pytest.approx([0, 0.5, 0.9, 0.99, 0.99])
        root = find_bundle("cscada_cardiac_mr")
        rate = Config.read(root, [root / "configs/paper.yaml"]).build("optimizer").get_lr(1, 20_000)
        assert rate == pytest.approx(1.0195e-4, rel=1e-4)

    def test_parameter_counts(self, method):
        assert (count_parameters(method), count_parameters(method.projection), count_parameters(method.student)) == (
            6_553_299,
            4_606_288,
            1_947_011,
        )

    @pytest.mark.parametrize("max_merged_pixels", [0, 2**18])
    def test_merged_sub_batches_match_four_separate_passes(self, method, max_merged_pixels, monkeypatch):
        monkeypatch.setattr(cscada, "_MAX_MERGED_PIXELS", max_merged_pixels)
        for parameter in method.student.parameters():  # so that the domains' norms, and the teacher, differ
            parameter.data += 0.05 * torch.randn_like(parameter)
        batch = sample_float64_batch(method, 0.6)
        actual = sum(method(batch, 0.6).values())
        assert_same_gradients(actual, reference.compute_cscada_loss(method, batch, 0.6), method.parameters(), 1e-6)

    def test_the_default_teachers_output_is_independent_of_the_batch(self, phantoms):
        method = build_method("cscada_coronary_xa", phantoms["vessels"])[0].train()
        assert "unlabeled" not in method.draw(np.random.RandomState(0), 0.49)
        batch = method.draw(np.random.RandomState(0), 0.5)
        method(batch, 0.5)
        method.after_step(0)
        assert torch.equal(method.teacher.encoder.bn1.running_mean, method.network.encoder.bn1.running_mean)
        views = batch["teacher_view"]
        torch.testing.assert_close(method.teacher(views)[:1], method.teacher(views[:1]), atol=1e-4, rtol=1e-4)

    def test_each_domain_keeps_statistics_of_its_own_images_only(self, method):
        batch, plain_network = sample_float64_batch(method), copy.deepcopy(method.network)
        method(batch, 0.5)
        plain_network(torch.cat([batch["image"], batch["unlabeled"]]))
        torch.testing.assert_close(method.network.state_dict(), plain_network.state_dict())
        norms = [norm for layer in method.modules() if isinstance(layer, DomainBatchNorm) for norm in layer.norms]
        assert [int(norm.num_batches_tracked) for norm in norms] == [1] * 36

    def test_a_target_batch_does_not_change_the_source_norm(self, method):
        method.student(sample_float64_batch(method)["image"]).sum().backward()
        source, target = method.student.encoder[0][0].norm.norms
        assert source.weight.grad is None and not source.running_mean.any()
        assert target.weight.grad.any() and target.running_mean.any()

    def test_the_teacher_gets_no_gradient_and_follows_the_student_once_a_step(self, method):
        sum(method(sample_float64_batch(method), 0.5).values()).backward()
        assert all(parameter.grad is None for parameter in method.teacher.parameters())
        for parameter in method.network.parameters():
            parameter.data += 1
        method.after_step(9)
        for teacher, student in zip(method.teacher.parameters(), method.network.parameters(), strict=True):
            torch.testing.assert_close(teacher, student - 0.9)

    def test_the_deployed_network_is_plain(self, method):
        assert not any(isinstance(layer, DomainBatchNorm) for layer in method.network.modules())

    @pytest.mark.parametrize(
        ("variant", "terms"),
        [
            ("baseline", "target"),
            ("source_only", "source"),
            ("fine_tune", "target"),
            ("joint", "source target"),
            ("dsbn", "source target"),
            ("mean_teacher", "target consistency"),
            ("dsbn_teacher", "source target consistency"),
            ("dsbn_contrast", "source target contrast"),
            ("default", "source target consistency contrast"),
        ],
    )
    def test_each_variant_has_its_loss_terms(self, variant, terms, phantoms):
        method, _ = build_method("cscada_coronary_xa", phantoms["vessels"], variant=variant)
        assert list(method(method.draw(np.random.RandomState(0), 0.9), 0.9)) == terms.split()
        assert method.domain_norms == ("dsbn" in variant or variant == "default")


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("prs2_gland_histology", ["semi-supervised part is off"]),
        ("cscada_coronary_xa", ["No source set", "mean teacher is off"]),
    ],
)
def test_methods_report_parts_disabled_by_missing_data(name, messages, tmp_path, caplog):
    from leanseg.data.phantoms import write_phantoms
    from tests.helpers import train_briefly

    train_briefly(
        name, write_phantoms(tmp_path / "data", PHANTOMS[name], labeled_count=1, test_count=0), tmp_path / "run"
    )
    card = (tmp_path / "run/docs/README.md").read_text()
    assert all(message in caplog.text and message in card for message in messages)


def test_rgb_source_images_adapt_to_volumes_with_classes_matched_by_name(phantoms, tmp_path):
    import shutil

    from leanseg.data.phantoms import write_phantoms
    from tests.helpers import save_json

    data = shutil.copytree(phantoms["abdomen"], tmp_path / "data", ignore=shutil.ignore_patterns("source"))
    write_phantoms(data / "source", "vessels", labeled_count=2, test_count=0)
    save_json(data / "source/dataset.json", {"labels": {"0": "background", "1": "Small_Organ"}})
    batch = build_method("cscada_cardiac_mr", data)[0].draw(np.random.RandomState(0), 0)
    assert batch["source"].shape[1:] == batch["image"].shape[1:]
    assert batch["source_label"].unique().tolist() == [0, 2]


def test_c2fcn_uses_the_segmentation_loss_for_self_pairs_and_the_proxy_loss_for_others(phantoms):
    method = build_method("c2fcn_abdomen_mr", phantoms["abdomen"])[0].double().eval()
    batch = sample_float64_batch(method)
    images, labels, other_pairs = batch["image"], batch["label"], batch["pairs"][:2]
    proxy = method.proxy_loss(
        method.network.predict_proxy(images, other_pairs), labels[other_pairs[:, 0]], labels[other_pairs[:, 1]]
    )
    expected = {"read-out": method.loss(method.network(images), labels), "proxy": method.proxy_weight * proxy}
    torch.testing.assert_close(method(batch, 0), expected)


@pytest.mark.parametrize(
    ("name", "encoder_pattern"),
    [
        ("c2fcn_abdomen_mr", r"network\.base\.encoder\."),
        ("cscada_coronary_xa", r"(network|student|teacher)\.encoder\."),
        ("convcaps_hippocampus_mr", r"network\.(first|to_half|to_quarter|bottleneck)\."),
    ],
)
def test_encoder_parameters(name, encoder_pattern, phantoms):
    method, _ = build_method(name, phantoms[PHANTOMS[name]])
    expected = {parameter for key, parameter in method.named_parameters() if re.match(encoder_pattern, key)}
    assert expected and set(get_encoder_parameters(method)) == expected


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("cscada_coronary_xa", "method#momentum", 1.5),
        ("cscada_coronary_xa", "method#ramp_until", 0),
        ("prs2_gland_histology", "method#pairs", 0),
        ("convcaps_hippocampus_mr", "network#rounds", 0),
        ("convcaps_hippocampus_mr", "network#widths", [8]),
    ],
)
def test_values_outside_the_declared_range_are_rejected(name, setting, value, phantoms):
    with pytest.raises(InputError, match=setting):
        build_method(name, phantoms[PHANTOMS[name]], **{setting: value})
