"""The files that ``leanseg suggest`` writes: drafts, a datalist, a table, a contact sheet and a color table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from PIL import Image

from ..data.discovery.cases import Case, Cases, get_output_names
from ..data.discovery.datalist_writer import format_datalist
from ..data.labels.drafts import build_draft, choose_draft_codes, get_record_path
from ..data.labels.label import UNKNOWN, Label, apply_lookup_table
from ..data.labels.schema import IGNORE, LabelSchema
from ..engine.inference.predictor import Predictor
from ..engine.selection.features import find_labeled_slices
from ..engine.selection.ranking import Suggestion
from ..errors import InputError
from ..io import Scan, get_mask_suffix, write_mask, write_text
from ..io.dicom.numbering import read_image_number
from ..report.overlays import get_class_color, render_tile, write_contact_sheet
from ..report.tables import write_csv
from ..transforms.orientation import PLANES
from .outputs import FileRecord, OutputDirectory

TABLE, SHEET, DATALIST, COLOR_TABLE = "suggestions.csv", "suggestions.png", "dataset.json", "colors.ctbl"
NUMBERING = "slice counts from 0 (3D Slicer, nibabel); slice_from_1 counts from 1 (ITK-SNAP)"
KIND = "suggestion"
_RECORD = FileRecord(kind=KIND)
_DRAFT_OPTIONS: dict[str, Any] = {"labeled_classes": None, "empty_slices": None}


class SuggestionDirectory:
    """Stages one round of suggestions, which replaces an earlier round only if none of its files was modified.

    Args:
        outputs: the open output directory.
        cases: the dataset.
        classes: the classes to label.
        predictor: the model that fills the drafts, or ``None`` for blank drafts.

    Attributes:
        rows: the rows of the table, by rank.
        drafts: the path of each case's draft.
    """

    def __init__(
        self, outputs: OutputDirectory, cases: Cases, classes: LabelSchema, predictor: Predictor | None
    ) -> None:
        self.outputs, self.cases, self.classes, self.predictor = outputs, cases, classes, predictor
        self.rows: dict[int, dict[str, Any]] = {}
        self.drafts: dict[Case, Path] = {}
        self._tiles: dict[int, Image.Image] = {}
        self._ignore_code = self._marker_code = 0
        self._class_mapping = _match_model_classes(predictor.plan.classes, classes) if predictor else np.zeros(1)
        root = outputs.root.resolve()
        if any(case.label and case.label.resolve().is_relative_to(root / "drafts") for case in cases.training):
            raise InputError(f"{outputs.root}: holds the labels of the data. Give each round a new output directory.")
        outputs.check_replaceable([*outputs.list_names(KIND), TABLE, SHEET, DATALIST, COLOR_TABLE])

    def write_suggestions(self, suggestions: Sequence[Suggestion]) -> None:
        """Write all files for ``suggestions``, which are in order of rank."""
        by_case: dict[Case, dict[int, Suggestion]] = {}
        for rank, suggestion in enumerate(suggestions, 1):
            by_case.setdefault(suggestion.case, {})[rank] = suggestion
        pool = [*self.cases.training, *self.cases.unlabeled]
        for case, name in zip(pool, get_output_names(pool), strict=True):
            if case in by_case:
                self._stage_draft(case, name, by_case[case])
        self.rows = dict(sorted(self.rows.items()))
        with self.outputs.stage_file(TABLE, _RECORD) as path:
            write_csv(path, list(self.rows.values()))
        with self.outputs.stage_file(SHEET, _RECORD) as path:
            write_contact_sheet([self._tiles[rank] for rank in self.rows], path)
        self._stage_text(COLOR_TABLE, self._format_color_table())
        self._stage_text(DATALIST, json.dumps(self._build_datalist(), indent=1) + "\n")
        self.outputs.commit(self.outputs.list_names(KIND))

    def _stage_text(self, name: str, text: str) -> None:
        with self.outputs.stage_file(name, _RECORD) as path:
            write_text(path, text)

    def _stage_draft(self, case: Case, name: str, suggestions: Mapping[int, Suggestion]) -> None:
        scan, fov_mask = case.read(warn=False)
        if not self.drafts:
            self._ignore_code, self._marker_code = choose_draft_codes(self.classes, scan.is_2d)
        values = self._predict_values(scan, fov_mask)
        codes, labeled_slices = self._convert_to_codes(values), []
        axis = next(iter(suggestions.values())).axis
        if case.label:
            previous_label = case.read_label(scan, self.classes).values
            labeled_slices = find_labeled_slices(previous_label, scan)
            if self.classes.instances:
                codes[codes > 0] += max(0, int(previous_label.max()))
            np.moveaxis(codes, axis, 0)[labeled_slices] = self._convert_to_codes(
                np.moveaxis(previous_label, axis, 0)[labeled_slices]
            )
        indices = [suggestion.index for suggestion in suggestions.values()]
        draft, record = build_draft(codes, scan, labeled_slices, indices, self._ignore_code, self._marker_code)
        draft_name = f"drafts/{name}{get_mask_suffix(scan)}"
        with self.outputs.stage_file(draft_name, _RECORD) as path:
            write_mask(draft, scan, path)
        self._stage_text(get_record_path(Path(draft_name)).as_posix(), record.model_dump_json(indent=1) + "\n")
        self.drafts[case] = self.outputs.root / draft_name
        for rank, suggestion in suggestions.items():
            self.rows[rank] = {
                "rank": rank,
                "case": name,
                "image": str(case.image[0]),
                "draft": draft_name,
                **({} if scan.is_2d else _describe_slice(scan, axis, suggestion.index)),
                "reason": "representative" if suggestion.uncertainty is None else "uncertain and representative",
                "gain": suggestion.gain,
                "uncertainty": suggestion.uncertainty,
            }
            caption = f"{rank}. {name[-28:]}" + ("" if scan.is_2d else f", {'kji'[axis]}={suggestion.index}")
            self._tiles[rank] = render_tile(caption, scan, Label(values), suggestion.index)

    def _predict_values(self, scan: Scan, fov_mask: np.ndarray | None) -> np.ndarray:
        """Return the model's mask as indices of ``classes`` or as instance ids, or zeros without a model."""
        if self.predictor is None:
            return np.zeros(scan.shape, np.uint8)
        plan, labels = self.predictor.plan, self.predictor(scan, fov_mask).labels
        indices = apply_lookup_table(self._class_mapping.astype(np.uint8), plan.classes.to_class_indices(labels))
        return plan.task.number_instances(labels, indices) if self.classes.instances else indices

    def _convert_to_codes(self, values: np.ndarray) -> np.ndarray:
        codes = self.classes.to_label_codes(values).astype(np.uint16)
        codes[values == UNKNOWN] = self._ignore_code
        return codes

    def _build_datalist(self) -> dict[str, Any]:
        """Return the dataset with each draft as its case's label."""
        ignore_codes = tuple(dict.fromkeys((*self.classes.ignore, self._ignore_code)))
        cases = replace(
            self.cases, training=[], unlabeled=[], classes=self.classes.model_copy(update={"ignore": ignore_codes})
        )
        for case in (*self.cases.training, *self.cases.unlabeled):
            changes = {"label": self.drafts[case], **_DRAFT_OPTIONS} if case in self.drafts else {}
            cases.add_case("training", replace(case, **changes))
        return format_datalist(cases, self.outputs.root)

    def _format_color_table(self) -> str:
        """Return a 3D Slicer color table, with which Slicer names the segments and keeps their codes."""
        entries = [(int(code), name) for code, name in zip(self.classes.output_codes, self.classes.names, strict=True)]
        entries += [(self._marker_code, "marker"), (self._ignore_code, IGNORE)]
        colors = [(0, 0, 0), *map(get_class_color, range(1, len(self.classes))), (255, 0, 0), (128, 128, 128)]
        return "".join(
            f"{code} {'_'.join(name.split())} {' '.join(map(str, color))} {255 * any(color)}\n"
            for (code, name), color in zip(entries, colors, strict=True)
        )


