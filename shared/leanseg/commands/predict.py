"""Segment a file, a directory or a datalist, and write the results."""

import time
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from ..bundle.files import LEARNING_CURVE, load_predictor
from ..bundle.outputs import make_output_filter, open_output_directory
from ..bundle.predictions import REPORT, RESULT_KINDS, VOLUMES_TABLE, PredictionDirectory
from ..bundle.provenance import identify_model
from ..data.discovery.cases import Case, get_output_names
from ..data.discovery.find import find_inputs
from ..data.planning.fingerprint import compute_image_digest
from ..engine.evaluation.case_scoring import ScanPredictor
from ..engine.evaluation.scores import Table
from ..engine.inference.quality_checks import UNFINISHED_WARNING, run_quality_checks
from ..errors import InputError, logger, raise_validation_errors
from ..report.html import strip_directories

_COMMIT_INTERVAL_SECONDS = 30


@dataclass(frozen=True)
class PredictionResult:
    """The result of :func:`predict_masks`, for the scans of this call only.

    Attributes:
        output_directory: the directory with the masks, ``volumes.csv`` and ``report.html``.
        masks: the path of each scan's mask, in input order.
        volumes: the rows of ``volumes.csv``.
        warnings: the quality check warnings by case name.
    """

    output_directory: Path
    masks: list[Path]
    volumes: Table
    warnings: dict[str, list[str]]


def predict_masks(
    bundle: str | Path, input: str | Path, out: str | Path, *, device: str = "auto", rtstruct: bool = False
) -> PredictionResult:
    """Segment scans, and write masks, volumes.csv and report.html.

    If some scans fail, the others are finished first, and then one error lists the failures.

    Args:
        bundle: a name from 'leanseg list', or a trained bundle's directory or zip.
        input: a file, a DICOM series, a directory of either, or a datalist, whose test cases are used.
        out: the output directory.
        device: auto, cpu, cuda or cuda:N.
        rtstruct: also write a DICOM RT Structure Set for each DICOM series.
    """
    return run_prediction(load_predictor(bundle, device), bundle, input, out, rtstruct=rtstruct)


def run_prediction(
    predictor: ScanPredictor,
    bundle: str | Path,
    input: str | Path,
    out: str | Path,
    *,
    customization: str = "",
    rtstruct: bool = False,
) -> PredictionResult:
    """Do the work of :func:`predict_masks` with the caller's own predictor.

    Args:
        predictor: a callable ``(scan, fov_mask) -> Prediction`` with a ``plan`` attribute.
        bundle: the bundle whose weights ``predictor`` uses.
        input: a file, a DICOM series, a directory of either, or a datalist.
        out: the output directory.
        customization: a stable description of how ``predictor`` differs from the bundle's default, if it does.
        rtstruct: also write a DICOM RT Structure Set for each DICOM series.
    """
    plan, out = predictor.plan, Path(out).expanduser()
    model = identify_model(bundle, plan, customization)
    cases = _find_named_cases(Path(input).expanduser(), plan.channels if plan.colour == "none" else 1)
    warnings: dict[str, list[str]] = {}
    errors: dict[str, str] = {}

    def predict_case(name: str) -> None:
        try:
            scan, fov_mask = cases[name].read()
            image_digest = compute_image_digest(scan)
        except Exception:
            if directory.has_result_for_path(name):
                directory.discard_result(name)
            raise
        directory.check_source(name, image_digest)
        if name in directory.results:
            directory.discard_result(name)
        prediction = predictor(scan, fov_mask)
        case_warnings = run_quality_checks(prediction)
        if not model.is_finished and UNFINISHED_WARNING not in case_warnings:
            case_warnings.append(UNFINISHED_WARNING)
        try:
            directory.add_prediction(name, prediction, image_digest, case_warnings, rtstruct)
        finally:
            if name in directory.results:
                warnings[name] = case_warnings

    def commit_results() -> None:
        if warnings:
            directory.commit(
                [strip_directories(error, name, (*cases[name].image, out)) for name, error in errors.items()]
            )

    with open_output_directory(out) as outputs:
        directory = PredictionDirectory(outputs, plan, model.digest, cases)
        commit_time = time.monotonic()
        try:
            for name in tqdm(cases, unit="scan", leave=False, disable=None):
                if time.monotonic() - commit_time > _COMMIT_INTERVAL_SECONDS:
                    commit_results()
                    commit_time = time.monotonic()
                try:
                    predict_case(name)
                except Exception as error:  # One scan must not end the batch, whichever library fails on it.
                    logger.debug(f"{name} failed.", exc_info=True)
                    errors[name] = _describe_error(cases[name], error)
        except KeyboardInterrupt:
            commit_results()
            raise
        commit_results()

    for name, case_warnings in warnings.items():
        for warning in case_warnings:
            logger.warning(f"Check {name}: {warning}")
    if warnings:
        logger.info(f"Wrote {len(warnings)} of {len(cases)} masks, {VOLUMES_TABLE} and {REPORT} to {out}")
    raise_validation_errors(list(errors.values()))
    masks = [out / directory.results[name].details["mask"] for name in cases]
    return PredictionResult(out, masks, [row for name in cases for row in directory.get_rows(name)], warnings)


def _find_named_cases(path: Path, channel_count: int) -> dict[str, Case]:
    """Return the cases to segment by output name, without the masks and figures of earlier commands."""
    is_recorded = make_output_filter(*RESULT_KINDS, "sheet", "suggestion")
    cases = find_inputs(path, channel_count, lambda file: is_recorded(file) or file.match(LEARNING_CURVE))
    return dict(zip(get_output_names(cases), cases, strict=True))


def _describe_error(case: Case, error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError) or "allocate" in str(error):
        return f"{case.image[0]}: is too large for the available memory. Crop it, or use a computer with more memory."
    return f"{case.image[0]}: could not be segmented ({type(error).__name__}: {' '.join(str(error).split())})."
