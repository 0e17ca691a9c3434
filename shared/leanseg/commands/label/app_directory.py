"""Create or update MONAI Label's app directory, which holds the served copies of the bundles."""

import filecmp
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...bundle.annotation import AnnotationTask, have_same_structures, parse_structures
from ...bundle.auto import choose_bundle_for_images
from ...bundle.catalog import AUTO, find_bundle
from ...bundle.files import RELEASED, WEIGHTS, load_plan, load_plan_and_network
from ...bundle.served import update_served_bundle
from ...bundle.standalone import copy_bundle
from ...data.discovery.cases import Case
from ...errors import InputError, logger
from ...io import write_text
from .studies import list_study_files

# MONAI Label derives a model's task type from these words in its directory name.
_TASK_TYPE_PATTERN = re.compile("detection|classification|deepedit|deepgrow", re.IGNORECASE)
_APP_MAIN = "from leanseg.bundle.adapters.monai_label.app import AnnotationApp  # noqa: F401\n"


def set_up_app(
    bundles: Sequence[str],
    app: Path,
    template: Path,
    untrained: bool = False,
    structures: str | Sequence[str] = (),
    studies: Path | None = None,
) -> list[str]:
    """Create or update the app directory, and return the names under which the bundles are served.

    A bundle that is already in the app keeps its weights and settings, and receives this release's code.

    Args:
        bundles: bundle names, directories or zip files, or ``auto``.
        app: the app directory.
        template: MONAI Label's ``monaibundle`` sample app, whose ``main.py`` earlier releases copied into ``app``.
        untrained: whether new copies of the bundles start without weights.
        structures: the segment names to offer. A bundle whose weights predict other classes starts without them.
        studies: the directory of images from which ``auto`` chooses a bundle.
    """
    structures = parse_structures(structures)
    tasks = {path.name: AnnotationTask.load(path) for path in sorted(app.glob("model/[!.]*"))}
    for task in tasks.values():
        _check_structures(app, task.structures, structures)
    is_auto = [bundle == AUTO for bundle in bundles]
    sources = [
        find_bundle(_resolve_auto(tasks, structures, studies) if bundle == AUTO else bundle) for bundle in bundles
    ]
    names = [
        _TASK_TYPE_PATTERN.sub("seg", re.sub(r"[^\w.-]", "_", source.resolve().name.removesuffix(".zip")))
        for source in sources
    ]
    if not names or len(set(names)) < len(names):
        raise InputError("Name at least one bundle. The bundles' directories must have different names.")
    _write_app_main(app, template)
    for name, source, is_chosen in zip(names, sources, is_auto, strict=True):
        task = AnnotationTask(structures=structures, from_scratch=untrained or is_chosen, is_auto=is_chosen)
        _set_up_served_bundle(source, app / "model" / name, task)
    return names


def _check_structures(directory: Path, existing: Sequence[str], requested: Sequence[str]) -> None:
    if existing and requested and not have_same_structures(existing, requested):
        raise InputError(
            f"{directory}: annotates {', '.join(existing)}, but --structures is {', '.join(requested)}. Repeat the "
            "earlier names to continue, or choose another directory for --app."
        )


def _resolve_auto(tasks: Mapping[str, AnnotationTask], structures: Sequence[str], studies: Path | None) -> str:
    """Return the bundle that ``auto`` chose at an earlier start, or choose one from the studies."""
    for name, task in tasks.items():
        if task.is_auto:
            logger.info(f"auto continues with {name}, which it chose at the first start.")
            return name
    if not structures:
        raise InputError("The bundle name 'auto' needs --structures, such as --structures liver,spleen.")
    cases = [Case((path,)) for path in list_study_files(studies)] if studies else []
    return choose_bundle_for_images(cases, len(structures))


def _write_app_main(app: Path, template: Path) -> None:
    main, stock_main = app / "main.py", template / "main.py"
    if not main.is_file():
        if app.exists() and any(app.iterdir()):
            raise InputError(f"{app}: is not empty and is not a MONAI Label app. Choose another directory for --app.")
    elif _APP_MAIN.split("  #")[0].encode() in main.read_bytes():
        return
    elif not (stock_main.is_file() and filecmp.cmp(main, stock_main, shallow=False)):
        raise InputError(f"{main}: was edited or belongs to another app. Choose another directory for --app.")
    write_text(main, _APP_MAIN)


def _set_up_served_bundle(source: Path, served: Path, task: AnnotationTask) -> None:
    """Copy ``source`` to ``served`` unless that exists, and refuse a copy that contradicts ``source`` or ``task``."""
    has_weights = (source / WEIGHTS).is_file() and not task.from_scratch
    if has_weights:
        class_names = load_plan_and_network(source)[0].classes.names[1:]
        if task.structures and not have_same_structures(class_names, task.structures):
            logger.info(f"{served.name} is served without its weights, which predict {', '.join(class_names)}.")
            has_weights = False
    if not served.exists():
        temporary_directory = served.with_name(f".{served.name}")
        shutil.rmtree(temporary_directory, ignore_errors=True)
        copy_bundle(source, temporary_directory, has_weights)
        task.model_copy(update={"from_scratch": not has_weights}).save(temporary_directory)
        temporary_directory.rename(served)
    update_served_bundle(served)
    saved, is_trained = AnnotationTask.load(served), (served / WEIGHTS).is_file()
    if is_trained:
        _check_structures(served, load_plan(served).classes.names[1:], task.structures)
    if has_weights and not any(
        (served / file).is_file() and filecmp.cmp(source / WEIGHTS, served / file, shallow=False)
        for file in (RELEASED, WEIGHTS)
    ):
        raise InputError(
            f"{served}: was created from other weights than those of {source}, or without weights. Add --untrained "
            "to continue with its current weights, or choose another directory for --app."
        )
    AnnotationTask(
        structures=saved.structures or task.structures,
        from_scratch=saved.from_scratch or not is_trained,
        is_auto=saved.is_auto or task.is_auto,
    ).save(served)
    if not is_trained:
        logger.info(f"{served.name} has no weights yet. Submit a label, then press Train.")
