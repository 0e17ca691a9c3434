"""Identify a trained model, and check whether scored cases were used to train it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.discovery.cases import SECTIONS, Case
from ..data.discovery.datalist import read_json
from ..data.discovery.patients import get_patient_identities, group_by_patient
from ..data.planning.plan import Plan
from ..engine.evaluation.case_scoring import CaseIdentity
from .catalog import find_bundle
from .files import CARD, RECORDS, WEIGHTS
from .outputs import compute_file_digest

EVALUATION_RECORD = "evaluation.json"
"""The file beside the score tables that names the scored model and cases."""


@dataclass(frozen=True)
class ModelIdentity:
    """What determines a model's predictions.

    Attributes:
        root: the bundle directory.
        digests: SHA-256 digests of the ``weights``, the ``plan`` and any ``customization`` of the pipeline.
        is_finished: False if training was stopped or is still running.
    """

    root: Path
    digests: dict[str, str]
    is_finished: bool

    @property
    def digest(self) -> str:
        return compute_text_digest(" ".join(self.digests.values()))


@dataclass(frozen=True)
class TrainingOverlap:
    """The relation between scored cases and a model's training data.

    Attributes:
        case_names: the scored cases whose image or patient was, or may have been, used in training.
        is_verified: False if the training data is not fully recorded, or if only file paths suggest the overlap.
        description: a statement of the result that names no case or patient.
    """

    case_names: list[str]
    is_verified: bool
    description: str


def compute_text_digest(text: str) -> str:
    """Return the SHA-256 digest of a string."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def identify_model(bundle: str | Path, plan: Plan, customization: str = "") -> ModelIdentity:
    """Compute the identity of a trained bundle.

    Args:
        bundle: a bundle's name, directory or zip, or a weights file in its ``models`` directory.
        plan: the plan that is used with the weights.
        customization: a description of anything else that changes the masks, such as extra transforms.
    """
    weights = Path(bundle).expanduser()
    if not (weights.suffix == ".pt" and weights.is_file()):
        weights = find_bundle(bundle) / WEIGHTS
    root = weights.absolute().parents[1]
    digests = {
        "weights": compute_file_digest(weights),
        "plan": compute_text_digest(plan.model_dump_json(exclude_defaults=True)),
    }
    if customization:
        digests["customization"] = compute_text_digest(customization)
    return ModelIdentity(root, digests, _is_calibrated(root, plan))


def _is_calibrated(root: Path, plan: Plan) -> bool:
    """Return whether training reached its last stage, which measures ``plan.reference``."""
    run_path = root / RECORDS / "run.json"
    if run_path.is_file() and (root / CARD).is_file() and b"| UNFINISHED |" in (root / CARD).read_bytes():
        from .migration import has_inherited_reference  # its imports would slow down every prediction

        if has_inherited_reference(plan, read_json(run_path)):
            return False
    return plan.reference is not None


def find_training_overlap(root: Path, scored: Sequence[CaseIdentity]) -> TrainingOverlap:
    """Compare the ``scored`` cases with ``training/split.json`` in the bundle directory ``root``."""
    split_path, run_path = root / RECORDS / "split.json", root / RECORDS / "run.json"
    if not split_path.is_file():
        reason = "the bundle has no record of its training cases"
        return TrainingOverlap([], False, f"It could not be verified that the model was not trained on them: {reason}.")
    split = read_json(split_path)
    digests = {entry["sha256"] for section in SECTIONS for entry in split.get(section, [])}
    # The source domain names its patients independently, so only its images are compared.
    entries = [entry for section in SECTIONS if section != "source" for entry in split.get(section, [])]
    cases = [item.case for item in scored]
    cases += [Case(tuple(map(Path, entry["image"])), patient=entry["patient"]) for entry in entries]
    dicom_ids = [item.dicom_id for item in scored] + [entry.get("dicom_id") for entry in entries]

    def find_matches(keys: Sequence[object]) -> list[str]:
        training_keys = set(keys[len(scored) :]) - {None}
        pairs = zip(scored, keys, strict=False)
        return [item.name for item, key in pairs if key in training_keys or item.image_digest in digests]

    if names := find_matches(get_patient_identities(cases, dicom_ids)):
        description = (
            f"These are not test scores: {len(names)} of the {len(scored)} cases, or other scans of their patients, "
            "were used in training (as training, validation, unlabeled or source cases). Expect less on new scans."
        )
        return TrainingOverlap(names, True, description)
    if names := find_matches(group_by_patient(cases, dicom_ids)):
        description = (
            f"These may not be test scores: the paths of {len(names)} of the {len(scored)} cases suggest a patient of "
            "the training data, which could not be verified without patient identifiers."
        )
        return TrainingOverlap(names, False, description)
    description = "None of their images or known patients is in the record of this training run."
    if run_path.is_file() and read_json(run_path).get("start") == "another bundle":
        reason = "Overlap with the data of the bundle that training started from could not be verified."
        return TrainingOverlap([], False, f"{description} {reason}")
    return TrainingOverlap([], True, description)
