"""Compare the masks of the optimized predictor, and of bfloat16, with those of the unmodified network."""

from unittest import mock

import torch

from leanseg.bundle.files import load_plan_and_network, load_predictor
from leanseg.data import find_cases
from leanseg.engine import Predictor
from leanseg.engine.inference import predictor
from tests.benchmarks.accuracy import TASKS
from tests.helpers import compute_dice


class Bfloat16Network(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, image):
        with torch.autocast(image.device.type, torch.bfloat16):
            return self.network(image).float()


def compare_masks(options):
    """The minimum Dice over test cases and classes. The reference runs on the CPU in the default memory format."""
    for task in TASKS:
        plan, network = load_plan_and_network(options.model(task))
        optimized, reference = load_predictor(options.model(task), options.device), Predictor(plan, network)
        reference.network = network
        predictors = {
            "as shipped": optimized,
            "in bfloat16": Predictor(plan, Bfloat16Network(network), optimized.device),
        }
        min_dice = dict.fromkeys(predictors, 1.0)
        for case in find_cases(options.tasks / f"{task}.json").test:
            scan = case.read()
            with mock.patch.object(predictor, "get_memory_format", lambda _: torch.contiguous_format):
                expected = reference(*scan).labels.clip(max=len(plan.classes) - 1)
            for name, candidate in predictors.items():
                y_pred = candidate(*scan).labels.clip(max=len(plan.classes) - 1)
                classes = range(1, int(expected.max()) + 1)
                min_dice[name] = min(
                    [min_dice[name], *(compute_dice(y_pred == index, expected == index) for index in classes)]
                )
        yield {"task": f"`{task}`", **{name: f"{value:.4f}" for name, value in min_dice.items()}}
