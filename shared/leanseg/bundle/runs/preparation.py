"""Prepare a training run: validate and split the cases, create the plan and initialize the network."""

from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from ...data.discovery.cases import Case, Cases
from ...data.discovery.channels import match_channels
from ...data.labels.schema import LabelSchema
from ...data.planning.fingerprint import CaseFingerprint, DatasetFingerprint, analyze_dataset
from ...data.planning.label_stats import LabelStats
from ...data.planning.plan import ComponentConfig, Plan
from ...data.planning.planner import Planner, check_cases_fit_plan
from ...data.planning.resolution import refine_target_grid
from ...data.planning.split import Split, split_cases
from ...errors import InputError, logger, raise_validation_errors
from ...networks import describe_network
from ...networks.imagenet import load_imagenet
from ..config.parsing import Config
from ..config.settings import TrainingSettings
from ..files import PlanAndNetwork, create_network

_MAX_UNLABELED_CASES = 200
_MAX_UNLABELED_BYTES = 2**29


@dataclass(frozen=True)
class TrainingSetup:
    """The plan and the cases of a run, which are fixed before the first step."""

    planner: Planner
    plan: Plan
    split: Split
    source_classes: LabelSchema | None


def prepare_training(
    config: Config, settings: TrainingSettings, cases: Cases, pretrained_plan: Plan | None = None
) -> TrainingSetup:
    """Validate the cases that the method uses, split them and create the plan.

    Args:
        config: the training config, with its variant applied.
        settings: the settings of ``config``.
        cases: the data set.
        pretrained_plan: the plan of the ``init_from`` bundle.
    """
    planner, method = config.build("planner"), config.build("method")
    sections = getattr(method, "func", method).uses
    logger.info(f"Cases: {cases.describe_counts()}.")
    if settings.self_training and "unlabeled" not in sections:
        sections, cases = (*sections, "unlabeled"), replace(cases, unlabeled=_subsample_unlabeled(cases.unlabeled))
    if unused := [name for name in ("unlabeled", "source") if name not in sections and getattr(cases, name)]:
        logger.info(f"This method does not learn from {' or '.join(unused)} cases.")
        cases = replace(cases, **{name: [] for name in unused})  # type: ignore[arg-type]
    dataset = analyze_dataset(cases, planner.instances)
    raise_validation_errors(dataset.errors)
    return plan_run(config, settings, dataset, pretrained_plan)


def _subsample_unlabeled(cases: list[Case]) -> list[Case]:
    """Return a deterministic sample of limited size, because self-training labels only that much in one round."""
    indices, byte_count = [], 0
    for index in np.random.RandomState(0).permutation(len(cases))[:_MAX_UNLABELED_CASES]:
        indices.append(index)
        files = (file for path in cases[index].image for file in (path, *path.glob("*")))
        byte_count += sum(file.stat().st_size for file in files if file.is_file())
        if byte_count > _MAX_UNLABELED_BYTES:
            break
    if len(indices) < len(cases):
        logger.info(f"Self-training takes {len(indices)} of the unlabeled cases.")
    return [cases[index] for index in sorted(indices)]


def plan_run(
    config: Config, settings: TrainingSettings, dataset: DatasetFingerprint, pretrained_plan: Plan | None = None
) -> TrainingSetup:
    """Split ``dataset``, which must have no errors, and create its plan. See :func:`prepare_training`."""
    assert dataset.classes is not None
    planner, network = config.build("planner"), ComponentConfig(**describe_network(config.build("network")))
    min_patients = 1 if "validation_fraction" in settings.model_fields_set else settings.validate_from
    split = split_cases(dataset, settings.validation_fraction, settings.seed, min_patients)
    plan = planner.create_plan(split.training, dataset.classes, dataset.cases.modality)
    if pretrained_plan is not None:
        plan = _adapt_to_pretrained_plan(plan, pretrained_plan, split.training, dataset.cases)
    if settings.plan is not None:
        edited = Plan.load(settings.plan)
        if edited.classes.names != plan.classes.names:
            raise InputError(f"{settings.plan}: is for the classes {edited.classes.names}, not {plan.classes.names}.")
        channel_names = edited.channel_names or (plan.channel_names if edited.channels == plan.channels else ())
        plan = edited.model_copy(update={"classes": plan.classes, "channel_names": channel_names})
    plan = plan.model_copy(update={"network": network})
    check_cases_fit_plan(plan, split.training + split.validation + split.unlabeled)
    if pretrained_plan is None or pretrained_plan.classes.names != plan.classes.names:
        _check_classes_are_learnable(plan.classes, [case.label for case in split.training if case.label])
    return TrainingSetup(planner, plan, split, dataset.source_classes)


