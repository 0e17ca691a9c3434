"""Export the network as ONNX, with a description of its pre- and post-processing."""

import json
import logging
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..bundle.files import load_plan_and_network
from ..bundle.outputs import FileRecord, OutputDirectory, open_output_directory
from ..bundle.provenance import identify_model
from ..data.planning.plan import Plan
from ..engine.inference.predictor import MAX_WINDOW_SIZE
from ..engine.inference.quality_checks import UNFINISHED_WARNING
from ..errors import InputError, logger
from ..io import write_atomically, write_text

_LOCK_TIMEOUT_SECONDS = 60
_INTENSITY_STEPS = {
    "HUWindow": "Clip Hounsfield units to [{low:g}, {high:g}] and scale that range to [0, 1].",
    "PercentileNormalize": "Clip each channel to its percentiles {lower:g} and {upper:g}, and scale that to [0, 1].",
    "ZScore": "Subtract each channel's mean and divide by its standard deviation.",
    "FixedScale": "Subtract {offset} and divide by {scale}; clip to [0, 1]: {clip}.",
}
_AXIS_DIRECTIONS = {
    "axial": "slices run superior, rows posterior and columns to the patient's left",
    "coronal": "slices run posterior, rows inferior and columns to the patient's left",
    "sagittal": "slices run to the patient's left, rows inferior and columns posterior",
}


@dataclass(frozen=True)
class ExportResult:
    """The result of :func:`export_onnx`.

    Attributes:
        path: the ONNX file.
        description_path: the JSON file that describes the pre- and post-processing.
    """

    path: Path
    description_path: Path


def export_onnx(bundle: str | Path, file: str | Path) -> ExportResult:
    """Write the network as ONNX with dynamic batch and image sizes, and its pre- and post-processing as JSON.

    Args:
        bundle: a name from 'leanseg list', or a trained bundle's directory or zip.
        file: the new .onnx file. The JSON file gets the same stem.
    """
    path = Path(file).expanduser()
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path}: must end in .onnx.")
    description_path = path.with_suffix(".json")
    plan, network = load_plan_and_network(bundle)
    model = identify_model(bundle, plan)
    if not model.is_finished:
        logger.warning(UNFINISHED_WARNING)
    record = FileRecord(kind="export", source=model.digest, model=model.digest)
    OutputDirectory(path.parent).check_replaceable([path.name, description_path.name], record.source)
    content = _convert_to_onnx(network, plan)
    with open_output_directory(path.parent, _LOCK_TIMEOUT_SECONDS) as outputs:
        with outputs.stage_file(path.name, record) as staged_path, write_atomically(staged_path) as partial_path:
            partial_path.write_bytes(content)
        with outputs.stage_file(description_path.name, record) as staged_path:
            write_text(staged_path, json.dumps(describe_processing(plan), indent=2) + "\n")
        outputs.commit()
    logger.info(f"Wrote {path}, and its pre- and post-processing in {description_path.name}.")
    return ExportResult(path, description_path)


def _convert_to_onnx(network: torch.nn.Module, plan: Plan) -> bytes:
    """Return the serialized ONNX model, after comparing its output with PyTorch's at two image sizes."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError("Export needs three more packages: pip install onnx onnxscript onnxruntime") from error
    dynamic_axes = dict.fromkeys((0, *range(2, 2 + plan.spatial_dims)), torch.export.Dim.DYNAMIC)
    example = torch.rand(2, plan.in_channels, *(side + 16 * axis + 35 for axis, side in enumerate(plan.patch)))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            network,
            (example,),
            input_names=["image"],
            output_names=["logits"],
            dynamic_shapes=(dynamic_axes,),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for proto in (
        model,
        model.graph,
        *model.graph.node,
        *model.graph.input,
        *model.graph.output,
        *model.graph.value_info,
    ):
        del proto.metadata_props[:]  # These hold stack traces with local paths.
    content = model.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for size in (plan.patch, [side + 9 + axis for axis, side in enumerate(plan.patch)]):
        image = torch.rand(1, plan.in_channels, *size)
        with torch.no_grad():
            expected = network(image).softmax(1)
        if not np.allclose(
            torch.from_numpy(session.run(None, {"image": image.numpy()})[0]).softmax(1), expected, atol=2e-3
        ):
            raise InputError("The exported network's output does not match PyTorch's, so nothing was written.")
    return content


def describe_processing(plan: Plan) -> dict[str, Any]:
    """Return the pre- and post-processing steps as sentences, with the tensor shapes, classes and plan."""
    postprocessing, size = plan.postprocessing, "rows, columns" if plan.spatial_dims == 2 else "slices, rows, columns"
    color_steps = {
        "green": "Take the green channel.",
        "grey": "Convert color to grayscale: 0.299 R + 0.587 G + 0.114 B.",
        "rgb": "Use R, G, B.",
    }
    if plan.spacing_mm:
        slice_note = " Keep the scan's own slices unless they are under 0.55 of that." * (plan.spatial_dims == 2)
        grid = f"to {list(plan.spacing_mm)} mm (slices, rows, columns).{slice_note}"
    elif plan.picture_scale:
        grid = f"by the factor {plan.picture_scale:g}."
    else:
        extent = "field of view" if plan.field_of_view else "longer side"
        grid = f"so that the {extent} spans {plan.field_pixels:g} pixels."
    windows = (
        "Run whole images" if plan.overlap is None else f"Average windows of that size that overlap by {plan.overlap:g}"
    )
    preprocessing_steps = [
        not plan.pictures
        and f"Order the axes so that {_AXIS_DIRECTIONS.get(plan.plane, 'slices are the acquired ones')}.",
        plan.channel_names and f"Stack the image channels in this order: {', '.join(plan.channel_names)}.",
        color_steps.get(plan.colour),
        _INTENSITY_STEPS[plan.intensity.name].format(**plan.intensity.args)
        + " Measure inside the field of view." * plan.field_of_view,
        f"Resample linearly, with antialiasing, {grid}",
        plan.context
        and f"Give each channel {plan.context} slice(s) before and after as channels, repeating end slices.",
        f"Pad evenly with zeros to at least {list(plan.patch)}.",
        f"{windows}, at most {MAX_WINDOW_SIZE[plan.spatial_dims]} pixels a side.",
    ]
    postprocessing_steps = [
        plan.flip_average and "Average the logits over the four mirror images.",
        "Take the softmax.",
        postprocessing.keep_largest
        and f"Of the classes {list(postprocessing.keep_largest)}, keep only the largest connected component.",
        "Resize the probabilities linearly to the scan's grid.",
        f"Class 1 is where its probability is at least {postprocessing.threshold:g}."
        if len(plan.classes) == 2
        else "Take the arg-max.",
        plan.field_of_view and "Clear everything outside the field of view.",
        plan.task.final_step_description,
    ]
    return {
        "input": f"image: float32 (batch, {plan.in_channels}, {size})",
        "output": f"logits: float32 (batch, {len(plan.classes)}, {size})",
        "channel_names": list(plan.channel_names),
        "classes": dict(zip(plan.classes.names, plan.classes.output_codes.tolist(), strict=True)),
        "preprocessing": [step for step in preprocessing_steps if step],
        "postprocessing": [step for step in postprocessing_steps if step],
        "plan": plan.model_dump(mode="json"),
    }
