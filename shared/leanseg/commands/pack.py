"""Pack a trained bundle for distribution. Only a fixed list of files is included, and none of them names a patient."""

import csv
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ..bundle.archive import write_zip
from ..bundle.card import replace_section
from ..bundle.catalog import find_bundle
from ..bundle.files import CARD, METADATA, load_plan_and_network
from ..bundle.outputs import compute_file_digest
from ..bundle.provenance import EVALUATION_RECORD, ModelIdentity, TrainingOverlap, find_training_overlap, identify_model
from ..bundle.standalone import copy_bundle
from ..data.discovery.cases import Case
from ..data.discovery.datalist import read_json
from ..engine.evaluation.case_scoring import HEADLINE_TABLES, CaseIdentity
from ..errors import InputError, logger
from ..io import write_atomically, write_text
from ..report.tables import escape_markdown, format_markdown_table


@dataclass(frozen=True)
class PackResult:
    """The result of :func:`pack_bundle`.

    Attributes:
        path: the zip file.
        model_card: the Markdown text of the model card in the zip.
    """

    path: Path
    model_card: str


def pack_bundle(
    bundle: str | Path, file: str | Path, *, terms: str = "", scores: str | Path | None = None
) -> PackResult:
    """Write a trained bundle as one standalone zip, with nothing about any patient in it.

    Args:
        bundle: a name from 'leanseg list', or a trained bundle's directory.
        file: the new zip.
        terms: a description of the training data and its terms of use, for the model card.
        scores: the output directory of 'leanseg evaluate' for this model. Its summary goes into the model card.
    """
    source, path = find_bundle(bundle), Path(file).expanduser()
    model = identify_model(source, load_plan_and_network(source)[0])
    if path.suffix.lower() != ".zip" or path.exists():
        raise InputError(f"{path}: {'already exists' if path.exists() else 'must end in .zip'}. Choose another name.")
    if not model.is_finished:
        raise InputError(
            f"{bundle}: is an unfinished run: its training was stopped or is still running. Finish it with "
            "'leanseg train ... --resume' (a smaller --max_steps finishes at once), then pack it."
        )
    if not (source / CARD).is_file():
        raise InputError(f"{source / CARD}: the model card is missing, and a packed bundle needs one.")
    card = (source / CARD).read_text(encoding="utf-8")
    if terms:
        card = replace_section(card, "Training data and terms", escape_markdown(terms))
    if scores:
        card = replace_section(card, "Scores", _format_scores(Path(scores).expanduser(), model))
    with tempfile.TemporaryDirectory() as temporary_directory, write_atomically(path) as partial_path:
        root = Path(temporary_directory)
        copy_bundle(source, root)
        write_text(root / CARD, card)
        write_zip(root, re.sub(r"\W", "_", str(read_json(root / METADATA).get("name", "bundle"))), partial_path)
    logger.info(f"Wrote {path} ({path.stat().st_size / 2**20:.1f} MiB). Its model card is {CARD}.")
    return PackResult(path, card)


def _format_scores(directory: Path, model: ModelIdentity) -> str:
    """Return the card's section for the tables in ``directory``, after verifying that they belong to ``model``."""
    remedy = "Run 'leanseg evaluate' on this bundle with a new output directory, and pass that as --scores."
    record = read_json(directory / EVALUATION_RECORD) if (directory / EVALUATION_RECORD).is_file() else None
    if not (isinstance(record, dict) and record.keys() >= {"model", "tables", "cases", "training_overlap"}):
        raise InputError(f"{directory}: has no {EVALUATION_RECORD} that says which model was scored. {remedy}")
    if record["model"] != model.digests:
        raise InputError(
            f"{directory}: holds the scores of another model (other weights, plan or transforms). {remedy}"
        )
    overlap = TrainingOverlap(**record["training_overlap"])
    if not (overlap.is_verified or overlap.case_names):  # The evaluation may have used a copy without the split.
        identities = [
            CaseIdentity(entry["case"], Case((Path(entry["case"]),), patient=entry["patient"]), entry["sha256"])
            for entry in record["cases"]
        ]
        overlap = find_training_overlap(model.root, identities)
    if overlap.case_names or not overlap.is_verified:
        logger.warning(f"The model card says of the scored cases: {overlap.description}")
    paragraphs = [f"From `leanseg evaluate`, on {len(record['cases'])} cases. {overlap.description}"]
    for name in (name for name in HEADLINE_TABLES if name in record["tables"]):
        path = directory / f"{name}.csv"
        if not path.is_file() or compute_file_digest(path) != record["tables"][name]:
            raise InputError(f"{path}: was modified or deleted after the evaluation. {remedy}")
        rows = [
            {column: float(text) if re.fullmatch(r"\d+\.\d+", text) else text for column, text in row.items()}
            for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines())
        ]
        paragraphs.append(format_markdown_table(rows))
    return "\n\n".join(paragraphs)
