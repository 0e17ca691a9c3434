import copy

import pytest
import torch
from torch import nn

from leanseg.networks import ExponentialMovingAverage


def test_worked_example_and_state_round_trip():
    network = nn.BatchNorm1d(1)
    average = ExponentialMovingAverage(network)
    network.load_state_dict({"weight": torch.tensor([5.0]), "running_mean": torch.tensor([8.0])}, strict=False)
    average.update(0.25)
    restored = ExponentialMovingAverage(network)
    restored.load_state_dict(average.state_dict())
    restored.update(0.5)
    values = {name: tensor.item() for name, tensor in restored.state_dict().items()}
    assert values == {"weight": 3.5, "bias": 0, "running_mean": 5, "running_var": 1}


@pytest.mark.parametrize(("include_buffers", "expected_mean"), [(True, 2), (False, 0)])
def test_updates_a_teacher_in_place(include_buffers, expected_mean):
    student = nn.BatchNorm1d(1)
    teacher = copy.deepcopy(student)
    average = ExponentialMovingAverage(student, teacher, include_buffers)
    student.weight.data += 4
    student.running_mean += 4
    average.update(0.5)
    assert (teacher.weight.item(), teacher.running_mean.item(), student.weight.item()) == (3, expected_mean, 5)
