import copy
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.handlers import from_engine

from leanseg.engine import Budget, Optimizer, Trainer
from leanseg.engine.devices import move_module_to_device, select_training_dtype
from leanseg.engine.training import trainer
from leanseg.engine.training.checkpoints import CheckpointHandler, load_checkpoint
from leanseg.engine.training.stats import TrainingStatsHandler
from leanseg.errors import InputError
from tests.helpers import METHODS, PHANTOMS, assert_same_weights, build_method

CPU = torch.device("cpu")


@pytest.fixture
def method(phantoms):
    return build_method("cscada_coronary_xa", phantoms["vessels"], variant="baseline", batch_size=2)[0]


def create_trainer(method, directory, steps, validate=None):
    engine, stats_handler, saved_weights = (
        Trainer(method, Optimizer(), Budget(steps), CPU),
        TrainingStatsHandler(directory),
        [],
    )
    checkpoint_handler = CheckpointHandler(directory / "checkpoint.pt", saved_weights.append, validate, stats_handler)
    stats_handler.attach(engine)
    checkpoint_handler.attach(engine)
    return engine, checkpoint_handler, saved_weights


def test_the_schedule_follows_elapsed_time(method, monkeypatch):
    monkeypatch.setattr(trainer, "time", type("Clock", (), {"monotonic": itertools.count(step=6).__next__}))
    engine, rates = Trainer(method, Optimizer(learning_rate=1e-3, warmup=0.2), Budget(None, 60), CPU), []
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: rates.append(1e3 * engine.optimizer.param_groups[0]["lr"])
    )
    engine.run()
    assert rates == pytest.approx([0.02, 0.45, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1])


def test_a_worse_model_never_replaces_the_best_even_after_resuming(method, tmp_path):
    scores = iter([0.2, 0.9, 0.3, 0.1])
    engine, _, saved_weights = create_trainer(method, tmp_path, 2, scores.__next__)
    engine.run()
    engine, checkpoint_handler, later = create_trainer(method, tmp_path, 4, scores.__next__)
    for part in (engine, checkpoint_handler):
        part.load_checkpoint_state(load_checkpoint(tmp_path / "checkpoint.pt"))
    engine.run()
    assert_same_weights(later[-1], saved_weights[1])
    assert checkpoint_handler.stats_handler.history["validation"] == [(1, 0.2), (2, 0.9), (3, 0.3), (4, 0.1)]


@pytest.mark.parametrize(("non_finite_steps", "should_finish"), [(range(5, 7), True), (range(15, 999), False)])
def test_a_non_finite_loss_is_skipped_unless_it_persists(method, tmp_path, non_finite_steps, should_finish):
    engine, _, saved_weights = create_trainer(method, tmp_path, 60)
    loss = method.loss
    method.loss = lambda *arguments: loss(*arguments) * (np.nan if engine.step in non_finite_steps else 1)
    if should_finish:
        engine.run()
    else:
        with pytest.raises(InputError, match=r"step 50: the loss \(target\) stays non-finite"):
            engine.run()
    assert engine.finished == should_finish and all(value.isfinite().all() for value in saved_weights[-1].values())


@pytest.mark.parametrize(
    ("name", "patch"),
    [*((name, 32) for name in METHODS), ("convcaps_hippocampus_mr", 16), ("convcaps_hippocampus_mr", 24)],
)
@pytest.mark.parametrize("variant", ["default", "baseline"])
def test_reduced_precision_gradients_agree_with_float32_on_the_smallest_patches(name, patch, variant, phantoms):
    overrides = {"method#source_size": 4} if "cscada" in name else {}  # one patch gives a norm only four values
    method, _ = build_method(name, phantoms[PHANTOMS[name]], variant=variant, **{"planner#patch": patch}, **overrides)
    plan = method.labeled.plan
    move_module_to_device(method, CPU, plan.spatial_dims)
    precision = select_training_dtype(method.network, torch.zeros(1, plan.in_channels, *plan.patch))
    batch, gradients = method.draw(np.random.RandomState(0), 0.9), []
    for enabled in (precision != torch.float32, False):
        clone = copy.deepcopy(method).train()
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            sum(value for key, value in clone(batch, 0.9).items() if "watched" not in key).backward()
        gradients.append([p.grad.flatten() for p in clone.network.parameters() if p.ndim > 2])
    assert min(torch.cosine_similarity(a, b, 0, 1e-20) for a, b in zip(*gradients, strict=True)) > 0.7


def test_3d_feature_maps_with_a_side_of_two_disable_bfloat16():
    assert select_training_dtype(torch.nn.Conv3d(4, 4, 3, padding=1), torch.zeros(1, 4, 2, 8, 8)) == torch.float32


def test_sgd_momentum_is_defined_after_a_skipped_first_step(method):
    engine, loss = Trainer(method, Optimizer(kind="sgd"), Budget(1), CPU), method.loss
    method.loss = lambda *arguments: loss(*arguments) * np.nan
    engine.run()
    buffers = [state["momentum_buffer"] for state in engine.optimizer.state.values()]
    assert len(buffers) == len(list(method.parameters())) and not any(buffer.any() for buffer in buffers)


def test_a_torch_optimizer_keeps_its_own_learning_rate_and_handlers_see_the_loss(method):
    engine, recorded_steps = Trainer(method, partial(torch.optim.RMSprop, lr=1e-4), Budget(3), CPU), []
    get_loss = from_engine(["loss"], first=True)
    engine.add_event_handler(
        Events.ITERATION_COMPLETED,
        lambda: recorded_steps.append((engine.state.iteration, engine.optimizer.param_groups[0]["lr"])),
    )
    engine.run()
    assert recorded_steps == [(1, 1e-4), (2, 1e-4), (3, 1e-4)] and get_loss(engine.state.output) > 0


def test_running_out_of_gpu_memory_names_the_remedy(method):
    def exhaust_memory(*_):
        raise torch.OutOfMemoryError

    method.loss = exhaust_memory
    with pytest.raises(InputError, match=r"ran out of memory at step 0. Lower --planner#patch"):
        Trainer(method, Optimizer(), Budget(1), CPU).run()
