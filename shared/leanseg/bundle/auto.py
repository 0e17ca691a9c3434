"""Choose a shipped bundle from the data, for the bundle name ``auto``."""

from collections.abc import Sequence

from ..data.discovery.cases import Case, Cases
from ..data.planning.class_inference import infer_classes
from ..errors import InputError, logger, raise_validation_errors


def choose_bundle(is_2d: bool, structure_count: int, instances: bool = False, has_source: bool = False) -> str:
    """Return the name of the shipped bundle whose method suits the data, and log it with the reason.

    Args:
        is_2d: whether the images are 2D images and not volumes.
        structure_count: the number of foreground classes.
        instances: whether labels hold one id per object.
        has_source: whether there are labeled cases of a second domain.
    """
    if instances:
        name, reason = "prs2_gland_histology", "the labels hold one id per object"
    elif has_source:
        name = "cscada_coronary_xa" if is_2d else "cscada_cardiac_mr"
        reason = f"there is a labeled source domain, and the images are {'2D' if is_2d else 'volumes'}"
    elif is_2d:
        name, reason = "jointloss_retina_fundus", "the images are 2D, and the labels hold classes"
    elif structure_count == 1:
        name, reason = "cfcn_liver_ct", "the images are volumes with one structure"
    else:
        name, reason = "c2fcn_abdomen_mr", f"the images are volumes with {structure_count} structures"
    logger.info(f"auto chose the method of {name}, because {reason}.")
    return name


def choose_bundle_for_images(
    cases: Sequence[Case], structure_count: int, instances: bool = False, has_source: bool = False
) -> str:
    """Call :func:`choose_bundle` with the dimensionality of the first readable image. No label is read.

    Args:
        cases: the cases whose images are tried in order.
        structure_count: the number of foreground classes.
        instances: whether labels hold one id per object.
        has_source: whether the data has a labeled source domain.
    """
    return choose_bundle(_read_is_2d(cases), structure_count, instances, has_source)


def choose_bundle_for_dataset(cases: Cases) -> str:
    """Call :func:`choose_bundle` for a labeled dataset.

    Labels are read only if the choice depends on undeclared classes. These are then stored in ``cases``, so that
    training does not infer them again.
    """
    raise_validation_errors(cases.errors if not cases.training else [])
    is_2d, classes = _read_is_2d(cases.training or cases.unlabeled or cases.test), cases.select_classes()
    if not (classes or is_2d or cases.source):
        errors: list[str] = []
        classes = infer_classes(cases.training + cases.validation, False, errors)
        cases.classes = None if errors else classes
    return choose_bundle(
        is_2d, len(classes) - 1 if classes else 1, bool(classes and classes.instances), bool(cases.source)
    )


def _read_is_2d(cases: Sequence[Case]) -> bool:
    errors = []
    for case in cases:
        try:
            return case.read(warn=False)[0].is_2d
        except InputError as error:
            errors += error.errors
    raise InputError(*errors or ["The bundle name 'auto' needs at least one image to choose from."])
