"""The bundle directory that a training run writes."""

import json
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...data.discovery.datalist import read_json
from ...data.planning.plan import Plan
from ...engine.training.checkpoints import load_checkpoint
from ...engine.weights import Weights, save_tensors
from ...errors import InputError, logger
from ...io import copy_file, write_text
from ...io.discover import list_visible_entries
from ...io.write import PARTIAL_PREFIX
from ..card import build_metadata
from ..catalog import FINISHED_REPLACEMENT
from ..config.parsing import Config
from ..files import CARD, METADATA, PLAN, RECORDS, WEIGHTS
from ..migration import migrate_run_record
from ..outputs import lock_directory
from ..standalone import write_standalone

GENERATED_CARD = f"{RECORDS}/generated_card.md"
VALIDATION_TABLE = f"{RECORDS}/validation.csv"
TENSORBOARD = f"{RECORDS}/tensorboard"
_REPLACEMENT = f"{RECORDS}/replacement"
_TRACKING_FILE = re.compile(r"config_\d{8}_\d{6}\.json|mlruns(\.db)?")  # --tracking writes these before the run starts


class RunDirectory:
    """A bundle that is being trained. From its first saved weights on, it can be loaded at every moment."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.records_directory = root / RECORDS
        self.checkpoint_path = self.records_directory / "checkpoint.pt"
        self.record_path = self.records_directory / "run.json"

    @property
    def has_model(self) -> bool:
        return (self.root / WEIGHTS).exists() or self.checkpoint_path.exists()

    def load_saved_run(self) -> dict[str, Any] | None:
        """Return ``run.json`` with the key ``checkpoint`` added, or ``None`` if there is no checkpoint yet."""
        if not self.checkpoint_path.is_file():
            if self.has_model:
                raise InputError(
                    f"{self.checkpoint_path}: is missing, so this run cannot be resumed. Use --init_from with a new "
                    "output directory."
                )
            logger.info(f"{self.root} has no checkpoint yet, so training starts from the beginning.")
            return None
        record = migrate_run_record(read_json(self.record_path))
        return record | {"checkpoint": load_checkpoint(self.checkpoint_path)}

    def create(self, config: Config, record: Mapping[str, Any], split: Mapping[str, Any]) -> None:
        """Write the files of a new run that do not change during training.

        Args:
            config: the run's config.
            record: the content of ``run.json``.
            split: the content of ``split.json``.
        """
        self.delete_logs()
        self.write_record(record)
        write_text(self.records_directory / "split.json", json.dumps(split, indent=1) + "\n")
        write_standalone(config, self.root)

    def delete_logs(self) -> None:
        """Delete the TensorBoard events and the validation scores of an earlier run."""
        for path in (self.root / VALIDATION_TABLE, *(self.root / TENSORBOARD).glob("events.out.tfevents.*")):
            path.unlink(missing_ok=True)

    def write_record(self, record: Mapping[str, Any]) -> None:
        """Write ``run.json``, and delete the partial files that a killed process left."""
        write_text(self.record_path, json.dumps(record, indent=1) + "\n")
        for directory in (self.records_directory, self.root / "models"):
            for path in directory.glob(f"{PARTIAL_PREFIX}*"):
                path.unlink()

    def write_plan(self, plan: Plan) -> None:
        """Write the plan, and the metadata that describes it."""
        metadata = build_metadata(read_json(self.root / METADATA), plan)
        write_text(self.root / METADATA, json.dumps(metadata, indent=2) + "\n")
        write_text(self.root / PLAN, plan.to_json())

    def write_weights(self, weights: Weights) -> None:
        """Write ``weights`` to ``models/model.pt`` atomically."""
        save_tensors(weights, self.root / WEIGHTS)


@contextmanager
def open_run_directory(root: Path, source: Path, resume: bool, overwrite: bool) -> Iterator[RunDirectory]:
    """Lock ``root`` and yield the directory to train into.

    If ``root`` has a model to overwrite, that is a subdirectory. It replaces the model when the block ends normally.

    Args:
        root: the setting ``output_dir``.
        source: the bundle that is trained from.
        resume, overwrite: the settings of the same names.
    """
    if resume and overwrite:
        raise InputError("Give --resume or --overwrite, not both.")
    run, replacement = RunDirectory(root), RunDirectory(root / _REPLACEMENT)
    is_source = source.resolve() in (root.resolve(), (root / FINISHED_REPLACEMENT).resolve())
    if is_source and not (resume and run.record_path.is_file()):
        raise InputError(f"{root}: is the bundle being trained from, which is never changed. Choose a new directory.")
    with lock_directory(root):
        _install_replacement(run)
        _check_contents(run, resume or overwrite)
        is_replacing = run.has_model and (overwrite or replacement.checkpoint_path.is_file())
        if resume and not is_replacing and replacement.root.exists():
            logger.warning(f"The --overwrite of {root} stopped before its first checkpoint. Resuming the earlier run.")
        if overwrite or not is_replacing:
            shutil.rmtree(replacement.root, ignore_errors=True)
        if is_replacing:
            logger.info(f"Training into {replacement.root}. The model in {root} is replaced once that has finished.")
        yield replacement if is_replacing else run
        if is_replacing:
            replacement.root.rename(root / FINISHED_REPLACEMENT)
            _install_replacement(run)


def _check_contents(run: RunDirectory, may_change_run: bool) -> None:
    if run.record_path.is_file():
        if run.has_model and not may_change_run:
            raise InputError(
                f"{run.root}: holds an earlier run. Choose a new directory, or add --resume or --overwrite."
            )
        return
    for path in list_visible_entries(run.root):
        if not (
            _TRACKING_FILE.fullmatch(path.name) or (path == run.records_directory and not list_visible_entries(path))
        ):
            raise InputError(f"{run.root}: is not empty and is not a training run. Choose a new directory.")


def _install_replacement(run: RunDirectory) -> None:
    """Copy a finished replacement over the run's files, if there is one. This is safe to kill and to repeat.

    Until it ends, ``find_bundle`` resolves the run to the replacement. The weights are deleted first and copied last,
    so that other readers never get weights together with the plan of another model.
    """
    source, discarded = run.root / FINISHED_REPLACEMENT, run.records_directory / ".discarded"
    if source.is_dir():
        card, generated = run.root / CARD, run.root / GENERATED_CARD
        generated_cards = [path.read_bytes() for path in (generated, source / CARD) if path.is_file()]
        if card.is_file() and card.read_bytes() not in generated_cards:
            backup = run.records_directory / f"replaced_card_{zlib.crc32(card.read_bytes()):08x}.md"
            copy_file(card, backup)
            logger.info(f"Saved the card of the replaced model as {backup}.")
        (run.root / WEIGHTS).unlink(missing_ok=True)
        run.delete_logs()
        for path in sorted(source.rglob("*"), key=lambda path: path == source / WEIGHTS):
            if path.is_file():
                copy_file(path, run.root / path.relative_to(source))
        source.rename(discarded)
    shutil.rmtree(discarded, ignore_errors=True)
