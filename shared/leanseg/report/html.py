"""A self-contained HTML page for reviewing masks. User text is embedded as JSON and displayed only as text."""

import base64
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from PIL import Image

from ..data.labels.schema import LabelSchema
from ..engine.inference.predictor import Prediction
from ..io import write_text
from .overlays import SliceRenderer, get_class_color

_MAX_SLICES_PER_CASE = 96
_MAX_TOTAL_SLICES = 1500
_INSTANCE_COLOR_COUNT = 24
_EMPTY_PREVIEW = {"geometry": "", "depth": 0, "start": 0, "sides": [], "slices": []}
_CONTENT_PATTERN = re.compile(r'<script id="content" type="application/json">([^<]*)')
_ABSOLUTE_DIRECTORY_PATTERN = re.compile(r"""(?<![^\s'"(\[=])(?:[A-Za-z]:)?[\\/]+(?:[^\s\\/]+[\\/]+)+""")


def render_preview(prediction: Prediction, case_count: int) -> dict[str, Any]:
    """Return the geometry and the encoded slices of one case.

    Args:
        prediction: the segmented scan.
        case_count: the number of cases in the report. With more cases, each shows fewer evenly spaced slices.
    """
    scan, orientation, plan = prediction.scan, prediction.preprocessed.orientation, prediction.plan
    window = (plan.intensity.args["low"], plan.intensity.args["high"]) if plan.intensity.name == "HUWindow" else None
    max_side = min(max(orientation.shape[1:]), 1400 if scan.is_2d else 512)
    renderer = SliceRenderer(scan, prediction.labels, orientation, max_side, window)
    indices, slices = _select_slices(renderer, _get_max_slices(case_count)), []
    for index in indices:
        labels = renderer.resize_labels(index)
        if plan.classes.instances:
            labels = np.where(labels > 0, (labels - 1) % (10 * _INSTANCE_COLOR_COUNT) + 1, 0)
        image_url = _encode_data_url(renderer.render_image(index), "JPEG")
        mask_url = _encode_data_url(Image.fromarray(labels.astype(np.uint8)), "PNG")
        slices.append({"number": index + 1, "image": image_url, "mask": mask_url})
    return {
        "geometry": scan.describe().split(", axes")[0],
        "depth": orientation.shape[0],
        "start": int(abs(np.array(indices) - renderer.find_largest_slice()).argmin()),
        "sides": _get_direction_labels(prediction),
        "slices": slices,
    }


def write_report(path: Path, classes: LabelSchema, cases: Sequence[Mapping[str, Any]], failures: Sequence[str]) -> None:
    """Write the page.

    Args:
        path: the HTML file.
        classes: the model's classes.
        cases: the ``name``, ``sizes``, ``confidence`` and ``flags`` of each case, and its preview if there is one.
        failures: the error messages of the scans that were not segmented.
    """
    regions = list(classes.get_regions().values())
    by_size = sorted(range(len(regions)), key=lambda position: len(regions[position]))
    color_count = _INSTANCE_COLOR_COUNT if classes.instances else len(regions)
    content = {
        "classes": list(classes.get_regions()),
        "regionsByClass": [
            [position for position in by_size if index in regions[position]] for index in range(len(classes))
        ],
        "instances": classes.instances,
        "colors": [get_class_color(index + 1) for index in range(color_count)],
        "cases": [_subsample_slices({**_EMPTY_PREVIEW, **case}, _get_max_slices(len(cases))) for case in cases],
        "failures": list(failures),
    }
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    write_text(path, template.replace("{{content}}", json.dumps(content).replace("<", "\\u003c")))


def read_previews(path: Path) -> dict[str, dict[str, Any]]:
    """Return the previews in a page that :func:`write_report` wrote, by case name. A missing page has none."""
    match = _CONTENT_PATTERN.search(path.read_text(encoding="utf-8")) if path.is_file() else None
    cases = json.loads(match[1])["cases"] if match else []
    return {case["name"]: {key: case[key] for key in _EMPTY_PREVIEW} for case in cases}


def strip_directories(message: str, case_name: str, paths: Iterable[Path]) -> str:
    """Return a case's error message without absolute directories or the parent directories of ``paths``."""
    variants = [variant for path in paths for variant in (path, path.absolute(), path.resolve())]
    directories = {f"{parent}{os.sep}" for variant in variants for parent in variant.parents if parent.name}
    for directory in sorted(directories, key=len, reverse=True):
        message = re.sub(rf"(?<![\w-])(\.\.[\\/])*{re.escape(directory)}", "", message)
    message = _ABSOLUTE_DIRECTORY_PATTERN.sub("", message)
    return message if message.startswith(case_name) else f"{case_name}: {message}"


def _get_max_slices(case_count: int) -> int:
    return int(np.clip(_MAX_TOTAL_SLICES // case_count, 1, _MAX_SLICES_PER_CASE))


def _select_slices(renderer: SliceRenderer, max_slices: int) -> list[int]:
    depth, labeled = len(renderer.labels), np.flatnonzero(renderer.areas)
    if max_slices < 3:
        return [renderer.find_largest_slice()]
    first, last = (labeled[0] - 2, labeled[-1] + 2) if depth > max_slices and len(labeled) else (0, depth)
    return np.unique(np.linspace(max(first, 0), min(last, depth - 1), max_slices).round().astype(int)).tolist()


def _subsample_slices(case: dict[str, Any], max_slices: int) -> dict[str, Any]:
    """Bound the size of a page that grows over many runs. The initially displayed slice is kept."""
    step = max(1, len(case["slices"]) // max_slices)
    return case | {"slices": case["slices"][case["start"] % step :: step], "start": case["start"] // step}


def _get_direction_labels(prediction: Prediction) -> list[str]:
    """Return the anatomical directions at the top, right, bottom and left of a slice."""
    scan, orientation = prediction.scan, prediction.preprocessed.orientation
    if scan.affine is None or not scan.has_orientation:
        return []
    positive, negative = nib.aff2axcodes(scan.affine)[::-1], nib.aff2axcodes(-scan.affine)[::-1]
    (top, bottom), (left, right) = (
        (negative[orientation.order[axis]], positive[orientation.order[axis]])[
            :: -1 if axis in orientation.flips else 1
        ]
        for axis in (-2, -1)
    )
    return [top, right, bottom, left]


def _encode_data_url(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=88, compress_level=3)
    return f"data:image/{image_format.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
