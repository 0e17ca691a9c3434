"""The shipped bundles. This module imports no large library, so that ``leanseg list`` starts quickly."""

import json
from pathlib import Path

from ..errors import InputError, make_unknown_name_error
from .archive import METADATA, extract_bundle

PACKAGE = Path(__file__).resolve().parents[1]
AUTO = "auto"
"""The bundle name that stands for the shipped method that suits the data."""
FINISHED_REPLACEMENT = "training/finished_replacement"
"""A complete bundle inside a run directory, which exists only while ``--overwrite`` copies it over the old one."""


def get_shipped_bundles() -> dict[str, Path]:
    """Return the bundle directories by name. They are inside an installed package, and beside it in a checkout."""
    directory = PACKAGE / "_bundles" if (PACKAGE / "_bundles").is_dir() else PACKAGE.parents[1] / "bundles"
    return {path.parents[1].name: path.parents[1] for path in sorted(directory.glob("*/configs/train.yaml"))}


def find_bundle(name: str | Path) -> Path:
    """Return a bundle's directory, given its path, the path of its zip, or a shipped bundle's name."""
    if name == AUTO:
        raise InputError(
            "'auto' is not a trained model: it chooses a method in train, check, suggest and label. Give a name from "
            "'leanseg list', or the directory that 'leanseg train auto DATA RUN' wrote."
        )
    path = Path(name).expanduser()
    if (path / FINISHED_REPLACEMENT).is_dir():
        return path / FINISHED_REPLACEMENT
    if (path / "configs").is_dir():
        return path
    if path.is_file():
        return extract_bundle(path)
    if str(name) in (shipped := get_shipped_bundles()):
        return shipped[str(name)]
    if path.is_dir():
        raise InputError(f"{path}: is not a bundle: it has no directory 'configs'.")
    if len(path.parts) > 1 or path.suffix:
        raise InputError(f"{path}: no such bundle.")
    raise make_unknown_name_error("bundle", name, shipped)


def describe_bundles() -> str:
    """Return a description of each bundle's method, suitable data and weights."""
    lines = []
    for name, directory in get_shipped_bundles().items():
        metadata = json.loads((directory / METADATA).read_bytes())
        lines += [name, f"    {metadata['method']}", f"    Suits {metadata['suits']}"]
        lines.append(f"    Weights: {metadata['task']}. Trained on {metadata['data_source']}.")
    return "\n".join(lines)