def _match_model_classes(model_classes: LabelSchema, classes: LabelSchema) -> np.ndarray:
    try:
        return model_classes.match_classes(classes, "The bundle")
    except InputError as error:
        raise InputError(
            f"The bundle segments {', '.join(model_classes.names[1:])}, but the structures to label are "
            f"{', '.join(classes.names[1:])}. Use the same names, or 'auto' in place of the bundle."
        ) from error


def _describe_slice(scan: Scan, axis: int, index: int) -> dict[str, Any]:
    """Return the columns that locate slice ``index`` along the ``axis`` of ``(k, j, i)`` in a viewer."""
    assert scan.affine is not None
    center = (np.array(scan.shape) - 1) / 2
    center[axis] = index
    world_axis = int(nib.io_orientation(scan.affine)[2 - axis, 0])
    columns = {
        "plane": PLANES[world_axis],
        "axis": "kji"[axis],
        "slice": index,
        "slice_from_1": index + 1,
        "position_mm": round(float(nib.affines.apply_affine(scan.affine, center[::-1])[world_axis]), 2),
        "numbering": NUMBERING,
    }
    if scan.slice_files and axis == 0:
        columns |= {"dicom_file": scan.slice_files[index].name, "dicom_image_number": read_image_number(scan, index)}
    return columns
