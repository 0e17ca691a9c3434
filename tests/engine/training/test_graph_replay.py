"""The GPU's code path on the CPU: operations are captured once, without reading a value back, and then replayed."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leanseg.data.sampling.patches import PatchSampler
from leanseg.engine import Budget, Optimizer, Trainer
from leanseg.transforms import device_objects, objects, transfer
from leanseg.transforms.cuda_graphs import CudaGraphRunner
from tests.helpers import METHODS, PHANTOMS, assert_same_gradients, build_method

CPU = torch.device("cpu")
aten = torch.ops.aten


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same memory, and refuses those that need the host."""

    SYNCHRONIZING_OPERATIONS = (aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.lift_fresh, aten.equal)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket not in self.SYNCHRONIZING_OPERATIONS
        result = operation(*arguments, **options or {})
        if operation.namespace == "aten" and not (operation.is_view or torch.Tag.inplace_view in operation.tags):
            self.calls.append((operation, arguments, options or {}, result))
        return result

    def run_warmup(self, function):
        return function()

    def capture_graph(self, function):
        calls = self.calls = []
        with self:
            outputs = function()

        replay_counter = itertools.count()

        @torch.no_grad()
        def replay():
            is_first = not next(replay_counter)  # unlike a CUDA capture, this one has already run the operations
            for operation, arguments, options, result in () if is_first else calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)

        return replay, outputs


@pytest.fixture
def async_cpu(monkeypatch):
    monkeypatch.setattr(transfer, "ASYNC_DEVICE_TYPES", {"cpu"})


def set_graph_backend(method, backend):
    for name, value in list(vars(method).items()):
        if isinstance(value, PatchSampler):
            setattr(method, name, replace(value, graph_backend=backend))


@pytest.mark.parametrize("name", METHODS)
def test_replayed_steps_train_the_same_weights(name, phantoms, async_cpu):
    eager = build_method(name, phantoms[PHANTOMS[name]])[0]
    for layer in eager.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0
    replayed = copy.deepcopy(eager)
    set_graph_backend(replayed, Tape())
    trainers = [Trainer(method, Optimizer(), Budget(9), CPU, amp=False) for method in (eager, replayed)]
    for trainer in trainers:
        trainer.run()
    assert trainers[1].step_runner.graphs and replayed.labeled._gather_runner.graphs
    torch.testing.assert_close(trainers[1].state.output, trainers[0].state.output)
    torch.testing.assert_close(dict(replayed.named_parameters()), dict(eager.named_parameters()))


@pytest.mark.parametrize("name", METHODS)
def test_gathered_batches_equal_copied_ones(name, phantoms, monkeypatch):
    method = build_method(name, phantoms[PHANTOMS[name]])[0]
    gathering = copy.deepcopy(method)
    expected = [method.draw(np.random.RandomState(seed), 0.9) for seed in range(4)]
    monkeypatch.setattr(transfer, "ASYNC_DEVICE_TYPES", {"cpu"})
    for seed, batch in enumerate(expected):
        for key, value in gathering.draw(np.random.RandomState(seed), 0.9).items():
            assert torch.isclose(value, batch[key], atol=2e-3).float().mean() > 0.999, key
    assert gathering.labeled._packed_cases and not method.labeled._packed_cases


def test_a_function_that_cannot_be_captured_runs_eagerly(caplog):
    class FailingTape(Tape):
        def capture_graph(self, function):
            raise RuntimeError("out of memory")

    runner = CudaGraphRunner(lambda batch: {"loss": batch["image"].sum()}, CPU, FailingTape())
    assert [runner({"image": torch.full((2,), n)})["loss"] for n in range(6)] == [0, 2, 4, 6, 8, 10]
    assert caplog.text.count("out of memory") == 1


@pytest.mark.parametrize("name", ["convcaps_hippocampus_mr", "prs2_gland_histology", "jointloss_retina_fundus"])
def test_the_gpus_form_of_a_loss_equals_the_cpus(name, phantoms, monkeypatch):
    method = build_method(name, phantoms[PHANTOMS[name]])[0].double()
    batch = method.draw(np.random.RandomState(0), 0.2)
    batch["image"] = batch["image"].double()
    on_cpu = sum(method(batch, 0.2).values())
    monkeypatch.setattr(transfer, "ASYNC_DEVICE_TYPES", {"cpu"})
    assert_same_gradients(sum(method(batch, 0.2).values()), on_cpu, method.parameters())


@given(st.integers(0, 1000), st.floats(0, 3), st.floats(0.2, 0.8))
def test_device_components_equal_scipys(seed, blur, fraction):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).random((2, 128, 150)), (0, blur, blur))
    masks = field > np.quantile(field, fraction)
    expected = np.stack([objects.label_components(mask) for mask in masks])
    assert np.array_equal(device_objects.label_components(torch.tensor(masks)), expected)
    assert np.array_equal(device_objects.relabel_sequential(torch.tensor(expected * 7).long()), expected)
