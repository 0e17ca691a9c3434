"""The record of what a served bundle was set up to annotate."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ..data.discovery.cases import parse_names
from ..data.discovery.datalist import read_json
from ..data.labels.schema import BACKGROUND, IGNORE, LabelSchema, normalize_name
from ..errors import InputError
from ..io import write_text
from .files import RECORDS

EMPTY = "empty"
"""The name of the segment that marks a slice as containing no structure."""
ABSENT_PREFIX = "no "
"""A segment named with this prefix and a structure's name states that the study does not contain that structure."""

_RECORD = f"{RECORDS}/annotation.json"
_RESERVED_NAMES = (BACKGROUND, IGNORE, EMPTY, "foreground scribbles", "background scribbles")


class AnnotationTask(BaseModel):
    """The options with which ``leanseg label`` created a served bundle.

    Attributes:
        structures: the segment names that the server offers, or empty if they come from the model or the labels.
        from_scratch: whether the bundle started without weights, so that its plan depends only on submitted labels.
        is_auto: whether the bundle name ``auto`` selected this bundle.
    """

    model_config = ConfigDict(frozen=True)

    structures: tuple[str, ...] = ()
    from_scratch: bool = False
    is_auto: bool = False

    @classmethod
    def load(cls, root: Path) -> "AnnotationTask":
        """Read the record of the served bundle ``root``. A bundle without one has the defaults."""
        return cls.model_validate(read_json(root / _RECORD)) if (root / _RECORD).is_file() else cls()

    def save(self, root: Path) -> None:
        """Write the record into the served bundle ``root``."""
        write_text(root / _RECORD, self.model_dump_json(indent=2) + "\n")


def parse_structures(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return the validated names in ``value``, which is a sequence or a comma-separated string."""
    names = tuple(" ".join(name.split()) for name in parse_names(value, "structures"))
    keys = [normalize_name(name) for name in names]
    for name, key in zip(names, keys, strict=True):
        if key in _RESERVED_NAMES or (key.startswith(ABSENT_PREFIX) and key.removeprefix(ABSENT_PREFIX) in keys):
            raise InputError(f"--structures: the segment name '{name}' is reserved. Choose another name.")
        if keys.count(key) > 1:
            raise InputError(f"--structures: '{name}' is listed twice. Case and underscores do not distinguish names.")
    if names:
        create_classes(names)  # validates the number of classes
    return names


def create_classes(structures: Iterable[str]) -> LabelSchema:
    """Return a schema in which the structures have the label codes 1, 2 and so on."""
    return LabelSchema.from_table(dict(enumerate(structures, 1)))


def have_same_structures(first: Iterable[str], second: Iterable[str]) -> bool:
    """Compare two lists of names, ignoring order, case and underscores."""
    return set(map(normalize_name, first)) == set(map(normalize_name, second))
