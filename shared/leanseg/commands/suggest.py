"""Choose the slices or 2D images to label next, and write drafts of their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..bundle.auto import choose_bundle_for_images
from ..bundle.catalog import AUTO
from ..bundle.files import load_predictor
from ..bundle.outputs import make_output_filter, open_output_directory
from ..bundle.predictions import RESULT_KINDS
from ..bundle.suggestions import DATALIST, KIND, NUMBERING, SHEET, TABLE, SuggestionDirectory
from ..data.discovery.cases import Case, Cases, parse_names
from ..data.discovery.find import find_cases, find_inputs
from ..data.labels.schema import FOREGROUND, LabelSchema
from ..data.planning.fingerprint import analyze_dataset
from ..data.planning.plan import Plan
from ..engine.devices import choose_device
from ..engine.evaluation.scores import Table
from ..engine.selection.features import find_labeled_slices
from ..engine.selection.ranking import MAX_CASES, LabeledSlices, SampleRanker
from ..errors import InputError, logger, raise_validation_errors
from ..parallel import thread_map

_MAX_COUNT = 1000
_TEST_DIRECTORIES = ("test", "testing", "imagests")


@dataclass(frozen=True)
class SuggestionResult:
    """The result of :func:`suggest_samples`.

    Attributes:
        output_directory: the directory with the files. It is also the dataset to train on.
        suggestions: the rows of ``suggestions.csv``, best first.
        drafts: the label files to correct.
        datalist: the dataset, with the drafts as labels.
    """

    output_directory: Path
    suggestions: Table
    drafts: list[Path]
    datalist: Path


def suggest_samples(
    bundle: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    count: int = 20,
    structures: str | Sequence[str] = (),
    device: str = "auto",
    seed: int = 0,
    max_cases: int = MAX_CASES,
) -> SuggestionResult:
    """Choose the slices or 2D images to label next, and write suggestions.csv, drafts and a datalist.

    Args:
        bundle: ``auto`` to choose without a model, or a bundle whose model ranks the slices and fills the drafts.
        data: a directory of scans, a dataset directory, a datalist, or the output of the previous round.
        out: the output directory.
        count: the number of slices or 2D images.
        structures: the names of the structures to label, as a sequence or separated by commas.
        device: auto, cpu, cuda or cuda:N.
        seed: selects the sample of an archive with more than ``max_cases`` cases, or with thousands of slices.
        max_cases: the maximum number of unlabeled cases to read.
    """
    if not (1 <= count <= _MAX_COUNT and max_cases >= 1 and seed >= 0):
        raise InputError(
            f"count must be from 1 to {_MAX_COUNT}, max_cases at least 1 and seed at least 0, but they are {count}, "
            f"{max_cases} and {seed}."
        )
    data, out = Path(data).expanduser(), Path(out).expanduser()
    predictor = None if bundle == AUTO else load_predictor(bundle, device)
    plan = predictor.plan if predictor else None
    cases = _load_cases(data, plan)
    logger.info(f"Cases: {cases.describe_counts()}.")
    cases, classes = _resolve_classes(cases, parse_names(structures, "structures"), plan)
    pool = _list_candidate_cases(cases)
    with open_output_directory(out) as outputs:
        directory = SuggestionDirectory(outputs, cases, classes, predictor)
        ranker = SampleRanker(choose_device(device), seed, max_cases)
        suggestions = ranker.rank_slices(pool, count, _read_labeled_slices(cases.training, classes), predictor)
        if not suggestions:
            raise InputError(
                f"{data}: has no unlabeled slice or image to suggest, apart from test cases. Add unlabeled scans, or "
                "give the image directory to choose regardless of the labels."
            )
        if predictor is None:
            logger.info("There is no model yet, so the choice is by diversity and the drafts are blank.")
            choose_bundle_for_images([suggestions[0].case], len(classes) - 1, classes.instances, bool(cases.source))
        cases.unlabeled = [case for case in cases.unlabeled if case not in ranker.invalid_cases]
        directory.write_suggestions(suggestions)
    rows = list(directory.rows.values())
    logger.info(
        f"Wrote {len(rows)} suggestions in {len(directory.drafts)} cases to {out / TABLE} and {SHEET}."
        + f" The column {NUMBERING}." * ("slice" in rows[0])
        + f"\nCorrect them in {out / 'drafts'} ({classes.describe_label_codes()}), and erase the "
        f"corner marker of any that needs no correction. Then train with {out} as the data."
    )
    return SuggestionResult(out, rows, list(directory.drafts.values()), out / DATALIST)


def _load_cases(data: Path, plan: Plan | None) -> Cases:
    """Return a dataset's cases, or the scans of a plain directory as unlabeled cases."""
    try:
        cases = find_cases(data)
    except InputError:
        if data.suffix.lower() == ".json" or (data / DATALIST).exists() or (data / "source").exists():
            raise
        is_output = make_output_filter(KIND, *RESULT_KINDS, "sheet")
        cases = Cases(data)
        for case in find_inputs(data, plan.channels if plan and plan.colour == "none" else 1, is_output):
            parts = case.image[0].relative_to(data).parts if case.image[0].is_relative_to(data) else ()
            cases.add_case("test" if parts and parts[0].lower() in _TEST_DIRECTORIES else "unlabeled", case)
    raise_validation_errors(cases.errors)
    return cases


def _list_candidate_cases(cases: Cases) -> list[Case]:
    """Return the training and unlabeled cases, without unlabeled cases of test and validation patients."""
    held_out = cases.test + cases.validation
    patients, images = {case.patient for case in held_out} - {None}, {case.image for case in held_out}
    return cases.training + [
        case for case in cases.unlabeled if case.patient not in patients and case.image not in images
    ]


def _resolve_classes(cases: Cases, names: Sequence[str], plan: Plan | None) -> tuple[Cases, LabelSchema]:
    """Take the classes from the first of the labels, the datalist, ``names`` and the model that has any."""
    cases = cases.apply_label_options(structures=names)
    if cases.training:
        labeled_cases = replace(cases, unlabeled=[], test=[], source=[])
        dataset = analyze_dataset(labeled_cases, bool(plan and plan.classes.instances))
        raise_validation_errors(dataset.errors)
        assert dataset.classes is not None
        return cases, dataset.classes
    names = next((case.structures for case in cases.unlabeled), names)
    if cases.classes:
        return cases, cases.classes.select_regions(names)
    if plan and not names:
        return cases, plan.classes
    return cases, LabelSchema.from_table(dict(enumerate(names or [FOREGROUND], 1)))


def _read_labeled_slices(cases: list[Case], classes: LabelSchema) -> LabeledSlices:
    def read_slices(case: Case) -> list[int] | None:
        scan, _ = case.read(warn=False)
        label = case.read_label(scan, classes)
        # A label map cannot store that only some classes were outlined, so such a case gets no draft.
        return find_labeled_slices(label.values, scan) if label.is_partial and not label.class_sets else None

    return dict(zip(cases, thread_map(read_slices, cases), strict=True))
