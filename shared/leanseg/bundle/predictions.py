"""An output directory whose masks, ``volumes.csv`` and ``report.html`` describe the same cases and one model."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..data.discovery.cases import Case
from ..data.planning.fingerprint import compute_image_digest
from ..data.planning.plan import Plan
from ..engine.evaluation.scores import Table
from ..engine.inference.predictor import Prediction
from ..errors import InputError, logger, raise_validation_errors
from ..io import get_mask_suffix, write_mask
from ..io.dicom_rtstruct import write_rtstruct
from ..io.dicom_seg import write_dicom_seg
from ..report.html import read_previews, render_preview, write_report
from ..report.tables import write_csv
from .outputs import FileRecord, OutputDirectory

VOLUMES_TABLE = "volumes.csv"
REPORT = "report.html"
_SEG_SUFFIX = "_seg.dcm"
_RTSTRUCT_SUFFIX = "_rtstruct.dcm"
_RESULT_SUFFIXES = ("_seg.nii.gz", "_seg.png", _SEG_SUFFIX, _RTSTRUCT_SUFFIX)
RESULT_KINDS = ("mask", "dicom_seg", "rtstruct")


class PredictionDirectory:
    """Adds the predictions of one run to an output directory, and keeps the results of earlier runs of the same model.

    The constructor raises ``InputError`` if the run would replace a file that it must not, or mix two models' masks.

    Args:
        outputs: the locked output directory.
        plan: the model's plan.
        model_digest: the digest of the model's identity.
        cases: the cases of this run by output name.
    """

    def __init__(self, outputs: OutputDirectory, plan: Plan, model_digest: str, cases: Mapping[str, Case]) -> None:
        self.outputs, self.plan, self.model_digest, self.cases = outputs, plan, model_digest, cases
        self.results: dict[str, FileRecord] = {}
        """The mask record of each case in the table and the report, by case name."""
        for file_name in outputs.list_names("mask"):
            if outputs.get_status(file_name) == "unchanged":
                self.results[outputs.records[file_name].details["name"]] = outputs.records[file_name]
            else:
                logger.warning(f"{outputs.root / file_name}: was modified, so {VOLUMES_TABLE} no longer describes it.")
        self._obsolete_names: list[str] = []
        self._check_conflicts()
        self._check_earlier_sources()
        self._check_earlier_models()
        self._previews = read_previews(outputs.root / REPORT) if self.results else {}

    def check_source(self, name: str, image_digest: str) -> None:
        """Raise ``InputError`` if the output ``name`` already holds the result of another image."""
        if name in self.results and self.results[name].source != image_digest:
            details = self.results[name].details
            raise InputError(
                f"{self.cases[name].image[0]}: {self.outputs.root / details['mask']} is the mask of another image "
                f"(read from {details['source']}), so it is not overwritten. Choose another output directory."
            )
        self.outputs.check_replaceable([name + _SEG_SUFFIX, name + _RTSTRUCT_SUFFIX], image_digest)

    def add_prediction(
        self, name: str, prediction: Prediction, image_digest: str, warnings: list[str], rtstruct: bool = False
    ) -> None:
        """Stage the output files of one case. The mask is kept if only a DICOM object cannot be written.

        Args:
            name: the case's output name.
            prediction: the model's output.
            image_digest: the digest of the scan, which is recorded with its files.
            warnings: the case's quality warnings.
            rtstruct: whether a DICOM series gets an RTSTRUCT besides its SEG.
        """
        scan = prediction.scan
        details = {
            "name": name,
            "source": self._format_source(self.cases[name]),
            "mask": name + get_mask_suffix(scan),
            "sizes": _measure_regions(prediction),
            "confidence": prediction.confidence,
            "flags": warnings,
        }
        record = FileRecord(kind="mask", source=image_digest, model=self.model_digest, details=details)
        preview = render_preview(prediction, len(self.cases))
        with self.outputs.stage_file(name + get_mask_suffix(scan), record) as path:
            write_mask(prediction.mask, scan, path)
        self._obsolete_names += _list_file_names(name)
        self.results[name], self._previews[name] = record, preview
        writers = [("dicom_seg", _SEG_SUFFIX, write_dicom_seg)] if scan.slice_files else []
        writers += [("rtstruct", _RTSTRUCT_SUFFIX, write_rtstruct)] if rtstruct else []
        for kind, suffix, write_structures in writers:
            dicom_record = FileRecord(kind=kind, source=image_digest, model=self.model_digest)
            with self.outputs.stage_file(name + suffix, dicom_record) as path:
                write_structures(prediction.region_masks, scan, path)

    def discard_result(self, name: str) -> None:
        """Remove a case from the table and the report, and delete its files at the next commit."""
        del self.results[name]
        self._obsolete_names += _list_file_names(name)

    def has_result_for_path(self, name: str) -> bool:
        """Return whether the output ``name`` holds a result that was read from the same path as this run's case."""
        return name in self.results and self.results[name].details["source"] == self._format_source(self.cases[name])

    def get_rows(self, name: str) -> Table:
        """Return the rows of ``volumes.csv`` for one case."""
        details = self.results[name].details
        checks = {"confidence": details["confidence"], "to_check": " ".join(details["flags"])}
        files = {"source": details["source"], "mask": details["mask"]}
        return [{"case": name, **size, **checks, **files} for size in details["sizes"]]

    def commit(self, failures: list[str]) -> None:
        """Publish the staged masks with a new table and report. ``failures`` are shown in the report."""
        for name in [name for name, record in self.results.items() if record.model != self.model_digest]:
            self.discard_result(name)
        with self.outputs.stage_file(VOLUMES_TABLE, FileRecord(kind="volumes", model=self.model_digest)) as path:
            write_csv(path, [row for name in self.results for row in self.get_rows(name)])
        entries = [
            {key: value for key, value in record.details.items() if key != "source"} | self._previews.get(name, {})
            for name, record in self.results.items()
        ]
        with self.outputs.stage_file(REPORT, FileRecord(kind="report", model=self.model_digest)) as path:
            write_report(path, self.plan.classes, entries, failures)
        self.outputs.commit(self._obsolete_names)
        self._obsolete_names = []

    def _check_conflicts(self) -> None:
        root = self.outputs.root
        file_names = _list_file_names(*self.cases)
        errors = self.outputs.find_conflicts([*file_names, VOLUMES_TABLE, REPORT])
        inputs = {
            path.resolve() for case in self.cases.values() for path in (*case.image, case.label, case.mask) if path
        }
        errors += [
            f"{root / name}: is one of the inputs, and would be overwritten. Choose another output directory."
            for name in file_names
            if name in self.outputs.records and (root / name).resolve() in inputs
        ]
        raise_validation_errors(errors)

    def _check_earlier_sources(self) -> None:
        """Compare the images of earlier results with this run's, where the path or the model has changed."""
        names_by_source = {self._format_source(case): name for name, case in self.cases.items()}
        for name, record in list(self.results.items()):
            if name not in self.cases:
                # A scan's output name changes when a second scan of the same name joins the input.
                new_name = names_by_source.get(record.details["source"])
                if new_name and self._read_digest(new_name) == record.source:
                    self.discard_result(name)
            elif record.model != self.model_digest or not self.has_result_for_path(name):
                unreadable_digest = record.source if self.has_result_for_path(name) else ""
                self.check_source(name, self._read_digest(name) or unreadable_digest)

    def _check_earlier_models(self) -> None:
        """Refuse to leave another model's masks beside the new ones."""
        root, replaced_names = self.outputs.root, {*_list_file_names(*self.cases), *self._obsolete_names}
        for file_name in (name for kind in RESULT_KINDS for name in self.outputs.list_names(kind)):
            is_other_model = self.outputs.records[file_name].model != self.model_digest
            if is_other_model and file_name not in replaced_names and self.outputs.get_status(file_name) == "unchanged":
                raise InputError(
                    f"{root}: holds masks of another model for scans that are not in this input, such as {file_name}. "
                    "Choose another output directory."
                )

    def _read_digest(self, name: str) -> str | None:
        with suppress(Exception):  # The prediction loop reports why the file cannot be read.
            return compute_image_digest(self.cases[name].read(warn=False)[0])
        return None

    def _format_source(self, case: Case) -> str:
        """Return the path of the case's first image file, relative to the output directory if both share a drive."""
        path, root = case.image[0].parent.resolve() / case.image[0].name, self.outputs.root.resolve()
        return Path(os.path.relpath(path, root) if path.anchor == root.anchor else path).as_posix()


def _list_file_names(*case_names: str) -> list[str]:
    return [name + suffix for name in case_names for suffix in _RESULT_SUFFIXES]


def _measure_regions(prediction: Prediction) -> list[dict[str, Any]]:
    """Return each region's volume in milliliters or area in pixels, and the instance count if there are instances."""
    scan, instance_count = prediction.scan, prediction.plan.task.count_instances(prediction.labels)
    count = {} if instance_count is None else {"count": instance_count}
    return [
        {"class": name, **({"area_px": size} if scan.is_2d else {"volume_ml": size * scan.voxel_size / 1000}), **count}
        for name, size in prediction.region_sizes.items()
    ]
