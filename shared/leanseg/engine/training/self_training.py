"""Self-training for any method: the model labels the unlabeled cases, and then trains on those pseudo-labels too."""

import copy
import math
from typing import Any

import numpy as np
import torch

from ...data.sampling.cache import CachedCase, sample_class_locations
from ...methods.base import Method
from ...networks import ExponentialMovingAverage
from ..inference.postprocessing import discretize_probabilities, keep_largest_components
from ..inference.prediction import compute_confidence
from ..inference.predictor import Predictor

_ROUND_STARTS = (0.4, 0.6, 0.8)  # fractions of the run; earlier pseudo-labels reinforce the network's early errors
_EMA_INTERVAL = 4
_EMA_DECAY = 0.95
_MIN_STEPS = 400
_MIN_CONFIDENCE = 0.5
_MAX_VOXELS_PER_ROUND = 2**25
_BALANCING_CASES = 8
_BALANCING_VOXELS = 2**17


class PseudoLabeler:
    """Keeps an exponential moving average of the network's weights, and labels whole cases with it in a few rounds.

    Unlike patches, whole cases can get the plan's postprocessing, and labeling them adds nothing to a training step.
    A partially labeled case is completed, with only those classes that its label leaves possible.
    """

    def __init__(self, method: Method, unlabeled_cases: list[CachedCase], seed: int = 0) -> None:
        self.method, self.labeled, self.seed = method, method.labeled, seed
        self.unlabeled = [*unlabeled_cases, *(case for case in self.labeled.cases if case.is_incomplete)]
        self.round = 0
        method.messages.append(
            "Self-training: later in the run, it also learns from its own labels of what is unlabeled."
        )
        self._ema: ExponentialMovingAverage | None = None  # created once the network is on its device
        self._round_weights: dict[str, torch.Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        """Pseudo-labels are not saved, since the weights of the current round reproduce them."""
        return {
            "round": self.round,
            "average": self._ema.state_dict() if self._ema else {},
            "used": self._round_weights,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round, self._round_weights = state["round"], state["used"]
        if state["average"]:
            self._ema = ExponentialMovingAverage(self.method.network)
            self._ema.load_state_dict(state["average"])
        if self.round:
            self._label_cases()

    def after_step(self, step: int, progress: float) -> None:
        if step % _EMA_INTERVAL:
            return
        self._ema = self._ema or ExponentialMovingAverage(self.method.network)
        self._ema.update(max(1 - _EMA_DECAY, 10 * _EMA_INTERVAL / (step + 10 * _EMA_INTERVAL)))
        due_round = sum(progress >= start for start in _ROUND_STARTS)
        if due_round > self.round and step >= _MIN_STEPS:
            self.round, self._round_weights = due_round, copy.deepcopy(self._ema.state_dict())
            self._label_cases()

    def _label_cases(self) -> None:
        plan, labeled_cases = self.labeled.plan, list(self.labeled.cases)
        network = copy.deepcopy(self.method.network)
        network.load_state_dict(self._round_weights, strict=False)
        postprocessing = plan.postprocessing.model_copy(update={"margin": 0, "threshold": 0.5})
        plan = plan.model_copy(update={"postprocessing": postprocessing, "overlap": None, "flip_average": False})
        predictor, rng = Predictor(plan, network, self.labeled.device), np.random.RandomState([self.seed, self.round])
        indices = rng.permutation(len(labeled_cases))[:_BALANCING_CASES]
        factors = _measure_balancing_factors(predictor, [labeled_cases[index] for index in indices])
        pseudo_labeled, voxel_count = [], 0
        for case in (self.unlabeled[index] for index in rng.permutation(len(self.unlabeled))):
            probabilities = predictor.predict_probabilities(case.image)
            if case.is_partial:
                class_table = self.method.class_merger.class_table.to(probabilities.device)
                is_possible = class_table[case.targets["label"].to(probabilities.device).long()].movedim(-1, 0)
                probabilities.clamp_(min=1e-12).mul_(is_possible).div_(probabilities.sum(0))
            if compute_confidence(probabilities, {}) >= _MIN_CONFIDENCE:
                probabilities *= factors[:, None, None, None].to(probabilities.device)
                pseudo_labeled.append(self._create_case(case, predictor, probabilities.div_(probabilities.sum(0))))
            if (voxel_count := voxel_count + case.image[0].numel()) >= _MAX_VOXELS_PER_ROUND:
                break
        self.method.set_training_cases(_oversample_to_balance(labeled_cases, pseudo_labeled))

    def _create_case(self, case: CachedCase, predictor: Predictor, probabilities: torch.Tensor) -> CachedCase:
        plan, targets = predictor.plan, case.get_target_arrays()
        given_label = targets.get("label")
        keep_largest_components(probabilities, plan, given_label)
        labels = discretize_probabilities(probabilities, plan, case.image.shape[1:], targets.get("field"))
        targets |= plan.task.convert_to_targets(labels)
        if given_label is not None:  # postprocessing must not override the user's label
            class_table = self.method.class_merger.class_table.cpu().numpy()
            is_possible = class_table[given_label, targets["label"]]
            targets["label"] = np.where(is_possible, targets["label"], given_label)
        targets |= self.method.derive(targets)
        tensors = {name: torch.from_numpy(array).to(self.labeled.device) for name, array in targets.items()}
        patient = case.patient + (0 if case.is_partial else len(self.labeled.cases))
        return CachedCase(case.image, tensors, patient, sample_class_locations(targets["label"]))


def _measure_balancing_factors(predictor: Predictor, cases: list[CachedCase]) -> torch.Tensor:
    """Only wholly labeled slices show how large each class is. Without any, the factors are 1."""
    samples, device = [], predictor.device
    for case in cases:
        label = case.targets["label"].to(device)
        is_whole = (label >= 0).flatten(1).all(1)
        if not is_whole.any():
            continue
        probabilities = predictor.predict_probabilities(case.image)
        keep_largest_components(probabilities, predictor.plan)
        probabilities, label = probabilities.to(device)[:, is_whole], label[is_whole]
        stride = label.numel() // _BALANCING_VOXELS | 1
        samples.append((probabilities.flatten(1)[:, ::stride], label.flatten()[::stride]))
    if not samples:
        return torch.ones(len(predictor.plan.classes))
    probabilities, labels = (torch.cat(parts, -1) for parts in zip(*samples, strict=True))
    return compute_balancing_factors(probabilities, labels)


def compute_balancing_factors(probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return class factors with which the argmax gives each class as many voxels as it has in ``labels``.

    Networks oversegment slightly. Without the factors, each round would learn the previous round's excess.

    Args:
        probabilities: ``(classes, voxels)``.
        labels: ``(voxels,)`` class indices.
    """
    scores, biases = probabilities.clamp(min=1e-12).log(), probabilities.new_zeros(len(probabilities), 1)
    for index in 4 * list(range(1, len(scores))):
        if size := int((labels == index).sum()):
            biases[index] = -math.inf
            margins = scores[index] - (scores + biases).amax(0)
            biases[index] = -margins.topk(size, sorted=False).values.min().clamp(-6, 6)
    return biases[:, 0].exp()


def _oversample_to_balance(*groups: list[CachedCase]) -> list[CachedCase]:
    """Repeat the cases so that uniform sampling takes about equally many from each non-empty group."""
    group_size = 10 * max(map(len, groups))
    return [case for group in groups if group for case in group * (group_size // len(group))]
