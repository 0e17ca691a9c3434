"""Build a trained bundle's metadata and model card. Neither contains a patient identifier or a path."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from .. import __version__
from ..data.planning.plan import Plan
from ..engine.evaluation.case_scoring import HEADLINE_TABLES
from ..engine.evaluation.scores import Table
from ..report.tables import escape_markdown, format_markdown_table

_COLOR_CHANNEL_NAMES = {"rgb": ("red", "green", "blue"), "green": ("green",), "grey": ("gray",)}


def get_image_channel_names(plan: Plan) -> tuple[str, ...]:
    """Return the name of each of the ``plan.channels`` image channels, with generic names where none was recorded."""
    if plan.colour in _COLOR_CHANNEL_NAMES:
        return _COLOR_CHANNEL_NAMES[plan.colour]
    if plan.channel_names:
        return plan.channel_names
    return ("image",) if plan.channels == 1 else tuple(f"channel {index}" for index in range(plan.channels))


def build_network_data_format(plan: Plan) -> dict[str, Any]:
    """Describe the network's input and output as the MONAI bundle specification requires.

    Each ``channel_def`` maps a channel index to a name. The input has every context slice of the first image channel,
    then those of the next. ``label_codes`` maps each output channel index to the value that written masks contain.
    ``architecture`` is the plan's network, for the MONAI tools that read the metadata but do not locate the plan.
    """
    input_names = [
        f"{name}, slice {offset:+d}" if offset else name
        for name in get_image_channel_names(plan)
        for offset in range(-plan.context, plan.context + 1)
    ]
    patch_format = {"dtype": "float32", "is_patch_data": True, "spatial_shape": list(plan.patch)}
    image = {
        "type": "image",
        "format": "magnitude",
        "modality": _escape_config_text(plan.modality or "n/a"),
        "num_channels": plan.in_channels,
        **patch_format,
        "value_range": [0, 1],
        "channel_def": {str(index): _escape_config_text(name) for index, name in enumerate(input_names)},
    }
    pred = {
        "type": "image",
        "format": "segmentation",
        "num_channels": len(plan.classes),
        **patch_format,
        "value_range": [],
        "channel_def": {str(index): _escape_config_text(name) for index, name in enumerate(plan.classes.names)},
        "label_codes": {str(index): int(code) for index, code in enumerate(plan.classes.output_codes)},
    }
    architecture = plan.network and plan.network.model_dump(mode="json")
    return {"inputs": {"image": image}, "outputs": {"pred": pred}, "architecture": architecture}


def _escape_config_text(text: str) -> str:
    """MONAI parses the metadata as a config, and would evaluate a string that starts with ``$``, ``@`` or ``%``."""
    return f" {text}" if text.startswith(("$", "@", "%")) else text


def build_metadata(source: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    """Return the ``source`` bundle's metadata, updated to describe the model that ``plan`` belongs to."""
    class_names = ", ".join(plan.classes.names[1:])
    return {
        **source,
        **{
            f"{name}_version": version(package).split("+")[0]
            for name, package in (("monai", "monai"), ("pytorch", "torch"), ("numpy", "numpy"))
        },
        "leanseg_version": __version__,
        "plan_sha256": hashlib.sha256(plan.to_json().encode()).hexdigest(),  # tells bundles of one task apart
        "task": f"Segmentation of {class_names}",
        "description": f"Segments {class_names}. {source.get('method', '')}".strip(),
        "data_source": "The data of whoever trained this bundle",
        "network_data_format": build_network_data_format(plan),
    }


def describe_input_channels(plan: Plan) -> str:
    """Return a Markdown paragraph with the channel order, or an empty string for one channel or a color image."""
    if plan.channels == 1 or plan.colour != "none":
        return ""
    if not plan.channel_names:
        return (
            f"\n\nThe input has {plan.channels} channels, which the training data did not name. Ask whoever trained "
            "the model for their order: another order gives a wrong mask."
        )
    rows = [
        {"channel": index, "name": name, "file name suffix": f"_{index:04d}"}
        for index, name in enumerate(plan.channel_names)
    ]
    return f"\n\nThe input has {plan.channels} channels, in this order.\n\n{format_markdown_table(rows)}"


def build_model_card(
    metadata: Mapping[str, Any],
    plan: Plan,
    training_summary: Mapping[str, Any],
    notes: Sequence[str],
    scores: Mapping[str, Table],
) -> str:
    """Return the text of ``docs/README.md``.

    Args:
        metadata: the content of ``metadata.json``.
        plan: the trained model's plan.
        training_summary: the rows of the training table, by name.
        notes: paragraphs that follow the training table.
        scores: the validation tables by name; empty if there was no validation.
    """
    class_rows = [
        {"class": name, "code": int(code)}
        for name, code in zip(plan.classes.names, plan.classes.output_codes, strict=True)
    ]
    image_type = "2D images" if plan.pictures else "volumes"
    units = " in Hounsfield units" if plan.intensity.name == "HUWindow" else ""
    modality = f"{escape_markdown(plan.modality)} " if plan.modality else ""
    tables = "\n\n".join(format_markdown_table(scores[name]) for name in HEADLINE_TABLES if name in scores)
    scores_text = (
        "These scores are from the validation cases, which were also used to select the weights, so expect slightly "
        f"lower scores on new scans.\n\n{tables}"
        if scores
        else "There is no validation score. Run `leanseg evaluate` on labeled scans that it was not trained on."
    )
    sections = {
        "Intended use": (
            f"For research: segmentation of the classes below in {modality}{image_type}{units} that resemble the "
            "training data. **It is not a medical device**, and a qualified person must check every mask.\n\n"
            + format_markdown_table(class_rows)
            + f"\n\n{plan.task.mask_description}".rstrip()
            + "".join(
                f"\n\nThe region {escape_markdown(name)} is the union of the codes "
                f"{', '.join(map(str, plan.classes.output_codes[list(indices)]))}."
                for name, indices in plan.classes.regions.items()
                if len(indices) > 1
            )
            + describe_input_channels(plan)
        ),
        "Training data and terms": (
            "Not stated by whoever trained it. Ask before passing it on: the data's terms apply to the weights."
            + " So do the terms of the bundle that it started from." * (training_summary["Start"] == "another bundle")
        ),
        "Training": "\n\n".join(
            [
                format_markdown_table(
                    [{"what": name, "value": str(value)} for name, value in training_summary.items()]
                ),
                *notes,
            ]
        ),
        "Scores": scores_text,
        "Use": (
            "```sh\nleanseg predict THIS_BUNDLE SCAN_OR_DIRECTORY OUT\n# or, without leanseg, in this directory:\n"
            "pip install -r requirements.txt\n"
            "python -m monai.bundle run inference --config_file configs/inference.yaml "
            "--input SCAN_OR_DIRECTORY --output_dir OUT\n```"
        ),
        "Limits": (
            "A model trained on few scans can fail without warning on other scanners, protocols, anatomy and disease. "
            "The code is under Apache-2.0."
        ),
    }
    heading = f"# {escape_markdown(metadata['task'])}\n\n{metadata.get('method', '')}\n"
    return heading + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


def replace_section(card: str, title: str, text: str) -> str:
    """Return ``card`` with the body of the section ``title`` replaced by ``text``. A missing section is appended."""
    section = f"## {title}\n\n{text}\n\n"
    updated_card, match_count = re.subn(rf"(?ms)^## {re.escape(title)}\n.*?(?=^## |\Z)", lambda _: section, card)
    return updated_card if match_count else f"{card}\n{section}"
