"""Run these on a GPU with ``make gpu``."""

import copy

import numpy as np
import pytest
import torch

from leanseg.bundle import load_predictor
from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config
from leanseg.commands.evaluate import evaluate_model
from leanseg.data import find_cases
from leanseg.engine import Budget, Optimizer, Trainer
from tests.engine.training.test_graph_replay import set_graph_backend
from tests.helpers import BUNDLES, PHANTOMS, build_method, compute_dice, train_briefly

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

RECIPES = [
    *((name, v, False) for name in BUNDLES for v in ("default", *Config.read(find_bundle(name)).entries["variants"])),
    *((name, "default", True) for name in BUNDLES),
]


GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("name", "variant", "paper"), RECIPES)
def test_batches_and_losses_equal_those_on_the_cpu(name, variant, paper, phantoms):
    overrides = {"variant": variant} | ({"batch_size": 2} if name.startswith("convcaps") else {})
    on_cpu, on_gpu = (build_method(name, phantoms[PHANTOMS[name]], paper, d, **overrides)[0] for d in ("cpu", GPU))
    on_gpu.load_state_dict(on_cpu.state_dict())
    batch, gpu_batch = (method.draw(np.random.RandomState(0), 0.9) for method in (on_cpu, on_gpu))
    for key in batch.keys() & {"image", "source"}:
        torch.testing.assert_close(gpu_batch[key].cpu(), batch[key], atol=2e-2, rtol=0)
    for method in (on_cpu.eval(), on_gpu.cuda().eval()):
        for layer in method.modules():
            if isinstance(layer, torch.nn.Dropout | torch.nn.Dropout2d):
                layer.p = 0
    losses = on_gpu({key: value.cuda() for key, value in batch.items()}, 0.9)
    torch.testing.assert_close(losses, on_cpu(batch, 0.9), check_device=False, rtol=2e-2, atol=2e-3)


@pytest.mark.parametrize(("name", "variant", "paper"), RECIPES)
def test_every_recipe_steps_in_mixed_precision(name, variant, paper, phantoms, caplog):
    method, config = build_method(name, phantoms[PHANTOMS[name]], paper, GPU, variant=variant)
    trainer = Trainer(method, config.build("optimizer"), Budget(12), GPU)
    trainer.run()
    assert trainer.state.output[0]["loss"].isfinite() and "capture failed" not in caplog.text


@pytest.mark.parametrize("name", BUNDLES)
def test_graphs_give_the_losses_of_eager_steps(name, phantoms):
    replayed = build_method(name, phantoms[PHANTOMS[name]], device=GPU)[0]
    eager = copy.deepcopy(replayed)
    set_graph_backend(eager, None)
    trainers = [Trainer(m, Optimizer(learning_rate=1e-4), Budget(30), GPU, amp=False) for m in (eager, replayed)]
    for trainer in trainers:
        trainer.run()
    assert trainers[1].step_runner.graphs
    torch.testing.assert_close(trainers[1].state.output, trainers[0].state.output, rtol=0.05, atol=0.01)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_step_never_waits_for_the_gpu(name, phantoms):
    method = build_method(name, phantoms[PHANTOMS[name]], device=GPU)[0]
    set_graph_backend(method, None)
    trainer = Trainer(method, Optimizer(), Budget(20), GPU)
    trainer.run()
    trainer.budget = Budget(25)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.step == 25


@pytest.mark.parametrize("name", BUNDLES)
def test_learns_in_mixed_precision_and_predicts_alike_on_the_cpu(name, phantoms, tmp_path):
    data = phantoms[PHANTOMS[name]]
    trainer = train_briefly(name, data, tmp_path / "run", max_steps=600, device="cuda", self_training=True)
    assert trainer.precision != torch.float32 and trainer.pseudo_labeler.round
    assert evaluate_model(tmp_path / "run", data, tmp_path / "scores", device="cuda").tables["summary"][0]["dice"] > 0.7
    scan, _ = find_cases(data).test[0].read()
    assert (
        compute_dice(*(load_predictor(tmp_path / "run", device)(scan).labels > 0 for device in ("cuda", "cpu")))
        >= 0.999
    )