def _check_classes_are_learnable(classes: LabelSchema, labels: list[LabelStats]) -> None:
    """Refuse a class that no label shows or rules out, since the model would predict it at random."""
    sizes = np.sum([label.sizes for label in labels], 0)
    open_classes = frozenset.intersection(*(label.open_classes for label in labels))
    absent = {name: indices for name, indices in classes.get_regions().items() if not sizes[list(indices)].any()}
    if undecided := [name for name, indices in absent.items() if open_classes.issuperset(indices)]:
        raise InputError(
            f"No training case outlines {', '.join(undecided)}, so the model could not learn where that is. Outline it "
            "in at least one case, or leave it out of the classes with --structures."
        )
    if absent:
        logger.warning(f"No training label shows {', '.join(absent)}, so the model will never predict that.")


def _adapt_to_pretrained_plan(plan: Plan, pretrained: Plan, training: list[CaseFingerprint], cases: Cases) -> Plan:
    """Return ``plan`` with the channel order of ``pretrained`` and, for the same task, with its preprocessing."""
    is_same_task = _get_task_signature(pretrained) == _get_task_signature(plan)
    if pretrained.channel_names and pretrained.channels == plan.channels and (plan.channel_names or is_same_task):
        match_channels(plan.channel_names, pretrained.channel_names, cases.origin)  # raises if the names differ
        plan = plan.model_copy(update={"channel_names": pretrained.channel_names})
    if not is_same_task:
        return plan
    inherited = pretrained.model_copy(
        update={name: getattr(plan, name) for name in ("classes", "channel_names", "postprocessing")}
        | {
            "mirroring": pretrained.mirroring and plan.mirroring,
            "flip_average": pretrained.flip_average and plan.mirroring,
        }
    )
    # A grid that is too coarse for the new labels is not inherited.
    return inherited if refine_target_grid(inherited, training, plan.postprocessing.margin) == inherited else plan


def initialize_network(
    plan: Plan, settings: TrainingSettings, pretrained_model: PlanAndNetwork | None = None
) -> tuple[nn.Module, str]:
    """Return the network and a description of its initial weights.

    Args:
        plan: the plan of the run.
        settings: the training settings.
        pretrained_model: the ``init_from`` model. Tensors whose shape depends on the classes may be reinitialized.
    """
    network = create_network(plan)
    if pretrained_model is None:
        has_imagenet_weights = settings.pretrained and load_imagenet(network, settings.pretrained)
        return network, "ImageNet" if has_imagenet_weights else "random weights"
    _load_matching_weights(network, plan, pretrained_model, settings)
    return network, "another bundle"


def _load_matching_weights(
    network: nn.Module, plan: Plan, pretrained_model: PlanAndNetwork, settings: TrainingSettings
) -> None:
    pretrained_plan, pretrained_network = pretrained_model
    if any(
        getattr(pretrained_plan, name) != getattr(plan, name) for name in ("network", "in_channels", "spatial_dims")
    ):
        raise InputError(
            f"init_from: {settings.init_from} has another network ({_describe_network(pretrained_plan)}) than this run "
            f"({_describe_network(plan)}). Train from that bundle's own config, on data with the same channels."
        )
    state = network.state_dict()
    matching = {key: value for key, value in pretrained_network.state_dict().items() if value.shape == state[key].shape}
    if count := len(state) - len(matching):
        logger.info(f"The classes differ from those of {settings.init_from}, so {count} tensors are reinitialized.")
    network.load_state_dict(state | matching)


def _get_task_signature(plan: Plan) -> tuple[object, ...]:
    return plan.classes.names, plan.pictures, plan.in_channels, plan.spatial_dims, plan.intensity.name


def _describe_network(plan: Plan) -> str:
    assert plan.network is not None
    return f"{plan.network.name} {plan.network.args}, {plan.in_channels} input channels"
