"""Select the submitted studies that one served model can learn from, and convert their labels to its label codes."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ....data.discovery.cases import Case
from ....data.labels.label import UNKNOWN, Label
from ....data.labels.schema import IGNORE, LabelSchema, normalize_name
from ....data.labels.sparse_slices import detect_sparse_slices
from ....data.planning.plan import Plan
from ....data.planning.preprocessing import preprocess_image
from ....errors import InputError, logger, raise_validation_errors
from ....io import get_mask_suffix, write_mask
from ....limits import MAX_CODE
from ....parallel import map_collecting_errors
from ...annotation import ABSENT_PREFIX, EMPTY, create_classes
from .coverage import find_unlabeled_voxels
from .datastore import Study
from .submissions import Submission, read_submission


def get_class_names(classes: LabelSchema) -> frozenset[str]:
    """Return the normalized names of the foreground classes."""
    return frozenset(map(normalize_name, classes.names[1:]))


def infer_classes_from_segments(studies: Sequence[Study], other_models: Collection[LabelSchema]) -> LabelSchema | None:
    """Return the classes for a bundle that has no weights yet, or ``None`` if no label has ``label_info``.

    The classes are the segments that are outlined in at least one study. Those that one of ``other_models`` predicts
    are left out, unless there are no others.
    """
    named_studies, errors = [study for study in studies if study.label_info], list[str]()
    if not named_studies:
        return None
    outlined = map_collecting_errors(lambda study: read_submission(study).get_outlined_names(), named_studies, errors)
    raise_validation_errors(errors)
    names: dict[str, str] = {}
    for name in itertools.chain.from_iterable(outlined):
        if not _is_marker(normalize_name(name)):
            names.setdefault(normalize_name(name), name)
    if not names:
        raise InputError("Every submitted segment is empty. Outline a structure, submit the label, then train.")
    served_names = frozenset().union(*map(get_class_names, other_models))
    selected = [name for key, name in names.items() if key not in served_names] or list(names.values())
    logger.info(f"Classes from the submitted segments: {', '.join(selected)}.")
    return create_classes(selected)


def add_ignore_code(classes: LabelSchema) -> LabelSchema:
    """Return ``classes`` with a label code for unlabeled voxels. It is not 255, which binary masks use."""
    code = next(code for code in range(MAX_CODE, 0, -1) if code not in classes.code_to_index)
    return classes if classes.ignore else classes.model_copy(update={"ignore": (code,)})


@dataclass(frozen=True)
class ConvertedStudy:
    """A study as a training case.

    Attributes:
        case: the image and the converted label.
        has_unlabeled_voxels: whether the label needs the schema that :func:`add_ignore_code` returns.
    """

    case: Case
    has_unlabeled_voxels: bool = False

    @property
    def is_partial(self) -> bool:
        return self.has_unlabeled_voxels or self.case.labeled_classes is not None or self.case.empty_slices == "ignore"


@dataclass(frozen=True)
class LabelConverter:
    """Converts submitted labels for one model.

    Attributes:
        classes: the model's classes, or ``None`` if training must infer them from the label values.
        plan: the model's plan, or ``None`` if it has no weights yet.
        other_models: the classes of the other models in the server. Slicer submits their segments too.
        output_directory: where the converted labels are written.
        has_declared_classes: whether ``--structures`` fixed the order of ``classes`` before any label was submitted.
    """

    classes: LabelSchema | None
    plan: Plan | None
    other_models: Collection[LabelSchema]
    output_directory: Path
    has_declared_classes: bool = False

    def convert_studies(self, studies: Sequence[Study]) -> list[ConvertedStudy | None]:
        """Return a case with a converted label for each study, or ``None`` for a study that is skipped.

        Raises:
            InputError: if a label is unreadable or ambiguous, or if every study is skipped.
        """
        errors: list[str] = []
        results = map_collecting_errors(lambda item: self._convert_study(*item), enumerate(studies), errors)
        raise_validation_errors(errors)
        skip_messages = [result for result in results if isinstance(result, str)]
        if len(skip_messages) == len(results):
            raise InputError("No submitted label suits this model. Submit one, then train.", *skip_messages)
        for message in skip_messages:
            logger.warning(f"Skipped {message}")
        return [result if isinstance(result, ConvertedStudy) else None for result in results]

    def _convert_study(self, index: int, study: Study) -> ConvertedStudy | str:
        """Return the converted case, or a message that says why the study is skipped."""
        classes = self.classes
        submission = read_submission(study, classes.colours if classes else None)
        if self.plan and self.other_models:
            try:
                preprocess_image(submission.scan, self.plan)
            except InputError as error:  # a study for another model, such as an MR volume beside a CT model
                return str(error)
        scan, label_map = submission.scan, submission.label_map
        path = self.output_directory / str(index) / f"{study.case.name}{get_mask_suffix(scan)}"
        case = replace(study.case, label=path, empty_slices="background")
        if classes is None:
            write_mask(label_map.array, scan, path)
            is_sparse = detect_sparse_slices(Label(label_map.array), scan)
            return ConvertedStudy(replace(case, empty_slices="ignore") if is_sparse else case)
        if study.label_info:
            name_to_index = self._match_segments(submission, classes)
            if isinstance(name_to_index, str):
                return f"{case.name}: {name_to_index}"
            indices = submission.map_segments_to_indices(name_to_index)
            if len(name_to_index) < len(classes) - 1:
                # A class that encloses others is named as a region, so that those remain possible inside it.
                keys = [
                    name if name in classes.get_regions() else str(code)
                    for name, code in zip(classes.names, classes.output_codes, strict=True)
                ]
                case = replace(case, labeled_classes=tuple(keys[index] for index in name_to_index.values()))
            is_ignored, is_marked_empty = (submission.map_segments_to_indices({key: 1}) > 0 for key in (IGNORE, EMPTY))
        elif self.plan is None and len(classes) > 2 and not self.has_declared_classes:
            return f"{case.name}: the label has no segment names, so its values cannot be matched to the classes."
        else:
            indices = submission.map_values_to_indices(classes)
            is_ignored, is_marked_empty = indices == UNKNOWN, np.zeros(indices.shape, bool)
            indices = indices.clip(0)
        is_ignored |= find_unlabeled_voxels(
            classes.to_class_indices(indices), is_marked_empty, scan, study.had_proposal
        )
        mask = classes.to_label_codes(indices)
        if is_ignored.any():
            mask = np.where(is_ignored, np.uint16(add_ignore_code(classes).ignore[0]), mask)
        write_mask(mask, scan, path)
        return ConvertedStudy(case, bool(is_ignored.any()))

    def _match_segments(self, submission: Submission, classes: LabelSchema) -> dict[str, int] | str:
        """Return the index of each class that the label covers, by name, or the reason why the study is skipped.

        Slicer submits every offered segment, so an empty segment does not show that a structure is absent. A class is
        covered if it is outlined, or if a segment is named ``no CLASS``.
        """
        own_names, other_name_sets = get_class_names(classes), list(map(get_class_names, self.other_models))
        outlined = set(map(normalize_name, submission.get_outlined_names()))
        unknown = {name for name in outlined.difference(own_names, *other_name_sets) if not _is_marker(name)}
        if classes.is_unnamed and len(classes) == 2 and len(unknown) == 1 and not own_names & submission.segment_names:
            return dict.fromkeys(unknown, 1)  # the model was trained on this segment without its name
        covered = {name for name in own_names if name in outlined or ABSENT_PREFIX + name in submission.segment_names}
        if EMPTY in outlined and not covered and not unknown:
            covered = set(own_names)
        if not covered or (covered != own_names and outlined in other_name_sets):
            missing = sorted(own_names - covered)
            return (
                f"the label outlines {_format_names(outlined) or 'nothing'} but not {_format_names(missing)}. If a "
                f"structure is absent, add an empty segment with a name such as '{ABSENT_PREFIX}{missing[0]}'."
            )
        if unknown:
            logger.warning(
                f"{submission.label_map.path}: the model has no class {_format_names(unknown)}; counted as background."
            )
        return {key: index for index, key in enumerate(map(normalize_name, classes.names)) if key in covered}


def _is_marker(name: str) -> bool:
    return name in (IGNORE, EMPTY) or name.startswith(ABSENT_PREFIX)


def _format_names(names: Collection[str]) -> str:
    return ", ".join(f"'{name}'" for name in sorted(names))
