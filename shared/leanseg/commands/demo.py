"""Train, predict and evaluate on generated phantoms, and run a shipped model on a real photograph."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import skimage.data
from PIL import Image

from ..bundle.files import WEIGHTS
from ..bundle.outputs import FileRecord, OutputDirectory, open_output_directory
from ..data.discovery.find import find_cases
from ..data.labels.label import Label
from ..data.phantoms import write_phantoms
from ..errors import InputError, logger
from ..io import copy_file, read_label
from ..io.discover import list_visible_entries
from ..report.overlays import render_tile, write_contact_sheet
from .evaluate import EvaluationResult, evaluate_model
from .predict import PredictionResult, predict_masks
from .train import train_model

_OVERLAY = "overlay.png"
_FUNDUS_IMAGE = "retina/fundus.png"
_DEMO_WEIGHTS = f"bundle/{WEIGHTS}"


@dataclass(frozen=True)
class DemoResult:
    """The result of :func:`run_demo`.

    Attributes:
        bundle: the directory of the bundle that was trained on the phantoms.
        prediction: its masks of the test phantoms.
        evaluation: its scores on the test phantoms.
        overlay: an image of those masks.
        retina_prediction: the shipped retina model's mask of a fundus photograph.
    """

    bundle: Path
    prediction: PredictionResult
    evaluation: EvaluationResult
    overlay: Path
    retina_prediction: PredictionResult


def run_demo(out: str | Path = "leanseg-demo", *, max_minutes: float | str = 1) -> DemoResult:
    """Train and evaluate on generated phantoms, then segment a real retina's vessels. Needs no data and no network.

    Args:
        out: a new directory, or an earlier demo's, for the phantoms, the bundle, the masks and an overlay image.
        max_minutes: the training time.
    """
    out = Path(out).expanduser()
    data, bundle = out / "data", out / "bundle"
    with open_output_directory(out) as outputs:
        if list_visible_entries(out) and not outputs.list_names("demo"):
            raise InputError(f"{out}: is not empty. Give the demo a new directory.")
        outputs.check_replaceable([_OVERLAY, *outputs.list_names("demo")])
        _write_inputs(outputs)
        logger.info(f"Wrote CT phantoms to {data}. Training CFCN on three of them.")
        train_model("cfcn_liver_ct", data, bundle, max_minutes=max_minutes, overwrite=True, pretrained=None)
        outputs.record_file(_DEMO_WEIGHTS, FileRecord(kind="demo"))
        prediction = predict_masks(bundle, data / "imagesTs", out / "masks")
        evaluation = evaluate_model(bundle, data, out / "scores")
        tiles = []
        for case, mask_path in zip(find_cases(data).test, prediction.masks, strict=True):
            scan, _ = case.read()
            tiles.append(render_tile(case.name, scan, Label(read_label(mask_path, scan).data[0])))
        with outputs.stage_file(_OVERLAY, FileRecord(kind="sheet")) as path:
            write_contact_sheet(tiles, path)
        outputs.commit()
        logger.info(f"See {out / _OVERLAY} and {out / 'masks/report.html'} for three phantoms not used in training.")
        retina_prediction = predict_masks("jointloss_retina_fundus", out / _FUNDUS_IMAGE, out / "retina")
    logger.info(f"See {out / 'retina/report.html'} for the shipped retina model on a real fundus photograph.")
    return DemoResult(bundle, prediction, evaluation, out / _OVERLAY, retina_prediction)


def _write_inputs(outputs: OutputDirectory) -> None:
    """Write the phantoms and the photograph, and delete an earlier demo's weights and overlay."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        write_phantoms(root / "data", test_count=3)
        for file in filter(Path.is_file, root.rglob("*")):
            with outputs.stage_file(file.relative_to(root).as_posix(), FileRecord(kind="demo")) as path:
                copy_file(file, path)
    # The photograph is by Mikael Häggström, is in the public domain, and comes with scikit-image.
    with outputs.stage_file(_FUNDUS_IMAGE, FileRecord(kind="demo")) as path:
        Image.fromarray(skimage.data.retina()).save(path, compress_level=1)
    outputs.commit([_DEMO_WEIGHTS, _OVERLAY])
