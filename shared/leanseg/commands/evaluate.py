"""Score a bundle on labeled cases."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..bundle.files import load_predictor
from ..bundle.outputs import FileRecord, compute_file_digest, open_output_directory
from ..bundle.provenance import (
    EVALUATION_RECORD,
    TrainingOverlap,
    compute_text_digest,
    find_training_overlap,
    identify_model,
)
from ..data.discovery.cases import Case, Cases
from ..data.discovery.find import find_cases
from ..engine.evaluation.case_scoring import HEADLINE_TABLES, CaseIdentity, ScanPredictor, score_cases
from ..engine.evaluation.scores import Table, list_table_names
from ..engine.inference.quality_checks import UNFINISHED_WARNING
from ..errors import InputError, logger, raise_validation_errors
from ..io import write_text
from ..report.tables import format_text_table, write_csv


@dataclass(frozen=True)
class EvaluationResult:
    """The result of :func:`evaluate_model`.

    Attributes:
        output_directory: the directory with the tables and ``evaluation.json``.
        tables: the rows of each CSV file by its stem, such as ``tables["summary"][0]["dice"]``.
        training_overlap: which of the scored cases were used to train the model.
    """

    output_directory: Path
    tables: dict[str, Table]
    training_overlap: TrainingOverlap


def evaluate_model(
    bundle: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    device: str = "auto",
    empty_slices: str | None = None,
    structures: str | Sequence[str] | None = None,
) -> EvaluationResult:
    """Score a trained bundle on labeled cases, per case and in summary.

    Args:
        bundle: a name from 'leanseg list', or a trained bundle's directory or zip.
        data: a directory or a datalist. Its test cases are scored, or all labeled cases if it has none.
        out: the output directory for the tables.
        device: auto, cpu, cuda or cuda:N.
        empty_slices: 'ignore' if slices without an outline were not labeled, or 'background' if they are empty.
        structures: the names of the structures to use, separated by commas. By default, all.
    """
    return run_evaluation(
        load_predictor(bundle, device), bundle, data, out, empty_slices=empty_slices, structures=structures
    )


def run_evaluation(
    predictor: ScanPredictor,
    bundle: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    customization: str = "",
    empty_slices: str | None = None,
    structures: str | Sequence[str] | None = None,
) -> EvaluationResult:
    """Do the work of :func:`evaluate_model` with the caller's own predictor.

    Args:
        predictor: a callable ``(scan, fov_mask) -> Prediction`` with a ``plan`` attribute.
        bundle: the bundle whose weights ``predictor`` uses.
        data: a directory or a datalist.
        out: the output directory.
        customization: a stable description of how ``predictor`` differs from the bundle's default, if it does.
        empty_slices, structures: as for :func:`evaluate_model`.
    """
    data, out = Path(data).expanduser(), Path(out).expanduser()
    model, datalist = identify_model(bundle, predictor.plan, customization), find_cases(data)
    cases = _select_cases(datalist.apply_label_options(empty_slices, structures))
    record = FileRecord(kind="scores", source=compute_text_digest(str(data.resolve())), model=model.digest)
    with open_output_directory(out) as outputs:
        earlier_names = outputs.list_names("scores")
        names = [*(f"{name}.csv" for name in list_table_names(predictor.plan)), EVALUATION_RECORD]
        outputs.check_replaceable([*names, *earlier_names], record.source)
        identities: list[CaseIdentity] = []
        tables = score_cases(predictor, cases, datalist.classes, identities)
        overlap, table_digests = find_training_overlap(model.root, identities), {}
        for name, rows in tables.items():
            with outputs.stage_file(f"{name}.csv", record) as path:
                write_csv(path, rows)
            table_digests[name] = compute_file_digest(path)
            if name in HEADLINE_TABLES:
                logger.info(format_text_table(rows) + "\n")
        case_records = [
            {"case": item.name, "patient": item.case.patient, "sha256": item.image_digest} for item in identities
        ]
        content = {"model": model.digests, "tables": table_digests, "cases": case_records}
        with outputs.stage_file(EVALUATION_RECORD, record) as path:
            write_text(path, json.dumps(content | {"training_overlap": asdict(overlap)}, indent=1) + "\n")
        outputs.commit(earlier_names)
    (logger.warning if overlap.case_names else logger.info)(f"Scored {len(cases)} cases. {overlap.description}")
    if not model.is_finished:
        logger.warning(UNFINISHED_WARNING)
    logger.info(f"Wrote {', '.join([*(f'{name}.csv' for name in tables), EVALUATION_RECORD])} to {out}")
    return EvaluationResult(out, tables, overlap)


def _select_cases(datalist: Cases) -> list[Case]:
    """Return the labeled test cases or, if there are none, all labeled cases."""
    raise_validation_errors(datalist.errors)
    if cases := [case for case in datalist.test if case.label]:
        if len(cases) < len(datalist.test):
            logger.warning(f"{len(datalist.test) - len(cases)} test cases have no label and are not scored.")
        return cases
    if not (cases := datalist.training + datalist.validation):
        raise InputError(f"{datalist.origin}: has no labeled case to score (found: {datalist.describe_counts()}).")
    logger.info(f"{datalist.origin} has no labeled test cases, so all {len(cases)} labeled cases are scored.")
    return cases
